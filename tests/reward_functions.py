"""Reward functions as users write them, which tests name by `module:attr`."""

import asyncio
import math
import sys
import time

import sandgym


def per_turn(episode, cost=1):
    return -cost * len(episode.turns)


async def parts(episode, task):
    return {"asked": len(task.steps), "messages": len(episode.transcript)}


class Constant:
    def __init__(self, value):
        self.value = value

    def __call__(self, episode):
        return self.value


def member(episode):
    """Differs within every group."""
    return int(episode.id.rpartition("-")[2]) / 10


def rank(episodes):
    return list(range(len(episodes)))


def too_few(episodes):
    return [1]


def faulty(episode, how):
    if how == "exit":
        sys.exit(0)
    if how == "cancel":
        raise asyncio.CancelledError
    if how == "hang":
        time.sleep(3)
    if how == "abort":
        raise sandgym.EpisodeAborted("not today")
    return {"nan": math.nan, "none": None, "text": "1", "nested": {"a": {"b": 1}}}[how]


class Rendezvous:
    """Returns only once two episodes are being scored at the same time."""

    def __init__(self):
        self.barrier = asyncio.Barrier(2)

    async def __call__(self, episode):
        await self.barrier.wait()
        return 0
