"""Giving a sampler new weights, and checking that it samples from them."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from sandgym.errors import EngineError, RunError
from sandgym.policy.engine import Completion, Engine, Request

PROBE_TEXT = (
    "To count the lines of every Python file in a folder, you could write a small loop, or else combine two "
    "tools that most systems already have, and then add up the numbers that they print."
)
PROBE_PROMPTS = 8  # pieces of the text, after each of which the sampler samples one token
PROBE_PROMPT_TOKENS = 4
PROBE_TEMPERATURE = 0.7  # not 1, so that a sampler that reports log-probs from before the temperature fails too


class Weights(Protocol):
    """The trainer's current weights, in each form that a sampler may need."""

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yield each tensor under its name in the transformers model, with any LoRA adapter merged in."""

    def checkpoint_tensors(self) -> dict[str, Tensor]:
        """Return the same tensors under the names that a saved checkpoint gives them."""

    def save(self, folder: Path) -> None:
        """Write the whole model as a Hugging Face checkpoint."""

    def save_adapter(self, folder: Path) -> None:
        """Write only the LoRA adapter."""

    def logits(self, rows: Sequence[Sequence[int]], count: int) -> Tensor:
        """Return the logits [rows, count, vocab] after the last `count` tokens of `rows`, which are equally long."""

    def measure_change(self) -> float:
        """Return the share of the trained weights that have changed since the last call, in the sampler's dtype."""


@dataclass(frozen=True)
class ProbeResult:
    """What a sampler answered to a probe, beside the trainer's log-probs for the same tokens."""

    sampler_logprobs: list[float]
    trainer_logprobs: list[float]

    @property
    def gap(self) -> float:
        pairs = zip(self.sampler_logprobs, self.trainer_logprobs, strict=True)
        return statistics.fmean(abs(sampler - trainer) for sampler, trainer in pairs)


@dataclass(frozen=True)
class Probe:
    """The trainer's log-probs after some fixed prompts, against which a sampler is checked after a sync.

    A server that loaded only some of the weights still answers 200, so its log-probs are the only evidence.
    """

    requests: list[Request]
    trainer_logprobs: Tensor  # [requests, vocab]
    max_gap: float
    changed_fraction: float
    """The share of the trained weights that have changed since the last probe."""

    @staticmethod
    def from_weights(weights: Weights, text_ids: Sequence[int], limit: float) -> "Probe":
        """Compute the trainer's log-probs on pieces of the encoded PROBE_TEXT. `limit` is the largest gap to pass."""
        starts = range(0, PROBE_PROMPTS * PROBE_PROMPT_TOKENS, PROBE_PROMPT_TOKENS)
        prompts = [tuple(text_ids[start : start + PROBE_PROMPT_TOKENS]) for start in starts]
        requests = [
            Request(prompt=prompt, max_tokens=1, stop=frozenset(), temperature=PROBE_TEMPERATURE, seed=seed)
            for seed, prompt in enumerate(prompts)
        ]
        logits = weights.logits(prompts, count=1)[:, 0]
        return Probe(requests, torch.log_softmax(logits / PROBE_TEMPERATURE, -1).cpu(), limit, weights.measure_change())

    def verify(self, replies: Sequence[Completion], previous: ProbeResult | None) -> ProbeResult:
        """Check a sampler's replies to `requests`, which it must batch alike each time. Raises EngineError.

        In 16 bits, rounding moves a log-prob by more than one update does, so no limit on the gap can show that a
        sync was skipped. But rounding is the same each time: old weights give the `previous` answers to the last bit.
        """
        if any(len(reply.ids) != 1 or reply.ids[0] >= self.trainer_logprobs.shape[1] for reply in replies):
            raise EngineError("it gave no token of this model for the probe")
        tokens = [reply.ids[0] for reply in replies]
        trainer_logprobs = self.trainer_logprobs[range(len(tokens)), tokens].tolist()
        result = ProbeResult([reply.logprobs[0] for reply in replies], trainer_logprobs)
        if not result.gap <= self.max_gap:  # NaN fails too
            raise EngineError(
                f"its log-probs on a probe are {result.gap:.2g} from the trainer's, and max_logprob_gap is "
                f"{self.max_gap:g}; it may hold another model, or compute in another dtype"
            )
        if self.changed_fraction and previous and previous.sampler_logprobs == result.sampler_logprobs:
            # An update so slight that it shows on only some prompts may round away on the sampler's side.
            pairs = zip(previous.trainer_logprobs, result.trainer_logprobs, strict=True)
            if all(before != after for before, after in pairs):
                raise EngineError("it kept its weights: it answers a probe exactly as before, unlike the trainer")
        return result


class Sampler(Engine, Protocol):
    """An engine whose weights can be replaced."""

    async def sync(self, weights: Weights, version: int, probe: Probe) -> float:
        """Load new weights, and return the log-prob gap on `probe`.

        Earlier requests finish on the old weights, and later ones start on the new, with nothing cached. Raises
        RunError if nothing is left to sample from.
        """

    def yield_to_learner(self) -> AbstractAsyncContextManager[None]:
        """In the block, leave the trainer's weights alone, and give up what memory can be spared on a shared GPU."""


def check_logprob_gap(probe_gap: float, limit: float, gaps: list[float]) -> float:
    """Return the mean log-prob gap between sampler and trainer, and raise RunError if it is over `limit`.

    `gaps` has an entry for each trained token that the current weights sampled. If it is empty, `probe_gap` is used.
    """
    gap = statistics.fmean(gaps) if gaps else probe_gap
    # The probe's tokens count too, so that rounding in a handful of tokens cannot stop a run.
    gap_with_probe = statistics.fmean(gaps + [probe_gap] * PROBE_PROMPTS)
    if not gap_with_probe <= limit:  # NaN fails too
        raise RunError(
            f"sampler and trainer have diverged: log-probs differ by {gap:.2g}, and max_logprob_gap is {limit:g}. "
            "The step was not applied. Look for a sampler that changes the distribution, or has other weights"
        )
    return gap
