"""Saliency cues that need no network: color and motion boundaries separate an object from the frame border."""

from dataclasses import dataclass

import torch
from torch import Tensor

from coseg_torch.features.motion import SuperpixelFlow, combine_speeds, normalize_speed, subtract_camera_motion
from coseg_torch.features.superpixel_statistics import Superpixels, sample_labels, sum_per_superpixel
from coseg_torch.features.superpixels import CELL_SIZE
from coseg_torch.utils.image_ops import warp_by_flow
from coseg_torch.utils.tensor_ops import gather_per_frame, run_in_batches, weighted_mean

_WEAK_EDGE_FRACTION = 0.5
"""This fraction of a frame's mean edge cost is subtracted from every edge, so that texture accumulates no distance."""
_MAX_PATH_LENGTH = 0.8
"""Of a path to the border, as a fraction of the frame's shorter side."""
_CUE_SMOOTHING_RADIUS = 8
"""In frames, along trajectories."""
_VELOCITY_SMOOTHING_RADIUS = 2
"""In frames, along trajectories."""
_TRAJECTORY_COLOR_SCALE = 10.0
"""The CIELAB distance at which one step multiplies a trajectory's weight by 1/e."""
_WARP_ERROR_FRACTION = 0.5
"""Motion counts as far as the error of the camera motion alone exceeds this fraction of the flow's warp error."""
_MIN_SPEED = 0.04
"""In pixels per frame. It is low because verified or averaged motion has less noise than one frame's flow."""


@dataclass(frozen=True)
class BoundaryCues:
    """Per-superpixel cues, each float32 [T, S] and averaged along trajectories."""

    motion_saliency: Tensor
    """In [0, 1]: the normalized speed relative to the camera."""
    motion_enclosure: Tensor
    """In [0, 1]: the normalized geodesic distance to the border in velocity. It is high in a textureless interior."""
    color_distance: Tensor
    """The geodesic distance to the frame border, in CIELAB units."""


def compute_border_distance(superpixels: Superpixels, values: Tensor) -> Tensor:
    """Return the geodesic distance [T, S] to the frame border, with differences of `values` [T, S, C] as edge costs."""
    frame_count, height, width = superpixels.labels.shape

    def compute_batch(batch: slice) -> tuple[Tensor]:
        labels, node_values = superpixels.labels[batch], values[batch]
        neighbors, is_edge = superpixels.neighbors[batch].mT.long(), superpixels.border_length[batch].mT > 0
        cost = (gather_per_frame(node_values, neighbors) - node_values[:, None]).norm(dim=3)
        cost = (cost - _WEAK_EDGE_FRACTION * weighted_mean(cost, is_edge, (1, 2), keepdim=True)).relu()
        border = torch.cat([labels[:, 0], labels[:, -1], labels[:, :, 0], labels[:, :, -1]], 1).long()
        distance, index = torch.full_like(node_values[..., 0], torch.inf).scatter_(1, border, 0), neighbors.flatten(1)
        for _ in range(round(_MAX_PATH_LENGTH * min(height, width) / CELL_SIZE)):
            distance = torch.minimum(distance, distance.gather(1, index).view_as(cost).add_(cost).amin(1))
        return (distance.nan_to_num(posinf=0),)

    return run_in_batches(compute_batch, frame_count, 200 * superpixels.neighbors[0].numel(), values.device)[0]


class _TrajectorySmoother:
    """Averages along each centroid's flow trajectory, which needs no overlap as temporal neighbors do."""

    def __init__(self, superpixels: Superpixels, flows: tuple[SuperpixelFlow, SuperpixelFlow]) -> None:
        color = superpixels.color.flatten(0, 1)
        self._transitions = []
        for flow in flows:
            destination = sample_labels(superpixels.labels[flow.target_index], superpixels.centroid + flow.displacement)
            nodes = (destination + flow.target_index[:, None] * destination.shape[1]).flatten()
            similarity = torch.exp(-(color[nodes] - color).square().sum(1) / _TRAJECTORY_COLOR_SCALE**2)
            weight = similarity.view_as(superpixels.area) * flow.has_target[:, None]
            self._transitions.append((nodes, weight.view(-1, 1)))

    def smooth_values(self, values: Tensor, radius: int) -> Tensor:
        """Average `values` [T, S, ...] over `radius` frames in both directions."""
        rows = values.reshape(values.shape[0] * values.shape[1], -1)
        rows = torch.cat([rows, torch.ones_like(rows[:, :1])], 1)  # the last column accumulates the weight
        total = rows.clone()
        for nodes, weight in self._transitions:
            propagated = rows
            for _ in range(radius):
                propagated = propagated.index_select(0, nodes).mul_(weight)
                total += propagated
        return (total[:, :-1] / total[:, -1:]).view_as(values)


def _compute_photometric_support(
    images: Tensor, superpixels: Superpixels, flow: SuperpixelFlow, residual: Tensor
) -> Tensor:
    """Return how much the `residual` flow reduces the warp error, [T, S] in [0, 1].

    It is 0 on textureless background into which an object's flow has leaked.
    """

    def compute_batch(batch: slice) -> tuple[Tensor]:
        labels, target = superpixels.labels[batch], images[flow.target_index[batch], None, :, :, 1].float()
        camera_flow = gather_per_frame(flow.displacement[batch] - residual[batch], labels)
        error = warp_by_flow(target, camera_flow)[:, 0] - images[batch, :, :, 1]
        return (sum_per_superpixel(labels, error.abs_()[..., None])[..., 0] / superpixels.area[batch].clamp(min=1),)

    camera_error = run_in_batches(compute_batch, len(images), 60 * superpixels.labels[0].numel(), images.device)[0]
    return ((camera_error - _WARP_ERROR_FRACTION * flow.warp_error) / (camera_error + 1)).relu()


def compute_boundary_cues(
    images: Tensor, superpixels: Superpixels, backward: SuperpixelFlow, forward: SuperpixelFlow
) -> tuple[Tensor, BoundaryCues]:
    """Return the residual speed [T, S], verified against the uint8 `images` [T, H, W, 3], and the boundary cues."""
    flows = backward, forward
    residuals = [subtract_camera_motion(superpixels, flow) for flow in flows]
    speeds = [
        residual.norm(dim=2) * flow.pixel_change * _compute_photometric_support(images, superpixels, flow, residual)
        for flow, residual in zip(flows, residuals, strict=True)
    ]
    speed = combine_speeds(speeds, flows)
    has_previous, has_next = (flow.has_target[:, None, None].float() for flow in flows)
    velocity = (has_next * residuals[1] - has_previous * residuals[0]) / (has_previous + has_next).clamp(min=1)
    smoother = _TrajectorySmoother(superpixels, flows)
    motion_distance = compute_border_distance(superpixels, smoother.smooth_values(velocity, _VELOCITY_SMOOTHING_RADIUS))
    cues = [
        normalize_speed(speed, _MIN_SPEED),
        normalize_speed(motion_distance, _MIN_SPEED),
        compute_border_distance(superpixels, superpixels.color),
    ]
    smoothed = smoother.smooth_values(torch.stack(cues, 2), _CUE_SMOOTHING_RADIUS)
    return speed, BoundaryCues(*(cue.contiguous() for cue in smoothed.unbind(2)))
