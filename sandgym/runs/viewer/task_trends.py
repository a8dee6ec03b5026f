"""Each task's pass rate by step, and whether it was learned, forgotten or never solved."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any, Literal, NamedTuple

from sandgym.runs.analysis.indexed_run import IndexedRun

MAX_COLUMNS = 40
MAX_ROWS = 1000  # of each trend, in each split
MIN_CHANGE = 0.4 - 1e-9  # so that 3/5 less 1/5 counts
TRENDS = "forgotten", "learned", "never solved", "partly solved", "always solved"


class Visit(NamedTuple):
    """A task's episodes at one step."""

    step: int
    solved: int
    graded: int


def compute_task_trends(run: IndexedRun, by: Literal["task", "kind"]) -> list[dict[str, Any]]:
    """Return each split's rows, in the order of TRENDS, and how many it has of each trend.

    A row's `cells` are its visits. In a long run, those of `width` steps are added up. Demonstrations are left out.
    """
    [last] = run.index.query("SELECT coalesce(max(step), 0) AS step FROM episodes")
    visits = run.index.query(
        f"""SELECT split, {by} AS name, step, sum(solved) AS solved, count(*) AS graded
        FROM episodes WHERE reward NOT NULL AND (split != 'train' OR step >= ?)
        GROUP BY 1, 2, 3 ORDER BY 1 DESC, 2, 3""",
        [run.first_policy_step if run.is_training_run else 0],
    )
    splits = []
    for split, split_visits in groupby(visits, itemgetter("split")):
        by_name = {
            name: [Visit(row["step"], row["solved"], row["graded"]) for row in rows]
            for name, rows in groupby(split_visits, itemgetter("name"))
        }
        step_count = len({visit.step for task_visits in by_name.values() for visit in task_visits})
        width = 1 if step_count <= MAX_COLUMNS else last["step"] // MAX_COLUMNS + 1
        counts = Counter[str]()
        rows = []
        for name, task_visits in by_name.items():
            trend = classify_trend(task_visits)
            counts[trend] += 1
            if counts[trend] <= MAX_ROWS:
                rows.append({"name": name, "trend": trend, "cells": _add_up_columns(task_visits, width)})
        rows.sort(key=lambda row: TRENDS.index(row["trend"]))
        splits.append({"split": split, "width": width, "counts": counts, "rows": rows})
    return splits


def classify_trend(visits: Sequence[Visit]) -> str:
    """Name a task's trend, by its pass rate in the last third of its visits, against the first visit and third."""
    if not any(visit.solved for visit in visits):
        return "never solved"
    if all(visit.solved == visit.graded for visit in visits):
        return "always solved"
    third = max(1, len(visits) // 3)
    first, early, middle, last = map(_pass_rate, (visits[:1], visits[:third], visits[third:-third], visits[-third:]))
    if max(early, middle) - last >= MIN_CHANGE:
        return "forgotten"
    return "learned" if last - min(first, early) >= MIN_CHANGE else "partly solved"


def _pass_rate(visits: Sequence[Visit]) -> float:
    return sum(visit.solved for visit in visits) / max(1, sum(visit.graded for visit in visits))


def _add_up_columns(visits: Sequence[Visit], width: int) -> list[Visit]:
    columns = []
    for column, group in groupby(visits, lambda visit: visit.step // width):
        _, solved, graded = map(sum, zip(*group, strict=True))
        columns.append(Visit(column * width, solved, graded))
    return columns
