"""The `sandgym tasks show` command."""

from collections.abc import Sequence

from sandgym.cli.arguments import build_config
from sandgym.errors import ConfigError
from sandgym.utils.terminal import escape_controls


def show_task(*tasks: str, id: str | None = None, config: str | None = None) -> int:
    """Show what a task asks, where it runs and how it is graded. For a family, show its first task.

    Parameters
    ----------
    tasks
        A folder, a family's file, a list or a name; then any overrides, as key.path=value.
    id
        The task to show, of several.
    config
        A YAML file or a preset.
    """
    from sandgym.cli.tasks.describe import describe_task
    from sandgym.envs.task import Task

    settings = build_config(config, tasks, {"skip_broken": True})
    task_set = settings.task_set()
    candidates: Sequence[Task]
    if id:
        task = task_set.find(id)
        candidates = [task] if task else []
    else:
        candidates = task_set.list_split(settings.split, 1) or task_set.list_split("train", 1)
    if not candidates:
        raise ConfigError(f"--id: there is no task {id}; see `sandgym tasks list`")
    print(escape_controls(describe_task(candidates[0])))
    if len(candidates) > 1:
        print(f"\nThere are {len(candidates) - 1} more: choose with --id.")
    return 0
