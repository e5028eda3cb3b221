"""One category's clicks, boxes and masks in a video, as objects and as labels on the sampled frames of their shots."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from threading import Lock

import numpy as np
import torch
from torch import Tensor

from coseg_torch.features.patch_features import PatchFeatureMap
from coseg_torch.media import Frame
from coseg_torch.pipeline.context import RunContext
from coseg_torch.pipeline.object_masks import create_proposal_generator, segment_labels
from coseg_torch.pipeline.video import SAMPLE_BATCH_SIZE, VideoInput
from coseg_torch.pipeline.video_index import VideoIndex
from coseg_torch.segmentation.label_transfer import LabeledPatches, compute_patch_labels, propagate_labels
from coseg_torch.segmentation.prompt_masks import PromptedObjects, PromptSegmenter
from coseg_torch.utils.timing import time_stage

_MAX_SOURCE_FRAMES = 64
"""The most labeled frames of a shot, evenly spaced, whose labels are transferred. All of them are keyframes."""
_MAX_CACHED_SHOTS = 128
"""At least the number of shots in a window, whose frames are passed several times."""


class VideoCorrections:
    """Thread-safe. Keeps only the latest shots, so pass the frames roughly in temporal order."""

    def __init__(self, context: RunContext, video: VideoInput, index: VideoIndex, category: str) -> None:
        self._context, self._video, self._index = context, video, index
        self._labels = [label for label in video.labels if label.category == category and label.has_prompt]
        labeled = {position for label in self._labels for position in index.find_positions(label.frames)}
        self.frame_indices: np.ndarray = index.frame_indices[sorted(labeled)]
        """Of the frames that have a click, box or mask; ascending."""
        self._objects: dict[int, PromptedObjects] = {}
        self._get_shot_labels = lru_cache(_MAX_CACHED_SHOTS)(self._compute_shot_labels)
        self._shot_lock = Lock()

    def _get_feature_map(self, frame_index: int) -> PatchFeatureMap:
        return self._video.get_feature_maps(self._context, self._index, [frame_index])[0]

    def segment_frame(self, frame: Frame) -> PromptedObjects | None:
        """Return what the labels of `frame`, at the working resolution, decide."""
        labels = [label for label in self._labels if frame.index in label.frames]
        if (objects := self._objects.get(frame.index)) or not labels:
            return objects
        generator = create_proposal_generator(self._context, frame)
        with time_stage("sam"):
            return segment_labels(PromptSegmenter(generator, self._get_feature_map(frame.index)), frame, labels)

    def _iter_feature_maps(self, frame_indices: Sequence[int]) -> Iterator[PatchFeatureMap]:
        """Yield the maps of ascending or descending `frame_indices`."""
        for start in range(0, len(frame_indices), SAMPLE_BATCH_SIZE):
            batch = frame_indices[start : start + SAMPLE_BATCH_SIZE]
            feature_maps = self._video.get_feature_maps(self._context, self._index, sorted(batch))
            yield from feature_maps if batch[0] < batch[-1] else reversed(feature_maps)

    def _compute_shot_labels(self, shot_id: int) -> tuple[np.ndarray, list[Tensor]]:
        """Return the shot's sampled and labeled frame indices and their patch labels; none if it has no labels."""
        index, full = self._index, self._index.full
        first, last = np.searchsorted(full.shot_ids, [shot_id, shot_id + 1])
        labeled = np.intersect1d(self.frame_indices, full.frame_indices[first:last])
        if not len(labeled):
            return labeled, []
        labeled = labeled[:: -(-len(labeled) // _MAX_SOURCE_FRAMES)]
        patch_labels, feature_maps = {}, self._iter_feature_maps(labeled.tolist())
        for frame in self._video.iter_frames(self._context, index, labeled.tolist()):
            if objects := self.segment_frame(frame):
                self._objects[frame.index] = objects
                patch_labels[frame.index] = compute_patch_labels(objects, next(feature_maps).grid, self._context.device)
        self._objects = dict(list(self._objects.items())[-_MAX_SOURCE_FRAMES:])
        sampled = full.sampled_positions[full.shot_ids[full.sampled_positions] == shot_id]
        nodes = np.union1d(labeled, full.frame_indices[sampled])
        forward, backward = (
            propagate_labels(zip(self._iter_feature_maps(order), map(patch_labels.get, order), strict=True))
            for order in (nodes.tolist(), nodes.tolist()[::-1])
        )
        next_weights = np.interp(nodes, labeled, np.arange(len(labeled))) % 1
        values = []
        for before, after, weight in zip(forward, reversed(backward), next_weights.tolist(), strict=True):
            known = [one for one in (before, after) if one is not None]
            values.append(torch.lerp(known[0], known[-1], weight))
        return nodes, values

    def get_memory(self, frame_index: int) -> list[LabeledPatches]:
        """Return the labeled patches of the sampled frames next to a frame; none if its shot has no labels."""
        if not self._labels:
            return []
        full = self._index.full
        with self._shot_lock:
            nodes, values = self._get_shot_labels(int(full.shot_ids[np.searchsorted(full.frame_indices, frame_index)]))
        rows = {np.searchsorted(nodes, frame_index, "right") - 1, np.searchsorted(nodes, frame_index)}
        return [
            LabeledPatches.from_feature_map(self._get_feature_map(int(nodes[row])), values[row])
            for row in sorted(rows)
            if 0 <= row < len(nodes)
        ]
