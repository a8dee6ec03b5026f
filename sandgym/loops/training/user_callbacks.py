"""Calling the config's `callbacks` with each line of metrics, and what they may do to the run."""

import copy
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

from sandgym import plugins
from sandgym.envs.datasets.taskset import TaskSet
from sandgym.errors import RunError, StopTraining, error_message
from sandgym.plugins import Choice
from sandgym.runs.folder import RunFolder
from sandgym.utils.user_code import call_user_function

log = logging.getLogger(__name__)

TASKS_SEARCHED = 200  # of each family, for the kinds that it makes


class TrainingRun:
    """The run that a callback belongs to. A callback gets it if it has a parameter `run`."""

    def __init__(self, folder: RunFolder, tasks: TaskSet, task_weights: Mapping[str, float]) -> None:
        self.folder = folder
        self._tasks = tasks
        self._task_weights = dict(task_weights)

    @property
    def task_weights(self) -> dict[str, float]:
        """The weights that were set last, also before a resume."""
        return dict(self._task_weights)

    def set_task_weights(self, weights: Mapping[str, float]) -> None:
        """Draw each named task so many times as often as the config alone would. The others have a weight of 1.

        A name is a task's id, a kind, a family, or a source's path, and the first of those to be named counts.
        """
        for name, weight in weights.items():
            if not (isinstance(weight, Real) and 0 <= float(weight) < math.inf):
                raise ValueError(f"the weight of {name} must be a finite number of 0 or more, not {weight!r}")
            if name not in self._task_weights and name not in self._known_names:
                log.warning("a callback gave a weight to %r, which seems to name no task, kind or source", name)
        self._task_weights = {str(name): float(weight) for name, weight in weights.items()}

    @cached_property
    def _known_names(self) -> set[str]:
        tasks = self._tasks.list_split("train", TASKS_SEARCHED)
        return {name for task in tasks for name in self._tasks.list_names(task.id, task.kind)}


@dataclass(frozen=True)
class _LoadedCallback:
    name: str
    function: Callable[..., Any]
    takes_run: bool


class UserCallbacks:
    """The config's callbacks. Loading them raises ConfigError for one that cannot take a line of metrics."""

    def __init__(self, choices: Sequence[Choice]) -> None:
        self._callbacks = [_load_callback(choice) for choice in choices]
        self.wants_stop = False

    async def call(self, line: Mapping[str, Any], run: TrainingRun) -> None:
        """Give each callback a copy of `line`. The others still get it after one has raised StopTraining."""
        for callback in self._callbacks:
            keywords = {"run": run} if callback.takes_run else {}
            try:
                await call_user_function(callback.function, copy.deepcopy(dict(line)), **keywords)
            except StopTraining as stop:
                log.info(
                    "%s stopped the run at step %d%s", callback.name, line["step"], f": {stop}" if stop.args else ""
                )
                self.wants_stop = True
            except Exception as error:
                problem = f"the callback {callback.name} failed on step {line['step']}: {error_message(error)}"
                raise RunError(problem) from error


def _load_callback(choice: Choice) -> _LoadedCallback:
    function, takes_run = plugins.load_function(choice, "callbacks", optional_parameter="run")
    return _LoadedCallback(choice.name.rpartition(":")[2], function, takes_run)
