"""The training loop's side of a sharded learner: each call runs on all ranks, and the first one's result counts.

Every rank gets the whole batch, and computes its own share of the packs. Files are written by the first rank, and
read by all, so on several machines they must be on a shared file system.
"""

import logging
import pickle
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from operator import methodcaller
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import cloudpickle
from torch import Tensor

from sandgym.errors import ConfigError, RunError
from sandgym.records import Group
from sandgym.trainer.algorithms.base import Algorithm
from sandgym.trainer.learner import GapCheck
from sandgym.trainer.local_learner import LocalLearner
from sandgym.trainer.sharding.processes import RankGroup
from sandgym.trainer.sharding.rank import LearnerSpec, RankReply

log = logging.getLogger(__name__)

T = TypeVar("T")

GRACE_SECONDS = 10  # after one rank has failed, for the others to fail in the same way


class ShardedLearner:
    """Implements `Learner` on a group of ranks. If one of them is lost, all are ended, and so are their weights."""

    def __init__(self, group: RankGroup, spec: LearnerSpec) -> None:
        self.weights = _ShardedWeights(self)
        self.partially_updated = False
        self._processes = group.processes
        self._one_call_at_a_time = threading.Lock()  # or ranks could take two calls in different orders
        self._failure = ""
        starts = [
            methodcaller("start", spec, index, group.rendezvous, process.device)
            for index, process in enumerate(self._processes)
        ]
        try:
            payloads = [cloudpickle.dumps(start) for start in starts]
        except Exception as error:  # pickling can raise anything
            raise ConfigError(f"learner.ranks: an object in the config cannot be sent to them: {error}") from error
        self._send(payloads)

    def run(self, function: Callable[[LocalLearner], T]) -> list[T]:
        """Apply `function` to each rank's learner, and list the results."""
        payload = cloudpickle.dumps(lambda rank: function(rank.learner))
        return self._send([payload] * len(self._processes))

    def update(
        self,
        groups: Sequence[Group],
        algorithm: Algorithm,
        version: int,
        lr: float,
        check_gap: GapCheck,
        audit: Path | None = None,
    ) -> dict[str, float]:
        path = audit and audit.absolute()
        algorithm = type(algorithm)(algorithm.config.copy_for_ranks())
        return self.run(lambda learner: learner.update(groups, algorithm, version, lr, check_gap, path))[0]

    def check_memory(self, context: int) -> None:
        self.run(lambda learner: learner.check_memory(context))

    def reset_optimizer(self) -> None:
        self.run(LocalLearner.reset_optimizer)

    def list_parameters(self) -> dict[str, int]:
        return self.run(LocalLearner.list_parameters)[0]

    def read_parameters(self, names: Sequence[str]) -> dict[str, Tensor]:
        return self.run(lambda learner: learner.read_parameters(names))[0]

    def write_parameters(self, values: Mapping[str, Tensor]) -> None:
        self.run(lambda learner: learner.write_parameters(values))

    def save(self, folder: Path, *, merge_adapter: bool) -> None:
        path = folder.absolute()
        self.run(lambda learner: learner.save(path, merge_adapter=merge_adapter))

    def load(self, folder: Path, parts: Collection[str]) -> None:
        path = folder.absolute()
        self.run(lambda learner: learner.load(path, parts))

    def _send(self, payloads: Sequence[bytes]) -> list[Any]:
        """Send each rank its call, and list the results. An error that all ranks share is raised, and they live on."""
        with self._one_call_at_a_time:
            if self._failure:
                raise RunError(self._failure)
            calls = [process.submit(payload) for process, payload in zip(self._processes, payloads, strict=True)]
            replies = self._wait_for_replies(calls)
            errors = {repr(reply.error) if reply else None for reply in replies}
            if None in errors or len(errors) > 1:  # they are no longer in step
                self._kill_ranks_and_raise(calls, replies)
            first = replies[0]
            assert first
            self.partially_updated = first.partially_updated
            for warning in first.warnings:
                log.warning(warning)
            if first.error:
                raise first.error
            return [reply.result for reply in replies if reply]

    def _wait_for_replies(self, calls: Sequence[Future[bytes]]) -> list[RankReply | None]:
        """Wait for all ranks, or after a failure only briefly. A rank that died, or is stuck, has None."""
        replies: dict[Future[bytes], RankReply | None] = {}
        while pending := [call for call in calls if call not in replies]:
            has_failure = any(reply is None or reply.error for reply in replies.values())
            done, _ = wait(pending, GRACE_SECONDS if has_failure else None, FIRST_COMPLETED)
            if not done:
                break
            replies |= {call: None if call.exception() else pickle.loads(call.result()) for call in done}
        return [replies.get(call) for call in calls]

    def _kill_ranks_and_raise(self, calls: Sequence[Future[bytes]], replies: Sequence[RankReply | None]) -> NoReturn:
        """Kill the ranks, and raise RunError. One that died comes first, as the others only report its absence."""
        deaths = []
        failures = []
        silences = []
        for index, (call, reply) in enumerate(zip(calls, replies, strict=True)):
            if not call.done():
                silences.append(f"rank {index} did not answer")
            elif call.exception():
                deaths.append(f"rank {index} died: {call.exception()!s:.600}")
            elif reply and reply.error:
                failures.append(f"rank {index} failed: {reply.error}")
        cause = deaths[0] if deaths else "; ".join(failures[:1] + silences[:1])
        self._failure = f"the learner's {cause}. --resume goes on from the last checkpoint"
        self.partially_updated = True
        for process in self._processes:
            process.kill()
        raise RunError(self._failure)


class _ShardedWeights:
    """Implements `Weights`. All ranks gather them, and the first one writes or returns them."""

    def __init__(self, learner: ShardedLearner) -> None:
        self._run = learner.run

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        yield from self._run(lambda learner: learner.weights.collect_tensors())[0].items()

    def checkpoint_tensors(self) -> dict[str, Tensor]:
        raise RunError("engine.sync: nccl sends from one process's GPU, and so cannot serve learner.ranks")

    def save(self, folder: Path) -> None:
        path = folder.absolute()
        self._run(lambda learner: learner.weights.save(path))

    def save_adapter(self, folder: Path) -> None:
        path = folder.absolute()
        self._run(lambda learner: learner.weights.save_adapter(path))

    def logits(self, rows: Sequence[Sequence[int]], count: int) -> Tensor:
        return self._run(lambda learner: learner.weights.logits(rows, count).cpu())[0]

    def measure_change(self) -> float:
        shares = self._run(lambda learner: learner.weights.measure_change())
        return sum(shares) / len(shares)
