"""Loading a Hugging Face model, and finding out what it supports."""

import inspect
import json
import os
import threading
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    FineGrainedFP8Config,
    GenerationConfig,
    Mxfp4Config,
)

from sandgym.errors import ConfigError
from sandgym.policy.attention.interface import install_tree_attention
from sandgym.policy.precision import round_stochastically, set_linear_precision

DEFAULT_CONTEXT = 8192
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_NAME = "default"  # PEFT's name for a model's only adapter
DEQUANTIZERS = {"mxfp4": Mxfp4Config, "fp8": FineGrainedFP8Config}

TORCH_GLOBALS = threading.RLock()
"""Held while torch's default dtype or random state is changed, as two runs in one process may load at once.

The other run may meanwhile be training, so no code outside this lock may rely on the default dtype.
"""

Model = Any  # transformers' causal language models share no typed interface


def pick_device(name: str) -> torch.device:
    """Resolve the `device` setting. `auto` is CUDA if there is a GPU."""
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ConfigError(f"device: torch sees no '{name}' here; use device=cpu, and see `sandgym doctor`")
    return device


def load_tokenizer(name: str) -> Any:
    """Load the tokenizer of a Hugging Face model name or folder."""
    return _from_pretrained(AutoTokenizer, name)


def load_hf_config(name: str) -> Any:
    """Load a model's config, which gives its size and limits without its weights."""
    base = find_adapter_base(name)
    return load_hf_config(base) if base else _from_pretrained(AutoConfig, name)


