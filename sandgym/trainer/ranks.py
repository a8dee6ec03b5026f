"""The processes that train one model together, as one of them sees it. By default there is only that one."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


class Ranks:
    """A single rank. With several, all must call each method together, except `local` and `split_like`."""

    index = 0
    count = 1

    @property
    def is_first(self) -> bool:
        """Whether this is the rank that writes files."""
        return self.index == 0

    def sum(self, tensor: Tensor) -> Tensor:
        """Add up a plain tensor over the ranks, in place."""
        return tensor

    def collect(self, value: T) -> list[T]:
        """List each rank's `value`."""
        return [value]

    def local(self, tensor: Tensor) -> Tensor:
        """Return this rank's part of a tensor that may be sharded."""
        return tensor

    def gather(self, tensor: Tensor) -> Tensor:
        """Return the whole of a tensor that may be sharded."""
        return tensor

    def split_like(self, whole: Tensor, parameter: Tensor) -> Tensor:
        """Copy `whole` to the device of `parameter`, sharded as that is. A scalar stays whole."""
        return whole.to(parameter.device, copy=True)

    def compute_norm(self, gradients: Sequence[Tensor]) -> float:
        """Compute the L2 norm of all of `gradients`."""
        return torch.nn.utils.get_total_norm(gradients, foreach=True).item()

    def gather_on_first(self, tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
        """Put whole `tensors` on the first rank's CPU. The others get an empty dict, and hold one at a time."""
        wholes = ((name, self.gather(tensor.detach())) for name, tensor in tensors)
        return {name: whole.cpu() for name, whole in wholes if self.is_first}
