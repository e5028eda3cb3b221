"""The features of one photo: patches over the full image, and patches and parts over a crop around its object."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from coseg_torch.classification.frame_labels import FrameLabel
from coseg_torch.features.clip import ClipFeatures
from coseg_torch.features.patch_features import Box, PatchFeatureMap, box_to_slices
from coseg_torch.features.superpixel_statistics import Superpixels

_BOX_GRID_SIZE = 16
"""Crop boxes are snapped to a grid of this many cells, so that a run with other labels finds most crops cached."""
_SNAP_TOLERANCE = 0.3
"""The fraction of a grid cell by which snapping may move a side inward."""
_TAIL_FRACTION = 0.005
"""The fraction of the weight that a box may exclude on each side."""
_BOX_SCALE = 1.15
"""A box's side is this multiple of the object's, plus `_BOX_PADDING`."""
_BOX_PADDING = 0.1
"""As a fraction of the photo's side."""
_MIN_BOX_SIDE = 0.2
"""As a fraction of the photo's side."""
_COVERAGE_SAMPLES = 8
"""Samples along a patch's side when its coverage by a mask is measured."""


def concatenate_features(primary: PatchFeatureMap, auxiliary: PatchFeatureMap, weight: float) -> PatchFeatureMap:
    """Append auxiliary channels, used only for matching, to the descriptors that the category model reads.

    Args:
        primary: A feature map with int8 tokens [1, h, w, C].
        auxiliary: One on the same grid, with tokens [1, h, w, D].
        weight: The norm of each auxiliary descriptor, relative to the primary one.

    Returns:
        `primary` with int8 tokens [1, h, w, C + D].
    """
    norms = primary.tokens.float().norm(dim=3, keepdim=True)
    scaled = auxiliary.get_descriptors().view_as(auxiliary.tokens) * norms * weight
    return replace(primary, tokens=torch.cat([primary.tokens, scaled.round().clamp(-127, 127).char()], 3))


def compute_crop_box(weights: Tensor) -> Box:
    """Return a padded, normalized box around nearly all of `weights` [h, w], or the full image if they are all 0."""
    intervals = []
    for marginal in (weights.sum(0), weights.sum(1)):
        cumulative = (marginal + 1e-9).cumsum(0)
        low, high = (
            float((cumulative < quantile * cumulative[-1]).sum() + 0.5) / len(cumulative)
            for quantile in (_TAIL_FRACTION, 1 - _TAIL_FRACTION)
        )
        center, radius = (low + high) / 2, max(_MIN_BOX_SIDE, (high - low) * _BOX_SCALE + _BOX_PADDING) / 2
        start = math.floor((center - radius) * _BOX_GRID_SIZE + _SNAP_TOLERANCE)
        stop = math.ceil((center + radius) * _BOX_GRID_SIZE - _SNAP_TOLERANCE)
        intervals.append((max(0, start) / _BOX_GRID_SIZE, min(_BOX_GRID_SIZE, stop) / _BOX_GRID_SIZE))
    (left, right), (top, bottom) = intervals
    return left, top, right, bottom


def _sample_bilinear(values: Tensor, feature_map: PatchFeatureMap, points: Tensor) -> Tensor:
    """Interpolate the per-patch `values` [patches, F] of `feature_map` at normalized `points` [S, 2], to [S, F]."""
    indices, weights = feature_map.compute_bilinear_taps(points.new_zeros(1, dtype=torch.long), points[None])
    return F.embedding_bag(indices[0], values.contiguous(), per_sample_weights=weights[0], mode="sum")


@dataclass(frozen=True)
class PhotoFeatures:
    """A photo with a crop around its object. The crop's S superpixels are the paper's parts."""

    full_features: PatchFeatureMap
    box: Box
    """The crop, normalized to the photo. Everything outside it is background."""
    crop: ClipFeatures
    """The crop as a one-frame clip. Its superpixel count is fixed, so a small object gets small parts."""

    @property
    def crop_features(self) -> PatchFeatureMap:
        return self.crop.feature_maps[0]

    @property
    def superpixels(self) -> Superpixels:
        return self.crop.superpixels

    def get_tokens(self) -> Tensor:
        """Return the int8 tokens [patches, C] of the crop, followed by those of the full photo."""
        return torch.cat([self.crop_features.tokens.flatten(0, 2), self.full_features.tokens.flatten(0, 2)])

    def get_centers_in_crop(self) -> Tensor:
        """Return the parts' (x, y) centers [S, 2], normalized to the crop."""
        return self.superpixels.get_normalized_centroid()[0]

    def get_centers_in_photo(self) -> Tensor:
        """Return the parts' (x, y) centers [S, 2], normalized to the photo."""
        top_left, bottom_right = self.crop_features.box.new_tensor(self.box).chunk(2)
        return top_left + self.get_centers_in_crop() * (bottom_right - top_left)

    def find_parts_at(self, points: Tensor) -> Tensor:
        """Return the index [n] of the part under each of the (x, y) `points` [n, 2], normalized to the crop."""
        pixels = points * points.new_tensor(self.superpixels.labels.shape[:0:-1]) - 0.5
        return self.superpixels.get_labels_at(pixels[None])[0].long()

    def sample_full_patches(self, values: Tensor) -> Tensor:
        """Interpolate the full photo's per-patch `values` [patches, F] at the parts, to [S, F]."""
        return _sample_bilinear(values, self.full_features, self.get_centers_in_photo())

    def sample_crop_patches(self, values: Tensor) -> Tensor:
        """Interpolate the crop's per-patch `values` [patches, F] at the parts, to [S, F]."""
        return _sample_bilinear(values, self.crop_features, self.get_centers_in_crop())

    def crop_labels(self, labels: Sequence[FrameLabel]) -> list[FrameLabel]:
        """Return the photo's clicks, boxes and masks that intersect the crop, cropped to it."""
        cropped = (
            replace(label, mask=label.mask[box_to_slices(self.box, label.mask.shape[1], len(label.mask))])
            for label in labels
            if label.mask is not None
        )
        return [label for label in cropped if label.mask is not None and label.mask.any()]

    def pool_parts_to_patches(self, values: Tensor) -> Tensor:
        """Average per-part `values` [S] over each patch of `get_tokens`. A bool mask gives its coverage [patches]."""
        return self.pool_pixels_to_patches(values.float()[self.superpixels.labels.long()])

    def pool_pixels_to_patches(self, values: Tensor) -> Tensor:
        """Average the crop's float `values` [1, h, w] over each patch of `get_tokens`, with 0 outside the crop."""
        height, width = (side * _COVERAGE_SAMPLES for side in self.full_features.grid)
        canvas = values.new_zeros(height, width)
        crop_area = canvas[box_to_slices(self.box, width, height)]
        crop_area[:] = F.adaptive_avg_pool2d(values, (crop_area.shape[0], crop_area.shape[1]))[0]
        crop_values = F.adaptive_avg_pool2d(values, self.crop_features.grid)
        return torch.cat([crop_values.flatten(), F.avg_pool2d(canvas[None], _COVERAGE_SAMPLES).flatten()])
