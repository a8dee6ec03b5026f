"""Which precision a model computes in, and how float32 weights are rounded to it without losing small changes."""

import zlib
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def pick_dtype(name: str, device: torch.device, stored: torch.dtype | None = None) -> torch.dtype:
    """Resolve the `dtype` setting. `auto` is float32 on a CPU, and on a GPU the dtype that the model is `stored` in."""
    if name != "auto":
        return DTYPES[name]
    if device.type != "cuda":
        return torch.float32
    if stored in (torch.float32, torch.float16):
        return stored
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32


def name_dtype(dtype: torch.dtype) -> str:
    """Return a dtype's name in configs, such as `bfloat16`."""
    return str(dtype).removeprefix("torch.")


def cpu_supports_bfloat16() -> bool:
    """Return whether the CPU has bfloat16 instructions. Torch's test is private, so if it is gone, assume not."""
    is_supported = getattr(torch.cpu, "_is_avx512_bf16_supported", None)
    return is_supported is not None and bool(is_supported())


def pick_matmul_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Choose the dtype in which to multiply matrices of `dtype`.

    Hardware for 16 bits sums in float32 and rounds once. A CPU without it gets the same result from a float32
    product, many times faster than from torch's emulation.
    """
    is_native = device.type != "cpu" or (dtype == torch.bfloat16 and cpu_supports_bfloat16())
    return dtype if is_native else torch.float32


def dither(weights: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """Move each weight at random by up to half a step of `dtype`, and return them in float32.

    Plain rounding to bfloat16 drops any change under 0.2% of a weight, which is most of an RL update. After
    dithering, rounding keeps a change with a chance in proportion to its size, and so keeps all of it on average.
    A weight that `dtype` holds exactly still rounds to itself. The noise is seeded by the tensor's `name`.
    """
    nearest = weights.to(dtype)
    generator = torch.Generator(weights.device).manual_seed(zlib.crc32(name.encode()))
    half = 0.5 - torch.finfo(torch.float32).eps / torch.finfo(dtype).eps  # just short of a tie
    fraction = torch.empty(weights.shape, dtype=torch.float32, device=weights.device)
    fraction.uniform_(-half, half, generator=generator)
    neighbour = nearest.nextafter(fraction.sign().to(dtype) * torch.finfo(dtype).max)
    return weights.float() + fraction.abs_() * (neighbour.float() - nearest.float())


def round_stochastically(weights: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """Convert `weights` to `dtype`, by way of `dither` if that drops bits."""
    if not weights.is_floating_point():
        return weights
    drops_bits = dtype.itemsize < weights.dtype.itemsize
    return (dither(weights, dtype, name) if drops_bits else weights).to(dtype)


class WideLinear(torch.nn.Linear):
    """A 16-bit linear layer that multiplies in float32, for the reason that `pick_matmul_dtype` gives."""

    def forward(self, input: Tensor) -> Tensor:
        return _linear_in_float32(self, input).to(input.dtype)


class Float32Head(torch.nn.Linear):
    """A 16-bit output layer whose logits are not rounded to 16 bits."""

    def forward(self, input: Tensor) -> Tensor:
        if not input.is_cuda:
            return _linear_in_float32(self, input)
        rows: Tensor = _Float32Product.apply(input.flatten(0, -2), self.weight)  # type: ignore[no-untyped-call]
        logits = rows.view(*input.shape[:-1], self.out_features)
        return logits if self.bias is None else logits + self.bias


def set_linear_precision(model: Any, float32_head: bool, device: torch.device | None = None) -> None:
    """Give a 16-bit model's linear layers the classes above, where they apply on `device`, or else on its own."""
    if model.dtype == torch.float32:
        return
    head = model.get_output_embeddings()
    is_emulated = pick_matmul_dtype(model.dtype, device or model.device) != model.dtype
    for layer in model.modules():
        if layer is head and float32_head:
            layer.__class__ = Float32Head
        elif type(layer) is torch.nn.Linear and is_emulated:
            layer.__class__ = WideLinear


def _linear_in_float32(layer: torch.nn.Linear, input: Tensor) -> Tensor:
    return linear(input.float(), layer.weight.float(), None if layer.bias is None else layer.bias.float())


class _Float32Product(torch.autograd.Function):
    """[tokens, hidden] times [vocab, hidden] transposed, on a GPU's 16-bit cores, with the sums left in float32."""

    @staticmethod
    def forward(context: Any, hidden_states: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(hidden_states, weight)
        return torch.mm(hidden_states, weight.T, out_dtype=torch.float32)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        hidden_states, weight = context.saved_tensors
        gradient = gradient.to(weight.dtype)
        return gradient @ weight, gradient.T @ hidden_states if context.needs_input_grad[1] else None
