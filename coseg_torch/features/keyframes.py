"""Selection of the keyframes that the image encoder runs on, and the tracking of superpixels to them."""

from collections.abc import Collection, Sequence
from itertools import groupby, pairwise

import numpy as np
import torch
from torch import Tensor

from coseg_torch.features.motion import SuperpixelFlow
from coseg_torch.features.patch_features import KeyframeAnchors
from coseg_torch.features.superpixel_statistics import Superpixels, normalize_points, sample_labels
from coseg_torch.utils.tensor_ops import gather_per_frame, weighted_mean

_BASELINE_FLOW_FAILURE = 0.08
"""The fraction of a static frame in which the flow is unreliable."""
_KEYFRAMES_PER_FLOW_FAILURE = 1.5
"""Additional keyframes per unit of that fraction above the baseline."""
_KEYFRAMES_PER_ZOOM = 4.0
"""Additional keyframes per unit of relative scale change."""
_CONFIDENCE_DECAY = 0.7
"""Multiplies a trajectory's confidence at each frame, so that the nearer keyframe has more weight."""
_CONFIDENCE_FLOOR = 0.05
"""Added to each step's confidence, so that only a cut ends a trajectory."""


def compute_keyframe_rate(
    superpixels: Superpixels, backward: SuperpixelFlow, interval: float, sensitivity: float
) -> Tensor:
    """Return keyframes per frame [T] in (0, 1]: 1 / `interval`, plus `sensitivity` times flow failure and zoom."""
    area = superpixels.area
    offset = superpixels.centroid - weighted_mean(superpixels.centroid, area[..., None], 1, keepdim=True)
    radial_flow = weighted_mean((offset * backward.displacement).sum(2), area, 1)
    zoom = radial_flow / weighted_mean(offset.square().sum(2), area, 1)
    flow_failure = 1 - weighted_mean(backward.confidence, area, 1)
    excess_failure = (flow_failure - _BASELINE_FLOW_FAILURE).relu()
    change = _KEYFRAMES_PER_FLOW_FAILURE * excess_failure + _KEYFRAMES_PER_ZOOM * zoom.abs()
    return (1 / interval + sensitivity * change * backward.has_target).clamp(max=1)


def select_keyframes(rate: np.ndarray, shot_ids: Sequence[int], required: Collection[int]) -> list[int]:
    """Return ascending keyframe indices: `required`, and more so that `rate` [T] sums to about 1 between any two.

    Every shot gets at least one keyframe.
    """
    keyframes = set(required)
    for _, shot in groupby(range(len(shot_ids)), shot_ids.__getitem__):
        indices = np.array(list(shot))
        cumulative = rate[indices].cumsum() - rate[indices] / 2
        knots = [-0.5, *cumulative[np.isin(indices, list(required))], rate[indices].sum() + 0.5]
        min_interval_count = 2 if len(knots) == 2 else 1
        for low, high in pairwise(knots):
            targets = np.linspace(low, high, max(round(high - low), min_interval_count) + 1)[1:-1]
            keyframes.update(indices[np.abs(cumulative - targets[:, None]).argmin(1)].tolist())
    return sorted(keyframes)


def compute_keyframe_anchors(
    superpixels: Superpixels, backward: SuperpixelFlow, forward: SuperpixelFlow, keyframes: list[int]
) -> KeyframeAnchors:
    """Track every superpixel to the previous and the next of the ascending frame indices `keyframes`."""
    indices, positions, confidences = zip(
        _track_to_keyframe(superpixels, backward, keyframes, -1),
        _track_to_keyframe(superpixels, forward, keyframes, 1),
        strict=True,
    )
    confidence = torch.stack(confidences, 2)
    return KeyframeAnchors(
        keyframe_index=torch.stack(indices, 1),
        position=normalize_points(torch.stack(positions, 2), superpixels.labels),
        weight=confidence / confidence.sum(2, keepdim=True).clamp(min=1e-30),
    )


def _track_to_keyframe(
    superpixels: Superpixels, flow: SuperpixelFlow, keyframes: list[int], direction: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Follow every centroid along `flow` to the nearest keyframe in `direction`, -1 or 1.

    Returns:
        The index into `keyframes` [T], the position there in pixels [T, S, 2], and the trajectory's confidence
        [T, S], which is 0 where the shot ends first.
    """
    frame_count, device = len(superpixels.area), superpixels.area.device
    keyframe_indices, frame = torch.tensor(keyframes, device=device), torch.arange(frame_count, device=device)
    nearest = torch.searchsorted(keyframe_indices, frame, right=direction < 0) - int(direction < 0)
    nearest = nearest.clamp(0, len(keyframes) - 1)
    position, confidence = superpixels.centroid, torch.ones_like(superpixels.area)
    for _ in range(max(stop - start for start, stop in pairwise([-1, *keyframes, frame_count]))):
        is_active = (frame != keyframe_indices[nearest])[:, None]
        label = sample_labels(superpixels.labels[frame], position)
        position = position + gather_per_frame(flow.displacement[frame], label) * is_active[..., None]
        step_confidence = _CONFIDENCE_DECAY * (gather_per_frame(flow.confidence[frame], label) + _CONFIDENCE_FLOOR)
        confidence = torch.where(is_active, confidence * (step_confidence * flow.has_target[frame, None]), confidence)
        frame = (frame + direction * is_active[:, 0]).clamp(0, frame_count - 1)
    return nearest, position, confidence
