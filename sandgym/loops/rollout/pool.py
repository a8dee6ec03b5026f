"""Running many episodes at once, on one set of providers."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from itertools import chain, islice
from typing import Self

from sandgym.agents.base import HasProgram, uses_model
from sandgym.agents.mix import build_agents, choose_agent_name
from sandgym.envs.datasets.stored import LazyTasks
from sandgym.envs.grading.graders import Graders
from sandgym.envs.task import Task
from sandgym.errors import ConfigError, ImageError, ProviderError, RunError, unwrap_exception_group
from sandgym.loops.config import Config
from sandgym.loops.rollout.episode import EpisodeRunner
from sandgym.loops.rollout.group_scoring import GroupScoring
from sandgym.loops.rollout.job import Job
from sandgym.loops.rollout.prefetch import ImagePrefetcher
from sandgym.loops.rollout.preflight import Preflight
from sandgym.loops.rollout.prestart import PrestartingProvider
from sandgym.loops.rollout.task_splits import TaskSplits, split_tasks
from sandgym.loops.serving.chat_models import load_coplayer_model
from sandgym.policy.chat import ChatModel
from sandgym.providers.base import SandboxSpec
from sandgym.providers.quota import Quota
from sandgym.providers.router import Router
from sandgym.records import Episode
from sandgym.rewards.scorer import RewardScorer
from sandgym.utils.aio import run_shielded
from sandgym.utils.seeds import derive_seed
from sandgym.utils.watchdog import LoopWatchdog


class RolloutPool:
    """Owns a run's agents and providers, runs up to `concurrency` episodes at once, and stops if they keep aborting.

    `shares` is how many processes run the run's episodes, each within an equal share of its limits.
    """

    def __init__(self, config: Config, quota: Quota | None = None, shares: int = 1) -> None:
        config = config.model_copy(update={"concurrency": max(1, config.concurrency // shares)})
        self.agents = build_agents(config.agent)
        self.uses_model = any(map(uses_model, self.agents.values()))
        self._config = config
        self._provider = Router(config.provider, config.images, shares)
        self.preflight = Preflight(config, self.agents, self._provider)
        self.prefetcher = ImagePrefetcher(self._provider, tasks_ahead=2 * config.images.jobs)
        self._quota = quota or Quota(config.concurrency)
        self._prestarting = PrestartingProvider(self._provider, self._quota)
        # A quota that is passed in may be shared, or limit starts, and a sandbox that waits has no slot in it.
        self._may_prestart = config.prestart_sandboxes and quota is None
        self._graders = Graders(config.grading)
        self._scorer = RewardScorer(config.rewards, config.limits, config.attempts)
        self._runner = EpisodeRunner(
            agent=next(iter(self.agents.values())),
            provider=self._prestarting,
            quota=self._quota,
            limits=config.limits,
            retries=config.retries,
            graders=self._graders,
            attempts=config.attempts,
            records_diffs=config.record_diffs,
            scorer=self._scorer,
            # A quota that is passed in may allow more. This also keeps a queued episode from holding any memory.
            concurrency=asyncio.Semaphore(config.concurrency),
        )
        self._watchdog: LoopWatchdog | None = None
        self._coplayer_model = AsyncExitStack()
        self._consecutive_aborts = 0
        self._image_failures: set[str] = set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await run_shielded(self._close())

    async def _close(self) -> None:
        if self._watchdog:
            self._watchdog.stop()
        await self.prefetcher.close()
        await self._prestarting.close()
        await self._runner.close()
        await self._scorer.close()
        await self._graders.packages.close()
        await self._provider.close()
        await self._coplayer_model.aclose()

    async def prepare(
        self, tasks: Sequence[Task], episodes: int, *, needs_agent: bool = True, runs_agent: bool = True
    ) -> None:
        """Check `tasks`, sweep up after dead runs, and tell the providers to expect up to `episodes` at once.

        The co-players' model is loaded, and agents' programs are installed, only if this process `runs_agent`.
        """
        await self.preflight.check(tasks, needs_agent=needs_agent)
        for agent in self.agents.values():
            if needs_agent and runs_agent and isinstance(agent, HasProgram):
                self._provider.mounts |= await agent.install_program()
        sandboxes = int(min(self._config.concurrency, self._quota.cap, episodes))
        distinct_specs: dict[str, SandboxSpec] = {}
        has_verifier = False
        for task in tasks:
            distinct_specs |= {repr(spec): spec for spec in task.specs}
            has_verifier |= any(step.verifier for step in task.steps)
        if has_verifier:
            sandboxes *= 2  # the agent's and the verifier's may be open at once
        await self._provider.plan(list(distinct_specs.values()), sandboxes)
        needs_coplayers = runs_agent and self._config.coplayers.enabled and self.uses_model
        if needs_coplayers and not self._runner.reply_function_for:
            self._runner.reply_function_for = await load_coplayer_model(self._config, self._coplayer_model)

    async def prepare_training(self, *, runs_agent: bool = True) -> TaskSplits:
        """Load a training run's tasks, and `prepare` for them."""
        config = self._config
        train = await self.preflight.filter_runnable(await asyncio.to_thread(config.task_set))
        evaluation = train
        if config.eval.tasks and config.eval.enabled:
            evaluation = await self.preflight.filter_runnable(config.task_set(config.eval.tasks))
        splits = split_tasks(config, train, evaluation)
        first_tasks = train.list_split("train", config.groups_per_step, config.seed)
        max_in_flight = config.groups_per_step * config.group_size * (config.max_staleness + 1)
        tasks = LazyTasks([*first_tasks.entries, *splits.held_out.values()])
        await self.prepare(tasks, max(max_in_flight, len(splits.held_out)), runs_agent=runs_agent)
        return splits

    def prestart(self, specs: list[SandboxSpec]) -> None:
        """Start a sandbox in the background for each of `specs`, for the episodes that will soon ask for them."""
        if self._may_prestart:
            self._prestarting.prestart(specs)

    async def lacks_image(self, task: Task) -> bool:
        """Wait for the images of `task`, and return whether one of them cannot be built or pulled."""
        try:
            for spec in task.specs:
                await self._provider.fetch_image(spec)
        except (ProviderError, ConfigError, OSError) as error:  # its episodes retry and report any other failure
            return isinstance(error, ImageError)
        return False

    async def sweep_or_warn(self) -> None:
        """Remove the sandboxes that dead processes left."""
        await self._provider.sweep_or_warn()

    def make_jobs(
        self, task: Task, split: str, draw: int, size: int, policy: ChatModel | None, step: int = 0
    ) -> Iterator[Job]:
        """Make a group of `size` jobs. A draw has the same seeds at every step, so evaluations are comparable."""
        if not self._config.coplayers.enabled:
            task = replace(task, user=None, reviewer=None)
        is_mixed = len(self.agents) > 1
        agent_name = choose_agent_name(list(self.agents), self._config.seed, split, draw) if is_mixed else ""
        for member in range(size):
            yield Job(
                task=task,
                group=f"{split}-{step}-{draw}",
                draw=draw,
                member=member,
                group_size=size,
                seed=derive_seed(self._config.seed, split, draw, member),
                split=split,
                step=step,
                policy=policy,
                agent=self.agents.get(agent_name),
                agent_name=agent_name,
            )

    async def run(self, jobs: Iterable[Job], on_episode: Callable[[Episode], None] | None = None) -> list[Episode]:
        """Run `jobs`, and return their episodes in the jobs' order. `on_episode` gets each as it ends."""
        episodes: dict[int, Episode] = {}

        def collect(index: int, episode: Episode) -> None:
            episodes[index] = episode
            if on_episode:
                on_episode(episode)

        await self.stream(jobs, collect)
        return [episodes[index] for index in range(len(episodes))]

    async def stream(self, jobs: Iterable[Job], on_episode: Callable[[int, Episode], None]) -> None:
        """Run `jobs`, and hand over each episode as it ends, with its job's index. Only running ones are in memory."""
        self._watchdog = self._watchdog or LoopWatchdog()
        pending = enumerate(jobs)
        groups = GroupScoring(self._scorer, self._config.retries)

        caller = asyncio.current_task()
        assert caller
        earlier_cancellations = caller.cancelling()

        def is_cancelled() -> bool:
            return caller.cancelling() > earlier_cancellations

        async def work(first: tuple[int, Job]) -> None:
            for index, job in chain([first], pending):
                ready = await groups.add(index, job, await self._runner.run(job, is_cancelled))
                for ready_index, episode in ready.items():
                    on_episode(ready_index, episode)
                for episode in ready.values():
                    self._check_aborts(episode)

        # While some episodes are being scored, others can use their sandboxes.
        worker_count = self._config.concurrency * (2 if self._config.rewards else 1)
        with unwrap_exception_group():
            async with asyncio.TaskGroup() as workers:
                for first in islice(pending, worker_count):
                    workers.create_task(work(first))

    def _check_aborts(self, episode: Episode) -> None:
        if episode.reason in self._image_failures:  # an image counts once, however many tasks it has
            return
        if episode.reason.startswith(ImageError.PREFIX):
            self._image_failures.add(episode.reason)
        self._consecutive_aborts = self._consecutive_aborts + 1 if episode.outcome == "aborted" else 0
        if self._consecutive_aborts >= self._config.max_aborts:
            raise RunError(
                f"{self._consecutive_aborts} episodes in a row aborted; the last, {episode.task}: {episode.reason}"
            )
