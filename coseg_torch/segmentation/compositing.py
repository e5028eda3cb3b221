"""Compositing of the categories' masks into one track map per frame, and its conversion to an 8-bit mask."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from coseg_torch.annotations import Label
from coseg_torch.annotations.mask_reader import MAX_MASK_VALUE
from coseg_torch.errors import InputError
from coseg_torch.media import Frame
from coseg_torch.media.source import Box
from coseg_torch.segmentation.mask_ops import compute_iou, find_interior_points

_MIN_DUPLICATE_IOU = 0.6
"""Two categories' masks with this IoU show one object, which the category with the higher score keeps."""


@dataclass(frozen=True)
class SegmentedObject:
    category: str
    score: float
    """The estimated IoU with the ground truth, in [0, 1]."""


@dataclass(frozen=True)
class CategoryLayer:
    """One category in one frame."""

    category: str
    track_map: np.ndarray
    """int32 [height, width] over `box`, 0 for background."""
    box: Box
    """(x, y, width, height) in the full frame."""
    scores: Mapping[int, float]
    """By track id."""


@dataclass(frozen=True)
class FrameSegmentation:
    """The objects of one frame."""

    position: int
    """The frame's offset among the analyzed frames of its video."""
    frame: Frame
    layers: Sequence[CategoryLayer]
    probability: float
    labels: Sequence[Label]


def _pad_layer(layer: CategoryLayer, frame: Frame) -> np.ndarray:
    (x, y, width, height), track_map = layer.box, np.zeros(frame.size[::-1], np.int32)
    track_map[y : y + height, x : x + width] = layer.track_map
    return track_map


def composite_layers(segmentation: FrameSegmentation) -> tuple[np.ndarray, dict[int, SegmentedObject]]:
    """Return the full frame's track ids, int32 [H, W], and the objects by track id.

    A category with a click, box or mask wins an overlap, and otherwise the smaller one does. A category that is
    labeled present always keeps some pixels.
    """
    layers, frame = [layer for layer in segmentation.layers if layer.scores], segmentation.frame
    objects = {t: SegmentedObject(layer.category, score) for layer in layers for t, score in layer.scores.items()}
    if len(layers) < 2:
        return _pad_layer(layers[0], frame) if layers else np.zeros(frame.size[::-1], np.int32), objects
    labeled = {label.category for label in segmentation.labels if label.present}
    prompted = {label.category for label in segmentation.labels if label.present and label.has_prompt}
    kept: dict[str, np.ndarray] = {}
    for layer in sorted(layers, key=lambda one: (one.category not in labeled, -max(one.scores.values()))):
        padded = _pad_layer(layer, frame)
        is_duplicate = any(compute_iou(padded > 0, other > 0) >= _MIN_DUPLICATE_IOU for other in kept.values())
        if layer.category in labeled or not is_duplicate:
            kept[layer.category] = padded
    track_map = np.zeros(frame.size[::-1], np.int32)
    for category in sorted(kept, key=lambda name: (name in prompted, -np.count_nonzero(kept[name]))):
        np.copyto(track_map, kept[category], where=kept[category] > 0)
    hidden = [ids for name, ids in kept.items() if name in labeled and not ((track_map == ids) & (ids > 0)).any()]
    for rank, ids in enumerate(hidden):
        x, y = (find_interior_points(ids > 0, rank + 1)[-1] * frame.size).astype(int)
        track_map[y, x] = ids[y, x]
    return track_map, objects


def assign_mask_values(
    track_map: np.ndarray, objects: Mapping[int, SegmentedObject], origin: str
) -> tuple[np.ndarray, dict[int, int]]:
    """Map track ids to 8-bit mask values. An id that fits is its own value.

    Args:
        track_map: Integer [H, W], 0 for background.
        objects: Keyed by track id.
        origin: Names the frame in the error message.

    Returns:
        The uint8 mask [H, W], and the value of each track id.

    Raises:
        InputError: The frame has more objects than a mask has values.
    """
    if max(objects, default=0) <= MAX_MASK_VALUE:
        return track_map.astype(np.uint8), {track_id: track_id for track_id in objects}
    visible = np.unique(track_map[track_map > 0]).tolist()
    if len(visible) > MAX_MASK_VALUE:
        raise InputError(
            f"{origin}: {len(visible)} instances, but a mask holds at most {MAX_MASK_VALUE}; run without --instances"
        )
    unused = (value for value in range(1, MAX_MASK_VALUE + 1) if value not in visible)
    values = {track_id: track_id if track_id <= MAX_MASK_VALUE else next(unused) for track_id in visible}
    lookup_table = np.zeros(max(objects) + 1, np.uint8)
    lookup_table[visible] = list(values.values())
    return lookup_table[track_map], values
