"""What runs in a rank's process: it takes pickled calls from the training loop, and applies them to its learner."""

import logging
import os
import pickle
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from logging.handlers import BufferingHandler
from multiprocessing.connection import Connection
from typing import Any

import torch

from sandgym.errors import ConfigError, RunError, error_message
from sandgym.policy.models import load_model
from sandgym.trainer.config import TrainConfig
from sandgym.trainer.local_learner import LocalLearner
from sandgym.trainer.sharding.fsdp import ProcessGroup
from sandgym.trainer.sharding.model import ShardedPolicyModel
from sandgym.utils.malloc import release_freed_memory


@dataclass(frozen=True, kw_only=True)
class LearnerSpec:
    """All that a rank needs to build its learner."""

    config: TrainConfig
    model: str
    dtype: torch.dtype
    float32_head: bool
    temperature: float


@dataclass(frozen=True)
class RankReply:
    """The outcome of one call on one rank."""

    result: Any
    error: ConfigError | RunError | OSError | None
    partially_updated: bool
    warnings: list[str]


class Rank:
    """Holds one rank's learner."""

    learner: LocalLearner

    def __init__(self) -> None:
        self._warnings = BufferingHandler(capacity=1000)
        self._warnings.setLevel(logging.WARNING)
        logging.getLogger("sandgym").addHandler(self._warnings)

    def start(self, spec: LearnerSpec, index: int, rendezvous: str, device: torch.device) -> None:
        """Join the other ranks, and load this one's part of the model."""
        config = spec.config
        ranks = ProcessGroup(index, config.learner.ranks, rendezvous, device, config.learner.rank_timeout)
        load_whole = partial(
            load_model, spec.model, spec.dtype, device, float32_head=spec.float32_head, stays_on_cpu=True
        )
        weights = ShardedPolicyModel(load_whole, config.learner.lora, config.seed, ranks)
        self.learner = LocalLearner(weights, config, spec.temperature)
        release_freed_memory()

    def call(self, payload: bytes) -> bytes:
        """Apply a pickled function to this object, and return a pickled `RankReply`."""
        result = None
        failure: ConfigError | RunError | OSError | None = None
        try:
            function: Callable[[Rank], Any] = pickle.loads(payload)
            result = function(self)
        except (ConfigError, RunError, OSError) as error:
            failure = error
        except Exception as error:
            traceback.print_exc()
            failure = RunError(f"{error_message(error):.1000}")
        warnings = [record.getMessage() for record in self._warnings.buffer]
        self._warnings.flush()
        is_partial = hasattr(self, "learner") and self.learner.partially_updated
        return pickle.dumps(RankReply(result, failure, is_partial, warnings))


def serve(descriptor: int) -> None:
    """Answer calls on the connection at `descriptor`, and exit when stdin closes, even in mid-collective."""

    def exit_with_owner() -> None:
        sys.stdin.buffer.read()
        os._exit(0)

    threading.Thread(target=exit_with_owner, daemon=True).start()
    rank = Rank()
    with Connection(descriptor) as connection:
        while True:
            connection.send_bytes(rank.call(connection.recv_bytes()))
