"""Whole training runs: real sandboxes, the real engine, and in two of them the real model."""

import os
import signal
import subprocess
import threading

import pytest
import torch
from helpers import SANDGYM, SMOL, cli, eventually, json_lines
from letters import tiny_config
from transformers import AutoModelForCausalLM, AutoTokenizer

import sandgym
from sandgym import RunFolder
from sandgym.policy.models import load_model
from sandgym.trainer.algorithms.base import TrainingSequence
from sandgym.trainer.batch import Batch
from sandgym.trainer.config import LearnerConfig
from sandgym.trainer.forward.logprobs import LogprobForward


@pytest.mark.slow
def test_the_demo_trains_the_real_model(tmp_path):
    small = "steps=2", "groups_per_step=5", "group_size=4", "eval.count=5", "eval_every=0", "dtype=float32"
    result = cli("train", "demo", *small, "--out", "o", "--json")
    assert result.returncode == 0, result.stderr
    lines = json_lines(result.stdout)
    assert lines == RunFolder.open("o").metrics()
    assert [(line["step"], "eval_success" in line) for line in lines] == [(0, True), (1, False), (2, True)]
    assert all(line["logprob_gap"] < 1e-3 and line["staleness_max"] == line["aborted"] == 0 for line in lines[1:])
    assert max(line["grad_norm"] for line in lines[1:]) > 0
    assert "look-first" in result.stderr and "The run is in o" in result.stderr
    trained, stock = (
        AutoModelForCausalLM.from_pretrained(m, dtype=torch.float32) for m in ("o/checkpoints/final", SMOL)
    )
    assert 0 < (trained.model.norm.weight - stock.model.norm.weight).abs().max() < 1e-3
    assert AutoTokenizer.from_pretrained("o/checkpoints/final").chat_template


@pytest.mark.parametrize("temperature", [1.0, 0.6])
@pytest.mark.slow
async def test_sampler_and_trainer_agree_over_several_turns(temperature):
    settings = {"limits": {"turns": 3, "tokens_per_turn": 12}, "sampling": {"temperature": temperature}}
    episodes = await sandgym.run_async("hello", model=SMOL, dtype="float32", device="cpu", per_task=3, **settings)
    assert [len(episode.turns) for episode in episodes] == [3] * 3
    model = load_model(SMOL, torch.float32, torch.device("cpu"))
    batch = Batch([TrainingSequence(episode.trajectory, episode.reward) for episode in episodes], model.device)
    assert len(batch.samples) == len(episodes)
    forward = LogprobForward(model, LearnerConfig().micro_batch_tokens)

    @torch.no_grad()
    def gap(temperature):
        results = forward.micro_batches(batch.samples, temperature)
        gaps = [result.logprobs - batch.tokens.sampler_logprobs[result.index] for result in results]
        return torch.cat(gaps).abs().mean()

    assert gap(temperature) < 1e-4 and gap(0.8) > 1e-2


@pytest.mark.parametrize(
    ("changes", "learns"),
    [
        ({}, True),
        ({"algorithm": "ppo", "learner": {"lr": 0.03, "lora": {}}}, True),
        ({"max_staleness": 2, "steps": 18}, True),
        ({"shuffle_rewards": True}, False),
    ],
    ids=str,
)
@pytest.mark.slow
def test_reward_rises_and_not_with_shuffled_rewards(tiny_folder, changes, learns):
    run = sandgym.train(tiny_config(tiny_folder, **{"steps": 12} | changes))
    late = sum(line["reward_mean"] for line in run.metrics()[-3:]) / 3
    assert late > 0.8 if learns else late < 0.5
    staleness = max(line["staleness_max"] for line in run.metrics()[1:])
    assert bool(staleness) == ("max_staleness" in changes) and staleness <= 2
    assert all(e.trajectory.segments[1].versions == (e.step,) for e in run.episodes() if e.split == "eval")


def test_a_step_short_of_useful_groups_says_so(tiny_folder, caplog):
    caplog.set_level("INFO")
    line = sandgym.train(tiny_config(tiny_folder, tasks="hello", steps=1, group_size=2, max_refills=2)).metrics()[1]
    assert (line["groups_dropped"], line["trained_tokens"]) == (3, 0) and line["logprob_gap"] < 1e-4
    assert "step 1 trains nothing, as none of its episodes was solved" in caplog.text


