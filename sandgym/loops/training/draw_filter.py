"""Which task draws are rolled out. A draw's task is fixed, so a task is drawn less often by skipping some of its draws.

The chance that a draw is kept is the product of what the task weights, the curriculum and `draw_by_pass_rate` give.
An island also skips the draws of the others.
"""

import logging
import random
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count

from sandgym.envs.datasets.taskset import TaskSet
from sandgym.errors import ConfigError, RunError
from sandgym.loops.config import Config
from sandgym.loops.training.curriculum import Curriculum
from sandgym.records import Group
from sandgym.runs.checkpoints import Cursor
from sandgym.utils.seeds import derive_seed, shuffle_in_blocks

log = logging.getLogger(__name__)

MIN_DRAW_CHANCE = 0.1  # of a task whose pass rate is 0 or 1, which may yet change
PRIOR_PASS_RATE = 0.5
MIN_SEARCH_DRAWS = 1000  # with no chance, in a row, before it counts that no task is left


class DrawFilter:
    """Decides which draws of one phase are kept. All that it knows goes into a checkpoint's cursor."""

    def __init__(self, config: Config, tasks: TaskSet, cursor: Cursor) -> None:
        self._seed = config.seed
        self._tasks = tasks
        self._islands = config.islands
        is_policys_own = not config.uses_demonstrations  # a demonstration says nothing of the policy's pass rate
        self._draws_by_pass_rate = config.draw_by_pass_rate and is_policys_own
        self._earlier_curriculum = cursor.curriculum  # which a phase without one passes on
        self._curriculum = None
        if config.curriculum and is_policys_own:
            self._curriculum = Curriculum(config.curriculum, cursor.curriculum)
        self._pass_rates = dict(cursor.pass_rates)
        self._has_warned_of_early_return = False
        self.set_task_weights(cursor.task_weights)

    def add_state(self, cursor: Cursor) -> Cursor:
        """Copy `cursor`, with what a resumed run needs to keep the same draws."""
        return replace(
            cursor,
            pass_rates=dict(self._pass_rates),
            task_weights=dict(self._task_weights),
            curriculum=self._curriculum.state if self._curriculum else self._earlier_curriculum,
        )

    def metrics(self) -> dict[str, int]:
        return self._curriculum.metrics() if self._curriculum else {}

    def set_task_weights(self, weights: Mapping[str, float]) -> None:
        """Multiply how often tasks are drawn by `weights`, whose keys are among those of `TaskSet.list_names`."""
        self._task_weights = dict(weights)
        self._max_weight = max([1, *weights.values()])

    def find_next(self, start: int) -> int:
        """Find the first draw from `start` on that is kept. If all tasks are retired, some come back first."""
        while (draw := next(self.list_kept(start), None)) is None:
            if not (self._curriculum and self._curriculum.bring_back(at_least=1)):
                raise RunError("the task weights that a callback set leave no task to draw")
            if not self._has_warned_of_early_return:
                log.warning("the curriculum has retired every task as always or never solved, so some come back early")
            self._has_warned_of_early_return = True
        return draw

    def list_kept(self, start: int) -> Iterator[int]:
        """Yield the draws from `start` on that would be kept as things stand. It ends if no task has a chance."""
        last_with_chance = start
        for draw in filter(self._is_for_this_island, count(start)):
            chance = self._compute_chance(draw)
            if chance:
                last_with_chance = draw
            elif draw - last_with_chance > max(MIN_SEARCH_DRAWS, self._tasks.draws_to_see_all):
                return
            if chance == 1 or random.Random(derive_seed(self._seed, "pass rate", draw)).random() < chance:
                yield draw

    def record(self, groups: Sequence[Group], step: int) -> None:
        """Learn from the batch that made step `step`."""
        if self._curriculum:
            self._curriculum.begin_step(step)
        for group in groups:
            solved = [episode.solved for episode in group.episodes if episode.reward is not None]
            if not solved:
                continue
            first = group.episodes[0]
            if self._draws_by_pass_rate:
                earlier_rate = self._pass_rates.get(first.kind, PRIOR_PASS_RATE)
                self._pass_rates[first.kind] = (earlier_rate + statistics.fmean(solved)) / 2
            if self._curriculum:
                self._curriculum.record(self._name_for_curriculum(first.task, first.kind), solved)

    def _is_for_this_island(self, draw: int) -> bool:
        """Return whether `draw` is this island's. Each block of draws is dealt out among the islands at random."""
        if not self._islands:
            return True
        return shuffle_in_blocks(draw, self._islands.count, self._seed, "islands") == self._islands.index

    def _compute_chance(self, draw: int) -> float:
        if not (self._task_weights or self._curriculum or self._draws_by_pass_rate):
            return 1
        task_id = self._tasks.task_id_of_draw(draw, self._seed)
        if self._curriculum and self._curriculum.is_retired(task_id):  # a fixed task, which need not be read
            return 0
        try:
            kind = self._tasks.draw(draw, self._seed).kind
        except ConfigError:
            return 1  # the worker skips it, or says why the run cannot go on
        if self._curriculum and self._curriculum.is_retired(self._name_for_curriculum(task_id, kind)):
            return 0
        chance = 1.0
        if self._task_weights:
            names = self._tasks.list_names(task_id, kind)
            weight = next((self._task_weights[name] for name in names if name in self._task_weights), 1)
            chance = weight / self._max_weight
        if self._draws_by_pass_rate:  # at a pass rate of a half, rewards are likeliest to differ
            rate = self._pass_rates.get(kind, PRIOR_PASS_RATE)
            chance *= max(MIN_DRAW_CHANCE, 4 * rate * (1 - rate))
        return chance

    def _name_for_curriculum(self, task_id: str, kind: str) -> str:
        family = self._tasks.find_family(task_id)
        return f"{family.name}/{kind}" if family else task_id
