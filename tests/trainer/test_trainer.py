"""Advantages, packing and the update."""

import copy
import random

import pytest
import torch
from batches import TEMPERATURE, gradients_of_update, make_episode, make_learner, update
from shared_prefixes import UNCLIPPED, branching_group
from tiny import ROWS, TREES, plain_logprobs, tiny_model
from transformers import AutoConfig, AutoModelForCausalLM

from sandgym.errors import ConfigError, RunError
from sandgym.policy.weight_sync import check_logprob_gap
from sandgym.records import Group
from sandgym.trainer.advantages import gae, group_advantages
from sandgym.trainer.config import LearnerConfig, TrainConfig
from sandgym.trainer.forward import logprobs, packing
from sandgym.trainer.memory import check_estimate, estimate_memory

GRPO = TrainConfig().make_algorithm()


def pair(model, better=1.0, worse=0.0, **options):
    episodes = ((better, [(3, 4), (5, 6)]), (worse, [(3, 4), (7, 8)]))
    return Group(tuple(make_episode(model, reward, row, **options) for reward, row in episodes))


def margin(model):
    return (plain_logprobs(model, (3, 4, 5, 6)).sum() - plain_logprobs(model, (3, 4, 7, 8)).sum()).item()


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def test_an_aborted_episode_is_absent_from_the_baseline():
    group = Group(tuple(make_episode(None, reward) for reward in (1, 3, None, 2)))
    rewards = [episode.reward for episode in GRPO.select_episodes(group)]
    assert group_advantages(rewards, "dr_grpo") == [-1, 1, 0]
    assert group_advantages(rewards, "rloo") == pytest.approx([-1.5, 1.5, 0])


@pytest.mark.parametrize("rewards", [[1, 1, 1], [0.1] * 3, [None, 5, None], [None], []])
def test_a_group_with_no_spread_has_no_advantage(rewards):
    assert GRPO.select_episodes(Group(tuple(make_episode(None, reward) for reward in rewards))) == []
    assert not any(group_advantages([reward for reward in rewards if reward is not None], "grpo"))


def test_gae_by_hand():
    assert gae(1, [0.2, 0.5], gamma=1, lam=1) == pytest.approx([0.8, 0.5])
    assert gae(1, [0.2, 0.5], gamma=0.5, lam=0.5) == pytest.approx([0.05 + 0.25 * 0.5, 0.5])


def scored_plainly(model, group):
    """For each episode, its trained tokens' log-probs, by an ordinary forward pass of each row."""
    return [
        torch.cat(
            [plain_logprobs(model, r.ids, TEMPERATURE)[[p - 1 for p in r.positions]] for r in e.trajectory.rows()]
        )
        for e in group.episodes
    ]


def two_plain_epochs(model, group, gspo=False):
    """The gradients of two AdamW steps, and the share of tokens that the second clips."""
    optimizer, found = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0), []
    old = [scores.detach() for scores in scored_plainly(model, group)]
    sampled = [torch.tensor([x for row in e.trajectory.rows() for x in row.logprobs]) for e in group.episodes]
    advantages = group_advantages([episode.reward for episode in group.episodes], "grpo")
    for _ in range(2):
        terms, ratios = [], []
        for new, before, sampler, advantage in zip(scored_plainly(model, group), old, sampled, advantages, strict=True):
            ratio = ((new - before).mean().detach() + new - new.detach() if gspo else new - before).exp()
            loss = -torch.minimum(ratio * advantage, ratio.clamp(0.98, 1.02) * advantage)
            loss = loss.clamp(max=-3 * advantage) if advantage < 0 else loss
            loss = loss * (before - sampler).exp().clamp(max=2)
            terms.append(loss.mean()[None] if gspo else loss)
            ratios.append(ratio)
        torch.cat(terms).mean().backward()
        found.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
        optimizer.step()
        optimizer.zero_grad()
    return found, ((torch.cat(ratios) - 1).abs() > 0.02).float().mean().item()


