"""`sandgym train` with `trainer: verl`: write verl's inputs, start it, and supervise it."""

import asyncio
import logging
import os
import shutil
import sys
import time
import warnings
from asyncio.subprocess import Process
from collections.abc import Sequence
from contextlib import AsyncExitStack, redirect_stdout, suppress
from importlib.util import find_spec
from pathlib import Path

from sandgym.errors import ConfigError, RunError
from sandgym.integrations.verl.dataset import check_same_tasks, write_inputs
from sandgym.integrations.verl.log_reader import LogReader
from sandgym.integrations.verl.overrides import check_supported, hydra_overrides, validate
from sandgym.integrations.verl.shared_dir import HEARTBEAT_SECONDS, SharedDir
from sandgym.loops.config import Config
from sandgym.loops.reporting.callbacks import Callback
from sandgym.loops.resume import check_config_changes, find_run_to_resume
from sandgym.loops.rollout.pool import RolloutPool
from sandgym.loops.training.checkpointing import reopen_run
from sandgym.loops.training.setup import check_trainable
from sandgym.loops.verl_config import VerlTrainer
from sandgym.runs import checkpoints
from sandgym.runs.checkpoints import Cursor, Progress
from sandgym.runs.folder import RunFolder
from sandgym.utils import owner
from sandgym.utils.aio import run_shielded
from sandgym.utils.processes import PARENT_DEATH_WRAPPER, error_tail, path_with, spawn

log = logging.getLogger(__name__)

SILENT_SECONDS = 24 * HEARTBEAT_SECONDS  # after which a worker on another node counts as dead
EXIT_SECONDS = 15
# A resume cannot change these, because verl's checkpoint brings back its own schedule.
SCHEDULE_KEYS = "learner.lr", "learner.warmup_steps", "learner.final_lr_ratio"


async def train_on_verl(
    config: Config, trainer: VerlTrainer, out: Path | None, callback: Callback, *, resume: bool, dry_run: bool
) -> RunFolder:
    """Train in verl's processes. With `dry_run`, write the run folder and only report the command."""
    async with AsyncExitStack() as stack:
        pool = await stack.enter_async_context(RolloutPool(config, shares=trainer.worker_count))
        model_name = check_trainable(config, pool.agents)
        resumed = find_run_to_resume(out, resume, "train")
        if resumed:
            stack.enter_context(resumed.lock())
        check_supported(config, trainer)
        package = "pyarrow" if dry_run else "verl"
        if not find_spec(package):
            raise ConfigError(f"trainer: {package} is not installed; install sandgym[verl], or see `make cuda-verl`")
        if resumed:
            check_config_changes(resumed, config, also_fixed=SCHEDULE_KEYS)
        tasks = await pool.prepare_training(runs_agent=False)
        if resumed and SharedDir(resumed.path).saved_step():
            check_same_tasks(config, SharedDir(resumed.path), tasks.train)
        callback.on_phase("checking verl's settings")
        context = await asyncio.to_thread(_context_length, config, model_name, dry_run)
        await asyncio.to_thread(_validate, hydra_overrides(config, trainer, SharedDir(Path()), context, evaluate=True))

        folder = resumed or stack.enter_context(RunFolder.create(out, config.dump_for_run_folder(), "train"))
        shared_dir = SharedDir(folder.path.resolve())
        step, metrics_written = _rewind(folder, shared_dir, config) if resumed else (0, False)
        shared_dir.clear()
        await asyncio.to_thread(write_inputs, config, shared_dir, tasks)
        log_reader = LogReader(shared_dir, folder, callback, config.make_algorithm())
        command = [sys.executable, "-m", "verl.trainer.main_ppo"]
        command += hydra_overrides(config, trainer, shared_dir, context, evaluate=not metrics_written)
        if dry_run:
            callback.on_command(command)
            return folder

        if step < config.steps or not metrics_written:
            log.info("starting verl; its output is in %s", shared_dir.log)
            callback.on_phase("training on verl")
            try:
                await _supervise(command, shared_dir, log_reader, config.steps)
            finally:
                await run_shielded(_clean_up(shared_dir, log_reader, pool))
        progress = Progress(config.steps, Cursor(tasks.train.digest(config.seed)))
        await run_shielded(asyncio.to_thread(_save_final_model, config, folder, shared_dir, progress))
    return folder


def _context_length(config: Config, model_name: str, dry_run: bool) -> int:
    """Find the context length, and check the chat template. A dry run fetches nothing of the model unless it must."""
    if dry_run and config.limits.context:
        return config.limits.context
    from sandgym.policy import models
    from sandgym.policy.chat_files import make_template

    if models.find_adapter_base(model_name):
        raise ConfigError(f"model: verl needs a whole model; run: sandgym merge {model_name} --out DIR")
    hf_config = models.load_hf_config(model_name)
    tokenizer = models.load_tokenizer(model_name)
    make_template(model_name, tokenizer, hf_config, config.template_options, config.renderer)
    return models.resolve_context(model_name, hf_config, config.limits.context)


