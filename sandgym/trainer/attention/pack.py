"""The attention of one pack: over its own tree, and over the prefix packs before it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sandgym.policy.attention.kernels import QUERY_BLOCK_SIZE, AttentionOptions, BlockedMask, attend
from sandgym.trainer.attention.flex import FlexMask
from sandgym.trainer.attention.tree_mask import TreeMask
from sandgym.trainer.forward.packing import Pack

MIN_FLEX_KEYS = 512  # under this, a mask takes no memory to speak of, and is not worth compiling a kernel for


class PackAttention:
    """A `TreeAttention` for the learner.

    A prefix pack keeps each layer's keys and values. Later packs attend to detached copies, so that each can run its
    own backward pass, and their gradients add up there. `take_gradients` then hands those to the prefix's graph.
    """

    def __init__(self, packed: Pack, prefixes: Sequence["PackAttention"]) -> None:
        self._pack = packed
        self._prefixes = tuple(prefixes)
        self._masks: dict[int | None, BlockedMask | FlexMask] = {}  # by window
        # By layer: its keys and values, and their detached copies.
        self._states: dict[object, tuple[Tensor, Tensor]] = {}
        self.detached_states: dict[object, list[Tensor]] = {}

    def attend(self, layer: object, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if self._pack.is_prefix and layer not in self.detached_states:  # a checkpointed layer runs twice
            self._states[layer] = key, value
            self.detached_states[layer] = [part.detach().requires_grad_(part.requires_grad) for part in (key, value)]
        if self._prefixes:
            earlier = [prefix.detached_states[layer] for prefix in self._prefixes]
            key = torch.cat([*(keys for keys, _ in earlier), key], 2)
            value = torch.cat([*(values for _, values in earlier), value], 2)

        fits_window = options.window is None or key.shape[2] <= options.window
        if self._pack.is_one_row and fits_window and not options.changes_softmax:
            return attend(query, key, value, None, options)
        if options.window not in self._masks:
            self._masks[options.window] = self._make_mask(options.window, query)
        return self._masks[options.window].attend(query, key, value, options)

    def take_gradients(self) -> list[tuple[Tensor, Tensor]]:
        """Pair this pack's keys and values with the gradients that later packs gave them, and let go of its graph."""
        pairs = [
            (original, copy.grad)
            for layer, originals in self._states.items()
            for original, copy in zip(originals, self.detached_states[layer], strict=True)
            if copy.grad is not None
        ]
        self._states.clear()  # the graph of a checkpointed pass refers to this object, so it would never be freed
        return pairs

    def _make_mask(self, window: int | None, query: Tensor) -> BlockedMask | FlexMask:
        mask = TreeMask.from_pack(self._pack, window, query.device)
        if query.is_cuda and mask.key_count >= MIN_FLEX_KEYS:
            return FlexMask(mask)
        keys = torch.arange(mask.key_count, device=query.device)
        blocks = keys[: len(self._pack.ids), None].split(QUERY_BLOCK_SIZE)
        return BlockedMask((mask.is_visible(queries, keys) for queries in blocks), query.dtype)
