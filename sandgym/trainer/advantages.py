"""How much better than expected each episode, or each token, did."""

import statistics
from collections.abc import Sequence

from sandgym.records import Episode, Group
from sandgym.trainer.config import Algorithm, Baseline


def trainable(group: Group, algorithm: Algorithm) -> list[Episode]:
    """The episodes that can teach something. An aborted one has no part even in its group's baseline."""
    graded = [episode for episode in group.episodes if episode.reward is not None]
    if algorithm == "sft":
        return [episode for episode in graded if episode.solved]
    if algorithm == "grpo" and len({episode.reward for episode in graded}) < 2:
        return []
    return graded


def group_advantages(rewards: Sequence[float], baseline: Baseline) -> list[float]:
    """`grpo` is the distance from the mean in sample standard deviations, `dr_grpo` in rewards, and `rloo` the
    distance from the others' mean."""
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    scale = {"grpo": statistics.stdev(rewards) + 1e-6, "dr_grpo": 1, "rloo": 1 - 1 / len(rewards)}[baseline]
    mean = statistics.fmean(rewards)
    return [(reward - mean) / scale for reward in rewards]


def gae(reward: float, values: Sequence[float], gamma: float, lam: float) -> list[float]:
    """Generalised advantages of an episode's sampled tokens, whose last earns `reward`. Observations take no time."""
    advantages = []
    advantage, ahead = 0.0, reward
    for value in reversed(values):
        advantage = ahead - value + gamma * lam * advantage
        advantages.append(advantage)
        ahead = gamma * value
    return advantages[::-1]