@pytest.mark.parametrize(
    ("kind", "budget", "policy"),
    [(kind, budget, "clip") for kind in (*TREES, *ROWS) for budget in (1024, 5)]
    + [("llama", 36, "clip"), ("llama", 5, "gspo")],
)
def test_packed_gradients_equal_those_of_plain_rows(kind, budget, policy, monkeypatch):
    monkeypatch.setattr(packing, "MIN_PREFIX_TOKENS", 2)
    monkeypatch.setitem(logprobs.LOGITS_PER_CHUNK, "cpu", 7 * 50)
    model = tiny_model(kind)
    group = branching_group(model)
    expected, clipped = two_plain_epochs(copy.deepcopy(model), group, gspo=policy == "gspo")
    settings = {"micro_batch_tokens": budget, "epochs": 2, **UNCLIPPED}
    learner = make_learner(model, learner=settings, loss={"clip": 0.02, "policy": policy})
    metrics, found = gradients_of_update(learner, [group])
    assert (found[0] - expected[0]).norm() < 2e-5 * expected[0].norm()
    assert (found[1] - expected[1]).norm() < 2e-3 * expected[1].norm()  # Adam magnifies rounding
    assert clipped > 0 and metrics["clip_fraction"] == pytest.approx(clipped / 2) and metrics["rho_cut_fraction"] > 0
    if budget == 1024 and kind in TREES:
        assert metrics["packed_tokens"] < sum(len(row.ids) for e in group.episodes for row in e.trajectory.rows()) * 1.1


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"algorithm": "ppo", "ppo": {"lam": 0.9}},
        {"algorithm": "sft"},
        {"loss": {"policy": "cispo", "aggregation": "seq-mean-token-mean", "kl": 0.1, "kl_estimator": "k1"}},
        {"rho": {"level": "sequence", "correction": "mask"}},
    ],
    ids=str,
)
def test_how_a_batch_is_split_into_passes_changes_nothing(settings):
    def gradient(**learner):
        model = tiny_model()
        return gradients_of_update(make_learner(model, learner=learner, **settings), [branching_group(model)])[1][0]

    whole = gradient()
    for other in (gradient(micro_batch_tokens=5), gradient(gradient_checkpointing=True)):
        assert (other - whole).norm() < 2e-5 * whole.norm()


def test_one_pass_gives_the_gradient_of_scoring_ahead():
    first, second = (
        gradients_of_update(make_learner(model := tiny_model(), learner={"epochs": n}), [branching_group(model)])[1][0]
        for n in (1, 2)
    )
    assert (first - second).norm() < 2e-5 * first.norm()


def test_each_epoch_takes_each_episode_once_in_its_mini_batches():
    model = tiny_model()
    learner = make_learner(model, learner={"epochs": 2, "mini_batches": 4})
    seen, passes = [], learner.forward.micro_batches

    def note_pass(samples, *arguments, **options):
        seen.append([sample.offset for sample in samples])
        return passes(samples, *arguments, **options)

    learner.forward.micro_batches = note_pass
    _, steps = gradients_of_update(learner, [branching_group(model)])
    assert len(steps) == 8 and seen[1:5] != seen[5:]
    assert all(sorted(first for part in epoch for first in part) == seen[0] for epoch in (seen[1:5], seen[5:]))


