"""Warping of keyframe masks along the dense optical flow, from both temporal directions."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from coseg_torch.features.motion import DenseFlow
from coseg_torch.utils.image_ops import box_filter, warp_by_flow
from coseg_torch.utils.tensor_ops import run_in_batches, upload_array


@dataclass(frozen=True)
class PropagationConfig:
    error_scale: float = 20.0
    """The color difference from the keyframe, in gray levels, at which a warped pixel's confidence is halved."""


PROPAGATION_CONFIG = PropagationConfig()
_BYTES_PER_PIXEL = 80


@dataclass(frozen=True)
class WarpedMasks:
    """The masks of each frame's previous and next keyframe, warped to it. A keyframe is both of its own."""

    probability: Tensor
    """float32 [2, T, h, w] in [0, 1]."""
    confidence: Tensor
    """float32 [2, T, h, w] in [0, 1]: how well each warp reproduces the frame's colors."""
    weight: Tensor
    """float32 [2, T]: by temporal distance. They sum to 1, and are 0 where the shot ends before a keyframe."""

    def compute_votes(self) -> Tensor:
        """Return float32 [T, h, w] in [-1, 1]: the sign is the side of the boundary, the magnitude the certainty."""
        return (self.weight[..., None, None] * self.confidence * (2 * self.probability - 1)).sum(0)

    def compute_agreement(self) -> Tensor:
        """Return the IoU [T] of the two warps; 0 where there is only one."""
        return compute_batch_iou(*(self.probability > 0.5)) * (self.weight > 0).all(0)


def compute_batch_iou(first: Tensor, second: Tensor) -> Tensor:
    """Return the IoU [...] of bool masks [..., h, w]; 1 where both are empty."""
    return ((first & second).sum((-2, -1)) + 1e-3) / ((first | second).sum((-2, -1)) + 1e-3)


def find_adjacent_keyframes(shot_ids: np.ndarray, keyframes: np.ndarray) -> np.ndarray:
    """Return int64 [2, T]: the previous and the next of the ascending `keyframes` in each frame's shot, or -1."""
    frames = np.arange(len(shot_ids))
    rows = np.stack([np.searchsorted(keyframes, frames, "right") - 1, np.searchsorted(keyframes, frames)])
    adjacent = keyframes[rows.clip(0, len(keyframes) - 1)]
    return np.where((rows >= 0) & (rows < len(keyframes)) & (shot_ids[adjacent] == shot_ids), adjacent, -1)


def _chain_flow(flow: Tensor, distances: np.ndarray, step: int) -> Tensor:
    """Compose `flow` [T, h, w, 2], from each frame t to t + `step`, over `distances` [T] frames."""
    displacement = torch.zeros_like(flow)
    for distance in range(1, distances.max() + 1):
        frames = upload_array(np.flatnonzero(distances == distance), flow.device)
        remainder = warp_by_flow(displacement[frames + step].permute(0, 3, 1, 2), flow[frames])
        displacement[frames] = flow[frames] + remainder.permute(0, 2, 3, 1)
    return displacement


def _warp_from_side(
    flow: DenseFlow, masks: Tensor, sources: np.ndarray, distances: np.ndarray, step: int
) -> tuple[Tensor, Tensor]:
    """Warp each frame's keyframe mask in `masks` [T, h, w], in place, and return them with their confidence.

    The keyframes are the frames `sources` [T], which lie `distances` [T] frames away in the direction `step`.
    """
    confidence, moving = torch.ones_like(masks), np.flatnonzero(distances)
    if not len(moving):
        return masks, confidence
    shift = _chain_flow(flow.forward if step > 0 else flow.backward, distances, step)
    frames, keyframes = (upload_array(array, masks.device) for array in (moving, sources[moving]))
    images = flow.images.permute(0, 3, 1, 2)

    def warp_batch(batch: slice) -> tuple[Tensor, Tensor]:
        rows = frames[batch]
        warped = warp_by_flow(torch.cat([masks[rows, None], images[keyframes[batch]].contiguous()], 1), shift[rows])
        error = box_filter(warped[:, 1:].sub_(images[rows].contiguous()).abs_().mean(1, keepdim=True), 1)
        return warped[:, 0], 1 / (1 + (error[:, 0] / PROPAGATION_CONFIG.error_scale).square())

    item_bytes = _BYTES_PER_PIXEL * masks[0].numel()
    masks[frames], confidence[frames] = run_in_batches(warp_batch, len(moving), item_bytes, masks.device)
    return masks, confidence


def warp_keyframe_masks(flow: DenseFlow, shot_ids: np.ndarray, masks: Mapping[int, Tensor]) -> WarpedMasks:
    """Warp keyframe masks to all T frames.

    Args:
        flow: The frames and their flow, at h×w pixels.
        shot_ids: Integer [T]. A shot without a keyframe gets weights of 0.
        masks: float32 [h, w] in [0, 1], by the keyframe's offset in [0, T).
    """
    keyframes, device = np.array(sorted(masks)), flow.images.device
    stacked, adjacent = torch.stack([masks[t] for t in keyframes]), find_adjacent_keyframes(shot_ids, keyframes)
    distances, sides = np.abs(adjacent - np.arange(len(shot_ids))) * (adjacent >= 0), []
    for sources, distance, step in zip(adjacent, distances, (-1, 1), strict=True):
        rows = upload_array(np.searchsorted(keyframes, sources), device)
        sides.append(_warp_from_side(flow, stacked[rows], sources, distance, step))
    weight = (adjacent >= 0) / distances.clip(min=1)
    probability, confidence = (torch.stack(parts) for parts in zip(*sides, strict=True))
    return WarpedMasks(
        probability, confidence, upload_array((weight / weight.sum(0).clip(min=1e-9)).astype(np.float32), device)
    )
