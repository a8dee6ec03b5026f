"""What a training run draws from: its tasks, and any demonstrations."""

import asyncio
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from sandgym.envs.datasets.taskset import SourceAmounts, TaskSet
from sandgym.loops.config import Config
from sandgym.loops.rollout.demonstrations import Demonstrations
from sandgym.loops.rollout.pool import RolloutPool
from sandgym.loops.rollout.task_splits import TaskSplits, split_tasks


@dataclass(frozen=True)
class TrainingData:
    """A run's tasks. `demonstrations` are those of its first phase, if that has any."""

    config: Config
    splits: TaskSplits
    demonstrations: Demonstrations | None

    @property
    def tasks_by_phase(self) -> list[TaskSet]:
        first = self.demonstrations.tasks if self.demonstrations else self.splits.train
        return [first, self.splits.train][: len(self.config.phases)]

    @cached_property
    def digest(self) -> str:
        """A hash that changes when the run's draws would. It reads every fixed task."""
        return self.compute_digest()

    def compute_digest(self, amounts: SourceAmounts | None = None) -> str:
        """Compute the digest that the run would have if its sources had these weights and counts, or its own."""
        train = self.splits.train
        digest = train.digest(self.config.seed, amounts)
        if not self.demonstrations:
            return digest
        demonstrated = self.demonstrations.tasks
        return digest + (digest if demonstrated is train else demonstrated.digest(self.config.seed))


async def prepare_training_data(config: Config, pool: RolloutPool) -> TrainingData:
    """Load a run's tasks and demonstrations, and get the pool ready for them, unless no sandbox will ever start."""
    if config.uses_demonstrations and not config.eval.enabled:
        data = await asyncio.to_thread(load_unchecked_data, config, pool)
        if data.demonstrations and not data.demonstrations.needs_sandboxes:
            return data
    return await asyncio.to_thread(_add_demonstrations, config, pool, await pool.prepare_training())


def load_unchecked_data(config: Config, pool: RolloutPool, skipped: Collection[str] = ()) -> TrainingData:
    """Load a run's tasks and demonstrations, less the `skipped` tasks, and ask no provider whether it can run them."""
    train = config.task_set().without(skipped)
    has_own_tasks = config.eval.tasks and config.eval.enabled
    evaluation = config.task_set(config.eval.tasks).without(skipped) if has_own_tasks else train
    return _add_demonstrations(config, pool, split_tasks(config, train, evaluation))


def _add_demonstrations(config: Config, pool: RolloutPool, splits: TaskSplits) -> TrainingData:
    """Add any demonstrations to the tasks. Raises ConfigError if there are none to learn from."""
    first_phase = config.phases[0]
    if not first_phase.uses_demonstrations:
        return TrainingData(config, splits, None)
    return TrainingData(config, splits, Demonstrations(first_phase, list(pool.agents.values()), splits.train))
