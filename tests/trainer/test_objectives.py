"""DPO, distillation, DPPO, ScaleRL's parts and the entropy bonus, against their formulas."""

import copy
import math
import statistics
from dataclasses import replace

import pytest
import torch
from batches import TEMPERATURE, gradients_of_update, make_episode, make_learner
from tiny import plain_logprobs, tiny_model

from sandgym.records import Group, Segment, Trajectory
from sandgym.trainer import losses
from sandgym.trainer.algorithms.base import LossInputs, TrainingSequence
from sandgym.trainer.batch import Batch
from sandgym.trainer.config import TrainConfig

UNCLIPPED = {"max_grad_norm": 1e9, "micro_batch_tokens": 6}


def make_groups(model, *rewards_by_group):
    """Each episode has two replies, whose lengths differ, with an observation between them."""
    return [
        Group(
            tuple(
                make_episode(model, reward, [(3, 4 + g), (5 + n,) * (1 + n + g), (20, 21), (9, 10 + n)])
                for n, reward in enumerate(rewards)
            )
        )
        for g, rewards in enumerate(rewards_by_group)
    ]


def reply_logprobs(model, episode, temperature):
    [row] = episode.trajectory.rows()
    return plain_logprobs(model, row.ids, temperature)[[position - 1 for position in row.positions]]


def gradient_of(loss, model):
    return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, list(model.parameters()))])


def dpo_loss_by_autograd(policy, reference, groups, beta, reduce):
    def score(episode):
        return reduce(reply_logprobs(policy, episode, 1) - reply_logprobs(reference, episode, 1).detach())

    margins = [
        torch.stack(
            [beta * (score(a) - score(b)) for a in group.episodes for b in group.episodes if a.reward > b.reward]
        )
        for group in groups
    ]
    return torch.stack([-torch.nn.functional.logsigmoid(margin).mean() for margin in margins]).mean(), margins


@pytest.mark.parametrize(("normalize", "expected"), [(False, 0.5544), (True, 0.0486)])
def test_dpo_on_a_worked_example(normalize, expected):
    dpo = TrainConfig(algorithm="dpo", dpo={"length_normalize": normalize}).make_algorithm()
    model = tiny_model()
    episodes = [make_episode(model, reward, [(3,), (5,) * length]) for reward, length in [(1, 4), (0, 10)]]
    tokens = Batch(dpo.assign_advantages(episodes), torch.device("cpu")).tokens
    logprobs = torch.tensor([-10 / 4] * 4 + [-14 / 10] * 10)
    tokens = replace(tokens, reference_logprobs=torch.tensor([-12 / 4] * 4 + [-13 / 10] * 10))
    loss = dpo.loss(LossInputs(dpo.prepare_update(tokens, logprobs), logprobs)).loss
    assert (loss * dpo.compute_loss_weights(tokens)).sum().item() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("normalize", "beta", "reduce"), [(False, 0.1, torch.sum), (True, 5, torch.mean)])
def test_dpo_has_the_loss_and_gradient_of_all_pairs_within_each_task(normalize, beta, reduce):
    reference, policy = tiny_model(seed=0), tiny_model(seed=1)
    groups = make_groups(policy, (1, 0, 0.5, 0), (0, 1))
    learner = make_learner(
        copy.deepcopy(reference), algorithm="dpo", dpo={"length_normalize": normalize}, learner=UNCLIPPED
    )
    learner.weights.module.load_state_dict(policy.state_dict())
    metrics, [gradient] = gradients_of_update(learner, [*groups, *make_groups(policy, (1, 1))])

    loss, margins = dpo_loss_by_autograd(policy, reference, groups, beta, reduce)
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5) and abs(loss - math.log(2)) > 0.01
    torch.testing.assert_close(gradient, gradient_of(loss, policy), atol=1e-5, rtol=1e-4)
    assert metrics["dpo_pairs"] == 6
    assert metrics["dpo_margin"] == pytest.approx(statistics.fmean(m.mean().item() for m in margins), abs=1e-5)
    assert metrics["dpo_accuracy"] == pytest.approx(statistics.fmean((m > 0).float().mean().item() for m in margins))


def test_dpos_later_mini_batches_use_the_moved_policy_and_whole_groups():
    reference = tiny_model()
    groups = make_groups(reference, (1, 0, 0), (0, 1))
    learner = make_learner(tiny_model(), algorithm="dpo", dpo={"beta": 2}, learner={**UNCLIPPED, "mini_batches": 2})
    policies = []
    learner.optimizer.register_step_pre_hook(
        lambda *_: policies.append(copy.deepcopy(learner.weights.module.state_dict()))
    )
    _, gradients = gradients_of_update(learner, groups)
    moved = tiny_model()
    moved.load_state_dict(policies[1])
    candidates = [gradient_of(dpo_loss_by_autograd(moved, reference, [g], 2, torch.sum)[0], moved) for g in groups]
    assert sum(torch.allclose(gradients[1], candidate, atol=1e-4) for candidate in candidates) == 1


def test_a_cap_keeps_sfts_best_and_dpos_extremes():
    [group] = make_groups(tiny_model(), (1, 0, 1.5, 0.5, 1.2))

    def kept(algorithm):
        selected = TrainConfig(algorithm=algorithm, demonstrations={"source": "policy", "per_task": 2}).make_algorithm()
        return sorted(episode.reward for episode in selected.select_episodes(group))

    assert kept("sft") == [1.2, 1.5] and kept("dpo") == [0, 1.5]


