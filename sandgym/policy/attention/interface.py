"""Running a transformers model with attention of our own, through its attention interface.

The caller gives a `TreeAttention`, which every layer then calls with its queries, keys and values. It decides what
each token sees, and may add keys and values from earlier passes. The sampler's reads a KV pool, and the learner's
reads the prefix that a micro-batch shares with others.
"""

from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from sandgym.policy.attention.kernels import AttentionOptions, BlockedMask, additive_mask, attend

IMPLEMENTATION = "sandgym"


class TreeAttention(Protocol):
    """The attention of one forward pass."""

    def attend(self, layer: object, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """Compute the attention of `layer`, from the pass's own tokens. The shapes are those of `kernels.attend`."""


def make_tree_inputs(ids: Tensor, positions: Tensor, attention: TreeAttention) -> dict[str, Any]:
    """Build a model's arguments for a pass over `ids` [tokens] at `positions` [tokens]."""
    return {
        "input_ids": ids[None],
        "position_ids": positions[None],
        "attention_mask": ids.new_empty(1, 1, 0, 0),  # given one of four dimensions, transformers makes no mask
        "use_cache": False,
        "tree_attention": attention,
    }


def supports_tree_attention(model: Any) -> bool:
    """Return whether `install_tree_attention` found the model fit."""
    return bool(model.config.get_text_config()._attn_implementation == IMPLEMENTATION)


@torch.no_grad()
def install_tree_attention(model: Any) -> None:
    """Switch the model to this module's attention, if that and the position ids alone decide what a token sees.

    Configs do not tell everything, so it is tried: a hidden branch must change nothing, wherever it is. Running out
    of memory says nothing about that, so the error is raised.
    """
    if supports_tree_attention(model) or not _has_only_attention_layers(model):
        return
    AttentionInterface.register(IMPLEMENTATION, _attention_forward)
    AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)
    original = model.config.get_text_config()._attn_implementation
    try:
        ids = torch.tensor([pick_probe_ids(model, [5, 9, 10])], device=model.device)
        no_branch = model(input_ids=ids, use_cache=False).logits[0, -1]
        _set_implementation(model, IMPLEMENTATION)
        early_branch = _run_with_branch(model, [5, 6, 7, 8, 9, 10], [0, 1, 2, 3, 1, 2], branch=slice(1, 4))
        late_branch = _run_with_branch(model, [5, 9, 11, 12, 13, 10], [0, 1, 2, 3, 4, 2], branch=slice(2, 5))
        is_fit = logits_are_close(model, early_branch, no_branch) and logits_are_close(model, late_branch, no_branch)
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        is_fit = False
    if not is_fit:
        _set_implementation(model, original)


def is_out_of_memory(error: Exception) -> bool:
    """Return whether an allocation failed. Outside torch's allocator, that is a plain "CUDA error: out of memory"."""
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)


def pick_probe_ids(model: Any, offsets: list[int]) -> list[int]:
    """Pick the token ids at `offsets` from the middle of the vocabulary.

    The first ids are control tokens, on which rounding in bfloat16 can move the logits more than a wrong mask does.
    """
    middle: int = model.get_input_embeddings().num_embeddings // 2
    return [middle + offset for offset in offsets]


def logits_are_close(model: Any, actual: Tensor, expected: Tensor) -> bool:
    """Return whether two sets of logits [..., vocab] differ only by a shift, and by the model's rounding."""
    tolerance = 1e-4 if model.dtype == torch.float32 else 0.1
    actual, expected = (logits.float() - logits.float().mean(-1, keepdim=True) for logits in (actual, expected))
    return bool((actual - expected).norm() <= tolerance * expected.norm())


def read_window(hf_config: Any, layer_index: int) -> int | None:
    """Return a layer's sliding window, or None if it sees the whole context."""
    layer_types = getattr(hf_config, "layer_types", None)
    if layer_types and layer_types[layer_index] != "sliding_attention":
        return None
    return getattr(hf_config, "sliding_window", None) or None


def _has_only_attention_layers(model: Any) -> bool:
    """Return whether the model has no recurrent or chunked layers, and takes an attention function."""
    hf_config = model.config.get_text_config()
    if getattr(model, "_is_stateful", False) or getattr(hf_config, "attention_chunk_size", None):
        return False
    layer_types = set(getattr(hf_config, "layer_types", None) or ())
    return bool(model._supports_attention_backend) and layer_types <= {"full_attention", "sliding_attention"}


def _set_implementation(model: Any, name: str) -> None:
    """Set the language model's attention, and leave that of any vision tower."""
    model.config.get_text_config()._attn_implementation = name


def _attention_forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    tree_attention: TreeAttention | None = None,
    **arguments: Any,
) -> tuple[Tensor, None]:
    """Implement transformers' attention interface, whose output is [batch, queries, heads, head_dim]."""
    options = AttentionOptions(
        scale=arguments.get("scaling"),
        window=read_window(module.config, module.layer_idx),
        softcap=arguments.get("softcap"),
        sinks=arguments.get("s_aux"),
    )
    if tree_attention:
        output = tree_attention.attend(module, query, key, value, options)
    else:
        output = attend(query, key, value, None if mask is None else additive_mask(mask, query.dtype), options)
    return output.transpose(1, 2).contiguous(), None


class _FixedMask:
    """A `TreeAttention` under one boolean [tokens, tokens] mask, for inputs that are shorter than any window."""

    def __init__(self, visible: Tensor) -> None:
        self._visible = visible

    def attend(self, layer: object, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        return BlockedMask([self._visible], query.dtype).attend(query, key, value, options)


def _run_with_branch(model: Any, offsets: list[int], positions: list[int], branch: slice) -> Tensor:
    """Return the last token's logits [vocab], with the tokens at `branch` hidden from all that come after them."""
    device = model.device
    ids = pick_probe_ids(model, offsets)
    visible = torch.ones(len(ids), len(ids), dtype=torch.bool, device=device).tril()
    visible[branch.stop :, branch] = False
    attention = _FixedMask(visible)
    inputs = make_tree_inputs(torch.tensor(ids, device=device), torch.tensor(positions, device=device), attention)
    logits: Tensor = model(**inputs).logits[0, -1]
    return logits
