"""COCO shapes: parse polygons, RLE and boxes, and map them from the stated image to the upright frame."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from pycocotools import mask as rle

from coseg_torch.annotations.mask_reader import MAX_MASK_VALUE, LazyMask, OrientedMask
from coseg_torch.media.arrays import MAX_IMAGE_PIXELS
from coseg_torch.media.source import Size, UnreadableInputError, check_size

FloatBox = tuple[float, float, float, float]  # x, y, width, height
_SHAPE_ERRORS = (KeyError, TypeError, ValueError, OverflowError)
_EXIF_TRANSFORMS = {  # orientation: transpose, then flip x, then flip y
    1: (False, False, False),
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}


@dataclass(frozen=True, eq=False)
class CocoMask(LazyMask):
    """One instance per segmentation: polygons, or compressed or uncompressed RLE."""

    segmentations: tuple[Any, ...]
    size: Size  # of the mask
    stated_size: Size | None = None  # of the image that the coordinates refer to, if it differs

    def read(self) -> np.ndarray:
        for size in (self.size, self.stated_size or self.size):
            check_size(size, MAX_IMAGE_PIXELS)
        values = np.zeros(self.size[::-1], np.uint8)
        for instance_id, segmentation in enumerate(self.segmentations, 1):
            try:
                mask = _decode_segmentation(segmentation, self.stated_size or self.size, self.size)
            except _SHAPE_ERRORS as error:
                raise UnreadableInputError(f"not a valid COCO segmentation ({error})") from None
            values[mask] = min(instance_id, MAX_MASK_VALUE)
        return values


@dataclass(frozen=True)
class CoordinateMap:
    """Maps a data set's coordinates to an upright frame: an EXIF orientation, and a scale along each axis."""

    stated_size: Size
    frame_size: Size
    orientation: int = 1

    def map_mask(self, segmentations: tuple[Any, ...]) -> LazyMask:
        size = self.frame_size[::-1] if _EXIF_TRANSFORMS[self.orientation][0] else self.frame_size
        return OrientedMask(CocoMask(segmentations, size, self.stated_size), self.orientation)

    def map_box(self, corners: np.ndarray) -> FloatBox:
        """Return the axis-aligned box around float [N, 2] points."""
        transpose, *flips = _EXIF_TRANSFORMS[self.orientation]
        points = (corners / self.stated_size)[:, :: -1 if transpose else 1]
        points = np.where(flips, 1 - points, points) * self.frame_size
        x, y, width, height = np.round([*points.min(0), *np.ptp(points, axis=0)], 6).tolist()
        return x, y, width, height


def has_segmentation(annotation: dict[str, Any], stated_size: Size) -> bool:
    """Tools write [], [[]], null, an empty RLE or a degenerate polygon for an annotation that is only a box."""
    segmentation = annotation.get("segmentation")
    return bool(segmentation) and bool(CocoMask((segmentation,), stated_size).read().any())


def get_corners(annotation: dict[str, Any], stated_size: Size) -> np.ndarray | None:
    """Return the corners of the annotation's box as float [4, 2], after its rotation. None if it has no area."""
    box = annotation.get("bbox") or (0, 0, 0, 0)
    try:
        x, y, width, height = map(float, box)
        # CVAT's convention: degrees clockwise about the center. FiftyOne moves attributes to the top level.
        angle = math.radians(float((annotation.get("attributes") or annotation).get("rotation") or 0))
    except (*_SHAPE_ERRORS, AttributeError):
        raise ValueError(f"bbox must be x, y, width and height, and its rotation degrees; got {box!r:.100}") from None
    if not (width and height):
        if not has_segmentation(annotation, stated_size):
            return None
        (x, y, width, height), angle = cv2.boundingRect(CocoMask((annotation["segmentation"],), stated_size).read()), 0
    offsets = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) * (width / 2, height / 2)
    rotation = np.array([(math.cos(angle), math.sin(angle)), (-math.sin(angle), math.cos(angle))])
    return offsets @ rotation + (x + width / 2, y + height / 2)


def _parse_polygons(segmentation: Any) -> list[np.ndarray]:
    """Return float [N, 2] polygons. One polygon may lack the outer list, as flat coordinates or as (x, y) pairs."""
    if all(isinstance(part, int | float) for part in segmentation) or all(
        np.shape(part) == (2,) for part in segmentation
    ):
        segmentation = [segmentation]
    if any(np.size(polygon) % 2 for polygon in segmentation):
        raise ValueError("a polygon has an odd number of coordinates")
    polygons = [np.array(polygon, float).reshape(-1, 2) for polygon in segmentation]
    return [polygon for polygon in polygons if len(polygon) >= 3]


def _decode_segmentation(segmentation: Any, stated_size: Size, size: Size) -> np.ndarray:
    """Return bool [H, W] at `size`. pycocotools does not validate its input, so that is done first."""
    width, height = stated_size
    if isinstance(segmentation, dict):
        if not segmentation.get("counts"):
            return np.zeros(size[::-1], bool)
        if list(segmentation["size"]) != [height, width]:
            raise ValueError("it is {1}×{0} but its image is {2}×{3}".format(*segmentation["size"], *stated_size))
        is_uncompressed = isinstance(segmentation["counts"], list)
        if is_uncompressed and sum(segmentation["counts"]) != width * height:
            raise ValueError("its counts do not add up to the image")
        runs = rle.frPyObjects(segmentation, height, width) if is_uncompressed else segmentation
    else:
        polygons = _parse_polygons(segmentation)
        if not all((abs(polygon) <= 2 * max(stated_size)).all() for polygon in polygons):
            raise ValueError("a polygon lies far outside the image")
        if not polygons:
            return np.zeros(size[::-1], bool)
        scale = np.divide(size, stated_size)
        runs = rle.merge(rle.frPyObjects([(polygon * scale).ravel().tolist() for polygon in polygons], *size[::-1]))
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # from pycocotools' use of NumPy
        mask = rle.decode(runs)
    if np.count_nonzero(mask) != rle.area(runs):
        raise ValueError("its counts do not add up to the image")
    return (mask if mask.shape == size[::-1] else cv2.resize(mask, size, interpolation=cv2.INTER_NEAREST_EXACT)) > 0
