"""Translating a config into verl's Hydra overrides."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sandgym.envs.datasets.family import DEFINED_FAMILIES
from sandgym.envs.datasets.sources import list_named_sources
from sandgym.errors import ConfigError, shorten_error
from sandgym.integrations.verl.shared_dir import SharedDir
from sandgym.loops.config import Config
from sandgym.loops.verl_config import VerlTrainer
from sandgym.plugins import GIVEN_IN_PYTHON
from sandgym.runs.folder import PLUGIN_KEYS, remove_secrets
from sandgym.trainer.losses import DPPO_MAX_RATIO

log = logging.getLogger(__name__)

ACTOR = "actor_rollout_ref.actor"
ROLLOUT = "actor_rollout_ref.rollout"
MODEL = "actor_rollout_ref.model"
USE_EMBEDDED = "leave it out, or use the embedded trainer"
# Each key that verl has no equivalent of, and the workaround.
NO_EQUIVALENT = {
    "sft_steps": "run the warm start on the embedded trainer, and give its checkpoint as model",
    "restore": "give the checkpoint as model",
    "max_staleness": "sandgym runs verl's synchronous mode; set it to 0",
    "device": "leave it out, and set trainer.gpus_per_node",
    "ppo.value_lr": "verl's critic is a model of its own; put critic.optim.lr in trainer.overrides",
    "ppo.value_weight": "verl's critic is a model of its own; leave it out",
    **dict.fromkeys(("learner.ranks", "learner.rank_timeout", "workers", "ray"), "see the keys under trainer"),
    "learner.lora": "verl saves no merged model of it; set it to null",
    **dict.fromkeys(
        (
            "learner.decay_steps", "draw_by_pass_rate", "curriculum", "shuffle_rewards", "max_logprob_gap",
            "float32_head", "callbacks", "keep_best", "eval.enabled", "loss.credit", "loss.credit_discount",
            "loss.scale_by_batch_std", "learner.audit_steps", "islands", "checkpoint_store",
        ),
        USE_EMBEDDED,
    ),
}  # fmt: skip
LOSS_MODES = {"clip": "vanilla", "gspo": "gspo", "cispo": "cispo", "dppo": "dppo_tv"}


def check_supported(config: Config, trainer: VerlTrainer) -> None:
    """Raise ConfigError for a setting that verl cannot honour."""
    if config.algorithm not in ("grpo", "ppo"):
        raise ConfigError(f"algorithm: verl trains grpo and ppo; use the embedded trainer for {config.algorithm}")
    if config.loss.advantage not in ("grpo", "dr_grpo", "rloo"):
        raise ConfigError(f"loss.advantage: verl cannot use {config.loss.advantage}; {USE_EMBEDDED}")
    if config.loss.has_custom_policy:
        raise ConfigError(f"loss.policy: verl cannot use {config.loss.policy}; {USE_EMBEDDED}")
    if config.loss.aggregation == "prompt-mean":
        raise ConfigError(f"loss.aggregation: verl has no prompt-mean; {USE_EMBEDDED}")
    refused = [f"{key}: {workaround}" for key, workaround in NO_EQUIVALENT.items() if config.changed(key)]
    if refused:
        raise ConfigError("\n".join(["trainer=verl has no equivalent of these:", *refused]))
    engine_options = config.engine.model_dump(exclude_defaults=True)
    if engine_options:
        raise ConfigError(
            f"engine.{next(iter(engine_options))}: verl runs vLLM itself; set engine=embedded or leave it out, "
            "and see trainer.tensor_parallel and trainer.gpu_memory"
        )
    if config.groups_per_step % config.learner.mini_batches:
        raise ConfigError("learner.mini_batches: under verl it must divide groups_per_step")
    if trainer.worker_count > min(config.concurrency, config.groups_per_step):
        raise ConfigError("trainer.workers: each needs a share of concurrency and of groups_per_step; lower it")
    for key, options in config.model_dump(mode="json", include=set(PLUGIN_KEYS)).items():
        if remove_secrets({key: options})[key] != options:
            raise ConfigError(f"{key}: workers read the stored config, which has no secrets; use a variable instead")
        if f"{GIVEN_IN_PYTHON}:" in str(options):
            raise ConfigError(f"{key}: verl's workers cannot get an object of this program; name it as module:attr")
    for source in (*config.tasks, *config.eval.tasks):
        is_findable = (
            source.path not in DEFINED_FAMILIES or source.path in list_named_sources() or Path(source.path).exists()
        )
        if not is_findable:
            raise ConfigError(f"tasks: only this process knows '{source.path}'; give its file, or module:attr")
    if config.learner.final_lr_ratio < 1:
        log.warning("under verl, the learning rate falls to learner.final_lr_ratio along a cosine, and not a line")


def hydra_overrides(
    config: Config, trainer: VerlTrainer, shared_dir: SharedDir, context: int, *, evaluate: bool
) -> list[str]:
    """Translate `config` into verl's command-line overrides. `evaluate` is whether verl begins with an evaluation."""
    fixed = _fixed_settings(config, trainer, shared_dir) | {"trainer.val_before_train": evaluate}
    fixed_keys = {key.lstrip("+") for key in fixed}
    for override in trainer.overrides:
        key = override.partition("=")[0].lstrip("+~")
        if key in fixed_keys:
            raise ConfigError(f"trainer.overrides: {key} follows from sandgym's own settings; change those instead")
    settings = fixed | _hardware_settings(config, trainer, context) | _algorithm_settings(config)
    return [*(f"{key}={_format_value(value)}" for key, value in settings.items()), *trainer.overrides]


