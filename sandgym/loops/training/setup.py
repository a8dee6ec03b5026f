"""`sandgym train` on the embedded trainer: check everything, build the parts, and hand them to the training loop."""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from sandgym.agents.base import Agent, uses_model
from sandgym.errors import ConfigError
from sandgym.loops.callbacks import Callback, start_recording
from sandgym.loops.config import Config
from sandgym.loops.resume import check_config_changes, find_run_to_resume
from sandgym.loops.rollout.demonstrations import Demonstrations
from sandgym.loops.rollout.pool import RolloutPool
from sandgym.loops.rollout.worker import LocalRolloutWorker
from sandgym.loops.training.checkpointing import (
    StartingCheckpoint,
    find_starting_checkpoint,
    rewind_run,
    save_checkpoint,
)
from sandgym.providers.quota import Quota
from sandgym.runs.checkpoints import Progress, check_model_weights
from sandgym.runs.folder import RunFolder
from sandgym.trainer.advantages import check_estimator
from sandgym.trainer.learner import Learner
from sandgym.utils.aio import run_in_thread, run_shielded
from sandgym.utils.malloc import release_freed_memory

if TYPE_CHECKING:
    from sandgym.loops.inference import Inference

log = logging.getLogger(__name__)


async def train_embedded(
    config: Config, out: Path | None, callback: Callback, quota: Quota | None, *, resume: bool
) -> RunFolder:
    """Train in this process. No run folder is made or changed until everything has been checked."""
    async with AsyncExitStack() as stack:
        pool = await stack.enter_async_context(RolloutPool(config, quota))
        model_name = check_trainable(config, pool.agents)
        check_estimator(config.loss.advantage, config.group_size)
        folder = find_run_to_resume(out, resume, "train")
        if folder:
            stack.enter_context(folder.lock())
            check_config_changes(folder, config)

        tasks = await pool.prepare_training()
        tasks_by_phase = [tasks.train for _ in config.phases]
        tasks_digest = tasks.train.digest(config.seed)
        demonstrations = None
        if config.phases[0].uses_demonstrations:
            demonstrations = Demonstrations(config, next(iter(pool.agents.values())), tasks.train)
            tasks_by_phase[0] = demonstrations.tasks
            tasks_digest += demonstrations.tasks.digest(config.seed)
        await asyncio.to_thread(check_model_weights, model_name)
        checkpoint = await asyncio.to_thread(find_starting_checkpoint, config, folder, tasks_digest)
        start = checkpoint.progress if checkpoint else Progress()
        start = replace(start, cursor=replace(start.cursor, tasks=tasks_digest))

        callback.on_phase(f"loading {model_name}")
        # Late, so that a bad config is refused before torch loads.
        from sandgym.loops.inference import serve
        from sandgym.loops.training.loop import TrainingLoop

        inference = await stack.enter_async_context(serve(config, model_name, training=True))
        learner = await run_in_thread(_make_learner, config, model_name, inference, checkpoint)
        if inference.device.type == "cuda":  # a CPU would take minutes, and running out there kills with no error
            callback.on_phase("trying the longest episode")
            await run_shielded(inference.sync(learner.weights, start.step))  # the embedded engine then takes its cache
            async with inference.sampler.yield_to_learner():
                await run_in_thread(learner.check_memory, inference.policy.context)
        first_sync = await run_shielded(inference.sync(learner.weights, start.step))

        if folder:
            log.info("resuming %s at step %d", folder.path, start.step)
            metrics_written = rewind_run(folder, config, start)
        else:
            folder = stack.enter_context(RunFolder.create(out, config.dump_for_run_folder(), "train"))
            metrics_written = False
        callback = start_recording(folder, callback)
        loop = TrainingLoop(
            config=config,
            worker=LocalRolloutWorker(config, pool, tasks, inference.policy, callback.on_episode, demonstrations),
            learner=learner,
            inference=inference,
            callback=callback,
            save_checkpoint=partial(save_checkpoint, folder, config, learner, inference.policy.template),
            tasks_by_phase=tasks_by_phase,
            held_out_ids=list(tasks.held_out),
            probe_gap=first_sync.probe_gap,
        )
        await loop.run(start, metrics_written=metrics_written, is_new_run=not folder.metrics())
        if not folder.checkpoint().exists():  # a resume lowered `steps` to those already done
            folder.checkpoint(config.steps).rename(folder.checkpoint())
    return folder


def check_trainable(config: Config, agents: Mapping[str, Agent]) -> str:
    """Raise ConfigError for settings that `run` accepts and no trainer does. Returns the model's name."""
    if config.engine.name == "openai":
        raise ConfigError(
            "engine: openai cannot train, as it gives text without exact tokens and takes no new weights; "
            "use vllm or embedded"
        )
    if config.model is None:
        raise ConfigError("model: required; give a Hugging Face name or a folder")
    if config.sampling.temperature == 0 and not config.make_algorithm().is_supervised:
        raise ConfigError("sampling.temperature: at 0 a group's episodes are all alike, with zero advantage; raise it")
    for name, agent in agents.items():
        if not uses_model(agent):
            raise ConfigError(f"agent: '{name}' uses no model, so there is nothing to train; use 'bash'")
        if config.branching and not getattr(agent, "can_branch", False):
            raise ConfigError(f"branching: the agent '{name}' has state outside its conversation; see docs/training.md")
    if len(agents) > 1 and config.phases[0].uses_demonstrations:
        raise ConfigError("agent: demonstrations are in one agent's format, so a list cannot warm up; do that first")
    if config.attempts > 1 and config.phases[0].uses_demonstrations:
        raise ConfigError("attempts: a demonstration has only one; warm up in a run of its own")
    if config.sft_steps >= config.steps:
        log.warning("sft_steps is %d, so all %d steps are SFT", config.sft_steps, config.steps)
    for warning in config.make_algorithm().list_warnings():
        log.warning(warning)
    return config.model


def _make_learner(
    config: Config, model_name: str, inference: "Inference", checkpoint: StartingCheckpoint | None
) -> Learner:
    from sandgym.policy.models import load_model
    from sandgym.trainer.local_learner import LocalLearner
    from sandgym.trainer.model import PolicyModel

    module = load_model(model_name, inference.dtype, inference.device, float32_head=config.float32_head)
    learner = LocalLearner(PolicyModel(module, config.learner.lora, config.seed), config, config.sampling.temperature)
    if not learner.forward.shares_prefixes:
        log.warning("%s cannot use tree attention, so its rows go through it one at a time", model_name)
    if checkpoint:
        checkpoint.load_into(learner)
    release_freed_memory()
    return learner
