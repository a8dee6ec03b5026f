"""What each of a step's mini-batches gave, and the step's metrics from those."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass
class MiniBatchResult:
    """What computing one gradient gave. `metric_sums` are over its `loss_tokens`."""

    loss_tokens: int
    loss_scale: float
    loss: float = 0.0
    grad_norm: float = 0.0
    clip_factor: float = 1.0
    packed_tokens: int = 0
    metric_sums: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.grad_norm)

    def add_up(self, by_rank: Sequence["MiniBatchResult"]) -> None:
        """Replace this rank's sums by those over all ranks, this one included."""
        self.loss = sum(result.loss for result in by_rank)
        self.packed_tokens = sum(result.packed_tokens for result in by_rank)
        names = dict.fromkeys(name for result in by_rank for name in result.metric_sums)
        self.metric_sums |= {name: sum(result.metric_sums[name] for result in by_rank) for name in names}


def summarize(results: Sequence[MiniBatchResult]) -> dict[str, float]:
    """Combine a step's mini-batches into its metrics."""
    loss_tokens = sum(result.loss_tokens for result in results)
    metrics = {
        name: sum(result.metric_sums[name] for result in results) / loss_tokens for name in results[0].metric_sums
    }
    applied = [result for result in results if result.is_finite]
    metrics["packed_tokens"] = sum(result.packed_tokens for result in results)
    metrics["skipped_updates"] = len(results) - len(applied)
    if applied:
        metrics["loss"] = statistics.fmean(result.loss for result in applied)
        metrics["grad_norm"] = statistics.fmean(result.grad_norm for result in applied)
    return metrics
