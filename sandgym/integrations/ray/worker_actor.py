"""A rollout worker's own process. It runs agents, sandboxes and graders, and leaves sampling to the coordinator.

So the inference servers listen only on the coordinator's machine, and a weight sync has one client to hold back. The
coordinator takes the waiting requests from each worker, and delivers the replies, many in each call.
"""

import asyncio
import logging
import os
import pickle
import sys
from collections.abc import Awaitable, Collection, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from sandgym.envs.datasets.family import DEFINED_FAMILIES
from sandgym.errors import ConfigError, RunError, SandgymError
from sandgym.loops.cluster import Command
from sandgym.loops.config import Config
from sandgym.loops.evaluate import list_tasks
from sandgym.loops.rollout.pool import RolloutPool
from sandgym.loops.rollout.worker import GroupRequest, LocalRolloutWorker
from sandgym.loops.serving.chat_models import load_chat_model
from sandgym.loops.training.data import prepare_training_data
from sandgym.policy.chat import ChatModel, Policy
from sandgym.policy.engine import Completion, Request
from sandgym.records import Episode
from sandgym.utils import owner
from sandgym.utils.redaction import redact

T = TypeVar("T")

Delivery = tuple[int, Completion | SandgymError]


@dataclass(frozen=True)
class WorkerReport:
    """What a worker found as it got ready."""

    owner_label: str
    tasks_digest: str
    skipped_tasks: frozenset[str]


class RelayEngine:
    """Implements `Engine` by queueing requests for the coordinator."""

    def __init__(self) -> None:
        self._numbers = count()
        self._queued: list[tuple[int, Request]] = []
        self._has_queued = asyncio.Event()
        self._replies: dict[int, asyncio.Future[Completion]] = {}

    async def generate(self, request: Request) -> Completion:
        number = next(self._numbers)
        self._replies[number] = asyncio.get_running_loop().create_future()
        self._queued.append((number, request))
        self._has_queued.set()
        try:
            return await self._replies[number]
        finally:
            del self._replies[number]

    async def take_requests(self) -> list[tuple[int, Request]]:
        await self._has_queued.wait()
        self._has_queued.clear()
        requests, self._queued = self._queued, []
        return requests

    def deliver(self, deliveries: Sequence[Delivery]) -> None:
        for number, result in deliveries:
            reply = self._replies.get(number)
            if reply is None or reply.done():  # its episode has been cancelled
                continue
            if isinstance(result, SandgymError):
                reply.set_exception(result)
            else:
                reply.set_result(result)


class WorkerActor:
    """Runs episodes for the coordinator, which calls `prepare`, then `connect`, then any others, and last `close`."""

    def __init__(self, directory: Path, import_paths: list[str], pickled_config: bytes) -> None:
        use_coordinator_paths(directory, import_paths)
        self._config: Config
        self._config, families = pickle.loads(pickled_config)
        DEFINED_FAMILIES.update(families)
        self._stack = AsyncExitStack()
        self._running: set[asyncio.Future[Any]] = set()
        self._engine = RelayEngine()
        self._policy: ChatModel | None = None
        logger = logging.getLogger("sandgym")
        logger.addHandler(_RedactingHandler())
        logger.propagate = False

    async def prepare(self, command: Command, dead_owners: Collection[str]) -> WorkerReport:
        """Load and check the tasks, and remove what the workers with the labels `dead_owners` have left."""
        owner.KNOWN_DEAD.update(dead_owners)
        self._command = command
        digest = await self._track(self._load_tasks())
        return WorkerReport(owner.owner_label(), digest, frozenset(self._pool.preflight.skipped_tasks))

    async def connect(self, policy: Policy | None) -> None:
        """Take the coordinator's policy, less its engine. With none, any endpoint is called from here."""
        config = self._config
        if policy:
            self._policy = policy = replace(policy, engine=self._engine)
        elif self._pool.uses_model and config.model and config.engine.name == "openai":
            self._policy = await self._track(load_chat_model(config, config.model, self._stack))
        if self._command == "train":
            assert policy
            data = self._data
            self._worker = LocalRolloutWorker(
                config, self._pool, data.splits, policy, lambda _: None, data.demonstrations
            )

    async def run_group(self, request: GroupRequest) -> Sequence[Episode]:
        return (await self._track(self._worker.run_group(request))).episodes

    async def run_members(self, draw: int, members: Collection[int]) -> Sequence[Episode]:
        """Run some of the episodes of one task of `sandgym run`."""
        config = self._config
        jobs = self._pool.make_jobs(self._tasks[draw], config.split, draw, config.per_task, self._policy)
        return await self._track(self._pool.run(job for job in jobs if job.member in members))

    async def take_requests(self) -> list[tuple[int, Request]]:
        return await self._engine.take_requests()

    async def deliver(self, deliveries: Sequence[Delivery]) -> None:
        self._engine.deliver(deliveries)

    async def close(self) -> None:
        """End all episodes, and give back their sandboxes."""
        for work in self._running:
            work.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)
        await self._stack.aclose()

    async def _load_tasks(self) -> str:
        config = self._config
        self._pool = await self._stack.enter_async_context(RolloutPool(config, shares=config.workers))
        if self._command == "train":
            self._data = await prepare_training_data(config, self._pool)
            return self._data.digest
        task_set = await self._pool.preflight.filter_runnable(await asyncio.to_thread(config.task_set))
        self._tasks = list_tasks(config, task_set)
        await self._pool.prepare(self._tasks, len(self._tasks) * config.per_task)
        return self._tasks.digest()

    async def _track(self, work: Awaitable[T]) -> T:
        """Run `work` so that `close` can end it, and raise its failure as one that can be pickled."""
        task = asyncio.ensure_future(work)
        self._running.add(task)
        try:
            return await task
        except ConfigError as error:
            raise ConfigError(redact(str(error))) from None
        except SandgymError as error:
            raise RunError(redact(str(error))) from None
        finally:
            self._running.discard(task)


class _RedactingHandler(logging.Handler):
    """Prints warnings on stderr, which Ray shows on the coordinator."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"warning: {redact(record.getMessage())}", file=sys.stderr)


def use_coordinator_paths(directory: Path, import_paths: Sequence[str]) -> None:
    """Find files and modules where the coordinator does, as far as this node has the same folders."""
    with suppress(FileNotFoundError):
        os.chdir(directory)
    sys.path += [path for path in import_paths if path not in sys.path]
