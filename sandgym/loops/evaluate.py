"""`sandgym run`: roll out each task, and train nothing."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AsyncExitStack
from pathlib import Path

from sandgym.envs.datasets.stored import LazyTasks
from sandgym.envs.datasets.taskset import TaskSet
from sandgym.errors import ConfigError
from sandgym.loops.cluster import Cluster
from sandgym.loops.config import Config, get_fixed_task_limit
from sandgym.loops.reporting.callbacks import Callback, start_recording
from sandgym.loops.reporting.trackers import add_trackers
from sandgym.loops.resume import check_config_changes, find_run_to_resume
from sandgym.loops.rollout.job import Job
from sandgym.loops.rollout.pool import RolloutPool
from sandgym.loops.serving.chat_models import load_chat_model
from sandgym.policy.chat import ChatModel, Policy
from sandgym.providers.quota import Quota
from sandgym.records import Episode
from sandgym.runs.folder import RunFolder
from sandgym.runs.summary import EpisodeStats
from sandgym.utils.redaction import redact

log = logging.getLogger(__name__)


async def run_tasks(
    config: Config,
    out: Path | None,
    callback: Callback,
    collect: Callable[[Episode], None],
    quota: Quota | None = None,
    *,
    resume: bool = False,
    cluster: Cluster | None = None,
) -> None:
    """Run `per_task` episodes on each task. `collect` gets them all, with those from before a resume."""
    folder = find_run_to_resume(out, resume, "run")
    task_set = config.task_set()
    async with AsyncExitStack() as stack:
        if folder:
            stack.enter_context(folder.lock())
            check_config_changes(folder, config, also_fixed=("split",))
        callback = stack.enter_context(add_trackers(config, callback))
        pool = await stack.enter_async_context(RolloutPool(config, quota))
        if pool.uses_model and config.model is None:
            raise ConfigError(f"model: the {config.agent.name} agent needs one; give --model, or --agent oracle")
        workers = await stack.enter_async_context(cluster.start_workers("run")) if cluster and config.workers else None
        if workers:
            tasks = list_tasks(config, task_set.without(workers.skipped_tasks))
            workers.check_tasks(tasks.digest())
        else:
            tasks = list_tasks(config, await pool.preflight.filter_runnable(task_set))
            await pool.prepare(tasks, len(tasks) * config.per_task)
        total = len(tasks) * config.per_task

        def all_jobs(policy: ChatModel | None) -> Iterator[Job]:
            for draw, task in enumerate(tasks):
                yield from pool.make_jobs(task, config.split, draw, config.per_task, policy)

        if config.scores_groups and config.per_task == 1:
            log.warning("rewards: a function of a group needs 2 or more episodes on each task; set per_task, or -n")
        finished = _find_finished(folder, all_jobs(None)) if folder else set()
        if config.scores_groups:  # a group is scored together, so one with a gap runs again whole
            gaps = {job.group for job in all_jobs(None) if job.id not in finished}
            finished = {job.id for job in all_jobs(None) if job.group not in gaps}
        policy = None
        if pool.uses_model and config.model and len(finished) < total:
            callback.on_phase(f"loading {config.model}")
            policy = await load_chat_model(config, config.model, stack)

        stats = EpisodeStats()
        if folder:
            log.info("resuming %s: %d of %d episodes are done", folder.path, len(finished), total)
            folder.write_config(config.dump_for_run_folder(), "run")
            folder.archive_lines("episodes.jsonl", lambda episode: episode["id"] in finished)
            folder.archive_lines("metrics.jsonl", lambda _: False)
            for episode in folder.episodes():
                stats.add(episode)
                collect(episode)
        else:
            folder = stack.enter_context(RunFolder.create(out, config.dump_for_run_folder(), "run"))
        callback = start_recording(folder, callback)

        def record(episode: Episode) -> None:
            callback.on_episode(episode)
            stats.add(episode)
            collect(episode)

        callback.on_phase("running", total - len(finished))
        started = time.monotonic()
        jobs = (job for job in all_jobs(policy) if job.id not in finished)
        if workers:
            workers.connect(policy if isinstance(policy, Policy) else None, record)
            await workers.stream(jobs)
        else:
            await pool.stream(pool.prefetcher.run_ahead_of(jobs, tasks), lambda _, episode: record(episode))
        callback.on_metrics({"step": 0, **stats.metrics(), "seconds": time.monotonic() - started})


def list_tasks(config: Config, task_set: TaskSet) -> LazyTasks:
    """List the tasks that `sandgym run` rolls out. A task's draw is its index."""
    tasks = task_set.list_split(config.split, config.count, config.seed, limit=get_fixed_task_limit(config))
    if not tasks:
        raise ConfigError(f"held_out, or the tasks' own splits, leave no task in the {config.split} split; see `split`")
    return tasks


def _find_finished(folder: RunFolder, jobs: Iterable[Job]) -> set[str]:
    """Find the ids of the folder's graded episodes, which must all be among `jobs`. Aborted ones run again."""
    expected = {job.id: _hash_task(job.task.id, [step.instruction for step in job.task.steps]) for job in jobs}
    finished = set()
    for episode in folder.episodes():
        if episode.outcome == "aborted":
            continue
        if expected.get(episode.id) != _hash_task(episode.task, episode.instructions):
            raise ConfigError(
                f"--resume: the episode {episode.id}, on {episode.task}, is not among these tasks, at this -n"
            )
        finished.add(episode.id)
    return finished


def _hash_task(task_id: str, instructions: Iterable[str]) -> int:
    return hash((task_id, *map(redact, instructions)))
