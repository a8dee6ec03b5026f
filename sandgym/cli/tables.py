"""The tables that `run` and `train` end with."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import get_args

from rich.table import Table

from sandgym.records import Episode, Outcome
from sandgym.runs.folder import RunFolder
from sandgym.runs.summary import EpisodeStats, wilson_interval
from sandgym.utils.terminal import escape_controls

MAX_KINDS_SHOWN = 40  # with more kinds of task, a table has only its total row


class RunSummary:
    """Collects the statistics that `sandgym run` ends with, overall and by kind of task."""

    def __init__(self) -> None:
        self.stats = EpisodeStats()
        self._stats_by_kind = defaultdict[str, EpisodeStats](EpisodeStats)

    def add(self, episode: Episode) -> None:
        """Count one more episode."""
        self.stats.add(episode)
        if len(self._stats_by_kind) <= MAX_KINDS_SHOWN:
            self._stats_by_kind[episode.kind].add(episode)

    def render(self) -> Iterator[Table | str]:
        """Yield the table, and after it any lines on attempts, on the reward's parts, and on tampering."""
        rows = sorted(self._stats_by_kind.items()) if len(self._stats_by_kind) <= MAX_KINDS_SHOWN else []
        if len(self._stats_by_kind) > 1:
            rows.append(("all", self.stats))
        ks = sorted({1, max(self.stats.episodes_by_task.values())})
        pass_headers = [f"pass@{k} (95%)" for k in ks]
        table = make_table("tasks", "mean reward", *pass_headers, "ok", "limit", "aborted", "tokens")
        for name, stats in rows:
            reward = f"{stats.metrics()['reward_mean']:.3f}" if stats.graded else "-"
            pass_rates = [_format_estimate(stats.pass_at(k)) for k in ks]
            outcomes = [str(stats.outcomes[outcome]) for outcome in get_args(Outcome)]
            table.add_row(escape_controls(name), reward, *pass_rates, *outcomes, str(stats.sampled_tokens))
        yield table
        attempt_rates = self.stats.metrics().get("attempt_success")
        if attempt_rates:
            yield f"Solved, by attempt: {' '.join(f'{rate:.0%}' for rate in attempt_rates)}"
        yield from _describe_rewards(self.stats)


def _describe_rewards(stats: EpisodeStats) -> Iterator[str]:
    metrics = stats.metrics()
    if "named_rewards" in metrics:
        parts = [("task reward", metrics["task_reward_mean"]), *metrics["named_rewards"].items()]
        yield escape_controls("Means: " + ", ".join(f"{name} {mean:.3f}" for name, mean in parts))
    if stats.broke_grading:
        yield f"In {stats.broke_grading} of {stats.graded} graded episodes the agent broke the grading, and scored 0"
    if stats.tampered:
        yield f"In {stats.tampered} of {stats.graded} graded episodes the guard undid or caught tampering"


def build_training_table(folder: RunFolder, sft_steps: int) -> Table | None:
    """Tabulate evaluation success by kind of task: before training, after any SFT warm start, and at the end."""
    lines = folder.metrics()
    kinds_by_step = {line["step"]: line["eval_kinds"] for line in lines if "eval_kinds" in line}
    if not kinds_by_step:
        return None
    first_step = min(kinds_by_step)
    last_step = max(kinds_by_step)
    columns = {"before": kinds_by_step[first_step]}
    if first_step < sft_steps < last_step and sft_steps in kinds_by_step:
        columns["after SFT"] = kinds_by_step[sft_steps]
    is_current = last_step == lines[-1]["step"]  # a callback may stop a run between evaluations
    columns["after" if is_current else f"at step {last_step}"] = kinds_by_step[last_step]

    table = make_table("eval success (95% interval)", *columns)
    if len(columns["before"]) <= MAX_KINDS_SHOWN:
        for kind in columns["before"]:
            cells = [_format_success([column[kind]] if kind in column else []) for column in columns.values()]
            table.add_row(escape_controls(kind), *cells)
    table.add_row("all", *(_format_success(list(column.values())) for column in columns.values()), style="bold")
    return table


def make_table(label_header: str, *number_headers: str) -> Table:
    """Make a plain table with a column of labels, and then columns of numbers."""
    table = Table(box=None, collapse_padding=True, pad_edge=False)
    table.add_column(label_header, overflow="fold")
    for header in number_headers:
        table.add_column(header, justify="right", no_wrap=True)
    return table


def _format_success(kind_counts: Sequence[Mapping[str, int]]) -> str:
    """Format the success rate over some kinds' counts. Its interval is that of their distinct tasks."""
    solved = sum(counts["solved"] for counts in kind_counts)
    graded = sum(counts["graded"] for counts in kind_counts)
    if not graded:
        return _format_estimate(None)
    distinct = sum(counts.get("distinct", counts["graded"]) for counts in kind_counts)  # older runs lack the count
    rate = solved / graded
    return _format_estimate((rate, *wilson_interval(rate * distinct, distinct)))


def _format_estimate(estimate: tuple[float, float, float] | None) -> str:
    """Format a rate and its interval, as in `25%  (5-70)`."""
    if estimate is None:
        return "-"
    rate, low, high = estimate
    interval = f"({low * 100:.0f}-{high * 100:.0f})"
    return f"{rate:.0%} {interval:>8}"
