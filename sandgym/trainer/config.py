"""The settings of an update. They stand apart from the learner, so that reading a config does not load torch."""

import inspect
from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from sandgym import plugins
from sandgym.plugins import PluginName
from sandgym.trainer.advantages import ESTIMATORS
from sandgym.trainer.algorithms import ALGORITHMS
from sandgym.trainer.algorithms.base import Algorithm
from sandgym.utils.settings import Settings, expand_shorthand, one_or_more

Aggregation = Literal["token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"]
KlEstimator = Literal["k1", "abs", "k2", "k3"]
POLICY_LOSSES = "clip", "gspo", "cispo", "dppo"


class LoraConfig(Settings):
    """Low-rank adapters, which are trained in place of the model's own weights."""

    rank: int = Field(default=16, ge=1, le=512)
    """The rank of each adapter."""
    alpha: PositiveInt = 32
    """An adapter's output is scaled by `alpha` over `rank`."""
    targets: tuple[str, ...] = ()
    """The names of the layers to adapt, such as `q_proj`. Unset, every linear layer but the output, which leaves out
    the fused experts of a mixture."""
    merge_checkpoints: bool = False
    """Save the whole model, with the adapter merged in, in every checkpoint, and not only in `final` and `best`."""


class LearnerConfig(Settings):
    """The optimizer, its schedule, and how a batch is split."""

    lr: PositiveFloat = 1e-6
    """AdamW's learning rate."""
    warmup_steps: NonNegativeInt = 0
    """The learning rate rises linearly over this many steps."""
    decay_steps: PositiveInt | None = None
    """The learning rate then falls linearly over this many steps. Unset, all the steps after the warm-up."""
    final_lr_ratio: float = Field(default=1.0, ge=0, le=1)
    """The share of `lr` that the learning rate falls to."""
    weight_decay: float = Field(default=0.0, ge=0)
    """AdamW's weight decay."""
    max_grad_norm: PositiveFloat = 1.0
    """Gradients are clipped to this norm."""
    epochs: PositiveInt = 1
    """Passes over each step's batch."""
    mini_batches: PositiveInt = 1
    """Optimizer updates in each epoch."""
    micro_batch_tokens: PositiveInt = 1024
    """Tokens in one forward pass, which changes [memory and time](models.md#memory), and not the result. A longer
    row runs alone, and recomputes the activations of as many layers as it must to take no more."""
    gradient_checkpointing: bool = False
    """Recompute the activations of all layers in the backward pass, which takes the least memory."""
    lora: LoraConfig | None = None
    """Set any of its keys, or `{}`, to train LoRA adapters. Unset, all weights are trained."""
    ranks: PositiveInt = 1
    """The processes that FSDP2 [shards](scaling.md#a-sharded-learner) the model over, with one GPU each."""
    rank_timeout: PositiveFloat = 1800
    """Seconds that ranks wait for one that is stuck, before the run stops. One that dies is noticed at once."""
    audit_steps: Annotated[tuple[PositiveInt, ...], BeforeValidator(one_or_more)] = ()
    """The steps whose gradient is written to `gradients/`, for an [audit](scaling.md#the-gradient-audit)."""

    @property
    def updates_per_step(self) -> int:
        """How many times the optimizer steps on one batch."""
        return self.epochs * self.mini_batches

    def learning_rate(self, step: int, steps: int) -> float:
        """The learning rate of step `step`, counted from 1, in a run of `steps`."""
        if step <= self.warmup_steps:
            return self.lr * step / (self.warmup_steps + 1)
        decay_steps = self.decay_steps or steps - self.warmup_steps
        progress = min(1, (step - self.warmup_steps - 1) / decay_steps)
        return self.lr * (1 - progress * (1 - self.final_lr_ratio))