def test_a_long_row_keeps_less_in_memory():
    model, ids = tiny_model(num_hidden_layers=8), random.Random(0).choices(range(50), k=400)
    group = Group((make_episode(model, 1.0, [ids[:398], ids[398:]]),))

    def kept_for_backward(**learner):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: (sizes.append(t.nbytes), t)[1], lambda t: t):
            update(make_learner(model, algorithm="sft", learner=learner), [group])
        return sum(sizes)

    assert (
        max(kept_for_backward(micro_batch_tokens=32), kept_for_backward(gradient_checkpointing=True))
        < kept_for_backward() / 5
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("algorithm", ["grpo", "ppo", "sft"])
@pytest.mark.parametrize("lora", [None, {"rank": 4}])
def test_an_update_favours_the_better_reply(dtype, algorithm, lora):
    model = tiny_model()
    group, before = pair(model), margin(model)
    learner = make_learner(model, dtype, algorithm=algorithm, learner={"lora": lora})
    metrics = update(learner, [group])
    assert margin(model) > before + 0.1
    assert (metrics["logprob_gap"] < 1e-5) == (dtype == torch.float32 or algorithm == "sft")
    assert {parameter.dtype for parameter in learner.parameters.values()} == {torch.float32}
    assert not lora or all("lora_" in name or name.startswith("critic.") for name in learner.parameters)


def test_the_critic_learns_each_states_value():
    model = tiny_model()
    learner = make_learner(model, algorithm="ppo", ppo={"value_lr": 0.01}, learner={"lr": 1e-9})
    group = Group(tuple(make_episode(model, reward, [(3, token), (5, 6)]) for reward, token in ((1.0, 7), (0.0, 8))))
    explained = [update(learner, [group], lr=1e-9)["value_explained"] for _ in range(30)]
    assert explained[0] == 0 and explained[-1] > 0.9


@pytest.mark.parametrize("lora", [None, {"rank": 4}])
def test_kl_is_to_the_model_as_it_was_loaded_and_holds_the_policy_near_it(lora):
    def last_kl(weight):
        model = tiny_model()
        learner = make_learner(model, loss={"kl": weight}, learner={"lora": lora})
        found = [update(learner, [pair(model)], lr=3e-4 if lora else 3e-5)["kl"] for _ in range(40)]
        assert found[0] == pytest.approx(0, abs=1e-6)
        return found[-1]

    assert last_kl(10) < last_kl(1e-6) / 5


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_saved_model_has_its_adapters_merged_in(kind, tmp_path):
    model = tiny_model(kind, tie_word_embeddings=True)
    learner = make_learner(model, learner={"lora": {"rank": 4}})
    update(learner, [pair(model)], lr=0.01)
    learner.weights.save(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path).eval()
    assert margin(loaded) == pytest.approx(margin(model), abs=1e-3)
    assert margin(loaded) > margin(tiny_model(kind, tie_word_embeddings=True)) + 0.1


def test_a_batch_with_no_signal_moves_nothing():
    model = tiny_model()
    learner = make_learner(model)
    update(learner, [pair(model)])
    before = weights(model)
    assert update(learner, [pair(model, worse=1.0)])["trained_tokens"] == 0 and torch.equal(weights(model), before)


def test_a_gradient_that_is_not_finite_is_never_applied():
    model = tiny_model()
    group, before = pair(model), weights(model)
    model.lm_head.weight.register_hook(lambda grad: grad * torch.nan)
    metrics = update(make_learner(model), [group])
    assert metrics["skipped_updates"] == 1 and "grad_norm" not in metrics and torch.equal(weights(model), before)


def test_the_gap_is_over_current_tokens_or_else_the_probe_and_stops_the_step():
    model = tiny_model()
    learner, before = make_learner(model), weights(model)

    def gap(*groups, probe=1e-4):
        return learner.update(groups, GRPO, 1, 0.0, lambda gaps: check_logprob_gap(probe, 0.01, gaps))["logprob_gap"]

    assert gap(pair(model, version=1), pair(model, drift=1)) < 1e-5
    assert gap(pair(model, drift=1)) == 1e-4
    with pytest.raises(RunError, match="have diverged"):
        learner.update([pair(model, drift=1, version=1)], GRPO, 1, 1.0, lambda gaps: check_logprob_gap(0, 0.01, gaps))
    assert torch.equal(weights(model), before) and not learner.partially_updated


def test_the_learning_rate_warms_up_and_decays():
    config = LearnerConfig(lr=1, warmup_steps=1, final_lr_ratio=0)
    assert [config.learning_rate(step, 5) for step in range(1, 6)] == [0.5, 1, 0.75, 0.5, 0.25]
    assert [LearnerConfig(lr=1, decay_steps=2, final_lr_ratio=0.5).learning_rate(s, 9) for s in range(1, 5)] == [
        1,
        0.75,
        0.5,
        0.5,
    ]


def test_a_model_too_large_for_one_device_gets_an_estimate():
    hf_config = AutoConfig.for_model("llama", hidden_size=16384, intermediate_size=65536, num_hidden_layers=128)
    with pytest.raises(ConfigError, match=r"55\d\.\dB parameters takes about 10\d{3} GB.*lora.*verl"):
        estimate = estimate_memory(hf_config, TrainConfig(), torch.bfloat16, context=8192)
        check_estimate(estimate, TrainConfig(), torch.device("cpu"), sampler_copies=1)
