"""Splitting a training run's tasks into those that it draws from and those that it is evaluated on."""

import logging
from dataclasses import dataclass

from sandgym.envs.datasets.stored import FixedTask
from sandgym.envs.datasets.taskset import TaskSet
from sandgym.errors import ConfigError
from sandgym.loops.config import Config, get_fixed_task_limit

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TaskSplits:
    """A training run's tasks: those that it draws from, and those that it is evaluated on, by id."""

    train: TaskSet
    held_out: dict[str, FixedTask]


def split_tasks(config: Config, train: TaskSet, evaluation: TaskSet) -> TaskSplits:
    """Choose the tasks of `evaluation` that are evaluated on. Raises ConfigError if either split is empty."""
    if not train.list_split("train", 1, config.seed):
        raise ConfigError("held_out: it leaves no task to train on")
    if not config.eval.enabled:
        return TaskSplits(train, held_out={})
    held_out = evaluation.list_split("eval", config.eval.count, limit=get_fixed_task_limit(config.eval))
    if not held_out:
        raise ConfigError("held_out: it leaves no task to evaluate on")
    has_unsplit_tasks = any(task.split is None for task in train.fixed.entries)
    if has_unsplit_tasks and not config.eval.tasks and not config.held_out:
        log.warning("neither held_out nor eval.tasks is set, so task folders are evaluated on what they are trained on")
    return TaskSplits(train, {task.id: task for task in held_out.entries})
