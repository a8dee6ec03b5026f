"""Continuous batching on a background thread, so that the event loop never waits for the model."""

import asyncio
import logging
import queue
import threading
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sandgym.errors import ConfigError, EngineError, RunError
from sandgym.policy.attention.interface import install_tree_attention, supports_tree_attention
from sandgym.policy.engine import Completion, Request
from sandgym.policy.engines.embedded.onednn import PackedLinear, pack_linear_layers
from sandgym.policy.engines.embedded.padded import PaddedDecoder
from sandgym.policy.engines.embedded.sequence import Sequence
from sandgym.policy.engines.embedded.tree import TreeDecoder
from sandgym.policy.models import Model, count_kv_cache_bytes
from sandgym.policy.weight_sync import Probe, ProbeResult, Weights

log = logging.getLogger(__name__)

DEFAULT_CACHE_MB = 1024
MAX_CACHE_TOKENS = 2**20
GPU_BYTES_PER_SECOND = 1e12  # roughly what a data-centre GPU moves in this engine's small kernels
GPU_CACHE_PASSES = 12  # how often a decode step moves the cache: it is gathered, repeated for each head, and read
INVALID_VERSION = -1  # after a failed load, so that nothing samples from half-loaded weights


@dataclass(frozen=True)
class _WeightUpdate:
    """New weights for the engine's thread to load."""

    tensors: Iterable[tuple[str, Tensor]]
    version: int
    probes: list[Sequence]
    loaded: Future[None] = field(default_factory=Future)


