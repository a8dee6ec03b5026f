"""What the learner asks of an algorithm: which episodes train, their advantages, the scores needed, and the loss."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal

from sandgym.records import Episode, Group, Trajectory
from sandgym.trainer import losses

if TYPE_CHECKING:
    from torch import Tensor

    from sandgym.trainer.config import TrainConfig

Score = Literal["old_logprobs", "current_logprobs", "reference_logprobs", "teacher_logprobs", "values"]
"""Something that costs an extra forward pass, and so is computed only on request."""

ADVANTAGE_KEYS = "drop_groups_by", "loss.advantage", "loss.scale_by_batch_std", "loss.credit", "loss.credit_discount"
"""The config keys that decide how GRPO turns a group's rewards into advantages."""

BUILT_IN_KEYS = "ppo", "rho", "dpo", "distill", *ADVANTAGE_KEYS, "loss.policy", "loss.clip", "loss.clip_high"
"""The config keys that only some built-in algorithms read, and not the learner."""


@dataclass(frozen=True)
class TrainingSequence:
    """Tokens that share one reward: an episode, or one span of a branched episode."""

    trajectory: Trajectory
    reward: float
    advantage: float = 0.0
    reply_advantages: Mapping[int, float] = field(default_factory=dict)
    """By the index of a reply's segment: its tokens' advantage, in place of `advantage`."""
    group: int = 0
    """The index of its group in the batch, which the learner sets."""


@dataclass(frozen=True, kw_only=True)
class TokenData:
    """What stays fixed about each trained token through one step. Each tensor is [tokens]."""

    sequence: Tensor
    """The index of the token's `TrainingSequence`."""
    group: Tensor
    """The index of that sequence's group."""
    rewards: Tensor
    advantages: Tensor
    sampler_logprobs: Tensor
    versions: Tensor
    """The policy version that sampled the token."""
    replies: Tensor
    """The index of the token's reply in its trajectory, where replies are in the order that they were sampled."""
    old_logprobs: Tensor
    """The learner's, before the step's first update. In `prepare` they are NaN, unless they are a required score."""
    reference_logprobs: Tensor | None = None
    teacher_logprobs: Tensor | None = None
    old_values: Tensor | None = None
    returns: Tensor | None = None
    sequence_log_rho: Tensor | None = None
    sequence_log_ratio: Tensor | None = None
    """The mean of the current log-probs less the old ones over the token's sequence, which may span micro-batches."""
    extra: Mapping[str, Tensor] = field(default_factory=dict)
    """An algorithm's own columns."""

    def select(self, index: Tensor) -> TokenData:
        """Take the tokens at `index`."""
        columns = {name: column for name, column in vars(self).items() if column is not None and name != "extra"}
        extra = {name: column[index] for name, column in self.extra.items()}
        return replace(self, extra=extra, **{name: column[index] for name, column in columns.items()})


@dataclass(frozen=True)
class LossInputs:
    """One micro-batch. Each tensor is [tokens], and all but those in `tokens` carry gradients."""

    tokens: TokenData
    logprobs: Tensor
    values: Tensor | None = None
    entropy: Tensor | None = None
    """Of the whole distribution that the token was drawn from, if `loss.entropy` is set."""


@dataclass(frozen=True)
class LossOutputs:
    """A loss for each token, and metrics that are logged as means over tokens. Each tensor is [tokens]."""

    loss: Tensor
    metrics: dict[str, Tensor] = field(default_factory=dict)
    importance_weights: Tensor | float = 1.0
    """What `loss` was weighted by to correct for the sampler. The KL penalty is weighted alike."""


class Algorithm(ABC):
    """A training algorithm. It holds no state but its config, and importing it must not load torch.

    In each step the learner calls `select_episodes` and `assign_advantages` on each group, computes the
    `required_scores`, calls `prepare` on the whole batch, and then minimises `loss` a micro-batch at a time.
    It adds the terms of `loss.kl` and `loss.entropy` itself.
    """

    unused_keys: tuple[str, ...] = ()
    """Config keys that would have no effect, and so are refused."""
    min_group_size: int = 1
    supports_branching: bool = False
    is_supervised: bool = False
    """Whether it learns from `demonstrations`. Tokens are then scored at temperature 1, with no log-prob guard."""

    def __init__(self, config: TrainConfig) -> None:
        self.config = config

    @property
    def required_scores(self) -> set[Score]:
        return set()

    @property
    def keeps_groups_whole(self) -> bool:
        """Whether a group's sequences must all be in the same mini-batch."""
        return self.config.loss.aggregation == "prompt-mean"

    def list_warnings(self) -> list[str]:
        """Describe each setting that is accepted, but cannot do what it says."""
        keys = [key for key in BUILT_IN_KEYS if self.config.changed(key)]
        return [f"{', '.join(keys)}: no effect, unless {type(self).__name__} reads it from its config"] if keys else []

    def select_episodes(self, group: Group) -> list[Episode]:
        """Choose the episodes to train on. If there are none, the scheduler may draw another group."""
        return [episode for episode in group.episodes if episode.reward is not None]

    def assign_advantages(self, episodes: Sequence[Episode]) -> list[TrainingSequence]:
        """Turn one group's selected episodes into sequences, each with its advantage."""
        return [TrainingSequence(episode.trajectory, episode.reward or 0.0) for episode in episodes]

    def prepare(self, tokens: TokenData) -> TokenData:
        """Add whatever needs the whole batch and its scores, such as per-token advantages."""
        return tokens

    def prepare_update(self, tokens: TokenData, logprobs: Tensor) -> TokenData:
        """Add whatever needs the policy's `logprobs` as it is now, if `current_logprobs` is a required score.

        It is called before each mini-batch, with the whole batch. Outside that, the log-probs are the old ones.
        """
        return tokens

    @abstractmethod
    def loss(self, inputs: LossInputs) -> LossOutputs:
        """Compute each token's loss. The learner sums them, by the weights of `compute_loss_weights`."""

    def compute_loss_weights(self, tokens: TokenData) -> Tensor:
        """Compute the weight of each token of one mini-batch in its loss, by `loss.aggregation`."""
        config = self.config.loss
        aggregation = config.effective_aggregation
        if aggregation == "prompt-mean":
            return losses.aggregation_weights(tokens.group, "seq-mean-token-mean", config.norm_tokens)
        return losses.aggregation_weights(tokens.sequence, aggregation, config.norm_tokens)

    def batch_metrics(self, tokens: TokenData) -> dict[str, float]:
        """Compute metrics of the whole batch that are not means over tokens."""
        return {}
