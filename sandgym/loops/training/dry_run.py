"""`sandgym train --dry-run` on the embedded trainer: check a config on any machine, and start nothing."""

import asyncio
from pathlib import Path

from sandgym.errors import ConfigError, SandgymError, TasksNotMadeYet
from sandgym.loops.config import Config
from sandgym.loops.resume import check_config_changes, find_run_to_resume
from sandgym.loops.rollout.pool import RolloutPool
from sandgym.loops.training.data import load_unchecked_data
from sandgym.loops.training.setup import check_trainable, load_user_code


async def check_config(config: Config, out: Path | None, *, resume: bool) -> list[str]:
    """Raise ConfigError for what would be wrong on any machine, and return the lines of a report on the rest.

    It needs no GPU, and loads no weights. A provider or a model that this machine lacks is only reported.
    """
    async with RolloutPool(config) as pool:
        model_name = check_trainable(config, pool.agents)
        load_user_code(config)
        if folder := find_run_to_resume(out, resume, "train"):
            check_config_changes(folder, config)
        report = await _check_tasks(config, pool)
    return [*report, await asyncio.to_thread(_check_model, config, model_name)]


async def _check_tasks(config: Config, pool: RolloutPool) -> list[str]:
    try:
        splits = (await asyncio.to_thread(load_unchecked_data, config, pool)).splits
    except TasksNotMadeYet as error:
        return [f"Tasks and sandboxes: NOT CHECKED, as {str(error).removeprefix('tasks: ')}"]
    train = splits.train
    tasks = train.list_split("train", config.groups_per_step, config.seed)
    pool.preflight.check_agents(tasks)
    counts = f"Tasks: {len(train.fixed)} fixed, {len(train.families)} families, {len(splits.held_out)} to evaluate on"
    try:
        await pool.preflight.check(tasks)
    except SandgymError as error:
        return [counts, f"Sandboxes: NOT CHECKED, as they cannot run on this machine: {error}"]
    return [counts, "Sandboxes: the provider can run the tasks"]


def _check_model(config: Config, name: str) -> str:
    import torch

    from sandgym.loops.serving.teacher import check_teacher
    from sandgym.policy import models
    from sandgym.policy.chat_files import make_template
    from sandgym.policy.precision import name_dtype, pick_dtype
    from sandgym.trainer.memory import estimate_memory

    try:
        hf_config = models.load_hf_config(name)
        tokenizer = models.load_tokenizer(name)
    except ConfigError as error:
        return f"Model: NOT CHECKED, as this machine cannot load it: {str(error).removeprefix('model: ')}"
    make_template(name, tokenizer, hf_config, config.template_options, config.renderer)
    context = models.resolve_context(name, hf_config, config.limits.context)
    if config.teacher:
        check_teacher(config, name)
    dtype = pick_dtype("float32" if config.dtype == "auto" else config.dtype, torch.device("cpu"), stored=None)
    estimate = estimate_memory(hf_config, config, dtype, context)
    gigabytes = estimate.state / config.learner.ranks / 2**30
    return (
        f"Model: {estimate.parameters / 1e9:.2f}B parameters and a context of {context:,} tokens. In "
        f"{name_dtype(dtype)}, each of the learner's devices needs about {gigabytes:.1f} GB before activations"
    )
