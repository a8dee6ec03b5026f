"""Making a task of each bug."""

import hashlib
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from sandgym.envs.grading.builtin.function_tests import FunctionTestsGrader
from sandgym.envs.grading.graders import Grade
from sandgym.envs.task import Step, Task, Verifier
from sandgym.providers.base import Executable, Shell
from sandgym.repair.bugs import find_bugs
from sandgym.repair.functions import Function, read_functions
from sandgym.repair.solutions import find_changed_token, write_solutions
from sandgym.tasktools.mutate.operators import Mutation

Part = Literal["train", "validation", "held out"]

# Functions are dealt out to the parts in this cycle, by their number in HumanEval.
PARTS: tuple[Part, ...] = ("train", "held out", "train", "validation", "train", "held out", "train", "held out")
MAX_BUGS = {"train": 16, "validation": 10, "held out": 10}  # of one function
TEST_SECONDS = 5
INSTRUCTION = "Fix the bug in solution.py. `./edit START NEW` changes the last token of START, if test.py then passes."
EDIT = Executable(b"#!/usr/bin/env -S python3 -SB\n" + Path(__file__).with_name("edit.py").read_bytes())
KINDS = {"constant": r"\d|True|False", "comparison": r"[<>]|[=!]=", "arithmetic": r"[-+*/]"}  # by the wrong token


@dataclass(frozen=True)
class RepairGrader:
    """Gives 1 if solution.py passes all its function's `tests`. The `buggy_source` is known not to."""

    buggy_source: str
    tests: FunctionTestsGrader

    async def __call__(self, agent_shell: Shell, verifier_shell: Shell) -> Grade:
        if await agent_shell.download("solution.py") == self.buggy_source.encode():
            return Grade(0, "solution.py has not changed")
        return await self.tests(agent_shell, verifier_shell)


@cache
def _find_all_bugs() -> dict[Function, list[Mutation]]:
    return find_bugs(read_functions())


def list_tasks(part: Part) -> list[Task]:
    """List a part's tasks, in an order that mixes their functions."""
    chosen = []
    numbers_by_name: dict[str, int] = {}  # some functions are twins, under one name
    for function, bugs in _find_all_bugs().items():
        if PARTS[numbers_by_name.setdefault(function.name, function.number) % len(PARTS)] == part:
            chosen += [(function, bug) for bug in sorted(bugs, key=_hash)[: MAX_BUGS[part]]]
    solutions = write_solutions(chosen)
    tasks = [_make_task(*bug, solution, part) for bug, solution in zip(chosen, solutions, strict=True)]
    return sorted(tasks, key=lambda task: _hash(task.id))


def _hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


def _make_task(function: Function, bug: Mutation, solution: tuple[str, ...], part: Part) -> Task:
    source = bug.apply(function.source)
    step = Step(
        instruction=INSTRUCTION,
        solution=solution,
        grader=RepairGrader(source, FunctionTestsGrader(function.tests, (function.name,), TEST_SECONDS)),
        verifier=Verifier(),
    )
    files: dict[str, str | bytes] = {
        "solution.py": source,
        "README.md": function.description,
        "test.py": f"from solution import {function.name}\n{function.visible_tests}",
        "edit": EDIT,
    }
    return Task(
        id=f"{function.name}-{function.number}-{_hash(bug)[:6]}",
        kind=_name_kind(bug),
        split="train" if part == "train" else "eval",
        files=files,
        steps=(step,),
    )


def _name_kind(bug: Mutation) -> str:
    wrong_token = find_changed_token(bug.after, bug.before)[0]
    return next((kind for kind, pattern in KINDS.items() if re.match(pattern, wrong_token)), "logic")