def validate(overrides: Sequence[str]) -> Any:
    """Compose verl's config, and return it after its own checks and some that it leaves until its GPUs are busy."""
    from hydra import compose, initialize_config_module
    from verl.trainer.ppo import core_algos
    from verl.trainer.ppo.utils import need_critic, need_reference_policy
    from verl.utils.config import omega_conf_to_dataclass, validate_config

    try:
        with initialize_config_module("verl.trainer.config", version_base=None):
            composed = compose("ppo_trainer", list(overrides))
        validate_config(composed, need_reference_policy(composed), need_critic(composed))
        actor = composed.actor_rollout_ref.actor
        omega_conf_to_dataclass(composed.actor_rollout_ref.rollout)
        core_algos.get_adv_estimator_fn(composed.algorithm.adv_estimator)
        core_algos.get_policy_loss_fn(actor.policy_loss.loss_mode)
        if actor.ppo_mini_batch_size > composed.data.train_batch_size:
            raise ValueError("ppo_mini_batch_size is more than groups_per_step")
        if "file" not in composed.trainer.logger:
            raise ValueError("trainer.logger must keep 'file', which the run's metrics come from")
    except Exception as error:  # Hydra's, OmegaConf's, and plain assertions
        raise ConfigError(f"trainer.overrides: verl refuses them: {shorten_error(error)}") from error
    return composed


def _fixed_settings(config: Config, trainer: VerlTrainer, shared_dir: SharedDir) -> dict[str, Any]:
    """The settings that the loop and the run folder rely on, and so cannot be overridden."""
    folder = Path(config.model or "").expanduser()
    return {
        "data.train_files": shared_dir.dataset("train"),
        "data.val_files": shared_dir.dataset("eval"),
        "data.shuffle": False,
        "data.train_batch_size": config.groups_per_step,
        f"{MODEL}.path": folder.resolve() if folder.exists() else config.model,
        f"{ROLLOUT}.n": config.group_size,
        f"{ROLLOUT}.val_kwargs.n": 1,
        f"{ROLLOUT}.agent.agent_loop_config_path": shared_dir.registration,
        f"{ROLLOUT}.agent.num_workers": trainer.worker_count,
        f"{ACTOR}.checkpoint.save_contents": ["model", "optimizer", "extra", "hf_model"],
        "algorithm.filter_groups.enable": False,  # it has no cap, and passes over groups with an aborted episode
        "trainer.use_v1": True,
        "trainer.v1.trainer_mode": "sync",
        "trainer.v1.sampler.sync_refill_failed_groups": True,
        "trainer.total_training_steps": config.steps,
        "trainer.test_freq": config.eval_every or config.steps,
        "trainer.save_freq": config.checkpoint_every or config.steps,
        "trainer.default_local_dir": shared_dir.checkpoints,
        "trainer.resume_mode": "auto",
        "+ray_kwargs.ray_init.address": trainer.address or "local",
        "+ray_kwargs.ray_init.runtime_env.env_vars.VERL_FILE_LOGGER_PATH": shared_dir.metrics,
    }