class LossConfig(Settings):
    """The advantage estimator, the policy loss, the KL penalty and the entropy bonus."""

    advantage: PluginName = "grpo"
    """GRPO's advantage estimator: `grpo`, `dr_grpo`, `rloo`, or a function of your own as `module:attr`."""
    scale_by_batch_std: bool = False
    """Divide advantages by their standard deviation over the whole batch, as ScaleRL does after `dr_grpo`."""
    credit: Literal["episode", "step"] = "episode"
    """Whether a reply in a multi-step task is [credited](training.md#credit-within-an-episode) with the reward of the
    whole `episode`, or of its own `step`."""
    credit_discount: float = Field(default=0.0, ge=0, le=1)
    """How much of the next step's return a step is also credited with, and a reply of the next one's turn scores."""
    policy: PluginName = "clip"
    """The policy loss: `clip`, `gspo`, `cispo`, `dppo`, or a [function of your own](customizing.md#a-policy-loss) as
    `module:attr`. `clip` is PPO's, and also caps a token's loss at 3 times a negative advantage."""
    clip: float = Field(default=0.2, gt=0, le=1)
    """The ratio to the policy at the step's start is clipped at 1 - `clip`; under DPPO, a probability may fall by
    so much. That has an effect only when `learner.epochs` or `learner.mini_batches` is above 1, and the run warns
    otherwise."""
    clip_high: PositiveFloat | None = None
    """The ratio is also clipped at 1 + `clip_high`; under DPPO, a probability may rise by so much. Unset, `clip`."""
    aggregation: Aggregation | Literal["prompt-mean"] | None = None
    """How tokens' losses add up. `prompt-mean` gives each group the same weight, with a token mean inside it. Unset,
    `seq-mean-token-mean` for GSPO, and otherwise `token-mean`."""
    norm_tokens: PositiveInt = 1024
    """What `seq-mean-token-sum-norm` divides by."""
    kl: float = Field(default=0.0, ge=0)
    """The weight of the KL divergence from `model` as it was loaded."""
    kl_estimator: KlEstimator = "k3"
    """How that divergence is estimated. `k1` is logged as it is, and has the gradient of `k2`."""
    entropy: float = Field(default=0.0, ge=0)
    """The weight of a bonus for the entropy of the whole distribution at each trained token."""

    @field_validator("advantage")
    @classmethod
    def _check_advantage(cls, name: str) -> str:
        return _check_name(name, ESTIMATORS)

    @field_validator("policy")
    @classmethod
    def _check_policy(cls, name: str) -> str:
        return _check_name(name, POLICY_LOSSES)

    @model_validator(mode="after")
    def _check_custom_policy(self) -> Self:
        if self.has_custom_policy and (self.changed("clip") or self.changed("clip_high")):
            raise ValueError("clip and clip_high are for the built-in policy losses")
        return self

    @property
    def has_custom_policy(self) -> bool:
        return self.policy not in POLICY_LOSSES

    @property
    def effective_aggregation(self) -> Aggregation | Literal["prompt-mean"]:
        """`aggregation`, or its default for this policy loss."""
        return self.aggregation or ("seq-mean-token-mean" if self.policy == "gspo" else "token-mean")


class RhoConfig(Settings):
    """Importance sampling. Rho is a token's probability for the learner over that for the sampler."""

    correction: Literal["truncate", "mask", "none"] = "truncate"
    """Whether the importance weight is capped at `high`, set to 0 outside `low` to `high`, or not applied."""
    level: Literal["token", "sequence"] = "token"
    """With `sequence`, a token's weight is the product over its episode."""
    high: float = Field(default=2.0, ge=1)
    """The upper bound of the weight."""
    low: float = Field(default=0.5, ge=0, le=1)
    """The lower bound of the weight, for `mask`."""

    @model_validator(mode="after")
    def _check_low(self) -> Self:
        if self.correction != "mask" and self.changed("low"):
            raise ValueError("low is for correction=mask")
        return self


class PpoConfig(Settings):
    """PPO's critic."""

    gamma: float = Field(default=1.0, ge=0, le=1)
    """The discount for each sampled token."""
    lam: float = Field(default=1.0, ge=0, le=1)
    """GAE's lambda. Advantages are then whitened over the batch."""
    value_clip: PositiveFloat = 0.5
    """How far a value may move within one step before it stops giving gradient."""
    value_weight: PositiveFloat = 0.1
    """The weight of the value loss beside the policy loss, as the two share the model's layers."""
    value_lr: PositiveFloat = 1e-3
    """The value head's learning rate. It follows the schedule of `learner.lr`."""


class DpoConfig(Settings):
    """DPO's loss."""

    beta: PositiveFloat | None = None
    """What a pair's difference in log-ratios is multiplied by. Unset, 0.1, or 5 with `length_normalize`."""
    length_normalize: bool = False
    """Take the mean of an episode's log-ratios, and not their sum."""
    rank_by: Literal["task_reward", "reward"] = "task_reward"
    """What decides a pair's winner: the `task_reward`, or the `reward`, with the stored run's reward functions."""

    @property
    def effective_beta(self) -> float:
        return self.beta or (5.0 if self.length_normalize else 0.1)


