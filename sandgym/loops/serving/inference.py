"""Starting the inference engine that a config names. Importing this loads torch."""

import asyncio
import gc
import shutil
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

import torch

from sandgym.loops.config import Config
from sandgym.loops.serving.sampler_planning import add_training_requirements, check_quantization, count_sampler_copies
from sandgym.policy import models
from sandgym.policy.chat import Policy
from sandgym.policy.chat_files import make_template
from sandgym.policy.config import EmbeddedConfig, VllmConfig
from sandgym.policy.engine import Request
from sandgym.policy.engines.embedded.engine import EmbeddedEngine
from sandgym.policy.engines.vllm.connect import connect, make_scratch_dir
from sandgym.policy.engines.vllm.launch import ServerRequirements
from sandgym.policy.precision import pick_dtype
from sandgym.policy.weight_sync import PROBE_TEMPERATURE, PROBE_TEXT, Probe, Sampler, Weights
from sandgym.trainer.memory import check_estimate, estimate_memory
from sandgym.utils.aio import run_in_thread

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
        check_quantization(config, name, hf_config)
        estimate = await asyncio.to_thread(estimate_memory, hf_config, config, dtype, context)
        check_estimate(estimate, config, device, count_sampler_copies(config, device))

    async with AsyncExitStack() as stack:
        sampler: Sampler
        if isinstance(engine, VllmConfig):
            requirements = ServerRequirements(
                model=name, dtype=dtype, device=device, context=context, float32_head=config.float32_head
            )
            if estimate:
                requirements = add_training_requirements(requirements, config, engine, hf_config, estimate)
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