def _hardware_settings(config: Config, trainer: VerlTrainer, context: int) -> dict[str, Any]:
    tokens = max(config.learner.micro_batch_tokens, context)  # verl never splits a row
    settings = {
        "trainer.nnodes": trainer.nodes,
        "trainer.n_gpus_per_node": trainer.gpus_per_node,
        "trainer.logger": ["console", "file"],
        "trainer.project_name": "sandgym",
        "trainer.experiment_name": config.algorithm,
        "trainer.max_actor_ckpt_to_keep": config.keep_checkpoints,
        "trainer.max_critic_ckpt_to_keep": config.keep_checkpoints,
        "hydra.run.dir": ".",
        "hydra.output_subdir": None,
        "hydra/job_logging": "disabled",
        "data.dataloader_num_workers": 0,
        "reward.num_workers": 1,  # rewards come with the rows
        # Where history is rewritten, a row's prompt can be nearly all of the context.
        "data.max_prompt_length": context,
        "data.max_response_length": context,
        f"{ROLLOUT}.name": "vllm",
        f"{ROLLOUT}.max_model_len": context,
        f"{ROLLOUT}.tensor_model_parallel_size": trainer.tensor_parallel,
        f"{ROLLOUT}.gpu_memory_utilization": trainer.gpu_memory,
        f"{MODEL}.enable_gradient_checkpointing": config.learner.gradient_checkpointing,
        f"{ACTOR}.strategy": "fsdp2",
        f"{ACTOR}.use_dynamic_bsz": True,
        f"{ACTOR}.ppo_max_token_len_per_gpu": tokens,
    }
    fsdp_sections = [f"{ACTOR}.fsdp_config", "actor_rollout_ref.ref.fsdp_config"]
    if config.algorithm == "ppo":
        fsdp_sections.append("critic.fsdp")
        settings |= {
            "critic.strategy": "fsdp2",
            "critic.model.path": "${actor_rollout_ref.model.path}",
            "critic.model.enable_gradient_checkpointing": config.learner.gradient_checkpointing,
            "critic.ppo_max_token_len_per_gpu": tokens,
        }
    if config.dtype in ("float32", "float16"):
        settings[f"{ROLLOUT}.dtype"] = config.dtype
        settings |= {f"+{part}.mixed_precision.param_dtype": config.dtype for part in fsdp_sections}
    return settings


def _algorithm_settings(config: Config) -> dict[str, Any]:
    learner = config.learner
    loss = config.loss
    rho = config.rho
    temperature = config.sampling.temperature
    eval_temperature = temperature if config.eval.temperature is None else config.eval.temperature
    settings: dict[str, Any] = {
        f"{ROLLOUT}.temperature": temperature,
        f"{ROLLOUT}.val_kwargs.temperature": eval_temperature,
        f"{ACTOR}.optim.lr": learner.lr,
        f"{ACTOR}.optim.weight_decay": learner.weight_decay,
        f"{ACTOR}.optim.clip_grad": learner.max_grad_norm,
        # verl's constant schedule would spend the first step at a rate of 0. A flat cosine warms up as ours does.
        f"{ACTOR}.optim.lr_scheduler_type": "cosine",
        f"{ACTOR}.optim.zero_indexed_step": False,
        f"{ACTOR}.optim.lr_warmup_steps": learner.warmup_steps + 1,
        f"{ACTOR}.optim.min_lr_ratio": learner.final_lr_ratio,
        f"{ACTOR}.ppo_epochs": learner.epochs,
        f"{ACTOR}.ppo_mini_batch_size": config.groups_per_step // learner.mini_batches,
        f"{ACTOR}.policy_loss.loss_mode": LOSS_MODES[loss.policy],
        f"{ACTOR}.clip_ratio_low": loss.clip,
        f"{ACTOR}.clip_ratio_high": loss.clip_high or loss.clip,
        f"{ACTOR}.loss_agg_mode": loss.effective_aggregation,
        f"{ACTOR}.loss_scale_factor": loss.norm_tokens,
        f"{ACTOR}.entropy_coeff": loss.entropy,
        f"{ACTOR}.use_kl_loss": loss.kl > 0,
        f"{ACTOR}.kl_loss_coef": loss.kl,
        f"{ACTOR}.kl_loss_type": "k1+" if loss.kl_estimator == "k1" else loss.kl_estimator,  # with k2's gradient
        "algorithm.rollout_correction.rollout_is": None if rho.correction == "none" else rho.level,
        "algorithm.rollout_correction.rollout_is_threshold": (
            f"{rho.low}_{rho.high}" if rho.correction == "mask" else rho.high
        ),
    }
    if loss.policy == "dppo":
        settings[f"{ACTOR}.clip_ratio_c"] = DPPO_MAX_RATIO
    if config.algorithm == "ppo":
        return settings | {
            "algorithm.adv_estimator": "gae",
            "algorithm.gamma": config.ppo.gamma,
            "algorithm.lam": config.ppo.lam,
            "critic.cliprange_value": config.ppo.value_clip,
        }
    return settings | {
        "algorithm.adv_estimator": "rloo" if loss.advantage == "rloo" else "grpo",
        "algorithm.norm_adv_by_std_in_grpo": loss.advantage == "grpo",
    }


def _format_value(value: Any) -> str:
    """Write a value in Hydra's grammar, where a bare 0.5_2 is a number and a comma makes a sweep."""
    if isinstance(value, list):
        return f"[{','.join(map(_format_value, value))}]"
    if isinstance(value, str | Path):
        return '"{}"'.format(str(value).replace('"', r"\""))
    return json.dumps(value)
