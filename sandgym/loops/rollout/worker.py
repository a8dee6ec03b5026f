"""The rollout worker: plain data in, a group of episodes out. A trainer gets all its episodes this way."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Protocol

from sandgym.envs.datasets.stored import FixedTask, read_task
from sandgym.envs.task import Split, Task
from sandgym.errors import ConfigError, RunError
from sandgym.loops.config import Config
from sandgym.loops.rollout.branching import BranchTree
from sandgym.loops.rollout.demonstrations import Demonstrations
from sandgym.loops.rollout.pool import RolloutPool
from sandgym.loops.rollout.task_splits import TaskSplits
from sandgym.policy.chat import Policy
from sandgym.records import Episode, Group

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class GroupRequest:
    """One group to roll out. With the run's config, this decides its task, size and seeds in any process."""

    task_id: str
    split: Split
    draw: int
    version: int
    """The policy version that the sampler has when the group starts."""


class RolloutWorker(Protocol):
    """Rolls out the groups that the training loop asks for."""

    async def run_group(self, request: GroupRequest) -> Group:
        """Roll out one group: `group_size` episodes for training, or one for evaluation. Calls may overlap.

        A training draw has no episodes if its image cannot be had or, with `skip_broken`, if it gives no usable task.
        """

    def prefetch(self, task_id: str) -> None:
        """Start to get the images of a training task that will be drawn soon."""

    def prestart(self, task_ids: Sequence[str], version: int) -> None:
        """Start the sandboxes of the training groups that will begin once the sampler has policy `version`."""


@dataclass(frozen=True)
class LocalRolloutWorker:
    """Implements `RolloutWorker` on a pool in this process. `on_episode` gets each episode as it ends."""

    config: Config
    pool: RolloutPool
    tasks: TaskSplits
    policy: Policy
    on_episode: Callable[[Episode], None]
    demonstrations: Demonstrations | None = None

    async def run_group(self, request: GroupRequest) -> Group:
        if request.split == "eval":
            return await self._run_evaluation(request)
        return await self._run_training(request)

    def prefetch(self, task_id: str) -> None:
        if not self._needs_sandbox(task_id, version=self.config.steps):
            return
        with suppress(ConfigError):  # which its draw will report
            if task := self.tasks.train.find_for_training(task_id):
                self.pool.prefetcher.start(task)

    def prestart(self, task_ids: Sequence[str], version: int) -> None:
        phase = self.config.phase_at(version)
        count = phase.episodes_per_group
        if phase.branches_groups:  # the others start from snapshots
            count = phase.branching[0]
        specs = []
        for task_id in task_ids:
            with suppress(ConfigError):  # which its draw will report
                if self._needs_sandbox(task_id, version) and (entry := self.tasks.train.find_for_training(task_id)):
                    specs += read_task(entry).specs[:1] * count
        self.pool.prestart(specs)

    async def _run_training(self, request: GroupRequest) -> Group:
        needs_sandbox = self._needs_sandbox(request.task_id, request.version)
        try:  # a family makes new tasks without end, and any of them may be broken
            task = _read_requested_task(self.tasks.train.find_for_training(request.task_id), request)
            await self.pool.preflight.check([task] if needs_sandbox else [])
        except ConfigError as error:
            if not self.config.skip_broken:
                raise ConfigError(f"{error}; skip_broken=true goes on without such draws") from error
            log.warning("skipping draw %d: %s", request.draw, error)
            return Group(())
        if needs_sandbox and await self.pool.lacks_image(task):
            return Group(())
        phase = self.config.phase_at(request.version)
        size = phase.episodes_per_group
        jobs = list(self.pool.make_jobs(task, "train", request.draw, size, self.policy, request.version))
        if self.demonstrations and phase.uses_demonstrations:
            return Group(tuple(await self.demonstrations.run(jobs, self.policy, self.pool, self.on_episode)))
        async with BranchTree(phase.branching) as tree:
            if phase.branches_groups:
                jobs = [replace(job, tree=tree) for job in jobs]
            return Group(tuple(await self.pool.run(jobs, self.on_episode)))

    def _needs_sandbox(self, task_id: str, version: int) -> bool:
        if self.demonstrations and self.config.phase_at(version).uses_demonstrations:
            return self.demonstrations.is_replayed(task_id)
        return True

    async def _run_evaluation(self, request: GroupRequest) -> Group:
        task = _read_requested_task(self.tasks.held_out.get(request.task_id), request)
        policy = self.policy
        if self.config.eval.temperature is not None:
            policy = replace(policy, temperature=self.config.eval.temperature)
        jobs = self.pool.make_jobs(task, "eval", request.draw, 1, policy, request.version)
        return Group(tuple(await self.pool.run(jobs, self.on_episode)))


def _read_requested_task(task: FixedTask | None, request: GroupRequest) -> Task:
    if task is None:
        raise RunError(f"there is no task '{request.task_id}' here; every node needs the same tasks at the same paths")
    return read_task(task)
