"""What a large data set costs: the time and memory of ten times the rows, and the disk of fifty images."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from measure import Comparison, Metrics, measure_medians, run_in_subprocess

import sandgym

IMAGE_COUNT = 50
BASE_MB = 500


def time_rows(count: int) -> Metrics:
    """Time importing rows of 12 kB in TACO's shape, and then a run on all of them, up to its first episode."""
    from sandgym.cli.main import main

    with open("rows.jsonl", "w") as file:
        for number in range(count):
            tests = {"inputs": [f"{number} " * 80] * 20, "outputs": [str(number)] * 20}
            file.write(json.dumps({"question": f"Print {number}. " * 200, "input_output": json.dumps(tests)}) + "\n")
    started = time.monotonic()
    sys.argv = ["sandgym", "tasks", "import", "rows.jsonl"]
    with suppress(SystemExit):
        main()
    imported = time.monotonic()
    with suppress(sandgym.RunError):
        sandgym.run("rows", agent="data_sets:StopAgent", concurrency=1)
    assert StopAgent.started_at
    return {"import": imported - started, "start": StopAgent.started_at - imported}


class StopAgent:
    """An agent that ends the run as soon as it has a sandbox."""

    uses_model = False
    started_at = 0.0

    async def run(self, env: sandgym.Env, chat: sandgym.Chat) -> None:
        StopAgent.started_at = time.monotonic()
        raise sandgym.RunError("started")


def _count_mb(folder: Path) -> float:
    return int(subprocess.check_output(["du", "-sB1", folder]).split()[0]) / 1e6


def measure_images() -> Iterator[Comparison]:
    """Run a task on each of fifty images that add 2 MB to one base, and compare the disk used with the base's size."""
    lab = Path(os.environ["SANDGYM_LAB"])
    registry = os.environ["SANDGYM_LAB_REGISTRY"]
    size = subprocess.check_output(["docker", "inspect", "--format={{.Size}}", f"{registry}/base"])
    dockerfile = f"FROM {registry}/base\nRUN head -c {BASE_MB * 10**6 - int(size)} /dev/urandom >/padding"
    subprocess.run(["docker", "build", "-q", "-t", f"{registry}/large", "-"], input=dockerfile.encode(), check=True)
    subprocess.run(["docker", "push", "-q", f"{registry}/large"], check=True)
    with tempfile.TemporaryDirectory() as scratch:
        tasks = []
        for number in range(IMAGE_COUNT):
            context = Path(scratch, str(number))
            context.mkdir()
            (context / "Dockerfile").write_text(
                f"FROM {registry}/large\nRUN head -c 2000000 /dev/urandom >/own{number}"
            )
            step = sandgym.Step(instruction="Wait.", grader=lambda shell: not shell.exec("ls /own* /padding").exit_code)
            tasks.append(sandgym.Task(steps=(step,), sandbox=sandgym.SandboxSpec(build=context)))
        episodes = sandgym.run(tasks, agent="nop", provider="local", concurrency=4, out=Path(scratch, "out"))
    assert all(episode.solved for episode in episodes)
    # The stores count whole, as an earlier benchmark may have put the base's first layer there.
    used = {"sandgym's store": _count_mb(lab / "cache/sandgym/images"), "buildah's": _count_mb(lab / "buildah")}
    detail = ", and ".join(f"{megabytes:.0f} MB in {name}" for name, megabytes in used.items())
    yield Comparison("disk_of_50_images", used["sandgym's store"] / BASE_MB, f"{detail}, on a base of {BASE_MB} MB")


def run_benchmark() -> Iterator[Comparison]:
    """Yield the ratios of 50,000 rows to 5,000, and then that of fifty images to their base."""
    small, large = measure_medians(*(partial(run_in_subprocess, "data_sets:time_rows", n) for n in (5000, 50_000)))
    for name, unit in (("import", "s"), ("start", "s"), ("mb", "MB")):
        yield Comparison(f"rows_{name}", large[name] / small[name], f"{small[name]:.3g} and {large[name]:.3g} {unit}")
    yield from measure_images()
