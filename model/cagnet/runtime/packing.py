"""Linear layers whose weights are laid out once for oneDNN or FBGEMM, the CPU's counterpart of `cuda_graph`.

PyTorch casts and rearranges a weight anew for each product, which for one photo's regions takes longer than
the arithmetic.
"""

import torch
from torch import Tensor, nn


class PackedLinear:
    """`functional.linear` with a weight that will not change again. No gradient passes through it.

    These are the oneDNN operators that `torch.compile` would use, without its minute of compiling.
    They gain only on a recent processor: with AVX2 alone they are slower than the plain ones.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias = weight.detach(), None if bias is None else bias.detach()
        self.layouts: dict[torch.dtype, Tensor] = {}

    def __call__(self, inputs: Tensor) -> Tensor:
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else inputs.dtype
        if dtype not in self.layouts:
            self.layouts[dtype] = torch.ops.mkldnn._reorder_linear_weight(self.weight.to(dtype))
        bias = None if self.bias is None else self.bias.to(dtype)
        return torch.ops.mkldnn._linear_pointwise(inputs.to(dtype), self.layouts[dtype], bias, "none", [], "")


class HalfLinear:
    """`functional.linear` in float32, with a weight that will not change again and is rounded to float16.

    A product with few rows is bound by reading its weight, which this halves. Stored weights are float16.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        bias = None if bias is None else bias.detach()
        self.packed = torch.ops.quantized.linear_prepack_fp16(weight.detach().contiguous(), bias)

    def __call__(self, inputs: Tensor) -> Tensor:
        # `op` skips the wrapper's scan of its arguments, which is a measurable part of a small product.
        return torch.ops.quantized.linear_dynamic_fp16.op(inputs, self.packed)


class HalfBatchLinear:
    """`torch.baddbmm` with (C, inputs, outputs) weights and (C, 1, outputs) biases that will not change."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        self.layers = list(map(HalfLinear, weight.mT, bias[:, 0]))

    def __call__(self, inputs: Tensor) -> Tensor:
        return torch.stack([layer(rows) for layer, rows in zip(self.layers, inputs, strict=True)])


def can_pack_half(device: torch.device) -> bool:
    """Whether `HalfLinear` runs on `device`. FBGEMM needs an x86 processor with AVX2."""
    has_avx2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return device.type == "cpu" and has_avx2 and torch.backends.quantized.engine in ("x86", "fbgemm")


def pack_layers(model: nn.Module) -> None:
    """Its parameters stay as they are, so it can still be stored and counted."""
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.forward = PackedLinear(layer.weight, layer.bias)  # type: ignore[assignment]
