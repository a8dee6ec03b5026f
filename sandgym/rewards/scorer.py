"""Running a config's reward functions on finished episodes.

    reward = task_reward + the sum over reward functions of weight * score

A function that fails gives no score. It raises EpisodeAborted, so that a fault is never trained on.
"""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from typing import Any

from sandgym import plugins
from sandgym.envs.grading.reward_files import require_finite
from sandgym.envs.limits import Limits
from sandgym.envs.task import Task
from sandgym.errors import EpisodeAborted, error_message
from sandgym.records import Episode
from sandgym.rewards.config import RewardConfig
from sandgym.rewards.judge_config import JudgeConfig
from sandgym.rewards.length import LengthConfig, LengthPenalty
from sandgym.rewards.score import Score
from sandgym.utils.user_code import call_user_function


@dataclass(frozen=True)
class _RewardFunction:
    config: RewardConfig
    function: Callable[..., Any]
    takes_task: bool


class RewardScorer:
    """Adds the scores of a run's reward functions to its graded episodes."""

    def __init__(self, configs: Sequence[RewardConfig], limits: Limits, attempts: int = 1) -> None:
        self._limits = limits
        self._attempts = attempts
        self._clients = AsyncExitStack()
        functions = [self._load(config) for config in configs]
        self._episode_functions = [function for function in functions if not function.config.group]
        self._group_functions = [function for function in functions if function.config.group]

    @property
    def scores_groups(self) -> bool:
        return bool(self._group_functions)

    async def close(self) -> None:
        await self._clients.aclose()

    async def score_episode(self, episode: Episode, task: Task) -> Episode:
        """Apply each function of one episode, in the config's order."""
        for function in self._episode_functions:
            episode = _add_result(episode, function.config, await self._call(function, episode, task))
        return episode

    async def score_group(self, episodes: Sequence[Episode], task: Task) -> list[Episode]:
        """Apply each function of a whole group, which is given the graded `episodes`."""
        scored = list(episodes)
        for function in self._group_functions:
            results = await self._call(function, list(scored), task)
            results = results.tolist() if hasattr(results, "tolist") else results  # a NumPy array
            if not isinstance(results, list | tuple) or len(results) != len(scored):
                raise _make_abort(function.config, f"it must give a list of {len(scored)} scores, not {results!r:.60}")
            scored = [_add_result(e, function.config, result) for e, result in zip(scored, results, strict=True)]
        return scored

    async def _call(self, function: _RewardFunction, subject: Episode | list[Episode], task: Task) -> Any:
        seconds = self._limits.grader_seconds
        keywords = {"task": task} if function.takes_task else {}
        time_limit = asyncio.timeout(seconds)
        try:
            async with time_limit:
                return await call_user_function(function.function, subject, **keywords)
        except Exception as error:
            problem = f"it took more than {seconds:g} s" if time_limit.expired() else error_message(error)
            raise _make_abort(function.config, problem) from error

    def _load(self, config: RewardConfig) -> _RewardFunction:
        if config.name == "length":
            penalty = LengthPenalty(LengthConfig(**config.options), self._limits, self._attempts)
            return _RewardFunction(config, penalty, takes_task=True)
        if config.name == "judge":
            from sandgym.rewards.judge import Judge  # late, as its HTTP client is slow to import

            judge = Judge(JudgeConfig(**config.options))
            self._clients.push_async_callback(judge.close)
            return _RewardFunction(config, judge, takes_task=False)
        function, takes_task = plugins.load_function(config, "rewards", optional_parameter="task")
        return _RewardFunction(config, function, takes_task)


def _add_result(episode: Episode, config: RewardConfig, result: Any) -> Episode:
    """Record a function's result on `episode`, and add it to the reward.

    That is a score, a dict of them, or a `Score`. A score is a number, or a list with a number for each turn.
    """
    reward_before = episode.reward
    assert reward_before is not None
    label = config.score_name
    details = result if isinstance(result, Score) else Score(0)
    if isinstance(result, Score):
        result = result.value
    results = result if isinstance(result, Mapping) else {label: result}
    try:
        scores = {}
        for name, value in results.items():
            value = value.tolist() if hasattr(value, "tolist") else value  # a NumPy array
            if isinstance(value, list | tuple):
                by_turn = [require_finite(score, f"a turn's score {name}") for score in value]
                episode = _add_turn_scores(episode, [config.weight * score for score in by_turn])
                value = sum(by_turn)
            scores[str(name)] = require_finite(value, f"its score {name}")
        reward = require_finite(reward_before + config.weight * sum(scores.values()), "the weighted reward")
    except Exception as error:
        raise _make_abort(config, error_message(error)) from None

    named_rewards = dict(episode.named_rewards)
    for name, score in scores.items():
        named_rewards[f"{label}.{name}" if name in named_rewards else name] = score
    named_rewards |= {f"{label}.{name}": score for name, score in details.parts.items()}
    reasons = episode.reward_reasons | {f"{label}.{name}": reason for name, reason in details.reasons.items()}
    return replace(episode, reward=reward, named_rewards=named_rewards, reward_reasons=reasons)


def _add_turn_scores(episode: Episode, scores: list[float]) -> Episode:
    if len(scores) != len(episode.turns):
        raise ValueError(f"a list must have a score for each of the {len(episode.turns)} turns, and not {len(scores)}")
    earlier = episode.turn_rewards or [0.0] * len(scores)
    return replace(episode, turn_rewards=tuple(map(sum, zip(earlier, scores, strict=True))))


def _make_abort(config: RewardConfig, problem: str) -> EpisodeAborted:
    return EpisodeAborted(f"the reward {config.score_name} failed: {problem}")
