"""Whole training runs: real sandboxes, the real engine, and in two of them the real model."""

import os
import signal
import subprocess

import pytest
import torch
from helpers import SANDGYM, SMOL, cli, eventually, json_lines, make_step
from transformers import AutoModelForCausalLM, AutoTokenizer

import sandgym
from sandgym import Message, RunFolder, Task


@sandgym.family
def letters(draw):
    """Pays for a letter, which a random model can find by chance and learn in seconds."""

    async def grade(shell):
        return (await shell.download("said")).isalpha()

    return Task(steps=(make_step(grade),), files={"salt": str(draw.rng.random())})


class Speaker:
    async def run(self, env, chat):
        reply = await chat.complete([Message("user", "Speak.")])
        await env.sandbox.upload({"said": reply.text}, ".")


def tiny_config(folder, **changes):
    return {
        "model": str(folder),
        "tasks": "test_training:letters",
        "agent": "test_training:Speaker",
        "dtype": "float32",
        "limits": {"tokens_per_turn": 1},
        "learner": {"lr": 0.01},
        "groups_per_step": 1,
        "group_size": 12,
        "eval": {"count": 4},
        **changes,
    }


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
async def test_sampler_and_trainer_agree_over_several_turns(temperature):
    from sandgym.policy.models import load_model
    from sandgym.trainer.config import LearnerConfig
    from sandgym.trainer.learner import Learner
    from sandgym.trainer.packing import Sample

    settings = {"limits": {"turns": 3, "tokens_per_turn": 12}, "sampling": {"temperature": temperature}}
    episodes = await sandgym.run_async("hello", model=SMOL, dtype="float32", device="cpu", per_task=3, **settings)
    assert [len(episode.turns) for episode in episodes] == [3] * 3
    samples = [Sample(row, 1.0) for episode in episodes for row in episode.trajectory.rows()]
    model = load_model(SMOL, torch.float32, torch.device("cpu"))
    with torch.no_grad():
        right, wrong = (
            Learner(model, LearnerConfig(), torch.float32, t).accumulate(samples).logprob_gap
            for t in (temperature, 0.8)
        )
    assert len(samples) == 3 and right < 1e-4 and wrong > 1e-2


def test_reward_rises_and_not_with_shuffled_rewards(tiny_folder):
    def late_reward(**changes):
        metrics = sandgym.train(tiny_config(tiny_folder, steps=12, **changes)).metrics()
        return sum(line["reward_mean"] for line in metrics[-3:]) / 3

    assert late_reward() > 0.8
    assert late_reward(shuffle_rewards=True) < 0.5


def test_a_seed_repeats_and_each_draw_is_used_once(tiny_folder):
    def run(seed):
        folder = sandgym.train(tiny_config(tiny_folder, steps=3, groups_per_step=2, group_size=3), seed=seed)
        return sorted((e.id, e.task, e.trajectory.segments[1].ids) for e in folder.episodes() if e.split == "train")

    first = run(1)
    assert first == run(1) != run(2)
    assert len({name for name, *_ in first}) == 18 and len({task for _, task, _ in first}) == 6


def test_evaluations_and_checkpoints_follow_their_periods(tiny_folder):
    folder = sandgym.train(tiny_config(tiny_folder, steps=3, group_size=2, eval_every=2, checkpoint_every=2))
    assert [line["step"] for line in folder.metrics() if "eval_success" in line] == [0, 2, 3]
    assert sorted(path.name for path in (folder.path / "checkpoints").iterdir()) == ["final", "step-000002"]
    assert all(set(episode.trajectory.segments[1].versions) == {episode.step} for episode in folder.episodes())


def test_ctrl_c_leaves_whole_records_and_the_model_so_far(tiny_folder, tmp_path):
    small = f"model={tiny_folder}", "steps=999", "group_size=2", "eval.count=1", "limits.tokens_per_turn=2"
    command, metrics = [*SANDGYM, "train", "demo", *small, "--out", "o"], tmp_path / "o/metrics.jsonl"
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        started = eventually(lambda: metrics.exists() and len(metrics.read_text().splitlines()) > 2, 120)
        os.killpg(process.pid, signal.SIGINT)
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
