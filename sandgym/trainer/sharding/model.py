"""One rank's part of the model that is trained. All ranks must call each method together."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import Parameter

from sandgym.policy.models import Model, load_model
from sandgym.policy.precision import dither
from sandgym.trainer.config import LoraConfig
from sandgym.trainer.forward.activation_checkpointing import unwrapped_name, wrap_layers
from sandgym.trainer.forward.logprobs import LogprobForward
from sandgym.trainer.sharding.fsdp import ProcessGroup
from sandgym.trainer.sharding.passes import ShardedLogprobForward, ShardedOutputLayer
from sandgym.trainer.weights.master_weights import MasterWeights
from sandgym.trainer.weights.model import PolicyModel


class ShardedMasters(MasterWeights):
    """Master weights that are the float32 shards themselves. FSDP rounds them to `compute_dtypes` as it gathers."""

    def __init__(
        self, parameters: dict[str, Parameter], compute_dtypes: dict[str, torch.dtype], ranks: ProcessGroup
    ) -> None:
        super().__init__(parameters)
        self._compute_dtypes = compute_dtypes
        self._ranks = ranks

    def state_dict(self) -> dict[str, Tensor]:
        return {name: self.parameters[name].detach() for name in self._compute_dtypes}

    @torch.no_grad()
    def restore(self, name: str, master: Tensor) -> None:
        if name not in self._compute_dtypes:
            return
        parameter = self.parameters[name]
        dtype = self._compute_dtypes[name]
        if torch.equal(master.to(dtype), self._ranks.gather(parameter).to("cpu", dtype)):
            parameter.copy_(self._ranks.split_like(master, parameter))


class ShardedPolicyModel(PolicyModel):
    """A `PolicyModel` that holds one rank's shards, taken from the model that `load_whole` loads on the CPU."""

    ranks: ProcessGroup
    output_layer_class = ShardedOutputLayer

    def __init__(
        self, load_whole: Callable[[], Model], lora: LoraConfig | None, seed: int, ranks: ProcessGroup
    ) -> None:
        self.ranks = ranks
        self._load_whole = load_whole
        self._compute_dtypes: dict[str, torch.dtype] = {}  # of the trained weights that compute in 16 bits
        super().__init__(load_whole(), lora, seed)

    def make_forward(self, module: Model, budget: int, *, always_checkpoint: bool = False) -> LogprobForward:
        return ShardedLogprobForward(module, budget, self.ranks, always_checkpoint=always_checkpoint)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in super().tensors():
            yield name, tensor.to(self._compute_dtypes.get(name, tensor.dtype))

    @torch.no_grad()
    def load(self, folder: Path) -> None:
        stored = load_model(str(folder), self.dtype, torch.device("cpu")).state_dict()
        shards = self.module.state_dict(keep_vars=True)
        if {name: tensor.shape for name, tensor in shards.items()} != {name: t.shape for name, t in stored.items()}:
            raise RuntimeError("it is of another model")
        # A tied tensor goes by its first name.
        tensors = {id(tensor): (name, tensor) for name, tensor in reversed(shards.items())}
        for name, tensor in tensors.values():
            whole = stored[name]
            if name in self._compute_dtypes:
                whole = dither(whole, self._compute_dtypes[name], name)
            tensor.copy_(self.ranks.split_like(whole, tensor))

    def copy_frozen(self) -> Model:
        """Load and shard the model again. That is a copy only before a checkpoint is loaded or a step taken."""
        module = self._load_whole().requires_grad_(False)
        wrap_layers(module)
        self.ranks.shard(module, compute_dtype=None)
        return module

    def logits(self, rows: Sequence[Sequence[int]], count: int) -> Tensor:
        try:
            return super().logits(rows, count)
        finally:
            self.module.reshard()

    def _prepare_parameters(self) -> None:
        for name, parameter in self.module.named_parameters():
            if parameter.requires_grad and parameter.dtype != torch.float32:
                self._compute_dtypes[unwrapped_name(name)] = parameter.dtype
                parameter.data = dither(parameter.data, parameter.dtype, unwrapped_name(name))
        self.ranks.shard(self.module, compute_dtype=self.dtype if self._compute_dtypes else None)

    def _make_masters(self) -> MasterWeights:
        return ShardedMasters(self._trained, self._compute_dtypes, self.ranks)

    def _sample_weights(self) -> list[Tensor]:
        samples = zip(self._trained, super()._sample_weights(), strict=True)
        return [sample.to(self._compute_dtypes.get(name, sample.dtype)) for name, sample in samples]
