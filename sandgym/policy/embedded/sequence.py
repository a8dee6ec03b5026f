"""A request while the engine works on it."""

import math
import random
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from sandgym.errors import EngineError
from sandgym.policy.engine import Completion, Request


@dataclass(frozen=True)
class Distribution:
    """The next token's distribution, made once for all the sequences that stand at the same point."""

    logprobs: Tensor
    cumulative: Tensor | None  # None when greedy

    @staticmethod
    def of(logits: Tensor, temperature: float) -> "Distribution":
        logprobs = torch.log_softmax(logits / (temperature or 1), -1)
        return Distribution(logprobs, logprobs.exp().cumsum(-1, dtype=torch.float64) if temperature else None)

    def pick(self, rng: random.Random) -> tuple[int, float]:
        if self.cumulative is None:
            token = self.logprobs.argmax()
        else:
            token = torch.searchsorted(self.cumulative, self.cumulative[-1] * rng.random(), right=True)
            token = token.clamp(max=len(self.logprobs) - 1)
        logprob = self.logprobs[token].item()
        if not math.isfinite(logprob):
            raise EngineError("the model's logits are not finite")
        return int(token), logprob


class Sequence:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.ids = list(request.prompt)
        self.result: Future[Completion] = Future()
        self._logprobs: list[float] = []
        self._rng = random.Random(request.seed)  # its own, so that the batch around it changes nothing

    @property
    def longest(self) -> int:
        return len(self.request.prompt) + self.request.max_tokens

    def extend(self, distribution: Distribution, version: int) -> None:
        """Sample one token, and deliver the result if that is the last."""
        token, logprob = distribution.pick(self._rng)
        self.ids.append(token)
        self._logprobs.append(logprob)
        stopped = token in self.request.stop
        if stopped or len(self.ids) >= self.longest:
            completion = Completion(
                ids=tuple(self.ids[len(self.request.prompt) :]),
                logprobs=tuple(self._logprobs),
                versions=(version,) * len(self._logprobs),
                finish="stop" if stopped else "length",
            )
            with suppress(InvalidStateError):  # cancelled meanwhile
                self.result.set_result(completion)

    def fail(self, error: Exception) -> None:
        with suppress(InvalidStateError):
            self.result.set_exception(EngineError(f"{type(error).__name__}: {error}"))
