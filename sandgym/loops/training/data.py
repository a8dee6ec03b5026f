"""What a training run draws from: its tasks, and any demonstrations."""

import asyncio
from dataclasses import dataclass

from sandgym.envs.datasets.taskset import SourceAmounts, TaskSet
from sandgym.loops.config import Config
from sandgym.loops.rollout.demonstrations import Demonstrations
from sandgym.loops.rollout.pool import RolloutPool, TaskSplits, split_tasks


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

    def digest(self, amounts: SourceAmounts | None = None) -> str:
        """Return a hash that changes when the run's draws would. With `amounts`, that of the sources so weighted."""
        train = self.splits.train
        digest = train.digest(self.config.seed, amounts)
        if not self.demonstrations:
            return digest
        shown = self.demonstrations.tasks
        return digest + (digest if shown is train else shown.digest(self.config.seed))


async def prepare_training_data(config: Config, pool: RolloutPool) -> TrainingData:
    """Load a run's tasks and demonstrations, and get the pool ready for them, unless no sandbox will ever start."""
    if config.uses_demonstrations and not config.eval.enabled:
        tasks = await asyncio.to_thread(config.task_set)
        data = await asyncio.to_thread(load_training_data, config, pool, split_tasks(config, tasks, tasks))
        if data.demonstrations and not data.demonstrations.needs_sandboxes:
            return data
    return await asyncio.to_thread(load_training_data, config, pool, await pool.prepare_training())


def load_training_data(config: Config, pool: RolloutPool, splits: TaskSplits) -> TrainingData:
    """Add any demonstrations to the tasks. Raises ConfigError if there are none to learn from."""
    first_phase = config.phases[0]
    if not first_phase.uses_demonstrations:
        return TrainingData(config, splits, None)
    return TrainingData(config, splits, Demonstrations(first_phase, list(pool.agents.values()), splits.train))
