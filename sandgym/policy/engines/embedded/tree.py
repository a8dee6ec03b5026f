"""Batched decoding on a KV cache that is a prefix tree, so that a shared prefix is computed and stored once.

Each cached token is a node of the tree, and has one slot in a fixed pool of keys and values. A decode step runs only
the new nodes, as a single sequence, under an attention mask that limits each to its own prefix.

For example, two sequences share the prompt A B and have sampled C and D. A and B are cached, so the step runs [C, D]:

    A -- B -+- C        slot   0  1  2  3
            |           key    A  B  C  D     position
            +- D        C      x  x  x  .     2
                        D      x  x  .  x     2

So prefill and decoding mix in one forward pass, a group shares its prompt and any identical replies, and an episode's
next turn reuses the cache of the previous one.
"""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sandgym.policy.attention.interface import make_tree_inputs
from sandgym.policy.engines.embedded.kv_pool import KVPool
from sandgym.policy.engines.embedded.llama import compute_llama_logits, is_llama_like
from sandgym.policy.engines.embedded.sequence import Distribution, Sequence
from sandgym.policy.models import Model, logits_at

MAX_PREFILL_TOKENS = 512  # per step, so that replies in flight keep moving
MAX_FINISHED_PATHS = 4096
DISTRIBUTION_CACHE_BYTES = 2**26


@dataclass(eq=False, slots=True)
class _Node:
    """A cached token: its slot in the KV pool, and the nodes that follow it, by token id."""

    slot: int
    children: dict[int, "_Node"] = field(default_factory=dict)


@dataclass
class _Path:
    """A sequence's place in the tree. Its first `length` tokens are in `slots[:length]`, and end at `node`."""

    node: _Node
    slots: np.ndarray  # [max_length]
    length: int = 0

    def advance(self, child: _Node) -> None:
        self.node = child
        self.slots[self.length] = child.slot
        self.length += 1


_Batch = dict[_Node, tuple[int, np.ndarray]]
"""The nodes that a step computes, each with its token id and the slots that it attends to, its own included."""

_DistributionKey = tuple[_Node, float]
"""The last node of a prefix, and a temperature."""


