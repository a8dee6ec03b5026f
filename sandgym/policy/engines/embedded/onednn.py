"""Linear layers with their weights prepacked for oneDNN, for a model that only samples on a CPU.

A decode step has few tokens, so an ordinary matmul spends most of its time rearranging the weights. Here that is done
once per policy version. It takes two private torch operators; without them, the model keeps its ordinary layers.
"""

import logging
from collections import defaultdict

import torch
from torch import Tensor

from sandgym.policy.models import Model
from sandgym.policy.precision import Float32Head, WideLinear, pick_matmul_dtype

log = logging.getLogger(__name__)

TYPICAL_BATCH_SIZE = 8  # a hint for oneDNN's choice of layout
PACKABLE_LAYERS = torch.nn.Linear, WideLinear, Float32Head


class PackedLinear(torch.nn.Module):
    """An inference-only replacement for `torch.nn.Linear`. `weight` is [out_features, in_features]."""

    def __init__(self, weight: Tensor, bias: Tensor | None, *, float32_output: bool = False) -> None:
        super().__init__()
        self.bias = bias
        self._output_dtype = torch.float32 if float32_output else weight.dtype
        self._matmul_dtype = pick_matmul_dtype(self._output_dtype, weight.device)
        self._shape = weight.shape
        self._dtype = weight.dtype
        self.load(weight)

    def load(self, weight: Tensor) -> None:
        """Pack a new weight in place of the current one."""
        if weight.shape != self._shape:
            raise ValueError(f"a weight is {list(weight.shape)} where the model has {list(self._shape)}")
        weight = weight.detach().to("cpu", self._dtype).to(self._matmul_dtype)
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_BATCH_SIZE)

    @property
    def weight(self) -> Tensor:
        """The unpacked weight, for the few architectures that read it directly."""
        return self._packed.to_dense().to(self._dtype)  # type: ignore[no-any-return]

    def forward(self, input: Tensor) -> Tensor:
        """Map [..., in_features] to [..., out_features]."""
        if not input.numel():  # a step that only prefills asks the output layer for no logits
            return input.new_empty(*input.shape[:-1], self._shape[0])
        input = input.to(self._matmul_dtype)
        bias = None if self.bias is None else self.bias.to(self._matmul_dtype)
        output: Tensor = torch.ops.mkldnn._linear_pointwise.default(input, self._packed, bias, "none", [], "")
        return output.to(self._output_dtype)


def pack_linear_layers(model: Model) -> dict[str, list[PackedLinear]]:
    """Replace the model's linear layers with packed ones, if this machine supports them.

    Returns the new layers by the name of their weight, which tied layers share.
    """
    if not (_hardware_supports_packing(model) and _torch_supports_packing(model.dtype)):
        return {}
    weight_names = {id(weight): name for name, weight in model.named_parameters()}
    linear_paths = [path for path, layer in model.named_modules() if type(layer) in PACKABLE_LAYERS]
    packed_layers = defaultdict(list)
    for path in linear_paths:
        layer = model.get_submodule(path)
        packed = PackedLinear(layer.weight, layer.bias, float32_output=type(layer) is Float32Head)
        model.set_submodule(path, packed)
        packed_layers[weight_names[id(layer.weight)]].append(packed)
    return dict(packed_layers)


def _hardware_supports_packing(model: Model) -> bool:
    """Return whether the model is on an x86 CPU for which oneDNN has kernels."""
    if model.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def _torch_supports_packing(dtype: torch.dtype) -> bool:
    """Try the private operators on a small layer, since any torch release may remove or change them."""
    ones = torch.ones(TYPICAL_BATCH_SIZE, TYPICAL_BATCH_SIZE, dtype=dtype)
    try:
        PackedLinear(ones, None)(ones)
    except (AttributeError, RuntimeError, TypeError) as error:
        log.warning("torch %s cannot prepack weights for oneDNN, so sampling is slower: %s", torch.__version__, error)
        return False
    return True
