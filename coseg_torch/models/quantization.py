"""Linear layers in int8, for CPUs whose integer instructions are several times faster than their floating point.

Every token and every output channel has a scale of its own. One scale for a whole activation tensor would be set by
its few outlier tokens, and lowers the cosine of DINOv2's descriptors to 0.69, where these scales keep 0.997.
"""

from functools import cache

import torch
from torch import Tensor

_MAX_INT8 = 127


@cache
def prefers_int8(device: torch.device) -> bool:
    """Whether `device` is a CPU with AVX-512 VNNI. With AMX, bfloat16 is fast too, and needs no conversion."""
    return device.type == "cpu" and torch.cpu._is_vnni_supported() and not torch.cpu._is_amx_tile_supported()


def quantize_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return int8 values [N, C] and float32 scales [N, 1] whose product approximates float32 `rows` [N, C]."""
    scales = torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True)).clamp_(min=1e-12).div_(_MAX_INT8)
    return (rows * scales.reciprocal()).round_().to(torch.int8), scales


class QuantizedLinear:
    """`F.linear` with `weight` [out, in] and `bias` [out]. A token's output depends on no other token."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        values, scales = quantize_rows(weight.float())
        self._weight, self._weight_scales, self._bias = values.T, scales[:, 0], bias.float()

    def __call__(self, inputs: Tensor) -> Tensor:
        """Map `inputs` [..., in] to float32 [..., out]."""
        values, scales = quantize_rows(inputs.float().flatten(0, -2))
        products = torch._int_mm(values, self._weight)
        outputs = products.view(torch.float32).copy_(products).mul_(self._weight_scales)
        return torch.addcmul(self._bias, outputs, scales, out=outputs).unflatten(0, inputs.shape[:-1])
