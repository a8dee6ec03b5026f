"""Advantages, packing and the update."""

import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import ROWS, TREES, plain_logprobs, tiny_model

from sandgym.errors import RunError
from sandgym.records import Episode, Group, Row, Segment, Trajectory
from sandgym.trainer.advantages import grpo_advantages
from sandgym.trainer.config import LearnerConfig
from sandgym.trainer.learner import Learner, samples_of
from sandgym.trainer.packing import Sample, pack


def make_learner(model, dtype=torch.float32, **config):
    return Learner(model, LearnerConfig(**config), dtype, temperature=0.7)


def make_episode(model, reply, reward):
    logprobs = plain_logprobs(model, (3, 4, *reply), 0.7)[1:].tolist()
    segments = Segment(None, (3, 4), ""), Segment(0, reply, "", tuple(logprobs), (0,) * len(reply))
    outcome = "aborted" if reward is None else "ok"
    names = dict.fromkeys(["id", "task", "kind", "group", "split", "reason"], "")
    return Episode(**names, step=0, outcome=outcome, reward=reward, trajectory=Trajectory(segments))


def test_an_aborted_episode_is_absent_from_the_baseline():
    assert grpo_advantages([1, 3, None, 2]) == pytest.approx([-1, 1, None, 0], abs=1e-5)
    model = tiny_model()
    group = Group(tuple(make_episode(model, (5,), reward) for reward in (1, 3, None, 2)))
    assert [round(sample.advantage) for sample in samples_of([group])] == [-1, 1, 0]


@pytest.mark.parametrize("rewards", [[1, 1, 1], [0.1] * 3, [None, 5, None], [None], []])
def test_a_group_with_no_spread_has_no_advantage(rewards):
    assert grpo_advantages(rewards) == [None if reward is None else 0 for reward in rewards]


@st.composite
def samples(draw):
    ids = draw(st.lists(st.integers(0, 2), min_size=2, max_size=9))
    positions = sorted(draw(st.sets(st.integers(1, len(ids) - 1), min_size=1)))
    return Sample(Row(tuple(ids), tuple(positions), tuple(map(float, positions))), draw(st.integers(-2, 2)))


@given(st.lists(samples(), max_size=8), st.integers(1, 30), st.booleans())
def test_packing_keeps_every_term_in_its_own_context(batch, budget, tree):
    found = []
    for packed in pack(batch, budget, tree=tree):
        assert packed.is_one_row or (tree and len(packed.ids) <= budget)
        assert len({term.at for term in packed.terms}) <= budget
        for term in packed.terms:
            seen = [index for index in range(term.at + 1) if term.at < packed.ends[index]]
            assert [packed.positions[index] for index in seen] == list(range(len(seen)))
            found.append(((*(packed.ids[index] for index in seen), term.token), term.logprob, term.advantage))
    wanted = [(s.row.ids[: position + 1], position, s.advantage) for s in batch for position in s.row.positions]
    assert sorted(found) == sorted(wanted)


def branching_samples(model):
    """Two-turn rows on one prompt, two of them equal with opposite advantages, and far enough off policy to clip."""
    rng = random.Random(0)
    prompt = rng.choices(range(3, 50), k=12)
    tails = [rng.choices(range(3, 6), k=2) + rng.choices(range(3, 50), k=8 + index) for index in range(5)]
    batch = []
    for tail, advantage in zip([*tails, tails[0]], [1.0, -0.5, 0.3, 2.0, -1.5, -1.0], strict=True):
        ids = (*prompt, *tail)
        positions = (*range(12, 16), *range(19, len(ids)))
        logprobs = plain_logprobs(model, ids, 0.7).tolist()
        batch.append(
            Sample(Row(ids, positions, tuple(logprobs[p - 1] + (p % 3 - 1) / 2 for p in positions)), advantage)
        )
    return batch


def gradient(model):
    flat = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    model.zero_grad()
    return flat


@pytest.mark.parametrize("budget", [1024, 36, 5])
@pytest.mark.parametrize("kind", [*TREES, *ROWS])
def test_packed_gradients_equal_those_of_plain_rows(kind, budget):
    model = tiny_model(kind)
    batch, terms = branching_samples(model), []
    for sample in batch:
        logprobs = plain_logprobs(model, sample.row.ids, 0.7)[[position - 1 for position in sample.row.positions]]
        ratio = (logprobs - torch.tensor(sample.row.logprobs)).exp()
        terms.append(-torch.minimum(ratio * sample.advantage, ratio.clamp(0.8, 1.2) * sample.advantage))
    loss = torch.cat(terms).mean()
    loss.backward()
    expected = gradient(model)

    found = make_learner(model, micro_batch_tokens=budget).accumulate(batch)
    assert found.loss == pytest.approx(loss.item(), abs=1e-5)
    assert (gradient(model) - expected).norm() < 2e-5 * expected.norm()
    if budget == 1024 and kind in TREES:
        assert found.packed_tokens < sum(len(sample.row.ids) for sample in batch) / 2


def test_a_long_row_keeps_less_in_memory():
    model, ids = tiny_model(num_hidden_layers=8), tuple(random.Random(0).choices(range(50), k=400))
    batch = [Sample(Row(ids, (398, 399), (-4.0, -4.0)), 1.0)]

    def kept_for_backward(budget):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: (sizes.append(t.nbytes), t)[1], lambda t: t):
            make_learner(model, micro_batch_tokens=budget).accumulate(batch)
        return sum(sizes)

    assert kept_for_backward(64) < kept_for_backward(1024) / 5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_update_favours_the_better_reply(dtype):
    model = tiny_model()
    group = Group((make_episode(model, (5, 6), 1.0), make_episode(model, (7, 8), 0.0)))

    def margin():
        return (plain_logprobs(model, (3, 4, 5, 6)).sum() - plain_logprobs(model, (3, 4, 7, 8)).sum()).item()

    before = margin()
    metrics = make_learner(model, dtype).update([group], lr=1e-3)
    assert margin() > before + 0.1
    assert (metrics["logprob_gap"] < 1e-5) == (dtype == torch.float32)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}


def test_a_batch_with_no_signal_moves_nothing_and_still_measures_the_gap():
    model = tiny_model()
    learner = make_learner(model)
    learner.update([Group((make_episode(model, (5,), 1.0), make_episode(model, (7,), 0.0)))], lr=1e-3)
    before = model.lm_head.weight.clone()
    metrics = learner.update([Group((make_episode(model, (5,), 1.0), make_episode(model, (7,), 1.0)))], lr=1e-3)
    assert torch.equal(model.lm_head.weight, before) and metrics["logprob_gap"] < 1e-5


def test_a_gradient_that_is_not_finite_is_never_applied():
    model = tiny_model()
    group = Group((make_episode(model, (5,), 1.0), make_episode(model, (7,), 0.0)))
    model.lm_head.weight.register_hook(lambda grad: grad * torch.nan)
    with pytest.raises(RunError, match="not finite"):
        make_learner(model).update([group], lr=1e-3)
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_the_learning_rate_warms_up_and_never_reaches_zero():
    config = LearnerConfig(lr=1, warmup_steps=1, final_lr_ratio=0.5)
    assert [config.rate(step, 4) for step in range(1, 5)] == [0.5, 1, 0.75, 0.5]
