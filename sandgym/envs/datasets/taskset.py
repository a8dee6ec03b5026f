"""A run's tasks: which are held out, and which one each training draw gives."""

import hashlib
import logging
import math
import random
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import count, islice
from typing import Literal, NamedTuple

from sandgym.envs.datasets.family import Family
from sandgym.envs.datasets.stored import FixedTask, LazyTasks, read_task
from sandgym.envs.task import Split, Task
from sandgym.errors import ConfigError

log = logging.getLogger(__name__)

# Weights are rounded to parts of this number. It has many divisors, so that simple ratios give a short cycle.
WEIGHT_RESOLUTION = 50_400
MAX_BROKEN_IN_A_ROW = 20
FAMILY_TRAINING_ID = re.compile(r"(.*)/train--?\d+-\d+")

SourceAmounts = list[tuple[float, int | None]]
"""The weight and the count of each source in a mix."""


@dataclass(frozen=True)
class WeightedSource:
    """The tasks of one source, and its weight in the mix. With `count`, only that many tasks are trained on."""

    fixed: tuple[FixedTask, ...] = ()
    families: tuple[Family, ...] = ()
    weight: float = 1
    count: int | None = None

    def task_id_of_draw(self, number: int, seed: int) -> str:
        """Return the id of this source's draw `number`.

        Draws go round-robin over one slot for each family and one for all the fixed tasks, which are shuffled anew
        for each epoch.
        """
        slot_count = len(self.families) + (1 if self.fixed else 0)
        index, slot = divmod(number % self.count if self.count else number, slot_count)
        if slot < len(self.families):
            return self.families[slot].make_task_id("train", index, seed)
        epoch, position = divmod(number // slot_count, len(self.fixed))
        return self.fixed[_make_permutation(len(self.fixed), f"{seed}-{epoch}")[position]].id


class _CycleDraw(NamedTuple):
    """One draw in the repeating cycle of sources: one of the `per_cycle` draws that `source` gets in it."""

    source: WeightedSource
    index_in_source: int
    per_cycle: int


@dataclass(frozen=True)
class TaskSet:
    """All of a run's tasks, as a weighted mix of sources.

    `held_out` is the share of fixed tasks that are kept for evaluation. With 0, they serve both splits. A task
    that names its own split keeps to it. With `skip_broken`, a list of a family's tasks passes over those that it
    fails to make.
    """

    sources: tuple[WeightedSource, ...]
    held_out: float = 0
    skip_broken: bool = False
    held_out_by: Literal["task", "repo"] = "task"
    source_paths: Mapping[str, str] = field(default_factory=dict)
    """Where each came from, by a fixed task's id or a family's name."""

    @property
    def fixed(self) -> LazyTasks:
        """The tasks that no family makes, in both splits."""
        return LazyTasks(task for source in self.sources for task in source.fixed)

    @property
    def families(self) -> list[Family]:
        """The families of all the sources."""
        return [family for source in self.sources for family in source.families]

    def list_split(self, split: Split, per_family: int, seed: int = 0, limit: int | None = None) -> LazyTasks:
        """Return a split's fixed tasks, and the first `per_family` tasks of each family.

        Where there is no family, `limit` caps the fixed tasks, to the same ones each time.
        """
        fixed = self._list_fixed(split)
        if limit and limit < len(fixed) and not self.families:
            log.info("using %d of the %d tasks in the %s split, as count asks", limit, len(fixed), split)
            fixed = _choose_tasks(fixed, limit)
        made = (task for family in self.families for task in islice(self._make_tasks(family, split, seed), per_family))
        return LazyTasks([*fixed, *made])

    def draw(self, number: int, seed: int) -> Task:
        """Return the task of training draw `number`."""
        task = self.find_for_training(self.task_id_of_draw(number, seed))
        assert task
        return task

    def task_id_of_draw(self, number: int, seed: int) -> str:
        """Return the task id of training draw `number`, without making the task. There is no last draw.

        Sources follow a fixed cycle, so they keep to their weights over any span of draws, and not just on average.
        """
        cycle_number, position = divmod(number, len(self._cycle))
        source, index_in_source, per_cycle = self._cycle[position]
        return source.task_id_of_draw(cycle_number * per_cycle + index_in_source, seed)

    def digest(self, seed: int, amounts: SourceAmounts | None = None) -> str:
        """Return a hash that changes when the training draws would. With `amounts`, it is that of another mix."""
        # Checkpoints store this hash, which is that of repr((seed, [(id, instructions), ...], amounts)).
        digest = hashlib.sha256(f"({seed!r}, [".encode())
        for index, task in enumerate(self.list_split("train", 8, seed)):
            entry = task.id, [step.instruction for step in task.steps]
            digest.update(f"{', ' if index else ''}{entry!r}".encode())
        amounts = amounts or [(source.weight, source.count) for source in self.sources]
        digest.update(f"], {amounts!r})".encode())
        return digest.hexdigest()[:16]

    def find_for_training(self, task_id: str) -> Task | None:
        """Return the training task with this id, or None. Held-out tasks are not found."""
        if family := self.find_family(task_id):
            seed, _, index = task_id.removeprefix(f"{family.name}/train-").rpartition("-")
            return family.task("train", int(index), int(seed))
        task = self._training_tasks_by_id.get(task_id)
        return read_task(task) if task else None

    def find_family(self, task_id: str) -> Family | None:
        """Return the family that makes the training task with this id, or None."""
        match = FAMILY_TRAINING_ID.fullmatch(task_id)
        return next((family for family in self.families if match and family.name == match[1]), None)

    def list_names(self, task_id: str, kind: str) -> list[str]:
        """List what a training task goes by, narrowest first: its id, its kind, any family, and its source's path."""
        match = FAMILY_TRAINING_ID.fullmatch(task_id)
        origin = match[1] if match and task_id not in self.source_paths else task_id
        return [task_id, kind, origin, self.source_paths.get(origin, origin)]

    @cached_property
    def draws_to_see_all(self) -> int:
        """A number of draws in a row that is sure to hold each fixed task, and a task of each family."""
        longest_epoch = max(
            math.ceil(len(self._cycle) / per_cycle) * (len(source.families) + 1) * max(1, len(source.fixed))
            for source, _, per_cycle in self._cycle
        )
        return 2 * longest_epoch

    def skip_past(self, draws: int) -> int:
        """Return a draw from which on no family repeats a task that the first `draws` of another mix could have had."""
        return max(
            math.ceil(draws * (len(source.families) + bool(source.fixed)) / per_cycle) * len(self._cycle)
            for source, _, per_cycle in self._cycle
        )

    def find(self, task_id: str) -> Task | None:
        """Return the task with this id from either split, or None."""
        if match := re.fullmatch(r"(.*)/eval-(\d+)", task_id):
            name, index = match.groups()
            for family in self.families:
                if family.name == name:
                    return family.task("eval", int(index))
        matches = (read_task(task) for task in self.fixed.entries if task.id == task_id)
        return self.find_for_training(task_id) or next(matches, None)

    def without(self, ids: Collection[str]) -> "TaskSet":
        """Return a copy that lacks the fixed tasks with these ids."""
        sources = [
            replace(source, fixed=tuple(task for task in source.fixed if task.id not in ids)) for source in self.sources
        ]
        return replace(self, sources=tuple(sources))

    def _make_tasks(self, family: Family, split: Split, seed: int) -> Iterator[Task]:
        broken_in_a_row = 0
        for index in count():
            try:
                yield family.task(split, index, seed)
                broken_in_a_row = 0
            except ConfigError as error:
                broken_in_a_row += 1
                if not self.skip_broken or broken_in_a_row >= MAX_BROKEN_IN_A_ROW:
                    raise
                log.warning("skipping %s", error)

    def _list_fixed(self, split: Split) -> list[FixedTask]:
        training_tasks = [task for source in self._training_sources for task in source.fixed]
        if split == "train":
            return training_tasks
        held_out = [task for task in self.fixed.entries if self._is_held_out(task)]
        in_both_splits = [] if self.held_out else [task for task in training_tasks if task.split is None]
        return [*in_both_splits, *held_out]

    def _is_held_out(self, task: FixedTask) -> bool:
        if task.split or not self.held_out:
            return task.split == "eval"
        if self.held_out_by == "task":
            return _hash_task(task, "held out") < self.held_out
        if not task.repo:
            raise ConfigError(f"held_out_by: {task.id} names no repository; only imported and mined rows do")
        # By the name alone, so that a fork, or another data set's copy, falls on the same side.
        return _hash_to_fraction(f"held out {task.repo.rpartition('/')[2].lower()}") < self.held_out

    @cached_property
    def _training_sources(self) -> list[WeightedSource]:
        """The sources with only their training tasks, leaving out those that have none."""
        sources = []
        for source in self.sources:
            fixed = [task for task in source.fixed if not self._is_held_out(task)]
            if source.count:
                fixed = _choose_tasks(fixed, source.count)
            if fixed or source.families:
                sources.append(replace(source, fixed=tuple(fixed)))
        return sources

    @cached_property
    def _training_tasks_by_id(self) -> dict[str, FixedTask]:
        return {task.id: task for source in self._training_sources for task in source.fixed}

    @cached_property
    def _cycle(self) -> list[_CycleDraw]:
        """One cycle of draws, with each source's spread evenly. Weights of 2 for A and 1 for B give A, B, A."""
        total_weight = sum(source.weight for source in self._training_sources)
        shares = [max(1, round(source.weight / total_weight * WEIGHT_RESOLUTION)) for source in self._training_sources]
        divisor = math.gcd(*shares)
        draws = []
        for source, share in zip(self._training_sources, shares, strict=True):
            per_cycle = share // divisor
            draws += [_CycleDraw(source, index, per_cycle) for index in range(per_cycle)]
        return sorted(draws, key=lambda draw: (draw.index_in_source + 0.5) / draw.per_cycle)


def _choose_tasks(tasks: Sequence[FixedTask], count: int) -> list[FixedTask]:
    """Choose `count` tasks by a hash of their ids, so that a larger count keeps those of a smaller one."""
    return sorted(tasks, key=lambda task: _hash_task(task, "count"))[:count]


def _hash_task(task: FixedTask, salt: str) -> float:
    """Hash the last part of a task's id to [0, 1), so that no seed, move or new task changes its split."""
    return _hash_to_fraction(f"{salt} {task.id.rpartition('/')[2]}")


def _hash_to_fraction(text: str) -> float:
    return int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:6]) / 2**48


@lru_cache(maxsize=16)
def _make_permutation(count: int, seed: str) -> list[int]:
    return random.Random(seed).sample(range(count), count)
