"""Lossy compression of one frame's patch features by a quantized low-rank factorization."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from coseg_torch.features.patch_features import PatchFeatureMap, quantize_features

_ROUNDING_OFFSET = 0.4
"""Below 0.5, magnitudes round toward zero, which saves more entropy than it costs in error."""
_MIN_COMPONENT_RMS = 0.5
"""In quantization steps. A weaker component would cost more bytes than the error that it removes is worth."""
_RIDGE = 1e-4


@dataclass(frozen=True)
class CompressedFeatureMap:
    """R components whose sum approximates the N×C tokens. Most values are near 0, for an entropy coder."""

    patch_factors: Tensor
    """int8 [R, N]. Only the direction of each row counts."""
    channel_factors: Tensor
    """int8 [R, C]."""
    channel_steps: Tensor
    """float32 [R]: the unit of each row of `channel_factors`."""
    objectness: Tensor
    box: Tensor


def _quantize_rows(rows: Tensor, step: float) -> tuple[Tensor, Tensor]:
    """Return `rows` [R, n] as int8 multiples of each row's step [R], which exceeds `step` only to avoid overflow."""
    steps = (rows.abs().amax(1, keepdim=True) / 126).clamp(min=step).half().float()
    return (rows.sign() * (rows.abs() / steps + _ROUNDING_OFFSET).floor()).char(), steps[:, 0]


def compress_feature_map(feature_map: PatchFeatureMap, step: float) -> CompressedFeatureMap:
    """Factorize the tokens of a one-frame `feature_map` on the CPU.

    Args:
        step: The quantization step, in units of the int8 tokens. For 300 DINOv2-S patches, 2 gives about 26 KB after
            entropy coding and a mean cosine of 0.993 to the original, and 5 gives 10 KB and 0.975.
    """
    tokens = feature_map.tokens.flatten(0, 2).float()
    if len(tokens) <= tokens.shape[1]:  # decompose the smaller Gram matrix
        energies, vectors = torch.linalg.eigh(tokens @ tokens.T)
        components = (vectors * energies.clamp(min=0).sqrt()).T
    else:
        energies, vectors = torch.linalg.eigh(tokens.T @ tokens)
        components = (tokens @ vectors).T
    rank = max(1, int((energies > sum(tokens.shape) * (_MIN_COMPONENT_RMS * step) ** 2).sum()))
    patch_factors, _ = _quantize_rows(components[-rank:], step)
    basis = F.normalize(patch_factors.float(), dim=1)
    coefficients = torch.linalg.solve(basis @ basis.T + _RIDGE * torch.eye(rank), basis @ tokens)
    return CompressedFeatureMap(
        patch_factors, *_quantize_rows(coefficients, step), feature_map.objectness, feature_map.box
    )


def decompress_feature_map(compressed: CompressedFeatureMap) -> PatchFeatureMap:
    """Return a one-frame feature map with all C channels."""
    basis = F.normalize(compressed.patch_factors.float(), dim=1)
    descriptors = F.normalize(basis.T @ (compressed.channel_factors * compressed.channel_steps[:, None]), dim=1)
    tokens = quantize_features(descriptors).unflatten(0, compressed.objectness.shape)
    return PatchFeatureMap(tokens, compressed.objectness, compressed.box)
