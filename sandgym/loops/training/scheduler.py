"""The rollout scheduler: which groups start when, and which of them make up each batch.

Batch b updates policy version b. A group that starts on version v must join batch v + `max_staleness` at the latest,
which is its deadline. With one group a batch and `max_staleness: 1`:

    sampler's version   draws started     batch   takes
    0                   0, 1 (deadline 1) 0       1, which finished first
    1                   2 (deadline 2)    1       0, which is waited for even if 2 is ready
    2                   3 (deadline 3)    2       2

Stragglers are waited for and never dropped, because dropping them would drop the long episodes. With
`max_staleness: 0` nothing starts before the next weights, which is synchronous training.
"""

import asyncio
from dataclasses import dataclass, field
from itertools import islice
from typing import Self

from sandgym.envs.datasets.taskset import TaskSet
from sandgym.errors import RunError
from sandgym.loops.config import Config
from sandgym.loops.rollout.worker import GroupRequest, RolloutWorker
from sandgym.loops.training.draw_filter import DrawFilter
from sandgym.records import Group
from sandgym.runs.checkpoints import Cursor


@dataclass
class _InFlightGroup:
    """A group that has started and is not in a batch yet. `group` is set when it finishes."""

    deadline: int
    skips_before: int  # how many broken draws in a row it takes the place of
    rollout: asyncio.Task[None] = field(init=False)
    group: Group | None = None
    is_trainable: bool = False


