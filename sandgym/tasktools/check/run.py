"""`sandgym tasks check`: find the tasks, check them, and list the good ones."""

import os
import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AsyncExitStack
from pathlib import Path

import yaml

from sandgym.envs.datasets.family import Family
from sandgym.envs.datasets.sources import BrokenTask, SourceConfig, TaskFinder, get_name
from sandgym.envs.datasets.stored import FixedTask, LazyTasks
from sandgym.envs.task import Task
from sandgym.errors import ConfigError
from sandgym.loops.config import UNLIMITED_ABORTS, Config
from sandgym.loops.rollout.pool import RolloutPool
from sandgym.loops.serving.chat_models import load_chat_model
from sandgym.tasktools.check.checker import TaskChecker, Verdict

Origin = tuple[str, str]
"""A source's path, and the name there of a task or its family."""
Verdicts = dict[Origin, list[Verdict]]


async def check_tasks(config: Config, repeats: int, on_verdict: Callable[[Verdict], None]) -> Verdicts:
    """Check the config's tasks, and call `on_verdict` with each verdict as it is reached."""
    finder = TaskFinder(config.host_env)
    entries: list[FixedTask] = []
    origins: dict[str, Origin] = {}  # by task id
    verdicts: defaultdict[Origin, list[Verdict]] = defaultdict(list)

    def record_verdict(verdict: Verdict) -> None:
        verdicts[origins[verdict.task]].append(verdict)
        on_verdict(verdict)

    sources = [listed for source in config.tasks for listed in finder.expand_list(source)]
    for source in sources:
        for item in finder.scan(source):
            candidates: Sequence[FixedTask | BrokenTask] = (
                _draw_tasks(item, config) if isinstance(item, Family) else [item]
            )
            for task in candidates:
                if task.id in origins:
                    raise ConfigError(f"tasks: more than one is named {task.id}; check them separately")
                origins[task.id] = source.path, get_name(item)
                if isinstance(task, BrokenTask):
                    record_verdict(Verdict(task.id, "broken", (task.problem,)))
                else:
                    entries.append(task)
    finder.warn()
    tasks = LazyTasks(entries)
    async with AsyncExitStack() as stack:
        # A task that keeps aborting is a result to report, and must not stop the check. Only the task's own
        # reward is checked.
        settings = config.model_copy(update={"max_aborts": UNLIMITED_ABORTS, "rewards": ()})
        pool = await stack.enter_async_context(RolloutPool(settings))
        errors = await pool.preflight.find_errors(tasks, needs_agent=False)
        usable = LazyTasks(task for task in entries if task.id not in errors)
        await pool.prepare(usable, config.concurrency, needs_agent=False, runs_agent=bool(config.model))
        policy = await load_chat_model(config, config.model, stack) if config.model else None
        await TaskChecker(pool, repeats, policy, config.per_task).check_all(tasks, config.concurrency, record_verdict)
    return verdicts


def _draw_tasks(family: Family, config: Config) -> list[Task | BrokenTask]:
    """Draw `count` of a family's tasks, half from each split."""
    try:
        train = [family.task("train", index, config.seed) for index in range(config.count // 2)]
        return [*train, *(family.task("eval", index) for index in range(config.count - len(train)))]
    except ConfigError as error:
        return [BrokenTask(family.name, str(error))]


def select_by_status(verdicts: Verdicts, statuses: Collection[str]) -> Verdicts:
    """Keep the tasks whose status is in `statuses`. A family is kept only if all its tasks that were checked are."""
    return {origin: found for origin, found in verdicts.items() if all(verdict.status in statuses for verdict in found)}


def select_by_pass_rate(verdicts: Verdicts, band: tuple[float, float] | None) -> Verdicts:
    """Keep the tasks whose pass rate is within `band`, or with none, above 0 and below 1. A family goes by its mean."""

    def is_in_band(task_verdicts: list[Verdict]) -> bool:
        rates = [verdict.pass_rate for verdict in task_verdicts if verdict.pass_rate is not None]
        if not rates:  # the model's episodes all aborted
            return band == (0, 1)
        rate = statistics.fmean(rates)
        return band[0] <= rate <= band[1] if band else 0 < rate < 1

    return {origin: task_verdicts for origin, task_verdicts in verdicts.items() if is_in_band(task_verdicts)}


def write_list(path: Path, origins: Iterable[Origin]) -> None:
    """Write a YAML list of tasks and families."""
    names_by_source = defaultdict(list)
    for source, name in sorted(origins):
        names_by_source[_make_relative(source, path.resolve().parent)].append(name)
    sources = [SourceConfig(path=source, only=tuple(names)).model_dump() for source, names in names_by_source.items()]
    try:
        path.write_text(yaml.safe_dump({"tasks": sources}, sort_keys=False, allow_unicode=True), encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"--keep: cannot write {path}: {error.strerror}") from None


def _make_relative(source: str, folder: Path) -> str:
    """Return `source` relative to `folder` if it is a path, and unchanged if it is a name."""
    path = os.path.expanduser(source)
    return os.path.relpath(Path(path).resolve(), folder) if os.path.exists(path) else source
