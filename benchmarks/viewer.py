"""Opening a run of 100,000 episodes, beside reading its log once as JSON."""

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

from measure import Figure, peak_mb

import sandgym

EPISODES, GROUP, STEP = 100_000, 8, 256


def grow(run: sandgym.RunFolder, seeds: list[sandgym.Episode]) -> None:
    for number in range(EPISODES - len(seeds)):
        names = {"id": f"train-{number}", "group": f"train-{number // GROUP}", "split": "train", "step": number // STEP}
        run.add_episode(replace(seeds[number % len(seeds)], **names))
        if number % STEP == 0:
            run.add_metrics({"step": number // STEP + 1, "reward_mean": 0.5})


def opened(run: Path) -> tuple[float, float]:
    """Seconds from the command to every view's first answer, and the server's peak megabytes."""
    start = time.monotonic()
    argv = [sys.executable, "-m", "sandgym", "view", str(run), "--port", "0"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, env=os.environ | {"XDG_CACHE_HOME": str(run.parent)}) as server:
        assert server.stdout
        url = re.findall(r"http\S+", server.stdout.readline().decode())[0]
        for what in ("runs", "curves", "grid", "aborts", "episodes"):
            urllib.request.urlopen(f"{url}api/{what}?run={run.name}").read()
        seconds, megabytes = time.monotonic() - start, peak_mb(server.pid)
        server.terminate()
    return seconds, megabytes


def figures() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "run")
        seeds = sandgym.run(config="demo", count=10, out=out)
        grow(sandgym.RunFolder.open(out), seeds)
        start = time.monotonic()
        with (out / "episodes.jsonl").open() as lines:
            assert sum(bool(json.loads(line)) for line in lines) == EPISODES
        reading, size = time.monotonic() - start, (out / "episodes.jsonl").stat().st_size / 1e6
        for key in ("first_view_vs_reading", "indexed_view_vs_reading"):
            seconds, megabytes = opened(out)
            detail = f"reading {size:.0f} MB {reading:.1f} s, the viewer {seconds:.1f} s in {megabytes:.0f} MB"
            yield Figure(key, reading / seconds, detail)
