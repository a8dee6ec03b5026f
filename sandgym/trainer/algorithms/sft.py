"""Supervised fine-tuning on solved episodes."""

from sandgym.records import Episode, Group
from sandgym.trainer.algorithms.base import BUILT_IN_KEYS, Algorithm, LossInputs, LossOutputs


class SFT(Algorithm):
    """Minimises the cross-entropy of the replies: -log pi."""

    unused_keys = (*BUILT_IN_KEYS, "loss.entropy")
    is_supervised = True

    def select_episodes(self, group: Group) -> list[Episode]:
        """Take the solved episodes. Where there are too many, take those with the highest rewards."""
        solved = [episode for episode in group.episodes if episode.solved]
        cap = self.config.demonstrations.per_task
        return sorted(solved, key=lambda episode: -(episode.reward or 0))[:cap] if cap else solved

    def loss(self, inputs: LossInputs) -> LossOutputs:
        return LossOutputs(-inputs.logprobs)
