"""GRPO: each episode's baseline is the rest of its group. arxiv.org/abs/2402.03300"""

from collections.abc import Sequence
from dataclasses import replace

from sandgym.records import Episode, Group, Trajectory
from sandgym.trainer import credit, losses
from sandgym.trainer.advantages import group_advantages, span_advantages
from sandgym.trainer.algorithms.base import TokenData, TrainingSequence
from sandgym.trainer.algorithms.policy_gradient import PolicyGradient


class GRPO(PolicyGradient):
    """Policy gradient with group-relative advantages, by the estimator that `loss.advantage` names."""

    unused_keys: tuple[str, ...] = ("ppo", "dpo", "distill")
    min_group_size = 2
    supports_branching = True

    def select_episodes(self, group: Group) -> list[Episode]:
        """Take the graded episodes, or none if their task rewards are all equal.

        Shaped rewards alone would teach a group that always fails only to be brief. DAPO: arxiv.org/abs/2503.14476
        """
        graded = super().select_episodes(group)
        return graded if self.rewards_differ(graded) else []

    def rewards_differ(self, episodes: Sequence[Episode]) -> bool:
        """Return whether graded episodes differ in the reward that `drop_groups_by` names, or in a part of it."""
        if len({getattr(episode, self.config.drop_groups_by) for episode in episodes}) > 1:
            return True
        return self._credits_replies(episodes) and credit.has_unequal_credit(episodes, self.config)

    def assign_advantages(self, episodes: Sequence[Episode]) -> list[TrainingSequence]:
        if any(episode.branch for episode in episodes):
            return self._split_into_spans(episodes)
        rewards = [episode.reward or 0.0 for episode in episodes]
        if self._credits_replies(episodes):
            by_episode = credit.compute_reply_advantages(episodes, self.config)
            return [
                TrainingSequence(episode.trajectory, reward, reply_advantages=by_reply)
                for episode, reward, by_reply in zip(episodes, rewards, by_episode, strict=True)
            ]
        advantages = group_advantages(rewards, self.config.loss.advantage)
        return [
            TrainingSequence(episode.trajectory, reward, advantage)
            for episode, reward, advantage in zip(episodes, rewards, advantages, strict=True)
        ]

    def prepare(self, tokens: TokenData) -> TokenData:
        if self.config.loss.scale_by_batch_std:
            tokens = replace(tokens, advantages=losses.divide_by_batch_std(tokens.advantages, tokens.sequence))
        return super().prepare(tokens)

    def _credits_replies(self, episodes: Sequence[Episode]) -> bool:
        """Return whether each reply gets an advantage of its own. In a branched group, spans do."""
        return credit.needs_credit(episodes, self.config) and not any(episode.branch for episode in episodes)

    def _split_into_spans(self, episodes: Sequence[Episode]) -> list[TrainingSequence]:
        """Make a sequence of each span of a branched group, once, however many episodes share it."""
        remaining = span_advantages(episodes, self.config.loss.advantage)
        sequences = []
        for episode in episodes:
            segments = episode.trajectory.segments
            ends = [span.start for span in episode.branch[1:]] + [len(segments)]
            for span, end in zip(episode.branch, ends, strict=True):
                if span in remaining:
                    # Without log-probs, the earlier segments carry no loss.
                    context = [replace(segment, logprobs=None, versions=None) for segment in segments[: span.start]]
                    trajectory = Trajectory((*context, *segments[span.start : end]))
                    sequences.append(TrainingSequence(trajectory, episode.reward or 0.0, remaining.pop(span)))
        return sequences
