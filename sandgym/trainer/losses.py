"""Losses and their weights, as functions of flat tensors with an entry for each trained token.

`episode` numbers the episode that each token belongs to. A sequence is a whole episode, over all its rows.
"""

import torch
from torch import Tensor

from sandgym.trainer.config import Aggregation, KlEstimator, RhoConfig

DUAL_CLIP = 3.0


def clipped_loss(logprobs: Tensor, old: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    """PPO's loss. With a negative advantage it is also capped, or one far-off token could swamp a batch."""
    loss = _pessimistic(_ratio(logprobs - old), advantages, low, high)
    return torch.where(advantages < 0, torch.minimum(loss, -advantages * DUAL_CLIP), loss)


def gspo_loss(logprobs: Tensor, sequence_log_ratio: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    """The ratio has the value of the whole sequence's, and the gradient of the token's."""
    log_ratio = logprobs - logprobs.detach() + sequence_log_ratio.detach()
    return _pessimistic(log_ratio.clamp(max=10).exp(), advantages, low, high)


def cispo_loss(logprobs: Tensor, old: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    """The clipped ratio is only a weight, so that no token loses its gradient."""
    return -_ratio(logprobs - old).clamp(1 - low, 1 + high).detach() * advantages * logprobs


def value_loss(values: Tensor, old: Tensor, returns: Tensor, clip: float) -> Tensor:
    clipped = values.clamp(old - clip, old + clip)
    return torch.maximum((values - returns) ** 2, (clipped - returns) ** 2) / 2


def kl_estimate(logprobs: Tensor, reference: Tensor, estimator: KlEstimator) -> Tensor:
    difference = logprobs - reference
    if estimator == "k3":
        difference = difference.clamp(-20, 20)
        return ((-difference).exp() + difference - 1).clamp(max=10)
    return {"k1": difference, "abs": difference.abs(), "k2": difference**2 / 2}[estimator]


def rho_weights(log_rho: Tensor, episode: Tensor, config: RhoConfig) -> tuple[Tensor, Tensor]:
    """Each token's importance weight, and whether it was truncated or masked."""
    rho = _ratio(episode_sum(log_rho, episode) if config.level == "sequence" else log_rho)
    if config.correction == "none":
        return torch.ones_like(rho), torch.zeros_like(rho, dtype=torch.bool)
    if config.correction == "truncate":
        return rho.clamp(max=config.high), rho > config.high
    outside = (rho < config.low) | (rho > config.high)
    return rho.masked_fill(outside, 0), outside


def token_shares(episode: Tensor, aggregation: Aggregation, norm_tokens: int) -> Tensor:
    """What each token's loss is multiplied by, so that passes add up to the mini-batch's loss however it is split."""
    ones, episodes = torch.ones_like(episode, dtype=torch.float64), len(episode.unique())
    divisors: dict[Aggregation, Tensor | int] = {
        "token-mean": len(episode),
        "token-sum": 1,
        "seq-mean-token-sum": episodes,
        "seq-mean-token-mean": episodes * episode_sum(ones, episode),
        "seq-mean-token-sum-norm": episodes * norm_tokens,
    }
    return ones / divisors[aggregation]


def whitened(advantages: Tensor) -> Tensor:
    return (advantages - advantages.mean()) / ((advantages.var() if len(advantages) > 1 else 0) + 1e-8) ** 0.5


def episode_sum(values: Tensor, episode: Tensor) -> Tensor:
    """For each token, the sum over its episode."""
    return values.new_zeros(int(episode.max()) + 1).index_add(0, episode, values)[episode]


def episode_mean(values: Tensor, episode: Tensor) -> Tensor:
    return episode_sum(values, episode) / episode_sum(torch.ones_like(values), episode)


def _ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-20, 20).exp()


def _pessimistic(ratio: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    return torch.maximum(-advantages * ratio, -advantages * ratio.clamp(1 - low, 1 + high))
