"""The two ways in which islands merge. The anchor is the last weights that all of them agreed on."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from sandgym.errors import ConfigError
from sandgym.loops.islands.config import IslandsConfig
from sandgym.loops.islands.exchange import Exchange, Tensors, hash_tensors
from sandgym.trainer.learner import Learner

STATE_FILE = "state/islands.safetensors"


class Merger(Protocol):
    """Merges an island's weights with the others' after its updates."""

    rounds: int
    """The number of the next round to be merged."""
    has_shared_weights: bool
    """Whether the learner's weights are those of all islands."""

    def start(self, step: int) -> None:
        """Begin with the learner's weights, which are those after `step` steps."""

    def check_others(self) -> None:
        """Before an update, raise RunError if an island that is waited for has stayed away."""

    def merge(self, step: int) -> None:
        """Exchange changes after that update, and put the result in the learner."""

    def undo_step(self) -> bool:
        """After a failed merge, go back to the weights from before the update. Returns whether it could."""

    def save(self, folder: Path) -> None:
        """Add its state to a checkpoint."""

    def load(self, folder: Path) -> None:
        """Read that state."""


class StrictAveraging:
    """After each step, all islands take the mean of their weights, and clear their optimizers."""

    def __init__(self, learner: Learner, exchange: Exchange) -> None:
        self.rounds = 0
        self.has_shared_weights = True
        self._learner = learner
        self._exchange = exchange
        self._anchor: Tensors = {}

    def start(self, step: int) -> None:
        self.rounds = step
        self._anchor = self._learner.read_parameters(list(self._learner.list_parameters()))

    def check_others(self) -> None:
        """Do nothing, as each merge waits for them."""

    def merge(self, step: int) -> None:
        base_digest = hash_tensors(self._anchor.items())
        self._exchange.push(self.rounds, _read_change(self._learner, self._anchor), base_digest)
        self._exchange.wait_for(self.rounds)
        mean, _ = self._exchange.pull(self.rounds, base_digest)
        self._anchor = {name: value + mean[name] for name, value in self._anchor.items()}
        self._take_anchor()
        self.rounds += 1

    def undo_step(self) -> bool:
        self._take_anchor()
        return True

    def save(self, folder: Path) -> None:
        """Add nothing, as the anchor is the checkpoint's own weights."""

    def load(self, folder: Path) -> None:
        """Read nothing."""

    def _take_anchor(self) -> None:
        self._learner.write_parameters(self._anchor)
        self._learner.reset_optimizer()


class DecoupledMerging:
    """Streaming DiLoCo: fragments are pushed in turn, and merged when all islands have. arxiv.org/abs/2501.18512

    Round n is of fragment n modulo their number, on every island. What an island has learned since its push stays on
    top of the new anchor. After `last_step`, all wait, and take the mean of their weights.
    """

    def __init__(self, learner: Learner, exchange: Exchange, config: IslandsConfig, last_step: int) -> None:
        self.rounds = 0
        self.has_shared_weights = True
        self._learner = learner
        self._exchange = exchange
        self._config = config
        self._last_step = last_step
        self._fragments = split_into_fragments(learner.list_parameters(), config.fragments)
        self._anchor: Tensors = {}
        self._momentum: Tensors = {}
        self._pushed = 0  # rounds
        self._push_steps: list[int] = []  # of each fragment's last push

    def start(self, step: int) -> None:
        if not self._anchor:  # or a checkpoint has brought it
            self._anchor = self._learner.read_parameters(list(self._learner.list_parameters()))
            self._momentum = {name: torch.zeros_like(value) for name, value in self._anchor.items()}
            self._push_steps = [step] * len(self._fragments)

    def check_others(self) -> None:
        if self.rounds < self._pushed:
            self._exchange.check_alive(self._exchange.list_missing(self.rounds), self._last_step)

    def merge(self, step: int) -> None:
        while self.rounds < self._pushed and not self._exchange.list_missing(self.rounds):
            self._merge_round()
        self.has_shared_weights = step == self._last_step
        if self.has_shared_weights:
            self._take_final_mean()
            return
        while self._pushed - self.rounds < min(self._config.in_flight, len(self._fragments)):
            fragment = self._pushed % len(self._fragments)
            if step - self._push_steps[fragment] < self._config.local_steps:
                break
            anchor = self._get_anchor(self._pushed)
            self._exchange.push(self._pushed, _read_change(self._learner, anchor), hash_tensors(anchor.items()))
            self._push_steps[fragment] = step
            self._pushed += 1

    def undo_step(self) -> bool:
        return False

    def save(self, folder: Path) -> None:
        tensors = {f"anchor/{name}": value for name, value in self._anchor.items()}
        tensors |= {f"momentum/{name}": value for name, value in self._momentum.items()}
        counts = json.dumps([self.rounds, self._pushed, self._push_steps, self.has_shared_weights])
        save_file(tensors, folder / STATE_FILE, metadata={"counts": counts})

    def load(self, folder: Path) -> None:
        if not (folder / STATE_FILE).exists():
            raise ConfigError("the checkpoint is not that of a decoupled island")
        with safe_open(folder / STATE_FILE, "pt") as file:
            self.rounds, self._pushed, self._push_steps, self.has_shared_weights = json.loads(file.metadata()["counts"])
            for label in list(file.keys()):
                kind, _, name = label.partition("/")
                (self._anchor if kind == "anchor" else self._momentum)[name] = file.get_tensor(label).clone()

    def _get_anchor(self, round_number: int) -> Tensors:
        return {name: self._anchor[name] for name in self._fragments[round_number % len(self._fragments)]}

    def _merge_round(self) -> None:
        anchor = self._get_anchor(self.rounds)
        mean, own = self._exchange.pull(self.rounds, hash_tensors(anchor.items()))
        weights = self._learner.read_parameters(list(anchor))
        for name in anchor:
            self._anchor[name], self._momentum[name] = take_outer_step(
                anchor[name], self._momentum[name], mean[name], self._config.outer_lr, self._config.outer_momentum
            )
            weights[name] += (self._anchor[name] - anchor[name]) - own[name]
        self._learner.write_parameters(weights)
        self.rounds += 1

    def _take_final_mean(self) -> None:
        name = f"final-{self._last_step}"
        self._exchange.push(name, self._learner.read_parameters(list(self._anchor)), base_digest="")
        self._exchange.wait_for(name)
        self._learner.write_parameters(self._exchange.pull(name, base_digest="")[0])


def take_outer_step(
    anchor: Tensor, velocity: Tensor, change: Tensor, lr: float, momentum: float
) -> tuple[Tensor, Tensor]:
    """Take a step of SGD with Nesterov momentum, with -`change` as the gradient. DiLoCo: arxiv.org/abs/2311.08105

    Returns the new anchor and velocity. No operation is fused, so that every machine rounds alike.
    """
    velocity = momentum * velocity + change
    return anchor + lr * (change + momentum * velocity), velocity


def split_into_fragments(sizes: Mapping[str, int], count: int) -> list[list[str]]:
    """Split tensors into up to `count` fragments of about the same size."""
    fragments: list[list[str]] = [[] for _ in range(min(count, len(sizes)))]
    totals = [0] * len(fragments)
    for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
        smallest = totals.index(min(totals))
        fragments[smallest].append(name)
        totals[smallest] += sizes[name]
    return fragments


def _read_change(learner: Learner, anchor: Tensors) -> Tensors:
    return {name: value.sub_(anchor[name]) for name, value in learner.read_parameters(list(anchor)).items()}