class TreeDecoder:
    """Decodes all running sequences in one forward pass per step, on a cache of `capacity` tokens."""

    def __init__(self, model: Model, capacity: int) -> None:
        self._model = model
        self._capacity = capacity
        self._pool = KVPool(capacity, model.device)
        self._is_llama_like = is_llama_like(model)
        bytes_per_distribution = torch.float32.itemsize * model.get_input_embeddings().num_embeddings
        self._max_distributions = max(1, DISTRIBUTION_CACHE_BYTES // bytes_per_distribution)
        self.clear()

    def clear(self) -> None:
        """Drop everything that is cached."""
        self._root = _Node(-1)
        self._free_slots = list(range(self._capacity))[::-1]
        self._paths: dict[Sequence, _Path] = {}
        # The slots of sequences that have ended, by last node and oldest first. Eviction keeps the newest.
        self._finished_paths: OrderedDict[_Node, np.ndarray] = OrderedDict()
        # An LRU cache, with which a sequence that starts late repeats its group's tokens without a forward pass.
        self._distributions: OrderedDict[_DistributionKey, Distribution] = OrderedDict()

    def release(self, sequence: Sequence) -> None:
        """Forget a sequence that has ended, but keep its tokens cached for the episode's next turn."""
        path = self._paths.pop(sequence, None)
        if path is None:
            return
        self._finished_paths[path.node] = path.slots[: path.length]
        self._finished_paths.move_to_end(path.node)
        if len(self._finished_paths) > MAX_FINISHED_PATHS:
            self._finished_paths.popitem(last=False)

    def step(self, sequences: list[Sequence], version: int) -> None:
        """Run one forward pass, and sample a token for each sequence whose prefill is complete."""
        for sequence in sequences:
            self._follow_cache(sequence, version)
        unfinished = [sequence for sequence in sequences if not sequence.result.done()]
        if not unfinished:
            return
        self._evict_if_needed(unfinished)
        batch, ready = self._build_batch(unfinished)
        output_nodes = list(dict.fromkeys(self._paths[sequence].node for sequence in ready))
        logits = self._forward(batch, output_nodes)

        distributions: dict[_DistributionKey, Distribution] = {}
        for sequence in ready:
            node = self._paths[sequence].node
            temperature = sequence.request.temperature
            if (node, temperature) not in distributions:
                distributions[node, temperature] = Distribution.from_logits(logits[node], temperature)
            sequence.sample_token(distributions[node, temperature], version)
        self._distributions.update(distributions)
        while len(self._distributions) > self._max_distributions:
            self._distributions.popitem(last=False)

    def _follow_cache(self, sequence: Sequence, version: int) -> None:
        """Advance `sequence` through the nodes that are already computed, sampling from any cached distributions."""
        if sequence not in self._paths:
            self._paths[sequence] = _Path(self._root, np.empty(sequence.max_length, np.int64))
        path = self._paths[sequence]
        while not sequence.result.done():
            child = path.node.children.get(sequence.ids[path.length])
            if child is None:
                return
            is_last_token = path.length + 1 == len(sequence.ids)
            if is_last_token:
                key = child, sequence.request.temperature
                if key not in self._distributions:
                    return  # this token must run again, for its logits
                self._distributions.move_to_end(key)
                sequence.sample_token(self._distributions[key], version)
            path.advance(child)

    def _build_batch(self, sequences: list[Sequence]) -> tuple[_Batch, list[Sequence]]:
        """Add nodes for uncached tokens. Returns the nodes to compute, and the sequences that can then sample."""
        batch: _Batch = {}
        ready = []
        for sequence in sequences:
            path = self._paths[sequence]
            for token in sequence.ids[path.length :]:
                is_last_token = path.length + 1 == len(sequence.ids)
                child = path.node.children.get(token)
                is_new = child is None
                if child is None:
                    if len(batch) >= MAX_PREFILL_TOKENS and not is_last_token:
                        break  # the rest of this prompt waits for the next step
                    child = _Node(self._free_slots.pop())
                    path.node.children[token] = child
                path.advance(child)
                if is_new or is_last_token:
                    batch[child] = token, path.slots[: path.length]
            if path.length == len(sequence.ids):
                ready.append(sequence)
        return batch, ready

    def _forward(self, batch: _Batch, output_nodes: list[_Node]) -> dict[_Node, Tensor]:
        """Compute the keys and values of `batch`, and return the logits [vocab] after each of `output_nodes`."""
        model = self._model

        def to_tensor(indices: Any) -> Tensor:
            return torch.as_tensor(indices, dtype=torch.long, device=model.device)

        self._pool.start_pass([slots for _, slots in batch.values()])
        row_by_node = {node: row for row, node in enumerate(batch)}
        output_rows = to_tensor([row_by_node[node] for node in output_nodes])  # [outputs]
        ids = to_tensor([token for token, _ in batch.values()])  # [tokens]
        positions = to_tensor([len(slots) - 1 for _, slots in batch.values()])  # [tokens]
        if self._is_llama_like:
            logits = compute_llama_logits(model, ids, positions, self._pool, output_rows)
        else:
            logits = logits_at(model, output_rows, **make_tree_inputs(ids, positions, self._pool))[0]
        return dict(zip(output_nodes, logits, strict=True))

    def _evict_if_needed(self, sequences: list[Sequence]) -> None:
        """If this step could run out of slots, free all but those of `sequences` and of the newest finished paths."""
        uncached_tokens = sum(len(sequence.ids) - self._paths[sequence].length for sequence in sequences)
        slots_needed = min(uncached_tokens, MAX_PREFILL_TOKENS + len(sequences))
        if len(self._free_slots) >= slots_needed:
            return

        keep = np.zeros(self._capacity, bool)
        for sequence in sequences:
            path = self._paths[sequence]
            keep[path.slots[: path.length]] = True
        # Aim to free an eighth of the pool or more, so that the next steps need not evict again.
        max_kept_slots = min(self._capacity - slots_needed, self._capacity * 7 // 8)
        spare_slots = max_kept_slots - int(keep.sum())
        for node, slots in list(reversed(self._finished_paths.items())):
            spare_slots -= int((~keep[slots]).sum())
            if spare_slots >= 0:
                keep[slots] = True
            else:
                del self._finished_paths[node]

        stack = [self._root]
        while stack:
            node = stack.pop()
            node.children = {token: child for token, child in node.children.items() if keep[child.slot]}
            stack += node.children.values()
        self._free_slots = (~keep).nonzero()[0][::-1].tolist()
        # Sequences that ended in this step have not been released yet, and their slots may now be free.
        self._paths = {sequence: self._paths[sequence] for sequence in sequences}