def find_adapter_base(name: str) -> str | None:
    """If `name` is a folder that holds a LoRA adapter and no model, return the name of the model that it adapts."""
    folder = Path(name).expanduser()
    if os.path.isfile(folder / "config.json") or not os.path.isfile(folder / ADAPTER_CONFIG):
        return None
    try:
        return str(json.loads((folder / ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"])
    except (LookupError, OSError, TypeError, ValueError):
        raise ConfigError(f"model: {folder / ADAPTER_CONFIG} does not name a base model") from None


def load_model(
    name: str, dtype: torch.dtype, device: torch.device, *, float32_head: bool = False, stays_on_cpu: bool = False
) -> Model:
    """Load a causal language model onto `device`, in evaluation mode. With `stays_on_cpu`, the caller moves it there.

    Weights that are stored in float32 are rounded stochastically, so that a 16-bit `dtype` keeps what they learned.
    """
    model = _load_weights(name, dtype)
    try:
        model.to("cpu" if stays_on_cpu else device)
    except torch.OutOfMemoryError:
        raise ConfigError(f"model: {name} does not fit the memory that is free on {device}") from None
    model.eval()  # dropout would make the trainer's log-probs differ from the sampler's
    set_linear_precision(model, float32_head, device)
    install_tree_attention(model)
    return model


def save_copy(name: str, dtype: torch.dtype, folder: Path) -> None:
    """Save a model and its tokenizer as `load_model` reads them: in `dtype`, and with any adapter merged in."""
    _load_weights(name, dtype).save_pretrained(folder)
    load_tokenizer(name).save_pretrained(folder)


def _load_weights(name: str, dtype: torch.dtype) -> Model:
    hf_config = load_hf_config(name)
    if base := find_adapter_base(name):
        from sandgym.policy.adapters import merge_adapter

        model = _load_weights(base, dtype)
        merge_adapter(model, str(Path(name).expanduser()))
        model.generation_config = load_generation_config(name, hf_config)
        return model
    options: dict[str, Any] = {}
    if can_dequantize(hf_config):
        options["quantization_config"] = DEQUANTIZERS[read_quantization(hf_config) or ""](dequantize=True)
    if getattr(hf_config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # some releases of transformers drop the cap under SDPA
    model = _from_pretrained(AutoModelForCausalLM, name, dtype=dtype, **options)
    if needs_rounding(hf_config, dtype):  # the first load gave each tensor its dtype, but rounded to the nearest
        _copy_rounded(_from_pretrained(AutoModelForCausalLM, name, dtype=torch.float32, **options), model)
    return model


def needs_rounding(hf_config: Any, dtype: torch.dtype) -> bool:
    """Return whether a model is stored with more bits than `dtype` has."""
    return bool(hf_config.dtype == torch.float32 != dtype)


@torch.no_grad()
def _copy_rounded(source: Model, target: Model) -> None:
    for name, parameter in target.named_parameters():
        parameter.copy_(round_stochastically(source.get_parameter(name), parameter.dtype, name))


def read_quantization(hf_config: Any) -> str | None:
    """Return the method by which a model's stored weights are quantised, or None."""
    quantization = getattr(hf_config, "quantization_config", None)
    return str(quantization.get("quant_method", "bitsandbytes")) if quantization else None


def can_dequantize(hf_config: Any) -> bool:
    """Return whether the model is quantised in a way that `load_model` undoes."""
    return read_quantization(hf_config) in DEQUANTIZERS


def _from_pretrained(loader: Any, name: str, **options: Any) -> Any:
    """Call `loader.from_pretrained` with no progress bar, and turn its failures into a ConfigError."""
    transformers.logging.disable_progress_bar()
    try:
        with TORCH_GLOBALS:
            return loader.from_pretrained(str(Path(name).expanduser()) if name.startswith("~") else name, **options)
    except (ImportError, OSError, ValueError, SafetensorError) as error:
        raise ConfigError(f"model: cannot load '{name}': {str(error).strip().splitlines()[0]}") from error


def load_generation_config(name: str, hf_config: Any) -> Any:
    """Load a model's generation config, which lists its stop tokens."""
    try:
        return _from_pretrained(GenerationConfig, name)
    except ConfigError:  # the file is optional
        return GenerationConfig.from_model_config(hf_config)


def resolve_context(name: str, hf_config: Any, requested: int | None) -> int:
    """Resolve the `limits.context` setting, refusing more tokens than the model supports."""
    model_limit = _read_max_context(hf_config)
    context = requested or min(DEFAULT_CONTEXT, model_limit or DEFAULT_CONTEXT)
    if model_limit and context > model_limit:
        raise ConfigError(f"limits.context: {context} is more than the {model_limit} tokens that {name} takes")
    return context


def _read_max_context(hf_config: Any) -> int | None:
    """Return the longest context that the model supports, or None if its config does not say."""
    text_config = hf_config.get_text_config()
    rope = getattr(text_config, "rope_parameters", None) or {}
    # Past its original length LongRoPE changes every position's encoding, so cached tokens would no longer match.
    longrope_limit = rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None
    max_context: int | None = longrope_limit or getattr(text_config, "max_position_embeddings", None)
    return max_context


def count_kv_cache_bytes(hf_config: Any, dtype: torch.dtype) -> int:
    """Return how much of a KV cache one token takes."""
    text_config = hf_config.get_text_config()
    # In Gemma 4, the layers' heads differ.
    layer_configs = getattr(text_config, "per_layer_config", None) or [text_config] * text_config.num_hidden_layers
    numbers = 0
    for layer in layer_configs:
        heads = getattr(layer, "num_attention_heads", 1)
        kv_heads = getattr(layer, "num_key_value_heads", None) or heads
        numbers += 2 * kv_heads * (getattr(layer, "head_dim", None) or layer.hidden_size // heads)
    return numbers * dtype.itemsize


def find_cache_argument(model: Model) -> str:
    """Return the name under which `forward` takes a cache, which differs among architectures and releases."""
    parameters = inspect.signature(model.forward).parameters
    return next((name for name in ("cache", "cache_params") if name in parameters), "past_key_values")


def logits_at(model: Model, positions: Tensor, **inputs: Any) -> Tensor:
    """Run the model, and return float32 logits [batch, outputs, vocab] at `positions` [outputs].

    Where the model allows it, the output layer runs at those positions only.
    """
    logits: Tensor = model(**inputs, logits_to_keep=positions).logits
    if "logits_to_keep" not in inspect.signature(model.forward).parameters:
        logits = logits[:, positions]
    return logits.float()
