"""Opening a run of 100,000 episodes, beside reading its log once as JSON."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from dataclasses import replace
from pathlib import Path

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
    with subprocess.Popen(
        [sys.executable, "-m", "sandgym", "view", run, "--port", "0"], stdout=subprocess.PIPE
    ) as server:
        assert server.stdout
        url = re.findall(r"http\S+", server.stdout.readline().decode())[0]
        for what in ("runs", "curves", "grid", "aborts", "episodes"):
            urllib.request.urlopen(f"{url}api/{what}?run={run.name}").read()
        seconds, status = time.monotonic() - start, Path(f"/proc/{server.pid}/status").read_text()
        server.terminate()
    return seconds, int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1000


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "run")
        seeds = sandgym.run(config="demo", count=10, out=out)
        grow(sandgym.RunFolder.open(out), seeds)
        os.environ["XDG_CACHE_HOME"] = scratch
        start = time.monotonic()
        with (out / "episodes.jsonl").open() as lines:
            assert sum(bool(json.loads(line)) for line in lines) == EPISODES
        reading = time.monotonic() - start
        print(f"reading {(out / 'episodes.jsonl').stat().st_size / 1e6:.0f} MB as JSON: {reading:.1f} s")
        for name in ("first open, which indexes", "once indexed"):
            seconds, megabytes = opened(out)
            print(f"{name}: {seconds:.1f} s, {seconds / reading:.2f}x that, in {megabytes:.0f} MB")


if __name__ == "__main__":
    main()
