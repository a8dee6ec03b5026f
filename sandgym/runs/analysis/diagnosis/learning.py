"""Checks of whether the rewards teach anything, and whether it is the right thing."""

import statistics
from collections.abc import Iterator
from typing import NamedTuple

from sandgym.errors import ConfigError
from sandgym.runs.analysis.compare import Evaluation, compare_evaluations, list_evaluated_steps
from sandgym.runs.analysis.diagnosis.evidence import MIN_WINDOW_STEPS, Evidence, Finding, Window, split_into_windows

MIN_EQUAL_SHARE = 0.8
MIN_JUDGED_STEPS = 5
MAX_JUDGED_STEPS = 40
COLLAPSED_ENTROPY = 0.2  # in nats a token
COLLAPSED_ENTROPY_SHARE = 0.2  # of the first step's
HIGH_SUCCESS = 0.8  # from here on, low entropy and a rising shaped reward are what learning looks like
MIN_TRAINING_GAIN = 0.15


def check_equal_rewards(evidence: Evidence) -> Iterator[Finding]:
    """In the latter half of the run, hardly any group has had something to learn from."""
    size = min(max(len(evidence.lines) // 2, MIN_JUDGED_STEPS), MAX_JUDGED_STEPS)
    window = Window.of_steps(evidence.lines[-size:])
    groups = _count_groups(evidence, window)
    if groups.are_too_easy:  # which is how a run that has learned ends, so it must have been so for longer
        window = Window.of_steps(evidence.lines[-MAX_JUDGED_STEPS:])
        groups = _count_groups(evidence, window)
    if not groups.equal or groups.equal < MIN_EQUAL_SHARE * groups.total:
        return
    if evidence.run.get_setting("algorithm") == "ppo" and groups.distinct_rewards > 1:
        return  # its baseline is the critic, which learns from differences between groups too
    advice, keys = _advise_on_equal_rewards(groups)
    yield Finding(
        name="equal_rewards",
        title="Groups have equal rewards",
        figure=f"{groups.equal:,} of {groups.total:,} groups ({groups.equal / groups.total:.0%}) in {window.name} "
        f"taught nothing. {groups.solved:,} of them were always solved, and {groups.equal - groups.solved:,} never",
        advice=advice,
        keys=keys,
        examples=evidence.find_examples(window, "reward NOT NULL AND trained IS NOT 1")
        or evidence.find_examples(window, "reward NOT NULL"),
    )


class _GroupCounts(NamedTuple):
    total: int
    equal: int
    solved: int  # of the equal ones
    shaped: int  # of the equal ones, those that the reward functions tell apart
    distinct_rewards: int

    @property
    def are_too_easy(self) -> bool:
        return self.solved >= MIN_EQUAL_SHARE * self.equal


def _count_groups(evidence: Evidence, window: Window) -> _GroupCounts:
    groups = evidence.run.index.query(
        f"""SELECT {_find_equal_groups_condition(evidence)} AS is_equal, min(solved) AS solved,
            min(reward) AS low, max(reward) AS high
        FROM episodes WHERE {window.condition} AND reward NOT NULL GROUP BY grp"""
    )
    equal = [group for group in groups if group["is_equal"]]
    return _GroupCounts(
        total=len(groups),
        equal=len(equal),
        solved=sum(group["solved"] for group in equal),
        shaped=sum(group["low"] < group["high"] for group in equal),
        distinct_rewards=len({group[end] for group in groups for end in ("low", "high")}),
    )


def _advise_on_equal_rewards(groups: _GroupCounts) -> tuple[str, tuple[str, ...]]:
    if groups.are_too_easy:
        return "The tasks are too easy: add harder `tasks`, or retire these by a `curriculum`", ("tasks", "curriculum")
    if groups.solved > (1 - MIN_EQUAL_SHARE) * groups.equal:
        advice = "Raise `sampling.temperature` or `group_size`, or retire such tasks by a `curriculum`"
        return advice, ("sampling.temperature", "group_size", "curriculum")
    advice = "The tasks are too hard: warm-start with `sft_steps`, add easier `tasks`, or raise `group_size`"
    keys = "sft_steps", "tasks", "group_size"
    if groups.shaped:
        advice += ". To train on the reward functions' scores alone, set `drop_groups_by` to reward"
        return advice, (*keys, "drop_groups_by")
    return advice, keys


def _find_equal_groups_condition(evidence: Evidence) -> str:
    """Return the SQL that tells whether a group's rewards were equal, and so it taught nothing."""
    if evidence.run.get_setting("algorithm") == "ppo":
        return "min(reward) = max(reward)"
    if evidence.run.get_setting("algorithm") == "distill":
        return "0"  # the teacher's scores teach, whatever the rewards
    column = evidence.run.compared_reward
    # Credit for single steps or turns can make a group with equal totals train.
    return f"(min({column}) = max({column}) AND NOT coalesce(max(trained), 0))"


def check_entropy(evidence: Evidence) -> Iterator[Finding]:
    """The policy has become nearly certain of its replies, while it still fails often."""
    if not evidence.has_trend:
        return
    first = Window.of_steps(evidence.lines[:1])  # a collapse can take a single step
    before = evidence.estimate(first, "entropy").mean
    now = evidence.estimate(evidence.recent, "entropy").mean
    success = evidence.estimate(evidence.recent, "solved")
    is_improving = success.minus(evidence.estimate(_find_previous_window(evidence), "solved")).is_clearly_positive
    has_collapsed = now < COLLAPSED_ENTROPY and now < COLLAPSED_ENTROPY_SHARE * before
    if has_collapsed and success.mean < HIGH_SUCCESS and not is_improving:
        yield Finding(
            name="entropy_collapse",
            title="Entropy has collapsed",
            figure=f"it fell from {before:.2g} nats a token in {first.name} to {now:z.2g} in {evidence.recent.name}, "
            f"where success is {success.mean:.0%}",
            advice="Go back to an earlier checkpoint, and lower `learner.lr`, or add `loss.entropy` or `loss.kl`",
            keys=("learner.lr", "loss.entropy", "loss.kl"),
            examples=evidence.find_examples(evidence.recent, "result = 'failed' AND entropy NOT NULL", "entropy"),
        )


def _find_previous_window(evidence: Evidence) -> Window:
    size = len(evidence.recent.lines)
    return Window.of_steps(evidence.lines[-2 * size : -size])


def check_shaped_reward(evidence: Evidence) -> Iterator[Finding]:
    """The reward rises by partial credit or reward functions, and no more tasks are solved."""
    if not evidence.has_trend:
        return
    windows = evidence.early, evidence.recent
    early_reward, recent_reward = (evidence.estimate(window, "reward") for window in windows)
    early_success, recent_success = (evidence.estimate(window, "solved") for window in windows)
    early_shaping, recent_shaping = (evidence.estimate(window, "shaping") for window in windows)
    success_gain = recent_success.minus(early_success)
    is_rising = recent_shaping.minus(early_shaping).is_clearly_positive and recent_reward.mean > early_reward.mean
    is_solving_more = success_gain.mean > min(success_gain.error, 0.05)
    if not is_rising or is_solving_more or recent_success.mean >= HIGH_SUCCESS:
        return
    part = _find_most_changed_reward(*windows)
    uses_functions = bool(evidence.run.get_setting("rewards"))
    yield Finding(
        name="shaped_reward",
        title="Reward rises, and success does not",
        figure=f"from {evidence.early.name} to {evidence.recent.name}, reward went from {early_reward.mean:z.2f} to "
        f"{recent_reward.mean:z.2f}, and success from {early_success.mean:.0%} to {recent_success.mean:.0%}"
        + (f". Of its parts, {part} changed most" if part else ""),
        advice="See how the examples earn it, and "
        + ("lower that weight in `rewards`" if uses_functions else "give less partial credit in the `tasks`"),
        keys=("rewards",) if uses_functions else ("tasks",),
        examples=evidence.find_examples(evidence.recent, "result = 'failed'", "reward DESC"),
    )


def _find_most_changed_reward(early: Window, recent: Window) -> str | None:
    names = {name for line in recent.lines for name in line if name.startswith("named_rewards.")}
    changes = {
        name.removeprefix("named_rewards."): abs(
            statistics.fmean(recent.list_values(name)) - statistics.fmean(early.list_values(name) or [0])
        )
        for name in sorted(names)
    }
    return max(changes, key=changes.__getitem__, default=None)


def check_overfitting(evidence: Evidence) -> Iterator[Finding]:
    """Success in training has risen by more than success on the held-out tasks can have."""
    run = evidence.run
    steps = [step for step in list_evaluated_steps(run) if step >= run.sft_steps]
    lines = [line for line in evidence.lines if steps and steps[0] < line["step"] <= steps[-1]]
    if len(lines) < 2 * MIN_WINDOW_STEPS:
        return
    early, recent = split_into_windows(lines)
    before = evidence.estimate(early, "solved")
    after = evidence.estimate(recent, "solved")
    gain = after.minus(before)
    if gain.mean < MIN_TRAINING_GAIN or not gain.is_clearly_positive:
        return
    try:
        held_out = compare_evaluations(Evaluation(run, steps[0]), Evaluation(run, steps[-1])).overall
    except ConfigError:  # no task was graded both times
        return
    had_room_to_gain = held_out.a + gain.mean / 2 < 1
    if had_room_to_gain and held_out.difference < gain.mean / 4 and held_out.high < gain.mean:
        yield Finding(
            name="overfitting",
            title="Training gains, and held-out tasks do not",
            figure=f"from {early.name} to {recent.name}, success in training went from {before.mean:.0%} to "
            f"{after.mean:.0%}, and on {held_out.tasks:,} held-out tasks from {held_out.a:.0%} to {held_out.b:.0%}",
            advice="Train on more varied `tasks`, check that `eval.tasks` are of their kind, and set `keep_best`",
            keys=("tasks", "eval.tasks", "keep_best"),
            examples=evidence.find_examples(Window.of_evaluation(steps[-1]), "result = 'failed'"),
        )
