"""The sequential part of a video's segmentation: from each window's masks to tracked, scored objects."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from coseg_torch.annotations import Label
from coseg_torch.features.clip import ClipFeatures
from coseg_torch.media import Frame
from coseg_torch.media.arrays import get_image_size
from coseg_torch.pipeline.windows import Window
from coseg_torch.segmentation.compositing import CategoryLayer, FrameSegmentation
from coseg_torch.segmentation.mask_ops import resize_object_ids
from coseg_torch.segmentation.mask_quality import QualityEvidence, estimate_track_ious
from coseg_torch.tracking.track_assignment import TrackAssigner
from coseg_torch.utils.parallel import parallel_map
from coseg_torch.utils.timing import time_stage


@dataclass(frozen=True)
class SegmentedCategory:
    """One category in the frames of a window that show it. See `TrackAssigner.assign_tracks` for most fields."""

    name: str
    offsets: list[int]
    """Of those frames in the window."""
    clip: ClipFeatures
    frames: Sequence[Frame]
    """Cropped to the region of interest."""
    masks: Sequence[np.ndarray]
    labels: Mapping[int, Sequence[Label]]
    object_ids: Mapping[int, np.ndarray]
    evidence: Sequence[QualityEvidence]


@dataclass(frozen=True)
class SegmentedWindow:
    window: Window
    frames: Sequence[Frame]
    probabilities: Sequence[float]
    """For each frame, the highest presence probability of any category."""
    labels: Mapping[int, Sequence[Label]]
    """By offset in `frames`."""
    categories: Sequence[SegmentedCategory]


def _iter_layers(tracks: TrackAssigner, category: SegmentedCategory) -> Iterator[CategoryLayer]:
    """Yield one layer for each of `category.offsets`."""
    with time_stage("instances"):
        track_maps = tracks.assign_tracks(
            category.name, category.clip, category.frames, category.masks, category.labels, category.object_ids
        )

    def build_layer(item: tuple[int, np.ndarray]) -> CategoryLayer:
        row, track_map = item
        ious, box = estimate_track_ious(track_map, category.evidence[row]), category.frames[row].content_box
        if box[2:] != get_image_size(track_map):
            track_map = resize_object_ids(track_map, box[2:])
        return CategoryLayer(category.name, track_map, box, ious)

    yield from parallel_map(build_layer, enumerate(track_maps))


def track_window(tracks: TrackAssigner, segmented: SegmentedWindow) -> Iterator[FrameSegmentation]:
    """Yield each frame of the window's `output_range`. Pass a video's windows in temporal order."""
    streams = [(set(category.offsets), _iter_layers(tracks, category)) for category in segmented.categories]
    for offset, position in enumerate(segmented.window.positions):
        layers = [next(stream) for offsets, stream in streams if offset in offsets]
        if position in segmented.window.output_range:
            frame, labels = segmented.frames[offset], segmented.labels.get(offset, ())
            yield FrameSegmentation(position, frame, layers, segmented.probabilities[offset], labels)
