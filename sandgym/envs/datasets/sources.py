"""Loading tasks from the sources that a user names: a folder, a Python file, a YAML list, or a registered name."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    ModelWrapValidatorHandler,
    PositiveFloat,
    PositiveInt,
    model_serializer,
    model_validator,
)

from sandgym import plugins
from sandgym.envs.datasets import harbor_datasets, jsonl
from sandgym.envs.datasets.family import DEFINED_FAMILIES, Family
from sandgym.envs.datasets.harbor import is_task, load_task
from sandgym.envs.datasets.python_tasks import LIST_NAME, load_attribute, load_python_file, name_tasks
from sandgym.envs.datasets.stored import FixedTask
from sandgym.envs.datasets.taskset import SourceAmounts, TaskSet, WeightedSource
from sandgym.envs.task import Task
from sandgym.errors import ConfigError, TasksNotMadeYet
from sandgym.utils.settings import Settings, one_or_more
from sandgym.utils.yaml import read_yaml

log = logging.getLogger(__name__)

_PACKAGE = Path(__file__).parents[2]
# A wheel has the bundled tasks inside the package, and a checkout has them beside it.
BUNDLED = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parent / "tasks"
MAX_DEPTH = 16
GIVEN_IN_PYTHON = "(tasks given in Python)"  # the path that a stored config has for them

# YAML reads an id such as MBPP's 11 as a number.
TaskId = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) is int else value)]


class SourceConfig(Settings):
    """One item of `tasks`. A bare string is short for its `path`."""

    path: str
    """A folder of tasks, a .py file or `module:attr` with families or a list of tasks, a .yaml list from
    `tasks check --keep`, a bundled or registered name, or a Harbor data set's `name@version`."""
    only: Annotated[tuple[TaskId, ...], BeforeValidator(one_or_more)] = ()
    """Use only the tasks with these ids, or the families with these names. Unset, all are used."""
    weight: PositiveFloat | None = None
    """This source's share of training draws, relative to the other sources'. Unset, it is 1; but if no source has a
    weight or a count, each family takes turns with all the fixed tasks together."""
    count: PositiveInt | None = None
    """Train on only this many of the source's tasks, always the same ones, and draw from it in proportion to this
    number. Give every source a count, or none. Unset, all its tasks are used."""
    made_by: str = ""
    """The command that makes the folder `path`. While that is missing, the error quotes it, and a dry run passes."""
    _tasks: tuple[Any, ...] = ()

    @property
    def given_tasks(self) -> tuple[Any, ...]:
        """The objects that a Python program gave in place of a path."""
        return self._tasks

    @model_validator(mode="wrap")
    @classmethod
    def _from_path(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if isinstance(data, cls):
            return data
        fields = data if isinstance(data, dict) else {"path": data}
        path = fields.get("path")
        if isinstance(path, Family):
            DEFINED_FAMILIES[path.name] = path  # another of that name may have been defined since
            return validate(fields | {"path": path.name})
        if isinstance(path, Path):
            return validate(fields | {"path": str(path)})
        if isinstance(path, list | tuple) and any(isinstance(item, Task) for item in path):
            source = validate(fields | {"path": GIVEN_IN_PYTHON})
            source._tasks = tuple(path)
            return source
        return validate(fields)

    @model_validator(mode="after")
    def _refuse_weight_with_count(self) -> Self:
        if self.weight and self.count:
            raise ValueError("give a weight or a count, not both")
        return self

    @model_serializer
    def _serialize(self) -> Any:
        """Write only the fields that are set, and a bare path if that is the only one."""
        fields = {key: list(value) if isinstance(value, tuple) else value for key, value in self if value}
        return fields if len(fields) > 1 else self.path


def _gather_tasks(value: Any) -> Any:
    """List the sources in `value`. All the Task objects among them become one source."""
    items = one_or_more(value)
    tasks = [item for item in items or () if isinstance(item, Task)]
    return [tasks, *(item for item in items if not isinstance(item, Task))] if tasks else items


Sources = Annotated[tuple[SourceConfig, ...], BeforeValidator(_gather_tasks)]


class _TaskList(Settings):
    """A YAML list of sources, as `tasks check --keep` writes it."""

    tasks: Sources


@dataclass(frozen=True)
class BrokenTask:
    """A task, family or generated set that failed to load."""

    id: str
    problem: str
    is_set: bool = False  # the ids in a broken set are unknown, so it may hold any task


LoadedItem = FixedTask | Family | BrokenTask
"""What scanning a source yields."""


def get_name(item: LoadedItem) -> str:
    """Return the name by which `only` selects an item."""
    return item.name if isinstance(item, Family) else item.id


def load_task_set(
    sources: Sequence[SourceConfig],
    *,
    host_env: Collection[str] = (),
    skip_broken: bool = False,
    held_out: float = 0,
    held_out_by: Literal["task", "repo"] = "task",
) -> TaskSet:
    """Load all the sources into a TaskSet. Raises one ConfigError for all the broken tasks, unless they are skipped."""
    if any(source.count for source in sources) and not all(source.count for source in sources):
        raise ConfigError("tasks: where one source has a count, each needs one; for shares, use weight")
    finder = TaskFinder(host_env)
    items_by_source = [list(finder.scan(source)) for source in sources]
    finder.warn()
    all_items = [item for items in items_by_source for item in items]
    duplicates = [name for name, count in Counter(map(get_name, all_items)).items() if count > 1]
    if duplicates:
        raise ConfigError(
            f"tasks: more than one is named {', '.join(duplicates)}; rename one, or give their common folder"
        )
    report_broken_tasks(
        [item.problem for item in all_items if isinstance(item, BrokenTask)], len(all_items), skip_broken
    )
    paths = {
        get_name(item): source.path for source, items in zip(sources, items_by_source, strict=True) for item in items
    }
    amounts = list_amounts(sources)
    mixed = items_by_source if len(amounts) == len(sources) else [all_items]
    weighted_sources = [_make_weighted_source(items, *amount) for items, amount in zip(mixed, amounts, strict=True)]
    return TaskSet(tuple(weighted_sources), held_out, skip_broken, held_out_by, paths)


def list_amounts(sources: Sequence[SourceConfig]) -> SourceAmounts:
    """List the weight and the count of each source. If none has either, they are all one source."""
    if not any(source.weight or source.count for source in sources):
        return [(1, None)]
    return [(source.weight or source.count or 1, source.count) for source in sources]


def _make_weighted_source(items: list[LoadedItem], weight: float, count: int | None) -> WeightedSource:
    fixed = tuple(item for item in items if isinstance(item, FixedTask))
    families = tuple(item for item in items if isinstance(item, Family))
    return WeightedSource(fixed, families, weight, count)


def report_broken_tasks(problems: Sequence[str], total: int, skip: bool, switch: str = "skip_broken=true") -> None:
    """Raise a ConfigError that lists all `problems`. With `skip`, only warn, provided that some tasks remain.

    They are reported together so that a user need not fix a thousand tasks one run at a time. `switch` is the option
    that sets `skip`, for the message.
    """
    if not problems:
        return
    listing = "\n".join(problems)
    if len(problems) >= total:
        raise ConfigError(listing)
    if not skip:
        raise ConfigError(f"{listing}\n{len(problems)} of {total} tasks cannot be used; {switch} goes on without them")
    log.warning("skipping %d of %d tasks:\n%s", len(problems), total, listing)


def list_named_sources() -> dict[str, Path | str]:
    """Return the sources that have a name: the path of each bundled one, and `module:attr` of each entry point."""
    bundled = {path.stem: path for path in sorted(BUNDLED.glob("[!_.]*")) if path.suffix == ".py" or path.is_dir()}
    return {**plugins.registered("families"), **bundled}


@dataclass
class TaskFinder:
    """Loads tasks one at a time, and gathers their warnings so that identical ones are logged once."""

    host_env: Collection[str] = ()
    _warnings: defaultdict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))

    def scan(self, source: SourceConfig) -> Iterator[LoadedItem]:
        """Yield a source's tasks, families and load failures. Raises ConfigError if a name in `only` is not there."""
        only = set(source.only)

        def is_selected(name: str) -> bool:
            return not only or name in only

        items: Iterable[LoadedItem]
        if source.given_tasks:
            items = name_tasks(source.given_tasks, "tasks")
        elif source.path == GIVEN_IN_PYTHON:
            raise ConfigError(
                f"tasks: they were objects in a Python program; give them again, or list them as {LIST_NAME} in a "
                ".py file, which other commands and verl's workers can load"
            )
        elif source.made_by and not os.path.exists(os.path.expanduser(source.path)):
            raise TasksNotMadeYet(f"tasks: {source.path} is not here yet; make it with: {source.made_by}")
        elif _is_yaml_list(source):
            items = (item for listed in self.expand_list(source) for item in self.scan(listed))
        else:
            items = self._load_source(source.path, is_selected)
        missing = set(only)
        for item in items:
            if isinstance(item, BrokenTask) and item.is_set:
                missing.clear()
                yield item
            elif is_selected(get_name(item)):
                missing.discard(get_name(item))
                yield item
        if missing:
            raise ConfigError(f"tasks: {source.path} has nothing named {', '.join(sorted(missing))}")

    def expand_list(self, source: SourceConfig) -> list[SourceConfig]:
        """Return the sources in a YAML list, or `source` itself if it is not one. Paths start at the list's folder."""
        if not _is_yaml_list(source):
            return [source]
        path = Path(source.path).expanduser()
        sources = []
        for listed in _TaskList.parse(read_yaml(path), str(path)).tasks:
            if listed.weight or listed.count or listed.path.endswith((".yaml", ".yml")):
                raise ConfigError(f"{path}: a list holds no other lists, weights or counts; put those in the config")
            resolved = path.parent / os.path.expanduser(listed.path)
            sources.append(listed.model_copy(update={"path": str(resolved)}) if os.path.exists(resolved) else listed)
        if not sources:
            raise ConfigError(f"{path}: it lists no tasks")
        return sources

    def warn(self) -> None:
        """Log each distinct warning once, with the first folder that caused it."""
        for message, (first, *others) in self._warnings.items():
            log.warning("%s%s: %s", first, f" and {len(others)} more" if others else "", message)

    def _load_source(self, source: str, is_selected: Callable[[str], bool]) -> Iterator[LoadedItem]:
        """Load `source` as the first that fits: a folder of tasks, a file, a name, or `module:attr`."""
        path = Path(os.path.expanduser(source))
        folders = list(_find_task_folders(path, set(), 0)) if source and os.path.isdir(path) else []
        if folders:
            for folder in folders:
                yield from self._load_folder(folder, path, is_selected)
            return
        if os.path.isfile(path):
            if path.suffix != ".py":
                raise ConfigError(f"{path}: expected a folder, a .py file or a .yaml list; for rows, see tasks import")
            yield from load_python_file(path, can_import_beside=path.resolve().parent != BUNDLED)
            return
        target = list_named_sources().get(source)
        if isinstance(target, Path):
            yield from self._load_source(str(target), is_selected)
        elif source in DEFINED_FAMILIES and not target:
            yield DEFINED_FAMILIES[source]
        elif os.path.isdir(path):
            raise ConfigError(f"{path}: no task here; a task is a folder with task.toml and instruction.md")
        elif not target and harbor_datasets.is_dataset_name(source):
            yield from self._load_source(str(harbor_datasets.download_dataset(source)), is_selected)
        elif target or ":" in source:
            yield from load_attribute(target or source)
        else:
            raise ConfigError(f"tasks: '{source}' is neither a path nor one of: {', '.join(list_named_sources())}")

    def _load_folder(self, folder: Path, root: Path, is_selected: Callable[[str], bool]) -> Iterator[LoadedItem]:
        """Load a Harbor task or a generated set, naming it by its path from `root`."""
        name = root.resolve().name if folder == root else "/".join(folder.parts[len(root.parts) :])
        try:
            if jsonl.is_set(folder):
                yield from jsonl.load_set(folder, "" if folder == root else f"{name}/")
            elif is_selected(name):
                yield load_task(folder, name, self.host_env, lambda message: self._warnings[message].append(folder))
        except (ConfigError, OSError) as error:
            yield BrokenTask(name, str(error), jsonl.is_set(folder))


def _is_yaml_list(source: SourceConfig) -> bool:
    return source.path.endswith((".yaml", ".yml")) and os.path.isfile(os.path.expanduser(source.path))


def _find_task_folders(folder: Path, visited: set[str], depth: int) -> Iterator[Path]:
    """Yield the Harbor tasks and generated sets at or under `folder`, in sorted order."""
    if is_task(folder) or jsonl.is_set(folder):
        yield folder
        return
    if depth > MAX_DEPTH:
        raise ConfigError(f"{folder}: tasks are looked for {MAX_DEPTH} folders deep at most")
    real_path = os.path.realpath(folder)
    if real_path not in visited:  # links can form a loop
        visited.add(real_path)
        for child in sorted(folder.glob("[!.]*/")):
            yield from _find_task_folders(child, visited, depth + 1)
