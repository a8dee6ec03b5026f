"""The settings of an update. They stand apart from the learner, so that reading a config does not load torch."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from sandgym.trainer.advantages import ESTIMATORS
from sandgym.trainer.algorithms import ALGORITHMS
from sandgym.trainer.algorithms.base import Algorithm
from sandgym.utils.settings import Settings

Aggregation = Literal["token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"]
KlEstimator = Literal["k1", "abs", "k2", "k3"]


class LoraConfig(Settings):
    """Low-rank adapters, which are trained in place of the model's own weights."""

    rank: int = Field(default=16, ge=1, le=512)
    """The rank of each adapter."""
    alpha: PositiveInt = 32
    """An adapter's output is scaled by `alpha` over `rank`."""
    targets: tuple[str, ...] = ()
    """The names of the layers to adapt, such as `q_proj`. Unset, every linear layer but the output, which leaves out
    the fused experts of a mixture."""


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
    """The advantage estimator, the policy loss and the KL penalty."""

    advantage: str = "grpo"
    """GRPO's advantage estimator: `grpo`, `dr_grpo`, `rloo`, or a function of your own as `module:attr`."""
    policy: Literal["clip", "gspo", "cispo"] = "clip"
    """The policy loss. `clip` is PPO's, and also caps a token's loss at 3 times a negative advantage."""
    clip: float = Field(default=0.2, gt=0, le=1)
    """The ratio to the policy at the step's start is clipped at 1 - `clip`. That has an effect only when
    `learner.epochs` or `learner.mini_batches` is above 1, and the run warns otherwise."""
    clip_high: PositiveFloat | None = None
    """The ratio is also clipped at 1 + `clip_high`. Unset, `clip`."""
    aggregation: Aggregation | None = None
    """How tokens' losses add up. Unset, `seq-mean-token-mean` for GSPO, and otherwise `token-mean`."""
    norm_tokens: PositiveInt = 1024
    """What `seq-mean-token-sum-norm` divides by."""
    kl: float = Field(default=0.0, ge=0)
    """The weight of the KL divergence from `model` as it was loaded."""
    kl_estimator: KlEstimator = "k3"
    """How that divergence is estimated. `k1` is logged as it is, and has the gradient of `k2`."""

    @field_validator("advantage")
    @classmethod
    def _check_advantage(cls, name: str) -> str:
        if name not in ESTIMATORS and ":" not in name:
            raise ValueError(f"none is named '{name}'; choose from {', '.join(ESTIMATORS)}, or give module:attr")
        return name

    @property
    def effective_aggregation(self) -> Aggregation:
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


class TrainConfig(Settings):
    """The part of a run's config that decides an update."""

    seed: int = 0
    """The seed of task draws and sampling."""
    algorithm: str = "grpo"
    """`grpo`, `ppo` or `sft`: see [Training](training.md#algorithms)."""
    drop_groups_by: Literal["task_reward", "reward"] = "task_reward"
    """GRPO drops a group if this is the same in all its episodes. With `reward`, a group that only the reward
    functions tell apart is trained too, as a task that only a judge can grade needs."""
    learner: LearnerConfig = LearnerConfig()
    loss: LossConfig = LossConfig()
    rho: RhoConfig = RhoConfig()
    ppo: PpoConfig = PpoConfig()

    @field_validator("algorithm")
    @classmethod
    def _check_algorithm(cls, name: str) -> str:
        if name not in ALGORITHMS:
            raise ValueError(f"none is named '{name}'; choose from {', '.join(ALGORITHMS)}")
        return name

    @model_validator(mode="after")
    def _refuse_unused_keys(self) -> Self:
        for key in self.make_algorithm().unused_keys:
            if self.changed(key):
                raise ValueError(f"{key}: algorithm={self.algorithm} has no use for it; leave it out")
        return self

    def make_algorithm(self) -> Algorithm:
        """Build the algorithm that `algorithm` names."""
        return ALGORITHMS[self.algorithm](self)
