"""Layers that run directly on a checkpoint's tensors.

Importing timm or transformers takes longer than indexing a short video, so the networks do without them.
"""

import re
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from coseg_torch.models.quantization import QuantizedLinear, prefers_int8
from coseg_torch.utils.tensor_ops import get_half_dtype


class NamedLayers:
    """A checkpoint on a device. Layers with a weight matrix and a bias use `dtype`, and all else stays float32.

    The linear layers whose whole name matches `int8_pattern` are quantized instead, if the device `prefers_int8`.
    """

    def __init__(self, tensors: Mapping[str, Tensor], device: torch.device, int8_pattern: str = "") -> None:
        self.dtype = get_half_dtype(device)
        layer_names = (name.removesuffix(".bias") for name in tensors if name.endswith(".bias"))
        affine_layers = {name for name in layer_names if tensors[f"{name}.weight"].ndim > 1}
        self._quantized_layers = {
            name: QuantizedLinear(tensors[f"{name}.weight"].to(device), tensors[f"{name}.bias"].to(device))
            for name in affine_layers
            if prefers_int8(device) and re.fullmatch(int8_pattern, name)
        }
        self._tensors = {
            name: tensor.to(device, self.dtype if name.rpartition(".")[0] in affine_layers else torch.float32)
            for name, tensor in tensors.items()
            if name.rpartition(".")[0] not in self._quantized_layers
        }

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def apply_linear(self, name: str, inputs: Tensor) -> Tensor:
        """Apply a linear layer, or a convolution to flattened patches, over the last dimension.

        Returns `dtype`, or float32 from a quantized layer.
        """
        if name in self._quantized_layers:
            return self._quantized_layers[name](inputs)
        return F.linear(inputs.to(self.dtype), self[f"{name}.weight"].flatten(1), self[f"{name}.bias"])

    def apply_mlp(self, first: str, second: str, inputs: Tensor) -> Tensor:
        """Apply the linear layers `first` and `second`, with a GELU between them."""
        return self.apply_linear(second, torch.ops.aten.gelu_(self.apply_linear(first, inputs)))

    def apply_layer_norm(self, name: str, inputs: Tensor, eps: float = 1e-6) -> Tensor:
        """Normalize the last dimension in float32."""
        return F.layer_norm(inputs.float(), inputs.shape[-1:], self[f"{name}.weight"], self[f"{name}.bias"], eps)


def compute_attention(queries: Tensor, keys: Tensor, values: Tensor, head_count: int) -> Tensor:
    """Multi-head attention from `queries` [B, M, C] to `keys` and `values` [B, N, C]. Returns [B, M, C]."""
    heads = (tensor.unflatten(2, (head_count, -1)).transpose(1, 2) for tensor in (queries, keys, values))
    return F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)


def normalize_pixels(images: Tensor) -> Tensor:
    """Standardize channels-last RGB in [0, 255] by ImageNet's statistics. Returns float32."""
    statistics = [[123.675, 116.28, 103.53], [58.395, 57.12, 57.375]]
    return torch.stack(
        [(images[..., c] - mean) / std for c, (mean, std) in enumerate(zip(*statistics, strict=True))], -1
    )
