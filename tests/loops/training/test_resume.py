"""Checkpoints: stopping and going on, and restoring parts."""

import asyncio
import json
import multiprocessing
import random
import shutil
import time
from collections import Counter
from pathlib import Path

import pytest
import torch
from helpers import eventually, write_task
from letters import tiny_config
from object_stores import serve_s3
from safetensors.torch import load_file

import sandgym
from sandgym import ConfigError, RunError, RunFolder
from sandgym.api import train_policy
from sandgym.loops.config import load_config
from sandgym.loops.reporting.callbacks import Callback
from sandgym.runs.checkpoints import list_checkpoints, read_manifest

SMALL = {"group_size": 4, "groups_per_step": 2, "eval": {"count": 1}, "eval_every": 2, "checkpoint_every": 2}
PPO = {"algorithm": "ppo", "learner": {"lr": 0.01, "mini_batches": 2, "final_lr_ratio": 0.5, "decay_steps": 6}}


def rewards(run):
    return sorted((e.split, e.step, e.draw, e.id, e.task, e.reward) for e in run.episodes())


def weights(folder):
    return torch.cat([tensor.flatten() for tensor in load_file(folder / "model.safetensors").values()])


def assert_whole(run, steps, size=4):
    """Each step has one line, and each draw has one group in one batch."""
    lines, cursor = run.metrics(), read_manifest(run.checkpoint()).progress.cursor
    assert [line["step"] for line in lines] == list(range(steps + 1))
    assert [line["step"] for line in lines if "eval_success" in line] == list(range(0, steps + 1, 2))
    episodes = list(run.episodes())
    assert len({episode.id for episode in episodes}) == len(episodes)
    assert Counter(e.draw for e in episodes if e.split == "train") == dict.fromkeys(range(cursor.next), size)
    assert sum(line["episodes"] for line in lines[1:]) == cursor.next * size and not cursor.in_flight
    assert not list((run.path / "checkpoints").glob(".*"))


def train_until_killed(config, out, stall_in_save):
    if stall_in_save:
        from sandgym.trainer.weights import checkpoint

        checkpoint.save_file = lambda *_: time.sleep(1000)
    sandgym.train(config, out=out, resume=True)


