"""Passes over packed rows, which give each trained token's log-prob and the hidden state before it.

Logits are the largest tensor in training: 16,000 tokens of a 150,000-word vocabulary take 10 GB. So the model runs
up to its hidden states, and the output layer and the loss then run on a chunk of those at a time. Each chunk's
backward pass stops at a detached copy of the states, and one last backward pass takes their gradient through the model.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sandgym.policy.attention.interface import make_tree_inputs, supports_tree_attention
from sandgym.trainer.attention.pack import PackAttention
from sandgym.trainer.forward.activation_checkpointing import checkpointing_activations
from sandgym.trainer.forward.output_layer import OutputLayer
from sandgym.trainer.forward.packing import Pack, Sample, pack

LOGITS_PER_CHUNK = {"cpu": 2**24, "cuda": 2**28}


@dataclass(frozen=True)
class MicroBatch:
    """Some of a pack's trained tokens."""

    index: Tensor
    """[tokens] indices in the batch."""
    logprobs: Tensor
    """[tokens]"""
    hidden_states: Tensor
    """[tokens, hidden], for a critic."""
    entropy: Tensor | None
    """[tokens], if it was asked for."""


@dataclass(frozen=True)
class _ForwardPass:
    """A pack that has gone through the model, and whose backward pass is still to come."""

    pack: Pack
    attention: PackAttention
    hidden_states: Tensor  # [tokens, hidden]
    detached_states: Tensor

    def backward(self) -> None:
        """Take the gradients that the losses and the later packs have left, if any, through the model."""
        pairs = self.attention.take_gradients()
        if self.detached_states.grad is not None:
            pairs.append((self.hidden_states, self.detached_states.grad))
        if pairs:
            torch.autograd.backward([output for output, _ in pairs], [gradient for _, gradient in pairs])


class LogprobForward:
    """Computes log-probs under `model`, in packs of `budget` tokens. `packed_tokens` counts all that it has run."""

    output_layer_class = OutputLayer

    def __init__(self, model: Any, budget: int, *, always_checkpoint: bool = False) -> None:
        self._model = model
        self._budget = budget
        self._always_checkpoint = always_checkpoint
        self._output_layer = self.output_layer_class(model)
        vocab_size = len(model.get_output_embeddings().weight)
        self._chunk_size = max(1, LOGITS_PER_CHUNK[model.device.type] // vocab_size)
        self.shares_prefixes = supports_tree_attention(model)
        self.packed_tokens = 0

    def micro_batches(
        self, samples: Sequence[Sample], temperature: float, *, with_entropy: bool = False
    ) -> Iterator[MicroBatch]:
        """Yield the trained tokens of `samples`, a chunk at a time.

        Call `backward` on each one's loss before asking for the next. The gradient is whole once the iterator ends.
        """
        unfinished: list[_ForwardPass] = []
        for packed in pack(samples, self._budget, tree=self.shares_prefixes):
            while unfinished and unfinished[-1].pack.start >= packed.start:  # it is no prefix of this pack
                unfinished.pop().backward()
            unfinished.append(self._run_model(packed, [prefix.attention for prefix in unfinished]))
            yield from self._run_output_layer(packed, unfinished[-1].detached_states, temperature, with_entropy)
        while unfinished:
            unfinished.pop().backward()

    def _run_model(self, packed: Pack, prefixes: list[PackAttention]) -> _ForwardPass:
        device = self._model.device
        ids = torch.tensor(packed.ids, device=device)
        attention = PackAttention(packed, prefixes)
        inputs = {"input_ids": ids[None], "use_cache": False}
        if self.shares_prefixes:
            inputs = make_tree_inputs(ids, torch.tensor(packed.positions, device=device), attention)
        with checkpointing_activations(self._pick_kept_share(packed)):
            hidden_states = self._output_layer.compute_hidden_states(**inputs)[0]
        self.packed_tokens += len(packed.ids)
        detached_states = hidden_states.detach().requires_grad_(hidden_states.requires_grad)
        return _ForwardPass(packed, attention, hidden_states, detached_states)

    def _pick_kept_share(self, packed: Pack) -> float:
        """Choose the share of layers whose activations are kept.

        A pack may keep as much as `budget` tokens would in all layers, and so may the prefixes before it together.
        """
        if self._always_checkpoint:
            return 0
        allowance = self._budget - packed.start if packed.is_prefix else self._budget
        return allowance / len(packed.ids)

    def _run_output_layer(
        self, packed: Pack, hidden_states: Tensor, temperature: float, with_entropy: bool
    ) -> Iterator[MicroBatch]:
        if not packed.loss_tokens:
            return
        for chunk in torch.tensor(packed.loss_tokens, device=hidden_states.device).split(self._chunk_size):
            pack_index, token_ids, batch_index = chunk.T
            # Where rows part, one position predicts several tokens.
            positions, position_of_token = pack_index.unique(return_inverse=True)
            states = hidden_states[positions]
            logits = self._output_layer.compute_logits(states)  # [positions, vocab]
            all_logprobs = torch.log_softmax(logits / temperature, -1)
            del logits
            logprobs = all_logprobs[position_of_token, token_ids]
            entropy = -(all_logprobs.exp() * all_logprobs).sum(-1)[position_of_token] if with_entropy else None
            del all_logprobs
            yield MicroBatch(batch_index, logprobs, states[position_of_token], entropy)
