"""The embedded engine's KV cache: a fixed pool of slots, and attention over those that each new token may see."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sandgym.policy.attention.kernels import AttentionOptions, additive_mask, attend
from sandgym.policy.engines.embedded.query_blocks import split_into_blocks


class _Block(NamedTuple):
    """Some of a pass's tokens, and what they attend to."""

    rows: Tensor  # [queries], in the pass
    slots: Tensor  # [keys]
    mask: Tensor  # [1, 1, queries, keys]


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
        self._write_slots = self._to_tensor([path[-1] for path in paths])
        self._blocks: dict[int | None, list[_Block]] = {}  # by window

    def attend(self, layer: object, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if options.window not in self._blocks:
            self._blocks[options.window] = self._make_blocks(options.window, query.dtype)
        keys = self._write((layer, "keys"), key)
        values = self._write((layer, "values"), value)
        output = query.new_empty(*query.shape[:-1], value.shape[-1])
        for rows, slots, mask in self._blocks[options.window]:
            attended = attend(query.index_select(2, rows), _read(keys, slots), _read(values, slots), mask, options)
            output.index_copy_(2, rows, attended)
        return output

    def _write(self, name: object, states: Tensor) -> Tensor:
        """Write `states` [1, kv_heads, tokens, head_dim] to a buffer, and return the buffer."""
        by_token = states[0].transpose(0, 1)
        if name not in self._buffers:
            self._buffers[name] = by_token.new_empty(self._capacity, *by_token.shape[1:])
        return self._buffers[name].index_copy_(0, self._write_slots, by_token)

    def _make_blocks(self, window: int | None, dtype: torch.dtype) -> list[_Block]:
        rows = sorted(range(len(self._paths)), key=lambda row: self._paths[row].tobytes())  # by prefix
        paths = [self._paths[row][-window:] if window else self._paths[row] for row in rows]
        blocks = []
        for span in split_into_blocks(paths, self._capacity, self._device.type):
            slots, visible = self._make_mask(paths[span])
            mask = additive_mask(torch.from_numpy(visible).to(self._device), dtype)
            blocks.append(_Block(self._to_tensor(rows[span]), self._to_tensor(slots), mask[None, None]))
        return blocks

    def _make_mask(self, paths: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Return the slots [keys] that are on any of `paths`, and whether each [path, key] is visible."""
        is_read = np.zeros(self._capacity, bool)
        for path in paths:
            is_read[path] = True
        slots = is_read.nonzero()[0]
        column_by_slot = np.empty(slots[-1] + 1, np.int64)
        column_by_slot[slots] = np.arange(len(slots))
        visible = np.zeros((len(paths), len(slots)), bool)
        for row, path in enumerate(paths):
            visible[row, column_by_slot[path]] = True
        return slots, visible

    def _to_tensor(self, indices: list[int] | np.ndarray) -> Tensor:
        return torch.as_tensor(indices, dtype=torch.long, device=self._device)


def _read(buffer: Tensor, slots: Tensor) -> Tensor:
    """Gather `slots` of a buffer, as [1, kv_heads, keys, head_dim]."""
    return buffer.index_select(0, slots).transpose(0, 1)[None]
