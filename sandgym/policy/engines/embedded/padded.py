"""Decoding in a padded batch, for architectures that cannot use tree attention, such as those with recurrent layers."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from sandgym.policy.attention.interface import is_out_of_memory, logits_are_close, pick_probe_ids
from sandgym.policy.engines.embedded.cache_batch import stack_caches, take_cache
from sandgym.policy.engines.embedded.sequence import Distribution, Sequence
from sandgym.policy.models import Model, find_cache_argument, logits_at

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _CachedPrefix:
    """A transformers cache and the tokens in it.

    A recurrent layer's state cannot be rewound, so the cache serves only sequences that start with all of `ids`.
    """

    ids: list[int]
    cache: Any


class PaddedDecoder:
    """Prefills each sequence alone, and then decodes all in one batch. It has the same methods as `TreeDecoder`."""

    def __init__(self, model: Model, capacity: int) -> None:
        self._model = model
        self._capacity = capacity
        self._cache_argument = find_cache_argument(model)
        self.clear()
        self._reuses_caches = _run_model_test(self._test_prefill_on_cache)
        self._decodes_in_batches = _run_model_test(self._test_batch)
        self.clear()
        if not self._decodes_in_batches:
            log.warning(
                "the embedded engine cannot batch this %s model's caches, so it decodes one sequence at a time, "
                "which is slow; consider engine=vllm",
                model.config.model_type,
            )

    def clear(self) -> None:
        """Drop everything that is cached."""
        self._active: dict[Sequence, _CachedPrefix] = {}
        self._finished: list[_CachedPrefix] = []  # oldest first
        # While a prefix is in the batch, its state is in `_batch_cache`, and its own cache is None.
        self._batch: list[_CachedPrefix] = []
        self._batch_cache: Any = None

    def release(self, sequence: Sequence) -> None:
        """Forget a sequence that has ended, but keep its cache for the episode's next turn."""
        prefix = self._active.pop(sequence, None)
        if prefix in self._batch:
            self._dissolve_batch()
        if prefix and self._reuses_caches:
            self._finished.append(prefix)

    def step(self, sequences: list[Sequence], version: int) -> None:
        """Sample one token for each sequence."""
        for sequence in sequences:
            if sequence not in self._active:
                self._active[sequence] = self._take_cached_prefix(sequence.ids)
        spare_tokens = self._capacity - sum(sequence.max_length for sequence in sequences)
        while self._finished and sum(len(prefix.ids) for prefix in self._finished) > spare_tokens:
            del self._finished[0]

        logits: dict[Sequence, Tensor] = {}
        decoding = [sequence for sequence in sequences if 0 < len(self._active[sequence].ids) == len(sequence.ids) - 1]
        if decoding and self._decodes_in_batches:
            prefixes = [self._active[sequence] for sequence in decoding]
            batch_logits = self._forward_batch(prefixes, [sequence.ids[-1] for sequence in decoding])
            logits = dict(zip(decoding, batch_logits, strict=True))
        for sequence in sequences:
            if sequence not in logits:
                prefix = self._active[sequence]
                logits[sequence] = self._forward_alone(prefix, sequence.ids[len(prefix.ids) :])
            sequence.sample_token(Distribution.from_logits(logits[sequence], sequence.request.temperature), version)

    def _forward_alone(self, prefix: _CachedPrefix, new_ids: list[int]) -> Tensor:
        """Add `new_ids` to a cache that is not in the batch, and return the logits [vocab] after the last of them."""
        prefix.ids += new_ids
        return self._run_model([new_ids], prefix.cache)[0]

    def _forward_batch(self, prefixes: list[_CachedPrefix], tokens: list[int]) -> Tensor:
        """Add a token to each of `prefixes`, and return the logits [prefixes, vocab] after it."""
        longest = max(len(prefix.ids) for prefix in prefixes)
        if prefixes != self._batch:
            self._dissolve_batch()
            self._batch_cache = stack_caches([prefix.cache for prefix in prefixes], longest)
            self._batch = prefixes
            for prefix in prefixes:
                prefix.cache = None
        device = self._model.device
        positions = torch.tensor([[len(prefix.ids)] for prefix in prefixes], device=device)  # [prefixes, 1]
        is_token = torch.arange(longest + 1, device=device) >= longest - positions  # [prefixes, keys]
        for prefix, token in zip(prefixes, tokens, strict=True):
            prefix.ids.append(token)
        padding = {"attention_mask": is_token.long(), "position_ids": positions}
        return self._run_model([[token] for token in tokens], self._batch_cache, **padding)

    def _dissolve_batch(self) -> None:
        """Give each prefix in the batch its own cache back."""
        for row, prefix in enumerate(self._batch):
            prefix.cache = take_cache(self._batch_cache, row, len(prefix.ids))
        self._batch = []
        self._batch_cache = None

    def _run_model(self, rows: list[list[int]], cache: Any, **inputs: Tensor) -> Tensor:
        """Return the logits [rows, vocab] after the last token of each row."""
        input_ids = torch.tensor(rows, device=self._model.device)
        last_position = torch.tensor([len(rows[0]) - 1], device=self._model.device)
        inputs |= {"input_ids": input_ids, self._cache_argument: cache}
        return logits_at(self._model, last_position, use_cache=True, **inputs)[:, 0]

    def _test_prefill_on_cache(self) -> bool:
        """Test whether several tokens can be added to a cache. Some recurrent layers fail, or silently start afresh."""
        prefix = self._make_empty_prefix()
        self._forward_alone(prefix, pick_probe_ids(self._model, [5, 6, 7, 8]))
        return self._matches_fresh_pass(prefix, self._forward_alone(prefix, pick_probe_ids(self._model, [9, 10])))

    def _test_batch(self) -> bool:
        """Test whether sequences of different lengths decode together, and alone afterwards, as they would anyway."""
        prefixes = [self._make_empty_prefix(), self._make_empty_prefix()]
        if any(prefixes[0].cache.is_sliding):  # such a layer drops keys by their index, which padding shifts
            return False
        self._forward_alone(prefixes[0], pick_probe_ids(self._model, [5, 6, 7, 8, 9, 10, 11]))
        self._forward_alone(prefixes[1], pick_probe_ids(self._model, [12, 13]))
        together = self._forward_batch(prefixes, pick_probe_ids(self._model, [14, 15]))
        if not all(map(self._matches_fresh_pass, prefixes, together)):
            return False
        self._dissolve_batch()
        new_ids = pick_probe_ids(self._model, [16, 17] if self._reuses_caches else [16])
        return self._matches_fresh_pass(prefixes[1], self._forward_alone(prefixes[1], new_ids))

    def _matches_fresh_pass(self, prefix: _CachedPrefix, logits: Tensor) -> bool:
        expected = self._forward_alone(self._make_empty_prefix(), prefix.ids)
        return logits_are_close(self._model, logits, expected)

    def _take_cached_prefix(self, ids: list[int]) -> _CachedPrefix:
        """Take over a finished sequence's cache if `ids` extend it, or else start an empty one."""
        for index, prefix in enumerate(self._finished):
            if len(prefix.ids) < len(ids) and ids[: len(prefix.ids)] == prefix.ids:
                return self._finished.pop(index)
        return self._make_empty_prefix()

    def _make_empty_prefix(self) -> _CachedPrefix:
        return _CachedPrefix([], DynamicCache(config=self._model.config))


@torch.no_grad()
def _run_model_test(test: Callable[[], bool]) -> bool:
    """Run a test of what a model can do. An error in its code is a no, but running out of memory is raised."""
    try:
        return test()
    except (IndexError, RuntimeError, TypeError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        return False
