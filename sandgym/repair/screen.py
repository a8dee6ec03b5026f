"""The program that sorts mutations in a sandbox. For each pair of code and tests in cases.json, it writes a verdict.

It counts executed lines in place of time, so that every machine makes the same tasks.
"""

import json
import os
import random
import resource
import sys
from typing import Any

MAX_LINES = 300_000
MAX_SECONDS = 20  # for a single line that never ends
MAX_BYTES = 2**29
VERDICTS = "passes", "fails", "slow"  # by exit code


def run_case(source: str, name: str, tests: str) -> int:
    """Run tests on the function `name` of `source`, and return the index of the verdict."""
    lines_left = MAX_LINES

    def count_line(*_: Any) -> Any:
        nonlocal lines_left
        lines_left -= 1
        if lines_left < 0:
            os._exit(2)
        return count_line

    resource.setrlimit(resource.RLIMIT_CPU, (MAX_SECONDS, MAX_SECONDS))
    resource.setrlimit(resource.RLIMIT_AS, (MAX_BYTES, MAX_BYTES))
    random.seed(0)
    scope: dict[str, Any] = {}
    sys.settrace(count_line)
    try:
        exec(source, scope)
        exec(tests, {name: scope[name]})
    except (MemoryError, RecursionError):
        return 2
    except Exception:
        return 1
    return 0


def run_in_child(case: list[str]) -> str:
    if (child := os.fork()) == 0:
        os._exit(run_case(*case))
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return VERDICTS[status] if status in (0, 1) else "slow"


if __name__ == "__main__":
    with open("cases.json") as cases, open("verdicts.json", "w") as verdicts:
        json.dump([run_in_child(case) for case in json.load(cases)], verdicts)
