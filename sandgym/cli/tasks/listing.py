"""The `sandgym tasks list` command."""

from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING

from sandgym.cli.arguments import build_config
from sandgym.utils.terminal import escape_controls

if TYPE_CHECKING:
    from sandgym.envs.datasets.sources import LoadedItem


def list_tasks(*tasks: str, config: str | None = None, json: bool = False) -> int:
    """List tasks and families. With none given, list the names that are known.

    Parameters
    ----------
    tasks
        Folders, families' files, lists or names; then any overrides, as key.path=value.
    config
        A YAML file or a preset, whose tasks are listed.
    json
        Print a line of JSON for each.
    """
    from sandgym.envs.datasets.sources import TaskFinder, list_named_sources

    if not (tasks or config):
        for name, target in list_named_sources().items():
            origin = "bundled" if isinstance(target, Path) else target
            print(dumps({"task": name, "source": origin}) if json else f"{name:<24} {origin}")
        return 0
    settings = build_config(config, tasks, {})
    finder = TaskFinder(settings.host_env)
    any_broken = False
    for source in settings.tasks:
        for row in map(_summarize, finder.scan(source)):
            any_broken |= row["type"] == "broken"
            print(dumps(row) if json else escape_controls(f"{row['task']:<32} {row['type']:<7} {row['about']}"))
    finder.warn()
    return 1 if any_broken else 0


def _summarize(item: "LoadedItem") -> dict[str, str]:
    """Return the row that lists a task, a family, or something that did not load."""
    from sandgym.envs.datasets.family import Family
    from sandgym.envs.datasets.sources import BrokenTask
    from sandgym.envs.datasets.stored import read_task

    if isinstance(item, BrokenTask):
        return {"task": item.id, "type": "broken", "about": item.problem}
    if isinstance(item, Family):
        return {"task": item.name, "type": "family", "about": (item.make.__doc__ or "").strip().partition("\n")[0]}
    instruction = read_task(item).steps[0].instruction
    return {"task": item.id, "type": "task", "about": " ".join(instruction[:200].split())[:70]}
