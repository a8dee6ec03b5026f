"""Stacking transformers' caches of single sequences into one batch, and taking them apart again."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

KV_ATTRIBUTES = "keys", "values"  # each [batch, kv_heads, tokens, head_dim]; other states do not grow with the tokens


def stack_caches(caches: Sequence[Any], length: int) -> Any:
    """Make one cache of several. Keys and values are padded on the left to `length`, and recurrent states joined."""

    def stack(name: str, tensors: list[Tensor]) -> Tensor:
        if name in KV_ATTRIBUTES:
            tensors = [pad(tensor, (0, 0, length - tensor.shape[2], 0)) for tensor in tensors]
        return torch.cat(tensors)

    return _combine_caches(caches, stack, length)


def take_cache(batch: Any, row: int, length: int) -> Any:
    """Copy one sequence of `length` tokens out of a stacked cache."""

    def take(name: str, tensors: list[Tensor]) -> Tensor:
        states = tensors[0][row : row + 1]
        return (states[:, :, -length:] if name in KV_ATTRIBUTES else states).clone()

    return _combine_caches([batch], take, length)


def _combine_caches(caches: Sequence[Any], combine: Callable[[str, list[Tensor]], Tensor], length: int) -> Any:
    """Copy the first cache, with each batched tensor replaced by a combination of all the caches' tensors."""

    def combine_values(name: str, values: list[Any]) -> Any:
        first = values[0]
        if name.startswith("cumulative_length"):  # a layer's own count of its tokens
            return first.new_tensor(length) if isinstance(first, Tensor) else length
        if isinstance(first, dict):
            return {key: combine_values(name, [value[key] for value in values]) for key in first}
        if isinstance(first, Tensor) and first.dim() > 1:
            return combine(name, values)
        return copy.deepcopy(first)

    combined = copy.copy(caches[0])
    combined.layers = []
    for layers in zip(*(cache.layers for cache in caches), strict=True):
        layer = copy.copy(layers[0])
        for name in vars(layer):
            setattr(layer, name, combine_values(name, [getattr(source, name) for source in layers]))
        combined.layers.append(layer)
    return combined
