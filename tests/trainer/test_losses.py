"""Each loss does what its name says."""

import re
from pathlib import Path

import pytest
import torch
import yaml
from batches import gradients_of_update, make_episode, make_learner, update
from shared_prefixes import UNCLIPPED, branching_group
from tiny import tiny_model

from sandgym.agents.bash import BashAgent
from sandgym.loops.config import load_config
from sandgym.loops.training.setup import check_trainable
from sandgym.records import Group, Segment, Trajectory
from sandgym.trainer.advantages import gae
from sandgym.trainer.algorithms.base import TrainingSequence
from sandgym.trainer.batch import Batch
from sandgym.trainer.config import TrainConfig
from sandgym.trainer.losses import kl_estimate


def test_k1_has_the_divergences_value_and_gradient_in_expectation():
    logits = torch.tensor([1.0, 0.0, -1.0], requires_grad=True)
    logprobs = logits.log_softmax(0)
    reference = torch.tensor([0.0, 1.0, 0.0]).log_softmax(0)
    exact = (logprobs.exp() * (logprobs - reference)).sum()
    expected_estimate = (logprobs.exp().detach() * kl_estimate(logprobs, reference, "k1")).sum()
    torch.testing.assert_close(expected_estimate, exact)
    gradients = [torch.autograd.grad(value, logits, retain_graph=True) for value in (expected_estimate, exact)]
    torch.testing.assert_close(*gradients)


def test_a_token_that_rho_masks_gets_no_kl_gradient_either():
    model = tiny_model()
    settings = {"loss": {"kl": 1.0}, "rho": {"correction": "mask"}, "learner": UNCLIPPED}
    learner = make_learner(model, **settings)
    update(learner, [branching_group(model, drift=0)], lr=0.01)
    far_off = Group(tuple(make_episode(model, float(n), [(3, 4, 5), (6 + n,)], drift=5) for n in range(2)))
    metrics, [gradient] = gradients_of_update(learner, [far_off])
    assert metrics["kl"] > 0 and metrics["rho_cut_fraction"] == 1 and not gradient.any()


def test_gae_follows_the_order_of_sampling_through_a_sub_agent():
    def reply(parent):
        return Segment(parent, (7,), "", (-1.0,), (0,))

    prompt = Segment(None, (3,), "")
    trajectory = Trajectory((prompt, reply(0), prompt, reply(2), Segment(1, (4,), ""), reply(4)))
    tokens = Batch([TrainingSequence(trajectory, reward=1.0)], torch.device("cpu")).tokens
    assert tokens.replies.tolist() == [3, 1, 5]
    values = tokens.replies / 10
    ppo = TrainConfig(algorithm="ppo", ppo={"gamma": 0.5, "lam": 0.5}).make_algorithm()
    prepared = ppo.prepare(type(tokens)(**vars(tokens) | {"old_values": values}))
    first, second, third = gae(1, [0.1, 0.3, 0.5], gamma=0.5, lam=0.5)
    assert (prepared.returns - values).tolist() == pytest.approx([second, first, third])


@pytest.mark.parametrize(("learner", "warns"), [({}, True), ({"mini_batches": 2}, False), ({"epochs": 2}, False)])
def test_a_clip_that_cannot_act_is_reported(learner, warns, caplog):
    check_trainable(load_config("demo", {"loss.clip_high": 0.28, "learner": learner}), {"bash": BashAgent()})
    assert ("loss.clip_high: with one update a step" in caplog.text) == warns


def read_recipe(name):
    """The settings in a row of the docs' table."""
    docs = (Path(__file__).parents[2] / "docs/training.md").read_text()
    [row] = re.findall(rf"^\| \[{name}\].*", docs, re.MULTILINE)
    return load_config("demo", yaml.safe_load("\n".join(re.findall(r"`(.+?)`", row.split("|")[3]))))


@pytest.mark.parametrize("name", ["DAPO", "GSPO", "CISPO", "gpu"])
def test_the_documented_recipes_clip(name):
    config = load_config(name, {}) if name == "gpu" else read_recipe(name)
    model = tiny_model()
    learner = make_learner(model, loss=config.loss, learner={"mini_batches": config.learner.mini_batches})
    assert not config.make_algorithm().list_warnings()
    assert update(learner, [branching_group(model, drift=0)], lr=0.03)["clip_fraction"] > 0
