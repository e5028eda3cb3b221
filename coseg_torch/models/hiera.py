"""Hiera (Ryali et al., 2023), the image backbone of SAM 2, on channels-last feature maps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from coseg_torch.models.layers import NamedLayers, compute_attention

_PATCH_STRIDE = 4
_CPU_BAND_BYTES = 400_000
"""With the MLP's four times wider activations, a band of this size about fills a core's own cache."""


@dataclass(frozen=True)
class _Block:
    name: str
    head_count: int
    window_size: int
    """On the block's input. 0 is global attention."""
    downsamples: bool


def _pool_pairs(features: Tensor) -> Tensor:
    """Max-pool [B, H, W, C] to [B, H / 2, W / 2, C]."""
    rows = torch.maximum(features[:, ::2], features[:, 1::2])
    return torch.maximum(rows[:, :, ::2], rows[:, :, 1::2])


def _split_into_bands(features: Tensor, block: _Block) -> Sequence[Tensor]:
    """Split `features` [B, H, W, C] into rows of attention windows, which `block` processes independently."""
    if features.is_cuda or not block.window_size:
        return [features]
    return features.split(block.window_size * max(1, _CPU_BAND_BYTES // features[0, : block.window_size].nbytes), 1)


class HieraBackbone:
    """Processes square images whose side the attention windows tile exactly: for SAM 2.1, a multiple of 224."""

    def __init__(self, layers: NamedLayers, prefix: str, config: Mapping[str, Any], image_size: int) -> None:
        self._layers, self._prefix = layers, prefix
        self._stages: list[list[_Block]] = []
        for stage, block_count in enumerate(config["blocks_per_stage"]):
            first_index, blocks = sum(map(len, self._stages)), []
            for index in range(first_index, first_index + block_count):
                downsamples = stage > 0 and index == first_index
                is_global = index in config["global_attention_blocks"]
                window_size = 0 if is_global else config["window_size_per_stage"][stage - downsamples]
                head_count = config["num_attention_heads_per_stage"][stage]
                blocks.append(_Block(f"{prefix}.blocks.{index}", head_count, window_size, downsamples))
            self._stages.append(blocks)
        side, window_embedding = image_size // _PATCH_STRIDE, layers[f"{prefix}.pos_embed_window"]
        repeat_count = side // window_embedding.shape[-1]
        embedding = F.interpolate(layers[f"{prefix}.pos_embed"], (side, side), mode="bicubic")
        embedding += window_embedding.repeat(1, 1, repeat_count, repeat_count)
        self._position_embedding = embedding[0].permute(1, 2, 0).contiguous()

    def compute_features(self, images: Tensor) -> list[Tensor]:
        """Return each stage's output, float32 [B, h, w, C] at strides 4 to 32, for normalized `images` [B, H, W, 3]."""
        weight, bias = (self._layers[f"{self._prefix}.patch_embed.projection.{part}"] for part in ("weight", "bias"))
        inputs = images.to(weight.dtype).permute(0, 3, 1, 2)
        patches = F.conv2d(inputs, weight, bias, _PATCH_STRIDE, weight.shape[-1] // 2)
        features, outputs = patches.permute(0, 2, 3, 1) + self._position_embedding, []
        for blocks in self._stages:
            for block in blocks:
                features = torch.cat([self._run_block(block, band) for band in _split_into_bands(features, block)], 1)
            outputs.append(features)
        return outputs

    def _run_block(self, block: _Block, features: Tensor) -> Tensor:
        layers, name = self._layers, block.name
        normalized = layers.apply_layer_norm(f"{name}.layer_norm1", features)
        if block.downsamples:
            features = _pool_pairs(layers.apply_linear(f"{name}.proj", normalized)).float()
        features = features + layers.apply_linear(f"{name}.attn.proj", self._attend_in_windows(block, normalized))
        normalized = layers.apply_layer_norm(f"{name}.layer_norm2", features)
        return features.add_(layers.apply_mlp(f"{name}.mlp.proj_in", f"{name}.mlp.proj_out", normalized))

    def _attend_in_windows(self, block: _Block, features: Tensor) -> Tensor:
        """A block that downsamples pools its queries, and so returns half the resolution."""
        batch_size, height, width, channel_count = features.shape
        size = block.window_size or width
        rows, columns = height // size, width // size
        windows = features.reshape(-1, size, columns, size, channel_count).transpose(1, 2).flatten(0, 1)
        queries, keys, values = self._layers.apply_linear(f"{block.name}.attn.qkv", windows).chunk(3, 3)
        if block.downsamples:
            queries, size = _pool_pairs(queries), size // 2
        attended = compute_attention(queries.flatten(1, 2), keys.flatten(1, 2), values.flatten(1, 2), block.head_count)
        window_rows = attended.reshape(batch_size * rows, columns, size, size, -1).transpose(1, 2)
        return window_rows.reshape(batch_size, rows * size, columns * size, -1)
