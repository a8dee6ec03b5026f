"""Per-token losses and their weights, as pure functions.

Every tensor here is [tokens]: flat, with an entry for each trained token. `sequence` gives the index of each token's
sequence, which is a whole episode over all its rows. In the formulas:

    pi      the policy being updated        A   the advantage
    pi_old  the policy at the step's start  r   the ratio pi / pi_old
    mu      the sampler                     rho the importance weight pi_old / mu

Only tensors' own methods are used, so that a config can be checked against its algorithm without loading torch.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from sandgym.trainer.config import Aggregation, KlEstimator, RhoConfig

DUAL_CLIP = 3.0
DPPO_MAX_RATIO = 20.0
MAX_LOG_RATIO = 20
# Rounding depends on how requests happened to be batched. Kept out of the importance weights, it lets a seed repeat.
LOG_RHO_NOISE = 1e-3


def clipped_loss(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    """PPO's clipped surrogate loss: -min(r A, clip(r, 1 - low, 1 + high) A). arxiv.org/abs/1707.06347

    Where A < 0 it is capped at -3 A, or one far-off token could swamp a batch. Dual clip: arxiv.org/abs/1912.09729
    """
    loss = _clipped_surrogate(_safe_exp(logprobs - old_logprobs), advantages, low, high)
    capped = loss.minimum(-advantages * DUAL_CLIP)
    return capped.where(advantages < 0, loss)


def gspo_loss(logprobs: Tensor, sequence_log_ratio: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    """GSPO's loss: -min(s A, clip(s, 1 - low, 1 + high) A). arxiv.org/abs/2507.18071

    s has the value exp(mean of log r over the sequence), and the gradient of the token's own ratio.
    """
    log_ratio = logprobs - logprobs.detach() + sequence_log_ratio.detach()
    return _clipped_surrogate(log_ratio.clamp(max=10).exp(), advantages, low, high)


def cispo_loss(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    """CISPO's loss: -stop_grad(clip(r, 1 - low, 1 + high)) A log pi. arxiv.org/abs/2506.13585

    The clipped ratio is only a weight, so no token loses its gradient.
    """
    weights = _safe_exp(logprobs - old_logprobs).clamp(1 - low, 1 + high).detach()
    return -weights * advantages * logprobs


TOKEN_POLICY_LOSSES = {"clip": clipped_loss, "cispo": cispo_loss}  # those of `loss.policy` that bound a token's ratio


def dppo_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, low: float, high: float
) -> tuple[Tensor, Tensor]:
    """DPPO's loss, -stop_grad(min(r, 20)) A log pi, and whether each token is masked. arxiv.org/abs/2602.04879

    A token is masked once its probability has risen by over `high` where A > 0, or else fallen by over `low`. A bound
    on the ratio would hardly let a rare token move.
    """
    change = (logprobs.exp() - old_logprobs.exp()).detach()
    is_masked = (change > high).where(advantages > 0, change < -low)
    weights = _safe_exp(logprobs - old_logprobs).clamp(max=DPPO_MAX_RATIO).detach()
    return (-weights * advantages * logprobs).masked_fill(is_masked, 0), is_masked


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    """The clipped value loss of PPO's implementations: max((V - R)^2, (V' - R)^2) / 2.

    R is the return, and V' is V clipped to within `clip` of its value at the step's start.
    """
    clipped = values.clamp(old_values - clip, old_values + clip)
    return ((values - returns) ** 2).maximum((clipped - returns) ** 2) / 2


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor, estimator: KlEstimator) -> Tensor:
    """Estimate KL(pi || reference) from one sampled token, with d = log pi - log reference.

        k1: d      k2: d^2 / 2      k3: exp(-d) + d - 1      abs: |d|

    The names are Schulman's, and k3 is GRPO's: arxiv.org/abs/2402.03300

    The gradient of d itself is 0 in expectation, and would restrain nothing. So k1 is given k2's, which in
    expectation is that of the divergence: arxiv.org/abs/2506.09477
    """
    difference = logprobs - reference_logprobs
    if estimator == "k1":
        return difference.detach() * (1 + difference - difference.detach())
    if estimator == "k2":
        return difference**2 / 2
    if estimator == "abs":
        return difference.abs()
    difference = difference.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return ((-difference).exp() + difference - 1).clamp(max=10)


def token_log_rho(old_logprobs: Tensor, sampler_logprobs: Tensor) -> Tensor:
    """Compute log rho, with what is only rounding set to 0."""
    log_rho = old_logprobs - sampler_logprobs
    return log_rho.masked_fill(log_rho.abs() < LOG_RHO_NOISE, 0)


def importance_weights(log_rho: Tensor, config: RhoConfig) -> tuple[Tensor, Tensor]:
    """Compute each token's importance-sampling weight, and whether it was truncated or masked.

    truncate: min(rho, high)      mask: rho if low <= rho <= high, else 0      none: 1
    """
    rho = _safe_exp(log_rho)
    if config.correction == "none":
        return rho.new_ones(rho.shape), rho.new_zeros(rho.shape).bool()
    if config.correction == "truncate":
        return rho.clamp(max=config.high), rho > config.high
    outside = (rho < config.low) | (rho > config.high)
    return rho.masked_fill(outside, 0), outside


def aggregation_weights(sequence: Tensor, aggregation: Aggregation, norm_tokens: int) -> Tensor:
    """Compute each token's weight in its mini-batch's loss, in float64.

    The loss is then a weighted sum, which comes out the same however the mini-batch is split into micro-batches.
    """
    ones = sequence.new_ones(sequence.shape).double()
    sequence_count = len(sequence.unique())
    divisors: dict[Aggregation, Tensor | int] = {
        "token-mean": len(sequence),
        "token-sum": 1,
        "seq-mean-token-sum": sequence_count,
        "seq-mean-token-mean": sequence_count * sequence_sum(ones, sequence),
        "seq-mean-token-sum-norm": sequence_count * norm_tokens,
    }
    return ones / divisors[aggregation]


def whiten(advantages: Tensor) -> Tensor:
    """Shift and scale to a mean of 0 and a variance of 1."""
    variance = advantages.var() if len(advantages) > 1 else 0
    return (advantages - advantages.mean()) / (variance + 1e-8) ** 0.5


def divide_by_batch_std(advantages: Tensor, sequence: Tensor) -> Tensor:
    """Divide by the batch's standard deviation, where each sequence counts once. ScaleRL: arxiv.org/abs/2510.13786"""
    count = len(sequence.unique())
    if count < 2:
        return advantages
    weights = 1 / sequence_sum(advantages.new_ones(advantages.shape), sequence)
    mean = (weights * advantages).sum() / count
    variance = (weights * (advantages - mean) ** 2).sum() / (count - 1)
    return advantages / (variance.sqrt() + 1e-6)


def sequence_sum(values: Tensor, sequence: Tensor) -> Tensor:
    """Give each token the sum of `values` over its sequence."""
    sums = values.new_zeros(int(sequence.max()) + 1).index_add(0, sequence, values)  # [sequences]
    return sums[sequence]


def sequence_mean(values: Tensor, sequence: Tensor) -> Tensor:
    """Give each token the mean of `values` over its sequence."""
    return sequence_sum(values, sequence) / sequence_sum(values.new_ones(values.shape), sequence)


def _safe_exp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


def _clipped_surrogate(ratio: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    return (-advantages * ratio).maximum(-advantages * ratio.clamp(1 - low, 1 + high))
