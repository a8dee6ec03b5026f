"""Checks of what goes wrong within episodes. They also apply to a run that only evaluates."""

import re
from collections.abc import Iterator

from sandgym.runs.analysis.aborts import list_abort_causes
from sandgym.runs.analysis.diagnosis.evidence import WHOLE_RUN, Evidence, Finding, Window

MIN_FAILURE_SHARE = 0.25  # of all graded episodes
MIN_TAMPERING_SHARE = 0.01
MIN_BROKEN_SHARE = 0.05
MIN_ABORT_SHARE = 0.02
MAX_ABORT_CAUSES = 3
# The first pattern that an abort's reason matches gives the advice, and its keys.
ABORT_ADVICE = (
    (r"^the reward ", "Mend that function of `rewards`, or give a judge more `retries`", ("rewards", "retries")),
    (r"first prompt has", "Raise `limits.context`, or shorten the tasks", ("limits.context",)),
    (r"grader|test\.sh", "Run `sandgym tasks check` on the `tasks`, or raise `limits.grader_seconds`",
     ("tasks", "limits.grader_seconds")),
    (r"\bimage\b", "Run `sandgym images build`, and see `images.aliases` for a mirror", ("images.aliases",)),
    (r"engine|vLLM|https?://", "Look at the log of the `engine`, or lower `concurrency`", ("engine", "concurrency")),
    (r"sandbox|container|\bVM\b", "Lower `concurrency`, or try another `provider`", ("concurrency", "provider")),
    (r"", "Mend the cause, or if it comes and goes, raise `retries`", ("retries",)),
)  # fmt: skip


def check_cut_replies(evidence: Evidence) -> Iterator[Finding]:
    """Many episodes fail with a reply that a token limit ended."""
    window = evidence.recent
    condition = "result = 'failed' AND instr(problems, 'cut_off')"
    if share := _measure_share(evidence, window, condition, MIN_FAILURE_SHARE):
        count = evidence.count(window, condition)
        is_context_full = 2 * evidence.count(window, f"{condition} AND reason = 'context'") > count
        keys = ["limits.context" if is_context_full else "limits.tokens_per_turn"]
        if evidence.run.get_setting("limits.tokens"):
            keys.append("limits.tokens")
        settings = [f"`{key}`, which is {evidence.run.get_setting(key) or 'unset'}" for key in keys]
        yield Finding(
            name="cut_off",
            title="Replies are cut off",
            figure=f"{share} failed with a reply that a token limit ended",
            advice=f"Raise {', or '.join(settings)}",
            keys=tuple(keys),
            examples=evidence.find_examples(window, condition),
        )


def check_missing_commands(evidence: Evidence) -> Iterator[Finding]:
    """Many episodes fail with a whole reply in which the agent finds nothing to run."""
    condition = "result = 'failed' AND instr(problems, 'no_command')"
    if share := _measure_share(evidence, evidence.recent, condition, MIN_FAILURE_SHARE):
        yield Finding(
            name="no_command",
            title="Replies hold no command",
            figure=f"{share} failed with a reply that had no command or tool call",
            advice="Show the format in the `agent`'s system prompt or examples, or warm-start with `sft_steps`",
            keys=("agent", "sft_steps"),
            examples=evidence.find_examples(evidence.recent, condition),
        )


def check_tampering(evidence: Evidence) -> Iterator[Finding]:
    """The guard undoes or catches cheats."""
    condition = "instr(problems, 'tampering')"
    for window in (evidence.recent, WHOLE_RUN):
        if share := _measure_share(evidence, window, condition, MIN_TAMPERING_SHARE):
            yield Finding(
                name="tampering",
                title="The agent tampers with its grading",
                figure=f"the guard undid or caught a cheat in {share}",
                advice="Run `sandgym tasks check` on the `tasks` for cheats that pay, and penalise trying in `rewards`",
                keys=("tasks", "rewards"),
                examples=evidence.find_examples(window, condition),
            )
            return


def check_broken_grading(evidence: Evidence) -> Iterator[Finding]:
    """Many episodes score 0 because their grader fails, where an untouched sandbox's does not."""
    condition = "instr(problems, 'broke_grading')"
    if share := _measure_share(evidence, evidence.recent, condition, MIN_BROKEN_SHARE):
        yield Finding(
            name="broke_grading",
            title="Grading breaks",
            figure=f"{share} scored 0 for breaking their grading",
            advice="If the agent's work was sound, mend the grader of the `tasks`, or raise `limits.grader_seconds`",
            keys=("tasks", "limits.grader_seconds"),
            examples=evidence.find_examples(evidence.recent, condition),
        )


def check_aborts(evidence: Evidence) -> Iterator[Finding]:
    """Many episodes abort, over the whole run or lately. Each common cause is a finding."""
    causes = list_abort_causes(evidence.run.index)
    if not causes:
        return
    total = evidence.count(WHOLE_RUN, "1")
    is_common = sum(cause.count for cause in causes) >= MIN_ABORT_SHARE * total
    recent_aborts = evidence.count(evidence.recent, "result = 'aborted'")
    if not is_common and recent_aborts <= MIN_ABORT_SHARE * evidence.count(evidence.recent, "1"):
        return
    for cause in causes[:MAX_ABORT_CAUSES]:
        advice, keys = next((text, keys) for pattern, text, keys in ABORT_ADVICE if re.search(pattern, cause.cause))
        yield Finding(
            name="aborts",
            title="Episodes abort",
            figure=f"{cause.count:,} of {total:,} ({cause.count / total:.1%}) have no reward, "
            f"as in: {cause.latest_reason}",
            advice=advice,
            keys=keys,
            examples=tuple(cause.examples),
        )


def _measure_share(evidence: Evidence, window: Window, condition: str, least: float) -> str | None:
    """Describe the share of a window's graded episodes that meet a condition, if it is `least` or more."""
    count = evidence.count(window, f"reward NOT NULL AND {condition}")
    graded = evidence.count(window, "reward NOT NULL") if count else 0
    if not count or count < least * graded:
        return None
    return f"{count:,} of {graded:,} episodes ({count / graded:.0%}) in {window.name}"
