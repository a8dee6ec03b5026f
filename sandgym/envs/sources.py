"""From what a user calls TASKS to tasks: a task folder, a folder of them, a family's file, or a name."""

import hashlib
import random
import re
import runpy
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

from sandgym import plugins
from sandgym.envs.family import Family, Split
from sandgym.envs.harbor import is_task, load_task
from sandgym.envs.task import Task
from sandgym.errors import ConfigError

_PACKAGE = Path(__file__).parents[1]
# A wheel has the bundled tasks inside the package, and a checkout has them beside it.
BUNDLED = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parent / "tasks"


@dataclass(frozen=True)
class TaskSet:
    fixed: tuple[Task, ...]
    families: tuple[Family, ...]

    def listed(self, split: Split, per_family: int, seed: int = 0) -> list[Task]:
        """Every fixed task, and the first tasks of each family's split."""
        return [*self.fixed, *(f.task(split, index, seed) for f in self.families for index in range(per_family))]

    def draw(self, number: int, seed: int) -> Task:
        """Training tasks without end. Each family, and the fixed tasks as one, take turns."""
        index, source = divmod(number, len(self.families) + bool(self.fixed))
        if source < len(self.families):
            return self.families[source].task("train", index, seed)
        epoch, place = divmod(index, len(self.fixed))
        return self.fixed[_shuffled(len(self.fixed), f"{seed}-{epoch}")[place]]

    def digest(self, seed: int) -> str:
        """Changes when the draws would."""
        tasks = [(task.id, [step.instruction for step in task.steps]) for task in self.listed("train", 8, seed)]
        return hashlib.sha256(repr((seed, tasks)).encode()).hexdigest()[:16]

    def find_for_training(self, task_id: str) -> Task | None:
        """A family's held-out tasks are not found."""
        if named := re.fullmatch(r"(.*)/train-(-?\d+)-(\d+)", task_id):
            for family in self.families:
                if family.name == named[1]:
                    return family.task("train", int(named[3]), int(named[2]))
        return self._by_id.get(task_id)

    @cached_property
    def _by_id(self) -> dict[str, Task]:
        return {task.id: task for task in self.fixed}


@lru_cache(maxsize=4)
def _shuffled(count: int, seed: str) -> list[int]:
    return random.Random(seed).sample(range(count), count)


def load_tasks(sources: Sequence[str]) -> TaskSet:
    found = [item for source in sources for item in _load(source)]
    names = Counter(item.id if isinstance(item, Task) else item.name for item in found)
    if twice := [name for name, times in names.items() if times > 1]:
        raise ConfigError(f"tasks: more than one is named {', '.join(twice)}; rename one, or give their common folder")
    return TaskSet(tuple(t for t in found if isinstance(t, Task)), tuple(f for f in found if isinstance(f, Family)))


def _load(source: str) -> Sequence[Task | Family]:
    bundled = {path.stem: path for path in sorted(BUNDLED.iterdir()) if path.suffix == ".py" or is_task(path)}
    path = Path(source).expanduser()
    if path.is_dir() and ((tasks := _load_folder(path)) or source not in bundled):
        if not tasks:
            raise ConfigError(f"{path}: no task here; a task is a folder with task.toml and instruction.md")
        return tasks
    if path.is_file():
        return _load_file(path)
    if source in bundled:
        return _load(str(bundled[source]))
    registered = plugins.registered("families")
    if source in registered or ":" in source:
        family = plugins.load(registered.get(source, source))
        if not isinstance(family, Family):
            raise ConfigError(f"tasks: '{source}' is not a family; decorate it with @sandgym.family")
        return [family]
    raise ConfigError(f"tasks: '{source}' is neither a path nor one of: {', '.join([*bundled, *registered])}")


def _load_folder(root: Path) -> list[Task]:
    tasks, problems = [], []
    for folder in _task_folders(root, set()):
        try:
            tasks.append(load_task(folder, root.resolve().name if folder == root else str(folder.relative_to(root))))
        except ConfigError as error:
            problems.append(str(error))
    if problems:
        raise ConfigError("\n".join(problems))
    return tasks


def _task_folders(folder: Path, seen: set[Path]) -> Iterator[Path]:
    if is_task(folder):
        yield folder
    elif folder.resolve() not in seen:  # links can form a loop
        seen.add(folder.resolve())
        for child in sorted(folder.glob("[!.]*/")):
            yield from _task_folders(child, seen)


def _load_file(path: Path) -> list[Family]:
    if path.suffix != ".py":
        raise ConfigError(f"{path}: expected a task's folder or a family's .py file")
    try:
        names = runpy.run_path(str(path))
    except Exception as error:
        raise ConfigError(f"{path}: {type(error).__name__}: {error}") from error
    families = [value for value in names.values() if isinstance(value, Family)]
    if not families:
        raise ConfigError(f"{path}: no family here; decorate a function with @sandgym.family")
    return families
