"""On-policy distillation: the student plays, and a teacher scores each of its tokens. arxiv.org/abs/2306.13649"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from sandgym.records import Episode, Group
from sandgym.trainer.algorithms.base import ADVANTAGE_KEYS, LossInputs, LossOutputs, Score, TrainingSequence
from sandgym.trainer.algorithms.grpo import GRPO

if TYPE_CHECKING:
    from sandgym.trainer.config import TrainConfig


class Distill(GRPO):
    """Policy gradient with the advantage teacher_weight * (log teacher - log pi_old) + reward_weight * GRPO's.

    In expectation, the first term has the gradient of KL(pi || teacher) at each position that the student visits.
    """

    unused_keys: tuple[str, ...] = ("ppo", "dpo")
    supports_branching = False

    def __init__(self, config: "TrainConfig") -> None:
        super().__init__(config)
        if not config.distill.reward_weight:
            self.unused_keys += ADVANTAGE_KEYS
            self.min_group_size = 1

    @property
    def required_scores(self) -> set[Score]:
        return super().required_scores | {"teacher_logprobs"}

    def select_episodes(self, group: Group) -> list[Episode]:
        """Take every graded episode, since the teacher has something to teach where rewards are equal too."""
        return [episode for episode in group.episodes if episode.reward is not None]

    def assign_advantages(self, episodes: Sequence[Episode]) -> list[TrainingSequence]:
        if self.config.distill.reward_weight and self.rewards_differ(episodes):
            return super().assign_advantages(episodes)
        return [TrainingSequence(episode.trajectory, episode.reward or 0.0) for episode in episodes]

    def loss(self, inputs: LossInputs) -> LossOutputs:
        config = self.config.distill
        tokens = inputs.tokens
        assert tokens.teacher_logprobs is not None
        teacher_kl = tokens.old_logprobs - tokens.teacher_logprobs
        advantages = config.reward_weight * tokens.advantages - config.teacher_weight * teacher_kl
        outputs = super().loss(replace(inputs, tokens=replace(tokens, advantages=advantages)))
        return replace(outputs, metrics=outputs.metrics | {"teacher_kl": teacher_kl})
