"""`sandgym train` on the embedded trainer: check everything, build the parts, and hand them to the training loop."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from sandgym.agents.base import Agent, uses_model
from sandgym.errors import ConfigError
from sandgym.loops.cluster import Cluster, RemoteWorkers
from sandgym.loops.config import SFT_KEY_USES, Config
from sandgym.loops.reporting.callbacks import Callback, start_recording
from sandgym.loops.resume import check_config_changes, find_run_to_resume
from sandgym.loops.rollout.pool import RolloutPool
from sandgym.loops.rollout.worker import LocalRolloutWorker
from sandgym.loops.training.best_metric import BestMetric
from sandgym.loops.training.checkpointing import (
    CheckpointWriter,
    continue_cursor,
    find_starting_checkpoint,
    rewind_run,
)
from sandgym.loops.training.data import TrainingData, load_unchecked_data, prepare_training_data
from sandgym.loops.training.empty_batches import EmptyBatchMonitor
from sandgym.loops.training.user_callbacks import TrainingRun, UserCallbacks
from sandgym.providers.quota import Quota
from sandgym.runs.checkpoint_store import CheckpointStore
from sandgym.runs.checkpoints import Progress, check_model_weights, read_manifest
from sandgym.runs.folder import RunFolder
from sandgym.runs.uploader import uploading
from sandgym.trainer.advantages import check_estimator
from sandgym.trainer.custom_loss import try_policy_loss
from sandgym.utils.aio import run_in_thread

log = logging.getLogger(__name__)


async def train_embedded(
    config: Config, out: Path | None, callback: Callback, quota: Quota | None, cluster: Cluster | None, *, resume: bool
) -> RunFolder:
    """Train by sandgym's own loop. No run folder is made or changed until everything has been checked."""
    async with AsyncExitStack() as stack:
        pool = await stack.enter_async_context(RolloutPool(config, quota))
        model_name = check_trainable(config, pool.agents)
        user_callbacks = load_user_code(config)
        store = await _open_checkpoint_store(config, out, resume=resume)
        folder = find_run_to_resume(out, resume, "train")
        if folder:
            stack.enter_context(folder.lock())
            check_config_changes(folder, config)

        workers = None
        if cluster and config.workers:
            workers = await stack.enter_async_context(cluster.start_workers("train"))
        data = await _load_data(config, pool, workers)
        await asyncio.to_thread(check_model_weights, model_name)
        checkpoint = await asyncio.to_thread(find_starting_checkpoint, config, folder, data)
        saved_progress = checkpoint.progress if checkpoint else Progress()
        start = replace(saved_progress, cursor=await asyncio.to_thread(continue_cursor, saved_progress.cursor, data))

        callback.on_phase(f"loading {model_name}")
        # Late, so that a bad config is refused before torch loads.
        from sandgym.loops.serving.teacher import TeacherScoringWorker
        from sandgym.loops.training.loop import TrainingLoop
        from sandgym.loops.training.models import start_models

        models = await start_models(config, model_name, checkpoint, cluster, callback, stack)
        on_saved: list[Callable[[Path, int], None]] = []
        if island := models.island:
            has_checkpoint = bool(checkpoint and "islands" in checkpoint.parts)
            join = partial(island.join, start.step, start.cursor.tasks, resume=resume, has_checkpoint=has_checkpoint)
            await run_in_thread(join)
            on_saved.append(island.note_checkpoint)

        # All is checked, and only now is the run folder made or changed.
        if folder:
            log.info("resuming %s at step %d", folder.path, start.step)
            metrics_written = rewind_run(folder, config, saved_progress, start.cursor)
        else:
            folder = stack.enter_context(RunFolder.create(out, config.dump_for_run_folder(), "train"))
            metrics_written = False
        if store:
            uploader = await stack.enter_async_context(uploading(store, folder, config.keep_checkpoints))
            on_saved.append(uploader.add)
            if island:
                island.last_safe_step = lambda: uploader.stored_step

        earlier_lines = folder.metrics()
        callback = start_recording(folder, callback)
        policy = models.inference.policy
        if workers:
            workers.connect(policy, callback.on_episode)
        worker = workers or LocalRolloutWorker(
            config, pool, data.splits, policy, callback.on_episode, data.demonstrations
        )
        loop = TrainingLoop(
            config=config,
            worker=TeacherScoringWorker(worker, models.teacher, config.sft_steps) if models.teacher else worker,
            learner=models.learner,
            inference=models.inference,
            callback=callback,
            checkpoints=CheckpointWriter(folder, config, models.learner, policy.template, on_saved),
            best_metric=_follow_best_metric(config, folder),
            user_callbacks=user_callbacks,
            training_run=TrainingRun(folder, data.splits.train, start.cursor.task_weights),
            empty_batches=EmptyBatchMonitor(has_trained=any(line.get("trained_tokens") for line in earlier_lines)),
            tasks_by_phase=data.tasks_by_phase,
            held_out_ids=list(data.splits.held_out),
            probe_gap=models.probe_gap,
        )
        await loop.run(start, metrics_written=metrics_written, is_new_run=not earlier_lines)
        if island:
            island.warn_if_unmerged()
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
    for key in config.unused_sft_keys:
        log.warning("%s has no effect here: %s", key, SFT_KEY_USES[key])
    if config.sft_steps >= config.steps:
        log.warning("sft_steps is %d, so all %d steps are SFT", config.sft_steps, config.steps)
    for warning in config.make_algorithm().list_warnings():
        log.warning(warning)
    return config.model


def load_user_code(config: Config) -> UserCallbacks:
    """Try a user's advantage estimator and policy loss, and load the callbacks. Raises ConfigError for a broken one."""
    check_estimator(config.loss.advantage, max(2, config.group_size))
    if config.loss.has_custom_policy:
        try_policy_loss(config.loss.policy, has_reference=config.needs_reference, has_teacher=bool(config.teacher))
    return UserCallbacks(config.callbacks)


async def _open_checkpoint_store(config: Config, out: Path | None, *, resume: bool) -> CheckpointStore | None:
    """Open the config's store, if it has one. To resume on a new machine, this downloads the run into `out`."""
    if not config.checkpoint_store:
        return None
    store = CheckpointStore(config.checkpoint_store, config.islands.index if config.islands else None)
    await asyncio.to_thread(store.prepare_folder, out, resume=resume)
    return store


def _follow_best_metric(config: Config, folder: RunFolder) -> BestMetric | None:
    """Start to follow the metric of `keep_best`, if that is set, from any best checkpoint that the run has."""
    if not config.keep_best:
        return None
    best = folder.best_checkpoint
    return BestMetric(config.keep_best, read_manifest(best).progress.metrics if best.exists() else {}, config.sft_steps)


async def _load_data(config: Config, pool: RolloutPool, workers: RemoteWorkers | None) -> TrainingData:
    """Load the tasks. With workers, only they need a provider that can run those."""
    if not workers:
        return await prepare_training_data(config, pool)
    data = await asyncio.to_thread(load_unchecked_data, config, pool, workers.skipped_tasks)
    workers.check_tasks(data.digest)
    return data
