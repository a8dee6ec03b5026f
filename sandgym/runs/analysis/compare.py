"""Comparing two evaluations, task by task."""

import json
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from sandgym.errors import ConfigError
from sandgym.runs.analysis.indexed_run import IndexedRun
from sandgym.runs.analysis.intervals import PairedTask, SolveCount, paired_interval

# Besides the model, these decide what an agent can achieve.
COMPARED_KEYS = "limits", "attempts", "agent", "template_options", "coplayers", "grading.reward_key"


@dataclass(frozen=True)
class Evaluation:
    """The episodes of a `sandgym run`, or with a `step`, a training run's held-out episodes at that step."""

    run: IndexedRun
    step: int | None

    @staticmethod
    def choose(run: IndexedRun, step: int | None = None) -> "Evaluation":
        """Choose a run's evaluation at `step`, or else its latest whole one."""
        steps = list_evaluated_steps(run)
        if not run.is_training_run:
            if step is not None:
                raise ConfigError(f"{run.folder.path} is not a training run, so it has no step {step}")
            return Evaluation(run, None)
        if not steps:
            problem = "; ".join(run.describe_damage()) or "evaluate its checkpoint with `sandgym run`"
            raise ConfigError(f"{run.folder.path} has finished no evaluation: {problem}")
        if step is not None and step not in steps:
            raise ConfigError(f"{run.folder.path} was evaluated at steps {', '.join(map(str, steps))}, and not {step}")
        return Evaluation(run, steps[-1] if step is None else step)

    @property
    def temperature(self) -> Any:
        own = None if self.step is None else self.run.get_setting("eval.temperature")
        return self.run.get_setting("sampling.temperature") if own is None else own

    def count_by_task(self) -> dict[str, dict[str, Any]]:
        """Return each task's kind and hashes, and how many of its episodes were graded, solved and aborted."""
        condition = "1" if self.step is None else f"split = 'eval' AND step = {self.step:d}"
        rows = self.run.index.query(
            f"""SELECT task, kind, digest, checksum, instructions_hash,
                count(reward) AS graded, sum(solved) AS solved, count(*) - count(reward) AS aborted
            FROM episodes WHERE {condition} GROUP BY task ORDER BY length(task), task"""
        )
        return {row["task"]: row for row in rows}


def list_evaluated_steps(run: IndexedRun) -> list[int]:
    """List the steps at which a training run has finished an evaluation."""
    return [int(line["step"]) for line in run.metrics if "eval_success" in line]


@dataclass(frozen=True)
class Difference:
    """Two success rates over the same `tasks`, each of which counts alike, and the 95% interval of `b` less `a`."""

    tasks: int
    a: float
    b: float
    difference: float
    low: float
    high: float

    @staticmethod
    def over(pairs: Sequence[PairedTask]) -> "Difference":
        a = statistics.fmean(pair.a.rate for pair in pairs)
        b = statistics.fmean(pair.b.rate for pair in pairs)
        return Difference(len(pairs), a, b, b - a, *paired_interval(pairs))

    @property
    def verdict(self) -> str:
        if self.low > 0:
            return "B is better"
        return "A is better" if self.high < 0 else "Neither is shown to be better"


@dataclass(frozen=True)
class Comparison:
    """How the evaluation B differs from A. `notes` say what else than the model may explain it."""

    overall: Difference
    kinds: dict[str, Difference]
    gained: list[PairedTask]
    """The tasks that B solves in more than half of its episodes, and A does not. The largest change is first."""
    lost: list[PairedTask]
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        """Return it as the plain data that `--json` prints."""

        def describe(pair: PairedTask) -> dict[str, Any]:
            return {"task": pair.task, "kind": pair.kind, "a": pair.a.rate, "b": pair.b.rate}

        return asdict(self.overall) | {
            "verdict": self.overall.verdict,
            "kinds": {kind: asdict(difference) for kind, difference in self.kinds.items()},
            "gained": [describe(pair) for pair in self.gained],
            "lost": [describe(pair) for pair in self.lost],
            "notes": self.notes,
        }


