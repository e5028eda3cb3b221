"""Handcrafted patch descriptors from the color and gradient histograms of a patch and its neighborhood."""

import math
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from coseg_torch.models.color_encoder import (
    HistogramAxis,
    compute_bin_weights,
    compute_color_histograms,
    compute_contrast_objectness,
    split_into_patches,
)
from coseg_torch.utils.image_ops import box_filter
from coseg_torch.utils.tensor_ops import run_in_batches

_LAB_AXES = (HistogramAxis(10.0, 90.0, 5), HistogramAxis(-30.0, 45.0, 6), HistogramAxis(-40.0, 50.0, 7))
_LOG_MAGNITUDE_AXIS = HistogramAxis(0.5, 5.5, 5)
"""Bins of log₂(1 + gradient magnitude in gray levels per pixel)."""
_ORIENTATION_COUNT = 4
_GRADIENT_STRIDES = (1, 2)
"""Gradients are computed at full and at half resolution."""
_GRADIENT_WEIGHT = 0.5
"""The norm of a descriptor's gradient part, relative to its color part."""
_CONTEXT_RADIUS = 2
"""In patches: the neighborhood that the second half of a descriptor averages."""
_KERNEL_GAMMA = 3.0
"""The cosine of two descriptors approximates exp(_KERNEL_GAMMA · (cosine of their histograms − 1))."""
_FREQUENCY_COUNT = 256
"""The error of that approximation is about 1 / √(2 · _FREQUENCY_COUNT)."""


def compute_gradient_histograms(gray: Tensor, patch_size: int) -> Tensor:
    """Return the soft magnitude-orientation histogram [B, rows, columns, bins] of each patch of `gray` [B, H, W]."""
    dy, dx = (split_into_patches(gradient, patch_size) for gradient in torch.gradient(gray, dim=(1, 2)))
    magnitude_weights = compute_bin_weights(((dx.square() + dy.square()).sqrt() + 1).log2(), _LOG_MAGNITUDE_AXIS)
    orientations = torch.arange(_ORIENTATION_COUNT, device=gray.device) * (math.pi / _ORIENTATION_COUNT)
    angle = torch.atan2(dy.double(), dx.double()).float()  # float32 rounding depends on the position in the batch
    orientation_weights = (angle[..., None] - orientations).cos().square().square()
    return (magnitude_weights.mT @ orientation_weights).flatten(3) / patch_size**2


@cache
def _get_frequencies(channel_count: int) -> Tensor:
    """Saved models depend on these values, so they come from `RandomState`, which NumPy freezes across releases."""
    frequencies = np.random.RandomState(0).randn(channel_count, _FREQUENCY_COUNT) * _KERNEL_GAMMA**0.5
    return torch.from_numpy(frequencies).float()


def compute_fourier_features(points: Tensor) -> Tensor:
    """Return random Fourier features of unit `points` [..., C]. Distant points become orthogonal, as in a network."""
    phases = points @ _get_frequencies(points.shape[-1]).to(points.device)
    return torch.cat([phases.cos(), phases.sin()], -1) / _FREQUENCY_COUNT**0.5


def _combine_histograms(colors: Tensor, gradients: Tensor) -> Tensor:
    parts = F.normalize(colors.sqrt(), dim=3), _GRADIENT_WEIGHT * F.normalize(gradients.sqrt(), dim=3)
    return F.normalize(torch.cat(parts, 3), dim=3)


class TextureEncoder:
    """An `ImageEncoder` of color and gradient histograms, made linearly separable by random Fourier features.

    The objectness is the contrast of each patch's histograms, without those of its neighborhood.
    """

    patch_size = 8

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        descriptors, objectness = run_in_batches(
            lambda batch: self._encode_batch(images[batch]), len(images), 200 * images[0].numel(), images.device
        )
        return descriptors, objectness

    def _encode_batch(self, images: Tensor) -> tuple[Tensor, Tensor]:
        channels = images.permute(0, 3, 1, 2).float()
        half_size = F.avg_pool2d(channels, 2).permute(0, 2, 3, 1)
        colors = compute_color_histograms(half_size, self.patch_size // 2, _LAB_AXES)
        gray = channels.mean(1)
        gradients_by_stride = [
            compute_gradient_histograms(F.avg_pool2d(gray, stride), self.patch_size // stride)
            for stride in _GRADIENT_STRIDES
        ]
        gradients = torch.cat(gradients_by_stride, 3)
        averaged = (
            box_filter(histograms.permute(0, 3, 1, 2), _CONTEXT_RADIUS).permute(0, 2, 3, 1)
            for histograms in (colors, gradients)
        )
        local, context = _combine_histograms(colors, gradients), _combine_histograms(*averaged)
        descriptor_map = compute_fourier_features(F.normalize(torch.cat([local, context], 3), dim=3))
        return descriptor_map.flatten(1, 2), compute_contrast_objectness(local)