def _validate(overrides: Sequence[str]) -> None:
    if not find_spec("verl"):
        log.warning("verl is not installed here, so it has not checked the command")
        return
    with open(os.devnull, "w") as devnull, redirect_stdout(devnull), warnings.catch_warnings(action="ignore"):
        validate(overrides)


def _rewind(folder: RunFolder, shared_dir: SharedDir, config: Config) -> tuple[int, bool]:
    """Go back to verl's last checkpoint. Returns its step, and whether that step has its line of metrics."""
    step = shared_dir.saved_step()
    if step > config.steps:
        raise ConfigError(f"steps: this run is at step {step} already; raise steps")
    LogReader(shared_dir, folder, Callback(), config.make_algorithm()).catch_up()
    shared_dir.clear()
    reopen_run(folder, config, step)
    metrics_written = any(line["step"] == step for line in folder.metrics())
    last_kept_step = {"train": step - 1, "eval": step if metrics_written else step - 1}
    folder.archive_lines("metrics.jsonl", lambda line: line["step"] <= step)
    folder.archive_lines("episodes.jsonl", lambda episode: episode["step"] <= last_kept_step[episode["split"]])
    log.info("resuming %s at step %d", folder.path, step)
    return step, metrics_written


async def _supervise(command: Sequence[str], shared_dir: SharedDir, log_reader: LogReader, steps: int) -> None:
    """Run verl to its end, and record its output. Raises RunError if it fails, or would wait for ever."""
    # Each worker's last heartbeat, and when we first saw it: another node's clock is not ours.
    heartbeats: dict[Path, tuple[float, float]] = {}

    def is_lost(worker_file: Path) -> bool:
        heartbeat = worker_file.stat().st_mtime
        if worker_file not in heartbeats or heartbeats[worker_file][0] != heartbeat:
            heartbeats[worker_file] = heartbeat, time.monotonic()
        silent_seconds = time.monotonic() - heartbeats[worker_file][1]
        return owner.is_dead(worker_file.stem) or silent_seconds > SILENT_SECONDS

    env = {"RAY_USAGE_STATS_ENABLED": "0", "PYTHONUNBUFFERED": "1", **os.environ, "PATH": path_with(sys.executable)}
    async with spawn(["sh", "-c", PARENT_DEATH_WRAPPER, str(shared_dir.log), *command], env=env) as process:
        while not await _exits_within(process, 0.5):
            log_reader.catch_up()
            if shared_dir.failure():
                raise RunError(shared_dir.failure())
            # verl would wait for a lost worker's episodes for ever.
            if any(map(is_lost, shared_dir.worker_files())) and not await _exits_within(process, EXIT_SECONDS):
                log_reader.catch_up()
                if log_reader.last_step < steps:
                    raise RunError("one of verl's workers died; continue with --resume")
    log_reader.catch_up()
    if shared_dir.failure():
        raise RunError(shared_dir.failure())
    if log_reader.last_step < steps:
        raise RunError(f"verl stopped early. {shared_dir.log} says:\n{error_tail(shared_dir.log)}")


async def _exits_within(process: Process, seconds: float) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await process.wait()
    return process.returncode is not None


async def _clean_up(shared_dir: SharedDir, log_reader: LogReader, pool: RolloutPool) -> None:
    """Remove the workers' VMs and containers, since Ray kills workers with no warning."""
    labels = [worker_file.stem for worker_file in shared_dir.worker_files()]
    deadline = time.monotonic() + EXIT_SECONDS
    while any(map(owner.lives_here, labels)) and time.monotonic() < deadline:  # one could still start a VM
        await asyncio.sleep(0.2)
    owner.KNOWN_DEAD.update(labels)
    await pool.sweep_or_warn()
    log_reader.catch_up()


def _save_final_model(config: Config, folder: RunFolder, shared_dir: SharedDir, progress: Progress) -> None:
    """Make checkpoints/final from the Hugging Face model in verl's last checkpoint."""
    from sandgym.policy import models
    from sandgym.policy.chat_files import make_template, save_chat_files

    def link_or_copy(source: str, target: str) -> None:
        if source.endswith(".safetensors"):  # the rest may be written over
            with suppress(OSError):
                os.link(source, target)
                return
        shutil.copy(source, target)

    def write_files(target: Path) -> None:
        saved = shared_dir.checkpoints / f"global_step_{progress.step}/actor/huggingface"
        shutil.copytree(saved, target, copy_function=link_or_copy, dirs_exist_ok=True)
        name = str(saved)
        tokenizer = models.load_tokenizer(name)
        hf_config = models.load_hf_config(name)
        template = make_template(name, tokenizer, hf_config, config.template_options, config.renderer)
        save_chat_files(template, config.sampling.temperature, target)

    if not folder.checkpoint().exists():
        checkpoints.write(folder.checkpoint(), progress, write_files)
