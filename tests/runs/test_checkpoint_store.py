"""Checkpoints in a store, which here is a folder."""

import shutil
import threading
from pathlib import Path

import pytest
from letters import tiny_config

import sandgym
from sandgym import ConfigError, RunError, RunFolder
from sandgym.errors import StoreError
from sandgym.runs.object_store import ObjectStore


@pytest.fixture
def config(tiny_folder):
    settings = {"eval": {"enabled": False}, "group_size": 4, "checkpoint_every": 1, "checkpoint_store": "store"}
    return tiny_config(tiny_folder, **settings)


def list_whole():
    return sorted(path.parent.name for path in Path("store").glob("*/sandgym.json"))


@pytest.mark.slow
def test_another_machine_resumes_from_the_last_whole_checkpoint(config, monkeypatch):
    monkeypatch.setattr("sandgym.runs.checkpoint_store.PIECE_BYTES", 1000)
    config |= {"keep_best": "-step"}
    first = sandgym.train(config, steps=2, out="first")
    shutil.copytree("store/step-000002", "store/step-000009", ignore=shutil.ignore_patterns("sandgym.json"))
    with pytest.raises(ConfigError, match="holds a run"):
        sandgym.train(config, steps=4, out="second")

    second = sandgym.train(config, steps=4, out="second", resume=True, keep_checkpoints=1)
    assert second.metrics()[:3] == first.metrics() and len(second.metrics()) == 5 and second.best_checkpoint.exists()
    assert list(second.episodes())[:8] == list(first.episodes())
    assert list_whole() == ["best-000001", "step-000004"] and not list(Path("store/step-000009").glob("*.*"))
    stored_bytes = sum(path.stat().st_size for path in Path("store/records").iterdir())
    assert stored_bytes <= sum(path.stat().st_size for path in second.path.glob("*.*"))
    with pytest.raises(ConfigError, match="is at step 4, ahead of first"):
        sandgym.train(config, steps=5, out="first", resume=True)
    sandgym.train(config, steps=4, checkpoint_store=None, out="unrelated")
    with pytest.raises(ConfigError, match="holds another run than unrelated"):
        sandgym.train(config, steps=5, out="unrelated", resume=True)
    with pytest.raises(ConfigError, match="each needs its own"):
        sandgym.train(config, islands={"count": 2, "index": 1, "store": "s"}, out="island", resume=True)


@pytest.mark.slow
def test_training_does_not_wait_for_an_upload(config, monkeypatch):
    last_step_is_done = threading.Event()
    upload = ObjectStore.upload
    monkeypatch.setattr(ObjectStore, "upload", lambda *arguments: last_step_is_done.wait(60) and upload(*arguments))

    def release(metrics):
        if metrics["step"] == 3:
            assert list_whole() == []
            last_step_is_done.set()

    sandgym.train(config, steps=3, keep_checkpoints=1, callbacks=release, out="o")
    assert list_whole() == ["step-000003"] and not Path("o/.uploads").exists()


@pytest.mark.slow
def test_a_store_that_fails_is_reported_and_marks_nothing_whole(config, monkeypatch):
    config |= {"keep_best": "step"}

    def upload(store, name, source, real=ObjectStore.upload):
        if "optimizer" in name:
            raise StoreError("the network is down")
        real(store, name, source)

    with monkeypatch.context() as outage, pytest.raises(RunError, match="step-000001 was not uploaded: the network"):
        outage.setattr(ObjectStore, "upload", upload)
        sandgym.train(config, steps=1, out="o")
    assert list_whole() == [] and RunFolder.open("o").checkpoint().exists()
    sandgym.train(config, steps=1, out="o", resume=True)
    assert list_whole() == ["best-000001", "step-000001"]


def test_a_store_that_cannot_be_written_is_refused_at_the_start(config):
    Path("store").write_text("a file")
    with pytest.raises(ConfigError, match="checkpoint_store: store"):
        sandgym.train(config, out="o")
    assert not Path("o").exists()
