"""What the checks look at, and what they report."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sandgym.runs.analysis.compare import list_evaluated_steps
from sandgym.runs.analysis.indexed_run import IndexedRun, MetricsLine

MIN_WINDOW_STEPS = 2
MAX_WINDOW_STEPS = 20
EXAMPLES = 3


@dataclass(frozen=True, kw_only=True)
class Finding:
    """A fault of a run: its `figure`, the ids of `examples`, and the config `keys` that its `advice` names."""

    name: str
    title: str
    figure: str
    advice: str
    keys: tuple[str, ...]
    examples: tuple[str, ...]

    def __str__(self) -> str:
        lines = [f"{self.title}: {self.figure}", f"  {self.advice}"]
        if self.examples:
            lines.append(f"  Examples: {', '.join(self.examples)}")
        return "\n".join(lines)


@dataclass(frozen=True)
class Window:
    """Some of a run's episodes: those that meet an SQL `condition`, and in training, those of its metrics `lines`."""

    condition: str
    name: str
    lines: Sequence[MetricsLine] = ()

    @staticmethod
    def of_steps(lines: Sequence[MetricsLine]) -> "Window":
        if not lines:
            return Window("0", "no step")
        first = lines[0]["step"]
        last = lines[-1]["step"]
        name = f"step {first}" if first == last else f"steps {first}-{last}"
        return Window(f"split = 'train' AND step BETWEEN {first} AND {last}", name, lines)

    @staticmethod
    def of_evaluation(step: int) -> "Window":
        return Window(f"split = 'eval' AND step = {step}", f"the evaluation at step {step}")

    def list_values(self, metric: str) -> list[float]:
        """List a metric's value at each step that has it."""
        return [line[metric] for line in self.lines if metric in line]


WHOLE_RUN = Window("1", "this run")


class Estimate(NamedTuple):
    """A mean, and its standard error."""

    mean: float
    error: float

    def minus(self, other: "Estimate") -> "Estimate":
        return Estimate(self.mean - other.mean, math.hypot(self.error, other.error))

    @property
    def is_clearly_positive(self) -> bool:
        """Whether it is 3 standard errors above 0. That is strict, as a live run is checked at every step."""
        return self.mean > 3 * self.error


class Evidence:
    """A run, with the windows that checks look through.

    Only steps in which the policy played count, and so no SFT or DPO. `early` and `recent` are the first and the last
    of those. In a run that has none, `recent` is its latest evaluation.
    """

    def __init__(self, run: IndexedRun) -> None:
        self.run = run
        self.lines = [line for line in run.metrics if run.is_training_run and line["step"] >= run.first_policy_step]
        self.early, self.recent = split_into_windows(self.lines)
        if not self.lines:
            self.recent = _find_latest_evaluation(run)

    @property
    def has_trend(self) -> bool:
        """Whether the run is long enough for `early` and `recent` to be apart."""
        return len(self.lines) >= 2 * MIN_WINDOW_STEPS

    def count(self, window: Window, condition: str) -> int:
        """Count a window's episodes that meet an SQL condition."""
        [row] = self.run.index.query(f"SELECT count(*) AS n FROM episodes WHERE {window.condition} AND ({condition})")
        return int(row["n"])

    def estimate(self, window: Window, expression: str) -> Estimate:
        """Estimate the mean of an SQL expression over graded episodes. A group is one observation."""
        rows = self.run.index.query(
            f"""SELECT avg({expression}) AS mean FROM episodes WHERE {window.condition} AND reward NOT NULL
            GROUP BY grp HAVING abs(mean) < 1e100"""
        )
        means = [row["mean"] for row in rows]
        if len(means) < 2:
            return Estimate(means[0] if means else math.nan, math.inf)
        return Estimate(statistics.fmean(means), statistics.stdev(means) / math.sqrt(len(means)))

    def find_examples(self, window: Window, condition: str, order: str = "start DESC") -> tuple[str, ...]:
        """Find a few of a window's episodes that meet an SQL condition, each from another group."""
        rows = self.run.index.query(
            f"""SELECT id FROM (
                SELECT *, row_number() OVER (PARTITION BY grp ORDER BY {order}) AS place
                FROM episodes WHERE {window.condition} AND ({condition}))
            WHERE place = 1 ORDER BY {order} LIMIT {EXAMPLES}"""
        )
        return tuple(row["id"] for row in rows)


def split_into_windows(lines: Sequence[MetricsLine]) -> tuple[Window, Window]:
    """Return the windows of the first sixth of some steps, as much can be learned at once, and of the last third."""
    early, recent = (min(max(len(lines) // parts, MIN_WINDOW_STEPS), MAX_WINDOW_STEPS) for parts in (6, 3))
    return Window.of_steps(lines[:early]), Window.of_steps(lines[-recent:])


def _find_latest_evaluation(run: IndexedRun) -> Window:
    if not run.is_training_run:
        return WHOLE_RUN
    return Window.of_evaluation(max(list_evaluated_steps(run), default=0))
