"""Our formulas against verl's, in float64, with their gradients. verl pads its batches, and ours are flat."""

import importlib
from typing import get_args

import numpy as np
import pytest
import torch

from sandgym.trainer import losses
from sandgym.trainer.advantages import gae, group_advantages
from sandgym.trainer.config import Aggregation, KlEstimator, RhoConfig

pytestmark = pytest.mark.verl
EPISODES, WIDTH, NORM, LOW, HIGH = 12, 20, 32, 0.2, 0.28


@pytest.fixture(scope="module")
def verl():
    return importlib.import_module("verl.trainer.ppo.core_algos")


@pytest.fixture(params=range(3))
def mask(request):
    """Sampled tokens, with observations between them."""
    torch.manual_seed(request.param)
    mask = torch.rand(EPISODES, WIDTH) < 0.6
    mask[:, 3] = True
    return mask


def noise(scale=1.0):
    return torch.randn(EPISODES, WIDTH, dtype=torch.float64) * scale


def episode_of(mask):
    return mask.nonzero()[:, 0]


def aggregated(loss, mask, aggregation):
    return (loss * losses.aggregation_weights(episode_of(mask), aggregation, NORM)).sum()


def assert_close(ours, theirs, by=None):
    assert theirs.abs().max() > 1e-3 and (ours - theirs).abs().max() < 1e-6
    if by is not None:
        assert_close(*(torch.autograd.grad(value, by, retain_graph=True)[0] for value in (ours, theirs)))


def on_last_token(rewards, mask):
    placed = torch.zeros(mask.shape, dtype=torch.float64)
    placed[range(len(mask)), (mask * torch.arange(WIDTH)).argmax(1)] = rewards
    return placed


@pytest.mark.parametrize("baseline", ["grpo", "dr_grpo", "rloo"])
def test_group_advantages(verl, mask, baseline):
    rewards, groups = noise()[:, 0].round(decimals=1), np.arange(EPISODES) // 4
    rewards[:4] = 1
    given = on_last_token(rewards, mask), mask.double(), groups
    if baseline == "rloo":
        theirs, _ = verl.compute_rloo_outcome_advantage(*given)
    else:
        theirs, _ = verl.compute_grpo_outcome_advantage(*given, norm_adv_by_std_in_grpo=baseline == "grpo")
    ours = [a for group in rewards.split(4) for a in group_advantages(group.tolist(), baseline)]
    assert_close(rewards.new_tensor(ours)[episode_of(mask)], theirs[mask])


def test_a_lone_survivor_is_the_deliberate_difference(verl):
    theirs, _ = verl.compute_grpo_outcome_advantage(torch.tensor([[0.7]]), torch.ones(1, 1), np.zeros(1))
    assert theirs.item() == pytest.approx(0.7, abs=1e-5) and group_advantages([0.7], "grpo") == [0]


@pytest.mark.parametrize(("gamma", "lam"), [(1, 1), (0.99, 0.95), (0.5, 0)])
def test_gae(verl, mask, gamma, lam):
    rewards, values = noise()[:, 0], noise()
    advantages, returns = verl.compute_gae_advantage_return(
        on_last_token(rewards, mask), values, mask.double(), gamma, lam
    )
    ours = values.new_tensor(
        [
            a
            for r, own, kept in zip(rewards.tolist(), values, mask, strict=True)
            for a in gae(r, own[kept].tolist(), gamma, lam)
        ]
    )
    assert_close(ours + values[mask], returns[mask])
    assert_close(losses.whiten(ours), advantages[mask])


@pytest.mark.parametrize("aggregation", get_args(Aggregation))
@pytest.mark.parametrize("name", ["vanilla", "gspo", "cispo", "dppo_tv"])
def test_policy_losses(verl, mask, name, aggregation):
    config = importlib.import_module("verl.workers.config").ActorConfig(
        strategy="fsdp",
        rollout_n=4,
        ppo_micro_batch_size_per_gpu=1,
        clip_ratio_low=LOW,
        clip_ratio_high=HIGH,
        clip_ratio_c=losses.DPPO_MAX_RATIO if name == "dppo_tv" else losses.DUAL_CLIP,
    )
    config.global_batch_info["loss_scale_factor"] = NORM
    old, advantages, rho = noise() - 3, noise(), noise().exp()
    new = (old + noise(0.9)).requires_grad_()
    if name == "dppo_tv":  # far enough apart for both its bounds and its cap to act
        old, new = -noise(2.5).abs(), (-noise(2.5).abs()).requires_grad_()
    theirs, _ = verl.get_policy_loss_fn(name)(old, new, advantages, mask.double(), aggregation, config, rho)
    if name == "gspo":
        ratio = losses.sequence_mean((new - old)[mask], episode_of(mask))
        ours = losses.gspo_loss(new[mask], ratio, advantages[mask], LOW, HIGH)
    elif name == "dppo_tv":
        ours, is_masked = losses.dppo_loss(new[mask], old[mask], advantages[mask], LOW, HIGH)
        assert is_masked.any() and ((new - old).exp()[mask][~is_masked] > losses.DPPO_MAX_RATIO).any()
    else:
        function = losses.clipped_loss if name == "vanilla" else losses.cispo_loss
        ours = function(new[mask], old[mask], advantages[mask], LOW, HIGH)
    assert_close(aggregated(ours * rho[mask], mask, aggregation), theirs, by=new)


def test_value_loss(verl, mask):
    old, returns, new = noise(), noise(), noise().requires_grad_()
    theirs, _ = verl.compute_value_loss(new, returns, old, mask.double(), 0.5)
    assert_close(
        aggregated(losses.value_loss(new[mask], old[mask], returns[mask], 0.5), mask, "token-mean"), theirs, new
    )


@pytest.mark.parametrize("estimator", get_args(KlEstimator))
def test_kl(verl, mask, estimator):
    new, reference = noise(2).requires_grad_(), noise(2)
    ours = losses.kl_estimate(new, reference, estimator)
    theirs = verl.kl_penalty(new, reference, "k1+" if estimator == "k1" else estimator)
    assert_close(ours, theirs)
    assert_close(ours.sum(), theirs.sum(), by=new)


@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize(("correction", "threshold"), [("truncate", 2.0), ("mask", "0.5_2.0")])
def test_rho(mask, level, correction, threshold):
    helper = importlib.import_module("verl.trainer.ppo.rollout_corr_helper")
    log_rho = noise(0.6 if level == "token" else 0.3)
    theirs, _ = helper.compute_rollout_correction_weights(log_rho, mask.double(), level, threshold)
    flat = losses.sequence_sum(log_rho[mask], episode_of(mask)) if level == "sequence" else log_rho[mask]
    ours, cut = losses.importance_weights(flat, RhoConfig(correction=correction, level=level))
    assert_close(ours, theirs[mask])
    assert cut.any() and not cut.all()
