"""Credit in a group whose episodes share their first turns."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from sandgym.records import Episode, Stretch, Trajectory
from sandgym.trainer.advantages import group_advantages
from sandgym.trainer.config import Baseline


def credited(episodes: Sequence[Episode], baseline: Baseline) -> list[tuple[Trajectory, float]]:
    """What is trained of a group's graded episodes, each part once and with its advantage."""
    if not any(episode.branch for episode in episodes):
        advantages = group_advantages([episode.reward or 0.0 for episode in episodes], baseline)
        return [(episode.trajectory, advantage) for episode, advantage in zip(episodes, advantages, strict=True)]
    parts, waiting = [], stretch_advantages(episodes, baseline)
    for episode in episodes:
        segments, ends = episode.trajectory.segments, [*(stretch.start for stretch in episode.branch[1:]), None]
        for stretch, end in zip(episode.branch, ends, strict=True):
            if stretch in waiting:
                context = [replace(segment, logprobs=None, versions=None) for segment in segments[: stretch.start]]
                parts.append((Trajectory((*context, *segments[stretch.start : end])), waiting.pop(stretch)))
    return parts


def stretch_advantages(episodes: Sequence[Episode], baseline: Baseline) -> dict[Stretch, float]:
    # Two or three siblings give no spread worth dividing by.
    return dict(_stretches(episodes, 0, 0.0, "rloo" if baseline == "rloo" else "dr_grpo"))


def _children(episodes: Sequence[Episode], depth: int) -> list[list[Episode]]:
    children = defaultdict(list)
    for episode in episodes:
        if depth < len(episode.branch):
            children[episode.branch[depth]].append(episode)
    return list(children.values())


def _value(episodes: Sequence[Episode], depth: int) -> float:
    """Of the stretch that `episodes` share at `depth`."""
    values = [_value(child, depth + 1) for child in _children(episodes, depth + 1)]
    return statistics.fmean(values) if values else episodes[0].reward or 0.0


def _stretches(
    episodes: Sequence[Episode], depth: int, inherited: float, baseline: Baseline
) -> Iterator[tuple[Stretch, float]]:
    children = _children(episodes, depth)
    advantages = group_advantages([_value(child, depth) for child in children], baseline)
    # An only child, whose siblings aborted, is one stretch with its parent.
    for child, advantage in zip(children, advantages if len(children) != 1 else [inherited], strict=True):
        yield child[0].branch[depth], advantage
        yield from _stretches(child, depth + 1, advantage, baseline)
