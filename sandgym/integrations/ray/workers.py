"""The coordinator's side of the rollout workers: which one plays a group, and what happens when it is lost.

    starting --- it has loaded the tasks ---> ready --- its process or its node dies ---> a new one is starting

A group's episodes are recorded when it is whole. So one that was in flight on a lost worker has left no trace, and is
played again elsewhere, with the same seeds.
"""

import asyncio
import logging
import math
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import cloudpickle
import ray
from ray.exceptions import ActorUnschedulableError, OutOfMemoryError, RayActorError, RayError, RayTaskError

from sandgym.envs.datasets.family import DEFINED_FAMILIES
from sandgym.errors import ConfigError, RunError, SandgymError, unwrap_exception_group
from sandgym.integrations.ray.engine_relay import relay_requests
from sandgym.integrations.ray.worker_actor import WorkerActor, WorkerReport
from sandgym.loops.cluster import Command
from sandgym.loops.config import Config
from sandgym.loops.rollout.job import Job
from sandgym.loops.rollout.worker import GroupRequest
from sandgym.policy.chat import Policy
from sandgym.records import Episode, Group
from sandgym.utils.aio import run_until_first

log = logging.getLogger(__name__)

# The first covers an actor that died, and one whose node is gone.
LOST_WORKER_ERRORS = RayActorError, OutOfMemoryError
MAX_LOST_WORKERS = 3  # in a row: of those that play one group, or of those that start in one place
MEMBERS_PER_CALL = 8
MAX_CALLS = 1_000_000  # at once, on one actor, whose own quota does the limiting
CLOSE_SECONDS = 120


@dataclass(eq=False)
class _Worker:
    actor: Any
    episodes: int = 0  # that it has been given, and has not finished
    is_lost: asyncio.Event = field(default_factory=asyncio.Event)


