"""A task: what to do, where, and how it is judged."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from sandgym.providers.base import Files, SandboxSpec, Shell

HostGrader = Callable[[Shell], Awaitable[float]]
"""Runs on the host and is given a clean shell, so that expected answers never enter the sandbox."""


@dataclass(frozen=True)
class Script:
    """Harbor's kind of grader or solution: a folder with `test.sh` or `solve.sh` in it."""

    files: Files
    env: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _check_files(self)


@dataclass(frozen=True, kw_only=True)
class Step:
    """A `solution` that is a string is one shell command, and a tuple of them takes a turn each.

    Timeouts left unset take the run's defaults."""

    instruction: str
    grader: Script | HostGrader
    solution: Script | str | tuple[str, ...] | None = None
    agent_seconds: float | None = None
    grader_seconds: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.instruction, str) or not self.instruction.strip():
            raise ValueError("a Step's instruction must be some text")
        function = getattr(self.grader, "func", self.grader)  # inside a functools.partial
        is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
        if not (is_async or isinstance(self.grader, Script)):
            raise ValueError("a Step's grader must be a Script or an `async def` function of a shell")
        if isinstance(self.solution, list | tuple) and all(isinstance(command, str) for command in self.solution):
            object.__setattr__(self, "solution", tuple(self.solution))
        elif not isinstance(self.solution, Script | str | None):
            raise ValueError("a Step's solution must be a Script, a shell command or a tuple of commands")
        if any(seconds is not None and not seconds > 0 for seconds in (self.agent_seconds, self.grader_seconds)):
            raise ValueError("a Step's agent_seconds and grader_seconds must be more than 0")


@dataclass(frozen=True, kw_only=True)
class Task:
    """Steps share one sandbox, and the reward is their mean. `files` go into the working directory first."""

    steps: tuple[Step, ...]
    id: str = ""
    kind: str = ""
    files: Files = field(default_factory=dict)
    sandbox: SandboxSpec = field(default_factory=SandboxSpec)
    turns: int | None = None
    """A cap on each step's turns, below the run's own."""

    def __post_init__(self) -> None:
        if not self.steps or not all(isinstance(step, Step) for step in self.steps):
            raise ValueError("a Task needs steps=(Step(...),), with one Step or more")
        if self.turns is not None and self.turns < 1:
            raise ValueError("a Task's turns must be 1 or more")
        if not isinstance(self.sandbox, SandboxSpec):
            raise ValueError("a Task's sandbox must be a SandboxSpec")
        _check_files(self)


def _check_files(owner: Script | Task) -> None:
    files: object = owner.files
    if isinstance(files, str):
        object.__setattr__(owner, "files", files := Path(files))
    if isinstance(files, Path):
        if not files.is_dir():
            raise ValueError(f"files: {files} is not a folder")
    elif not (isinstance(files, Mapping) and all(isinstance(data, str | bytes) for data in files.values())):
        raise ValueError("files must be a folder, or text or bytes by name")
