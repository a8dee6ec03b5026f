"""What a run asks of a cluster: processes for the learner's ranks, and rollout workers. Ray implements it."""

from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import TYPE_CHECKING, Literal, Protocol

from sandgym.loops.rollout.job import Job
from sandgym.loops.rollout.worker import RolloutWorker
from sandgym.policy.chat import Policy
from sandgym.records import Episode

if TYPE_CHECKING:
    import torch

    from sandgym.trainer.sharding.processes import RankGroup

Command = Literal["run", "train"]


class RemoteWorkers(RolloutWorker, Protocol):
    """Rollout workers in other processes. Each has loaded the tasks, and checked that its provider can run them."""

    @property
    def skipped_tasks(self) -> Collection[str]:
        """The ids of the fixed tasks that `skip_broken` left out there."""

    def check_tasks(self, digest: str) -> None:
        """Raise ConfigError unless the workers' tasks have this digest."""

    def connect(self, policy: Policy | None, on_episode: Callable[[Episode], None]) -> None:
        """Let the workers begin. Their requests go to the engine of `policy`, and each episode to `on_episode`."""

    async def stream(self, jobs: Iterable[Job]) -> None:
        """Run the jobs of `sandgym run`, which workers make again from their draws and members."""


class Cluster(Protocol):
    """Starts a run's other processes, on any of its machines."""

    def start_workers(self, command: Command) -> AbstractAsyncContextManager[RemoteWorkers]:
        """Run the config's `workers` for the length of the block."""

    def start_ranks(self, device: "torch.device") -> AbstractContextManager["RankGroup"]:
        """Run the processes of `learner.ranks` for the length of the block, on devices of this kind."""
