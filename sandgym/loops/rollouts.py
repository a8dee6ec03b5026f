"""Many episodes at once: checked before any starts, recorded as they end, stopped if they keep aborting."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Self

from sandgym.agents import AGENTS
from sandgym.agents.base import Agent
from sandgym.envs.task import Task
from sandgym.errors import ConfigError, RunError
from sandgym.loops.config import Config
from sandgym.loops.episode import EpisodeRunner, Job
from sandgym.policy.chat import Speaker
from sandgym.policy.engine import derive_seed
from sandgym.providers.processes import to_the_end
from sandgym.providers.quota import Quota
from sandgym.providers.router import Router
from sandgym.records import Episode

log = logging.getLogger(__name__)


class Rollouts:
    def __init__(self, config: Config, quota: Quota | None = None) -> None:
        self.agent: Agent = config.agent.build("agent", AGENTS)
        if not callable(getattr(self.agent, "run", None)):
            raise ConfigError(f"agent: '{config.agent.name}' has no method 'run'")
        self._config = config
        self._provider = Router(config.provider, config.images)
        self._quota = quota or Quota(config.concurrency)
        self._runner = EpisodeRunner(self.agent, self._provider, self._quota, config.limits, config.retries)
        self._width = asyncio.Semaphore(config.concurrency)  # over all calls of `play`, whatever the quota allows
        self._aborts_in_a_row = 0
        self._warned: set[str] = set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await to_the_end(self._provider.close())

    async def prepare(self, tasks: Sequence[Task], episodes: int) -> None:
        """Check `tasks`, sweep up after dead runs, and tell the providers of up to `episodes` at once."""
        await self.check(tasks)
        width = int(min(self._config.concurrency, self._quota.cap, episodes))
        await self._provider.plan([task.sandbox for task in tasks], width)

    async def check(self, tasks: Iterable[Task]) -> None:
        """Refuse tasks that the provider cannot run, and warn once of each limit that it cannot enforce."""
        for task in tasks:
            try:
                warnings = await self._provider.check(task.sandbox)
            except ConfigError as error:
                raise ConfigError(f"{task.id}: {error}") from None
            for warning in warnings:
                if warning not in self._warned:
                    self._warned.add(warning)
                    log.warning(warning)

    def group(self, task: Task, split: str, draw: int, size: int, policy: Speaker | None, step: int = 0) -> list[Job]:
        """`size` jobs on one task. The same draw has the same seeds at every step, so evaluations are comparable."""
        return [
            Job(
                task=task,
                group=f"{split}-{step}-{draw}",
                draw=draw,
                member=member,
                seed=derive_seed(self._config.seed, split, draw, member),
                split=split,
                step=step,
                policy=policy,
            )
            for member in range(size)
        ]

    async def play(self, jobs: Sequence[Job], record: Callable[[Episode], None]) -> list[Episode]:
        """The jobs' episodes, in the jobs' order. `record` gets each as it ends."""
        episodes: dict[int, Episode] = {}
        pending = enumerate(jobs)

        async def work() -> None:
            for index, job in pending:
                async with self._width:
                    episodes[index] = await self._runner.run(job)
                record(episodes[index])
                self._count_abort(episodes[index])

        try:
            async with asyncio.TaskGroup() as workers:
                for _ in range(min(len(jobs), self._config.concurrency)):
                    workers.create_task(work())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [episodes[index] for index in range(len(jobs))]

    def _count_abort(self, episode: Episode) -> None:
        self._aborts_in_a_row = self._aborts_in_a_row + 1 if episode.outcome == "aborted" else 0
        if self._aborts_in_a_row >= self._config.max_aborts:
            raise RunError(
                f"{self._aborts_in_a_row} episodes in a row aborted; the last, {episode.task}: {episode.reason}"
            )
