"""Helpers that the benchmarks share. Peers' environments import them too, so they use only the standard library."""

import json
import os
import pkgutil
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPEATS = 3
# What the command `sandgym train` sets on a CPU. A peer that trains gets it too.
TRAINING_ALLOCATOR = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}

Metrics = dict[str, float]


@dataclass(frozen=True)
class Comparison:
    """One row of the results: a ratio, and in `detail` the measurements behind it."""

    key: str
    ratio: float
    detail: str


def run_in_subprocess(
    target: str, *arguments: Any, peer: str | None = None, env: dict[str, str] | None = None
) -> Metrics:
    """Call `module:function` in a new process and an empty folder, and add its peak memory to its metrics, as `mb`.

    With `peer`, it runs in that peer's virtual environment. `env` adds variables.
    """
    python = f"{os.environ['SANDGYM_PEERS']}/{peer}/bin/python" if peer else sys.executable
    with tempfile.TemporaryDirectory() as scratch:
        argv = [python, __file__, target, json.dumps(arguments)]
        process = subprocess.run(argv, cwd=scratch, env=os.environ | (env or {}), capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"{target} failed:\n{process.stderr[-4000:]}")
    return json.loads(process.stdout.splitlines()[-1])


def measure_medians(*sides: Callable[[], Metrics], repeats: int = REPEATS) -> list[Metrics]:
    """Return each side's median metrics. The sides take turns, so that a slow minute affects them all."""
    rounds = [[side() for side in sides] for _ in range(repeats)]
    return [
        {name: statistics.median(run[name] for run in runs) for name in runs[0]} for runs in zip(*rounds, strict=True)
    ]


def read_peak_mb(pid: int | str = "self") -> float:
    """Read a process's peak resident memory, in megabytes."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1024 / 1e6


def pick_cpu_dtype() -> str:
    """Choose bfloat16 only if the CPU has it. Elsewhere it is emulated, and no user of any library would choose it."""
    return "bfloat16" if "avx512_bf16" in Path("/proc/cpuinfo").read_text() else "float32"


if __name__ == "__main__":
    metrics = pkgutil.resolve_name(sys.argv[1])(*json.loads(sys.argv[2]))
    print("\n" + json.dumps({**metrics, "mb": read_peak_mb()}))
