"""What the learner asks of an algorithm: which episodes train, their advantages, the scores needed, and the loss."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, ClassVar, Literal

from sandgym.records import Episode, Group, Trajectory

if TYPE_CHECKING:
    from torch import Tensor

    from sandgym.trainer.config import TrainConfig

Score = Literal["old_logprobs", "reference_logprobs", "values", "sequence_log_ratio"]
"""Something that costs the learner an extra forward pass, and so is computed only on request."""


@dataclass(frozen=True)
class TrainingSequence:
    """Tokens that share one reward and one advantage: an episode, or one span of a branched episode."""

    trajectory: Trajectory
    reward: float
    advantage: float = 0.0


@dataclass(frozen=True, kw_only=True)
class TokenData:
    """What stays fixed about each trained token through one step. Each tensor is [tokens]."""

    sequence: Tensor
    """The index of the token's `TrainingSequence`."""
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
    old_values: Tensor | None = None
    returns: Tensor | None = None
    sequence_log_rho: Tensor | None = None

    def select(self, index: Tensor) -> TokenData:
        """Take the tokens at `index`."""
        return replace(self, **{name: column[index] for name, column in vars(self).items() if column is not None})


@dataclass(frozen=True)
class LossInputs:
    """One micro-batch. Each tensor is [tokens], and `logprobs` and `values` carry gradients."""

    tokens: TokenData
    logprobs: Tensor
    values: Tensor | None = None
    sequence_log_ratio: Tensor | None = None
    """The mean of logprobs - old_logprobs over the token's whole sequence, which may span micro-batches."""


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
    It adds the penalty of `loss.kl` itself.
    """

    unused_keys: ClassVar[tuple[str, ...]] = ()
    """Config keys that would have no effect, and so are refused."""
    min_group_size: ClassVar[int] = 1
    supports_branching: ClassVar[bool] = False
    is_supervised: ClassVar[bool] = False
    """Whether it imitates the `demonstrations`. Tokens are then scored at temperature 1, with no log-prob guard."""

    def __init__(self, config: TrainConfig) -> None:
        self.config = config

    @property
    def required_scores(self) -> set[Score]:
        return set()

    def list_warnings(self) -> list[str]:
        """Describe each setting that is accepted, but cannot do what it says."""
        return []

    def select_episodes(self, group: Group) -> list[Episode]:
        """Choose the episodes to train on. If there are none, the scheduler may draw another group."""
        return [episode for episode in group.episodes if episode.reward is not None]

    def assign_advantages(self, episodes: Sequence[Episode]) -> list[TrainingSequence]:
        """Turn one group's selected episodes into sequences, each with its advantage."""
        return [TrainingSequence(episode.trajectory, episode.reward or 0.0) for episode in episodes]

    def prepare(self, tokens: TokenData) -> TokenData:
        """Add whatever needs the whole batch and its scores, such as per-token advantages."""
        return tokens

    @abstractmethod
    def loss(self, inputs: LossInputs) -> LossOutputs:
        """Compute each token's loss. The learner weights and sums them by `loss.aggregation`."""

    def batch_metrics(self, tokens: TokenData) -> dict[str, float]:
        """Compute metrics of the whole batch that are not means over tokens."""
        return {}
