"""Propagation of one frame's edited mask through its shot, without a model or a run."""

from collections.abc import Callable, Iterator, Sequence

import cv2
import numpy as np

from coseg_torch.features.motion import compute_dense_flow
from coseg_torch.features.superpixels import compute_analysis_size
from coseg_torch.media import Frame, Source
from coseg_torch.media.arrays import get_image_size
from coseg_torch.pipeline.context import RunContext
from coseg_torch.pipeline.indexing import ASSUMED_FRAME_RATE
from coseg_torch.pipeline.object_masks import create_proposal_generator
from coseg_torch.segmentation.keyframe_masks import segment_keyframe
from coseg_torch.segmentation.label_transfer import LabeledPatches, compute_patch_labels, transfer_labels
from coseg_torch.segmentation.mask_ops import fill_nearest_ids, remove_small_components, resize_mask
from coseg_torch.segmentation.mask_propagation import warp_keyframe_masks
from coseg_torch.segmentation.prompt_masks import PromptedObjects
from coseg_torch.utils.image_ops import resize_image
from coseg_torch.utils.tensor_ops import upload_array

_KEYFRAME_SECONDS = 0.6
_MAX_SECONDS = 20
"""How far an edit is previewed in each direction. A run applies it to the whole shot."""
_WARP_WEIGHT = 0.4
"""The weight of the warped mask against the matched patches in the scores that prompt SAM."""


class _MaskTracker:
    """Follows a mask in one temporal direction, one keyframe at a time."""

    def __init__(self, context: RunContext, frame: Frame, mask: np.ndarray) -> None:
        self._context, self._frame, self._mask = context, frame, mask
        self._size = compute_analysis_size(*get_image_size(frame.pixels), context.settings.features.superpixel_count)
        self._memory = [self._label_patches(frame, mask)]

    def _label_patches(self, frame: Frame, mask: np.ndarray) -> LabeledPatches:
        feature_map = self._context.extractor.encode_frames([frame.pixels])
        objects = PromptedObjects(mask.astype(np.int32), np.zeros_like(mask), is_complete=True)
        return LabeledPatches.from_feature_map(
            feature_map, compute_patch_labels(objects, feature_map.grid, self._context.device)
        )

    def _segment_keyframe(self, frame: Frame, warped: np.ndarray) -> np.ndarray:
        feature_map = self._context.extractor.encode_frames([frame.pixels])
        patches = transfer_labels(LabeledPatches.from_feature_map(feature_map), self._memory)
        self._memory = [self._memory[0], patches]
        positive, negative = cv2.split(cv2.resize(patches.values.view(*feature_map.grid, 2).cpu().numpy(), self._size))
        scores = positive + _WARP_WEIGHT * (warped - positive)
        return segment_keyframe(create_proposal_generator(self._context, frame), scores, negative * (1 - warped)).mask

    def track_frames(self, frames: Sequence[Frame]) -> np.ndarray:
        """Return the votes, float32 [T, h, w], of the next T `frames`. The last one becomes a keyframe."""
        context, count = self._context, len(frames) + 1
        images = np.stack([resize_image(frame.pixels, self._size) for frame in (self._frame, *frames)])
        flow = compute_dense_flow(upload_array(images, context.device), context.extractor.flow_estimator, [0] * count)
        masks = {0: upload_array(resize_mask(self._mask, self._size), context.device)}
        warped = warp_keyframe_masks(flow, np.zeros(count, int), masks)
        last = warped.probability[0, -1].cpu().numpy()
        self._frame, self._mask = frames[-1], last > 0.5
        if context.settings.uses_sam:
            self._mask = self._segment_keyframe(frames[-1], last)
            masks[count - 1] = upload_array(resize_mask(self._mask, self._size), context.device)
            warped = warp_keyframe_masks(flow, np.zeros(count, int), masks)
        return warped.compute_votes()[1:].cpu().numpy()


def propagate_through_shot(
    context: RunContext,
    source: Source,
    frame: Frame,
    mask: np.ndarray,
    frame_indices: Sequence[int],
    read_mask: Callable[[int], np.ndarray],
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the new mask, uint8 [H, W], of each of the ascending `frame_indices` but `frame`, the nearest first.

    `mask` is that of `frame`. The new masks keep the instance values of those that `read_mask` returns.
    """
    rate, chunks = source.fps or ASSUMED_FRAME_RATE, []
    for direction in (1, -1):
        indices = [t for t in frame_indices[::direction] if 0 < (t - frame.index) * direction <= _MAX_SECONDS * rate]
        steps = np.ceil(np.abs(np.array(indices) - frame.index) / (_KEYFRAME_SECONDS * rate))
        chunks += [(step, direction, np.array(indices)[steps == step].tolist()) for step in np.unique(steps)]
    trackers = {direction: _MaskTracker(context, frame, mask > 0) for direction in {chunk[1] for chunk in chunks}}
    for _, direction, indices in sorted(chunks):
        frames = list(source.iter_frames(context.settings.features.working_pixels, sorted(indices)))[::direction]
        for one, votes in zip(frames, trackers[direction].track_frames(frames) if frames else (), strict=True):
            values, current = remove_small_components(cv2.resize(votes, one.size) > 0), read_mask(one.index)
            yield one.index, (values * (fill_nearest_ids(current) if current.any() else 1)).astype(np.uint8)
