"""Training when one command in ten takes 20 s and the rest 0.1 s, with staleness and without."""

import random
from collections.abc import Iterator
from functools import partial
from itertools import count

from measure import MODEL, Figure, Numbers, apart, medians
from step import length

import sandgym
from sandgym import Chat, Draw, Env, Message, Step, Task

STEPS, GROUPS, SIZE, STALENESS = 8, 2, 8, 3


class Waiter:
    """Exactly one of each ten commands is slow, at a place that the seed decides."""

    def __init__(self, seed: int) -> None:
        rng = random.Random(seed)
        self._seconds = (seconds for _ in count() for seconds in rng.sample([20, *[0.1] * 9], 10))

    async def run(self, env: Env, chat: Chat) -> None:
        seconds = 0 if "/eval-" in env.task.id else next(self._seconds)
        reply = await chat.complete([Message("user", env.instruction)])
        await env.step(f"sleep {seconds}; echo {len(reply.text)} >length")


@sandgym.family
def numbers(draw: Draw) -> Task:
    return Task(steps=(Step(instruction=f"Tell a story about the year {draw.rng.randrange(2000)}.", grader=length),))


def trained(staleness: int, seed: int) -> Numbers:
    config = {"model": MODEL, "agent": {"name": "stragglers:Waiter", "seed": seed}, "limits": {"tokens_per_turn": 8}}
    config |= {"groups_per_step": GROUPS, "group_size": SIZE, "concurrency": GROUPS * SIZE * (STALENESS + 1)}
    config |= {"steps": STEPS, "eval": {"count": 1}, "eval_every": 0, "checkpoint_every": 0}
    lines = sandgym.train(config, tasks=numbers, max_staleness=staleness, seed=seed).metrics()[1:]
    assert all(line["staleness_max"] <= staleness and not line["aborted"] for line in lines)
    return {"rate": 60 * SIZE * sum(line["groups_trained"] for line in lines) / sum(line["seconds"] for line in lines)}


def figures() -> Iterator[Figure]:
    def side(staleness: int, seeds: Iterator[int]) -> Numbers:
        return apart("stragglers:trained", staleness, next(seeds))

    sync, ahead = medians(partial(side, 0, count()), partial(side, STALENESS, count()))
    detail = f"{ahead['rate']:.0f} episodes a minute at max_staleness={STALENESS}, {sync['rate']:.0f} at 0"
    yield Figure("async_vs_sync", ahead["rate"] / sync["rate"], detail)
