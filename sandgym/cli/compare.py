"""The `sandgym compare` command."""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from sandgym.utils.terminal import escape_controls

if TYPE_CHECKING:
    from rich.table import Table

    from sandgym.runs.analysis.compare import Comparison, Difference, Evaluation

TASKS_LISTED = 10


def compare(a: str, b: str, /, *, json: bool = False) -> int:
    """Say whether one model beats another, on the tasks that both runs graded.

    Parameters
    ----------
    a
        A run folder. Of a training run its latest evaluation is taken, or with RUN@STEP, that step's.
    b
        The run to compare with it.
    json
        Print the comparison as JSON.
    """
    from json import dumps

    from sandgym.cli.display import Display
    from sandgym.runs.analysis.compare import compare_evaluations

    with ExitStack() as stack:
        evaluations = {"A": _open_evaluation(a, stack), "B": _open_evaluation(b, stack)}
        comparison = compare_evaluations(*evaluations.values())
    display = Display(machine_readable=json)
    if json:
        print(dumps(comparison.to_dict()))
    else:
        headings = [f"{side}: {_describe_evaluation(evaluation)}" for side, evaluation in evaluations.items()]
        display.print_summary(*map(escape_controls, headings), _build_table(comparison))
        display.print_summary(*map(escape_controls, _describe_result(comparison)))
    display.print_summary(*(escape_controls(f"Note: {note}") for note in comparison.notes))
    return 0


def _open_evaluation(name: str, stack: ExitStack) -> "Evaluation":
    from sandgym.runs.analysis.compare import Evaluation
    from sandgym.runs.analysis.indexed_run import IndexedRun

    with_step = None if Path(name).is_dir() else re.fullmatch(r"(.+)@([0-9]{1,9})", name)
    run = stack.enter_context(IndexedRun(Path(with_step[1] if with_step else name)))
    return Evaluation.choose(run, int(with_step[2]) if with_step else None)


def _describe_evaluation(evaluation: "Evaluation") -> str:
    run = evaluation.run
    if evaluation.step is not None:
        return f"{run.folder.path}, at step {evaluation.step}"
    return f"{run.folder.path}, {run.get_setting('model') or 'with no model'}"


def _build_table(comparison: "Comparison") -> "Table":
    from sandgym.cli.tables import MAX_KINDS_SHOWN, make_table

    table = make_table("success", "tasks", "A", "B", "B - A", "95% interval")
    if 1 < len(comparison.kinds) <= MAX_KINDS_SHOWN:
        for kind, difference in comparison.kinds.items():
            table.add_row(escape_controls(kind), *_format_cells(difference))
    table.add_row("all", *_format_cells(comparison.overall), style="bold")
    return table


def _format_cells(row: "Difference") -> list[str]:
    interval = f"{row.low * 100:+z.1f} to {row.high * 100:+z.1f}"
    return [str(row.tasks), f"{row.a:.1%}", f"{row.b:.1%}", f"{row.difference * 100:+z.1f}", interval]


def _describe_result(comparison: "Comparison") -> Iterator[str]:
    yield f"{comparison.overall.verdict}."
    for side, pairs in (("B", comparison.gained), ("A", comparison.lost)):
        if pairs:
            yield f"Tasks that only {side} mostly solves: {len(pairs)}"
        for pair in pairs[:TASKS_LISTED]:
            yield f"  {pair.task}: {pair.a.solved} of {pair.a.graded} in A, {pair.b.solved} of {pair.b.graded} in B"
        if len(pairs) > TASKS_LISTED:
            yield f"  and {len(pairs) - TASKS_LISTED} more, which --json lists"
