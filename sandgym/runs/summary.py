"""Figures over episodes. Aborted ones are counted apart, and are in no mean."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from sandgym.records import Episode


def rollout_metrics(episodes: Sequence[Episode]) -> dict[str, Any]:
    outcomes = Counter(episode.outcome for episode in episodes)
    metrics: dict[str, Any] = {
        "episodes": len(episodes),
        "aborted": outcomes["aborted"],
        "policy_limit": outcomes["policy_limit"],
        "sampled_tokens": sum(episode.trajectory.sampled_tokens for episode in episodes),
    }
    if rewards := [episode.reward for episode in episodes if episode.reward is not None]:
        metrics["reward_mean"] = statistics.fmean(rewards)
        metrics["success"] = sum(episode.solved for episode in episodes) / len(rewards)
    return metrics


def eval_metrics(episodes: Sequence[Episode]) -> dict[str, Any]:
    kinds: dict[str, dict[str, int]] = defaultdict(lambda: {"solved": 0, "graded": 0})
    for episode in episodes:
        if episode.reward is not None:
            kinds[episode.kind]["graded"] += 1
            kinds[episode.kind]["solved"] += episode.solved
    return {f"eval_{name}": value for name, value in {**rollout_metrics(episodes), "kinds": dict(kinds)}.items()}


def wilson_interval(solved: int, graded: int) -> tuple[float, float]:
    """The 95% interval of a success rate."""
    z = 1.96
    centre = (solved + z**2 / 2) / (graded + z**2)
    half = z * math.sqrt(solved * (graded - solved) / graded + z**2 / 4) / (graded + z**2)
    return max(0.0, centre - half), min(1.0, centre + half)
