"""From a config to a policy that answers. Importing this loads torch."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import torch

from sandgym.errors import ConfigError
from sandgym.loops.config import Config
from sandgym.policy import models
from sandgym.policy.chat import Policy
from sandgym.policy.embedded.engine import EmbeddedEngine

DEFAULT_CONTEXT = 8192


@dataclass(frozen=True)
class Served:
    name: str
    policy: Policy
    engine: EmbeddedEngine
    tokenizer: Any
    device: torch.device
    dtype: torch.dtype


@asynccontextmanager
async def serve(config: Config, name: str) -> AsyncIterator[Served]:
    served = await asyncio.to_thread(_load, config, name)
    try:
        yield served
    finally:
        await asyncio.to_thread(served.engine.close)


def _load(config: Config, name: str) -> Served:
    device = models.pick_device(config.device)
    dtype = models.pick_dtype(config.dtype, device)
    tokenizer = models.load_tokenizer(name)
    model = models.load_model(name, dtype, device)
    template = models.make_template(tokenizer, model, config.template_options)
    longest = models.context_length(model)
    context = config.limits.context or min(DEFAULT_CONTEXT, longest or DEFAULT_CONTEXT)
    if longest and context > longest:
        raise ConfigError(f"limits.context: {context} is more than the {longest} tokens that {name} takes")
    engine = EmbeddedEngine(model, context, config.engine.cache_mb)
    return Served(
        name, Policy(engine, template, context, config.sampling.temperature), engine, tokenizer, device, dtype
    )
