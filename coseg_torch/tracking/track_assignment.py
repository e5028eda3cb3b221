"""Assignment of track ids to the masks of one video, across categories and windows."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import Literal

import cv2
import numpy as np

from coseg_torch.annotations import Label
from coseg_torch.classification.frame_labels import FrameLabel
from coseg_torch.features.clip import ClipFeatures, index_fields
from coseg_torch.features.patch_features import SuperpixelDescriptors
from coseg_torch.features.superpixel_statistics import sum_per_superpixel
from coseg_torch.media import Frame
from coseg_torch.media.arrays import get_image_size
from coseg_torch.segmentation.label_constraints import rasterize_label, resize_label_mask
from coseg_torch.segmentation.mask_ops import fill_nearest_ids, resize_mask
from coseg_torch.tracking import InstancePrompt, InstanceTracker
from coseg_torch.utils.tensor_ops import upload_array

_MIN_TRACK_SHARE = 0.8
"""One of SAM's objects keeps its own outline if one track holds this fraction of it."""


def _make_mask_prompts(
    clip: ClipFeatures, offset: int, object_ids: np.ndarray, kind: Literal["mask", "proposal"]
) -> list[InstancePrompt]:
    """Return one prompt for each positive value of `object_ids` [H, W], which cover the frame at `offset`."""
    superpixels, prompts = index_fields(clip.superpixels, slice(offset, offset + 1)), []
    size, box = (superpixels.labels.shape[2], superpixels.labels.shape[1]), (0, 0, *get_image_size(object_ids))
    for value in np.unique(object_ids[object_ids > 0]):
        mask = upload_array(resize_label_mask(object_ids == value, box, size), superpixels.labels.device)
        prompts.append(InstancePrompt(offset, FrameLabel(True, "mask", mask).to_superpixel_mask(superpixels), kind))
    return prompts


def _make_label_prompts(clip: ClipFeatures, offset: int, frame: Frame, label: Label) -> list[InstancePrompt]:
    """Return one prompt for a positive click or box, and one for each value of a positive mask."""
    if label.mask is not None:
        x, y, width, height = frame.content_box
        return _make_mask_prompts(clip, offset, label.read_mask()[y : y + height, x : x + width], "mask")
    rasterized = rasterize_label(label, frame.content_box, clip.shot_ids.device)
    superpixels = rasterized.to_superpixel_mask(index_fields(clip.superpixels, slice(offset, offset + 1)))
    return [InstancePrompt(offset, superpixels, "box" if label.box else "click")]


def _rasterize_tracks(superpixel_tracks: np.ndarray, mask: np.ndarray, object_ids: np.ndarray | None) -> np.ndarray:
    """Give each pixel of `mask` [H, W] the nearest of the `superpixel_tracks` [h, w], or that of its SAM object."""
    if not superpixel_tracks.any():
        return np.zeros(mask.shape, np.int32)
    size = get_image_size(mask)
    track_map = cv2.resize(fill_nearest_ids(superpixel_tracks), size, interpolation=cv2.INTER_NEAREST_EXACT) * mask
    if object_ids is not None:
        object_ids = cv2.resize(object_ids, size, interpolation=cv2.INTER_NEAREST_EXACT) * mask
        for value in np.unique(object_ids[object_ids > 0]):
            counts = np.bincount(track_map[object_ids == value])
            if counts.max() >= _MIN_TRACK_SHARE * counts.sum():
                track_map[object_ids == value] = counts.argmax()
    return track_map


class TrackAssigner:
    """Numbers the objects of one video. Without `instances`, a category is one object whose track id is its id."""

    def __init__(
        self, category_names: Sequence[str], category_ids: Sequence[int], instances: bool, frame_stride: int
    ) -> None:
        self.category_names, self._category_ids, self.instances = category_names, category_ids, instances
        self._unused_ids, self._global_ids = count(1), dict[tuple[str, int], int]()
        self._trackers = {name: InstanceTracker(frame_stride) for name in category_names}

    def allocate_track(self, category: str) -> int:
        """Return the track id for a new object of `category`."""
        return next(self._unused_ids) if self.instances else self._category_ids[self.category_names.index(category)]

    def _track_superpixels(
        self,
        category: str,
        clip: ClipFeatures,
        frames: Sequence[Frame],
        masks: Sequence[np.ndarray],
        prompts: list[InstancePrompt],
    ) -> np.ndarray:
        """Return the track id, int64 [T, S], of each superpixel. A mask that is not empty has at least one."""
        labels = clip.superpixels.labels
        resized = np.stack([resize_mask(mask, (labels.shape[2], labels.shape[1])) for mask in masks])
        covered = sum_per_superpixel(labels, upload_array(resized, labels.device)[..., None])[..., 0]
        coverage = covered / clip.superpixels.area.clamp(min=1)
        foreground = (coverage >= coverage.amax(1, keepdim=True).clamp(max=0.5)) & (coverage > 0)
        descriptors, frame_indices = SuperpixelDescriptors(clip.feature_maps, clip.anchors), [f.index for f in frames]
        local_ids = self._trackers[category](clip, descriptors, frame_indices, foreground, prompts).cpu().numpy()
        lookup_table = np.zeros(local_ids.max() + 1, int)
        for local_id in np.unique(local_ids[local_ids > 0]).tolist():
            if (category, local_id) not in self._global_ids:
                self._global_ids[category, local_id] = next(self._unused_ids)
            lookup_table[local_id] = self._global_ids[category, local_id]
        return lookup_table[local_ids]

    def assign_tracks(
        self,
        category: str,
        clip: ClipFeatures,
        frames: Sequence[Frame],
        masks: Sequence[np.ndarray],
        labels: Mapping[int, Sequence[Label]],
        object_ids: Mapping[int, np.ndarray],
    ) -> Iterator[np.ndarray]:
        """Divide one category's masks among its tracks. Windows must be passed in temporal order.

        Args:
            category: One of `category_names`.
            clip: The features of T frames.
            frames: Those frames.
            masks: For each frame, bool [height, width] over its content box.
            labels: Of any category, by offset in `frames`.
            object_ids: SAM's objects on the keyframes, by offset; integer, over the content box at any resolution.

        Returns:
            Each frame's track ids, int32 [height, width], 0 for background.
        """
        if not self.instances:
            return (mask * np.int32(self.allocate_track(category)) for mask in masks)
        prompts = [
            prompt for offset, ids in object_ids.items() for prompt in _make_mask_prompts(clip, offset, ids, "proposal")
        ]
        for offset in labels.keys() - object_ids.keys():  # SAM's objects already follow the labels
            for label in labels[offset]:
                if label.category == category and label.present and label.has_prompt:
                    prompts += _make_label_prompts(clip, offset, frames[offset], label)
        track_ids = self._track_superpixels(category, clip, frames, masks, prompts)
        superpixel_ids = clip.superpixels.labels.cpu().numpy()
        return (
            _rasterize_tracks(track_ids[t][superpixel_ids[t]], mask, object_ids.get(t)) for t, mask in enumerate(masks)
        )
