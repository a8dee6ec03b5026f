"""Supervised fine-tuning on solved episodes."""

from sandgym.records import Episode, Group
from sandgym.trainer.algorithms.base import Algorithm, LossInputs, LossOutputs


class SFT(Algorithm):
    """Minimises the cross-entropy of the replies: -log pi."""

    unused_keys = (
        "ppo", "rho", "dpo", "distill", "drop_groups_by", "loss.advantage", "loss.scale_by_batch_std", "loss.credit",
        "loss.credit_discount", "loss.policy", "loss.clip", "loss.clip_high", "loss.entropy",
    )  # fmt: skip
    is_supervised = True

    def select_episodes(self, group: Group) -> list[Episode]:
        """Take the solved episodes. Where there are too many, take those with the highest rewards."""
        solved = [episode for episode in group.episodes if episode.solved]
        cap = self.config.demonstrations.per_task
        return sorted(solved, key=lambda episode: -(episode.reward or 0))[:cap] if cap else solved

    def loss(self, inputs: LossInputs) -> LossOutputs:
        return LossOutputs(-inputs.logprobs)
