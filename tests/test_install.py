"""The package works where there is no checkout."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from helpers import json_lines

CHECKOUT = Path(__file__).parents[1]


def from_wheel(folder):
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder / "dist", CHECKOUT], check=True)
    return next((folder / "dist").glob("*.whl"))


def from_git(folder):
    return f"git+{CHECKOUT.as_uri()}"


@pytest.mark.install
@pytest.mark.parametrize("source", [from_wheel, from_git])
def test_the_demo_trains(tmp_path, source):
    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    subprocess.run([venv / "bin/pip", "install", "--no-deps", source(tmp_path)], check=True)
    # The dependencies are borrowed, as torch is gigabytes. A folder added this way brings no editable installs.
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(venv)}))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    where = subprocess.check_output([venv / "bin/python", "-c", "import sandgym; print(sandgym.__file__)"], text=True)
    assert Path(where.strip()).is_relative_to(venv)

    command = [venv / "bin/sandgym", "train", "demo", "steps=2", "--json", "eval.enabled=false"]
    command += ["groups_per_step=1", "group_size=2", "agent.examples=[]"]
    # The two episodes' rewards differ whatever they do, so that each step trains.
    Path("ranks.py").write_text("def by_position(episodes):\n    return [0.1, 0.2]")
    command += ["rewards=[{name: 'ranks:by_position', group: true}]", "drop_groups_by=reward"]
    lines = json_lines(subprocess.check_output(command, text=True))
    assert [line["step"] for line in lines if line.get("grad_norm")] == [1, 2]


@pytest.mark.install
@pytest.mark.parametrize("name", ["vllm", "verl"])
def test_the_cuda_environments_resolve(name):
    """From the packages' metadata alone, as the wheels are gigabytes."""
    command = [Path(sys.executable).with_name("uv"), "pip", "compile", "--system-certs", f"scripts/cuda-{name}.txt"]
    command += ["--python", sys.executable, "--python-platform", "x86_64-manylinux_2_35"]
    pins = subprocess.check_output(command, cwd=CHECKOUT, text=True)
    assert all(f"\n{package}" in pins for package in (f"{name}==", "vllm==", "nvidia-nccl"))
