"""The `Learner` protocol: all that the training loop sees of the weights and their optimizer."""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from sandgym.records import Group
from sandgym.trainer.algorithms.base import Algorithm

if TYPE_CHECKING:
    from torch import Tensor

    from sandgym.policy.weight_sync import Weights

GapCheck = Callable[[list[float]], float]
"""Takes each on-policy token's log-prob gap between sampler and learner. Returns the gap to log, or raises."""


class Learner(Protocol):
    """Holds the weights, and updates them. Its methods block, so the loop calls them on a thread."""

    @property
    def weights(self) -> "Weights":
        """The current weights, for a sampler."""

    @property
    def partially_updated(self) -> bool:
        """Whether the last update failed after some of its mini-batches, so that the weights belong to no step."""

    def update(
        self,
        groups: Sequence[Group],
        algorithm: Algorithm,
        version: int,
        lr: float,
        check_gap: GapCheck,
        audit: Path | None = None,
    ) -> dict[str, float]:
        """Train the weights of policy version `version` on one batch, and return the metrics.

        If `check_gap` raises, no weight has moved. `grad_norm` is missing if no gradient was finite. With `audit`, the
        first mini-batch's gradient is written there.
        """

    def check_memory(self, context: int) -> None:
        """Try the largest passes that episodes of `context` tokens can bring. Raises ConfigError if they do not fit."""

    def reset_optimizer(self) -> None:
        """Forget the optimizer's moments."""

    def list_parameters(self) -> dict[str, int]:
        """List the name and the size of each trained tensor."""

    def read_parameters(self, names: Sequence[str]) -> "dict[str, Tensor]":
        """Copy the float32 values of trained tensors to the CPU."""

    def write_parameters(self, values: "Mapping[str, Tensor]") -> None:
        """Give trained tensors new values. The optimizer's moments stay."""

    def save(self, folder: Path, *, merge_adapter: bool) -> None:
        """Write the weights and the optimizer's state into `folder`. Under LoRA, the whole model is optional."""

    def load(self, folder: Path, parts: Collection[str]) -> None:
        """Read those of `policy`, `critic`, `optimizer` and `random` that are in `parts` from a checkpoint."""
