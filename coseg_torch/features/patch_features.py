"""Patch descriptors on keyframes, and their interpolation to the superpixels of every frame."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from coseg_torch.models.protocols import ImageEncoder
from coseg_torch.utils.tensor_ops import upload_array

Box = tuple[float, float, float, float]
"""(left, top, right, bottom) in normalized coordinates."""
Grid = tuple[int, int]
"""(rows, columns) of patches."""
FULL_FRAME_BOX: Box = (0, 0, 1, 1)

_QUANTIZATION_STEPS = 6
"""int8 steps per RMS descriptor component. The rounding changes a cosine by about 0.001."""
_EDGE_FADE_SLOPE = 10
"""A crop's weight rises from 0 at its edge to full over the reciprocal of this, as a fraction of the crop's size."""
_MAX_MAGNIFICATION = 16
"""A crop's weight is the frame's area divided by the crop's, up to this."""


@dataclass(frozen=True)
class PatchFeatureMap:
    """A grid of patch descriptors over one box in each of K keyframes."""

    tokens: Tensor
    """int8 [K, rows, columns, C]: the output of `quantize_features`."""
    objectness: Tensor
    """float32 [K, rows, columns], with a mean of 1 per keyframe."""
    box: Tensor
    """float32 [K, 4]: a `Box` per keyframe. An empty box marks a keyframe that this map does not cover."""

    @property
    def grid(self) -> Grid:
        return self.tokens.shape[1], self.tokens.shape[2]

    def get_descriptors(self) -> Tensor:
        """Return the L2-normalized descriptors, float32 [K · rows · columns, C]."""
        return F.normalize(self.tokens.flatten(0, 2).float(), dim=1)

    def compute_bilinear_taps(self, keyframe_index: Tensor, position: Tensor) -> tuple[Tensor, Tensor]:
        """Find the four patches around each position, and their interpolation weights.

        Args:
            keyframe_index: The keyframe to sample for each frame, in [0, K), integer [T].
            position: (x, y) in that keyframe in normalized coordinates, float32 [T, S, 2].

        Returns:
            Row indices into `get_descriptors()`, int32 [T, S, 4], and non-negative weights, float32 [T, S, 4]. The
            weights grow with the box's magnification, and fade to 0 at each box edge that lies inside the frame.
        """
        _, rows, columns = self.objectness.shape
        low, high = self.box[keyframe_index, None].chunk(2, dim=2)
        size = (high - low).clamp(min=1e-6)
        relative = (position.clamp(0, 1) - low) / size
        edge_distance = torch.minimum(torch.where(low > 0, relative, 1), torch.where(high < 1, 1 - relative, 1)).amin(2)
        box_weight = (edge_distance * _EDGE_FADE_SLOPE).clamp(0, 1) / size.prod(2).clamp(min=1 / _MAX_MAGNIFICATION)
        x = (relative[..., 0] * columns - 0.5).clamp(0, columns - 1.001)
        y = (relative[..., 1] * rows - 0.5).clamp(0, rows - 1.001)
        corner = (keyframe_index[:, None].int() * rows + y.int()) * columns + x.int()
        x, y = x.frac(), y.frac()
        index = torch.stack([corner, corner + 1, corner + columns, corner + columns + 1], 2)
        return index, torch.stack([(1 - x) * (1 - y), x * (1 - y), (1 - x) * y, x * y], 2) * box_weight[..., None]


def quantize_features(descriptors: Tensor) -> Tensor:
    """Quantize L2-normalized float `descriptors` [..., C] to int8 [..., C] in [-127, 127]."""
    return (descriptors * (_QUANTIZATION_STEPS * descriptors.shape[-1] ** 0.5)).round().clamp(-127, 127).char()