def kill_now_and_then(config, out, rng):
    """The first kill comes in a save, and the others at random."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["sandgym.loops.training.loop", "transformers.models.llama.modeling_llama"])
    episodes, killed = out / "episodes.jsonl", 0

    def count():
        return len(episodes.read_text().splitlines()) if episodes.exists() else 0

    for number in range(5):
        target = count() + rng.randrange(1, 12)
        process = context.Process(target=train_until_killed, args=(config, out, number == 1))
        process.start()
        if number == 1:
            assert eventually(lambda: list(out.glob("checkpoints/.*/model.safetensors")), 120)
        else:
            assert eventually(lambda: count() >= target or not process.is_alive(), 120)  # noqa: B023
            time.sleep(rng.random() / 10)
        process.kill()
        process.join()
        killed += process.exitcode == -9
    assert killed >= 3


@pytest.mark.parametrize("staleness", [0, 2])
@pytest.mark.slow
def test_a_run_that_is_killed_again_and_again_comes_out_whole(tiny_folder, tmp_path, staleness):
    config = tiny_config(tiny_folder, **SMALL, steps=8, max_refills=1, max_staleness=staleness)
    kill_now_and_then(config, tmp_path / "o", random.Random(staleness))
    run = sandgym.train(config, out="o", resume=True, concurrency=3)
    assert_whole(run, 8)
    assert (run.path / "undone/episodes.jsonl").exists()
    if not staleness:
        unbroken = sandgym.train(config)
        assert rewards(run) == rewards(unbroken)
        assert torch.equal(weights(run.checkpoint()), weights(unbroken.checkpoint()))


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
@pytest.mark.slow
def test_ppo_goes_on_exactly_and_a_finished_run_can_be_extended(tiny_folder, lora):
    config = tiny_config(tiny_folder, **SMALL, **PPO, loss={"kl": 0.1}, draw_by_pass_rate=True)
    config["learner"] = {**PPO["learner"], "lora": lora}
    unbroken = sandgym.train(config, steps=4)
    sandgym.train(config, steps=2, out="o")
    run = sandgym.train(config, steps=4, out="o", resume=True)
    assert rewards(run) == rewards(unbroken)
    assert torch.equal(weights(run.checkpoint()), weights(unbroken.checkpoint()))
    assert run.metrics()[-1]["value_loss"] == unbroken.metrics()[-1]["value_loss"]
    assert [path.name for path in list_checkpoints(run.path / "checkpoints")] == ["step-000002", "final"]
    assert {path.suffix for path in run.checkpoint().rglob("*.*")} <= {".json", ".safetensors", ".jinja", ".md"}
    assert sandgym.train(config, steps=4, out="o", resume=True).metrics() == run.metrics()


def test_eight_tasks_with_two_in_flight_are_each_consumed_once(tiny_folder, tmp_path):
    for name in "abcdefgh":
        write_task(tmp_path / "set" / name)
    settings = {"tasks": "set", "eval": {"tasks": "set/a"}, "steps": 4, "max_staleness": 1, "keep_checkpoints": None}
    config = tiny_config(tiny_folder, **SMALL | settings | {"group_size": 2})
    run = sandgym.train(config, out="o")
    shutil.rmtree(run.checkpoint())
    assert len(read_manifest(run.checkpoint(2)).progress.cursor.in_flight) == 2
    assert_whole(sandgym.train(config, out="o", resume=True), 4, size=2)
    assert Counter(e.task for e in run.episodes() if e.split == "train") == dict.fromkeys("abcdefgh", 2)


def test_a_rate_of_zero_stops_the_run_which_can_then_go_on(tiny_folder):
    config = tiny_config(tiny_folder, **SMALL, steps=4, learner={"lr": 0.01, "decay_steps": 3, "final_lr_ratio": 0})
    with pytest.raises(RunError, match="fallen to 0 with 1 steps to go"):
        sandgym.train(config, out="o")
    run = sandgym.train(config, out="o", resume=True, learner={"final_lr_ratio": 0.1})
    assert [line["lr"] for line in run.metrics()[1:]] == pytest.approx([0.01, 0.02 / 3, 0.01 / 3, 0.001])
    assert "final_lr_ratio: 0.0" in (run.path / "undone/config-1.yaml").read_text()


@pytest.fixture(scope="module")
def finished(tiny_folder, tmp_path_factory):
    return sandgym.train(tiny_config(tiny_folder, **SMALL, **PPO, steps=2), out=tmp_path_factory.mktemp("run"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 1}, "cannot change seed from 0 to 1"),
        ({"algorithm": "grpo"}, "cannot change algorithm"),
        ({"learner.lora.rank": 2}, "cannot change .*learner.lora"),
        ({"group_size": 3}, "cannot change group_size"),
        ({"tasks": "starter"}, "tasks: they or the seed differ"),
        ({"steps": 1}, "at step 2 already"),
        ({"resume": False}, "never overwrites.*--resume"),
        ({"out": None}, "needs --out"),
    ],
)
def test_a_resume_that_would_corrupt_the_run_is_refused_and_touches_nothing(finished, changes, message):
    def contents():
        return {path: path.read_bytes() for path in finished.path.rglob("*.*")}

    before = contents()
    with pytest.raises(ConfigError, match=message):
        sandgym.train(finished.path / "config.yaml", **{"out": finished.path, "resume": True, **changes})
    assert contents() == before


def test_a_live_run_cannot_be_resumed(finished):
    with finished.lock(), pytest.raises(ConfigError, match="still going on"):
        sandgym.train(finished.path / "config.yaml", out=finished.path, resume=True)


def restored(finished, path, parts, steps=1):
    """A run whose own updates are too small to matter."""
    settings = {"restore": {"path": path, "parts": parts}, "steps": steps, "learner.lr": 1e-12, "ppo.value_lr": 1e-12}
    return sandgym.train(finished.path / "config.yaml", **settings)


@pytest.mark.parametrize("parts", [["policy"], ["critic", "optimizer"], ["cursor", "schedule", "random"], []])
def test_any_subset_of_parts_is_restored(finished, parts):
    def has(part):
        return part in parts or not parts

    run = restored(finished, finished.checkpoint(), parts, steps=3 if has("schedule") else 1)
    assert torch.allclose(weights(run.checkpoint()), weights(finished.checkpoint())) == has("policy")
    assert (load_file(run.checkpoint() / "state/critic.safetensors")["weight"].abs().max() > 1e-6) == has("critic")
    assert load_file(run.checkpoint() / "state/optimizer.safetensors")["critic.bias/step"] == 2 + 4 * has("optimizer")
    assert run.metrics()[0]["step"] == 2 * has("schedule") and "eval_success" in run.metrics()[0]
    assert min(episode.draw for episode in run.episodes() if episode.split == "train") == 4 * has("cursor")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "sandgym.json").unlink(), "not a whole checkpoint"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "model.safetensors is not the"),
        (lambda folder: (folder / "sandgym.json").write_text('{"format_version": 2}'), "format_version is 2"),
    ],
)
def test_a_damaged_checkpoint_is_refused(finished, tmp_path, damage, message):
    damage(shutil.copytree(finished.checkpoint(), tmp_path / "copy"))
    with pytest.raises(ConfigError, match=message):
        restored(finished, "copy", ["policy"])


def test_a_manifest_cannot_lead_out_of_its_folder(finished, tmp_path):
    manifest = Path(shutil.copytree(finished.checkpoint(), tmp_path / "copy"), "sandgym.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"sizes": {"../x": 1}}))
    with pytest.raises(ConfigError, match="outside"):
        restored(finished, "copy", ["policy"])


@pytest.mark.slow
def test_the_policy_alone_is_restored_from_s3(finished, monkeypatch):
    import s3fs

    with serve_s3(monkeypatch) as bucket:
        store = s3fs.S3FileSystem()
        store.put(str(finished.checkpoint()), f"{bucket}/saved", recursive=True)
        store.rm(f"{bucket}/saved/state/optimizer.safetensors")
        run = restored(finished, f"{bucket}/saved", ["policy"])
        with pytest.raises(ConfigError, match="not a whole checkpoint"):
            restored(finished, f"{bucket}/saved", ["optimizer"])
    assert torch.allclose(weights(run.checkpoint()), weights(finished.checkpoint()))


def test_a_full_disk_in_a_save_keeps_the_earlier_checkpoint(tiny_folder, monkeypatch):
    from sandgym.trainer.weights import checkpoint

    def save_file(tensors, path, real=checkpoint.save_file):
        if "step-000002" not in str(path):
            raise OSError(28, "No space left on device")
        real(tensors, path)

    monkeypatch.setattr(checkpoint, "save_file", save_file)
    with pytest.raises(RunError, match="No space left"):
        sandgym.train(tiny_config(tiny_folder, **SMALL, steps=3, keep_checkpoints=1), out="o")
    assert [path.name for path in (RunFolder.open("o").path / "checkpoints").iterdir()] == ["step-000002"]


def test_a_callback_that_fails_doubles_no_line(tiny_folder):
    class ClosedPipe(Callback):
        def on_metrics(self, metrics):
            if metrics["step"]:
                raise BrokenPipeError

    with pytest.raises(BrokenPipeError):
        asyncio.run(train_policy(load_config(tiny_config(tiny_folder, **SMALL), {}), Path("o"), ClosedPipe()))
    assert [line["step"] for line in RunFolder.open("o").metrics()] == [0, 1]


def test_an_evaluations_folder_is_not_taken_over_and_its_config_keeps_our_own_keys():
    sandgym.run("hello", agent="nop", grading={"reward_key": "right"}, out="o")
    assert load_config("o/config.yaml", {}).grading.reward_key == "right"
    with pytest.raises(ConfigError, match="holds an evaluation"):
        sandgym.train("demo", out="o", resume=True)
