"""Advantage estimators: how much better than expected each episode, branch span or token did."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from sandgym import plugins
from sandgym.errors import ConfigError, RunError, error_message
from sandgym.records import BranchSpan, Episode

AdvantageEstimator = Callable[[Sequence[float]], Sequence[float]]
"""From a group's rewards, which are not all equal, to an advantage for each."""


def grpo_advantages(rewards: Sequence[float]) -> list[float]:
    """A = (r - mean) / std, with the sample standard deviation. GRPO: arxiv.org/abs/2402.03300"""
    mean = statistics.fmean(rewards)
    std = statistics.stdev(rewards) + 1e-6
    return [(reward - mean) / std for reward in rewards]


def dr_grpo_advantages(rewards: Sequence[float]) -> list[float]:
    """A = r - mean. Dr. GRPO: arxiv.org/abs/2503.20783"""
    mean = statistics.fmean(rewards)
    return [reward - mean for reward in rewards]


def rloo_advantages(rewards: Sequence[float]) -> list[float]:
    """A = r - the mean of the others, which is (r - mean) / (1 - 1/n). RLOO: arxiv.org/abs/2402.14740"""
    return [advantage / (1 - 1 / len(rewards)) for advantage in dr_grpo_advantages(rewards)]


ESTIMATORS: dict[str, AdvantageEstimator] = {
    "grpo": grpo_advantages,
    "dr_grpo": dr_grpo_advantages,
    "rloo": rloo_advantages,
}


def group_advantages(rewards: Sequence[float], estimator: str) -> list[float]:
    """Compute an advantage for each of a group's rewards. Equal rewards all get 0.

    `estimator` is a name in `ESTIMATORS`, or a user's function as `module:attr`.
    """
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    estimate = ESTIMATORS.get(estimator) or plugins.load(estimator)
    call = f"loss.advantage: {estimator}({list(rewards)})"
    try:
        advantages = [float(advantage) for advantage in estimate(list(rewards))]
    except Exception as error:
        raise RunError(f"{call} failed: {error_message(error)}") from error
    if len(advantages) != len(rewards) or not all(map(math.isfinite, advantages)):
        raise RunError(f"{call} gave {advantages}, and must give one finite number for each reward")
    return advantages


def check_estimator(estimator: str, group_size: int) -> None:
    """Try an estimator on a made-up group, so that a broken one is refused before any rollout is paid for."""
    try:
        group_advantages([1.0] + [0.0] * (group_size - 1), estimator)
    except RunError as error:
        raise ConfigError(str(error)) from error
    except ConfigError as error:
        raise ConfigError(f"loss.advantage: {error}") from error


def gae(reward: float, values: Sequence[float], gamma: float, lam: float) -> list[float]:
    """Compute the generalised advantage of each sampled token of an episode. GAE: arxiv.org/abs/1506.02438

        A[t] = delta[t] + gamma * lam * A[t+1],  where delta[t] = gamma * V[t+1] - V[t]

    The last token earns `reward` in place of gamma * V[t+1]. Observation tokens are not time steps.
    """
    advantages = []
    advantage = 0.0
    target = reward
    for value in reversed(values):
        advantage = target - value + gamma * lam * advantage
        advantages.append(advantage)
        target = gamma * value
    return advantages[::-1]


def span_advantages(episodes: Sequence[Episode], estimator: str) -> dict[BranchSpan, float]:
    """Compute the advantage of each span of a branched group, against its siblings.

    A leaf's value is its reward, and any other span's is the mean of its children's:

        span       value   advantage
        a          0.5     +0.25
          x        1       +0.5
          y        0       -0.5
        b          0       -0.25
    """
    if estimator == "grpo":
        estimator = "dr_grpo"  # two or three siblings give no standard deviation worth dividing by
    return dict(_advantages_below(episodes, depth=0, parent_advantage=0.0, estimator=estimator))


def _advantages_below(
    episodes: Sequence[Episode], depth: int, parent_advantage: float, estimator: str
) -> Iterator[tuple[BranchSpan, float]]:
    """Yield each span of `episodes` from `depth` down, with its advantage."""
    subtrees = _split_at(episodes, depth)
    if len(subtrees) == 1:  # its siblings aborted, so it counts as part of its parent
        advantages = [parent_advantage]
    else:
        advantages = group_advantages([_span_value(subtree, depth) for subtree in subtrees], estimator)
    for subtree, advantage in zip(subtrees, advantages, strict=True):
        yield subtree[0].branch[depth], advantage
        yield from _advantages_below(subtree, depth + 1, advantage, estimator)


def _span_value(episodes: Sequence[Episode], depth: int) -> float:
    """The value of the span that `episodes` share at `depth`."""
    subtrees = _split_at(episodes, depth + 1)
    if not subtrees:
        return episodes[0].reward or 0.0
    return statistics.fmean(_span_value(subtree, depth + 1) for subtree in subtrees)


def _split_at(episodes: Sequence[Episode], depth: int) -> list[list[Episode]]:
    """Partition `episodes` by their span at `depth`."""
    subtrees = defaultdict(list)
    for episode in episodes:
        if depth < len(episode.branch):
            subtrees[episode.branch[depth]].append(episode)
    return list(subtrees.values())