class RayWorkers:
    """Implements `RemoteWorkers` on Ray actors. Each has an equal share of `concurrency` and of a provider's limits."""

    def __init__(self, config: Config, command: Command) -> None:
        self._config = config
        self._command = command
        named = {source.path for source in (*config.tasks, *config.eval.tasks)}
        families = {name: family for name, family in DEFINED_FAMILIES.items() if name in named}
        try:
            self._pickled_config = cloudpickle.dumps((config.model_copy(update={"callbacks": ()}), families))
        except Exception as error:  # pickling can raise anything
            raise ConfigError(f"workers: an object in the config cannot be sent to them: {error}") from error
        self._started: set[_Worker] = set()
        self._ready: list[_Worker] = []
        self._workers_changed = asyncio.Event()
        self._lost_count = 0
        self._reports: list[WorkerReport] = []
        self._all_reported = asyncio.Event()
        self._dead_owners: set[str] = set()
        self._is_connected = asyncio.Event()
        self._policy: Policy | None = None
        self._on_episode: Callable[[Episode], None] = lambda _: None
        self._keepers: list[asyncio.Task[None]] = []  # each keeps one worker running

    async def start(self) -> None:
        """Start the workers, and wait until all have loaded the tasks."""
        self._keepers = [asyncio.create_task(self._keep_one_running()) for _ in range(self._config.workers)]
        await run_until_first(self._all_reported.wait(), self._wait_for_failure())

    async def close(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)
        await asyncio.gather(*map(self._stop, self._started))

    @property
    def skipped_tasks(self) -> Collection[str]:
        return self._reports[0].skipped_tasks

    def check_tasks(self, digest: str) -> None:
        if digest != self._reports[0].tasks_digest:
            raise ConfigError("workers: their tasks are not those on this machine; every node needs the same")

    def connect(self, policy: Policy | None, on_episode: Callable[[Episode], None]) -> None:
        self._policy = policy
        self._on_episode = on_episode
        self._is_connected.set()

    async def run_group(self, request: GroupRequest) -> Group:
        size = self._config.phase_at(request.version).episodes_per_group if request.split == "train" else 1
        return Group(tuple(await self._play(request.task_id, size, lambda actor: actor.run_group.remote(request))))

    def prefetch(self, task_id: str) -> None:
        """Do nothing: which worker will get a task is not known yet."""

    def prestart(self, task_ids: Sequence[str], version: int) -> None:
        """Do nothing, for the same reason."""

    async def stream(self, jobs: Iterable[Job]) -> None:
        config = self._config
        size = config.per_task if config.scores_groups else min(config.per_task, MEMBERS_PER_CALL)
        calls = _split_into_calls(jobs, size)

        async def play(first: Job, members: list[int]) -> None:
            await self._play(first.task.id, len(members), lambda actor: actor.run_members.remote(first.draw, members))

        async def work() -> None:
            for first, members in calls:
                await play(first, members)

        with unwrap_exception_group():
            async with asyncio.TaskGroup() as callers:
                for _ in range(max(config.workers, math.ceil(2 * config.concurrency / size))):
                    callers.create_task(work())

    async def _play(self, task_id: str, size: int, call: Callable[[Any], Any]) -> Sequence[Episode]:
        """Make `call` on the least busy worker, and on another if that is lost. Records the episodes that it gives."""
        for _ in range(MAX_LOST_WORKERS):
            worker = await self._choose_worker()
            worker.episodes += size
            reference = call(worker.actor)
            try:
                with _unwrapping_errors():
                    episodes: Sequence[Episode] = await reference
            except LOST_WORKER_ERRORS:
                self._drop(worker)
                continue
            except asyncio.CancelledError:
                ray.cancel(reference)  # or it would run on there
                raise
            finally:
                worker.episodes -= size
            for episode in episodes:
                self._note_tools(episode)
                self._on_episode(episode)
            return episodes
        raise RunError(f"{MAX_LOST_WORKERS} workers in a row were lost while they played {task_id}")

    async def _choose_worker(self) -> _Worker:
        for keeper in self._keepers:
            if keeper.done():
                keeper.result()
        # At the start it waits for all, or the first to be ready would be given everything.
        while not self._ready or len(self._ready) + self._lost_count < self._config.workers:
            self._workers_changed.clear()
            await run_until_first(self._workers_changed.wait(), self._wait_for_failure())
        return min(self._ready, key=lambda worker: worker.episodes)

    async def _wait_for_failure(self) -> Any:
        """Raise the error of the first keeper to end. None ends in any other way."""
        done, _ = await asyncio.wait(self._keepers, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()

    async def _keep_one_running(self) -> None:
        """Run one worker, and another in its place whenever it is lost."""
        failed_starts = 0
        while failed_starts < MAX_LOST_WORKERS:
            worker = _Worker(self._make_actor())
            self._started.add(worker)
            report = None
            failed_starts += 1
            try:
                with _unwrapping_errors():
                    report = await self._prepare(worker)
                    await self._is_connected.wait()
                    await worker.actor.connect.remote(self._policy and replace(self._policy, engine=None))  # type: ignore[arg-type]
                    failed_starts = 0
                    self._ready.append(worker)
                    self._workers_changed.set()
                    engine = self._policy.engine if self._policy else None
                    await run_until_first(relay_requests(worker.actor, engine), worker.is_lost.wait())
                cause = "it stopped answering"
            except LOST_WORKER_ERRORS as error:
                cause = " ".join(str(error).split())[-400:]
            log.warning("a rollout worker was lost, and its groups in flight are played again: %s", cause)
            self._drop(worker)
            self._started.remove(worker)
            self._lost_count += 1
            self._workers_changed.set()
            self._dead_owners |= {report.owner_label} if report else set()
        raise RunError(f"{MAX_LOST_WORKERS} rollout workers in a row were lost as they started: {cause}")

    def _make_actor(self) -> Any:
        config = self._config.ray
        actor_class = ray.remote(WorkerActor).options(
            num_cpus=config.worker_cpus,
            resources=config.worker_resources,
            scheduling_strategy="SPREAD",
            max_concurrency=MAX_CALLS,
        )
        return actor_class.remote(Path.cwd(), sys.path, self._pickled_config)

    async def _prepare(self, worker: _Worker) -> WorkerReport:
        """Wait for a node to have room for the worker, and for it to load the tasks."""
        config = self._config.ray
        while not await _is_placed(worker.actor, config.timeout):
            if not self._ready:  # otherwise the run goes on without it
                wanted = {"CPU": config.worker_cpus, **config.worker_resources}
                raise ConfigError(f"workers: in {config.timeout:g} s, no node had room for one with {wanted}")
        report: WorkerReport = await worker.actor.prepare.remote(self._command, self._dead_owners)
        if self._reports and report.tasks_digest != self._reports[0].tasks_digest:
            raise ConfigError("workers: two of them have different tasks; every node needs the same")
        self._reports.append(report)
        if len(self._reports) >= self._config.workers:
            self._all_reported.set()
        return report

    def _drop(self, worker: _Worker) -> None:
        """Give a worker no more work. It is killed, since one that only seems lost would go on using its share."""
        if worker in self._ready:
            self._ready.remove(worker)
        worker.is_lost.set()
        ray.kill(worker.actor)

    async def _stop(self, worker: _Worker) -> None:
        if worker in self._ready:
            with suppress(RayError, TimeoutError):
                async with asyncio.timeout(CLOSE_SECONDS):
                    await worker.actor.close.remote()
        ray.kill(worker.actor)

    def _note_tools(self, episode: Episode) -> None:
        """Have the coordinator's template find its tool format too, so that checkpoints get its stop tokens."""
        if self._policy and any(segment.tools for segment in episode.trajectory.segments):
            _ = self._policy.template.tool_format


async def _is_placed(actor: Any, seconds: float) -> bool:
    try:
        async with asyncio.timeout(seconds):
            await actor.__ray_ready__.remote()
    except TimeoutError:
        return False
    return True


def _split_into_calls(jobs: Iterable[Job], size: int) -> Iterator[tuple[Job, list[int]]]:
    """Yield up to `size` members of one draw at a time, with a job of that draw."""
    for _, same_draw in groupby(jobs, key=lambda job: job.draw):
        draw_jobs = list(same_draw)
        for start in range(0, len(draw_jobs), size):
            yield draw_jobs[0], [job.member for job in draw_jobs[start : start + size]]


@contextmanager
def _unwrapping_errors() -> Iterator[None]:
    """Raise a worker's own error as it was raised there."""
    try:
        yield
    except RayTaskError as error:
        if isinstance(error.cause, SandgymError):
            raise error.cause from None
        raise RunError(f"a rollout worker failed: {error}") from None
    except ActorUnschedulableError as error:
        raise ConfigError(f"workers: {error}") from None
