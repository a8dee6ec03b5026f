"""Grouping a run's aborted episodes by their cause."""

import re
from collections import defaultdict
from dataclasses import dataclass

from sandgym.runs.analysis.index import EpisodeIndex

NUMBER_OR_ID = re.compile(r"\b(\w*_)?[0-9a-z]*\d[0-9a-z]*\b")  # ids, ports and counts
MAX_REASON_CHARACTERS = 200
EXAMPLES = 3


@dataclass(frozen=True)
class AbortCause:
    """The aborted episodes whose reasons differ only in numbers and ids. `examples` are the latest ones' ids."""

    cause: str
    latest_reason: str
    count: int
    tasks: int
    first_step: int | None
    last_step: int | None
    examples: list[str]


def list_abort_causes(index: EpisodeIndex) -> list[AbortCause]:
    """List the causes of a run's aborts, the commonest first."""
    rows_by_cause = defaultdict(list)
    for row in index.query("SELECT id, task, reason, step FROM episodes WHERE outcome = 'aborted' ORDER BY start DESC"):
        cause = NUMBER_OR_ID.sub("…", row["reason"][: 2 * MAX_REASON_CHARACTERS])
        rows_by_cause[cause[:MAX_REASON_CHARACTERS]].append(row)
    causes = []
    for cause, rows in rows_by_cause.items():
        steps = [row["step"] for row in rows if row["step"] is not None]
        causes.append(
            AbortCause(
                cause=cause,
                latest_reason=rows[0]["reason"][:MAX_REASON_CHARACTERS],
                count=len(rows),
                tasks=len({row["task"] for row in rows}),
                first_step=min(steps, default=None),
                last_step=max(steps, default=None),
                examples=[row["id"] for row in rows[:EXAMPLES]],
            )
        )
    return sorted(causes, key=lambda cause: -cause.count)
