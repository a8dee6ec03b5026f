"""Tasks that are written in Python: families, and lists of tasks."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sandgym import plugins
from sandgym.envs.datasets.family import Family, hide_source
from sandgym.envs.task import Task
from sandgym.errors import ConfigError
from sandgym.utils.python_files import run_file

LIST_NAME = "TASKS"


def load_python_file(path: Path, *, can_import_beside: bool) -> Sequence[Family | Task]:
    """Run a Python file, and return the families that it defines, or else its list `TASKS`."""
    folder = str(path.resolve().parent)
    if can_import_beside and folder not in sys.path:
        sys.path.append(folder)
    try:
        namespace = run_file(path)
    except (Exception, SystemExit) as error:
        raise ConfigError(f"{path}: {type(error).__name__}: {error}") from error
    families = [value for value in namespace.values() if isinstance(value, Family)]
    if families:
        return families
    if LIST_NAME not in namespace:
        raise ConfigError(
            f"{path}: no family here; decorate a function with @sandgym.family, or list your tasks in {LIST_NAME}"
        )
    return name_tasks(namespace[LIST_NAME], f"{path}: {LIST_NAME}", path.resolve())


def load_attribute(target: str) -> Sequence[Family | Task]:
    """Import `module:attr`, which is a family or a list of tasks."""
    value = plugins.load(target)
    if isinstance(value, Family):
        return [value]
    if not isinstance(value, list | tuple):
        raise ConfigError(f"tasks: '{target}' is not a family; decorate it with @sandgym.family, or list Tasks in it")
    module_file = getattr(sys.modules.get(target.partition(":")[0]), "__file__", None)
    return name_tasks(value, f"tasks: '{target}'", Path(module_file).resolve() if module_file else None)


def name_tasks(tasks: object, location: str, source: Path | None = None) -> list[Task]:
    """Check a user's list of tasks, and give each an id and a kind. A missing id is made from the task's content."""
    if not isinstance(tasks, list | tuple) or not tasks:
        raise ConfigError(f"{location} must be a list of one Task or more")
    named = []
    for index, task in enumerate(tasks):
        if not isinstance(task, Task):
            raise ConfigError(f"{location}: item {index} is a {type(task).__name__}, and not a Task")
        task_id = task.id or f"task-{task.digest()[:10]}"
        named.append(replace(hide_source(task, source), id=task_id, kind=task.kind or task_id))
    return named
