"""Many episodes at once: checked before any starts, recorded as they end, stopped if they keep aborting."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from itertools import chain, islice
from typing import Self

from sandgym.agents import AGENTS
from sandgym.agents.base import Agent, uses_model
from sandgym.agents.scripted import OracleAgent
from sandgym.envs.grading import Graders
from sandgym.envs.mix import TaskSet
from sandgym.envs.sources import report
from sandgym.envs.task import Task
from sandgym.errors import ConfigError, RunError
from sandgym.loops.config import Config
from sandgym.loops.episode import EpisodeRunner
from sandgym.loops.job import Job
from sandgym.loops.speakers import coplayers_voice
from sandgym.policy.chat import Speaker
from sandgym.policy.engine import derive_seed
from sandgym.providers.processes import to_the_end
from sandgym.providers.quota import Quota
from sandgym.providers.router import Router
from sandgym.records import Episode

log = logging.getLogger(__name__)


class Rollouts:
    def __init__(self, config: Config, quota: Quota | None = None, shares: int = 1) -> None:
        """`shares` is how many processes play the run's episodes, each within an equal share of its limits."""
        config = config.model_copy(update={"concurrency": max(1, config.concurrency // shares)})
        self.agent: Agent = config.agent.build("agent", AGENTS)
        if not callable(getattr(self.agent, "run", None)):
            raise ConfigError(f"agent: '{config.agent.name}' has no method 'run'")
        self._config = config
        self._provider = Router(config.provider, config.images, shares)
        self._quota = quota or Quota(config.concurrency)
        self._graders = Graders(config.grading)
        self._runner = EpisodeRunner(
            self.agent, self._provider, self._quota, config.limits, config.retries, self._graders, config.attempts
        )
        self._width = asyncio.Semaphore(config.concurrency)  # over all calls of `play`, whatever the quota allows
        self._models = AsyncExitStack()
        self._aborts_in_a_row = 0
        self._warned: set[str] = set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await to_the_end(self._close())

    async def _close(self) -> None:
        await self._graders.packages.close()
        await self._provider.close()
        await self._models.aclose()

    async def usable(self, tasks: TaskSet) -> TaskSet:
        """Refuse all the fixed tasks that cannot run here at once, or with `skip_broken` leave them out."""
        refused = await self.refusals(tasks.fixed)
        report(list(refused.values()), len(tasks.fixed) + len(tasks.families), self._config.skip_broken)
        return tasks.without(refused)

    async def prepare(self, tasks: Sequence[Task], episodes: int, *, needs_agent: bool = True) -> None:
        """Check `tasks`, sweep up after dead runs, and tell the providers of up to `episodes` at once."""
        await self.check(tasks, needs_agent=needs_agent)
        width = int(min(self._config.concurrency, self._quota.cap, episodes))
        twice = any(step.verifier for task in tasks for step in task.steps)  # both sandboxes may be open at once
        await self._provider.plan([spec for task in tasks for spec in task.specs], width * (1 + twice))
        if self._config.coplayers.enabled and uses_model(self.agent) and not self._runner.voice_of:
            self._runner.voice_of = await coplayers_voice(self._config, self._models)

    async def for_training(self) -> tuple[TaskSet, list[Task]]:
        """The tasks to train on and those to evaluate on, checked and prepared for."""
        config = self._config
        tasks = await self.usable(await asyncio.to_thread(config.task_set))
        others = await self.usable(config.task_set(config.eval.tasks)) if config.eval.tasks else tasks
        held_out = others.listed("eval", config.eval.count)
        first = tasks.listed("train", config.groups_per_step, config.seed)
        if not (held_out and first):
            raise ConfigError(f"held_out: it leaves no task to {'train' if held_out else 'evaluate'} on")
        if tasks.fixed and not (config.eval.tasks or config.held_out):
            log.warning(
                "neither held_out nor eval.tasks is set, so task folders are evaluated on what they are trained on"
            )
        widest = config.groups_per_step * config.group_size * (config.max_staleness + 1)
        await self.prepare([*first, *held_out], max(widest, len(held_out)))
        return tasks, held_out

    async def sweep(self) -> None:
        await self._provider.tidy_up()

    async def check(self, tasks: Iterable[Task], *, needs_agent: bool = True) -> None:
        if refused := await self.refusals(tasks, needs_agent=needs_agent):
            raise ConfigError(next(iter(refused.values())))

    async def refusals(self, tasks: Iterable[Task], *, needs_agent: bool = True) -> dict[str, str]:
        """Why the provider or the agent cannot serve a task, by its id. A limit that will not hold gets one warning."""
        refused = {}
        for task in tasks:
            try:
                if needs_agent:
                    _check_agent(self.agent, task, self._config)
                warnings = [warning for spec in task.specs for warning in await self._provider.check(spec)]
                if self._config.branching and not self._provider.capabilities(task.sandbox).snapshots:
                    raise ConfigError("branching needs snapshots: use provider local or docker, and no compose file")
            except ConfigError as error:
                refused[task.id] = f"{task.id}: {error}"
                continue
            for warning in warnings:
                if warning not in self._warned:
                    self._warned.add(warning)
                    log.warning(warning)
        return refused

    def group(
        self, task: Task, split: str, draw: int, size: int, policy: Speaker | None, step: int = 0
    ) -> Iterator[Job]:
        """`size` jobs on one task. The same draw has the same seeds at every step, so evaluations are comparable."""
        if not self._config.coplayers.enabled:
            task = replace(task, user=None, reviewer=None)
        for member in range(size):
            yield Job(
                task=task,
                group=f"{split}-{step}-{draw}",
                draw=draw,
                member=member,
                seed=derive_seed(self._config.seed, split, draw, member),
                split=split,
                step=step,
                policy=policy,
            )

    async def play(self, jobs: Iterable[Job], record: Callable[[Episode], None] | None = None) -> list[Episode]:
        """The jobs' episodes, in the jobs' order. `record` gets each as it ends."""
        episodes: dict[int, Episode] = {}

        def keep(index: int, episode: Episode) -> None:
            episodes[index] = episode
            if record:
                record(episode)

        await self.stream(jobs, keep)
        return [episodes[index] for index in range(len(episodes))]

    async def stream(self, jobs: Iterable[Job], take: Callable[[int, Episode], None]) -> None:
        """Hand over each episode as it ends, with its job's index. Only those under way are held in memory."""
        pending = enumerate(jobs)

        async def work(first: tuple[int, Job]) -> None:
            for index, job in chain([first], pending):
                async with self._width:
                    episode = await self._runner.run(job)
                take(index, episode)
                self._count_abort(episode)

        try:
            async with asyncio.TaskGroup() as workers:
                for first in islice(pending, self._config.concurrency):
                    workers.create_task(work(first))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    def _count_abort(self, episode: Episode) -> None:
        self._aborts_in_a_row = self._aborts_in_a_row + 1 if episode.outcome == "aborted" else 0
        if self._aborts_in_a_row >= self._config.max_aborts:
            raise RunError(
                f"{self._aborts_in_a_row} episodes in a row aborted; the last, {episode.task}: {episode.reason}"
            )


def _check_agent(agent: Agent, task: Task, config: Config) -> None:
    unscripted = any(player and not player.script for player in (task.user, task.reviewer))
    if unscripted and uses_model(agent) and config.coplayers.enabled and not config.coplayers.model:
        raise ConfigError("its co-player has no script; set coplayers.model, or coplayers.enabled=false")
    if isinstance(agent, OracleAgent) and any(step.solution is None for step in task.steps):
        raise ConfigError("the oracle needs solution/solve.sh, and this task has none")
    if task.mcp_servers and uses_model(agent) and not getattr(agent, "uses_mcp", False):
        names = ", ".join(str(server.get("name")) for server in task.mcp_servers)
        raise ConfigError(f"environment.mcp_servers: it needs {names}, and this agent cannot use an MCP server")
