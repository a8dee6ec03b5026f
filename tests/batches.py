"""Made-up episodes, and a learner for them."""

import statistics

import torch
from tiny import plain_logprobs

from sandgym.policy.precision import set_linear_precision
from sandgym.records import Episode, Segment, Trajectory
from sandgym.trainer.config import TrainConfig
from sandgym.trainer.local_learner import LocalLearner
from sandgym.trainer.weights.model import PolicyModel

TEMPERATURE = 0.7


def make_learner(model, dtype=torch.float32, **settings):
    """The model is changed in place, to compute in `dtype` as if it had been loaded so."""
    config = TrainConfig(**settings)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    set_linear_precision(model, float32_head=False)
    return LocalLearner(PolicyModel(model, config.learner.lora), config, TEMPERATURE)


def update(learner, groups, lr=1e-3, version=0):
    return learner.update(
        groups, learner._config.make_algorithm(), version, lr, lambda gaps: statistics.fmean(gaps or [0])
    )


def make_episode(model, reward, *rows, drift=0.0, version=0, kind=""):
    """A row is token ids in pieces, given and sampled in turn. `drift` moves the sampler's log-probs off true."""
    segments = []
    for row in rows:
        ids = [token for piece in row for token in piece]
        logprobs, start = plain_logprobs(model, ids, TEMPERATURE).tolist(), 0
        for index, piece in enumerate(row):
            sampled = tuple(logprobs[p - 1] + drift * (p % 3 - 1) for p in range(start, start + len(piece)))
            parent, start = len(segments) - 1 if index else None, start + len(piece)
            segments.append(
                Segment(parent, tuple(piece), "", *((sampled, (version,) * len(piece)) if index % 2 else ()))
            )
    outcome = "aborted" if reward is None else "ok"
    names = dict.fromkeys(["id", "task", "group", "split", "reason"], "")
    return Episode(
        **names, kind=kind, draw=0, step=0, outcome=outcome, reward=reward, trajectory=Trajectory(tuple(segments))
    )


def gradients_of_update(learner, groups):
    """The metrics, and the gradient of each optimizer step."""
    gradients = []

    def note(*_):
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in learner.parameters.values()]))

    with learner.optimizer.register_step_pre_hook(note):
        return update(learner, groups), gradients
