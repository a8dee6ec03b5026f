"""Which keys each token of a pack sees, as a rule and not as a matrix."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sandgym.trainer.forward.packing import Pack


@dataclass(frozen=True)
class TreeMask:
    """Key k is visible to the queries q with `first_query[k] <= q < stop_query[k]`, if it lies within their window.

    Queries are the pack's own tokens. Keys are those of the prefix packs, and then its own.
    """

    first_query: Tensor  # [keys]
    stop_query: Tensor  # [keys]
    key_positions: Tensor  # [keys]
    oldest_positions: Tensor  # [queries]: where each one's window begins

    @staticmethod
    def from_pack(packed: Pack, window: int | None, device: torch.device) -> "TreeMask":
        """Describe the mask of `packed`, for layers with the sliding `window`."""
        count = len(packed.ids)

        def to_tensor(values: list[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.int32, device=device)

        return TreeMask(
            first_query=to_tensor([0] * packed.start + list(range(count))),
            stop_query=to_tensor([count] * packed.start + packed.ends),
            key_positions=to_tensor([*range(packed.start), *packed.positions]),
            oldest_positions=to_tensor([position - window + 1 if window else 0 for position in packed.positions]),
        )

    @property
    def key_count(self) -> int:
        return len(self.key_positions)

    def is_visible(self, query: Tensor, key: Tensor) -> Tensor:
        """Apply the rule to indices of queries and of keys, which broadcast."""
        is_ancestor = (self.first_query[key] <= query) & (query < self.stop_query[key])
        return is_ancestor & (self.key_positions[key] >= self.oldest_positions[query])
