"""Times opening a run of 100,000 episodes in the viewer, against reading its log once as JSON."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from measure import Comparison, read_peak_mb

import sandgym
from sandgym.records import BatchRecord

EPISODES = 100_000
GROUP_SIZE = 8
EPISODES_PER_STEP = 256


def pad_run(run: sandgym.RunFolder, originals: list[sandgym.Episode]) -> None:
    """Add steps of renamed copies of `originals` to a training run until it has `EPISODES` episodes."""
    first_line = run.metrics()[1]
    numbers = range(len(originals), EPISODES)
    for version, start in enumerate(range(0, len(numbers), EPISODES_PER_STEP), 1):
        episodes = [
            replace(
                originals[number % len(originals)],
                id=f"copy-{number}",
                group=f"copy-{number // GROUP_SIZE}",
                task=f"task-{number // GROUP_SIZE}",
                split="train",
                step=version,
            )
            for number in numbers[start : start + EPISODES_PER_STEP]
        ]
        for episode in episodes:
            run.add_episode(episode)
        groups = tuple({episode.group for episode in episodes})
        run.add_batch(BatchRecord(version + 1, groups, tuple(episode.id for episode in episodes)))
        run.add_metrics(first_line | {"step": version + 1})


def time_viewer(run: Path) -> tuple[float, float]:
    """Return the seconds from the command to every view's first answer, and the server's peak megabytes."""
    start = time.monotonic()
    argv = [sys.executable, "-m", "sandgym", "view", str(run), "--port", "0"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, env=os.environ | {"XDG_CACHE_HOME": str(run.parent)}) as server:
        assert server.stdout
        url = re.findall(r"http\S+", server.stdout.readline().decode())[0]
        for endpoint in ("runs", "diagnosis", "curves", "tasks", "aborts", "episodes"):
            urllib.request.urlopen(f"{url}api/{endpoint}?run={run.name}").read()
        seconds = time.monotonic() - start
        megabytes = read_peak_mb(server.pid)
        server.terminate()
    return seconds, megabytes


def run_benchmark() -> Iterator[Comparison]:
    """Yield the reading time over the viewer's, at first and then with its index already built."""
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "run")
        run = sandgym.train("demo", steps=1, eval={"count": 10}, out=out)
        pad_run(run, list(run.episodes()))
        start = time.monotonic()
        with (out / "episodes.jsonl").open() as lines:
            assert sum(bool(json.loads(line)) for line in lines) == EPISODES
        reading = time.monotonic() - start
        size = (out / "episodes.jsonl").stat().st_size / 1e6
        for key in ("first_view_vs_reading", "indexed_view_vs_reading"):
            seconds, megabytes = time_viewer(out)
            detail = f"reading {size:.0f} MB {reading:.1f} s, the viewer {seconds:.1f} s in {megabytes:.0f} MB"
            yield Comparison(key, reading / seconds, detail)
