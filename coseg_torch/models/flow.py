"""Optical flow estimators: OpenCV's DIS, and torchvision's RAFT with Lucas-Kanade refinement."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor

from coseg_torch.models.raft import STRIDE, RaftNetwork
from coseg_torch.utils.image_ops import box_filter, warp_by_flow
from coseg_torch.utils.parallel import parallel_map
from coseg_torch.utils.tensor_ops import run_in_batches, upload_array

_DIS_REFINEMENT_STEPS = 1
"""Iterations of DIS's variational refinement. OpenCV's default 5 take longer, and give no better masks."""
_OUTLIER_SCALE = 10.0
"""The photometric error, in gray levels, at which a pixel has half weight."""
_DAMPING = 4.0
"""The squared gradient, in gray levels, that has as much weight as the current flow."""
_WINDOW_RADIUS = 3
"""A larger Lucas-Kanade window reduces noise, and blurs the flow more across edges."""
_REFINEMENT_STEPS = 2
_BYTES_PER_PIXEL = 200
"""RAFT's approximate peak activation memory, for sizing batches."""
_BYTES_PER_CORRELATION = 6
"""One float32 correlation, and its share of the coarser pyramid levels."""


def refine_flow(sources: Tensor, targets: Tensor, flow: Tensor) -> Tensor:
    """Refine flow by robust, damped Lucas-Kanade steps, which leave it unchanged in textureless regions.

    RAFT works at 1/8 resolution, and its subpixel error would hide a slowly moving object.

    Args:
        sources: RGB, uint8 [B, H, W, 3].
        targets: RGB, uint8 [B, H, W, 3].
        flow: The initial (x, y) displacement in pixels, float32 [B, H, W, 2].

    Returns:
        The refined displacement, float32 [B, H, W, 2].
    """
    source, target = (images.float().mean(3)[:, None] for images in (sources, targets))
    dy, dx = torch.gradient(source, dim=(2, 3))
    for _ in range(_REFINEMENT_STEPS):
        error = warp_by_flow(target, flow) - source
        error = error - box_filter(error, _WINDOW_RADIUS)  # for invariance to brightness changes
        u, v = flow.permute(0, 3, 1, 2).split(1, 1)
        right_side = dx * u + dy * v - error
        products = torch.cat([dx * dx, dx * dy, dy * dy, dx * right_side, dy * right_side], 1)
        xx, xy, yy, x, y = box_filter(products / (1 + (error / _OUTLIER_SCALE) ** 2), _WINDOW_RADIUS).split(1, 1)
        xx, yy, x, y = xx + _DAMPING, yy + _DAMPING, x + _DAMPING * u, y + _DAMPING * v
        flow = (torch.cat([yy * x - xy * y, xx * y - xy * x], 1) / (xx * yy - xy * xy)).permute(0, 2, 3, 1)
    return flow


class DisFlowEstimator:
    """A `FlowEstimator`: dense inverse search on the CPU, one pair per core."""

    def __call__(self, images: Tensor, sources: Sequence[int], targets: Sequence[int]) -> Tensor:
        gray = [cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in images.cpu().numpy()]
        flow = np.empty((len(sources), *images.shape[1:3], 2), np.float32)

        def estimate_pair(index: int) -> None:
            dis = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
            dis.setFinestScale(1)
            dis.setVariationalRefinementIterations(_DIS_REFINEMENT_STEPS)
            flow[index] = dis.calc(gray[sources[index]], gray[targets[index]], None)  # type: ignore[call-overload]

        list(parallel_map(estimate_pair, range(len(sources))))
        return upload_array(flow, images.device)


class RaftFlowEstimator:
    """A `FlowEstimator`: RAFT-small or RAFT-large from `directory`/model.safetensors, followed by `refine_flow`."""

    def __init__(self, directory: Path, device: torch.device, large: bool = False) -> None:
        self.network = RaftNetwork(directory, device, large)

    def __call__(self, images: Tensor, sources: Sequence[int], targets: Sequence[int]) -> Tensor:
        (_, height, width, _), device, network = images.shape, images.device, self.network
        if not len(sources):
            return torch.zeros(0, height, width, 2, device=device)
        used_indices, inverse = np.unique([*sources, *targets], return_inverse=True)
        images, pairs = images[upload_array(used_indices, device)], upload_array(inverse.reshape(2, -1), device)
        image_bytes = _BYTES_PER_PIXEL * height * width
        features, context = run_in_batches(
            lambda batch: network.encode(images[batch]), len(images), image_bytes, device
        )

        def estimate_batch(batch: slice) -> tuple[Tensor]:
            source, target = pairs[:, batch]
            flow = network.predict_flow(features[source], features[target], context[source])
            return (refine_flow(images[source], images[target], flow[..., :height, :width].permute(0, 2, 3, 1)),)

        volume_bytes = _BYTES_PER_CORRELATION * (height * width // STRIDE**2) ** 2
        return run_in_batches(estimate_batch, len(sources), image_bytes + volume_bytes, device)[0]
