"""Figures over episodes. Aborted ones are counted apart, and are in no mean."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from sandgym.records import Episode, Group
from sandgym.trainer.advantages import trainable
from sandgym.trainer.config import Algorithm


def rollout_metrics(episodes: Sequence[Episode]) -> dict[str, Any]:
    outcomes = Counter(episode.outcome for episode in episodes)
    metrics: dict[str, Any] = {
        "episodes": len(episodes),
        "aborted": outcomes["aborted"],
        "policy_limit": outcomes["policy_limit"],
        "sampled_tokens": sum(episode.sampled_tokens for episode in episodes),
    }
    if rewards := [episode.reward for episode in episodes if episode.reward is not None]:
        metrics["reward_mean"] = statistics.fmean(rewards)
        metrics["success"] = sum(episode.solved for episode in episodes) / len(rewards)
    if attempts := list(zip(*(e.attempt_rewards for e in episodes if len(e.attempt_rewards) > 1), strict=True)):
        metrics["attempt_success"] = [statistics.fmean(reward >= 1 for reward in column) for column in attempts]
    return metrics


def batch_metrics(groups: Sequence[Group], algorithm: Algorithm, version: int) -> dict[str, Any]:
    """Of the batch that updates the weights of `version`. Rewards count whether their group is trained or not."""
    episodes = [episode for group in groups for episode in group.episodes]
    segments = [
        segment for episode in episodes if episode.reward is not None for segment in episode.trajectory.segments
    ]
    oldest = min((min(segment.versions) for segment in segments if segment.versions), default=version)
    trained = sum(bool(trainable(group, algorithm)) for group in groups)
    counts = {"groups_trained": trained, "groups_dropped": len(groups) - trained, "staleness_max": version - oldest}
    return rollout_metrics(episodes) | counts


def eval_metrics(episodes: Sequence[Episode]) -> dict[str, Any]:
    kinds: dict[str, dict[str, int]] = defaultdict(lambda: {"solved": 0, "graded": 0})
    for episode in episodes:
        if episode.reward is not None:
            kinds[episode.kind]["graded"] += 1
            kinds[episode.kind]["solved"] += episode.solved
    return {f"eval_{name}": value for name, value in {**rollout_metrics(episodes), "kinds": dict(kinds)}.items()}


def pass_at(k: int, episodes: Sequence[Episode]) -> tuple[float, float, float] | None:
    """The chance that one of `k` episodes solves a task, and its 95% interval. Tasks with fewer graded are left out."""
    tasks = defaultdict(list)
    for episode in episodes:
        if episode.reward is not None:
            tasks[episode.task].append(episode.solved)
    counts = [(len(results), results.count(False)) for results in tasks.values() if len(results) >= k]
    if not counts:
        return None
    chance = statistics.fmean(1 - math.comb(failed, k) / math.comb(graded, k) for graded, failed in counts)
    # One task's episodes are not independent evidence about the others.
    trials = len(counts) if len(counts) > 1 else counts[0][0] // k
    return chance, *wilson_interval(chance * trials, trials)


def wilson_interval(solved: float, graded: int) -> tuple[float, float]:
    """The 95% interval of a success rate."""
    z = 1.96
    centre = (solved + z**2 / 2) / (graded + z**2)
    half = z * math.sqrt(max(0, solved * (graded - solved)) / graded + z**2 / 4) / (graded + z**2)
    return max(0.0, centre - half), min(1.0, centre + half)
