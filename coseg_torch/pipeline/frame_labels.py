"""Lookup of a video's labels by frame, and their validation against the index."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch

from coseg_torch.annotations import Label
from coseg_torch.classification.frame_labels import FrameLabel
from coseg_torch.errors import InputError
from coseg_torch.media.arrays import get_image_size
from coseg_torch.pipeline.video import VideoInput
from coseg_torch.pipeline.video_index import VideoIndex
from coseg_torch.segmentation.label_constraints import rasterize_label


def check_mask_sizes(video: VideoInput, index: VideoIndex) -> None:
    """Reject a mask label on a frame of another size. Only indexing reveals where a video's frame size changes."""
    for label in video.labels:
        positions = index.find_positions(label.frames)
        sizes = index.frame_sizes[positions.start : positions.stop]
        if label.mask is not None and not video.source.is_photo_collection and (sizes != video.source.size).any():
            mask_size = get_image_size(label.read_mask())
            if len(mismatches := np.flatnonzero((sizes != mask_size).any(1))):
                frame_index, (width, height) = index.frame_indices[positions[mismatches[0]]], sizes[mismatches[0]]
                raise InputError(
                    f"{label.origin}: the mask is {mask_size[0]}×{mask_size[1]} "
                    f"but frame {frame_index} of {label.video} is {width}×{height}"
                )


def group_labels_by_frame(video: VideoInput, frame_indices: Sequence[int]) -> dict[int, list[Label]]:
    """Return the labels of the frames with the ascending `frame_indices`, keyed by offset in that sequence."""
    labels_by_offset = defaultdict(list)
    for label in video.labels:
        if label.frames.start <= frame_indices[-1] and label.frames.stop > frame_indices[0]:
            for offset in range(*np.searchsorted(frame_indices, [label.frames.start, label.frames.stop])):
                labels_by_offset[offset].append(label)
    return dict(labels_by_offset)


def rasterize_frame_labels(
    video: VideoInput, index: VideoIndex, positions: Sequence[int], category_names: Sequence[str], device: torch.device
) -> list[dict[int, list[FrameLabel]]]:
    """Return each category's labels on the frames at `positions` of `index`, keyed by offset in `positions`."""
    by_category: dict[str, dict[int, list[FrameLabel]]] = {name: {} for name in category_names}
    for offset, labels in group_labels_by_frame(video, index.frame_indices[positions].tolist()).items():
        content_box = video.get_content_box(index, positions[offset])
        for label in labels:
            if label.category in by_category:
                by_category[label.category].setdefault(offset, []).append(rasterize_label(label, content_box, device))
    return list(by_category.values())