class DistillConfig(Settings):
    """The two parts of a token's advantage in distillation."""

    teacher_weight: PositiveFloat = 1.0
    """The weight of the teacher's log-prob less the student's."""
    reward_weight: float = Field(default=0.0, ge=0)
    """The weight of GRPO's advantage. With 0, rewards are recorded and not trained."""


class DemonstrationsConfig(Settings):
    """What SFT and DPO train on. A bare string is short for `source`."""

    source: str = "oracle"
    """`oracle`, `policy`, or a run's folder. `demonstrations: RUN` is short for this key."""
    per_task: PositiveInt | None = None
    """Use at most so many of a task's episodes: for SFT the best, and for DPO the best and the worst. Unset, all."""
    replay: bool | None = None
    """Whether a run's episodes are played again in a sandbox. Unset, only
    [where they must be](imitation.md#stored-runs)."""
    reasoning: bool = True
    """Whether a run's replies keep their reasoning."""

    @model_validator(mode="before")
    @classmethod
    def _accept_bare_source(cls, data: Any) -> Any:
        return expand_shorthand(data, "source")

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if not self.is_stored_run and (self.changed("replay") or self.changed("reasoning")):
            raise ValueError("replay and reasoning are for a run's folder")
        if self.source == "oracle" and self.per_task:
            raise ValueError("per_task: the oracle has only one solution for each task")
        return self

    @model_serializer(mode="wrap")
    def _serialize(self, serialize: SerializerFunctionWrapHandler) -> Any:
        """Write a bare source, if no other key is set."""
        return self.source if self == DemonstrationsConfig(source=self.source) else serialize(self)

    @property
    def is_stored_run(self) -> bool:
        return self.source not in ("oracle", "policy")


class TrainConfig(Settings):
    """The part of a run's config that decides an update."""

    seed: int = 0
    """The seed of task draws and sampling."""
    algorithm: PluginName = "grpo"
    """`grpo`, `ppo`, `sft`, `dpo`, `distill`, or a [class of your own](customizing.md#an-algorithm) as `module:attr`.
    See [which to choose](training.md#which-method)."""
    drop_groups_by: Literal["task_reward", "reward"] = "task_reward"
    """GRPO drops a group if this is the same in all its episodes. With `reward`, a group that only the reward
    functions tell apart is trained too, as a task that only a judge can grade needs."""
    learner: LearnerConfig = LearnerConfig()
    loss: LossConfig = LossConfig()
    rho: RhoConfig = RhoConfig()
    ppo: PpoConfig = PpoConfig()
    dpo: DpoConfig = DpoConfig()
    distill: DistillConfig = DistillConfig()
    demonstrations: DemonstrationsConfig = DemonstrationsConfig()

    @field_validator("algorithm")
    @classmethod
    def _check_algorithm(cls, name: str) -> str:
        if _check_name(name, ALGORITHMS) not in ALGORITHMS:
            algorithm = plugins.load(name)
            if not (inspect.isclass(algorithm) and issubclass(algorithm, Algorithm)) or inspect.isabstract(algorithm):
                raise ValueError(f"{name} must be a subclass of sandgym.Algorithm with a method `loss`")
        return name

    @model_validator(mode="after")
    def _refuse_unused_keys(self) -> Self:
        for key in self.make_algorithm().unused_keys:
            if self.changed(key):
                raise ValueError(f"{key}: algorithm={self.algorithm} has no use for it; leave it out")
        return self

    def make_algorithm(self) -> Algorithm:
        """Build the algorithm that `algorithm` names."""
        algorithm: type[Algorithm] = ALGORITHMS.get(self.algorithm) or plugins.load(self.algorithm)
        return algorithm(self)

    def copy_for_ranks(self) -> Self:
        """Return the config to send to ranks. A subclass leaves out its Python objects, which may not pickle."""
        return self

    @property
    def needs_reference(self) -> bool:
        """Whether tokens are also scored by `model` as it was loaded."""
        return self.loss.kl > 0 or "reference_logprobs" in self.make_algorithm().required_scores


def _check_name(name: str, built_in: Collection[str]) -> str:
    if name not in built_in and ":" not in name:
        raise ValueError(f"none is named '{name}'; choose from {', '.join(built_in)}, or give module:attr")
    return name
