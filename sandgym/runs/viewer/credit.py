"""What training made of an episode: whether its tokens carried loss, and with what advantage."""

from collections.abc import Mapping, Sequence
from typing import Any

from sandgym.records import BranchSpan, Episode
from sandgym.runs.analysis.indexed_run import IndexedRun
from sandgym.trainer.advantages import ESTIMATORS, group_advantages, span_advantages


def describe_training(run: IndexedRun, row: Mapping[str, Any]) -> tuple[bool, str]:
    """Return whether the sampled tokens of the episode with this index row carried loss, and a phrase that says why."""
    step = row["step"]
    if not run.is_training_run:
        return False, "no, this run only evaluates"
    if row["split"] != "train":
        return False, "no, it is held out"
    if row["reward"] is None:
        return False, "no, it aborted"
    is_trained = row["trained"]
    if is_trained is None:
        if not any(line["step"] == step for line in run.metrics):
            return False, "no step has taken it"
        is_trained = _would_be_trained(run, row)
    return (True, f"in step {step}") if is_trained else (False, f"no, step {step} dropped it")


def _would_be_trained(run: IndexedRun, row: Mapping[str, Any]) -> bool:
    """Apply the algorithm's rule, for a run with no batches.jsonl: one of an older release, or of verl."""
    if run.get_setting("algorithm") == "sft" or row["step"] <= run.sft_steps:
        return bool(row["solved"])
    column = run.compared_reward
    [group] = run.index.query(
        f"SELECT min({column}) < max({column}) AS differs FROM episodes WHERE grp = ?", [row["grp"]]
    )
    return bool(group["differs"] or run.get_setting("algorithm") == "ppo")


def compute_advantages(run: IndexedRun, group: Sequence[Episode]) -> tuple[dict[str, float], dict[BranchSpan, float]]:
    """Recompute a group's advantages, by episode id and by branch span. Both are empty if that cannot be done."""
    if not _can_recompute_advantages(run, group):
        return {}, {}
    estimator = run.get_setting("loss.advantage")
    graded = [episode for episode in group if episode.reward is not None]
    rewards = [episode.reward or 0.0 for episode in graded]
    by_span = span_advantages(graded, estimator)
    has_nonzero_advantage = len({getattr(episode, run.compared_reward) for episode in graded}) > 1
    if not has_nonzero_advantage:
        rewards = [0.0] * len(graded)
        by_span = dict.fromkeys(by_span, 0.0)
    by_episode = {
        episode.id: by_span[episode.branch[-1]] if episode.branch else advantage
        for episode, advantage in zip(graded, group_advantages(rewards, estimator), strict=True)
    }
    return by_episode, by_span


def _can_recompute_advantages(run: IndexedRun, group: Sequence[Episode]) -> bool:
    """Return whether built-in code can compute a group's advantages from its rewards alone."""
    if run.is_training_run and group[0].split == "train":
        # With a critic they are per token, SFT has none, and a user's algorithm would have to be imported.
        is_grpo = run.get_setting("algorithm") == "grpo" and group[0].step >= run.sft_steps
        if not is_grpo or run.get_setting("shuffle_rewards"):
            return False
    credits_steps = run.get_setting("loss.credit") == "step"
    differs_by_reply = any(episode.turn_rewards or (credits_steps and episode.step_starts) for episode in group)
    if differs_by_reply or run.get_setting("loss.scale_by_batch_std"):
        return False
    return str(run.get_setting("loss.advantage")) in ESTIMATORS
