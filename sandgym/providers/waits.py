"""How a provider keeps its own waits off the clock of the agent that it is serving."""

import math
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar


class Stopwatch:
    """One that times nothing, for where no agent is running."""

    @property
    def left(self) -> float:
        return math.inf

    def paused(self, cause: str) -> AbstractContextManager[None]:
        return nullcontext()

    def charge(self, cause: str, seconds: float) -> None:
        """Count this much of a pause after all."""


stopwatch = ContextVar("stopwatch", default=Stopwatch())  # noqa: B039
