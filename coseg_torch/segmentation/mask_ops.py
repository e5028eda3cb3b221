"""Geometry of pixel masks on the host: regions, connected components and interior points."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from coseg_torch.media.source import Size

_MIN_COMPONENT_RATIO = 0.005
"""A connected component with less than this fraction of the largest one's area is noise."""
_POINT_SPACING = 0.27
"""Beyond this fraction of the image's side from other points, only a point's depth inside the mask counts."""


class Region(NamedTuple):
    """A rectangle of whole pixels. `right` and `bottom` are exclusive."""

    left: int
    top: int
    right: int
    bottom: int

    @staticmethod
    def from_mask(mask: np.ndarray) -> "Region":
        """Return the bounding box of `mask`, bool [H, W]."""
        x, y, width, height = cv2.boundingRect(np.ascontiguousarray(mask).view(np.uint8))
        return Region(x, y, x + width, y + height)

    @property
    def size(self) -> Size:
        return self.right - self.left, self.bottom - self.top

    @property
    def area(self) -> int:
        return math.prod(self.size)

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    def __or__(self, other: "Region") -> "Region":
        return Region(*np.minimum(self, other)[:2].tolist(), *np.maximum(self, other)[2:].tolist())

    def rescale_from(self, source_size: Size, target_size: Size) -> "Region":
        """Map this region of an image of `source_size` to the same image at `target_size`, rounding outward."""
        corners = np.reshape(self, (2, 2)) * target_size / source_size
        return Region(*np.floor(corners[0]).astype(int).tolist(), *np.ceil(corners[1]).astype(int).tolist())

    def resize_within(self, size: np.ndarray, image_size: Size) -> "Region":
        """Return a region of `size` (width, height) with the same center, shifted and clipped to fit the image."""
        size = np.minimum(np.ceil(size), image_size)
        corner = (np.reshape(self, (2, 2)).mean(0) - size / 2).round().clip(0, image_size - size)
        return Region(*np.concatenate([corner, corner + size]).astype(int).tolist())


def count_pixels(mask: np.ndarray) -> int:
    return int(np.count_nonzero(mask))


def compute_iou(first: np.ndarray, second: np.ndarray) -> float:
    """Return the intersection over union of two bool masks, or 0 if both are empty."""
    return count_pixels(first & second) / max(1, count_pixels(first | second))


def compute_containment(mask: np.ndarray, container: np.ndarray) -> float:
    """Return the fraction of the bool `mask` that lies in `container`, or 0 if it is empty."""
    return count_pixels(mask & container) / max(1, count_pixels(mask))


def resize_mask(mask: np.ndarray, size: Size) -> np.ndarray:
    """Return the fraction, float32, of each pixel at `size` (width, height) that the bool `mask` covers."""
    interpolation = cv2.INTER_AREA if size[0] < mask.shape[1] else cv2.INTER_LINEAR
    return cv2.resize(mask.astype(np.float32), size, interpolation=interpolation)


def dilate_mask(mask: np.ndarray, radius: int) -> np.ndarray:
    """Dilate the bool `mask` by a square of side 2 · `radius` + 1."""
    return cv2.dilate(mask.astype(np.uint8), np.ones((2 * radius + 1,) * 2, np.uint8)).view(bool)


def open_mask(mask: np.ndarray, radius: int) -> np.ndarray:
    """Remove the parts of the bool `mask` that are thinner than 2 · `radius` + 1."""
    return dilate_mask(~dilate_mask(~mask, radius), radius)


def find_components(mask: np.ndarray, max_count: int) -> list[np.ndarray]:
    """Return the `max_count` largest connected components of the bool `mask`, largest first."""
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(mask.astype(np.uint8))
    return [labels == 1 + index for index in np.argsort(-statistics[1:, cv2.CC_STAT_AREA], kind="stable")[:max_count]]


def select_components(mask: np.ndarray, markers: np.ndarray) -> np.ndarray:
    """Return the connected components of `mask` that intersect `markers`. All are bool [H, W]."""
    count, labels = cv2.connectedComponents(mask.astype(np.uint8))
    is_selected = np.zeros(count, bool)
    is_selected.put(labels[mask & markers], True)
    return is_selected.take(np.asarray(labels, np.int32))


def remove_small_components(mask: np.ndarray) -> np.ndarray:
    """Remove, in place, the connected components of `mask`, bool [H, W], that are tiny relative to the largest."""
    crop = mask[Region.from_mask(mask).slices]
    if crop.size:
        count, labels, statistics, _ = cv2.connectedComponentsWithStats(crop.astype(np.uint8))
        if count > 2:
            areas = statistics[:, cv2.CC_STAT_AREA]
            crop &= (areas >= _MIN_COMPONENT_RATIO * areas[1:].max())[labels]
    return mask


def find_interior_points(mask: np.ndarray, count: int) -> np.ndarray:
    """Return `count` points deep inside the bool `mask` and far apart, as (x, y) fractions of it, [count, 2]."""
    depth = cv2.distanceTransform(np.pad(mask, 1).view(np.uint8), cv2.DIST_L2, 3)[1:-1, 1:-1]
    pixels = np.argwhere(mask)
    depths, spacing, points = depth[mask], np.full(len(pixels), _POINT_SPACING * max(mask.shape)), []
    for _ in range(count):
        points.append(pixels[(depths * (spacing + 1e-3)).argmax()])
        spacing = np.minimum(spacing, np.linalg.norm(pixels - points[-1], axis=1))
    return ((np.array(points) + 0.5) / mask.shape)[:, ::-1]


def fill_nearest_ids(ids: np.ndarray) -> np.ndarray:
    """Replace each 0 of the integer image `ids` [H, W] by the nearest positive id. There must be one."""
    _, nearest = cv2.distanceTransformWithLabels(
        (ids == 0).view(np.uint8), cv2.DIST_L2, 3, labelType=cv2.DIST_LABEL_PIXEL
    )
    return np.append(0, ids[ids > 0]).astype(np.int32)[nearest]


def resize_object_ids(object_ids: np.ndarray, size: Size) -> np.ndarray:
    """Resize integer `object_ids` [H, W], 0 for background, to int32 at `size`, with a smooth outer boundary."""
    mask = (resize_mask(object_ids > 0, size) > 0.5).astype(np.int32)
    if object_ids.max() < 2:
        return mask
    return mask * cv2.resize(fill_nearest_ids(object_ids), size, interpolation=cv2.INTER_NEAREST_EXACT)
