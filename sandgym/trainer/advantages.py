"""How much better than its group each episode did."""

import statistics
from collections.abc import Sequence


def grpo_advantages(rewards: Sequence[float | None]) -> list[float | None]:
    """Distance from the mean in sample standard deviations. An aborted episode's None has no part in either."""
    scored = [reward for reward in rewards if reward is not None]
    if len(set(scored)) < 2:
        return [None if reward is None else 0.0 for reward in rewards]
    mean, spread = statistics.fmean(scored), statistics.stdev(scored) + 1e-6
    return [None if reward is None else (reward - mean) / spread for reward in rewards]
