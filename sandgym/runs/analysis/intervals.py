"""95% intervals for the difference between two success rates on the same tasks."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from sandgym.runs.summary import wilson_interval

Z = statistics.NormalDist().inv_cdf(0.975)


class SolveCount(NamedTuple):
    """How many of one run's graded episodes on one task were solved."""

    solved: int
    graded: int

    @property
    def rate(self) -> float:
        return self.solved / self.graded


class PairedTask(NamedTuple):
    """A task that both runs graded. Tasks with the same `digest` are one task under several ids."""

    task: str
    kind: str
    digest: str
    a: SolveCount
    b: SolveCount

    @property
    def change(self) -> float:
        return self.b.rate - self.a.rate


def paired_interval(pairs: Sequence[PairedTask]) -> tuple[float, float]:
    """Return Student's interval of the mean change, with each distinct task as one observation.

    A task's episodes are not independent evidence about other tasks, so more of them only make its change less noisy.
    """
    if len(pairs) == 1:
        return _single_task_interval(pairs[0])
    mean = statistics.fmean(pair.change for pair in pairs)
    is_one_task = len({pair.digest for pair in pairs}) == 1  # then only the graders tell them apart
    residuals = defaultdict[str, float](float)
    for pair in pairs:
        residuals[pair.task if is_one_task else pair.digest] += pair.change - mean
    count = len(residuals)
    # Scaled as if each observation were of the mean size, as they are when no task has several ids.
    squares = sum((residual * count / len(pairs)) ** 2 for residual in residuals.values())
    # A few tasks that change alike do not show that all would. With no spread at all, allow for one that flips.
    episodes = statistics.fmean(min(pair.a.graded, pair.b.graded) for pair in pairs)
    squares = max(squares, 1 / episodes) if squares > 1e-12 else 1
    half_width = _t_quantile(count - 1) * math.sqrt(squares / (count - 1) / count)
    return max(-1.0, mean - half_width), min(1.0, mean + half_width)


def _single_task_interval(pair: PairedTask) -> tuple[float, float]:
    """Return Newcombe's interval, which joins the two runs' Wilson intervals. It speaks of this task alone."""
    a_low, a_high = wilson_interval(*pair.a)
    b_low, b_high = wilson_interval(*pair.b)
    below = math.hypot(pair.b.rate - b_low, a_high - pair.a.rate)
    above = math.hypot(b_high - pair.b.rate, pair.a.rate - a_low)
    return pair.change - below, pair.change + above


def _t_quantile(degrees: int) -> float:
    """Return the 97.5th percentile of Student's t, to within 1%, by its Cornish-Fisher expansion."""
    if degrees <= 2:
        return (12.706, 4.303)[degrees - 1]
    terms = (Z**3 + Z) / 4, (5 * Z**5 + 16 * Z**3 + 3 * Z) / 96, (3 * Z**7 + 19 * Z**5 + 17 * Z**3 - 15 * Z) / 384
    return Z + math.fsum(term / degrees**power for power, term in enumerate(terms, 1))
