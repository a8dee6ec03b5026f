"""The program that `program_tests.py` runs in the agent's sandbox: `run` tries each input, and `call` is one test.

It needs only the standard library of any Python from 3.8.
"""

from __future__ import annotations

import json
import math
import os
import resource
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from types import ModuleType
from typing import Any

MAX_OUTPUT_BYTES = 2**25
# What judges of function problems import for a solution. Their starter code names `List` and the like.
PRELUDE = """
from typing import *
from bisect import *
from collections import *
from functools import *
from heapq import *
from itertools import *
from math import *
from builtins import pow
import bisect, collections, functools, heapq, itertools, math, operator, random, re, string, sys
sys.setrecursionlimit(50_000)
"""


def run_tests(inputs: list[str], function: str, cpu_seconds: float, wall_seconds: float) -> list[dict[str, str]]:
    """Run solution.py on each input, up to the first that it crashes on or is too slow for."""
    command = [sys.executable, "-B", *([__file__, "call", function] if function else ["solution.py"])]
    results: list[dict[str, str]] = []
    for text in inputs:
        results.append(run_test(command, text, cpu_seconds, wall_seconds))
        if "error" in results[-1]:
            break
    return results + [{"error": "it was not run"}] * (len(inputs) - len(results))


def run_test(command: list[str], text: str, cpu_seconds: float, wall_seconds: float) -> dict[str, str]:
    def set_limits() -> None:
        resource.setrlimit(resource.RLIMIT_CPU, (math.ceil(cpu_seconds), math.ceil(cpu_seconds) + 1))
        resource.setrlimit(resource.RLIMIT_FSIZE, (MAX_OUTPUT_BYTES, MAX_OUTPUT_BYTES))

    # Files, and not pipes: programs ask for the size of stdin, and a child that they leave would hold a pipe open.
    with tempfile.TemporaryFile() as stdin, tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        stdin.write(text.encode(errors="replace"))
        stdin.seek(0)
        process = subprocess.Popen(
            command, stdin=stdin, stdout=stdout, stderr=stderr, preexec_fn=set_limits, start_new_session=True
        )
        with suppress(subprocess.TimeoutExpired):
            process.wait(wall_seconds)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        if process.returncode in (None, -signal.SIGXCPU):
            return {"error": f"it took more than {cpu_seconds:g} s"}
        if process.returncode:
            stderr.seek(max(0, stderr.tell() - 800))
            return {"error": f"exit code {process.returncode}: {stderr.read().decode(errors='replace')}"}
        stdout.seek(0)
        return {"output": stdout.read().decode(errors="replace")}


def call_function(name: str) -> None:
    """Call solution.py's function on the arguments from stdin, and print its result. Its own prints go to stderr."""
    result_file = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    sys.path[0] = os.getcwd()
    sys.modules["solution"] = ModuleType("solution")
    scope = vars(sys.modules["solution"])
    exec(PRELUDE, scope)
    with open("solution.py", "rb") as source:
        exec(compile(source.read(), "solution.py", "exec"), scope)
    function = getattr(scope["Solution"](), name) if hasattr(scope.get("Solution"), name) else scope[name]
    with result_file:
        json.dump(function(*json.load(sys.stdin)), result_file, default=to_plain_value)


def to_plain_value(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else list(value)


if __name__ == "__main__" and sys.argv[1] == "call":
    call_function(sys.argv[2])
elif __name__ == "__main__":
    with open("/tests/given.json") as file:
        response = run_tests(**json.load(file))
    with open("/logs/verifier/out.json", "w") as file:
        json.dump(response, file)
