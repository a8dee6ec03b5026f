"""The checks behind `--resume`, for both `run` and `train`: which folder goes on, and what may change."""

import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

from sandgym.errors import ConfigError
from sandgym.loops.config import Config, load_config
from sandgym.rewards import judge_config
from sandgym.runs.folder import RunFolder, check_out_is_unused, remove_secrets
from sandgym.utils.settings import flatten_keys

log = logging.getLogger(__name__)

# What is not listed would change what the stored weights, moments, draws or curves mean.
MUTABLE_KEYS = (
    "concurrency", "retries", "max_aborts", "provider", "images", "device", "dtype", "engine", "per_task", "split",
    "count", "steps", "max_staleness", "max_refills", "max_logprob_gap", "eval_every", "checkpoint_every",
    "prestart_sandboxes", "float32_head", "callbacks", "keep_best", "curriculum", "teacher.engine",
    "learner.lora.merge_checkpoints", "eval.enabled", "learner.ranks", "learner.rank_timeout", "learner.audit_steps",
    "workers", "ray", "checkpoint_store", "islands.timeout", "islands.store",
    "keep_checkpoints", "learner.lr", "learner.warmup_steps", "learner.decay_steps", "learner.final_lr_ratio",
    "sft_lr", "ppo.value_lr", "trainer", "coplayers.engine", "trackers",
    "learner.max_grad_norm", "learner.micro_batch_tokens", "learner.gradient_checkpointing",
    "record_diffs", "skip_broken", "host_env", "grading.package_cache_mb",
    "tasks",  # they may have moved, and the cursor tells whether they are the same
)  # fmt: skip
FIXED_SUBKEYS = "trainer.name.", "engine.options."  # which are not mutable with the rest of their tables


def find_run_to_resume(out: Path | None, resume: bool, command: str) -> RunFolder | None:
    """Open the run of `command` in `out` if it is to be resumed. Otherwise check that a new run can go there."""
    if not resume:
        check_out_is_unused(out, "choose a new folder, or continue it with --resume")
        return None
    if not out:
        raise ConfigError("--resume needs --out, the folder of the run to continue")
    if not (out / "config.yaml").exists():
        check_out_is_unused(out, "it holds no run to resume")
        log.info("there is no run in %s yet, so this one starts from the beginning", out)
        return None
    folder = RunFolder.open(out)
    if folder.read_config().get("made_by") != command:
        contents = "an evaluation by `sandgym run`, and no training" if command == "train" else "a training run"
        raise ConfigError(f"--resume: {out} holds {contents}")
    return folder


def load_stored_config(folder: RunFolder, config: Config) -> Config:
    """Load the config of the run that `config` resumes. An algorithm that was a Python object is taken from that."""
    is_same_algorithm = folder.read_config().get("algorithm") == config.algorithm
    return load_config(folder.config_path, {"algorithm": config.algorithm} if is_same_algorithm else {})


def check_config_changes(folder: RunFolder, config: Config, also_fixed: Collection[str] = ()) -> None:
    """Raise ConfigError if `config` differs from the stored one in a key that a resume may not change."""
    stored = load_stored_config(folder, config)
    old = list_settings(stored)
    new = list_settings(config)
    changes = {
        key: f"{key} from {old.get(key)!r:.60} to {new.get(key)!r:.60}"
        for key in old | new
        if old.get(key) != new.get(key)
    }
    mutable = tuple(f"{key}." for key in MUTABLE_KEYS if key not in also_fixed)
    refused = [
        text
        for key, text in changes.items()
        if f"{key}.".startswith(FIXED_SUBKEYS) or not f"{key}.".startswith(mutable)
    ]
    if refused:
        raise ConfigError(
            f"--resume cannot change {', '.join(refused)}. Give {folder.config_path} as the config, "
            "or start a new run, perhaps with restore.path set to a checkpoint of this one"
        )
    if changes:
        log.info("resuming with changed settings: %s", ", ".join(changes.values()))


def list_settings(config: Config) -> dict[str, Any]:
    """Return the settings by dotted key, less secrets and how a judge is reached, which may both change."""
    settings = remove_secrets(config.model_dump(mode="json"))
    for reward in settings["rewards"]:
        if reward["name"] == "judge":
            for key in judge_config.CONNECTION_KEYS:
                reward.pop(key, None)
    return flatten_keys(settings)
