"""Starting the inference engine that a config names. Importing this loads torch."""

import asyncio
import gc
import logging
import shutil
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from sandgym.errors import ConfigError
from sandgym.loops.config import Config
from sandgym.policy import models
from sandgym.policy.chat import Policy
from sandgym.policy.chat_files import make_template
from sandgym.policy.config import EmbeddedConfig, VllmConfig
from sandgym.policy.engine import Request
from sandgym.policy.engines.embedded.engine import EmbeddedEngine
from sandgym.policy.engines.vllm.connect import connect, make_scratch_dir
from sandgym.policy.engines.vllm.launch import ServerRequirements
from sandgym.policy.precision import name_dtype, pick_dtype
from sandgym.policy.weight_sync import PROBE_TEMPERATURE, PROBE_TEXT, Probe, Sampler, Weights
from sandgym.trainer.memory import MemoryEstimate, check_memory, estimate_memory
from sandgym.utils.aio import run_in_thread

log = logging.getLogger(__name__)

# Rounding gives about 2e-6, 0.005 and 0.05, and a stale cache or a wrong temperature 0.3 or more.
MAX_LOGPROB_GAPS = {torch.float32: 0.002, torch.float16: 0.05, torch.bfloat16: 0.2}
CONTINUATION_TOKENS = 16


@dataclass(frozen=True)
class SyncReport:
    """The sampler's log-prob gap to the learner after a sync, and the share of its weights that the sync changed."""

    probe_gap: float
    changed_fraction: float


@dataclass(frozen=True)
class Inference:
    """A running engine, the policy that samples from it, and what a learner needs to match it."""

    policy: Policy
    sampler: Sampler
    device: torch.device
    dtype: torch.dtype
    max_logprob_gap: float

    async def sync(self, weights: Weights, version: int) -> SyncReport:
        """Give the engine `weights` as policy version `version`, and check them there on a probe."""
        text_ids = self.policy.template.encode(PROBE_TEXT)
        probe = await run_in_thread(Probe.from_weights, weights, text_ids, self.max_logprob_gap)
        return SyncReport(await self.sampler.sync(weights, version, probe), probe.changed_fraction)

    async def measure_gaps(self, weights: Weights, ids: Sequence[int]) -> list[float]:
        """Sample a few tokens after `ids`, and return each one's log-prob gap to `weights`, which were synced last."""
        prompt = tuple(ids[: self.policy.context - CONTINUATION_TOKENS])
        request = Request(
            prompt=prompt, max_tokens=CONTINUATION_TOKENS, stop=frozenset(), temperature=PROBE_TEMPERATURE, seed=0
        )
        reply = await self.sampler.generate(request)
        logits = await run_in_thread(weights.logits, [prompt + reply.ids[:-1]], len(reply.ids))
        logprobs = torch.log_softmax(logits[0] / PROBE_TEMPERATURE, -1)[range(len(reply.ids)), list(reply.ids)]
        return (logprobs.cpu() - torch.tensor(reply.logprobs, dtype=torch.float32)).abs().tolist()


@asynccontextmanager
async def serve(config: Config, name: str, *, training: bool = False) -> AsyncIterator[Inference]:
    """Run the model `name` on the config's engine for the length of the block."""
    gc.collect()  # an earlier run's model may still be held by a cycle
    engine = config.engine
    device = models.pick_device(config.device)
    hf_config = await asyncio.to_thread(models.load_hf_config, name)
    dtype = pick_dtype(config.dtype, device, stored=hf_config.dtype)
    tokenizer = await asyncio.to_thread(models.load_tokenizer, name)
    template = await asyncio.to_thread(
        make_template, name, tokenizer, hf_config, config.template_options, config.renderer
    )
    context = models.resolve_context(name, hf_config, config.limits.context)
    estimate = None
    if training:
        _check_quantization(config, name, hf_config)
        estimate = await asyncio.to_thread(estimate_memory, hf_config, config, dtype, context)
        check_memory(estimate, config, device, _count_sampler_copies(config, device))

    async with AsyncExitStack() as stack:
        sampler: Sampler
        if isinstance(engine, VllmConfig):
            requirements = ServerRequirements(
                model=name, dtype=dtype, device=device, context=context, float32_head=config.float32_head
            )
            if estimate:
                requirements = _add_training_requirements(requirements, config, engine, hf_config, estimate)
            scratch = make_scratch_dir(engine)
            stack.callback(shutil.rmtree, scratch, ignore_errors=True)
            sampler_dtype = requirements.server_dtype
            sampler = await stack.enter_async_context(connect(engine, requirements, template, scratch))
        else:
            assert isinstance(engine, EmbeddedConfig)
            embedded = await run_in_thread(
                lambda: EmbeddedEngine(
                    models.load_model(name, dtype, device, float32_head=config.float32_head), context, engine.cache_mb
                )
            )
            stack.push_async_callback(asyncio.to_thread, embedded.close)
            sampler = embedded
            sampler_dtype = dtype
        policy = Policy(sampler, template, context, config.sampling.temperature)
        max_gap = config.max_logprob_gap or MAX_LOGPROB_GAPS[sampler_dtype]
        yield Inference(policy, sampler, device, dtype, max_gap)


def _check_quantization(config: Config, name: str, hf_config: Any) -> None:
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


def _pick_sync(config: Config, engine: VllmConfig, hf_config: Any) -> str:
    """Resolve `engine.sync`. Whole weights are the default where they can be, as vLLM rounds small adapters away."""
    needs_adapters = engine.urls or models.read_quantization(hf_config)
    return engine.sync or ("lora" if config.learner.lora and needs_adapters else "folder")


def _add_training_requirements(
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


def _shares_device(engine: VllmConfig, device: torch.device) -> bool:
    """Return whether sandgym starts a server on the learner's device."""
    if engine.gpus:
        return device.type == "cuda" and (device.index or 0) in engine.gpus
    return not engine.urls


def _count_sampler_copies(config: Config, device: torch.device) -> int:
    """Count the sampler's copies of the weights on the learner's device. On a GPU, vLLM's are sized apart."""
    if isinstance(config.engine, VllmConfig):
        return int(device.type == "cpu" and _shares_device(config.engine, device))
    return 1
