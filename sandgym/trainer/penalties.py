"""The terms that are added to any algorithm's loss: the KL penalty and the entropy bonus."""

from dataclasses import replace

from sandgym.trainer import losses
from sandgym.trainer.algorithms.base import LossInputs, LossOutputs
from sandgym.trainer.config import LossConfig


def add_penalties(outputs: LossOutputs, inputs: LossInputs, config: LossConfig) -> LossOutputs:
    """Add `loss.kl` times the KL divergence from the reference, and take off `loss.entropy` times the entropy."""
    loss = outputs.loss
    metrics = dict(outputs.metrics)
    if config.kl:
        assert inputs.tokens.reference_logprobs is not None
        metrics["kl"] = losses.kl_estimate(inputs.logprobs, inputs.tokens.reference_logprobs, config.kl_estimator)
        loss = loss + config.kl * outputs.importance_weights * metrics["kl"]
    if inputs.entropy is not None:
        metrics["exact_entropy"] = inputs.entropy
        loss = loss - config.entropy * inputs.entropy
    return replace(outputs, loss=loss, metrics=metrics)
