"""`sandgym run`: play each task, and train nothing."""

import time
from contextlib import AsyncExitStack
from pathlib import Path

from sandgym.agents.base import uses_model
from sandgym.agents.scripted import OracleAgent
from sandgym.envs.sources import load_tasks
from sandgym.errors import ConfigError
from sandgym.loops.config import Config
from sandgym.loops.rollouts import Rollouts
from sandgym.loops.watcher import Recorder, Watcher
from sandgym.records import Episode
from sandgym.runs.folder import RunFolder, check_unused
from sandgym.runs.summary import rollout_metrics


async def run_tasks(config: Config, out: Path | None, watcher: Watcher) -> list[Episode]:
    check_unused(out)
    tasks = load_tasks(config.tasks).listed(config.split, config.count, config.seed)
    rollouts = Rollouts(config)
    if isinstance(rollouts.agent, OracleAgent):
        for task in tasks:
            if any(step.solution is None for step in task.steps):
                raise ConfigError(f"{task.id}: the oracle needs solution/solve.sh, and this task has none")
    await rollouts.check(tasks)

    async with AsyncExitStack() as stack:
        policy = None
        if uses_model(rollouts.agent):
            if config.model is None:
                raise ConfigError(f"model: the {config.agent.name} agent needs one; give --model, or --agent oracle")
            watcher.phase(f"loading {config.model}")
            from sandgym.loops.serving import serve

            policy = (await stack.enter_async_context(serve(config, config.model))).policy

        recorder = Recorder(RunFolder.create(out, config.model_dump(mode="json")), watcher)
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
