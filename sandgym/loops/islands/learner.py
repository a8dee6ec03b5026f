"""An island as a `Learner`: each update ends with a merge, so the policy version that it makes is the merged one."""

import logging
import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from sandgym.errors import ConfigError, RunError, StoreError
from sandgym.loops.config import Config
from sandgym.loops.islands.exchange import Exchange, hash_tensors
from sandgym.loops.islands.merging import DecoupledMerging, Merger, StrictAveraging
from sandgym.loops.resume import MUTABLE_KEYS, list_settings
from sandgym.records import Group
from sandgym.runs.checkpoint_store import BEST
from sandgym.trainer.algorithms.base import Algorithm
from sandgym.trainer.learner import GapCheck, Learner

log = logging.getLogger(__name__)

# All islands must agree on these, though a resume may change them. In the other `MUTABLE_KEYS` they may differ.
SHARED_KEYS = (
    "steps", "dtype", "float32_head", "max_refills", "curriculum", "sft_lr", "ppo.value_lr", "learner.lr",
    "learner.warmup_steps", "learner.decay_steps", "learner.final_lr_ratio", "learner.max_grad_norm",
)  # fmt: skip
# They may also differ in these. The model and the tasks are compared by their digests.
OWN_KEYS = "model", "restore", "eval", "islands.index"


class IslandLearner:
    """Wraps a learner, and merges its weights with the other islands' after each update. Implements `Learner`."""

    def __init__(self, learner: Learner, config: Config, is_cancelled: Callable[[], bool]) -> None:
        assert config.islands
        self.weights = learner.weights
        self.last_safe_step: Callable[[], float] = lambda: math.inf
        """Gives the step of the newest checkpoint that would outlast this machine, if they are uploaded."""
        self._learner = learner
        self._config = config
        self._exchange = Exchange(config.islands, is_cancelled)
        self._merger: Merger = StrictAveraging(learner, self._exchange)
        if config.islands.sync == "decoupled":
            self._merger = DecoupledMerging(learner, self._exchange, config.islands, config.steps)
        self._is_unmerged = False
        self._rounds_by_checkpoint: dict[int, int] = {}  # by step

    @property
    def partially_updated(self) -> bool:
        return self._is_unmerged or self._learner.partially_updated

    def join(self, step: int, tasks_digest: str, *, resume: bool, has_checkpoint: bool) -> None:
        """Check this island against the others, and begin at `step`. With a checkpoint of its own, it has joined."""
        self._merger.start(step)
        try:
            if has_checkpoint:
                self._exchange.check_joined()
            else:
                identity = {"the model's weights": hash_tensors(self.weights.tensors()), "the tasks": tasks_digest}
                self._exchange.join(identity | _list_shared_settings(self._config), may_rejoin=resume)
            self._exchange.check_rounds_kept(self._merger.rounds)
        except StoreError as error:
            raise ConfigError(f"islands.store: {error}") from error

    def warn_if_unmerged(self) -> None:
        """Say so if the run has ended with weights that are this island's alone."""
        if not self._merger.has_shared_weights:
            log.warning("this island stopped before its last step, so its final model is not the mean of all islands'")

    def note_checkpoint(self, folder: Path, step: int) -> None:
        """Note that the run has saved `step`, and so will not need the rounds before it again."""
        if folder.name != BEST:  # a resume does not start from that
            self._rounds_by_checkpoint[step] = self._merger.rounds

    def update(
        self,
        groups: Sequence[Group],
        algorithm: Algorithm,
        version: int,
        lr: float,
        check_gap: GapCheck,
        audit: Path | None = None,
    ) -> dict[str, float]:
        self._merger.check_others()
        metrics = self._learner.update(groups, algorithm, version, lr, check_gap, audit)
        started = time.monotonic()
        self._is_unmerged = True
        try:
            self._exchange.report(version + 1, self._find_first_needed_round())
            self._merger.merge(version + 1)
        except RunError:
            with suppress(RunError):
                self._is_unmerged = not self._merger.undo_step()
            raise
        self._is_unmerged = False
        return metrics | {"merges": self._merger.rounds, "merge_seconds": time.monotonic() - started}

    def check_memory(self, context: int) -> None:
        self._learner.check_memory(context)

    def reset_optimizer(self) -> None:
        self._learner.reset_optimizer()

    def list_parameters(self) -> dict[str, int]:
        return self._learner.list_parameters()

    def read_parameters(self, names: Sequence[str]) -> dict[str, Tensor]:
        return self._learner.read_parameters(names)

    def write_parameters(self, values: Mapping[str, Tensor]) -> None:
        self._learner.write_parameters(values)

    def save(self, folder: Path, *, merge_adapter: bool) -> None:
        self._learner.save(folder, merge_adapter=merge_adapter)
        self._merger.save(folder)

    def load(self, folder: Path, parts: Collection[str]) -> None:
        self._learner.load(folder, parts)
        if "islands" in parts:
            self._merger.load(folder)

    def _find_first_needed_round(self) -> int:
        """Return the round of the checkpoint before the newest safe one, which could yet be damaged."""
        safe = [rounds for step, rounds in self._rounds_by_checkpoint.items() if step <= self.last_safe_step()]
        return safe[-2] if len(safe) > 1 else 0


def _list_shared_settings(config: Config) -> dict[str, Any]:
    own = tuple(f"{key}." for key in (*MUTABLE_KEYS, *OWN_KEYS) if key not in SHARED_KEYS)
    return {key: value for key, value in list_settings(config).items() if not f"{key}.".startswith(own)}
