"""Checks that costs stay flat as a run gets longer or deeper. Each ratio is the large case over the small."""

import asyncio
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from measure import MODEL, Comparison, Metrics, measure_medians, run_in_subprocess

import sandgym
from sandgym.policy.engine import Completion, Request

TOTAL_TURNS = 2000


def time_long_run(episodes: int) -> Metrics:
    """Time many episodes. This uses the command line, since `sandgym.run` keeps each episode to return it."""
    from sandgym.cli.main import main

    sys.argv = ["sandgym", "run", "hello", "--agent", "oracle", "-n", str(episodes), "--out", "out"]
    with suppress(SystemExit):
        main()
    [line] = sandgym.RunFolder.open("out").metrics()
    assert (line["episodes"], line["aborted"], line["success"]) == (episodes, 0, 1)
    return {"ms": line["seconds"] / episodes * 1000}


class InstantEngine:
    """An engine that takes no time, so that all of a turn's cost is ours."""

    def __init__(self, ids: tuple[int, ...]) -> None:
        self._reply = Completion(ids=ids, logprobs=(-1.0,) * len(ids), versions=(0,) * len(ids), finish="stop")

    async def generate(self, request: Request) -> Completion:
        return self._reply


def time_deep_run(turns: int) -> Metrics:
    """Time a turn in episodes of `turns` turns each."""
    from transformers import AutoTokenizer

    from sandgym.loops.config import load_config
    from sandgym.loops.rollout.pool import RolloutPool
    from sandgym.policy.chat import Policy
    from sandgym.policy.rendering.template import Template

    template = Template(AutoTokenizer.from_pretrained(MODEL), {})
    policy = Policy(InstantEngine(template.encode("```bash\nseq 30\n```<|im_end|>")), template, 10**6, 1.0)

    async def run() -> Metrics:
        config = load_config({"tasks": "hello", "concurrency": 1, "limits": {"turns": turns}}, {})
        async with RolloutPool(config) as pool:
            tasks = config.task_set().fixed
            await pool.prepare(tasks, 1)
            episodes = await pool.run(pool.make_jobs(tasks[0], "eval", 0, TOTAL_TURNS // turns, policy))
        assert all(len(episode.turns) == turns and len(episode.trajectory.rows()) == 1 for episode in episodes)
        return {"ms": sum(e.timings["agent"] + e.timings["sampling"] for e in episodes) / TOTAL_TURNS * 1000}

    return asyncio.run(run())


def time_command(*argv: str) -> Metrics:
    """Time a program in an empty folder."""
    with tempfile.TemporaryDirectory() as scratch:
        start = time.monotonic()
        subprocess.run(argv, cwd=scratch, check=True, capture_output=True)
        return {"seconds": time.monotonic() - start}


def _compare_sizes(key: str, small: Metrics, large: Metrics, name: str, unit: str) -> Comparison:
    return Comparison(key, large[name] / small[name], f"{small[name]:.3g} and {large[name]:.3g} {unit}")


def run_benchmark() -> Iterator[Comparison]:
    """Yield the start-up ratios, and then how time and memory grow with turns and episodes."""
    program = str(Path(sys.executable).with_name("sandgym"))
    floor, help_command, oracle_run = measure_medians(
        partial(time_command, sys.executable, "-c", "import asyncio"),
        partial(time_command, program, "--help"),
        partial(time_command, program, "run", "hello", "--agent", "oracle"),
        repeats=11,
    )
    for key, side in (("help_vs_python", help_command), ("oracle_run_vs_python", oracle_run)):
        detail = f"{side['seconds']:.2f} s, and Python with asyncio {floor['seconds']:.3f} s"
        yield Comparison(key, side["seconds"] / floor["seconds"], detail)

    few, many = measure_medians(*(partial(run_in_subprocess, "growth:time_deep_run", turns) for turns in (10, 100)))
    yield _compare_sizes("time_10_to_100_turns", few, many, "ms", "ms a turn")
    # One run of each is enough, since each is a mean of many episodes already.
    few, many = (run_in_subprocess("growth:time_long_run", episodes) for episodes in (1000, 10_000))
    yield _compare_sizes("time_1k_to_10k_episodes", few, many, "ms", "ms an episode")
    yield _compare_sizes("memory_1k_to_10k_episodes", few, many, "mb", "MB")
