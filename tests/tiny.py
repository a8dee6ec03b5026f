"""Small random models of real architectures."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "vocab_size": 50,
    "initializer_range": 0.3,
    "max_position_embeddings": 2048,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
SLIDING = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
TREES = {
    "llama": {},
    "qwen3": {},
    "qwen2": {},
    "gpt2": {},
    "granite": {"logits_scaling": 4.0},
    "mistral": {"sliding_window": 4},
    "gemma3_text": SLIDING,
    "gemma2": {
        **SLIDING,
        "attn_logit_softcapping": 0.5,
        "final_logit_softcapping": 2.0,
        "attn_implementation": "eager",
    },
    "gpt_oss": {**SLIDING, "num_local_experts": 4, "num_experts_per_tok": 2},
}
ROWS = {"lfm2": {"layer_types": ["conv", "full_attention"]}, "qwen3_5_text": LINEAR_ATTENTION, "bloom": {}, "mamba": {}}


def tiny_model(kind="llama", seed=0, **changes):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(kind, **{**SHAPE, **(TREES | ROWS).get(kind, {}), **changes})
    return AutoModelForCausalLM.from_config(config).eval()


def save_wide_model(tokenizer_folder, folder):
    """vLLM's CPU build has attention for heads of 64."""
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
    shape = {"hidden_size": 64, "head_dim": 64, "initializer_range": 0.1}
    tiny_model(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **shape).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def plain_logprobs(model, ids, temperature=1.0):
    """The reference: entry i is the log-prob of ids[i + 1], from an ordinary forward pass."""
    logits = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, :-1].float()
    return torch.log_softmax(logits / temperature, -1)[range(len(ids) - 1), list(ids[1:])]
