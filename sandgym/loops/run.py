"""`sandgym run`: play each task, and train nothing."""

import logging
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path

from sandgym.agents.base import uses_model
from sandgym.errors import ConfigError
from sandgym.loops.config import Config
from sandgym.loops.episode import Job
from sandgym.loops.resume import check_changes, folder_to_resume
from sandgym.loops.rollouts import Rollouts
from sandgym.loops.speakers import speaker
from sandgym.loops.trackers import tracked
from sandgym.loops.watcher import Recorder, Watcher
from sandgym.providers.quota import Quota
from sandgym.records import Episode
from sandgym.runs.folder import RunFolder
from sandgym.runs.summary import rollout_metrics

log = logging.getLogger(__name__)


async def run_tasks(
    config: Config, out: Path | None, watcher: Watcher, quota: Quota | None = None, *, resume: bool = False
) -> list[Episode]:
    folder = folder_to_resume(out, resume, "run")
    found = config.task_set()
    async with AsyncExitStack() as stack:
        if folder:
            stack.enter_context(folder.held())
            check_changes(folder, config, ("split",))
        watcher = stack.enter_context(tracked(config, watcher))
        rollouts = await stack.enter_async_context(Rollouts(config, quota))
        if uses_model(rollouts.agent) and config.model is None:
            raise ConfigError(f"model: the {config.agent.name} agent needs one; give --model, or --agent oracle")
        if not (tasks := (await rollouts.usable(found)).listed(config.split, config.count, config.seed)):
            raise ConfigError(f"held_out: it leaves no task in the {config.split} split")
        await rollouts.prepare(tasks, len(tasks) * config.per_task)
        jobs = [
            job
            for draw, task in enumerate(tasks)
            for job in rollouts.group(task, config.split, draw, config.per_task, None)
        ]
        done = _finished(folder, jobs) if folder else {}
        waiting = [job for job in jobs if job.id not in done]
        if uses_model(rollouts.agent) and config.model and waiting:
            watcher.phase(f"loading {config.model}")
            policy = await speaker(config, config.model, stack)
            waiting = [replace(job, policy=policy) for job in waiting]

        if folder:
            log.info("resuming %s: %d of %d episodes are done", folder.path, len(done), len(jobs))
            folder.furnish(config.model_dump(mode="json"), "run")
            folder.set_aside("episodes.jsonl", lambda episode: episode["outcome"] != "aborted")
            folder.set_aside("metrics.jsonl", lambda _: False)
        else:
            folder = stack.enter_context(RunFolder.create(out, config.model_dump(mode="json"), "run"))
        recorder = Recorder(folder, watcher)
        recorder.phase("running", len(waiting))
        start = time.monotonic()
        done |= {episode.id: episode for episode in await rollouts.play(waiting, recorder.episode)}
        episodes = [done[job.id] for job in jobs]
        recorder.metrics({"step": 0, **rollout_metrics(episodes), "seconds": time.monotonic() - start})
        return episodes


def _finished(folder: RunFolder, jobs: Sequence[Job]) -> dict[str, Episode]:
    """Aborted episodes are played again."""
    tasks = {job.id: (job.task.id, tuple(step.instruction for step in job.task.steps)) for job in jobs}
    done = {episode.id: episode for episode in folder.episodes() if episode.outcome != "aborted"}
    for episode in done.values():
        if tasks.get(episode.id) != (episode.task, episode.instructions):
            raise ConfigError(
                f"--resume: the episode {episode.id}, on {episode.task}, is not among these tasks, at this -n"
            )
    return done
