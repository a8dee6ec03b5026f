"""Metrics over episodes. Aborted episodes are counted separately, and are left out of every mean."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any

from sandgym.records import Episode, Group, Outcome

USAGE_METRICS = "prompt_tokens", "cached_tokens", "reasoning_tokens"


class EpisodeStats:
    """Running counts, so that a long run need not keep its episodes."""

    def __init__(self, episodes: Iterable[Episode] = ()) -> None:
        self.outcomes = Counter[Outcome]()
        self.episodes_by_task = Counter[str]()
        self._graded_by_task = Counter[str]()
        self._solved_by_task = Counter[str]()
        self._digest_by_task: dict[str, str] = {}
        self._solved_by_attempt = Counter[int]()
        self._reward_sum = Fraction()  # exact, so that the order in which episodes end changes nothing
        self._task_reward_sum = Fraction()
        self._named_reward_sums = defaultdict[str, Fraction](Fraction)
        self._named_reward_counts = Counter[str]()
        self._graded_by_agent = Counter[str]()
        self._solved_by_agent = Counter[str]()
        self.broke_grading = 0
        self.tampered = 0
        self.graded = 0
        self.sampled_tokens = 0
        self._usage = Counter[str]()  # what an endpoint counted, besides the sampled tokens
        self._row_counts = Counter[int]()
        self.last_abort = ""
        for episode in episodes:
            self.add(episode)

    def add(self, episode: Episode) -> None:
        """Count one more episode."""
        self.outcomes[episode.outcome] += 1
        self.episodes_by_task[episode.task] += 1
        self.sampled_tokens += episode.sampled_tokens
        for usage in filter(None, (segment.usage for segment in episode.trajectory.segments)):
            self._usage.update({name: getattr(usage, name) for name in USAGE_METRICS})
        if episode.reward is None:
            self.last_abort = f"{episode.task}: {episode.reason}"
            return
        self.graded += 1
        if episode.trajectory.segments:
            self._row_counts[episode.trajectory.conversation_count] += 1
        self._reward_sum += Fraction(episode.reward)
        self._task_reward_sum += Fraction(episode.task_reward or 0)
        for name, score in episode.named_rewards.items():
            self._named_reward_sums[name] += Fraction(score)
            self._named_reward_counts[name] += 1
        if episode.agent:
            self._graded_by_agent[episode.agent] += 1
            self._solved_by_agent[episode.agent] += episode.solved
        self.broke_grading += episode.broke_grading
        self.tampered += bool(episode.tampering)
        self._graded_by_task[episode.task] += 1
        self._digest_by_task[episode.task] = episode.task_digest or episode.task
        if episode.solved:
            self._solved_by_task[episode.task] += 1
        for attempt, reward in enumerate(episode.attempt_rewards):
            # Adding 0 still makes the key, so that an attempt that nothing solved has a rate too.
            self._solved_by_attempt[attempt] += 1 if reward >= 1 else 0

    def metrics(self) -> dict[str, Any]:
        """Return the counts and means, under the names that they have in metrics.jsonl."""
        metrics: dict[str, Any] = {
            "episodes": self.outcomes.total(),
            "aborted": self.outcomes["aborted"],
            "policy_limit": self.outcomes["policy_limit"],
            "broke_grading": self.broke_grading,
            "sampled_tokens": self.sampled_tokens,
            **self._usage,
        }
        if self._row_counts:
            metrics["rows_per_episode"] = statistics.fmean(self._row_counts, list(self._row_counts.values()))
        if self.graded:
            metrics["reward_mean"] = float(self._reward_sum / self.graded)
            metrics["task_reward_mean"] = float(self._task_reward_sum / self.graded)
            metrics["success"] = self._solved_by_task.total() / self.graded
            metrics["tampering_rate"] = self.tampered / self.graded
        if self._named_reward_counts:  # each is a mean over the episodes that have it
            counts = sorted(self._named_reward_counts.items())
            metrics["named_rewards"] = {name: float(self._named_reward_sums[name] / count) for name, count in counts}
        if self._graded_by_agent:
            counts = sorted(self._graded_by_agent.items())
            metrics["agent_success"] = {name: self._solved_by_agent[name] / count for name, count in counts}
        if len(self._solved_by_attempt) > 1:
            metrics["attempt_success"] = [solved / self.graded for solved in self._solved_by_attempt.values()]
        return metrics

    def pass_at(self, k: int) -> tuple[float, float, float] | None:
        """Return pass@k and the two ends of its 95% interval, or None if no task has `k` graded episodes.

        pass@k is the chance that at least one of `k` episodes solves a task. This is the unbiased estimate,
        1 - C(failed, k) / C(graded, k), averaged over the tasks that have at least `k` graded episodes.
        """
        graded_by_task = {task: graded for task, graded in self._graded_by_task.items() if graded >= k}
        if not graded_by_task:
            return None
        chance = statistics.fmean(
            1 - math.comb(graded - self._solved_by_task[task], k) / math.comb(graded, k)
            for task, graded in graded_by_task.items()
        )
        # One task's episodes are not independent evidence about the others, even under several ids.
        trials = len({self._digest_by_task[task] for task in graded_by_task})
        if trials == 1:
            trials = sum(graded_by_task.values()) // k
        return chance, *wilson_interval(chance * trials, trials)


def compute_batch_metrics(groups: Sequence[Group], groups_trained: int, version: int) -> dict[str, Any]:
    """Return the metrics of the batch that updates the weights of `version`, including its untrained groups."""
    episodes = [episode for group in groups for episode in group.episodes]
    segments = [
        segment for episode in episodes if episode.reward is not None for segment in episode.trajectory.segments
    ]
    oldest_version = min((min(segment.versions) for segment in segments if segment.versions), default=version)
    counts = {
        "groups_trained": groups_trained,
        "groups_dropped": len(groups) - groups_trained,
        "staleness_max": version - oldest_version,
    }
    return EpisodeStats(episodes).metrics() | counts


def compute_eval_metrics(episodes: Sequence[Episode]) -> dict[str, Any]:
    """Return an evaluation's metrics, prefixed with `eval_`, including the counts for each kind of task."""
    kinds: dict[str, dict[str, int]] = defaultdict(lambda: {"solved": 0, "graded": 0})
    digests_by_kind = defaultdict(set)
    for episode in episodes:
        if episode.reward is not None:
            digests_by_kind[episode.kind].add(episode.task_digest or episode.task)
            kinds[episode.kind]["distinct"] = len(digests_by_kind[episode.kind])
            kinds[episode.kind]["graded"] += 1
            if episode.solved:
                kinds[episode.kind]["solved"] += 1
    metrics = {**EpisodeStats(episodes).metrics(), "kinds": dict(kinds)}
    return {f"eval_{name}": value for name, value in metrics.items()}


def wilson_interval(solved: float, graded: int) -> tuple[float, float]:
    """Return the 95% Wilson score interval of a success rate."""
    z = 1.96
    centre = (solved + z**2 / 2) / (graded + z**2)
    half_width = z * math.sqrt(max(0, solved * (graded - solved)) / graded + z**2 / 4) / (graded + z**2)
    return max(0.0, centre - half_width), min(1.0, centre + half_width)
