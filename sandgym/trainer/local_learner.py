"""The learner that trains on one device: in the training loop's own process, or as one rank of a sharded learner."""

import logging
import math
import random
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from sandgym.errors import RunError
from sandgym.records import Group
from sandgym.trainer.algorithms.base import Algorithm, LossInputs, Score, TokenData
from sandgym.trainer.audit import write_audit
from sandgym.trainer.batch import Batch
from sandgym.trainer.config import TrainConfig
from sandgym.trainer.custom_loss import check_loss_outputs
from sandgym.trainer.forward.logprobs import LogprobForward
from sandgym.trainer.forward.packing import Sample
from sandgym.trainer.learner import GapCheck
from sandgym.trainer.loss_scaling import LossScaler
from sandgym.trainer.memory import OUT_OF_MEMORY_ADVICE, try_worst_case
from sandgym.trainer.mini_batch_result import MiniBatchResult, summarize
from sandgym.trainer.penalties import add_penalties
from sandgym.trainer.weights.checkpoint import TrainState, load_state, save_state
from sandgym.trainer.weights.model import PolicyModel, ValueHead
from sandgym.utils.seeds import derive_seed

log = logging.getLogger(__name__)


class LocalLearner:
    """Implements `Learner` with AdamW. `temperature` is the one that episodes are sampled at."""

    def __init__(self, weights: PolicyModel, config: TrainConfig, temperature: float) -> None:
        self.weights = weights
        self.partially_updated = False
        self._config = config
        self._ranks = weights.ranks
        self._sampling_temperature = temperature

        scores = self._required_scores(config.make_algorithm())
        budget = config.learner.micro_batch_tokens
        self.forward = weights.make_forward(
            weights.module, budget, always_checkpoint=config.learner.gradient_checkpointing
        )
        self._reference_forward = self.forward  # under LoRA, the reference is the model with its adapters off
        if "reference_logprobs" in scores and not weights.adapters:
            self._reference_forward = weights.make_forward(weights.copy_frozen(), budget)
        self._critic = ValueHead(weights.module) if "values" in scores else None

        self.parameters = dict(weights.masters.parameters)
        param_groups = [{"params": list(self.parameters.values()), "lr_scale": 1.0}]
        if self._critic:
            self.parameters |= dict(self._critic.named_parameters("critic"))
            critic_scale = config.ppo.value_lr / config.learner.lr
            param_groups.append({"params": list(self._critic.parameters()), "lr_scale": critic_scale})
        self.optimizer = torch.optim.AdamW(param_groups, weight_decay=config.learner.weight_decay, fused=True)
        self._scaler = LossScaler(weights.dtype)
        self._state = TrainState(weights, self._critic, self.parameters, self.optimizer)

    def update(
        self,
        groups: Sequence[Group],
        algorithm: Algorithm,
        version: int,
        lr: float,
        check_gap: GapCheck,
        audit: Path | None = None,
    ) -> dict[str, float]:
        for param_group in self.optimizer.param_groups:
            param_group["lr"] = lr * param_group["lr_scale"]
        try:
            metrics = self._train(groups, algorithm, version, check_gap, audit)
        except torch.OutOfMemoryError as error:
            raise RunError(f"the GPU ran out of memory; {OUT_OF_MEMORY_ADVICE}") from error
        finally:
            self.optimizer.zero_grad()
        self.partially_updated = False
        metrics["lr"] = self.optimizer.param_groups[0]["lr"]
        return {name: value for name, value in metrics.items() if math.isfinite(value)}

    def check_memory(self, context: int) -> None:
        try_worst_case(self.forward, self.optimizer, self._config, context)

    def reset_optimizer(self) -> None:
        self.optimizer.state.clear()

    def list_parameters(self) -> dict[str, int]:
        return {name: parameter.numel() for name, parameter in self.parameters.items()}

    def read_parameters(self, names: Sequence[str]) -> dict[str, Tensor]:
        values = self._ranks.gather_on_first((name, self.parameters[name]) for name in names)
        return {name: value.clone() for name, value in values.items()}

    @torch.no_grad()
    def write_parameters(self, values: Mapping[str, Tensor]) -> None:
        for name, value in values.items():
            self.parameters[name].copy_(self._ranks.split_like(value, self.parameters[name]))
        self.weights.masters.copy_to_model()

    def save(self, folder: Path, *, merge_adapter: bool) -> None:
        save_state(self._state, folder, merge_adapter=merge_adapter)

    def load(self, folder: Path, parts: Collection[str]) -> None:
        load_state(self._state, folder, parts)

    def _train(
        self, groups: Sequence[Group], algorithm: Algorithm, version: int, check_gap: GapCheck, audit: Path | None
    ) -> dict[str, float]:
        """Build the batch, score it, and take an optimizer step on each of its mini-batches."""
        config = self._config.learner
        sequences = [
            replace(sequence, group=number)
            for number, episodes in enumerate(map(algorithm.select_episodes, groups))
            if episodes
            for sequence in algorithm.assign_advantages(episodes)
        ]
        batch = Batch(sequences, self.weights.module.device)
        if not batch.samples:  # Adam's momentum alone must not move the weights
            if audit:
                log.warning("step %d has no gradient to audit", version + 1)
            return {"logprob_gap": check_gap([]), "grad_norm": 0.0, "trained_tokens": 0}
        tokens = algorithm.prepare(self._precompute_scores(batch, algorithm))

        rng = random.Random(derive_seed(self._config.seed, "mini-batches", version))
        mini_batches: list[list[Sample]] = []
        for _ in range(config.epochs):
            mini_batches += batch.mini_batches(config.mini_batches, rng, whole_groups=algorithm.keeps_groups_whole)
        results = []
        metrics: dict[str, float] = {"trained_tokens": len(tokens.sequence)}
        for number, samples in enumerate(mini_batches):
            result = self._compute_gradient(batch, tokens, samples, algorithm)
            while self._scaler.should_retry(result.is_finite):
                result = self._compute_gradient(batch, tokens, samples, algorithm)
            results.append(result)
            if number == 0:  # all old log-probs are known by now, and no weight has moved
                gaps = (tokens.old_logprobs - tokens.sampler_logprobs)[tokens.versions == version].abs()
                metrics["logprob_gap"] = check_gap([] if algorithm.is_supervised else gaps.tolist())
                if audit:
                    self._write_audit(audit, result, batch.digest(samples))
            if result.is_finite:
                self._rescale_gradients(result.clip_factor / result.loss_scale)
                self.partially_updated = True
                self.optimizer.step()
                self.weights.masters.copy_to_model()
            else:
                log.warning("a gradient of step %d is not finite, and was not applied", version + 1)
        return metrics | summarize(results) | self._scaler.metrics() | algorithm.batch_metrics(tokens)

    def _required_scores(self, algorithm: Algorithm) -> set[Score]:
        """The algorithm's own scores, and those that the config calls for."""
        scores = set(algorithm.required_scores)
        if self._config.loss.kl:
            scores.add("reference_logprobs")
        # With a single update, its own forward pass gives the old log-probs.
        if self._config.learner.updates_per_step > 1 or scores & {"values", "current_logprobs"}:
            scores.add("old_logprobs")
        return scores

    def _precompute_scores(self, batch: Batch, algorithm: Algorithm) -> TokenData:
        """Add the scores that are taken before the step's first update."""
        tokens = batch.tokens
        scores = self._required_scores(algorithm)
        if "reference_logprobs" in scores:
            with self.weights.adapters.disable_adapter() if self.weights.adapters else nullcontext():
                logprobs, _ = self._score(self._reference_forward, batch, batch.samples, algorithm)
            tokens = replace(tokens, reference_logprobs=logprobs)
        if "old_logprobs" in scores:
            logprobs, values = self._score(self.forward, batch, batch.samples, algorithm)
            tokens = replace(tokens, old_logprobs=logprobs, old_values=values if "values" in scores else None)
        return tokens

    def _compute_gradient(
        self, batch: Batch, tokens: TokenData, samples: list[Sample], algorithm: Algorithm
    ) -> MiniBatchResult:
        """Compute one mini-batch's gradient, and leave it in the parameters, with its loss scale."""
        self.optimizer.zero_grad()
        config = self._config.loss
        scores = self._required_scores(algorithm)
        index = batch.token_index(samples)
        loss_weights = torch.zeros_like(tokens.sampler_logprobs)
        loss_weights[index] = algorithm.compute_loss_weights(tokens.select(index)).float()
        if "current_logprobs" in scores:
            tokens = algorithm.prepare_update(tokens, self._compute_current_logprobs(batch, tokens, samples, algorithm))

        scale = self._scaler.pick_scale(loss_weights.max().item())
        result = MiniBatchResult(loss_tokens=len(index), loss_scale=scale)
        own_logprobs = torch.zeros_like(loss_weights)  # 0 where another rank has the token
        packed_before = self.forward.packed_tokens
        with_entropy = config.entropy > 0 and not algorithm.is_supervised
        for micro_batch in self.forward.micro_batches(samples, self._temperature(algorithm), with_entropy=with_entropy):
            if "old_logprobs" not in scores:
                own_logprobs[micro_batch.index] = micro_batch.logprobs.detach()
                tokens.old_logprobs[micro_batch.index] = micro_batch.logprobs.detach()
            inputs = LossInputs(
                tokens=tokens.select(micro_batch.index),
                logprobs=micro_batch.logprobs,
                values=self._critic(micro_batch.hidden_states) if self._critic and "values" in scores else None,
                entropy=micro_batch.entropy,
            )
            outputs = algorithm.loss(inputs)
            check_loss_outputs(f"algorithm: {type(algorithm).__name__}.loss", outputs, inputs)
            outputs = add_penalties(outputs, inputs, config)
            loss = (outputs.loss * loss_weights[micro_batch.index]).sum()
            (loss * scale).backward()
            result.loss += loss.item()
            for name, values in outputs.metrics.items():
                result.metric_sums[name] += values.sum().item()
        result.packed_tokens = self.forward.packed_tokens - packed_before

        if "old_logprobs" not in scores:
            tokens.old_logprobs[index] = self._ranks.sum(own_logprobs)[index]
        if self._critic and "values" in scores:  # each rank has all of it
            for parameter in self._critic.parameters():
                parameter.grad = self._ranks.sum(
                    torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                )
        result.add_up(self._ranks.collect(result))
        result.grad_norm = self._ranks.compute_norm(list(self._list_gradients().values())) / scale
        result.clip_factor = min(1.0, self._config.learner.max_grad_norm / (result.grad_norm + 1e-6))
        return result

    def _list_gradients(self) -> dict[str, Tensor]:
        return {name: parameter.grad for name, parameter in self.parameters.items() if parameter.grad is not None}

    def _rescale_gradients(self, factor: float) -> None:
        if factor != 1:
            torch._foreach_mul_([self._ranks.local(gradient) for gradient in self._list_gradients().values()], factor)

    def _write_audit(self, path: Path, result: MiniBatchResult, batch_digest: str) -> None:
        if not result.is_finite:
            log.warning("%s is not written, as the gradient is not finite", path)
            return
        gradients = self._ranks.gather_on_first(self._list_gradients().items())
        if self._ranks.is_first:
            unscaled = {name: gradient.to_dense() / result.loss_scale for name, gradient in gradients.items()}
            write_audit(path, unscaled, self._config.learner.max_grad_norm, batch_digest)

    def _compute_current_logprobs(
        self, batch: Batch, tokens: TokenData, samples: list[Sample], algorithm: Algorithm
    ) -> Tensor:
        """Compute [tokens] log-probs under the weights as they are now. Outside `samples`, they are the old ones."""
        if not self.partially_updated:  # the policy is still the old one
            return tokens.old_logprobs
        logprobs, _ = self._score(self.forward, batch, samples, algorithm)
        index = batch.token_index(samples)
        return tokens.old_logprobs.index_copy(0, index, logprobs[index])

    @torch.no_grad()
    def _score(
        self, forward: LogprobForward, batch: Batch, samples: list[Sample], algorithm: Algorithm
    ) -> tuple[Tensor, Tensor]:
        """Compute [tokens] log-probs and values for the whole batch, left at 0 outside `samples`."""
        logprobs = torch.zeros_like(batch.tokens.sampler_logprobs)
        values = torch.zeros_like(logprobs)
        for micro_batch in forward.micro_batches(samples, self._temperature(algorithm)):
            logprobs[micro_batch.index] = micro_batch.logprobs
            if self._critic:
                values[micro_batch.index] = self._critic(micro_batch.hidden_states)
        return self._ranks.sum(logprobs), self._ranks.sum(values)

    def _temperature(self, algorithm: Algorithm) -> float:
        return 1.0 if algorithm.is_supervised else self._sampling_temperature