def compute_patch_grid(aspect_ratio: float, patch_count: int) -> Grid:
    """Return a grid of about `patch_count` square patches for an image whose width / height is `aspect_ratio`."""
    rows = min(max(4, round(math.sqrt(patch_count / aspect_ratio))), patch_count // 4)
    return rows, round(patch_count / rows)


def box_to_slices(box: Box, width: int, height: int) -> tuple[slice, slice]:
    """Return the pixel rows and columns that `box` covers, rounded outward so that a non-empty box keeps a pixel."""
    left, top, right, bottom = box
    return slice(int(top * height), math.ceil(bottom * height)), slice(int(left * width), math.ceil(right * width))


def crop_image(image: np.ndarray, box: Box) -> np.ndarray:
    """Return the region `box` of `image` [H, W, ...] as a contiguous array."""
    return np.ascontiguousarray(image[box_to_slices(box, image.shape[1], image.shape[0])])


def encode_boxes(
    frames: Sequence[np.ndarray], boxes: Sequence[Box], grid: Grid, encoder: ImageEncoder, device: torch.device
) -> PatchFeatureMap:
    """Encode one box of each frame.

    Args:
        frames: K RGB images, each uint8 [H, W, 3], of any sizes.
        boxes: K boxes.
        grid: Each box is resized to this many patches.
        encoder: Computes the descriptors and the objectness.
        device: The device of `encoder` and of the result.
    """
    width, height = grid[1] * encoder.patch_size, grid[0] * encoder.patch_size
    images = []
    for frame, box in zip(frames, boxes, strict=True):
        crop = frame[box_to_slices(box, frame.shape[1], frame.shape[0])]
        interpolation = cv2.INTER_AREA if len(crop) > height else cv2.INTER_CUBIC
        images.append(cv2.resize(crop, (width, height), interpolation=interpolation))
    descriptors, objectness = encoder(upload_array(np.stack(images), device))
    return PatchFeatureMap(
        quantize_features(descriptors).unflatten(1, grid),
        (objectness * objectness.shape[1]).unflatten(1, grid),
        upload_array(np.array(boxes, np.float32), device),
    )


@dataclass(frozen=True)
class KeyframeAnchors:
    """The position of each superpixel in the previous and the next keyframe."""

    keyframe_index: Tensor
    """int64 [T, 2], in [0, K)."""
    position: Tensor
    """float32 [T, S, 2, 2]: for each of the two keyframes, (x, y) in normalized coordinates."""
    weight: Tensor
    """float32 [T, S, 2]: the weights of the two keyframes, which sum to 1."""


class SuperpixelDescriptors:
    """Superpixel descriptors, stored as N patch descriptors and a sparse interpolation matrix.

    Values are computed per patch and then passed to `interpolate_patches`, so no [T, S, C] tensor is materialized.
    """

    def __init__(self, feature_maps: Sequence[PatchFeatureMap], anchors: KeyframeAnchors) -> None:
        self.patches = torch.cat([feature_map.get_descriptors() for feature_map in feature_maps])
        """L2-normalized, float32 [N, C]."""
        indices, weights, offset = [], [], 0
        for feature_map in feature_maps:
            for direction in range(anchors.keyframe_index.shape[1]):
                index, weight = feature_map.compute_bilinear_taps(
                    anchors.keyframe_index[:, direction], anchors.position[:, :, direction]
                )
                indices.append(index + offset)
                weights.append(weight * anchors.weight[:, :, direction, None])
            offset += feature_map.objectness.numel()
        self.index = torch.cat(indices, 2)
        """Rows of `patches`, int32 [T, S, num_taps]."""
        self.weight = F.normalize(torch.cat(weights, 2), p=1, dim=2)
        """float32 [T, S, num_taps], summing to 1 over the taps."""

    def interpolate_patches(self, values: Tensor, indices: Tensor | None = None) -> Tensor:
        """Interpolate per-patch values at superpixels.

        Args:
            values: float32 [N, F].
            indices: Flat superpixel indices in [0, T · S), of any shape. None selects all superpixels.

        Returns:
            float32 [*indices.shape, F], or [T, S, F] without `indices`.
        """
        index, weight = self.index.flatten(0, 1), self.weight.flatten(0, 1)
        if indices is not None:
            index, weight = index[indices.flatten()], weight[indices.flatten()]
        interpolated = F.embedding_bag(index, values.contiguous(), per_sample_weights=weight, mode="sum")
        return interpolated.unflatten(0, self.index.shape[:2] if indices is None else indices.shape)

    def accumulate_to_patches(self, values: Tensor) -> Tensor:
        """Apply the transpose of `interpolate_patches`: sum float32 `values` [T, S] into the patches, [N]."""
        weighted = (self.weight * values[..., None]).flatten(1)
        sums = weighted.new_zeros(len(weighted), len(self.patches))
        return sums.scatter_add_(1, self.index.flatten(1).long(), weighted).sum(0)
