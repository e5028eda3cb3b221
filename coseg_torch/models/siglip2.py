"""SigLIP 2: patch and text embeddings in one space.

The tests compare both towers with transformers.
"""

from collections.abc import Sequence
from itertools import count, takewhile
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor

from coseg_torch.models.batching import ImageBatcher, get_batch_size
from coseg_torch.models.layers import NamedLayers, compute_attention
from coseg_torch.utils.tensor_ops import run_in_batches

_HEAD_WIDTH = 64
_TOKEN_COUNT = 64
"""The text tower pools its last position, so every text is padded to the length that it was trained with."""
_TOKEN_TABLE = "text_model.embeddings.token_embedding.weight"
_BYTES_PER_TOKEN = 40_000
_INT8_PATTERN = r"encoder\.layers\.(?!0\.mlp\.fc2).*"
"""Excludes the first MLP's output layer, whose quantization nearly doubles the error of a region's margin."""


def _load_tower(directory: Path, prefix: str, device: torch.device, int8_pattern: str = "") -> NamedLayers:
    """Load the tensors below `prefix`, except the token table and the pooling head's query and key projections."""
    with safe_open(directory / "model.safetensors", "pt") as file:
        keys = [key for key in file.keys() if key.startswith(prefix) and key != _TOKEN_TABLE]  # noqa: SIM118
        tensors = {key.removeprefix(prefix): file.get_tensor(key) for key in keys}
    for kind in ("weight", "bias"):
        if (packed := tensors.pop(f"head.attention.in_proj_{kind}", None)) is not None:
            tensors[f"head.attention.v_proj.{kind}"] = packed.chunk(3)[2]
    return NamedLayers(tensors, device, int8_pattern)


def _run_transformer(layers: NamedLayers, embeddings: Tensor) -> Tensor:
    """Add the position embeddings to `embeddings` [B, L, D] and apply every layer. Returns float32 [B, L, D]."""
    states = embeddings + layers["embeddings.position_embedding.weight"]
    names = (f"encoder.layers.{index}" for index in count())
    for name in takewhile(lambda name: f"{name}.layer_norm1.weight" in layers, names):
        normalized = layers.apply_layer_norm(f"{name}.layer_norm1", states)
        queries, keys, values = (layers.apply_linear(f"{name}.self_attn.{kind}_proj", normalized) for kind in "qkv")
        attended = compute_attention(queries, keys, values, states.shape[2] // _HEAD_WIDTH)
        states = states + layers.apply_linear(f"{name}.self_attn.out_proj", attended)
        normalized = layers.apply_layer_norm(f"{name}.layer_norm2", states)
        # SigLIP was trained with the tanh form of GELU, which is within 0.0005 of the exact one and slower on a CPU.
        states = states + layers.apply_mlp(f"{name}.mlp.fc1", f"{name}.mlp.fc2", normalized)
    return states


class Siglip2ImageEncoder:
    """The vision tower, from a directory that holds `model.safetensors`. Implements `SemanticImageEncoder`."""

    image_size = 224

    def __init__(self, directory: Path, device: torch.device) -> None:
        self._layers = _load_tower(directory, "vision_model.", device, _INT8_PATTERN)
        self._batcher = ImageBatcher(self._encode_batch, get_batch_size(device))

    def __call__(self, images: Tensor) -> Tensor:
        """See `SemanticImageEncoder`.

        Each patch passes through the pooling head's value and output projections alone, as in TextRegion. The mean
        over a region is then what the head would pool if it attended to that region uniformly.
        """
        return self._batcher(images)[0]

    def _encode_batch(self, images: Tensor) -> tuple[Tensor]:
        layers, side = self._layers, self._layers["embeddings.patch_embedding.weight"].shape[-1]
        patches = (images / 127.5 - 1).unfold(1, side, side).unfold(2, side, side).flatten(3)
        states = _run_transformer(layers, layers.apply_linear("embeddings.patch_embedding", patches.flatten(1, 2)))
        values = layers.apply_linear("head.attention.v_proj", layers.apply_layer_norm("post_layernorm", states))
        return (layers.apply_linear("head.attention.out_proj", values).float().unflatten(1, patches.shape[1:3]),)


class Siglip2TextEncoder:
    """The text tower, from a directory with `model.safetensors` and `tokenizer.json`. Implements `TextEncoder`."""

    def __init__(self, directory: Path, device: torch.device) -> None:
        from tokenizers import Tokenizer

        self._path, self._device = directory / "model.safetensors", device
        self._layers = _load_tower(directory, "text_model.", device)
        self._tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
        self._tokenizer.enable_truncation(_TOKEN_COUNT)
        self._tokenizer.enable_padding(length=_TOKEN_COUNT)

    def __call__(self, texts: Sequence[str]) -> Tensor:
        """See `TextEncoder`. Only the used rows of the token table (790 MB) are read."""
        token_ids = torch.tensor([self._tokenizer.encode(text.lower()).ids for text in texts])
        layers = self._layers
        used_ids, positions = token_ids.unique(return_inverse=True)
        with safe_open(self._path, "pt") as file:
            table = file.get_slice(_TOKEN_TABLE)
            rows = torch.stack([table[token_id] for token_id in used_ids.tolist()]).to(self._device)

        def encode(batch: slice) -> tuple[Tensor]:
            states = _run_transformer(layers, rows[positions[batch]])[:, -1]
            return (layers.apply_linear("head", layers.apply_layer_norm("final_layer_norm", states)).float(),)

        return F.normalize(run_in_batches(encode, len(texts), _BYTES_PER_TOKEN * _TOKEN_COUNT, self._device)[0], dim=1)
