"""How a sampler runs beside a learner: how it takes new weights, and what it shares of the learner's device."""

import logging
from dataclasses import replace
from typing import Any

import torch

from sandgym.errors import ConfigError
from sandgym.loops.config import Config
from sandgym.policy import models
from sandgym.policy.config import VllmConfig
from sandgym.policy.engines.vllm.launch import ServerRequirements
from sandgym.policy.precision import name_dtype
from sandgym.trainer.memory import MemoryEstimate

log = logging.getLogger(__name__)


def check_quantization(config: Config, name: str, hf_config: Any) -> None:
    """Raise ConfigError for a quantised model that this run cannot train, and say so if it is dequantised."""
    method = models.read_quantization(hf_config)
    if not method:
        return
    if not models.can_dequantize(hf_config):
        raise ConfigError(f"model: {name} is quantised by {method}, which cannot be trained; give its original weights")
    engine = config.engine
    if isinstance(engine, VllmConfig) and _pick_sync(config, engine, hf_config) != "lora":
        raise ConfigError(
            f"model: vLLM keeps {name} quantised by {method}, and so cannot take whole new weights; "
            "set learner.lora and engine.sync=lora, or give a copy in bfloat16"
        )
    log.warning("%s is quantised by %s. It is trained and saved dequantised, which takes more memory", name, method)


def add_training_requirements(
    requirements: ServerRequirements, config: Config, engine: VllmConfig, hf_config: Any, estimate: MemoryEstimate
) -> ServerRequirements:
    """Add how the servers take weights, and how they share a GPU with the learner."""
    is_in_process = config.learner.ranks == 1  # ranks have GPUs of their own
    is_on_shared_gpu = (
        is_in_process and requirements.device.type == "cuda" and _shares_device(engine, requirements.device)
    )
    sleeps = is_on_shared_gpu and not config.max_staleness if engine.sleep is None else engine.sleep
    cache_bytes = requirements.context * models.count_kv_cache_bytes(hf_config, requirements.dtype)
    learner_bytes = estimate.state - estimate.gradients if sleeps else estimate.state + estimate.activations
    requirements = replace(
        requirements,
        sync=_pick_sync(config, engine, hf_config),
        lora_rank=config.learner.lora.rank if config.learner.lora else 0,
        sleeps=sleeps,
        server_bytes=estimate.weights + cache_bytes,
        learner_bytes=learner_bytes if is_in_process else 0,
    )
    if requirements.sync == "lora":
        log.warning(
            "engine.sync is lora: vLLM adds adapters in %s, which rounds away much of a small update, so the sampler "
            "will lag early in the run. engine.sync=folder loses nothing",
            name_dtype(requirements.server_dtype),
        )
    return requirements


def count_sampler_copies(config: Config, device: torch.device) -> int:
    """Count the sampler's copies of the weights on the learner's device. On a GPU, vLLM's are sized apart."""
    if isinstance(config.engine, VllmConfig):
        return int(device.type == "cpu" and _shares_device(config.engine, device))
    return 1


def _pick_sync(config: Config, engine: VllmConfig, hf_config: Any) -> str:
    """Resolve `engine.sync`. Whole weights are the default where they can be, as vLLM rounds small adapters away."""
    needs_adapters = engine.urls or models.read_quantization(hf_config)
    return engine.sync or ("lora" if config.learner.lora and needs_adapters else "folder")


def _shares_device(engine: VllmConfig, device: torch.device) -> bool:
    """Return whether sandgym starts a server on the learner's device."""
    if engine.gpus:
        return device.type == "cuda" and (device.index or 0) in engine.gpus
    return not engine.urls
