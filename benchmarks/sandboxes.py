"""What `local` sandboxes cost when thousands are alive at once, and what a snapshot and a fork cost."""

import asyncio
import re
import statistics
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from measure import Comparison, Metrics, measure_medians, run_in_subprocess

import sandgym
from sandgym import Chat, Env, SandboxSpec
from sandgym.providers.local.provider import LocalProvider

NARROW = 32
WIDE = 2000, 3200
MIN_EPISODES = 640
FORKS = 50


def _sum_descendants_mb(pid: int | str) -> float:
    """Sum the private dirty memory of a process's descendants, in megabytes."""
    children = [child for path in Path(f"/proc/{pid}/task").glob("*/children") for child in path.read_text().split()]
    sizes = [
        re.findall(r"Private_Dirty:\s*(\d+)", Path(f"/proc/{child}/smaps_rollup").read_text())[0] for child in children
    ]
    return sum(map(int, sizes)) * 1024 / 1e6 + sum(map(_sum_descendants_mb, children))


class BarrierAgent:
    """An agent that waits until `width` sandboxes are alive at once. The first time, it measures their memory."""

    uses_model = False
    megabytes = 0.0
    seconds_measuring = 0.0

    def __init__(self, width: int) -> None:
        self._barrier = asyncio.Barrier(width)

    async def run(self, env: Env, chat: Chat) -> None:
        await env.step("sed -i s/Helo/Hello/ greet.sh")
        if await self._barrier.wait() == 0 and not BarrierAgent.megabytes:
            start = time.monotonic()
            BarrierAgent.megabytes = _sum_descendants_mb("self")
            BarrierAgent.seconds_measuring = time.monotonic() - start
        await self._barrier.wait()


def time_wide_run(width: int) -> Metrics:
    """Time episodes with `width` sandboxes alive at once, and measure the memory of each sandbox."""
    agent = {"name": "sandboxes:BarrierAgent", "width": width}
    episode_count = max(width, MIN_EPISODES)
    start = time.monotonic()
    episodes = sandgym.run(
        "hello", agent=agent, per_task=episode_count, concurrency=width, retries=0, record_diffs=False
    )
    assert all(episode.solved for episode in episodes)
    seconds = time.monotonic() - start - BarrierAgent.seconds_measuring
    return {"ms": seconds / episode_count * 1000, "sandbox_mb": BarrierAgent.megabytes / width}


def time_forks() -> Metrics:
    """Time a snapshot and fork of a sandbox with 20 files, and a new one with them, each until its shell runs."""
    files = {f"file{number}.py": "x" * 4000 for number in range(20)}
    new_seconds = []
    fork_seconds = []

    async def run() -> None:
        provider = LocalProvider()
        for _ in range(FORKS):
            start = time.monotonic()
            async with provider.open(SandboxSpec()) as sandbox:
                await sandbox.upload(files, ".")
                await sandbox.exec("true")
                opened = time.monotonic()
                new_seconds.append(opened - start)
                snapshot = await sandbox.snapshot()
                assert snapshot
                async with snapshot.open():
                    fork_seconds.append(time.monotonic() - opened)
                await snapshot.close()
        await provider.close()

    asyncio.run(run())
    return {"new_ms": 1000 * statistics.median(new_seconds), "fork_ms": 1000 * statistics.median(fork_seconds)}


def run_benchmark() -> Iterator[Comparison]:
    """Yield a fork's time over a new sandbox's, and an episode's time among many sandboxes over that among few."""
    [forks] = measure_medians(partial(run_in_subprocess, "sandboxes:time_forks"))
    detail = f"{forks['fork_ms']:.1f} ms, and a new sandbox {forks['new_ms']:.1f} ms"
    yield Comparison("fork_vs_new_sandbox", forks["fork_ms"] / forks["new_ms"], detail)
    runs = (partial(run_in_subprocess, "sandboxes:time_wide_run", width) for width in (NARROW, *WIDE))
    few, *wide_runs = measure_medians(*runs)
    for width, many in zip(WIDE, wide_runs, strict=True):
        detail = f"{few['ms']:.1f} and {many['ms']:.1f} ms an episode; {few['sandbox_mb']:.1f} and "
        detail += f"{many['sandbox_mb']:.1f} MB a sandbox; {few['mb']:.0f} and {many['mb']:.0f} MB in sandgym's process"
        yield Comparison(f"time_{NARROW}_to_{width}_sandboxes", many["ms"] / few["ms"], detail)
