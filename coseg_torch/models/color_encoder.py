"""Handcrafted patch descriptors and objectness from color alone."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from coseg_torch.utils.image_ops import rgb_to_lab
from coseg_torch.utils.tensor_ops import run_in_batches


class HistogramAxis(NamedTuple):
    """Evenly spaced histogram bins."""

    first_center: float
    last_center: float
    bin_count: int


_LAB_AXES = (HistogramAxis(5.0, 95.0, 6), HistogramAxis(-45.0, 60.0, 8), HistogramAxis(-52.5, 70.0, 8))
_MATCHES_PER_SIDE = 3
"""A patch's similarity to one side of the image is the mean of this many best matches there."""
_MATCHED_SIDE_COUNT = 2
"""Its similarity to the border is the mean over this many most similar sides."""
_BORDER_SIMILARITY_CEILING = 1.02
"""Above 1, so that a patch identical to the border keeps some objectness."""


def compute_bin_weights(values: Tensor, axis: HistogramAxis) -> Tensor:
    """Split each of `values` [...] linearly between its two nearest bins, giving [..., axis.bin_count]."""
    low, high, bin_count = axis
    position = (values[..., None].clamp(low, high) - low) * (bin_count - 1) / (high - low)
    return (1 - (position - torch.arange(bin_count, device=values.device)).abs()).relu()


def split_into_patches(pixels: Tensor, patch_size: int) -> Tensor:
    """Reshape `pixels` [B, H, W, ...] to [B, rows, columns, patch_size², ...]."""
    return pixels.unflatten(2, (-1, patch_size)).unflatten(1, (-1, patch_size)).transpose(2, 3).flatten(3, 4)


def compute_color_histograms(images: Tensor, patch_size: int, axes: Sequence[HistogramAxis]) -> Tensor:
    """Return the soft CIELAB histogram [B, rows, columns, bins] of each patch of RGB `images` [B, H, W, 3]."""
    # In float32, the rounding of `pow` depends on a pixel's position in the batch.
    lab = split_into_patches(rgb_to_lab(images.double()).float(), patch_size)
    lightness, green_red, blue_yellow = (compute_bin_weights(*pair) for pair in zip(lab.unbind(4), axes, strict=True))
    return (lightness.mT @ (green_red[..., None] * blue_yellow[..., None, :]).flatten(4)).flatten(3)


def compute_contrast_objectness(descriptor_map: Tensor) -> Tensor:
    """Score each patch by its dissimilarity to the whole image and to the image border.

    Args:
        descriptor_map: L2-normalized descriptors, float32 [B, rows, columns, C].

    Returns:
        Positive scores that sum to 1 per image, float32 [B, rows · columns].
    """
    descriptors = descriptor_map.flatten(1, 2)
    sides = [descriptor_map[:, 0], descriptor_map[:, -1], descriptor_map[:, :, 0], descriptor_map[:, :, -1]]
    side_similarities = [(descriptors @ side.mT).topk(_MATCHES_PER_SIDE, 2).values.mean(2) for side in sides]
    border_similarity = torch.stack(side_similarities, 2).topk(_MATCHED_SIDE_COUNT, 2).values.mean(2)
    # A matmul's rounding would depend on the batch size.
    global_contrast = 1 - (descriptors * descriptors.mean(1, keepdim=True)).sum(2)
    objectness = (global_contrast * (_BORDER_SIMILARITY_CEILING - border_similarity)).clamp(min=1e-6)
    return objectness / objectness.sum(1, keepdim=True)


class ColorEncoder:
    """An `ImageEncoder` of soft CIELAB histograms. A dot product of descriptors is a Bhattacharyya coefficient."""

    patch_size = 4

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        descriptors, objectness = run_in_batches(
            lambda batch: self._encode_batch(images[batch]), len(images), 1000 * images[0].numel(), images.device
        )
        return descriptors, objectness

    def _encode_batch(self, images: Tensor) -> tuple[Tensor, Tensor]:
        descriptor_map = F.normalize(compute_color_histograms(images, self.patch_size, _LAB_AXES).sqrt(), dim=3)
        return descriptor_map.flatten(1, 2), compute_contrast_objectness(descriptor_map)
