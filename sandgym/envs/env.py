"""A task in a live sandbox: reset, step, grade."""

from contextlib import AsyncExitStack
from typing import Self

from pydantic import Field, PositiveFloat, PositiveInt

from sandgym.envs.clock import Clock
from sandgym.envs.grading import Grade, grade
from sandgym.envs.task import Step, Task
from sandgym.errors import PolicyLimit, ProviderError, SandboxError
from sandgym.providers.base import Provider, Sandbox
from sandgym.records import Turn
from sandgym.settings import Settings


class Limits(Settings):
    """What an agent may spend. A task's own timeouts win over the defaults here."""

    turns: PositiveInt = 50
    """A step's turns. A task may set fewer."""
    tokens_per_turn: PositiveInt = 512
    tokens: PositiveInt | None = None
    """All that an episode may sample."""
    context: PositiveInt | None = None
    """Prompt and reply together. Unset, it is 8,192 or the model's own limit if that is less."""
    observation_bytes: int = Field(default=10_000, ge=16)
    command_seconds: PositiveFloat = 120
    agent_seconds: PositiveFloat | None = None
    grader_seconds: PositiveFloat = 600


class Env:
    sandbox: Sandbox

    def __init__(self, task: Task, provider: Provider, limits: Limits) -> None:
        self.task = task
        self.limits = limits
        self.clock = Clock()
        self.turns: list[Turn] = []
        self._provider = provider
        self._stack = AsyncExitStack()
        self.begin(0)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    @property
    def current(self) -> Step:
        return self.task.steps[self._step]

    @property
    def instruction(self) -> str:
        return self.current.instruction

    @property
    def turns_left(self) -> int:
        return min(self.limits.turns, self.task.turns or self.limits.turns) - (len(self.turns) - self._first_turn)

    async def reset(self) -> str:
        """Start a fresh sandbox at the first step, and return its instruction."""
        await self._stack.aclose()
        self.turns = []
        self.begin(0)
        self.sandbox = await self._stack.enter_async_context(self._provider.open(self.task.sandbox))
        if self.task.files:
            try:
                await self.sandbox.upload(self.task.files, self.sandbox.workdir)
            except SandboxError as error:  # no agent has acted yet
                raise ProviderError(f"the task's files did not fit its sandbox: {error}") from error
        return self.instruction

    def begin(self, step: int) -> None:
        self._step, self._first_turn = step, len(self.turns)

    async def step(self, action: str, *, seconds: float | None = None) -> Turn:
        """Run a shell command, for `seconds` at most. Raises PolicyLimit when turns or time run out."""
        self._check_budget()
        seconds = seconds or self.limits.command_seconds
        timeout = min(seconds, self.clock.left)
        try:
            result = await self.sandbox.exec(action, timeout=timeout, limit=self.limits.observation_bytes)
        except SandboxError as error:
            self.turns.append(Turn(action, f"[{error}]", None))
            raise
        note = f"\n[timed out after {timeout:.3g} s]" if result.timed_out else ""
        turn = Turn(action, result.output + note, result.exit_code)
        self.turns.append(turn)
        if result.timed_out and timeout < seconds:
            raise PolicyLimit("time")
        return turn

    def note(self, observation: str, action: str | None = None) -> Turn:
        """Spend a turn on which no command runs: a reply with no action in it, or a submission."""
        self._check_budget()
        self.turns.append(Turn(action, observation, None))
        return self.turns[-1]

    async def grade(self) -> Grade:
        return await grade(self.sandbox, self.current.grader, self.current.grader_seconds or self.limits.grader_seconds)

    def _check_budget(self) -> None:
        if self.turns_left <= 0:
            raise PolicyLimit("turns")
        if self.clock.left <= 0:
            raise PolicyLimit("time")
