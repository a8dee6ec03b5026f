"""A rank's process group, and sharding a model over it with FSDP2."""

import math
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointWrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from sandgym.trainer.ranks import Ranks

T = TypeVar("T")


class ProcessGroup(Ranks):
    """Joins the other ranks at `rendezvous`. A collective fails if one of them is `timeout` seconds late."""

    def __init__(self, index: int, count: int, rendezvous: str, device: torch.device, timeout: float) -> None:
        self.index = index
        self.count = count
        self.device = device
        if device.type == "cuda":
            torch.cuda.set_device(device)
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, rendezvous, timedelta(seconds=timeout), world_size=count, rank=index)
        self._mesh = init_device_mesh(device.type, (count,))

    def shard(self, model: Any, compute_dtype: torch.dtype | None) -> None:
        """Shard each layer that `wrap_layers` wrapped, and then the rest, onto this rank's device.

        With `compute_dtype`, weights are rounded to it as they are gathered.
        """
        precision = MixedPrecisionPolicy(compute_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        layers = [module for module in model.modules() if isinstance(module, CheckpointWrapper)]
        for module in (*reversed(layers), model):
            # The output layer runs after the model's own forward pass, and so its weights must stay gathered.
            unit = fully_shard(module, mesh=self._mesh, mp_policy=precision, reshard_after_forward=module is not model)
            # Each token's weight in the loss is fixed beforehand, so gradients are summed, and not averaged.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)

    def sum(self, tensor: Tensor) -> Tensor:
        dist.all_reduce(tensor)
        return tensor

    def collect(self, value: T) -> list[T]:
        values = [value] * self.count
        dist.all_gather_object(values, value)
        return values

    def local(self, tensor: Tensor) -> Tensor:
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor

    def gather(self, tensor: Tensor) -> Tensor:
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def split_like(self, whole: Tensor, parameter: Tensor) -> Tensor:
        if not (isinstance(parameter, DTensor) and whole.ndim):
            return super().split_like(whole, parameter)
        # Each rank has the whole, so nothing is sent. Without the clone, a shard could keep all of that alive.
        return distribute_tensor(whole, self._mesh, parameter.placements, src_data_rank=None).clone()

    def compute_norm(self, gradients: Sequence[Tensor]) -> float:
        own = [self.local(gradient) for gradient in gradients if isinstance(gradient, DTensor) or self.is_first]
        norm = super().compute_norm([gradient for gradient in own if gradient.numel()])
        return math.hypot(*self.collect(norm))
