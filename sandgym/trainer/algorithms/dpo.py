"""DPO: of two episodes on one task, make the better one likelier than the worse. arxiv.org/abs/2305.18290"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from sandgym.records import Episode, Group
from sandgym.trainer.algorithms.base import (
    BUILT_IN_KEYS,
    Algorithm,
    LossInputs,
    LossOutputs,
    Score,
    TokenData,
    TrainingSequence,
)

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class _Pairs:
    """A batch's preference pairs. In a matrix, the row is the winner and the column is the loser."""

    margins: Tensor  # [sequences, sequences]
    shares: Tensor  # [sequences, sequences], which add up to 1 in each group, and are 0 where there is no pair
    lengths: Tensor  # [sequences]
    sequence_of_token: Tensor  # [tokens]


class DPO(Algorithm):
    """Minimises -log sigmoid(margin), where margin = beta * (s_winner - s_loser).

    An episode's s is the sum of log pi - log reference over its replies' tokens, or with `dpo.length_normalize` their
    mean. Any two episodes of a group with different rewards are a pair, and each group weighs the same.

    The gradient is a policy gradient's, with the advantage beta * sigmoid(-margin) for the winner and its negative
    for the loser. One pass without gradients fixes those, so that a pair need not share a micro-batch.
    """

    unused_keys = (*(key for key in BUILT_IN_KEYS if key != "dpo"), "loss.aggregation", "loss.kl", "loss.entropy")
    min_group_size = 2
    is_supervised = True

    @property
    def required_scores(self) -> set[Score]:
        return {"reference_logprobs", "current_logprobs"}

    @property
    def keeps_groups_whole(self) -> bool:
        return True

    def list_warnings(self) -> list[str]:
        return []

    def select_episodes(self, group: Group) -> list[Episode]:
        """Take the graded episodes if their rewards differ. Where there are too many, take the best and the worst."""
        ranked = sorted(super().select_episodes(group), key=self._get_reward)
        if len(set(map(self._get_reward, ranked))) < 2:
            return []
        cap = self.config.demonstrations.per_task or len(ranked)
        while len(ranked) > cap:
            del ranked[len(ranked) // 2]
        return ranked

    def assign_advantages(self, episodes: Sequence[Episode]) -> list[TrainingSequence]:
        return [TrainingSequence(episode.trajectory, self._get_reward(episode)) for episode in episodes]

    def prepare_update(self, tokens: TokenData, logprobs: Tensor) -> TokenData:
        pairs = self._build_pairs(tokens, logprobs)
        slopes = self.config.dpo.effective_beta * (-pairs.margins).sigmoid() * pairs.shares
        advantages = slopes.sum(1) - slopes.sum(0)
        if self.config.dpo.length_normalize:
            advantages = advantages / pairs.lengths
        pair_losses = (-pairs.margins).logaddexp(pairs.margins.new_zeros(())) * pairs.shares
        loss_per_token = pair_losses.sum(1) / pairs.lengths  # a pair's loss is spread over its winner's tokens
        return replace(
            tokens,
            advantages=advantages[pairs.sequence_of_token].float(),
            extra={"loss": loss_per_token[pairs.sequence_of_token].float()},
        )

    def loss(self, inputs: LossInputs) -> LossOutputs:
        gradient_only = inputs.logprobs - inputs.logprobs.detach()
        return LossOutputs(inputs.tokens.extra["loss"] - inputs.tokens.advantages * gradient_only)

    def compute_loss_weights(self, tokens: TokenData) -> Tensor:
        return tokens.rewards.new_ones(tokens.rewards.shape) / len(tokens.group.unique())

    def batch_metrics(self, tokens: TokenData) -> dict[str, float]:
        """Compute the pairs' mean margin, and the share of them with a positive one, from before the update."""
        pairs = self._build_pairs(tokens, tokens.old_logprobs)
        weights = pairs.shares / pairs.shares.sum()
        return {
            "dpo_pairs": int(pairs.shares.count_nonzero()),
            "dpo_margin": (pairs.margins * weights).sum().item(),
            "dpo_accuracy": ((pairs.margins > 0) * weights).sum().item(),
        }

    def _get_reward(self, episode: Episode) -> float:
        return float(getattr(episode, self.config.dpo.rank_by))

    def _build_pairs(self, tokens: TokenData, logprobs: Tensor) -> _Pairs:
        """Find the batch's preference pairs, and compute their margins under `logprobs` [tokens]."""
        assert tokens.reference_logprobs is not None
        _, sequence_of_token, lengths = tokens.sequence.unique_consecutive(return_inverse=True, return_counts=True)
        log_ratios = (logprobs - tokens.reference_logprobs).double()
        scores = log_ratios.new_zeros(len(lengths)).index_add(0, sequence_of_token, log_ratios)
        if self.config.dpo.length_normalize:
            scores = scores / lengths

        last_tokens = lengths.cumsum(0) - 1
        groups = tokens.group[last_tokens]
        rewards = tokens.rewards[last_tokens]
        is_same_group = groups[:, None] == groups
        is_pair = is_same_group & (rewards[:, None] > rewards)
        pairs_in_group = (is_same_group * is_pair.sum(1)).sum(1, keepdim=True)
        return _Pairs(
            margins=self.config.dpo.effective_beta * (scores[:, None] - scores),
            shares=is_pair.double() / pairs_in_group.clamp(min=1),
            lengths=lengths,
            sequence_of_token=sequence_of_token,
        )
