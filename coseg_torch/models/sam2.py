"""The image model of SAM 2.1 (Ravi et al., 2024) as a `MaskPredictor`, on the checkpoint that transformers uses."""

import json
import math
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from coseg_torch.models.batching import ImageBatcher, get_batch_size
from coseg_torch.models.hiera import HieraBackbone
from coseg_torch.models.layers import NamedLayers, compute_attention, normalize_pixels
from coseg_torch.utils.image_ops import make_pixel_grid

_EMBEDDING_STRIDE = 16
_INT8_PATTERN = r"vision_encoder\.backbone\.blocks\.(?!(0|1|10|11)\.mlp\.proj_out).*"
"""Excludes the MLP output layers of the first two and last two blocks, whose int8 error is 4% to 9%."""
_DECODER_NORM_EPS = 1e-5
_IOU_TOKEN, _FIRST_MASK_TOKEN = 1, 2
_MULTIMASK_INDICES = (1, 2, 3)
"""Mask 0 is the answer to an unambiguous prompt, and is not used."""


def _fuse_linear_layers(tensors: dict[str, Tensor], first: str, second: str) -> None:
    """Replace the 1×1 convolution `second` by the composition of `first` and `second`."""
    weight = tensors[f"{second}.weight"].flatten(1)
    tensors[f"{second}.bias"] = tensors[f"{second}.bias"] + weight @ tensors[f"{first}.bias"]
    tensors[f"{second}.weight"] = weight @ tensors[f"{first}.weight"].flatten(1)


def _convert_upscaling_layer(tensors: dict[str, Tensor], name: str) -> None:
    """Replace a 2×2 transposed convolution by a linear layer from one pixel to its four subpixels."""
    tensors[f"{name}.weight"] = tensors[f"{name}.weight"].permute(2, 3, 1, 0).flatten(0, 2)
    tensors[f"{name}.bias"] = tensors[f"{name}.bias"].repeat(4)


def _group_subpixels(features: Tensor) -> Tensor:
    """Rearrange [B, 2h, 2w, ...] to [B, h, w, 4, ...]."""
    return features.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).transpose(2, 3).flatten(3, 4)