class RolloutScheduler:
    """Keeps a worker busy within the staleness bound, and consumes each task draw exactly once.

    A group with nothing to train on is replaced by another draw, up to `max_refills` times a batch.
    """

    def __init__(self, config: Config, tasks: TaskSet, worker: RolloutWorker, step: int, cursor: Cursor) -> None:
        self._config = config
        self._algorithm = config.make_algorithm()
        self._tasks = tasks
        self._worker = worker
        self.draw_filter = DrawFilter(config, tasks, cursor)

        self._tasks_digest = cursor.tasks
        self._next_draw = cursor.next
        self._draws_to_repeat = list(cursor.in_flight)  # they were in flight when the checkpoint was saved
        self._sampler_version = step
        self._batch_version = step  # the version that the next batch will update
        self._in_flight: dict[int, _InFlightGroup] = {}  # by draw
        self._last_batch: dict[int, Group] = {}
        self._skip_streaks: list[int] = []  # of the skipped draws that have not been replaced yet
        self._skipped_draws = 0
        self._next_prefetch = 0

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        rollouts = [entry.rollout for entry in self._in_flight.values()]
        for rollout in rollouts:
            rollout.cancel()
        await asyncio.gather(*rollouts, return_exceptions=True)

    @property
    def cursor(self) -> Cursor:
        """Which draws are consumed, for a checkpoint."""
        unconsumed = tuple(sorted([*self._draws_to_repeat, *self._in_flight, *self._last_batch]))
        return self.draw_filter.add_state(Cursor(self._tasks_digest, self._next_draw, unconsumed))

    def set_sampler_version(self, version: int) -> None:
        """Note that the sampler has policy version `version`, and start the groups that this allows."""
        self._sampler_version = version
        self._start_groups()

    async def next_batch(self) -> list[Group]:
        """Wait for the next batch. It is in the order of its draws, and includes groups with nothing to train on."""
        while True:
            for entry in self._in_flight.values():
                if entry.rollout.done():
                    entry.rollout.result()  # raises if the rollout failed
            draws = self._choose_batch()
            if draws:
                break
            running = [entry.rollout for entry in self._in_flight.values() if not entry.rollout.done()]
            await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)

        self._last_batch = {}
        for draw in draws:
            group = self._in_flight.pop(draw).group
            assert group
            self._last_batch[draw] = group
        self._batch_version += 1
        self._start_groups()
        self._prestart_next_batch()
        return list(self._last_batch.values())

    def take_skipped_count(self) -> int:
        """Return how many broken draws were skipped since the last call."""
        count = self._skipped_draws
        self._skipped_draws = 0
        return count

    def mark_batch_consumed(self) -> None:
        """Note that the last batch is in the weights. Until then, a checkpoint counts it as in flight."""
        self.draw_filter.record(list(self._last_batch.values()), self._batch_version)
        self._last_batch = {}

    def _choose_batch(self) -> list[int]:
        """Choose the draws of the next batch, or none if it must wait for more groups."""
        in_flight = self._in_flight
        chosen = [draw for draw, entry in in_flight.items() if entry.deadline <= self._batch_version]
        if not all(in_flight[draw].group for draw in chosen):
            return []
        finished_early = [
            draw for draw, entry in in_flight.items() if entry.group and entry.deadline > self._batch_version
        ]
        wanted = self._config.groups_per_batch
        max_groups = wanted + self._config.max_refills
        while sum(in_flight[draw].is_trainable for draw in chosen) < wanted and len(chosen) < max_groups:
            if not finished_early:
                return []
            chosen.append(finished_early.pop(0))
        return sorted(chosen)

    def _start_groups(self) -> None:
        """Start enough groups to fill every batch that the sampler's version is fresh enough for."""
        config = self._config
        deadline = min(self._sampler_version + config.max_staleness, config.steps - 1)
        open_batches = deadline - self._batch_version + 1
        if open_batches <= 0:
            return
        untrainable = sum(1 for entry in self._in_flight.values() if entry.group and not entry.is_trainable)
        wanted = open_batches * config.groups_per_batch + min(untrainable, config.max_refills)
        while len(self._in_flight) < wanted:
            draw = self._draw()
            request = GroupRequest(self._tasks.task_id_of_draw(draw, config.seed), "train", draw, self._sampler_version)
            entry = _InFlightGroup(deadline, self._skip_streaks.pop() if self._skip_streaks else 0)
            entry.rollout = asyncio.create_task(self._roll_out(entry, request))
            self._in_flight[draw] = entry
        if deadline < config.steps - 1:
            self._prefetch_next_batch()

    def _prefetch_next_batch(self) -> None:
        """Have the worker get the images of the draws that come after those in flight."""
        for draw in self._list_upcoming_draws():
            if draw >= self._next_prefetch:
                self._worker.prefetch(self._tasks.task_id_of_draw(draw, self._config.seed))
                self._next_prefetch = draw + 1

    def _prestart_next_batch(self) -> None:
        """Have the worker start, during the update, the sandboxes of the groups that the next weights will allow."""
        config = self._config
        if self._batch_version + config.max_staleness < config.steps:
            draws = [*self._draws_to_repeat, *self._list_upcoming_draws()]
            task_ids = [self._tasks.task_id_of_draw(draw, config.seed) for draw in draws[: config.groups_per_batch]]
            self._worker.prestart(task_ids, self._batch_version)

    def _list_upcoming_draws(self) -> list[int]:
        return list(islice(self.draw_filter.list_kept(self._next_draw), self._config.groups_per_batch))

    async def _roll_out(self, entry: _InFlightGroup, request: GroupRequest) -> None:
        group = await self._worker.run_group(request)
        if group.episodes:
            entry.group = group
            entry.is_trainable = bool(self._algorithm.select_episodes(group))
        else:
            self._skip_draw(request.draw)
        self._start_groups()

    def _skip_draw(self, draw: int) -> None:
        """Count a broken draw as consumed. Another takes its place, and that is no refill."""
        # Counted for each place in the batch, as broken draws end at once and good ones take their time.
        streak = self._in_flight[draw].skips_before + 1
        if streak >= self._config.max_aborts:
            raise RunError(f"{streak} draws in a row gave no usable task")
        self._skip_streaks.append(streak)
        self._skipped_draws += 1
        del self._in_flight[draw]

    def _draw(self) -> int:
        """Take the number of the next draw to roll out."""
        if self._draws_to_repeat:
            return self._draws_to_repeat.pop(0)
        draw = self.draw_filter.find_next(self._next_draw)
        self._next_draw = draw + 1
        return draw
