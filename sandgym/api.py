"""The commands `run`, `train` and `diagnose` as Python functions, and the loading of tasks."""

import asyncio
import sys
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, closing, nullcontext
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar, get_args

from sandgym.envs.datasets.family import Family
from sandgym.envs.task import Split, Task
from sandgym.errors import ConfigError
from sandgym.integrations.verl.launch import train_on_verl
from sandgym.loops.cluster import Cluster
from sandgym.loops.config import Config, ConfigSource, load_config
from sandgym.loops.evaluate import run_tasks
from sandgym.loops.reporting.callbacks import Callback
from sandgym.loops.reporting.progress import ProgressPrinter, is_interactive
from sandgym.loops.reporting.trackers import add_trackers
from sandgym.loops.training.setup import train_embedded
from sandgym.loops.verl_config import VerlTrainer
from sandgym.providers.quota import Quota
from sandgym.records import Episode
from sandgym.runs.analysis.diagnosis import diagnose_run
from sandgym.runs.analysis.diagnosis.evidence import Finding
from sandgym.runs.analysis.indexed_run import IndexedRun
from sandgym.runs.folder import RunFolder
from sandgym.utils.python_files import loading_files_once
from sandgym.utils.terminal import escape_controls

T = TypeVar("T")
TaskSource = str | Path | Family | Task | Sequence[Task] | Mapping[str, Any]
Tasks = TaskSource | Sequence[TaskSource]


def load_tasks(source: Tasks, **settings: Any) -> list[Task]:
    """Load any source as a list, to filter or to change with `dataclasses.replace`. `settings` are config keys.

    A family gives `count` tasks of each split, and each of them keeps to its split.
    """
    config = load_config(None, {"tasks": source, **settings})
    task_set = config.task_set()
    has_splits = task_set.held_out or any(item.count for item in config.tasks)
    if has_splits:
        raise ConfigError("load_tasks gives all of a source's tasks: set held_out, or a source's count, on the run")
    tasks = list(task_set.fixed)
    families = task_set.without({task.id for task in tasks})
    for split in get_args(Split):
        tasks += [replace(task, split=split) for task in families.list_split(split, config.count, config.seed)]
    return tasks


async def run_async(
    tasks: Tasks | None = None,
    *,
    config: ConfigSource = None,
    out: str | Path | None = None,
    resume: bool = False,
    quota: Quota | None = None,
    progress: bool | None = None,
    **settings: Any,
) -> list[Episode]:
    """Roll out `tasks`, and return the episodes in order. `settings` are config keys, which override `config`."""
    overrides = {"tasks": tasks, **settings} if tasks else settings
    episodes: list[Episode] = []
    folder = Path(out) if out else None
    callback = _choose_display(progress)
    with loading_files_once():
        await evaluate_policy(load_config(config, overrides), folder, callback, episodes.append, quota, resume=resume)

    def draw_and_member(episode: Episode) -> tuple[int, int]:
        return episode.draw, int(episode.id.removeprefix(f"{episode.group}-"))

    return sorted(episodes, key=draw_and_member)


def run(
    tasks: Tasks | None = None,
    *,
    config: ConfigSource = None,
    out: str | Path | None = None,
    resume: bool = False,
    quota: Quota | None = None,
    progress: bool | None = None,
    **settings: Any,
) -> list[Episode]:
    """Roll out `tasks`, as `run_async` does, from code that is not async."""
    return _run_blocking(
        run_async(tasks, config=config, out=out, resume=resume, quota=quota, progress=progress, **settings)
    )


async def train_async(
    config: ConfigSource = None,
    *,
    out: str | Path | None = None,
    resume: bool = False,
    quota: Quota | None = None,
    progress: bool | None = None,
    **settings: Any,
) -> RunFolder:
    """Train by `config`, which is a YAML file, a preset's name or a mapping. `settings` override its keys."""
    folder = Path(out) if out else None
    display = _choose_display(progress)
    with loading_files_once():
        run = await train_policy(load_config(config, settings), folder, display, quota, resume=resume)
    if isinstance(display, ProgressPrinter):
        for finding in await asyncio.to_thread(diagnose, run):
            print(escape_controls(str(finding)), file=sys.stderr)
    return run


def train(
    config: ConfigSource = None,
    *,
    out: str | Path | None = None,
    resume: bool = False,
    quota: Quota | None = None,
    progress: bool | None = None,
    **settings: Any,
) -> RunFolder:
    """Train, as `train_async` does, from code that is not async."""
    return _run_blocking(train_async(config, out=out, resume=resume, quota=quota, progress=progress, **settings))


def diagnose(run: RunFolder | str | Path) -> list[Finding]:
    """List what is wrong with a run. This reads all its episodes once."""
    with IndexedRun(run.path if isinstance(run, RunFolder) else Path(run), temporary_index=True) as indexed:
        indexed.warn_of_damage()
        return diagnose_run(indexed)


async def train_policy(
    config: Config,
    out: Path | None,
    callback: Callback,
    quota: Quota | None = None,
    *,
    resume: bool = False,
    dry_run: bool = False,
) -> RunFolder:
    """Train on the trainer that `config` names. `dry_run` is for verl, whose command is then only reported."""
    with add_trackers(config, callback) as callbacks:
        if isinstance(config.trainer, VerlTrainer):
            if quota:
                raise ConfigError("quota: verl's workers are other processes, which cannot share it; set concurrency")
            return await train_on_verl(config, config.trainer, out, callbacks, resume=resume, dry_run=dry_run)
        async with _connect_cluster(config, quota, needs_ranks=bool(config.ray.address)) as cluster:
            return await train_embedded(config, out, callbacks, quota, cluster, resume=resume)


async def evaluate_policy(
    config: Config,
    out: Path | None,
    callback: Callback,
    collect: Callable[[Episode], None],
    quota: Quota | None = None,
    *,
    resume: bool = False,
) -> None:
    """Roll out the config's tasks, in this process or on its workers."""
    async with _connect_cluster(config, quota, needs_ranks=False) as cluster:
        await run_tasks(config, out, callback, collect, quota, resume=resume, cluster=cluster)


def _connect_cluster(
    config: Config, quota: Quota | None, *, needs_ranks: bool
) -> AbstractAsyncContextManager[Cluster | None]:
    if not (config.workers or needs_ranks):
        return nullcontext()
    if quota and config.workers:
        raise ConfigError("quota: workers are other processes, which cannot share it; set concurrency")
    if not find_spec("ray"):
        raise ConfigError("workers and ray.address need Ray; run: pip install 'sandgym[ray]'")
    from sandgym.integrations.ray.cluster import connect

    return connect(config)


def _choose_display(progress: bool | None) -> Callback:
    """Show progress if it is asked for, or by default in a notebook and at a terminal."""
    is_shown = is_interactive() if progress is None else progress
    return ProgressPrinter() if is_shown else Callback()


def _run_blocking(work: Coroutine[Any, Any, T]) -> T:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return _run_on_another_thread(work)
    return asyncio.run(work)


def _run_on_another_thread(work: Coroutine[Any, Any, T]) -> T:
    """Run `work` on a loop of its own, because this thread has a running one, as in a notebook."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(work)
    with closing(loop), ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(loop.run_until_complete, task).result()
        except KeyboardInterrupt:
            loop.call_soon_threadsafe(task.cancel)
            raise
