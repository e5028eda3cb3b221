"""Interactive masks from clicks, boxes and edits, without a run."""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Unpack

import numpy as np
import torch

from coseg_torch.annotations import Label
from coseg_torch.features.patch_features import PatchFeatureMap
from coseg_torch.media import Frame, Source
from coseg_torch.media.arrays import get_image_size
from coseg_torch.options import Options
from coseg_torch.pipeline.context import RunContext
from coseg_torch.pipeline.graph_cut_preview import segment_labels_by_graph_cut
from coseg_torch.pipeline.object_masks import create_proposal_generator, segment_labels
from coseg_torch.pipeline.shot_preview import propagate_through_shot
from coseg_torch.segmentation.label_constraints import get_prompt_slices
from coseg_torch.segmentation.mask_merging import merge_prompted_objects
from coseg_torch.segmentation.mask_ops import resize_mask, resize_object_ids
from coseg_torch.segmentation.prompt_masks import PromptedObjects, PromptSegmenter
from coseg_torch.settings import Resources, Settings
from coseg_torch.utils.devices import use_device

_MAX_CACHED_FRAMES = 8


@dataclass(frozen=True)
class _PreparedFrame:
    frame: Frame
    feature_map: PatchFeatureMap
    segmenter: PromptSegmenter | None
    """None without SAM."""


class MaskPreviewer:
    """Accepts the keyword arguments of `discover`. Thread-safe."""

    def __init__(self, output_directory: Path, preset: str = "default", **options: Unpack[Options]) -> None:
        resources, overrides = Resources.split_options(dict(options))
        self._context = RunContext.create(Settings.from_preset(preset, **overrides), resources, output_directory)
        self._get_frame, self._lock = lru_cache(_MAX_CACHED_FRAMES)(self._encode_frame), threading.Lock()

    def _encode_frame(self, source: Source, frame_index: int) -> _PreparedFrame:
        context = self._context
        frames = list(source.iter_frames(context.settings.features.working_pixels, [frame_index]))
        if not frames:
            raise OSError(f"{source.path}: frame {frame_index} cannot be read")
        feature_map, segmenter = context.extractor.encode_frames([frames[0].pixels]), None
        if context.settings.uses_sam:
            segmenter = PromptSegmenter(create_proposal_generator(context, frames[0]), feature_map)
            segmenter.generator.encode_region(segmenter.generator.full_region)
        return _PreparedFrame(frames[0], feature_map, segmenter)

    @torch.inference_mode()
    def prepare_frame(self, source: Source, frame_index: int) -> None:
        """Compute a frame's features ahead of the first click."""
        with self._lock, use_device(self._context.device):
            self._get_frame(source, frame_index)

    @torch.inference_mode()
    def predict_mask(
        self, source: Source, frame_index: int, labels: Sequence[Label], current_mask: np.ndarray | None = None
    ) -> np.ndarray:
        """Apply clicks and boxes to one frame, as a run does.

        Args:
            source: The video or photo collection.
            frame_index: The frame's number in `source`.
            labels: The clicks and boxes of one category on that frame, oldest first.
            current_mask: The category's mask before them, uint8 [H, W]. Objects that no label touches stay.

        Returns:
            uint8 [H, W] at the frame's full size, with one positive value for each instance.
        """
        with self._lock, use_device(self._context.device):
            prepared = self._get_frame(source, frame_index)
            frame = prepared.frame
            current = np.zeros(frame.size[::-1], np.uint8) if current_mask is None else current_mask
            if prepared.segmenter:
                objects = segment_labels(prepared.segmenter, frame, labels)
            else:
                is_current = resize_mask(current > 0, get_image_size(frame.pixels)) > 0.5
                objects = segment_labels_by_graph_cut(self._context, frame, prepared.feature_map, labels, is_current)
        if objects is None:
            return current
        excluded = resize_mask(objects.excluded, frame.size) > 0.5
        objects = PromptedObjects(resize_object_ids(objects.object_ids, frame.size), excluded)
        boxes = np.zeros(current.shape, bool)
        for label in labels:
            if label.present and label.box:
                boxes[get_prompt_slices(label, frame.content_box, frame.size)] = True
        return merge_prompted_objects(current, objects, boxes).clip(max=255).astype(np.uint8)

    @torch.inference_mode()
    def propagate_labels(
        self,
        source: Source,
        frame_index: int,
        mask: np.ndarray,
        labels: Sequence[Label],
        frame_indices: Sequence[int],
        read_mask: Callable[[int], np.ndarray],
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Carry one frame's edited `mask`, uint8 [H, W], through its shot. See `propagate_through_shot`.

        It stops before each other frame for which `labels`, one category's in the shot, hold a mask.
        """
        fixed = [label.frames for label in labels if label.present and label.mask is not None]
        first = max((frames.stop for frames in fixed if frames.stop <= frame_index), default=0)
        stop = min((frames.start for frames in fixed if frames.start > frame_index), default=np.inf)
        with self._lock, use_device(self._context.device):
            frame = self._get_frame(source, frame_index).frame
        frame_indices = [index for index in frame_indices if first <= index < stop]
        yield from propagate_through_shot(self._context, source, frame, mask, frame_indices, read_mask)
