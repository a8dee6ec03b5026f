"""Checks of the machinery: whether sampler and learner agree, and whether the learner has work."""

import statistics
from collections.abc import Iterator

from sandgym.runs.analysis.diagnosis.evidence import Evidence, Finding, Window
from sandgym.runs.analysis.episode_row import PHASES

MIN_GAP = 2e-4  # a tenth of what stops a run in float32, and far above its rounding
MIN_GAP_GROWTH = 3
MIN_WAITING_SHARE = 0.8
MIN_WAITING_SECONDS = 1  # a step
# By the phase in which episodes spend the most time: what they do there, the advice, and its keys.
WAITING_ADVICE = {
    "quota": ("waiting for a sandbox", "Raise `concurrency`, or add `workers`", ("concurrency", "workers")),
    "sandbox": ("starting their sandbox", "Run `sandgym images build`, or try another `provider`", ("provider",)),
    "sampling": ("sampling", "Give the `engine` more GPUs, or raise `concurrency`", ("engine", "concurrency")),
    "agent": ("in commands", "Lower `limits.command_seconds`, or add `workers`", ("limits.command_seconds", "workers")),
    "grading": ("in grading", "Lower `limits.grader_seconds`, or add `workers`", ("limits.grader_seconds", "workers")),
    "coplayers": ("waiting for co-players", "Give them a faster `coplayers.engine`", ("coplayers.engine",)),
}


def check_logprob_drift(evidence: Evidence) -> Iterator[Finding]:
    """The sampler's log-probs are moving away from the learner's."""
    # A step with no trained tokens logs the probe's gap, which is of other text.
    early, recent = (
        Window.of_steps([line for line in window.lines if line.get("trained_tokens", 1) and "logprob_gap" in line])
        for window in (evidence.early, evidence.recent)
    )
    if not (evidence.has_trend and early.lines and recent.lines):
        return
    before = statistics.median(early.list_values("logprob_gap"))
    now = statistics.median(recent.list_values("logprob_gap"))
    if now >= MIN_GAP and now >= MIN_GAP_GROWTH * before:
        worst = max(recent.lines, key=lambda line: line["logprob_gap"])
        yield Finding(
            name="logprob_drift",
            title="The log-prob gap drifts",
            figure=f"sampler and learner differed by {before:.2g} in {early.name}, and by {now:.2g} in {recent.name}",
            advice="Set `float32_head`, or `dtype` to float16. If the gap stays, the `engine` samples otherwise",
            keys=("float32_head", "dtype", "engine"),
            examples=evidence.find_examples(Window.of_steps([worst]), "trained IS NOT 0", "tokens DESC"),
        )


def check_waiting(evidence: Evidence) -> Iterator[Finding]:
    """Steps that train spend most of their time waiting for rollouts."""
    lines = [line for line in evidence.recent.lines if line.get("groups_trained") and "rollout_seconds" in line]
    waited = sum(line["rollout_seconds"] for line in lines)
    total = sum(line.get("seconds", line["rollout_seconds"]) for line in lines)
    if not total or waited < MIN_WAITING_SHARE * total or waited < MIN_WAITING_SECONDS * len(lines):
        return
    window = Window.of_steps(lines)
    sums = ", ".join(f"total({phase}) AS {phase}" for phase in PHASES)
    [seconds] = evidence.run.index.query(f"SELECT {sums} FROM episodes WHERE {window.condition}")
    phase = max(PHASES, key=seconds.__getitem__)
    activity, advice, keys = WAITING_ADVICE[phase]
    phase_share = seconds[phase] / (sum(seconds.values()) or 1)
    yield Finding(
        name="waiting",
        title="The learner mostly waits",
        figure=f"for {waited / total:.0%} of {window.name}, or {waited / len(lines):,.1f} s a step. "
        f"Episodes spend {phase_share:.0%} of their time {activity}",
        advice=f"{advice}. With a higher `max_staleness`, more episodes run at once, also during updates",
        keys=(*keys, "max_staleness"),
        examples=evidence.find_examples(window, "1", f"{phase} DESC"),
    )
