"""The embedded engine's KV cache: a fixed pool of slots, and attention over those that each new token may see."""

import numpy as np
import torch
from torch import Tensor

from sandgym.policy.attention.kernels import QUERY_BLOCK_SIZE, AttentionOptions, BlockedMask


class KVPool:
    """A `TreeAttention` that holds the keys and values of up to `capacity` tokens."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        self._capacity = capacity
        self._device = device
        self._buffers: dict[object, Tensor] = {}  # by layer and part, each [capacity, kv_heads, head_dim]
        self.start_pass([])

    def start_pass(self, paths: list[np.ndarray]) -> None:
        """Describe the next forward pass. Each token has a path: the slots of its prefix, and then its own."""
        self._paths = paths
        self._write_slots = torch.tensor([path[-1] for path in paths], dtype=torch.long, device=self._device)
        self._masks: dict[int | None, tuple[Tensor, BlockedMask]] = {}  # by window

    def attend(self, layer: object, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if options.window not in self._masks:
            self._masks[options.window] = self._build_mask(options.window, query.dtype)
        read_slots, mask = self._masks[options.window]
        keys = self._write_and_gather((layer, "keys"), key, read_slots)
        values = self._write_and_gather((layer, "values"), value, read_slots)
        return mask.attend(query, keys, values, options)

    def _write_and_gather(self, name: object, states: Tensor, read_slots: Tensor) -> Tensor:
        """Write `states` [1, kv_heads, tokens, head_dim] to a buffer, and return [1, kv_heads, keys, head_dim]."""
        by_token = states[0].transpose(0, 1)
        if name not in self._buffers:
            self._buffers[name] = by_token.new_empty(self._capacity, *by_token.shape[1:])
        buffer = self._buffers[name].index_copy_(0, self._write_slots, by_token)
        return buffer.index_select(0, read_slots).transpose(0, 1)[None]

    def _build_mask(self, window: int | None, dtype: torch.dtype) -> tuple[Tensor, BlockedMask]:
        """Return the slots [keys] that any token of this pass attends to, and a mask over them."""
        paths = [path[-window:] for path in self._paths] if window else self._paths
        is_read = np.zeros(self._capacity, bool)
        for path in paths:
            is_read[path] = True
        read_slots = is_read.nonzero()[0]
        column_by_slot = np.empty(read_slots[-1] + 1, np.int64)
        column_by_slot[read_slots] = np.arange(len(read_slots))
        visible = np.zeros((len(paths), len(read_slots)), bool)
        for row, path in enumerate(paths):
            visible[row, column_by_slot[path]] = True
        blocks = torch.from_numpy(visible).to(self._device).split(QUERY_BLOCK_SIZE)
        return torch.from_numpy(read_slots).to(self._device), BlockedMask(blocks, dtype)
