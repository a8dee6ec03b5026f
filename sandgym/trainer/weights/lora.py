"""LoRA adapters, by PEFT: which layers get them, how they compute in 16 bits, and their files."""

import json
import logging
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.lora import Linear as PeftLinear
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from sandgym.errors import ConfigError
from sandgym.policy.models import ADAPTER_CONFIG, ADAPTER_NAME, TORCH_GLOBALS, Model
from sandgym.policy.precision import pick_matmul_dtype
from sandgym.trainer.config import LoraConfig
from sandgym.trainer.ranks import Ranks

log = logging.getLogger(__name__)

ADAPTER_FILE = "adapter_model.safetensors"


class FusedLoraLinear(PeftLinear):  # type: ignore[misc]
    """An adapted 16-bit layer that adds the adapter's output before rounding.

    PEFT rounds the base layer's output first. Adding a small term to that and rounding again gives the same number,
    so the first steps of a run would mostly change nothing.
    """

    def forward(self, input: Tensor) -> Tensor:
        base = self.base_layer
        if self.disable_adapters:
            return base(input)  # type: ignore[no-any-return]
        dtype = pick_matmul_dtype(input.dtype, input.device)
        rows = input.flatten(0, -2).to(dtype)  # [tokens, in]
        down = self.lora_A[ADAPTER_NAME].weight.to(dtype)  # [rank, in]
        up = (self.lora_B[ADAPTER_NAME].weight * self.scaling[ADAPTER_NAME]).to(dtype)  # [out, rank]
        weight = base.weight if self.fan_in_fan_out else base.weight.T  # [in, out]
        output: Tensor = torch.addmm(linear(linear(rows, down), up), rows, weight.to(dtype))  # sums in float32
        if base.bias is not None:
            output = output + base.bias
        return output.to(input.dtype).view(*input.shape[:-1], self.out_features)


def add_adapters(module: Model, lora: LoraConfig, seed: int) -> Any:
    """Put float32 adapters into `module`. Returns PEFT's wrapper, which saves them and switches them off."""
    targets = _find_targets(module, lora.targets)
    config = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=targets, task_type="CAUSAL_LM")
    with TORCH_GLOBALS, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed % 2**63)
        adapters = peft.get_peft_model(module, config).eval()

    config = adapters.peft_config[ADAPTER_NAME]
    if config.target_parameters:
        raise ConfigError(
            f"learner.lora.targets: peft {peft.__version__} would adapt fused experts too, which cannot be synced; "
            "name only the attention's layers, as in [q_proj, k_proj, v_proj, o_proj]"
        )
    # PEFT shortens these to suffixes, which it would take for the fused experts' names when it loads the adapter.
    config.target_modules = set(targets)
    if Path(module.name_or_path).is_dir():  # so that the adapter finds its base from any working directory
        config.base_model_name_or_path = str(Path(module.name_or_path).resolve())
    if module.dtype != torch.float32:
        for layer in module.modules():
            if type(layer) is PeftLinear:
                layer.__class__ = FusedLoraLinear
    return adapters


def load_adapter(adapters: Any, folder: Path, ranks: Ranks) -> None:
    """Load a saved adapter's weights. Raises RuntimeError if it does not fit the model's."""
    config = adapters.peft_config[ADAPTER_NAME]
    stored_config = json.loads((folder / ADAPTER_CONFIG).read_text())
    if stored_config["lora_alpha"] != config.lora_alpha:
        raise RuntimeError(f"it needs learner.lora.alpha={stored_config['lora_alpha']}")
    stored_base = stored_config["base_model_name_or_path"]
    if Path(stored_base or "").resolve() != Path(config.base_model_name_or_path or "").resolve():
        log.warning("the restored adapter was trained on %s", stored_base)

    stored = load_file(folder / ADAPTER_FILE)
    state = adapters.state_dict()
    tensors = {name.replace(f".{ADAPTER_NAME}", ""): state[name] for name in state if ".lora_" in name}
    names = tensors.keys()
    # A stored adapter that no gradient ever reached, as on a vision tower, can be left out.
    drops_training = any("lora_A" not in name and stored[name].any() for name in stored.keys() - names)
    if drops_training or names - stored.keys():
        raise RuntimeError("its adapters are on other layers")
    for name, tensor in tensors.items():  # each shares its parameter's memory
        if stored[name].shape != tensor.shape:
            raise RuntimeError(f"its {name} is {list(stored[name].shape)}, and this run's is {list(tensor.shape)}")
        tensor.copy_(ranks.split_like(stored[name], tensor))


def _find_targets(module: Model, suffixes: tuple[str, ...]) -> list[str]:
    """Return the full names of the layers to adapt: those that `suffixes` name, or all the decoder's linear layers.

    Full names keep PEFT from adapting fused experts, which neither a merge nor vLLM would take.
    """
    head = module.get_output_embeddings()
    embedding = module.get_input_embeddings()
    decoder_layers = set(module.get_decoder().modules()) - {head}
    layers = {
        name: layer
        for name, layer in module.named_modules()
        if layer in decoder_layers and isinstance(layer, torch.nn.Linear | Conv1D)
    }
    if not suffixes:
        return list(layers)
    if head.weight is not embedding.weight:  # merging an adapter into a tied weight would change both its layers
        layers |= {name: layer for name, layer in module.named_modules() if layer is head or layer is embedding}

    matches = {suffix: [name for name in layers if f".{name}".endswith(f".{suffix}")] for suffix in suffixes}
    targets = [name for names in matches.values() for name in names]
    unmatched = ", ".join(suffix for suffix in suffixes if not matches[suffix])
    choices = ", ".join(sorted({name.rpartition(".")[2] for name in layers}))
    problem = f"learner.lora.targets: no layer that can take an adapter is named {unmatched}; there are {choices}"
    if not targets:
        raise ConfigError(problem)
    if unmatched:
        log.warning(problem)
    return targets
