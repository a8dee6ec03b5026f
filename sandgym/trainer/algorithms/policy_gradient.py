"""The loss that GRPO, PPO and distillation share."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from sandgym.trainer import losses
from sandgym.trainer.algorithms.base import Algorithm, LossInputs, LossOutputs, Score, TokenData
from sandgym.trainer.custom_loss import call_policy_loss

if TYPE_CHECKING:
    from torch import Tensor


class PolicyGradient(Algorithm):
    """Minimises rho times the surrogate loss that `loss.policy` names.

    The surrogate's ratio limits how far one step moves the policy, and rho corrects for a sampler that is older or
    less exact than the learner. This is decoupled PPO: arxiv.org/abs/2110.00641
    """

    @property
    def required_scores(self) -> set[Score]:
        scores: set[Score] = set()
        if self.config.rho.level == "sequence":
            scores.add("old_logprobs")
        if self.config.loss.policy == "gspo":
            scores.add("current_logprobs")
        return scores

    def list_warnings(self) -> list[str]:
        if self.config.loss.has_custom_policy:
            return []
        keys = [
            key for key in ("loss.policy", "loss.clip", "loss.clip_high", "ppo.value_clip") if self.config.changed(key)
        ]
        if not keys or self.config.learner.updates_per_step > 1:
            return []
        return [
            f"{', '.join(keys)}: with one update a step the ratio is always 1, so nothing is ever clipped; "
            "set learner.mini_batches or learner.epochs to 2 or more"
        ]

    def prepare(self, tokens: TokenData) -> TokenData:
        if self.config.rho.level == "token":
            return tokens
        log_rho = losses.token_log_rho(tokens.old_logprobs, tokens.sampler_logprobs)
        return replace(tokens, sequence_log_rho=losses.sequence_sum(log_rho, tokens.sequence))

    def prepare_update(self, tokens: TokenData, logprobs: Tensor) -> TokenData:
        return replace(tokens, sequence_log_ratio=losses.sequence_mean(logprobs - tokens.old_logprobs, tokens.sequence))

    def loss(self, inputs: LossInputs) -> LossOutputs:
        tokens = inputs.tokens
        log_rho = tokens.sequence_log_rho
        if log_rho is None:
            log_rho = losses.token_log_rho(tokens.old_logprobs, tokens.sampler_logprobs)
        rho, is_truncated = losses.importance_weights(log_rho, self.config.rho)
        surrogate = self._surrogate_loss(inputs)
        metrics = {
            "entropy": -tokens.sampler_logprobs,
            "rho_mean": rho,
            "rho_cut_fraction": is_truncated,
            "rho_gap": (tokens.old_logprobs - tokens.sampler_logprobs).abs(),
        }
        return LossOutputs(rho * surrogate.loss, surrogate.metrics | metrics, importance_weights=rho)

    def _surrogate_loss(self, inputs: LossInputs) -> LossOutputs:
        config = self.config.loss
        if config.has_custom_policy:
            return call_policy_loss(config.policy, inputs)
        tokens = inputs.tokens
        low = config.clip
        high = config.clip_high or config.clip
        if config.policy == "dppo":
            loss, is_masked = losses.dppo_loss(inputs.logprobs, tokens.old_logprobs, tokens.advantages, low, high)
            return LossOutputs(loss, {"clip_fraction": is_masked})
        if config.policy == "gspo":
            assert tokens.sequence_log_ratio is not None
            log_ratio = tokens.sequence_log_ratio
            loss = losses.gspo_loss(inputs.logprobs, log_ratio, tokens.advantages, low, high)
        else:
            log_ratio = inputs.logprobs - tokens.old_logprobs
            loss_function = losses.TOKEN_POLICY_LOSSES[config.policy]
            loss = loss_function(inputs.logprobs, tokens.old_logprobs, tokens.advantages, low, high)
        ratio = log_ratio.exp()
        return LossOutputs(loss, {"clip_fraction": (ratio < 1 - low) | (ratio > 1 + high)})
