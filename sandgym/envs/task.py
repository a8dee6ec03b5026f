"""A task: what to do, where, and how it is judged."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from sandgym.providers.base import Files, SandboxSpec, Shell

HostGrader = Callable[[Shell], Awaitable[float]]
"""Runs on the host and is given a clean shell, so that expected answers never enter the sandbox."""


@dataclass(frozen=True)
class Script:
    """Harbor's kind of grader or solution: a folder with `test.sh` or `solve.sh` in it."""

    files: Files
    env: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Step:
    """A `solution` that is a string is one shell command. Timeouts left unset take the run's defaults."""

    instruction: str
    grader: Script | HostGrader
    solution: Script | str | None = None
    agent_seconds: float | None = None
    grader_seconds: float | None = None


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
