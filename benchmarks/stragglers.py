"""Measures training throughput when one command in ten takes 20 s and the rest 0.1 s, async and sync."""

import random
from collections.abc import Iterator
from functools import partial
from itertools import count

from measure import MODEL, Comparison, Metrics, measure_medians, run_in_subprocess
from step import grade_length

import sandgym
from sandgym import Chat, Draw, Env, Message, Step, Task

STEPS = 8
GROUPS = 2
GROUP_SIZE = 8
STALENESS = 3


class Waiter:
    """An agent whose command sleeps. Exactly one in each ten is slow, at a position that the seed decides."""

    def __init__(self, seed: int) -> None:
        rng = random.Random(seed)
        self._seconds = (seconds for _ in count() for seconds in rng.sample([20, *[0.1] * 9], 10))

    async def run(self, env: Env, chat: Chat) -> None:
        seconds = 0 if "/eval-" in env.task.id else next(self._seconds)
        reply = await chat.complete([Message("user", env.instruction)])
        await env.step(f"sleep {seconds}; echo {len(reply.text)} >length")


@sandgym.family
def numbers(draw: Draw) -> Task:
    return Task(
        steps=(Step(instruction=f"Tell a story about the year {draw.rng.randrange(2000)}.", grader=grade_length),)
    )


def measure_throughput(staleness: int, seed: int) -> Metrics:
    """Train once, and return the episodes trained in a minute."""
    config = {"model": MODEL, "agent": {"name": "stragglers:Waiter", "seed": seed}, "limits": {"tokens_per_turn": 8}}
    config |= {
        "groups_per_step": GROUPS,
        "group_size": GROUP_SIZE,
        "concurrency": GROUPS * GROUP_SIZE,  # all that the synchronous side can use
    }
    config |= {"steps": STEPS, "eval": {"count": 1}, "eval_every": 0, "checkpoint_every": 0}
    lines = sandgym.train(config, tasks=numbers, max_staleness=staleness, seed=seed).metrics()[1:]
    assert all(line["staleness_max"] <= staleness and not line["aborted"] for line in lines)
    episodes = GROUP_SIZE * sum(line["groups_trained"] for line in lines)
    return {"rate": 60 * episodes / sum(line["seconds"] for line in lines)}


def run_benchmark() -> Iterator[Comparison]:
    """Yield the throughput with staleness over that without."""

    def side(staleness: int, seeds: Iterator[int]) -> Metrics:
        return run_in_subprocess("stragglers:measure_throughput", staleness, next(seeds))

    sync, stale = measure_medians(partial(side, 0, count()), partial(side, STALENESS, count()))
    detail = f"{stale['rate']:.0f} episodes a minute at max_staleness={STALENESS}, {sync['rate']:.0f} at 0"
    yield Comparison("async_vs_sync", stale["rate"] / sync["rate"], detail)