def test_distillation_on_a_worked_example():
    logits = torch.tensor([1.0, 0, -1], requires_grad=True)
    student = logits.log_softmax(0)
    trajectories = [Trajectory((Segment(None, (3,), ""), Segment(0, (5,), "", (p,), (0,)))) for p in student.tolist()]
    tokens = Batch([TrainingSequence(trajectory, 0) for trajectory in trajectories], torch.device("cpu")).tokens
    tokens = replace(tokens, old_logprobs=student.detach(), teacher_logprobs=torch.tensor([0.0, 1, 0]).log_softmax(0))
    outputs = TrainConfig(algorithm="distill").make_algorithm().loss(LossInputs(tokens, student))
    chances = student.detach().exp()
    assert (chances * outputs.metrics["teacher_kl"]).sum().item() == pytest.approx(0.4743, abs=1e-4)
    [gradient] = torch.autograd.grad((chances * outputs.loss).sum(), logits)
    assert gradient.tolist() == pytest.approx([0.4454, -0.3256, -0.1198], abs=1e-4)


def with_teacher(episode, teacher):
    logprobs = iter(reply_logprobs(teacher, episode, TEMPERATURE).tolist())
    segments = [
        replace(segment, teacher_logprobs=tuple(next(logprobs) for _ in segment.logprobs or ()))
        for segment in episode.trajectory.segments
    ]
    return replace(episode, trajectory=Trajectory(tuple(segments)))


def test_the_learners_distillation_gradient_is_the_reverse_kls_in_expectation():
    student, teacher = tiny_model(seed=0, vocab_size=8), tiny_model(seed=1, vocab_size=8)
    prompt = 3, 4, 5
    p, q = (
        (m(input_ids=torch.tensor([prompt])).logits[0, -1] / TEMPERATURE).log_softmax(0) for m in (student, teacher)
    )
    exact = gradient_of((p.exp() * (p - q.detach())).sum(), student)

    expected = torch.zeros_like(exact)
    for token in range(8):
        group = Group((with_teacher(make_episode(student, 0, [prompt, (token,)]), teacher),))
        learner = make_learner(copy.deepcopy(student), algorithm="distill", learner=UNCLIPPED)
        expected += p[token].exp().item() * gradients_of_update(learner, [group])[1][0]
    assert exact.abs().max() > 0.1
    torch.testing.assert_close(expected, exact, atol=1e-5, rtol=1e-4)


def test_beside_a_reward_the_two_gradients_add_up():
    def gradient(**settings):
        model = tiny_model()
        [group] = make_groups(model, (1, 0, 0))
        group = Group(tuple(with_teacher(episode, tiny_model(seed=1)) for episode in group.episodes))
        return gradients_of_update(make_learner(model, learner=UNCLIPPED, **settings), [group])[1][0]

    both = gradient(algorithm="distill", distill={"reward_weight": 2, "teacher_weight": 0.5})
    torch.testing.assert_close(both, 2 * gradient() + 0.5 * gradient(algorithm="distill"), atol=1e-4, rtol=1e-4)


def test_dppo_bounds_the_change_in_probability_and_not_the_ratio():
    old = torch.tensor([0.001, 0.5, 0.5, 0.9, 0.9]).log()
    new = torch.tensor([0.1, 0.8, 0.8, 0.6, 0.75]).log().requires_grad_()
    loss, is_masked = losses.dppo_loss(new, old, torch.tensor([1.0, 1, -1, -1, -1]), 0.2, 0.2)
    assert is_masked.tolist() == [False, True, False, True, False]
    assert torch.autograd.grad(loss.sum(), new)[0].tolist() == pytest.approx([-20, 0, 1.6, 0, 0.75 / 0.9])


def test_scalerl_weighs_each_prompt_the_same_and_scales_by_the_batch():
    model = tiny_model()
    groups = make_groups(model, (1, 0, 0, 0), (0, 0.2))
    settings = {"advantage": "dr_grpo", "scale_by_batch_std": True, "aggregation": "prompt-mean", "policy": "dppo"}
    _, [gradient] = gradients_of_update(make_learner(copy.deepcopy(model), loss=settings, learner=UNCLIPPED), groups)

    centred = [[0.75, -0.25, -0.25, -0.25], [-0.1, 0.1]]
    std = statistics.stdev(centred[0] + centred[1])
    means = [
        torch.cat(
            [-a / std * reply_logprobs(model, e, TEMPERATURE) for e, a in zip(g.episodes, by_episode, strict=True)]
        ).mean()
        for g, by_episode in zip(groups, centred, strict=True)
    ]
    torch.testing.assert_close(gradient, gradient_of(sum(means) / 2, model), atol=1e-5, rtol=1e-4)


def test_the_entropy_bonus_is_that_of_the_whole_distribution():
    model = tiny_model()
    groups = make_groups(model, (1, 0))
    _, [plain] = gradients_of_update(make_learner(copy.deepcopy(model), learner=UNCLIPPED), groups)
    learner = make_learner(copy.deepcopy(model), loss={"entropy": 0.3}, learner=UNCLIPPED)
    metrics, [with_bonus] = gradients_of_update(learner, groups)

    entropies = []
    for [row] in (episode.trajectory.rows() for episode in groups[0].episodes):
        logits = model(input_ids=torch.tensor([row.ids])).logits[0, [position - 1 for position in row.positions]]
        entropies.append(torch.distributions.Categorical(logits=logits / TEMPERATURE).entropy())
    entropy = torch.cat(entropies).mean()
    assert metrics["exact_entropy"] == pytest.approx(entropy.item(), abs=1e-5)
    torch.testing.assert_close(with_bonus - plain, gradient_of(-0.3 * entropy, model), atol=1e-5, rtol=1e-4)
