"""Attention under a tree mask, where most tokens cannot see most others."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

BLOCK = 128


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """From a [queries, keys] table of what may attend to what, the mask that every attention kernel takes."""
    mask = torch.zeros(visible.shape, dtype=dtype, device=visible.device)
    return mask.masked_fill_(~visible, torch.finfo(dtype).min)[None, None]


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None = None) -> Tensor:
    """All are [1, heads, tokens, width]. Several heads of `query` may share one of `key` and `value`."""
    if query.is_cuda:  # its kernel for masks takes no shared heads
        key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], 1) for part in (key, value))
        return scaled_dot_product_attention(query, key, value, mask, scale=scale)
    if query.shape[2] < 2 * BLOCK or mask.dtype == torch.bool:
        return scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
    parts = [
        scaled_dot_product_attention(
            queries, key.index_select(2, seen), value.index_select(2, seen), own, scale=scale, enable_gqa=True
        )
        for queries, (seen, own) in zip(query.split(BLOCK, 2), _blocks(mask), strict=True)
    ]
    return torch.cat(parts, 2)


@lru_cache(2)  # every layer asks, for the sampler's mask or the learner's
def _blocks(mask: Tensor) -> list[tuple[Tensor, Tensor]]:
    """For each block of queries, the keys that any of them sees, and its mask for just those."""
    blocks = mask.split(BLOCK, 2)
    seen = [(block > torch.finfo(mask.dtype).min).flatten(0, 2).any(0).nonzero()[:, 0] for block in blocks]
    return [(keys, block[..., keys]) for keys, block in zip(seen, blocks, strict=True)]


def _for_transformers(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    if mask is None or options.get("position_bias") is not None:
        return sdpa_attention_forward(module, query, key, value, mask, **options)  # type: ignore[no-any-return]
    return attend(query, key, value, mask, options.get("scaling")).transpose(1, 2).contiguous(), None


def use_tree_attention(model: Any) -> None:
    """On a CPU, where the model allows it. Transformers' own would copy keys and values for each query head."""
    if model.device.type == "cpu" and model.config._attn_implementation == "sdpa" and model._supports_attention_backend:
        AttentionInterface.register("sandgym_sdpa", _for_transformers)
        AttentionMaskInterface.register("sandgym_sdpa", sdpa_mask)
        model.set_attn_implementation("sandgym_sdpa")
