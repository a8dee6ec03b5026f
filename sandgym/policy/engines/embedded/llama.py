"""A decode step for the Llama family, in half as many torch calls as transformers makes.

A decode step has few tokens, so the overhead of each call outweighs its arithmetic. That is also why linear layers are
called by `forward`, which skips the hook machinery. The weights are the transformers model's own.
"""

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from sandgym.policy.attention.interface import TreeAttention, read_window
from sandgym.policy.attention.kernels import AttentionOptions
from sandgym.policy.models import Model


def is_llama_like(model: Model) -> bool:
    """Return whether `compute_llama_logits` implements this model's architecture."""
    return model.config.model_type in ("llama", "mistral", "qwen2", "qwen3") and model.config.hidden_act == "silu"


def compute_llama_logits(
    model: Model, ids: Tensor, positions: Tensor, tree_attention: TreeAttention, output_rows: Tensor
) -> Tensor:
    """Run new tokens through the model, and return float32 logits [outputs, vocab] at `output_rows` [outputs].

    `ids` and `positions` are [tokens].
    """
    backbone = model.model
    hf_config = model.config
    tokens = len(ids)
    heads = hf_config.num_attention_heads
    kv_heads = hf_config.num_key_value_heads

    def normalize(norm: Model, states: Tensor) -> Tensor:
        return rms_norm(states, states.shape[-1:], norm.weight, hf_config.rms_norm_eps)

    hidden = backbone.embed_tokens(ids)  # [tokens, hidden_size]
    cos, sin = (table[0, :, None] for table in backbone.rotary_emb(hidden, positions[None]))  # [tokens, 1, head_dim]
    # With the sign folded into `sin`, RoPE's rotate_half is a plain roll.
    half_dim = cos.shape[-1] // 2
    sin = torch.cat([-sin[..., :half_dim], sin[..., half_dim:]], -1)

    for layer_index, layer in enumerate(backbone.layers):
        attention = layer.self_attn
        normed = normalize(layer.input_layernorm, hidden)
        queries = attention.q_proj.forward(normed).view(tokens, heads, -1)
        keys = attention.k_proj.forward(normed).view(tokens, kv_heads, -1)
        values = attention.v_proj.forward(normed).view(tokens, kv_heads, -1)
        if hf_config.model_type == "qwen3":
            queries = normalize(attention.q_norm, queries)
            keys = normalize(attention.k_norm, keys)

        # RoPE, on queries and keys at once.
        queries_keys = torch.cat([queries, keys], 1)  # [tokens, heads + kv_heads, head_dim]
        queries_keys = (queries_keys * cos).addcmul_(queries_keys.roll(half_dim, -1), sin)

        queries, keys = queries_keys.transpose(0, 1)[None].split([heads, kv_heads], 1)  # [1, heads, tokens, head_dim]
        options = AttentionOptions(window=read_window(hf_config, layer_index))
        attended = tree_attention.attend(attention, queries, keys, values.transpose(0, 1)[None], options)
        hidden += attention.o_proj.forward(attended[0].transpose(0, 1).reshape(tokens, -1))

        mlp = layer.mlp
        normed = normalize(layer.post_attention_layernorm, hidden)
        gate = silu(mlp.gate_proj.forward(normed), inplace=True)  # [tokens, intermediate_size]
        hidden += mlp.down_proj.forward(gate.mul_(mlp.up_proj.forward(normed)))

    return model.lm_head(normalize(backbone.norm, hidden[output_rows])).float()  # type: ignore[no-any-return]