class EmbeddedEngine:
    """Samples from a transformers model in this process.

    It takes ownership of `model`, and may replace its layers. Sequences join and leave the batch at any decode step,
    as long as the KV cache can hold them all at their maximum length.
    """

    def __init__(self, model: Model, context: int, cache_mb: int | None = None) -> None:
        install_tree_attention(model)
        self._model = model
        self._capacity = _compute_cache_capacity(model, context, cache_mb)
        self._parameter_names = [name for name, _ in model.named_parameters()]
        self._decoder: TreeDecoder | PaddedDecoder
        self._packed_layers: dict[str, list[PackedLinear]] = {}
        if supports_tree_attention(model):
            self._decoder = TreeDecoder(model, self._capacity)
            self._packed_layers = pack_linear_layers(model)
        else:
            self._decoder = PaddedDecoder(model, self._capacity)
        if model.device.type == "cuda":
            log.warning(_describe_gpu_cost(model, context, self._capacity))
        self._last_probe: ProbeResult | None = None
        self._version = 0

        # The inbox is the only way to the engine's thread, and None stops it. Only that thread touches the two queues.
        self._inbox: queue.SimpleQueue[Sequence | _WeightUpdate | None] = queue.SimpleQueue()
        self._waiting: deque[Sequence | _WeightUpdate] = deque()
        self._running: list[Sequence] = []
        self._thread = threading.Thread(target=self._serve, name="sandgym-engine", daemon=True)
        self._thread.start()

    async def generate(self, request: Request) -> Completion:
        """Sample a reply, or raise EngineError."""
        sequence = Sequence(request)
        if not request.prompt or sequence.max_length > self._capacity or not self._thread.is_alive():
            raise EngineError(f"the engine cannot take a request of {sequence.max_length} tokens")
        self._inbox.put(sequence)
        return await asyncio.wrap_future(sequence.result)

    async def sync(self, weights: Weights, version: int, probe: Probe) -> float:
        """Load the trainer's weights and return the log-prob gap on `probe`. See `Sampler.sync`."""
        try:
            completions = await self.load_weights(weights.tensors(), version, probe.requests)
            self._last_probe = probe.verify(completions, self._last_probe)
        except EngineError as error:
            raise RunError(f"the engine did not take version {version}: {error}") from error
        return self._last_probe.gap

    def yield_to_learner(self) -> AbstractAsyncContextManager[None]:
        """Do nothing: this engine's memory is its own. See `Sampler.yield_to_learner`."""
        return nullcontext()

    async def load_weights(
        self, tensors: Iterable[tuple[str, Tensor]], version: int, probes: Iterable[Request] = ()
    ) -> list[Completion]:
        """Replace the weights. Earlier requests finish on the old ones, and later ones start with an empty cache.

        Returns the replies to `probes`, which run first, in a batch of their own.
        """
        update = _WeightUpdate(tensors, version, [Sequence(request) for request in probes])
        update.loaded.set_running_or_notify_cancel()  # a load cannot be cancelled half-way
        self._inbox.put(update)
        await asyncio.wrap_future(update.loaded)
        return [sequence.result.result() for sequence in update.probes]

    def close(self) -> None:
        """Stop the engine's thread, and fail all unfinished requests."""
        self._inbox.put(None)
        self._thread.join()

    @torch.inference_mode()
    def _serve(self) -> None:
        """Run decode steps until the engine is closed."""
        while self._drain_inbox():
            self._admit_waiting()
            self._decode_step()
        for item in (*self._running, *self._waiting):
            if isinstance(item, Sequence):
                item.fail(RuntimeError("the engine was closed"))

    def _drain_inbox(self) -> bool:
        """Move new work to the waiting queue, blocking while there is no work. Returns False once closed."""
        while True:
            is_idle = not (self._waiting or self._running)
            try:
                item = self._inbox.get(block=is_idle)
            except queue.Empty:
                return True
            if item is None:
                return False
            self._waiting.append(item)

    def _admit_waiting(self) -> None:
        """Start waiting work in order: a sequence once it fits in the cache, a weight update once nothing runs."""
        free_tokens = self._capacity - sum(sequence.max_length for sequence in self._running)
        while self._waiting:
            item = self._waiting[0]
            if isinstance(item, Sequence) and item.max_length <= free_tokens:
                self._running.append(item)
                free_tokens -= item.max_length
            elif isinstance(item, _WeightUpdate) and not self._running:
                self._apply_update(item)
            else:
                break
            self._waiting.popleft()

    def _decode_step(self) -> None:
        """Advance the running sequences, and release those that have ended. An error fails all of them."""
        try:
            if self._version == INVALID_VERSION:
                raise RuntimeError("the last weights did not load")
            self._decoder.step(self._running, self._version)
        except Exception as error:
            for sequence in self._running:
                sequence.fail(error)
            self._decoder.clear()  # it may hold tokens that were never computed
        unfinished = []
        for sequence in self._running:
            if sequence.result.done():
                self._decoder.release(sequence)
            else:
                unfinished.append(sequence)
        self._running = unfinished

    def _apply_update(self, update: _WeightUpdate) -> None:
        self._decoder.clear()
        try:
            self._copy_weights(update.tensors)
        except Exception as error:
            self._version = INVALID_VERSION
            update.loaded.set_exception(EngineError(f"new weights did not load: {error}"))
        else:
            self._version = update.version
            self._running = list(update.probes)
            while self._running:
                self._decode_step()
            update.loaded.set_result(None)

    def _copy_weights(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Copy `tensors` into the model. Raises KeyError if a name is unknown or a parameter is missing."""
        state_dict = self._model.state_dict()
        copied = set()
        for name, tensor in tensors:  # one by one, since merging adapters makes new tensors
            for layer in self._packed_layers.get(name, ()):
                layer.load(tensor)
            # A packed weight is absent from the state dict, unless it is tied to the embedding.
            if name in state_dict or name not in self._packed_layers:
                state_dict[name].copy_(tensor)
            copied.add(name)
        for name in self._parameter_names:
            if name not in copied:
                raise KeyError(f"{name} is missing")


def _compute_cache_capacity(model: Model, context: int, cache_mb: int | None) -> int:
    """Return how many tokens the KV cache holds, which is at least one context."""
    bytes_per_token = count_kv_cache_bytes(model.config, model.dtype)
    if cache_mb is not None:
        cache_bytes = cache_mb * 2**20
    elif model.device.type == "cuda":
        cache_bytes = torch.cuda.mem_get_info(model.device)[0] // 8  # training needs most of the free memory
    else:
        cache_bytes = DEFAULT_CACHE_MB * 2**20
    tokens = int(cache_bytes // bytes_per_token)
    if cache_mb is not None and tokens < context:
        raise ConfigError(
            f"engine.cache_mb: {cache_mb} MB holds {tokens} tokens, and one context is {context}; "
            "raise it, or lower limits.context"
        )
    return max(context, min(tokens, MAX_CACHE_TOKENS))


def _describe_gpu_cost(model: Model, context: int, capacity: int) -> str:
    """Say what this engine will cost on a GPU, by an estimate from the bytes that a decode step moves."""
    sequences = capacity // context
    cache_bytes = sequences * context * count_kv_cache_bytes(model.config, model.dtype)
    step_bytes = model.num_parameters() * model.dtype.itemsize + GPU_CACHE_PASSES * cache_bytes
    return (
        f"the embedded engine is slow on a GPU: its cache holds {sequences} episodes of {context} tokens, and at that "
        f"length it will sample about {sequences * GPU_BYTES_PER_SECOND / step_bytes:.0f} tokens a second in all. "
        "vLLM is many times faster: see `make cuda-vllm`"
    )