def compare_evaluations(a: Evaluation, b: Evaluation) -> Comparison:
    """Pair the tasks that both have graded. Raises ConfigError if there are none."""
    a_tasks = a.count_by_task()
    b_tasks = b.count_by_task()
    pairs = [
        PairedTask(task, row["kind"], row["digest"] or task, _read_solve_count(row), _read_solve_count(b_tasks[task]))
        for task, row in a_tasks.items()
        if row["graded"] and task in b_tasks and b_tasks[task]["graded"]
    ]
    if not pairs:
        raise ConfigError(
            f"no task was graded in both runs: A has {_name_tasks(a_tasks)}, and B {_name_tasks(b_tasks)}"
        )
    pairs_by_kind = defaultdict(list)
    for pair in pairs:
        pairs_by_kind[pair.kind].append(pair)
    by_change = sorted(pairs, key=lambda pair: -abs(pair.change))
    notes = [*_note_other_tasks(a_tasks, b_tasks), *_note_other_settings(a, b)]
    return Comparison(
        overall=Difference.over(pairs),
        kinds={kind: Difference.over(pairs_by_kind[kind]) for kind in sorted(pairs_by_kind)},
        gained=[pair for pair in by_change if pair.a.rate <= 0.5 < pair.b.rate],
        lost=[pair for pair in by_change if pair.b.rate <= 0.5 < pair.a.rate],
        notes=list(dict.fromkeys([*notes, *a.run.describe_damage(), *b.run.describe_damage()])),
    )


def _read_solve_count(row: Mapping[str, Any]) -> SolveCount:
    return SolveCount(row["solved"], row["graded"])


def _name_tasks(tasks: Collection[str]) -> str:
    if not tasks:
        return "no task"
    first = next(iter(tasks))
    return f"1 task ({first})" if len(tasks) == 1 else f"{len(tasks)} tasks (such as {first})"


def _note_other_tasks(a_tasks: Mapping[str, Any], b_tasks: Mapping[str, Any]) -> Iterator[str]:
    for side, tasks, other_tasks in (("A", a_tasks, b_tasks), ("B", b_tasks, a_tasks)):
        if unpaired := [task for task in tasks if task not in other_tasks]:
            yield f"The tasks differ: only {side} has {_name_tasks(unpaired)}, which the figures leave out"
        if aborted := sum(row["aborted"] for row in tasks.values()):
            ungraded = [task for task, row in tasks.items() if not row["graded"]]
            ending = f", and with them {_name_tasks(ungraded)}" if ungraded else ""
            yield f"{aborted} of {side}'s episodes aborted. The figures leave them out{ending}"
    if changed := [task for task, row in a_tasks.items() if task in b_tasks and _has_changed(row, b_tasks[task])]:
        yield f"The tasks differ: {_name_tasks(changed)} kept the id, but not the instructions, files or tests"


def _has_changed(a: Mapping[str, Any], b: Mapping[str, Any]) -> bool:
    column = "checksum" if a["checksum"] and b["checksum"] else "instructions_hash"  # older runs have no checksum
    return bool(a[column] != b[column])


def _note_other_settings(a: Evaluation, b: Evaluation) -> Iterator[str]:
    settings = [(key, a.run.get_setting(key), b.run.get_setting(key)) for key in COMPARED_KEYS]
    for key, a_setting, b_setting in [*settings, ("The temperature", a.temperature, b.temperature)]:
        for name, a_value, b_value in _list_differences(key, a_setting, b_setting):
            yield f"{name} differs: {_format_value(a_value)} in A, and {_format_value(b_value)} in B"


def _list_differences(key: str, a: Any, b: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yield each dotted key under `key` whose values differ. Of two plug-ins, that is only the name."""
    if not (isinstance(a, Mapping) and isinstance(b, Mapping)):
        if a != b and (a or b):  # an older run lacks a key that is unset
            yield key, a, b
        return
    names = ["name"] if a.get("name") != b.get("name") else dict.fromkeys([*a, *b])
    for name in names:
        yield from _list_differences(f"{key}.{name}", a.get(name), b.get(name))


def _format_value(value: Any) -> str:
    return "unset" if value is None else f"{json.dumps(value, default=str, ensure_ascii=False):.60}"
