"""Checkpoints and islands through the real S3 and GCS clients. They are here for the network namespace."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import yaml
from helpers import SANDGYM, cli, eventually
from letters import tiny_config
from object_stores import serve_gcs, serve_s3
from safetensors.torch import load_file

import sandgym
from sandgym import RunFolder

pytestmark = pytest.mark.ray


@pytest.fixture(params=[serve_s3, serve_gcs], ids=["s3", "gcs"])
def bucket(request, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    with request.param(monkeypatch) as url:
        yield url


def weights(run):
    return load_file(RunFolder.open(run).checkpoint() / "model.safetensors")


def test_a_machine_that_is_lost_with_its_disk_is_resumed_from_the_store(tiny_folder, bucket):
    config = tiny_config(tiny_folder, steps=12, checkpoint_every=2, eval={"enabled": False})
    Path("c.yaml").write_text(yaml.safe_dump(config | {"checkpoint_store": f"{bucket}/run"}))
    with subprocess.Popen([*SANDGYM, "train", "c.yaml", "--out", "lost", "--resume"]) as process:
        log = Path("lost/metrics.jsonl")
        has_started = eventually(lambda: log.exists() and len(log.read_text().splitlines()) > 8, 120)
        process.kill()
    assert has_started and process.returncode == -9
    shutil.rmtree("lost")

    result = cli("train", "c.yaml", "--out", "new", "--resume")
    assert result.returncode == 0 and "resuming new at step" in result.stderr, result.stderr
    unbroken = sandgym.train(config, out="unbroken")
    torch.testing.assert_close(weights("new"), weights("unbroken"), rtol=0, atol=0)
    assert sorted(e.id for e in RunFolder.open("new").episodes()) == sorted(e.id for e in unbroken.episodes())


def test_islands_merge_through_it(tiny_folder, bucket):
    config = tiny_config(tiny_folder, steps=3, eval={"enabled": False}, checkpoint_every=1)
    Path("c.yaml").write_text(yaml.safe_dump(config | {"islands": {"count": 2, "store": bucket, "timeout": 100}}))
    processes = [
        subprocess.Popen([*SANDGYM, "train", "c.yaml", f"islands.index={n}", "--out", f"i{n}"]) for n in (0, 1)
    ]
    assert [process.wait() for process in processes] == [0, 0]
    torch.testing.assert_close(weights("i0"), weights("i1"), rtol=0, atol=0)
