"""Splits a frame's mask into annotations, one for each separate object."""

from typing import NamedTuple

import cv2
import numpy as np

from coseg_torch.media.source import Box, Size
from coseg_torch.results.exports.frames import ExportFrame
from coseg_torch.results.records import compute_box_iou, get_bounding_box, get_enclosing_box

# Gaps are in units of the square root of the larger object's area, and areas are fractions of that area.
_MAX_GAP = 0.4  # between two components of one object, such as the two sides of an occluder
_MAX_FRAGMENT_GAP = 0.9  # the same for a fragment, and for components that the tracker assigned to one instance
_MAX_FRAGMENT_AREA = 0.15
_MAX_NOISE_AREA = 0.02  # a smaller component that is near no object is dropped
_CONTOUR_SAMPLES = 64  # points per component at which gaps are measured


class Instance(NamedTuple):
    """One annotation of one frame."""

    category: str
    track: int
    score: float
    box: Box
    crop: np.ndarray  # the mask inside `box`, bool [height, width]

    @property
    def window(self) -> tuple[slice, slice]:
        x, y, width, height = self.box
        return slice(y, y + height), slice(x, x + width)


def list_instances(frame: ExportFrame, split_objects: bool, is_tracked: bool) -> list[Instance]:
    """List a frame's annotations.

    Args:
        frame: The frame. A correction may draw one object in several values.
        split_objects: Whether components that lie far apart become separate annotations.
        is_tracked: Whether the run separated instances, so that only a wider gap splits an object.
    """
    instances, values = [], frame.read_values() if frame.objects else np.zeros(0)
    for category, track in dict.fromkeys((item.category, item.track) for item in frame.objects):
        parts = [item for item in frame.objects if (item.category, item.track) == (category, track)]
        x, y, width, height = box = get_enclosing_box([item.box for item in parts])
        window = values[y : y + height, x : x + width]
        crop = window == parts[0].value if len(parts) == 1 else np.isin(window, [item.value for item in parts])
        whole = Instance(category, track, min(item.score for item in parts), box, crop)
        groups = _group_components(crop, _MAX_FRAGMENT_GAP if is_tracked else _MAX_GAP) if split_objects else [crop]
        for group in groups:
            left, top, width, height = get_bounding_box(group)
            group_crop = np.ascontiguousarray(group[top : top + height, left : left + width])
            instances.append(whole._replace(box=(x + left, y + top, width, height), crop=group_crop))
    return instances


def rasterize_instances(instances: list[Instance], numbers: list[int], size: Size) -> np.ndarray:
    """Draw each instance with its number, up to 255, on a uint8 [H, W] mask of `size`."""
    values = np.zeros(size[::-1], np.uint8)
    for instance, number in zip(instances, numbers, strict=True):
        values[instance.window] += instance.crop * np.uint8(min(number, 255))  # instances are disjoint
    return values


def _group_components(mask: np.ndarray, max_gap: float) -> list[np.ndarray]:
    """Return a bool mask for each object, largest first. Each grows from its largest connected component."""
    contours = cv2.findContours(mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0]
    if len(contours) == 1:
        return [mask]
    areas = np.array([cv2.contourArea(contour) + len(contour) / 2 + 1 for contour in contours])  # holes included
    samples = [contour[:: 1 + len(contour) // _CONTOUR_SAMPLES, 0].astype(np.float32) for contour in contours]
    points, starts = np.concatenate(samples), np.cumsum([0, *map(len, samples[:-1])])
    groups, is_unassigned = list[list[np.ndarray]](), np.ones(len(contours), bool)
    for anchor in np.argsort(-areas, kind="stable").tolist():
        if not is_unassigned[anchor] or areas[anchor] < _MAX_NOISE_AREA * areas.max():
            continue
        is_fragment = areas < _MAX_FRAGMENT_AREA * areas[anchor]
        limits = np.sqrt(areas[anchor]) * np.where(is_fragment, _MAX_FRAGMENT_GAP, max_gap)
        members, is_unassigned[anchor] = [anchor], False
        for member in members:  # grows while it is traversed
            # A fragment does not extend the object's reach, or a trail of noise would connect two objects.
            if not is_fragment[member] and is_unassigned.any():
                distances = cv2.batchDistance(points, samples[member], cv2.CV_32F, K=1)[0][:, 0]
                is_near = is_unassigned & (np.minimum.reduceat(distances, starts) <= limits)
                members += np.flatnonzero(is_near).tolist()
                is_unassigned &= ~is_near
        group = [contours[member] for member in members]
        # Parts whose boxes overlap are not far apart, as when foliage breaks an object into fragments.
        box = cv2.boundingRect(np.concatenate(group))
        overlapping = (other for other in groups if compute_box_iou(box, cv2.boundingRect(np.concatenate(other))))
        if earlier_group := next(overlapping, None):
            earlier_group += group
        else:
            groups.append(group)
    if len(groups[0]) == len(contours):
        return [mask]
    canvases = (cv2.drawContours(np.zeros(mask.shape, np.uint8), group, -1, (1,), cv2.FILLED) for group in groups)
    return [canvas.view(bool) & mask for canvas in canvases]
