"""GRPO updates on float32 master weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from sandgym.errors import RunError
from sandgym.policy.models import Model, additive_mask, logits_at, takes_tree_mask
from sandgym.records import Group
from sandgym.trainer.advantages import grpo_advantages
from sandgym.trainer.config import LearnerConfig
from sandgym.trainer.losses import clipped_policy_loss
from sandgym.trainer.packing import Pack, Sample, pack


@dataclass(frozen=True)
class Pass:
    """What a pass over a batch found. `packed_tokens` were computed, for `trained_tokens` loss terms."""

    loss: float
    logprob_gap: float
    trained_tokens: int
    packed_tokens: int


def samples_of(groups: Sequence[Group]) -> list[Sample]:
    samples = []
    for group in groups:
        advantages = grpo_advantages([episode.reward for episode in group.episodes])
        for episode, advantage in zip(group.episodes, advantages, strict=True):
            if advantage is not None:
                samples += [Sample(row, advantage) for row in episode.trajectory.rows()]
    return samples


class Learner:
    def __init__(self, model: Model, config: LearnerConfig, dtype: torch.dtype, temperature: float) -> None:
        self.model = model
        self.packs_trees = takes_tree_mask(model)
        self._config, self._dtype, self._temperature = config, dtype, temperature
        self._optimizer = torch.optim.AdamW(model.parameters(), weight_decay=config.weight_decay, fused=True)

    def update(self, groups: Sequence[Group], lr: float) -> dict[str, float]:
        """One optimizer step, and its metrics. Episodes with no advantage give no gradient, and are left out."""
        samples = samples_of(groups)
        useful = [sample for sample in samples if sample.advantage]
        if not useful:
            # Adam's momentum alone must not move the weights. The gap is still worth knowing.
            with torch.no_grad():
                gap = {"logprob_gap": self.accumulate(samples[:1]).logprob_gap} if samples else {}
            return {**gap, "lr": lr, "grad_norm": 0.0, "trained_tokens": 0}
        found = self.accumulate(useful)
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), self._config.max_grad_norm, foreach=True)
        if not norm.isfinite():
            raise RunError("the gradient is not finite, and was not applied; try a lower lr, or dtype=float32")
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self._optimizer.step()
        self._optimizer.zero_grad()
        return {**vars(found), "lr": lr, "grad_norm": norm.item()}

    def accumulate(self, samples: Sequence[Sample]) -> Pass:
        """Add the gradient of the mean loss over all of the samples' tokens, however they are split into passes."""
        total = sum(len(sample.row.positions) for sample in samples)
        loss_sum = gap_sum = 0.0
        packed = 0
        for batch in pack(samples, self._config.micro_batch_tokens, tree=self.packs_trees):
            at, tokens, old, advantages = (
                torch.tensor(column, device=self.model.device) for column in zip(*batch.terms, strict=True)
            )
            with self._recomputing(len(batch.ids) > self._config.micro_batch_tokens):
                logprobs = self._logprobs(batch, at, tokens)
                loss = clipped_policy_loss(logprobs, old, advantages, self._config.clip).sum() / total
                if loss.requires_grad:
                    loss.backward()
            loss_sum += loss.item()
            gap_sum += (logprobs.detach() - old).abs().sum().item()
            packed += len(batch.ids)
        return Pass(loss_sum, gap_sum / total, total, packed)

    def _logprobs(self, batch: Pack, at: Tensor, tokens: Tensor) -> Tensor:
        device = self.model.device
        inputs = {"input_ids": torch.tensor([batch.ids], device=device)}
        if not batch.is_one_row:
            index = torch.arange(len(batch.ids), device=device)
            visible = (index[:, None] >= index) & (index[:, None] < torch.tensor(batch.ends, device=device))
            inputs["attention_mask"] = additive_mask(visible, self._dtype)
            inputs["position_ids"] = torch.tensor([batch.positions], device=device)
        places, place_of = at.unique(return_inverse=True)
        with torch.autocast(device.type, self._dtype, enabled=self._dtype != torch.float32):
            logits = logits_at(self.model, places, **inputs, use_cache=False)
        return torch.log_softmax(logits / self._temperature, -1)[place_of, tokens]

    @contextmanager
    def _recomputing(self, wanted: bool) -> Iterator[None]:
        """A row that is over the budget keeps one layer's activations at a time, and computes them twice."""
        layers = [m for m in self.model.modules() if wanted and isinstance(m, GradientCheckpointingLayer)]
        # transformers' own switch works only in training mode, which would also turn dropout on.
        for layer in layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        try:
            yield
        finally:
            for layer in layers:
                del layer.forward
