"""Many episodes at once: checked before any starts, recorded as they end, stopped if they keep aborting."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Sequence

from sandgym.agents import AGENTS
from sandgym.agents.base import Agent
from sandgym.envs.task import Task
from sandgym.errors import ConfigError, RunError
from sandgym.loops.config import Config
from sandgym.loops.episode import EpisodeRunner, Job
from sandgym.policy.chat import Policy
from sandgym.policy.engine import derive_seed
from sandgym.providers import PROVIDERS
from sandgym.providers.base import Provider
from sandgym.providers.quota import Quota
from sandgym.records import Episode

log = logging.getLogger(__name__)


class Rollouts:
    def __init__(self, config: Config) -> None:
        self.agent: Agent = config.agent.build("agent", AGENTS)
        self._provider: Provider = config.provider.build("provider", PROVIDERS)
        for key, part, method in (("agent", self.agent, "run"), ("provider", self._provider, "open")):
            if not callable(getattr(part, method, None)):
                raise ConfigError(f"{key}: {type(part).__name__} has no method '{method}'")
        self._config = config
        self._runner = EpisodeRunner(
            self.agent, self._provider, Quota(config.concurrency), config.limits, config.retries
        )
        self._aborts_in_a_row = 0
        self._warned: set[str] = set()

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

    def group(self, task: Task, split: str, draw: int, size: int, policy: Policy | None, step: int = 0) -> list[Job]:
        """`size` jobs on one task. The same draw has the same seeds at every step, so evaluations are comparable."""
        return [
            Job(
                task=task,
                group=f"{split}-{step}-{draw}",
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
