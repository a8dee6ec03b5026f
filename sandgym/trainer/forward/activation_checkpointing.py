"""Activation checkpointing that can be switched on for one forward pass.

transformers' own switch works only in training mode, which would also turn dropout on.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
    checkpoint_wrapper,
)
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

_kept_share = ContextVar("kept_share", default=1.0)


def wrap_layers(model: torch.nn.Module) -> None:
    """Wrap each decoder layer, so that `checkpointing_activations` acts on it."""
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]

    def wrap(layer: torch.nn.Module) -> torch.nn.Module:
        share_from_top = (len(layers) - layers.index(layer)) / len(layers)
        return checkpoint_wrapper(layer, checkpoint_fn=partial(_run_layer, share_from_top))

    apply_activation_checkpointing(model, checkpoint_wrapper_fn=wrap, check_fn=layers.__contains__)


def unwrapped_name(name: str) -> str:
    """A parameter's name as it was before `wrap_layers`, which is how checkpoints store it."""
    return name.replace("_checkpoint_wrapped_module.", "")


@contextmanager
def checkpointing_activations(kept_share: float) -> Iterator[None]:
    """In the block, only the top `kept_share` of the layers keep their activations for the backward pass.

    The others keep their input, and are computed again when the backward pass reaches them.
    """
    token = _kept_share.set(kept_share)
    try:
        yield
    finally:
        _kept_share.reset(token)


def _run_layer(share_from_top: float, layer: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if share_from_top > _kept_share.get() and torch.is_grad_enabled():
        return checkpoint(layer, *args, use_reentrant=False, **kwargs)
    return layer(*args, **kwargs)
