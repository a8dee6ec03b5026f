"""Retiring tasks, and bringing them back."""

import json
from collections import Counter
from dataclasses import asdict, replace

import pytest
from batches import make_episode
from helpers import load, make_step
from pydantic import TypeAdapter

import sandgym
from sandgym import RunError, Task
from sandgym.loops.config import load_config
from sandgym.loops.training.draw_filter import DrawFilter
from sandgym.records import Group
from sandgym.runs.checkpoints import Cursor

REWARDS = {"easy": (1, 1), "fair": (0, 1), "hard": (0, 0)}
FIXED = [Task(id=name, kind="one-repository", steps=(make_step(),)) for name in REWARDS]


@sandgym.family
def mixed(draw):
    return Task(kind=list(REWARDS)[draw.index % 3], steps=(make_step(),), files={"salt": str(draw.rng.random())})


def simulate(tasks, steps, cursor=None, **curriculum):
    """Run steps of three draws. Returns the names drawn in each, and the cursor as a checkpoint would store it."""
    config = load_config({"tasks": tasks, "curriculum": {"min_episodes": 4, **curriculum}}, {})
    task_set = config.task_set()
    cursor = cursor or Cursor()
    draws = DrawFilter(config, task_set, cursor)
    next_draw, drawn = cursor.next, []
    for step in steps:
        groups = []
        drawn.append([])
        for _ in range(3):
            next_draw = draws.find_next(next_draw) + 1
            task = task_set.draw(next_draw - 1, 0)
            name = task.id if task.id in REWARDS else task.kind
            drawn[-1].append(name)
            groups.append(
                Group(tuple(replace(make_episode(None, r), task=task.id, kind=task.kind) for r in REWARDS[name]))
            )
        draws.record(groups, step)
    return drawn, TypeAdapter(Cursor).validate_json(json.dumps(asdict(draws.add_state(Cursor(next=next_draw)))))


@pytest.mark.parametrize("tasks", [FIXED, mixed], ids=["fixed", "family"])
def test_tasks_are_retired_and_come_back_in_turn(tasks):
    drawn, _ = simulate(tasks, range(1, 13), return_every=5, return_share=0.5)
    assert all(set(step) == set(REWARDS) for step in drawn[:2])
    assert all(set(step) == {"fair"} for step in drawn[2:5])
    first, second = ({name for step in span for name in step} - {"fair"} for span in (drawn[5:10], drawn[10:]))
    assert len(first) == len(second) == 1 and first != second


@pytest.mark.parametrize("stop", [1, 3, 6])
def test_a_resume_draws_what_an_unbroken_run_would(stop):
    unbroken, _ = simulate(mixed, range(1, 13), return_every=5)
    before, cursor = simulate(mixed, range(1, stop + 1), return_every=5)
    assert before + simulate(mixed, range(stop + 1, 13), cursor, return_every=5)[0] == unbroken


def test_a_warm_start_passes_the_curriculums_state_on():
    _, cursor = simulate(mixed, range(1, 4))
    warm_start = load_config({"tasks": mixed, "curriculum": {}, "sft_steps": 1}, {}).phases[0]
    assert (
        cursor.curriculum.retired
        and DrawFilter(warm_start, load(mixed), cursor).add_state(Cursor(next=cursor.next)) == cursor
    )


def test_when_all_are_retired_some_come_back_with_a_warning(caplog):
    drawn, _ = simulate([FIXED[0], FIXED[2]], range(1, 7), return_share=0)
    assert {name for step in drawn[2:] for name in step} == {"easy", "hard"}
    assert caplog.text.count("retired every task") == 1


def test_task_weights_set_the_shares_and_must_leave_something():
    tasks = load(mixed)
    draws = DrawFilter(load_config({"tasks": mixed}, {}), tasks, Cursor(task_weights={"easy": 3, "hard": 0}))
    kept = draws.list_kept(0)
    counts = Counter(tasks.draw(next(kept), 0).kind for _ in range(400))
    assert counts["hard"] == 0 and counts["easy"] / 400 == pytest.approx(0.75, abs=0.06)
    draws.set_task_weights({"mixed": 0})
    with pytest.raises(RunError, match="leave no task"):
        draws.find_next(0)


@pytest.mark.slow
def test_a_run_keeps_its_curriculum_in_its_checkpoints(tiny_folder):
    from letters import letters, tiny_config

    config = tiny_config(tiny_folder, tasks=[letters, "hello"], groups_per_step=2, curriculum={"min_episodes": 12})
    sandgym.train(config, steps=1, out="o")
    run = sandgym.train(config, steps=3, out="o", resume=True)
    assert [line["retired_hard"] for line in run.metrics()[1:]] == [1, 1, 1]
    assert {e.step for e in run.episodes() if (e.split, e.task) == ("train", "hello")} == {0}
