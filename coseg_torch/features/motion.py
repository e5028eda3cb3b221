"""Superpixel motion: mean flow, temporal neighbors and camera motion compensation."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from coseg_torch.features.superpixel_statistics import Superpixels, sample_labels, sum_per_superpixel
from coseg_torch.models.protocols import FlowEstimator
from coseg_torch.utils.image_ops import make_pixel_grid, warp_by_flow
from coseg_torch.utils.tensor_ops import gather_per_frame, run_in_batches, topk_mean

_CONFIDENCE_ERROR_SCALE = 25
"""The photometric error, in gray levels, at which the flow's confidence is 1/e."""
_CAMERA_FIT_ITERATIONS = 5
_CAMERA_CONFIDENCE_FLOOR = 0.01
"""Added to the confidence in the camera fit, which then has data even if no flow is reliable."""
_CAMERA_CENTER_OFFSET = 0.2
"""The camera fit weights a superpixel by (this + its distance from the center)², since objects tend to be central."""
_MIN_RESIDUAL_SCALE = 0.05
"""In pixels: added to the median residual to give the scale of the robust loss."""
_NOISE_MEDIAN_MULTIPLE = 2.0
"""Speeds up to this multiple of the frame's median speed are noise."""
_PEAK_FRACTION = 0.01
"""A frame's peak speed is the mean of this fraction of its fastest superpixels."""
_SATURATION_FRACTION = 0.5
"""The normalized speed saturates at this fraction of the peak."""


