"""Pixel operations behind clicks and strokes.

`values` is a uint8 [H, W] mask with one value for each instance, and `region` is a bool [H, W] mask.
"""

import zlib
from collections.abc import Sequence

import cv2
import numpy as np

from coseg_torch.annotations.mask_reader import MAX_MASK_VALUE

SAME_INSTANCE_OVERLAP = 0.1
"""A region with more than this fraction of its area on an instance extends that instance."""

_SUBPIXEL_BITS = 4

CompressedMask = tuple[bytes, tuple[int, ...]]  # zlib data and shape


def find_overlapping_instance(
    values: np.ndarray, region: np.ndarray, min_overlap: float = SAME_INSTANCE_OVERLAP
) -> int:
    """Return the value that covers most of `region`, or 0 if it covers no more than the fraction `min_overlap`."""
    areas = np.bincount(values[region], minlength=2)
    best = int(areas[1:].argmax()) + 1
    return best if areas[best] > min_overlap * areas.sum() else 0


def find_unused_value(values: np.ndarray) -> int:
    unused = np.flatnonzero(np.bincount(values.ravel(), minlength=MAX_MASK_VALUE + 1)[1:] == 0)
    return int(unused[0]) + 1 if len(unused) else MAX_MASK_VALUE


def add_object(values: np.ndarray, region: np.ndarray, separate: bool = False) -> np.ndarray:
    """Add `region` to the instance that it overlaps, or as a new one. With `separate` it is new, and covers others."""
    value = (0 if separate else find_overlapping_instance(values, region)) or find_unused_value(values)
    return np.where(region if separate else region & (values == 0), np.uint8(value), values)


def remove_instances(values: np.ndarray, region: np.ndarray) -> np.ndarray:
    """Remove `region`, and the rest of each instance that lies mostly inside it."""
    areas, covered = (np.bincount(part, minlength=MAX_MASK_VALUE + 1) for part in (values.ravel(), values[region]))
    return values * ((2 * covered <= areas)[values] & ~region)


def compress_mask(values: np.ndarray) -> CompressedMask:
    return zlib.compress(np.ascontiguousarray(values, np.uint8).data, 1), values.shape


def decompress_mask(compressed: CompressedMask) -> np.ndarray:
    """Return a read-only array."""
    return np.frombuffer(zlib.decompress(compressed[0]), np.uint8).reshape(compressed[1])


def rasterize_stroke(shape: tuple[int, ...], points: Sequence[Sequence[float]], radius: float) -> np.ndarray:
    """Return the region that a round brush covers along `points`, whose origin is the top left pixel's corner."""
    canvas = np.zeros(shape, np.uint8)
    centers = np.round((np.array([*points, points[-1]]) - 0.5) * 2**_SUBPIXEL_BITS).astype(np.int32)
    cv2.polylines(canvas, [centers], False, 1, max(1, round(2 * radius)), shift=_SUBPIXEL_BITS)
    return canvas.view(bool)


def add_stroke(values: np.ndarray, region: np.ndarray, instances: bool) -> np.ndarray:
    """Extend the instance that `region` touches. If it touches none, it starts a new one when `instances` is set."""
    fallback = find_unused_value(values) if instances else int(values.max()) or 1
    return np.where(region & (values == 0), np.uint8(find_overlapping_instance(values, region, 0) or fallback), values)
