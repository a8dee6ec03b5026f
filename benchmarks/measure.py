"""What the benchmarks share. Peers' environments import this too, so it keeps to the standard library."""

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

Numbers = dict[str, float]


@dataclass(frozen=True)
class Figure:
    key: str
    ratio: float
    detail: str


def apart(target: str, *arguments: Any, peer: str | None = None) -> Numbers:
    """Call `module:function` in a new process and an empty folder. Its peak memory is added, as `mb`."""
    python = f"{os.environ['SANDGYM_PEERS']}/{peer}/bin/python" if peer else sys.executable
    with tempfile.TemporaryDirectory() as scratch:
        argv = [python, __file__, target, json.dumps(arguments)]
        done = subprocess.run(argv, cwd=scratch, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{target} failed:\n{done.stderr[-4000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def medians(*sides: Callable[[], Numbers], repeats: int = REPEATS) -> list[Numbers]:
    """The sides take turns, so that a slow minute of the machine falls on them all."""
    rounds = [[side() for side in sides] for _ in range(repeats)]
    return [
        {name: statistics.median(run[name] for run in runs) for name in runs[0]} for runs in zip(*rounds, strict=True)
    ]


def peak_mb(pid: int | str = "self") -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1024 / 1e6


def fast_dtype() -> str:
    """Where the CPU lacks bfloat16, it is emulated, and no user of any library would choose it."""
    return "bfloat16" if "avx512_bf16" in Path("/proc/cpuinfo").read_text() else "float32"


if __name__ == "__main__":
    numbers = pkgutil.resolve_name(sys.argv[1])(*json.loads(sys.argv[2]))
    print("\n" + json.dumps({**numbers, "mb": peak_mb()}))
