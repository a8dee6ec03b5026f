"""Grouped-query attention under a mask, with the soft caps and sinks that some models add.

Throughout, `query` and the result are [batch, heads, queries, head_dim], and `key` and `value` are
[batch, kv_heads, keys, head_dim].
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from sandgym.policy.precision import pick_matmul_dtype

QUERY_BLOCK_SIZE = 128
MAX_FLASH_HEAD_DIM = 256
MAX_FOLDED_QUERIES = 32


@dataclass(frozen=True)
class AttentionOptions:
    """How one layer attends."""

    scale: float | None = None
    window: int | None = None
    """A token sees only this many tokens, itself included. Whoever makes the mask applies it."""
    softcap: float | None = None
    """Scores become softcap * tanh(score / softcap), as in Gemma 2."""
    sinks: Tensor | None = None
    """[heads] logits that join the softmax and have no value, as in gpt-oss."""

    @property
    def changes_softmax(self) -> bool:
        """Whether the layer needs more than `scaled_dot_product_attention` offers."""
        return self.softcap is not None or self.sinks is not None


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Turn a boolean mask into one that is added to the scores of a model in `dtype`."""
    dtype = pick_matmul_dtype(dtype, visible.device)
    mask = torch.zeros(visible.shape, dtype=dtype, device=visible.device)
    return mask.masked_fill_(~visible, torch.finfo(dtype).min)


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: AttentionOptions) -> Tensor:
    """Compute attention under an additive [batch, 1, queries, keys] mask. With none, it is causal."""
    has_few_queries = query.shape[2] <= MAX_FOLDED_QUERIES
    if query.is_cpu and has_few_queries and mask is not None and not options.changes_softmax:
        return _attend_with_folded_heads(query, key, value, mask, options.scale)

    output_dtype = query.dtype
    dtype = pick_matmul_dtype(output_dtype, query.device)
    if dtype != output_dtype:
        return attend(query.to(dtype), key.to(dtype), value.to(dtype), mask, options).to(output_dtype)

    # On CUDA, grouped queries that flash attention cannot take would go to a kernel that stores every score.
    if options.changes_softmax or (query.is_cuda and not _fits_flash_attention(query, mask)):
        repeats = query.shape[1] // key.shape[1]
        key = key.repeat_interleave(repeats, 1)
        value = value.repeat_interleave(repeats, 1)
    if options.changes_softmax:
        return _attend_eagerly(query, key, value, mask, options)
    is_causal = mask is None and query.shape[2] > 1
    is_grouped = query.shape[1] != key.shape[1]
    return scaled_dot_product_attention(
        query, key, value, mask, is_causal=is_causal, scale=options.scale, enable_gqa=is_grouped
    )


def _attend_with_folded_heads(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """Treat the heads that share keys as more queries of one head, in float32.

    With few queries, a CPU spends its time on reading and packing each head's keys. This reads them once.
    """
    batch, heads, queries, head_dim = query.shape
    kv_heads = key.shape[1]
    folded = query.reshape(batch, kv_heads, -1, head_dim).float()
    mask = mask.float().repeat(1, 1, heads // kv_heads, 1)
    output = scaled_dot_product_attention(folded, key.float(), value.float(), mask, scale=scale)
    return output.reshape(batch, heads, queries, -1).to(query.dtype)


def _fits_flash_attention(query: Tensor, mask: Tensor | None) -> bool:
    has_kernel = torch.cuda.get_device_capability(query.device) >= (8, 0) and query.shape[-1] <= MAX_FLASH_HEAD_DIM
    return has_kernel and mask is None and query.dtype != torch.float32


def _attend_eagerly(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: AttentionOptions
) -> Tensor:
    keys = key.shape[2]
    if mask is None:
        visible = torch.ones(query.shape[2], keys, dtype=torch.bool, device=query.device)
        mask = additive_mask(visible.tril() if query.shape[2] > 1 else visible, query.dtype)
    scores = (query @ key.mT).float() * (options.scale or query.shape[-1] ** -0.5)  # [batch, heads, queries, keys]
    if options.softcap is not None:
        scores = options.softcap * torch.tanh(scores / options.softcap)
    scores = scores + mask
    if options.sinks is not None:
        sinks = options.sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:-1], 1)
        scores = torch.cat([scores, sinks], -1)
    return scores.softmax(-1)[..., :keys].to(value.dtype) @ value


class BlockedMask:
    """A mask that is kept in blocks of queries, each over only the keys that it can see.

    A tree hides most keys from most queries, so this saves most of the work.
    """

    def __init__(self, blocks: Iterable[Tensor], dtype: torch.dtype) -> None:
        """Each of `blocks` is a boolean [block, keys] mask. `dtype` is the model's."""
        self._blocks: list[tuple[slice | Tensor, Tensor]] = []
        for visible in blocks:
            indices = visible.any(0).nonzero()[:, 0]
            span = slice(int(indices[0]), int(indices[-1]) + 1)
            keys = span if span.stop - span.start == len(indices) else indices  # a slice copies nothing
            self._blocks.append((keys, additive_mask(visible[None, None, :, keys], dtype)))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """Compute attention under this mask."""
        queries = query.split([mask.shape[2] for _, mask in self._blocks], 2)
        outputs = [
            attend(block, key[:, :, keys], value[:, :, keys], mask, options)
            for block, (keys, mask) in zip(queries, self._blocks, strict=True)
        ]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 2)
