"""Selection of the keyframe crops to encode at a higher resolution."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from coseg_torch.features.patch_features import Box, Grid, compute_patch_grid

_TAIL_FRACTION = 0.02
"""The fraction of the weight that a box may exclude on each side."""
_BOX_SCALE = 1.25
"""A box's side is the object's side times this, plus `_BOX_MARGIN`."""
_BOX_MARGIN = 0.08
"""As a fraction of the frame's side."""
_MIN_BOX_SIZE = 0.2
"""As a fraction of the frame's side."""
_MAX_BOX_AREA = 0.75
"""As a fraction of the frame's area. A larger box would add little resolution."""
_MIN_ASPECT_AGREEMENT = 0.8
"""All keyframes share one patch grid, so a box grows until its aspect ratio is within this factor of the grid's."""
_MAX_SPLIT_AREA_RATIO = 0.5
"""Two boxes replace one if their total area is less than this fraction of its area."""
_BOX_QUANTIZATION_STEPS = 16
"""Box coordinates are multiples of its reciprocal, so that a run with other labels finds most crops in the cache."""


@dataclass(frozen=True)
class CropPlan:
    """At most one box per keyframe, all to be encoded on the same patch grid."""

    boxes: dict[int, Box]
    """By keyframe index, in [0, K)."""
    grid: Grid


def _fit_box(positions: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the (center, size) [2, 2] of a box around nearly all of `weights` [n] at `positions` [n, 2]."""
    quantiles = [_TAIL_FRACTION, 1 - _TAIL_FRACTION]
    bounds = [np.quantile(axis, quantiles, weights=weights, method="inverted_cdf") for axis in positions.T]
    low, high = np.transpose(bounds)
    return np.stack([(low + high) / 2, ((high - low) * _BOX_SCALE + _BOX_MARGIN).clip(_MIN_BOX_SIZE, 1)])


def _fit_boxes(positions: np.ndarray, weights: np.ndarray) -> list[np.ndarray]:
    """Return one box, or two, the larger first, if the widest gap along x or y separates distant objects."""
    single_box = _fit_box(positions, weights)
    coordinates = np.sort(positions, 0)
    gap_index, axis = divmod(int(np.diff(coordinates, axis=0, append=coordinates[-1:]).argmax()), 2)
    before_gap = positions[:, axis] <= coordinates[gap_index, axis]
    if _TAIL_FRACTION < weights[before_gap].sum() / weights.sum() < 1 - _TAIL_FRACTION:
        boxes = [_fit_box(positions[side], weights[side]) for side in (before_gap, ~before_gap)]
        if sum(box[1].prod() for box in boxes) < _MAX_SPLIT_AREA_RATIO * single_box[1].prod():
            return sorted(boxes, key=lambda box: -box[1].prod())
    return [single_box]


def _fit_shared_grid(boxes: dict[int, np.ndarray], aspect_ratio: float, patch_count: int) -> CropPlan:
    """Choose a grid from the median aspect ratio of the (center, size) `boxes`, then grow and quantize them."""
    steps = _BOX_QUANTIZATION_STEPS
    center, size = np.stack(list(boxes.values()), 1)
    box_aspect = 2 ** (np.round(2 * np.log2(np.median(size[:, 0] / size[:, 1]))) / 2)
    min_size = _MIN_ASPECT_AGREEMENT * np.stack([size[:, 1] * box_aspect, size[:, 0] / box_aspect], 1)
    size = np.ceil(np.maximum(size, min_size).clip(max=1) * steps - 0.25) / steps
    corner = np.minimum(np.round((center - size / 2).clip(min=0) * steps) / steps, 1 - size)
    entries = zip(boxes, np.hstack([corner, corner + size]).tolist(), size.prod(1), strict=True)
    return CropPlan(
        {keyframe_index: tuple(box) for keyframe_index, box, area in entries if area < _MAX_BOX_AREA},
        compute_patch_grid(box_aspect * aspect_ratio, patch_count),
    )


def plan_crops(positions: Tensor, weights: Tensor, aspect_ratio: float, patch_count: int) -> Sequence[CropPlan]:
    """Choose up to two crops around the foreground of each keyframe.

    Args:
        positions: Superpixel centroids as (x, y) in normalized coordinates, float32 [K, S, 2].
        weights: Non-negative foreground weights, [K, S].
        aspect_ratio: The frames' width / height.
        patch_count: The approximate number of patches of a keyframe's first crop. A second crop gets half as many.

    Returns:
        Up to two plans, none of them empty.
    """
    box_sets: tuple[dict[int, np.ndarray], ...] = ({}, {})
    for index, (position, weight) in enumerate(zip(positions.cpu().numpy(), weights.cpu().numpy(), strict=True)):
        if (foreground := weight > 0).any():
            for boxes, box in zip(box_sets, _fit_boxes(position[foreground], weight[foreground]), strict=False):
                boxes[index] = box
    plans = [_fit_shared_grid(boxes, aspect_ratio, patch_count >> rank) for rank, boxes in enumerate(box_sets) if boxes]
    return [plan for plan in plans if plan.boxes]
