"""PPO: a value head on the policy's last layer is the baseline. arxiv.org/abs/1707.06347"""

from dataclasses import replace

from sandgym.trainer import losses
from sandgym.trainer.advantages import gae
from sandgym.trainer.algorithms.base import ADVANTAGE_KEYS, LossInputs, LossOutputs, Score, TokenData
from sandgym.trainer.algorithms.policy_gradient import PolicyGradient


class PPO(PolicyGradient):
    """Policy gradient with GAE advantages, whitened over the batch, plus `ppo.value_weight` times the value loss."""

    unused_keys = ("dpo", "distill", *ADVANTAGE_KEYS)

    @property
    def required_scores(self) -> set[Score]:
        return super().required_scores | {"values"}

    def prepare(self, tokens: TokenData) -> TokenData:
        assert tokens.old_values is not None
        config = self.config.ppo
        lengths = tokens.sequence.unique_consecutive(return_counts=True)[1].tolist()
        advantages = tokens.old_values.clone()
        start = 0
        for length in lengths:
            # Tokens come row by row, but a main agent's row may have a sub-agent's replies between its own.
            index = start + tokens.replies[start : start + length].argsort(stable=True)
            per_token = gae(tokens.rewards[start].item(), tokens.old_values[index].tolist(), config.gamma, config.lam)
            advantages[index] = advantages.new_tensor(per_token)
            start += length
        returns = advantages + tokens.old_values
        return replace(super().prepare(tokens), advantages=losses.whiten(advantages), returns=returns)

    def loss(self, inputs: LossInputs) -> LossOutputs:
        tokens = inputs.tokens
        assert inputs.values is not None and tokens.old_values is not None and tokens.returns is not None
        config = self.config.ppo
        policy = super().loss(inputs)
        value_loss = losses.value_loss(inputs.values, tokens.old_values, tokens.returns, config.value_clip)
        loss = policy.loss + config.value_weight * value_loss
        return replace(policy, loss=loss, metrics=policy.metrics | {"value_loss": value_loss})

    def batch_metrics(self, tokens: TokenData) -> dict[str, float]:
        """Compute the share of the returns' variance that the critic explains."""
        assert tokens.old_values is not None and tokens.returns is not None
        variance = tokens.returns.var(correction=0).item()
        if variance <= 1e-8:
            return {}
        return {"value_explained": 1 - (tokens.returns - tokens.old_values).var(correction=0).item() / variance}
