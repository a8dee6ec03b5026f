"""Warm starts from demonstrations."""

import pytest
from helpers import block, make_step, write_task
from letters import tiny_config

import sandgym
from sandgym import ConfigError, Task


@sandgym.family
def two_turns(draw):
    step = make_step(solution=("ls", "touch done"))
    return Task(steps=(step,), files={"salt": str(draw.rng.random())})


def sft(folder, out=None, resume=False, **changes):
    settings = {"algorithm": "sft", "tasks": "test_sft:two_turns", "agent": {"system": ""}, "steps": 1, "group_size": 1}
    return sandgym.train(
        tiny_config(folder, **settings | {"limits": {"turns": 3, "tokens_per_turn": 30}} | changes),
        out=out,
        resume=resume,
    )


def replies(run):
    trained = [episode for episode in run.episodes() if episode.split == "train"]
    return [[segment.text for segment in episode.trajectory.segments if segment.logprobs] for episode in trained]


@pytest.mark.slow
def test_the_oracle_teaches_a_random_model_the_task(tiny_folder):
    run = sft(tiny_folder, steps=50, eval_every=0, checkpoint_every=0, eval={"count": 1, "temperature": 0})
    assert replies(run)[0] == [block("ls"), block("touch done"), block("submit")]
    assert [line["eval_success"] for line in run.metrics() if "eval_success" in line] == [0, 1]


def test_a_harbor_solution_is_typed_out_and_one_that_fails_is_not_trained(tiny_folder, tmp_path):
    write_task(tmp_path / "set/good", solution="#!/bin/bash\r\ntouch done # ```\r\n")
    write_task(tmp_path / "set/bad", solution="true")
    write_task(tmp_path / "set/long", solution="touch done" + " done" * 20)
    run = sft(tiny_folder, tasks="set", group_size=3, limits={"turns": 1, "tokens_per_turn": 40})
    assert (run.metrics()[1]["groups_trained"], run.metrics()[1]["groups_dropped"]) == (1, 2)
    assert ["````bash\ntouch done # ```\n````"] in replies(run)


def test_a_runs_solved_episodes_are_replayed_and_held_out_ones_never(tiny_folder):
    agent = {"name": "script", "commands": [">done"]}
    for split in ("train", "eval"):
        sandgym.run("test_sft:two_turns", agent=agent, split=split, count=2, seed=7, out=split)
    run = sft(tiny_folder, demonstrations="train", group_size=2)
    assert replies(run) == [[block(">done"), block("submit")]] * 2 and run.metrics()[1]["groups_trained"] == 2
    with pytest.raises(ConfigError, match="no solved episode of these training tasks"):
        sft(tiny_folder, demonstrations="eval")


def test_the_policys_own_successes_are_trained(tiny_folder):
    run = sandgym.train(tiny_config(tiny_folder, algorithm="sft", demonstrations="policy", steps=1))
    assert 0 < run.metrics()[1]["trained_tokens"] == round(run.metrics()[1]["success"] * 12) < 12


def test_tasks_with_no_solution_are_refused(tiny_folder):
    with pytest.raises(ConfigError, match="no solution to learn from"):
        sandgym.train(tiny_config(tiny_folder, algorithm="sft"))


@pytest.mark.slow
def test_a_warm_start_is_evaluated_and_resumed_like_any_other_steps(tiny_folder):
    settings = {
        "algorithm": "ppo",
        "sft_steps": 2,
        "sft_lr": 0.02,
        "eval_every": 0,
        "eval": {"count": 1},
        "max_staleness": 1,
    }
    sft(tiny_folder, **settings, steps=2, out="o")
    lines = sft(tiny_folder, **settings, steps=4, out="o", resume=True).metrics()
    assert [(line["lr"], "value_loss" in line) for line in lines[1:]] == [(0.02, False)] * 2 + [(0.01, True)] * 2
    assert [line["step"] for line in lines if "eval_success" in line] == [0, 2, 4]


def test_an_oracle_run_on_a_harbor_folder_is_shown_as_its_typed_solution(tiny_folder, tmp_path):
    task = str(write_task(tmp_path / "task"))
    sandgym.run(task, agent="oracle", out="shown")
    assert replies(sft(tiny_folder, tasks=task, demonstrations="shown")) == [[block("touch done"), block("submit")]]
