"""Merging a saved LoRA adapter into its base model. Importing this loads PEFT, which takes seconds."""

from typing import Any

import peft
import torch
from peft.tuners.lora import LoraLayer
from safetensors import SafetensorError

from sandgym.errors import ConfigError, shorten_error
from sandgym.policy.models import ADAPTER_NAME
from sandgym.policy.precision import round_stochastically


@torch.no_grad()
def merge_adapter(model: Any, folder: str) -> None:
    """Add the adapter in `folder` to the weights of `model`, rounded as they were for the sampler in training."""
    try:
        adapters = peft.PeftModel.from_pretrained(model, folder, torch_device="cpu")
    except (OSError, RuntimeError, ValueError, SafetensorError) as error:
        reason = shorten_error(error)
        raise ConfigError(f"model: the adapter in {folder} does not fit its base model: {reason}") from error
    for name, layer in model.named_modules():
        if isinstance(layer, LoraLayer):
            weight = layer.get_base_layer().weight
            merged = weight.float() + layer.get_delta_weight(ADAPTER_NAME)
            weight.copy_(round_stochastically(merged, weight.dtype, f"{name}.base_layer.weight"))
    adapters.unload()
    vars(model).pop("peft_config", None)
    model.requires_grad_(True)
    model.name_or_path = folder  # which an adapter that is trained on top of this one names as its base
