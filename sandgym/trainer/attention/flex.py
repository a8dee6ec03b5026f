"""Tree attention on a GPU, by FlexAttention: a fused kernel that skips the blocks which a mask hides."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.functional import pad

from sandgym.policy.attention.kernels import MAX_FLASH_HEAD_DIM, AttentionOptions
from sandgym.trainer.attention.tree_mask import TreeMask

BLOCK_SIZE = 128
# For heads as wide as Gemma 4's, the default tiles would not fit a GPU's shared memory.
WIDE_HEAD_TILES = {"BLOCK_M": 32, "BLOCK_N": 32, "num_stages": 1}
MAX_COMPILATIONS = 64  # dtypes, gradients on or off, and the kinds of layer each take one


class FlexMask:
    """A `TreeMask` as a list of the blocks to compute. It is made from each block's bounds, and never from a matrix.

    Queries and keys are padded to whole blocks, so that one compiled kernel serves all lengths.
    """

    def __init__(self, mask: TreeMask) -> None:
        padded = TreeMask(*(_pad_to_blocks(column, dim=0) for column in vars(mask).values()))
        first_query, stop_query, key_positions, oldest = (
            column.view(-1, BLOCK_SIZE) for column in vars(padded).values()
        )
        starts = torch.arange(len(oldest), device=oldest.device)[:, None] * BLOCK_SIZE  # [query blocks, 1]
        stops = starts + BLOCK_SIZE

        # Each is [query blocks, key blocks]. A padding key has a `stop_query` of 0, so that no query sees it.
        any_visible = (first_query.amin(1) < stops) & (starts < stop_query.amax(1))
        any_visible &= key_positions.amax(1) >= oldest.amin(1, keepdim=True)
        all_visible = (first_query.amax(1) <= starts) & (stops <= stop_query.amin(1))
        all_visible &= key_positions.amin(1) >= oldest.amax(1, keepdim=True)

        self.block_mask = BlockMask.from_kv_blocks(
            *_list_blocks(any_visible & ~all_visible),
            *_list_blocks(all_visible),
            BLOCK_SIZE=BLOCK_SIZE,
            mask_mod=lambda batch, head, query, key: padded.is_visible(query, key),
        )

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """Compute attention under this mask. The shapes are those of `kernels.attend`."""
        padded = [_pad_to_blocks(states, dim=2) for states in (query, key, value)]
        # Past its limit torch would fall back to an implementation that stores every score.
        with torch._dynamo.config.patch(recompile_limit=MAX_COMPILATIONS, fail_on_recompile_limit_hit=True):
            output: Tensor = _compile_kernel()(*padded, self.block_mask, options.scale, options.softcap, options.sinks)
        return output[:, :, : query.shape[2]]


@cache
def _compile_kernel() -> Callable[..., Any]:
    return torch.compile(_run_kernel)


def _run_kernel(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    block_mask: BlockMask,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    def cap_score(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return score if softcap is None else softcap * torch.tanh(score / softcap)

    arguments: dict[str, Any] = {"score_mod": cap_score, "block_mask": block_mask, "scale": scale, "enable_gqa": True}
    if query.shape[-1] > MAX_FLASH_HEAD_DIM:
        arguments["kernel_options"] = WIDE_HEAD_TILES
    if sinks is None:
        output: Tensor = flex_attention(query, key, value, **arguments)
        return output
    output, extras = flex_attention(query, key, value, return_aux=AuxRequest(lse=True), **arguments)
    assert extras.lse is not None
    # A sink only enlarges the softmax's denominator.
    kept_share = torch.sigmoid(extras.lse - sinks[:, None])  # [1, heads, queries]
    return (output * kept_share[..., None]).to(query.dtype)


def _pad_to_blocks(tensor: Tensor, dim: int) -> Tensor:
    later_dims = [0, 0] * (tensor.dim() - dim - 1)
    return pad(tensor, [*later_dims, 0, -tensor.shape[dim] % BLOCK_SIZE]).contiguous()


def _list_blocks(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """Turn booleans [query blocks, key blocks] into FlexAttention's form: a count, and the chosen indices first."""
    flags = chosen.int()[None, None]
    return flags.sum(-1).int(), flags.argsort(dim=-1, descending=True, stable=True).int()