@dataclass(frozen=True)
class DenseFlow:
    """The optical flow between the adjacent frames of a clip. It is 0 across a cut."""

    images: Tensor
    """RGB, uint8 [T, h, w, 3]."""
    backward: Tensor
    forward: Tensor
    """float32 [T, h, w, 2]: the (x, y) displacement to the previous and to the next frame, in pixels."""

    def subsample_pixels(self, stride: int) -> "DenseFlow":
        index = slice(None), slice(stride // 2, None, stride), slice(stride // 2, None, stride)
        return DenseFlow(self.images[index], self.backward[index] / stride, self.forward[index] / stride)


@dataclass(frozen=True)
class SuperpixelFlow:
    """The flow of each superpixel to the adjacent frame, in one temporal direction."""

    target_index: Tensor
    """int64 [T]: the adjacent frame, in [0, T)."""
    has_target: Tensor
    """bool [T]: whether the adjacent frame exists and is in the same shot."""
    displacement: Tensor
    """float32 [T, S, 2]: the mean (x, y) flow, in pixels."""
    warp_error: Tensor
    """float32 [T, S]: the mean photometric error after warping, in gray levels."""
    confidence: Tensor
    """float32 [T, S] in [0, 1]: falls with `warp_error`, and is 0 where the flow leaves the frame or the shot."""
    pixel_change: Tensor
    """float32 [T, S] in [0, 1]: near 0 where the pixels are static regardless of the flow, as in a watermark."""
    temporal_neighbor: Tensor
    """int16 [T, S]: the corresponding superpixel in the adjacent frame, or -1."""


def find_temporal_neighbors(labels: Tensor, target_labels: Tensor, flow: Tensor, area: Tensor) -> Tensor:
    """Sec. 3.1: return the superpixel [T, S] of `target_labels` that receives over half of the pixels, or -1."""
    destinations = make_pixel_grid(labels.shape[1], labels.shape[2], labels.device) + flow
    destination_labels = sample_labels(target_labels, destinations)
    candidate = sample_labels(target_labels, sum_per_superpixel(labels, destinations) / area[..., None].clamp(min=1))
    in_candidate = destination_labels == gather_per_frame(candidate, labels)
    overlap = sum_per_superpixel(labels, in_candidate[..., None])[..., 0]
    return torch.where(2 * overlap > area, candidate, -1)


def _list_adjacent_frames(frame_count: int) -> tuple[list[int], list[int]]:
    """Return each frame's previous and next frame. The first and the last stand in for their missing neighbor."""
    return [0, *range(frame_count - 1)], [*range(1, frame_count), frame_count - 1]


def compute_dense_flow(images: Tensor, estimator: FlowEstimator, shot_ids: Sequence[int]) -> DenseFlow:
    """Estimate the flow of uint8 `images` [T, H, W, 3] in both temporal directions, between equal `shot_ids`."""
    earlier = [t for t in range(len(images) - 1) if shot_ids[t] == shot_ids[t + 1]]
    later, flow = [t + 1 for t in earlier], torch.zeros(2, *images.shape[:3], 2, device=images.device)
    if earlier:
        flow[0, later], flow[1, earlier] = estimator(images, later + earlier, earlier + later).chunk(2)
    return DenseFlow(images, *flow)


def compute_superpixel_flow(
    flow: DenseFlow, superpixels: Superpixels, shot_ids: list[int]
) -> tuple[SuperpixelFlow, SuperpixelFlow]:
    """Return the backward and the forward `flow` of the superpixels."""
    previous_indices, next_indices = _list_adjacent_frames(len(shot_ids))
    return (
        _pool_flow(flow.images, superpixels, shot_ids, previous_indices, flow.backward),
        _pool_flow(flow.images, superpixels, shot_ids, next_indices, flow.forward),
    )


def _pool_flow(
    images: Tensor, superpixels: Superpixels, shot_ids: list[int], targets: list[int], flow: Tensor
) -> SuperpixelFlow:
    """Pool the dense `flow` [T, H, W, 2], from each frame t to frame `targets[t]`, over the superpixels."""
    frame_count, height, width, _ = images.shape
    device = images.device
    has_target = torch.tensor([u != t and shot_ids[u] == shot_ids[t] for t, u in enumerate(targets)], device=device)
    target_index = torch.tensor(targets, device=device)
    size = torch.tensor([width, height], device=device)

    def pool_batch(batch: slice) -> tuple[Tensor, ...]:
        labels, area, field = superpixels.labels[batch], superpixels.area[batch], flow[batch]
        source, target = images[batch][..., 1].float(), images[target_index[batch]][..., 1].float()
        warped = warp_by_flow(target[:, None], field)
        errors = torch.stack([warped[:, 0] - source, target - source], -1).abs_()
        scale = 1 / area[..., None].clamp(min=1)
        neighbor = find_temporal_neighbors(labels, superpixels.labels[target_index[batch]], field, area)
        return sum_per_superpixel(labels, field) * scale, sum_per_superpixel(labels, errors) * scale, neighbor

    displacement, errors, neighbor = run_in_batches(pool_batch, frame_count, 100 * height * width, device)
    warp_error, frame_difference = errors.unbind(2)
    destination = superpixels.centroid + displacement
    is_valid = ((destination >= -0.5) & (destination <= size - 0.5)).all(2) & has_target[:, None]
    return SuperpixelFlow(
        target_index=target_index,
        has_target=has_target,
        displacement=displacement,
        warp_error=warp_error,
        confidence=torch.exp(-((warp_error / _CONFIDENCE_ERROR_SCALE) ** 2)) * is_valid,
        pixel_change=(frame_difference / (warp_error + 1)).clamp(max=1),
        temporal_neighbor=torch.where(is_valid, neighbor, -1),
    )


def subtract_camera_motion(superpixels: Superpixels, flow: SuperpixelFlow) -> Tensor:
    """Return the residual [T, S, 2] of a quadratic camera model, fitted by iteratively reweighted least squares."""
    x, y = (superpixels.get_normalized_centroid() * 2 - 1).unbind(2)
    basis = torch.stack([torch.ones_like(x), x, y, x * x, x * y, y * y], 2)
    periphery = (_CAMERA_CENTER_OFFSET + torch.maximum(x.abs(), y.abs())) ** 2
    base_weight = superpixels.area * (flow.confidence + _CAMERA_CONFIDENCE_FLOOR) * periphery
    residual = flow.displacement - flow.displacement.median(1, keepdim=True).values
    for _ in range(_CAMERA_FIT_ITERATIONS):
        magnitude = residual.norm(dim=2)
        scale = magnitude.median(1, keepdim=True).values + _MIN_RESIDUAL_SCALE
        weighted_basis = basis * (base_weight / (1 + (magnitude / scale) ** 2) ** 2)[..., None]
        normal_matrix = weighted_basis.mT @ basis + torch.eye(6, device=x.device)
        coefficients = torch.linalg.solve_ex(normal_matrix, weighted_basis.mT @ flow.displacement)[0]
        residual = flow.displacement - basis @ coefficients
    return residual


def combine_speeds(speeds: Sequence[Tensor], flows: Sequence[SuperpixelFlow]) -> Tensor:
    """Return the minimum of the backward and forward `speeds` [T, S] that exist, which removes occlusion halos."""
    masked = [
        torch.where(flow.has_target[:, None], speed, torch.inf) for speed, flow in zip(speeds, flows, strict=True)
    ]
    return torch.minimum(*masked).nan_to_num(posinf=0)


def compute_residual_speed(superpixels: Superpixels, backward: SuperpixelFlow, forward: SuperpixelFlow) -> Tensor:
    """Return each superpixel's speed [T, S] after camera motion compensation, in pixels per frame."""
    flows = backward, forward
    speeds = [subtract_camera_motion(superpixels, flow).norm(dim=2) * flow.pixel_change for flow in flows]
    return combine_speeds(speeds, flows)


def normalize_speed(speed: Tensor, min_speed: float) -> Tensor:
    """Scale the excess of `speed` [T, S] over its frame's noise to [0, 1]. Reaching 1 takes more than `min_speed`."""
    excess = (speed - _NOISE_MEDIAN_MULTIPLE * speed.median(1, keepdim=True).values).relu()
    peak = topk_mean(excess, round(_PEAK_FRACTION * excess.shape[1]))
    return (excess / (_SATURATION_FRACTION * peak + min_speed)).clamp(max=1)
