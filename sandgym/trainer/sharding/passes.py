"""Forward and backward passes in lockstep. Each gathers every layer, so all ranks must make equally many.

Packs are dealt out in rounds, largest first, and a round takes as long as its largest. With three packs on two ranks:

    round   rank 0      rank 1
    1       900 tokens  850 tokens
    2       padding     300 tokens
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from sandgym.trainer.forward.logprobs import LogprobForward, MicroBatch
from sandgym.trainer.forward.output_layer import OutputLayer
from sandgym.trainer.forward.packing import LossToken, Pack, Sample, pack
from sandgym.trainer.ranks import Ranks

PADDING = Pack(ids=[5], positions=[0], ends=[1], loss_tokens=[LossToken(0, 5, 0)])


def deal_packs(samples: Sequence[Sample], budget: int, rank_count: int, *, tree: bool) -> list[list[Pack | None]]:
    """Make packs that need no other, and list each rank's. None stands for padding."""

    def make_packs(size: int) -> list[Pack]:
        return list(pack(samples, size, tree=tree, prefix_packs=False))

    packs = make_packs(budget)
    if len(packs) < rank_count:  # smaller ones keep more ranks busy
        packs = make_packs(math.ceil(sum(len(packed.ids) for packed in packs) / rank_count))
    packs.sort(key=lambda packed: -len(packed.ids))
    by_rank: list[list[Pack | None]] = [[] for _ in range(rank_count)]
    for start in range(0, len(packs), rank_count):
        least_loaded_first = sorted(by_rank, key=lambda own: sum(len(packed.ids) for packed in own if packed))
        for index, own in enumerate(least_loaded_first, start):
            own.append(packs[index] if index < len(packs) else None)
    return by_rank


class ShardedOutputLayer(OutputLayer):
    """Applies a model's transform of its logits without running its layers, as ranks have unequally many chunks."""

    def __init__(self, model: Any) -> None:
        self._decoder = model.get_decoder()
        self._decoder_output = None
        outputs: list[Any] = []
        with self._decoder.register_forward_hook(lambda _, __, output: outputs.append(output)):
            super().__init__(model)
        model.reshard()
        self._decoder_output = outputs[0] if self._transforms_logits else None

    def _run_one_token(self) -> Tensor:
        if self._decoder_output is None:
            return super()._run_one_token()
        self._decoder.forward = lambda *_, **__: self._decoder_output
        try:  # by `forward`, which skips FSDP's hooks
            logits: Tensor = self._model.forward(input_ids=self._one_token, use_cache=False).logits
        finally:
            del self._decoder.forward
        return logits


class ShardedLogprobForward(LogprobForward):
    """Yields only the tokens of this rank's packs."""

    output_layer_class = ShardedOutputLayer

    def __init__(self, model: Any, budget: int, ranks: Ranks, *, always_checkpoint: bool = False) -> None:
        super().__init__(model, budget, always_checkpoint=always_checkpoint)
        self._ranks = ranks

    def micro_batches(
        self, samples: Sequence[Sample], temperature: float, *, with_entropy: bool = False
    ) -> Iterator[MicroBatch]:
        own_packs = deal_packs(samples, self._budget, self._ranks.count, tree=self.shares_prefixes)[self._ranks.index]
        for packed in own_packs:
            forward_pass = self._run_model(packed or PADDING, prefixes=[])
            chunks = self._run_output_layer(forward_pass.pack, forward_pass.detached_states, temperature, with_entropy)
            if packed:
                yield from chunks
            else:
                self.packed_tokens -= len(PADDING.ids)
                if torch.is_grad_enabled():
                    (next(chunks).logprobs.sum() * 0).backward()
            forward_pass.backward()
        self._model.reshard()
