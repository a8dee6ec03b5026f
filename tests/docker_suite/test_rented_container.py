"""sandgym itself inside a container, as root, as on a rented GPU."""

import json
import os
import subprocess
import sys

import pytest
from lab import REGISTRY, docker
from nobody import CHECKOUT

pytestmark = [pytest.mark.docker, pytest.mark.timeout(900)]
# With no filter and no masks, all that sets a container's root apart is the capabilities that it has lost.
ONLY_CAPABILITIES_DROPPED = "--security-opt=seccomp=unconfined", "--security-opt=systempaths=unconfined"
HOSTS = {"chroot": (), "namespaces": (*ONLY_CAPABILITIES_DROPPED, "--security-opt=apparmor=unconfined")}


@pytest.fixture(scope="module", params=HOSTS)
def container(request):
    """Yield the isolation to expect, and a function that runs Python in a container with this checkout."""
    shared = {sys.base_prefix, sys.prefix, str(CHECKOUT), os.environ["HF_HOME"]} - {"/usr"}
    options = [f"--volume={path}:{path}:ro" for path in shared]
    options += [f"--env={name}" for name in ("HF_HOME", "HF_HUB_OFFLINE", "DO_NOT_TRACK")]
    [name] = docker(
        "run", "--detach", "--workdir=/tmp", *options, *HOSTS[request.param], f"{REGISTRY}/base", "sleep", "3600"
    )

    def run_python(*arguments):
        argv = ["docker", "exec", name, sys.executable, "-B", *map(str, arguments)]
        result = subprocess.run(argv, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]
        return result.stdout

    yield request.param, run_python
    docker("rm", "--force", name)


def test_the_contract_holds(container):
    isolation, run_python = container
    suite = CHECKOUT / "tests/providers" / ("test_chroot.py" if isolation == "chroot" else "test_local.py")
    assert " passed" in run_python(
        "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short", "-m", "not slow", suite
    )


def test_the_cheats_score_0(container):
    _, run_python = container
    tasks = [CHECKOUT / "tasks" / name for name in ("hello", "coding/fix-pagination", "coding/grow-todo-list")]
    report = run_python("-m", "sandgym", "tasks", "check", *tasks, "--json")
    assert [json.loads(line)["status"] for line in report.splitlines()] == ["ok"] * 3


def test_a_short_demo_trains(container):
    isolation, run_python = container
    assert f"in {'a ' * (isolation == 'chroot')}{isolation}" in run_python("-m", "sandgym", "doctor")
    settings = "steps=2", "groups_per_step=2", "eval.count=2", "eval_every=2"
    lines = [
        json.loads(line) for line in run_python("-m", "sandgym", "train", "demo", *settings, "--json").splitlines()
    ]
    assert lines[-1]["step"] == 2 and all(line["grad_norm"] > 0 and not line["aborted"] for line in lines[1:])
