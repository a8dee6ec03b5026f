"""Extending the trainer: a user's advantage estimator, and an algorithm that the learner has never heard of."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from batches import gradients_of_update, make_episode, make_learner
from letters import tiny_config
from tiny import tiny_model

import sandgym
from sandgym.records import Group, Row
from sandgym.trainer.advantages import group_advantages
from sandgym.trainer.algorithms import ALGORITHMS
from sandgym.trainer.algorithms.base import Algorithm, LossOutputs
from sandgym.trainer.forward.packing import Sample, pack

RANKS = "examples.rank_advantage:centered_ranks"


@pytest.fixture(autouse=True)
def importable_examples(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])


def test_the_example_estimator_ignores_the_size_of_an_outlier():
    assert group_advantages([0, 1, 1000], RANKS) == [-1, 0, 1]
    assert group_advantages([0, 0, 1], RANKS) == [-0.5, -0.5, 1]


def test_a_users_estimator_decides_the_gradient():
    def gradient(rewards, estimator):
        model = tiny_model()
        group = Group(tuple(make_episode(model, r, [(3, 4), (5 + n, 9)]) for n, r in enumerate(rewards)))
        return gradients_of_update(make_learner(model, loss={"advantage": estimator}), [group])[1][0]

    assert torch.equal(gradient([0, 1, 1000], RANKS), gradient([0, 1, 2], "dr_grpo"))
    assert not torch.allclose(gradient([0, 1, 1000], RANKS), gradient([0, 1, 1000], "dr_grpo"))


def test_a_run_trains_and_resumes_with_a_users_estimator(tiny_folder):
    config = tiny_config(tiny_folder, loss={"advantage": RANKS}, eval={"count": 1})
    sandgym.train(config, steps=1, out="o")
    lines = sandgym.train("o/config.yaml", steps=2, out="o", resume=True).metrics()
    assert [line["grad_norm"] > 0 for line in lines[1:]] == [True, True]


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        ("median", "none is named 'median'; choose from grpo, dr_grpo, rloo, or give module:attr"),
        ("no.such:thing", "cannot load 'no.such:thing'"),
        ("statistics:mean", "failed: TypeError"),
        ("statistics:quantiles", "one finite number for each reward"),
    ],
)
def test_a_broken_estimator_is_refused_before_anything_starts(estimator, message):
    with pytest.raises(sandgym.ConfigError, match=f"loss.advantage: .*{message}"):
        sandgym.train("demo", loss={"advantage": estimator}, out="o")
    assert not Path("o").exists()


class RewardWeightedRegression(Algorithm):
    def loss(self, inputs):
        return LossOutputs(-inputs.tokens.rewards * inputs.logprobs, {"weight": inputs.tokens.rewards})


def test_a_new_algorithm_needs_only_its_class_and_its_name(tiny_folder, monkeypatch):
    monkeypatch.setitem(ALGORITHMS, "rwr", RewardWeightedRegression)
    line = sandgym.train(tiny_config(tiny_folder, algorithm="rwr", steps=1, eval={"count": 1})).metrics()[1]
    assert line["grad_norm"] > 0 and line["weight"] == pytest.approx(line["reward_mean"])


def test_a_config_is_checked_against_its_algorithm_without_torch():
    program = "import sys, sandgym.api as a; a.load_config('demo-ppo', {}); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_the_worked_example_of_packing():
    rows = [Row(ids, (2, 3), (0, 0), (0, 0)) for ids in ("PQab", "PQcd")]
    [packed] = pack([Sample(rows[0], 0), Sample(rows[1], 2)], 99, tree=True)
    assert (packed.ids, packed.positions, packed.ends) == (list("PQac"), [0, 1, 2, 2], [4, 4, 3, 4])
    assert [token[:2] for token in packed.loss_tokens] == [(1, "a"), (2, "b"), (1, "c"), (3, "d")]
