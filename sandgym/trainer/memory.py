"""Checking that a model can be trained on one device: by an estimate before it loads, and then by trying."""

import logging
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from sandgym.errors import ConfigError
from sandgym.policy.models import TORCH_GLOBALS, count_kv_cache_bytes
from sandgym.records import Row
from sandgym.trainer.config import TrainConfig
from sandgym.trainer.forward.logprobs import LOGITS_PER_CHUNK, LogprobForward
from sandgym.trainer.forward.packing import Sample

log = logging.getLogger(__name__)

BYTES_PER_TRAINED_PARAMETER = 16  # a float32 weight, its gradient and AdamW's two moments
ACTIVATIONS_PER_HIDDEN_UNIT = 32  # numbers that a Llama-like layer keeps for each token, over its hidden size
LOGIT_COPIES = 4
WARNING_FRACTION = 0.7
OUT_OF_MEMORY_ADVICE = (
    "lower learner.micro_batch_tokens or limits.context, or set learner.gradient_checkpointing or learner.lora"
)


@dataclass(frozen=True)
class MemoryEstimate:
    """What training a model takes, in bytes."""

    parameters: int
    weights: int
    """One copy of the model, in its dtype."""
    state: int
    """The learner's weights, gradients and moments."""
    gradients: int
    """The part of that which it holds only during an update."""
    activations: int
    """What its worst pass adds to that, roughly."""


def estimate_memory(hf_config: Any, config: TrainConfig, dtype: torch.dtype, context: int) -> MemoryEstimate:
    """Estimate a run's memory from the model's config alone."""
    try:
        with TORCH_GLOBALS, torch.device("meta"):
            model = AutoModelForCausalLM.from_config(hf_config)
    except ValueError as error:
        raise ConfigError(f"model: {str(error).splitlines()[0]}") from None
    learner = config.learner
    parameters = model.num_parameters()
    weights = parameters * dtype.itemsize
    if learner.lora:
        linear_layers = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
        trained_parameters = learner.lora.rank * sum(sum(layer.weight.shape) for layer in linear_layers)
        copies = 1
    else:
        trained_parameters = parameters
        copies = (dtype != torch.float32) + config.needs_reference  # the one that computes, and the reference

    text_config = hf_config.get_text_config()
    layers = text_config.num_hidden_layers
    state_bytes = text_config.hidden_size * dtype.itemsize
    longest_pack = max(context, learner.micro_batch_tokens)
    kept_tokens = 0 if learner.gradient_checkpointing else 2 * learner.micro_batch_tokens  # a pack, and its prefixes
    activations = (kept_tokens * layers + longest_pack) * ACTIVATIONS_PER_HIDDEN_UNIT * state_bytes
    activations += longest_pack * (layers * state_bytes + 2 * count_kv_cache_bytes(hf_config, dtype))
    activations += LOGIT_COPIES * LOGITS_PER_CHUNK["cuda"] * torch.float32.itemsize
    state = trained_parameters * BYTES_PER_TRAINED_PARAMETER + copies * weights
    return MemoryEstimate(parameters, weights, state, trained_parameters * torch.float32.itemsize, activations)


def check_estimate(estimate: MemoryEstimate, config: TrainConfig, device: torch.device, sampler_copies: int) -> None:
    """Raise ConfigError if the weights and the optimizer's state cannot fit `device`, and warn if they barely do.

    `sampler_copies` is how many copies of the weights a sampler keeps there. `try_worst_case` checks the rest.
    """
    ranks = config.learner.ranks if device.type == "cuda" else 1  # on a CPU, they share its memory
    needed = estimate.state // ranks + sampler_copies * estimate.weights
    available = _device_bytes(device)
    message = (
        f"training {estimate.parameters / 1e9:.1f}B parameters takes about {needed / 2**30:.0f} GB before activations, "
        f"and {device} has {available / 2**30:.0f} GB"
    )
    if needed > available:
        try_lora = "" if config.learner.lora else "set learner.lora.rank=16, or "
        raise ConfigError(
            f"model: {message}; {try_lora}spread it over more GPUs with learner.ranks, or with trainer=verl"
        )
    if needed > available * WARNING_FRACTION:
        log.warning(message)


def try_worst_case(
    forward: LogprobForward, optimizer: torch.optim.Optimizer, config: TrainConfig, context: int
) -> None:
    """Run the passes that take the most memory, and change nothing. Raises ConfigError if they do not fit.

    They are rows of a whole `context`, with and without a long prefix in common, and full packs.
    """
    budget = config.learner.micro_batch_tokens
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    piece = min(budget, context // 2)
    batches = (
        _make_samples(2, shared=context // 2, own=context - context // 2),
        _make_samples(1, shared=0, own=context),
        _make_samples(2 * (budget // piece), shared=piece, own=piece),
    )
    try:
        # AdamW makes its two moments only in its first step.
        moments = [torch.empty_like(parameter) for parameter in 2 * parameters if parameter not in optimizer.state]
        for samples in batches:
            for micro_batch in forward.micro_batches(samples, temperature=1, with_entropy=config.loss.entropy > 0):
                micro_batch.logprobs.mean().backward()
        del moments
    except torch.OutOfMemoryError:
        raise ConfigError(f"an episode of {context} tokens would not fit the GPU; {OUT_OF_MEMORY_ADVICE}") from None
    finally:
        optimizer.zero_grad()


def _make_samples(count: int, shared: int, own: int) -> list[Sample]:
    """Make up rows that begin with the same `shared` tokens, and in which every token is trained."""
    rows = [(1,) * shared + (2 + number % 40,) * own for number in range(count)]
    return [Sample(Row(ids, tuple(range(1, len(ids))), (), ()), offset=0) for ids in rows]


def _device_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # a container's own limit, where it has one
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total
