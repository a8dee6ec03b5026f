"""Credit within an episode: step rewards and turn scores go to the replies that earned them.

A reply's advantage is that of its step, plus that of its turns. With `loss.credit: step` and Dr. GRPO's estimator:

    episode   step rewards   advantage in step 1   in step 2
    a         1, 0           +0.5                  -0.5
    b         0, 1           -0.5                  +0.5

By their summed rewards, which are equal, neither episode would teach anything.
"""

import statistics
from collections.abc import Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING, NamedTuple

from sandgym.records import Episode
from sandgym.trainer.advantages import group_advantages

if TYPE_CHECKING:
    from sandgym.trainer.config import TrainConfig


class _PlayedStep(NamedTuple):
    task_return: float
    replies: list[int]


def needs_credit(episodes: Sequence[Episode], config: "TrainConfig") -> bool:
    """Return whether the replies of one of these episodes can have different advantages."""
    by_step = config.loss.credit == "step"
    return any(episode.turn_rewards or (by_step and episode.step_starts) for episode in episodes)


def compute_reply_advantages(episodes: Sequence[Episode], config: "TrainConfig") -> list[dict[int, float]]:
    """Compute, for each of a group's graded episodes, the advantage of each reply by the index of its segment."""
    by_step = _compute_step_advantages(episodes, config)
    by_turn = _compute_turn_advantages(episodes, config.loss.credit_discount)
    return [
        {reply: step_advantages[reply] + turn_advantages[reply] for reply in step_advantages}
        for step_advantages, turn_advantages in zip(by_step, by_turn, strict=True)
    ]


def has_unequal_credit(episodes: Sequence[Episode], config: "TrainConfig") -> bool:
    """Return whether a group's episodes differ in some step or turn, by the reward that `drop_groups_by` names."""
    for step in zip_longest(*(_list_steps(episode, config) for episode in episodes)):
        if len({played.task_return for played in step if played}) > 1:
            return True
    if config.drop_groups_by == "task_reward":
        return False
    return any(any(advantages.values()) for advantages in compute_reply_advantages(episodes, config))


def _compute_step_advantages(episodes: Sequence[Episode], config: "TrainConfig") -> list[dict[int, float]]:
    """Compare each step among the episodes that played it. Scores of a whole episode count in each of its steps."""
    advantages: list[dict[int, float]] = [{} for _ in episodes]
    steps = [_list_steps(episode, config) for episode in episodes]
    for step in zip_longest(*steps):
        played = {member: entry for member, entry in enumerate(step) if entry}
        task_returns = [entry.task_return for entry in played.values()]
        returns = [played[member].task_return + _sum_episode_scores(episodes[member]) for member in played]
        # As with a whole group, reward functions alone do not decide unless the config says so.
        if config.drop_groups_by == "task_reward" and len(set(task_returns)) < 2:
            returns = task_returns
        for member, advantage in zip(played, group_advantages(returns, config.loss.advantage), strict=True):
            advantages[member] |= dict.fromkeys(played[member].replies, advantage)
    return advantages


def _list_steps(episode: Episode, config: "TrainConfig") -> list[_PlayedStep]:
    """List the steps that an episode played. Without step credit, it is all one step."""
    replies = episode.trajectory.replies
    if config.loss.credit == "episode" or not episode.step_starts:
        return [_PlayedStep(episode.task_reward or 0.0, replies)]
    starts = episode.step_starts
    rewards = list(episode.step_rewards[: len(starts)])
    rewards[-1] = min(episode.step_rewards[len(starts) - 1 :])  # so that breaking the next step's start costs something
    ends = [*starts[1:], len(episode.trajectory.segments)]
    returns = _discount(rewards, config.loss.credit_discount)
    return [
        _PlayedStep(step_return, [reply for reply in replies if start <= reply < end])
        for step_return, start, end in zip(returns, starts, ends, strict=True)
    ]


def _sum_episode_scores(episode: Episode) -> float:
    """Add up what reward functions gave to the episode as a whole, and not to one of its replies."""
    total = (episode.reward or 0.0) - (episode.task_reward or 0.0) - sum(_list_reply_scores(episode))
    return round(total, 9)  # or what the subtraction leaves of equal rewards would be scaled up to an advantage


def _compute_turn_advantages(episodes: Sequence[Episode], discount: float) -> list[dict[int, float]]:
    """Compare the return of each episode's nth reply with the group's mean, in which an ended episode has 0."""
    returns = [_discount(_list_reply_scores(episode), discount) for episode in episodes]
    baselines = [statistics.mean(nth) for nth in zip_longest(*returns, fillvalue=0.0)]
    return [
        {reply: reply_returns[nth] - baselines[nth] for nth, reply in enumerate(episode.trajectory.replies)}
        for episode, reply_returns in zip(episodes, returns, strict=True)
    ]


def _list_reply_scores(episode: Episode) -> list[float]:
    """Add up the scores of the turns that each reply led to."""
    scores = dict.fromkeys(episode.trajectory.replies, 0.0)
    for turn, score in zip(episode.turns, episode.turn_rewards, strict=False):
        if turn.reply in scores:
            scores[turn.reply] += score
    return list(scores.values())


def _discount(rewards: Sequence[float], discount: float) -> list[float]:
    """Give each reward `discount` times the return of the next."""
    returns = list(rewards)
    for index in reversed(range(len(returns) - 1)):
        returns[index] += discount * returns[index + 1]
    return returns
