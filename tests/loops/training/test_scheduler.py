"""Which groups make up each batch."""

import asyncio
import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
from batches import make_episode
from helpers import make_task
from hypothesis import given
from hypothesis import strategies as st

from sandgym import RunError
from sandgym.loops.config import Config
from sandgym.loops.training.scheduler import RolloutScheduler
from sandgym.records import Group
from sandgym.runs.checkpoints import Cursor


def group_of(draw, version, rewards, kind=""):
    return Group(tuple(replace(make_episode(None, r, kind=kind), draw=draw, step=version) for r in rewards))


def is_trainable(group):
    return len({episode.reward for episode in group.episodes} - {None}) > 1


def make_scheduler(run_group, step=0, cursor=None, kinds=("",), prefetch=lambda task_id: None, **settings):
    """Its tasks have `kinds` in turn, and their ids are their kinds."""
    tasks = SimpleNamespace(
        task_id_of_draw=lambda draw, seed: kinds[draw % len(kinds)],
        draw=lambda draw, seed: make_task(kind=kinds[draw % len(kinds)]),
    )
    worker = SimpleNamespace(
        run_group=lambda request: run_group(request.task_id, request.draw, request.version),
        prefetch=prefetch,
        prestart=lambda task_ids, version: None,
    )
    return RolloutScheduler(Config(tasks="hello", **settings), tasks, worker, step, cursor or Cursor())


async def ticks(count):
    for _ in range(count):
        await asyncio.sleep(0)


async def batches(scheduler, steps):
    found = []
    async with scheduler:
        for step in steps:
            scheduler.set_sampler_version(step)
            found.append(await scheduler.next_batch())
            await ticks(5)  # the update
            scheduler.mark_batch_consumed()
    return found


def draws_of(found):
    return [[group.episodes[0].draw for group in batch] for batch in found]


def random_rollout(luck, timing):
    async def run_group(task, draw, version):
        await ticks(random.Random(f"{timing}-{draw}").choice([0, 1, 3, 60]))
        return group_of(draw, version, random.Random(f"{luck}-{draw}").choice([(0, 1), (0, 1), (1, 1), (None, 1)]))

    return run_group


@given(st.integers(0, 3), st.integers(1, 4), st.integers(0, 3), st.integers(1, 7), st.integers(0, 99))
def test_each_draw_is_consumed_once_and_never_too_stale_across_a_stop(staleness, size, refills, stop, luck):
    settings = {"max_staleness": staleness, "groups_per_step": size, "max_refills": refills, "steps": 8}

    async def scenario():
        first = make_scheduler(random_rollout(luck, 0), **settings)
        found = await batches(first, range(stop))
        second = make_scheduler(random_rollout(luck, 1), stop, first.cursor, **settings)
        return found + await batches(second, range(stop, 8)), second.cursor

    found, cursor = asyncio.run(scenario())
    consumed = [draw for batch in draws_of(found) for draw in batch]
    assert sorted([*consumed, *cursor.in_flight]) == list(range(cursor.next))
    for step, batch in enumerate(found):
        assert all(0 <= step - group.episodes[0].step <= staleness for group in batch)
        assert sum(map(is_trainable, batch)) >= size or len(batch) >= size + refills
    assert all(batch == sorted(batch) for batch in draws_of(found))


@given(st.integers(0, 99), st.booleans())
def test_with_no_staleness_timing_changes_no_batch(luck, by_rate):
    settings = {"groups_per_step": 3, "max_refills": 2, "steps": 4, "draw_by_pass_rate": by_rate}
    one, other = (
        draws_of(asyncio.run(batches(make_scheduler(random_rollout(luck, t), **settings), range(4)))) for t in (0, 1)
    )
    assert one == other


async def test_a_straggler_is_overtaken_and_then_waited_for():
    release, started = asyncio.Event(), []

    async def run_group(task, draw, version):
        started.append(draw)
        if draw == 0:
            await release.wait()
        return group_of(draw, version, (0, 1))

    async with make_scheduler(run_group, max_staleness=2, groups_per_step=1) as scheduler:
        taken = []
        for step in range(2):
            scheduler.set_sampler_version(step)
            taken.append(await scheduler.next_batch())
            scheduler.mark_batch_consumed()
        scheduler.set_sampler_version(2)
        waiting = asyncio.create_task(scheduler.next_batch())
        await ticks(50)
        assert not waiting.done() and started == [0, 1, 2, 3, 4] and scheduler.cursor.in_flight == (0, 3, 4)
        release.set()
        assert draws_of([*taken, await waiting]) == [[1], [2], [0]]
        assert 0 in scheduler.cursor.in_flight  # until the update is in


async def test_refills_stop_at_their_cap():
    async def run_group(task, draw, version):
        return group_of(draw, version, (0, draw == 1))

    assert draws_of(await batches(make_scheduler(run_group, groups_per_step=2, max_refills=3), range(1))) == [
        [0, 1, 2, 3, 4]
    ]


async def test_drawing_by_pass_rate_favours_tasks_that_are_sometimes_solved():
    rewards = {"easy": (1, 1), "fair": (0, 1), "hard": (0, 0)}

    async def run_group(task, draw, version):
        return group_of(draw, version, rewards[task], task)

    scheduler = make_scheduler(run_group, kinds=[*rewards], draw_by_pass_rate=True, max_refills=0)
    late = Counter(group.episodes[0].kind for batch in (await batches(scheduler, range(40)))[10:] for group in batch)
    assert late["fair"] > 3 * max(late["easy"], late["hard"]) and min(late["easy"], late["hard"]) > 0


async def test_a_groups_failure_ends_the_run():
    async def run_group(task, draw, version):
        await asyncio.sleep(1000 * draw)
        raise RunError("no more")

    with pytest.raises(RunError, match="no more"):
        await batches(make_scheduler(run_group), range(1))