def test_a_sync_that_leaves_old_weights_stops_the_run(tiny_folder, monkeypatch):
    monkeypatch.setattr("sandgym.policy.engines.embedded.engine.EmbeddedEngine._copy_weights", lambda *_: None)
    with pytest.raises(sandgym.RunError, match=r"did not take version \d.*probe"):
        sandgym.train(tiny_config(tiny_folder, steps=5), out="o")
    assert RunFolder.open("o").checkpoint(RunFolder.open("o").metrics()[-1]["step"]).exists()


def test_gradients_that_stay_non_finite_stop_the_run(tiny_folder, monkeypatch):
    monkeypatch.setattr(torch.nn.utils, "get_total_norm", lambda *_, **__: torch.tensor(torch.nan))
    with pytest.raises(sandgym.RunError, match="no gradient was finite in 3 steps"):
        sandgym.train(tiny_config(tiny_folder, algorithm="ppo", group_size=2))


@pytest.mark.slow
def test_a_seed_repeats_and_each_draw_is_used_once(tiny_folder):
    def run(seed):
        folder = sandgym.train(tiny_config(tiny_folder, steps=3, groups_per_step=2, group_size=3), seed=seed)
        return sorted((e.id, e.task, e.trajectory.segments[1].ids) for e in folder.episodes() if e.split == "train")

    first = run(1)
    assert first == run(1) != run(2)
    assert len({name for name, *_ in first}) == 18 and len({task for _, task, _ in first}) == 6


def test_evaluations_and_checkpoints_follow_their_periods(tiny_folder):
    folder = sandgym.train(tiny_config(tiny_folder, steps=3, group_size=2, eval_every=2, checkpoint_every=1))
    assert [line["step"] for line in folder.metrics() if "eval_success" in line] == [0, 2, 3]
    assert sorted(path.name for path in (folder.path / "checkpoints").iterdir()) == ["final", "step-000002"]
    assert all(set(episode.trajectory.segments[1].versions) == {episode.step} for episode in folder.episodes())


@pytest.mark.slow
def test_sigterm_leaves_whole_records_and_a_checkpoint(tiny_folder, tmp_path):
    small = f"model={tiny_folder}", "steps=999", "group_size=2", "eval.count=1", "limits.tokens_per_turn=2"
    command, metrics = [*SANDGYM, "train", "demo", *small, "--out", "o"], tmp_path / "o/metrics.jsonl"
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        started = eventually(lambda: metrics.exists() and len(metrics.read_text().splitlines()) > 2, 120)
        os.killpg(process.pid, signal.SIGTERM)
        assert started and "Traceback" not in process.stderr.read() and process.wait() == 130
    steps = [line["step"] for line in json_lines(metrics.read_text())]
    assert steps == list(range(len(steps))) and json_lines((tmp_path / "o/episodes.jsonl").read_text())
    assert AutoModelForCausalLM.from_pretrained(RunFolder.open("o").checkpoint(steps[-1]))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model": "./no/such/model"}, "model"),
        ({"limits": {"context": 10**6}}, "limits.context"),
        ({"device": "cuda:99"}, "device"),
    ],
)
def test_what_the_model_cannot_do_is_refused_before_a_folder_is_made(tiny_folder, tmp_path, changes, named):
    with pytest.raises(sandgym.ConfigError, match=named):
        sandgym.train(tiny_config(tiny_folder, **changes))
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_run_on_two_ranks_learns_and_resumes_on_one(tiny_folder):
    config = tiny_config(tiny_folder, eval={"enabled": False}, learner={"lr": 0.01, "audit_steps": [1]})
    lock = threading.Lock()  # which cannot be pickled, and no rank needs
    sharded = sandgym.train(config, steps=10, callbacks=lambda _: lock.locked(), out="o", **{"learner.ranks": 2})
    alone = sandgym.train(config, steps=1)
    assert cli("audit", alone.audit_path(1), sharded.audit_path(1)).returncode == 0
    lines = sandgym.train(config, steps=12, out="o", resume=True).metrics()
    assert sum(line["reward_mean"] for line in lines[-3:]) / 3 > 0.8
