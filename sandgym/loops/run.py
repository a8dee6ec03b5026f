"""`sandgym run`: play each task, and train nothing."""

import time
from contextlib import AsyncExitStack
from pathlib import Path

from sandgym.agents.base import uses_model
from sandgym.errors import ConfigError
from sandgym.loops.config import Config
from sandgym.loops.rollouts import Rollouts
from sandgym.loops.speakers import speaker
from sandgym.loops.watcher import Recorder, Watcher
from sandgym.providers.quota import Quota
from sandgym.records import Episode
from sandgym.runs.folder import RunFolder, check_unused
from sandgym.runs.summary import rollout_metrics


async def run_tasks(config: Config, out: Path | None, watcher: Watcher, quota: Quota | None = None) -> list[Episode]:
    check_unused(out)
    found = config.task_set()
    async with AsyncExitStack() as stack:
        rollouts = await stack.enter_async_context(Rollouts(config, quota))
        if uses_model(rollouts.agent) and config.model is None:
            raise ConfigError(f"model: the {config.agent.name} agent needs one; give --model, or --agent oracle")
        if not (tasks := (await rollouts.usable(found)).listed(config.split, config.count, config.seed)):
            raise ConfigError(f"held_out: it leaves no task in the {config.split} split")
        await rollouts.prepare(tasks, len(tasks) * config.per_task)

        policy = None
        if uses_model(rollouts.agent) and config.model:
            watcher.phase(f"loading {config.model}")
            policy = await speaker(config, config.model, stack)

        recorder = Recorder(stack.enter_context(RunFolder.create(out, config.model_dump(mode="json"), "run")), watcher)
        jobs = [
            job
            for draw, task in enumerate(tasks)
            for job in rollouts.group(task, config.split, draw, config.per_task, policy)
        ]
        recorder.phase("running", len(jobs))
        start = time.monotonic()
        episodes = await rollouts.play(jobs, recorder.episode)
        recorder.metrics({"step": 0, **rollout_metrics(episodes), "seconds": time.monotonic() - start})
        return episodes
