"""Patch descriptors and objectness from DINOv2, on the checkpoint that timm uses."""

from functools import lru_cache
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from coseg_torch.models.batching import ImageBatcher, get_batch_size
from coseg_torch.models.layers import NamedLayers, compute_attention, normalize_pixels
from coseg_torch.models.weights import HubWeights

_HEAD_DIM = 64
_MAX_CACHED_GRIDS = 32


class Dinov2Encoder:
    """An `ImageEncoder`: DINOv2-S with registers. The objectness is the class token's attention in the last block."""

    patch_size = 14
    weights = HubWeights(
        "timm/vit_small_patch14_reg4_dinov2.lvd142m",
        "c04b5193082a8d5b0c4856c7937384a48136c5de",
        ("model.safetensors",),
        "--preset paper --flow dis, which needs no weights",
    )

    def __init__(self, directory: Path, device: torch.device) -> None:
        tensors = load_file(directory / "model.safetensors")
        self._layers = NamedLayers(tensors, device, r"blocks\..*")
        self._block_count = sum(name.endswith("ls1.gamma") for name in tensors)
        self._prefix_tokens = torch.cat([self._layers["cls_token"], self._layers["reg_token"]], 1)
        self._get_position_embedding = lru_cache(_MAX_CACHED_GRIDS)(self._resize_position_embedding)
        self._batcher = ImageBatcher(self._encode_batch, get_batch_size(device))

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        descriptors, objectness = self._batcher(images)
        return descriptors, objectness

    def _resize_position_embedding(self, rows: int, columns: int) -> Tensor:
        """Return [1, rows · columns, C]."""
        embedding = self._layers["pos_embed"]
        side = round(embedding.shape[1] ** 0.5)
        grid = embedding.unflatten(1, (side, side)).permute(0, 3, 1, 2)
        return F.interpolate(grid, (rows, columns), mode="bicubic", antialias=True).flatten(2).mT

    def _run_block(self, name: str, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Update `tokens` [B, N, C] in place, and return the block's queries and keys."""
        layers = self._layers
        qkv = layers.apply_linear(f"{name}.attn.qkv", layers.apply_layer_norm(f"{name}.norm1", tokens))
        queries, keys, values = qkv.chunk(3, 2)
        attended = compute_attention(queries, keys, values, tokens.shape[2] // _HEAD_DIM)
        tokens.addcmul_(layers.apply_linear(f"{name}.attn.proj", attended), layers[f"{name}.ls1.gamma"])
        update = layers.apply_mlp(
            f"{name}.mlp.fc1", f"{name}.mlp.fc2", layers.apply_layer_norm(f"{name}.norm2", tokens)
        )
        tokens.addcmul_(update, layers[f"{name}.ls2.gamma"])
        return queries, keys

    def _encode_batch(self, images: Tensor) -> tuple[Tensor, Tensor]:
        size, first_patch = self.patch_size, self._prefix_tokens.shape[1]
        patches = normalize_pixels(images).unfold(1, size, size).unfold(2, size, size).flatten(3).flatten(1, 2)
        position_embedding = self._get_position_embedding(images.shape[1] // size, images.shape[2] // size)
        embedded = self._layers.apply_linear("patch_embed.proj", patches) + position_embedding
        tokens = torch.cat([self._prefix_tokens.expand(len(images), -1, -1), embedded], 1)
        for block_index in range(self._block_count):
            queries, keys = self._run_block(f"blocks.{block_index}", tokens)
        products = (queries[:, :1].float() * keys[:, first_patch:]).unflatten(2, (-1, _HEAD_DIM))
        objectness = (products.sum(3).mT * _HEAD_DIM**-0.5).softmax(2).mean(1)
        return F.normalize(self._layers.apply_layer_norm("norm", tokens[:, first_patch:]), dim=2), objectness