class Sam2MaskPredictor:
    """From a directory that holds `config.json` and `model.safetensors`. The video model's memory is not loaded."""

    image_size = 448
    """The attention windows tile it exactly. Smaller images give worse masks: 384 loses 0.01 of IoU, and 320 0.03."""
    mask_size = image_size // 4

    def __init__(self, directory: Path, device: torch.device) -> None:
        config = json.loads((directory / "config.json").read_bytes())
        tensors = {k: v for k, v in load_file(directory / "model.safetensors").items() if not k.startswith("memory_")}
        _fuse_linear_layers(tensors, "vision_encoder.neck.convs.3", "mask_decoder.conv_s0")
        _fuse_linear_layers(tensors, "vision_encoder.neck.convs.2", "mask_decoder.conv_s1")
        _convert_upscaling_layer(tensors, "mask_decoder.upscale_conv1")
        _convert_upscaling_layer(tensors, "mask_decoder.upscale_conv2")
        self._layers = layers = NamedLayers(tensors, device, _INT8_PATTERN)
        backbone_config, decoder_config = config["vision_config"]["backbone_config"], config["mask_decoder_config"]
        self._backbone = HieraBackbone(layers, "vision_encoder.backbone", backbone_config, self.image_size)
        self._head_count, self._depth = decoder_config["num_attention_heads"], decoder_config["num_hidden_layers"]
        side = self.image_size // _EMBEDDING_STRIDE
        self._image_positions = self._encode_positions(
            (make_pixel_grid(side, side, device).view(1, -1, 2) + 0.5) / side
        )
        token_names = "obj_score_token", "iou_token", "mask_tokens"
        self._output_tokens = torch.cat([layers[f"mask_decoder.{name}.weight"] for name in token_names])
        self._point_type_embeddings = torch.cat(
            [layers[f"prompt_encoder.{name}.weight"] for name in ("not_a_point_embed", "point_embed")]
        )
        self._batcher = ImageBatcher(self._encode_batch, get_batch_size(device))

    def encode_image(self, image: Tensor) -> Sequence[Tensor]:
        return self._batcher(image[None])

    def _encode_batch(self, images: Tensor) -> Sequence[Tensor]:
        """Return image tokens [B, N, C], and the skip features of their subpixels, [B, N, 4, c] and [B, N, 4, 4, c]."""
        layers = self._layers
        stride4, stride8, stride16, stride32 = self._backbone.compute_features(normalize_pixels(images))
        coarse = layers.apply_linear("vision_encoder.neck.convs.0", stride32).float()
        tokens = coarse.repeat_interleave(2, 1).repeat_interleave(2, 2)
        tokens += layers.apply_linear("vision_encoder.neck.convs.1", stride16)
        tokens += layers["no_memory_embedding"] + layers["prompt_encoder.no_mask_embed.weight"]
        skip8 = _group_subpixels(layers.apply_linear("mask_decoder.conv_s1", stride8))
        skip4 = _group_subpixels(_group_subpixels(layers.apply_linear("mask_decoder.conv_s0", stride4)))
        return tokens.flatten(1, 2), skip8.flatten(1, 2), skip4.flatten(1, 2)

    def predict_masks(self, embedding: Sequence[Tensor], points: Tensor, point_types: Tensor) -> tuple[Tensor, Tensor]:
        image_tokens, skip8, skip4 = embedding
        tokens, image_tokens = self._run_transformer(self._encode_prompts(points, point_types), image_tokens)
        layers, side = self._layers, self.image_size // _EMBEDDING_STRIDE
        features = layers.apply_linear("mask_decoder.upscale_conv1", image_tokens).unflatten(2, (4, -1)) + skip8
        features = F.gelu(layers.apply_layer_norm("mask_decoder.upscale_layer_norm", features))
        features = F.gelu(layers.apply_linear("mask_decoder.upscale_conv2", features).unflatten(3, (4, -1)) + skip4)
        classifiers = [
            self._apply_mlp(f"mask_decoder.output_hypernetworks_mlps.{index}", tokens[:, _FIRST_MASK_TOKEN + index])
            for index in _MULTIMASK_INDICES
        ]
        logits = torch.stack(classifiers, 1) @ features.flatten(1, 3).mT
        logits = logits.reshape(-1, side, side, 2, 2, 2, 2).permute(0, 1, 3, 5, 2, 4, 6)
        predicted_iou = self._apply_mlp("mask_decoder.iou_prediction_head", tokens[:, _IOU_TOKEN]).float().sigmoid()
        return logits.reshape(-1, self.mask_size, self.mask_size).float(), predicted_iou[:, 1:].flatten()

    def _encode_positions(self, points: Tensor) -> Tensor:
        """Return the random Fourier features [..., C] of `points` [..., 2] in [0, 1]."""
        phases = 2 * math.pi * ((2 * points - 1) @ self._layers["shared_image_embedding.positional_embedding"])
        return torch.cat([phases.sin(), phases.cos()], -1)

    def _encode_prompts(self, points: Tensor, point_types: Tensor) -> Tensor:
        """Return the output tokens, one token per point, and the padding token that the model was trained with."""
        points, point_types = F.pad(points, (0, 0, 0, 1)), F.pad(point_types, (0, 1), value=-1)
        positions = self._encode_positions(points) * (point_types >= 0)[..., None]
        point_tokens = positions + self._point_type_embeddings[point_types + 1]
        return torch.cat([self._output_tokens.expand(len(points), -1, -1), point_tokens], 1)

    def _apply_mlp(self, name: str, inputs: Tensor) -> Tensor:
        hidden = self._layers.apply_linear(f"{name}.proj_in", inputs).relu_()
        if f"{name}.layers.0.weight" in self._layers:
            hidden = self._layers.apply_linear(f"{name}.layers.0", hidden).relu_()
        return self._layers.apply_linear(f"{name}.proj_out", hidden)

    def _apply_attention(self, name: str, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """An input with a batch size of 1 is projected once, and shared by all prompts."""
        batch_size = max(len(queries), len(keys))
        queries, keys, values = (
            self._layers.apply_linear(f"{name}.{role}_proj", inputs).expand(batch_size, -1, -1)
            for role, inputs in zip("qkv", (queries, keys, values), strict=True)
        )
        return self._layers.apply_linear(f"{name}.o_proj", compute_attention(queries, keys, values, self._head_count))

    def _run_transformer(self, prompts: Tensor, image: Tensor) -> tuple[Tensor, Tensor]:
        """Let `prompts` [P, T, C] and `image` [1, N, C] attend to each other. Returns [P, T, C] and [P, N, C]."""

        def apply_norm(name: str, inputs: Tensor) -> Tensor:
            return self._layers.apply_layer_norm(name, inputs, _DECODER_NORM_EPS)

        tokens, attend, prefix = prompts, self._apply_attention, "mask_decoder.transformer"
        for depth in range(self._depth):
            name, image_keys = f"{prefix}.layers.{depth}", image + self._image_positions
            if depth:
                tokens = tokens + attend(f"{name}.self_attn", tokens + prompts, tokens + prompts, tokens)
            else:
                tokens = attend(f"{name}.self_attn", tokens, tokens, tokens)
            tokens = apply_norm(f"{name}.layer_norm1", tokens)
            update = attend(f"{name}.cross_attn_token_to_image", tokens + prompts, image_keys, image)
            tokens = apply_norm(f"{name}.layer_norm2", tokens + update)
            tokens = apply_norm(f"{name}.layer_norm3", tokens + self._apply_mlp(f"{name}.mlp", tokens))
            update = attend(f"{name}.cross_attn_image_to_token", image_keys, tokens + prompts, tokens)
            image = apply_norm(f"{name}.layer_norm4", image + update)
        update = attend(f"{prefix}.final_attn_token_to_image", tokens + prompts, image + self._image_positions, image)
        return apply_norm(f"{prefix}.layer_norm_final_attn", tokens + update), image
