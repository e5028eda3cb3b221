"""Whole objects in single frames, from labels and score maps: for training, inference and the page's preview."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np
from torch import Tensor

from coseg_torch.annotations import Label
from coseg_torch.features.patch_features import PatchFeatureMap
from coseg_torch.media import Frame
from coseg_torch.models.registry import load_mask_predictor
from coseg_torch.pipeline.context import RunContext
from coseg_torch.segmentation.keyframe_masks import normalize_patch_scores
from coseg_torch.segmentation.keyframe_supervision import segment_labeled_keyframe
from coseg_torch.segmentation.label_constraints import get_prompt_slices, resize_label_mask
from coseg_torch.segmentation.mask_ops import Region, resize_mask
from coseg_torch.segmentation.mask_proposals import ProposalGenerator
from coseg_torch.segmentation.prompt_masks import PromptedObjects, PromptSegmenter, UserPrompt
from coseg_torch.utils.tensor_ops import upload_array
from coseg_torch.utils.timing import time_stage


def create_proposal_generator(context: RunContext, frame: Frame) -> ProposalGenerator:
    """Return SAM on `frame.pixels`. Nothing is encoded until it is prompted."""
    predictor = load_mask_predictor(context.device, context.weights_directory)
    return ProposalGenerator(predictor, frame.pixels, context.device)


def _convert_to_prompt(label: Label, frame: Frame, segmenter: PromptSegmenter) -> UserPrompt:
    rows, columns = get_prompt_slices(label, frame.content_box, segmenter.generator.image_size)
    right, bottom = (columns.stop, rows.stop) if label.box else (columns.start + 1, rows.start + 1)
    return UserPrompt(label.present, Region(*map(int, (columns.start, rows.start, right, bottom))), bool(label.box))


def segment_labels(segmenter: PromptSegmenter, frame: Frame, labels: Sequence[Label]) -> PromptedObjects | None:
    """Return what one category's `labels` decide in `frame.pixels`, or None if none is a click, box or mask."""
    size, labels = segmenter.generator.image_size, [label for label in labels if label.has_prompt]
    if not labels:
        return None
    masks = {
        sign: [one.read_mask() for one in labels if one.mask is not None and one.present == sign] for sign in (0, 1)
    }
    if masks[1]:
        object_ids, values = np.zeros(size[::-1], np.int32), masks[1][-1]
        for value in np.unique(values[values > 0]):
            object_ids[resize_label_mask(values == value, frame.content_box, size)] = value
        return PromptedObjects(object_ids, np.zeros(size[::-1], bool), is_complete=True)
    objects = segmenter.segment_prompts(
        [_convert_to_prompt(one, frame, segmenter) for one in labels if one.mask is None]
    )
    for values in masks[0]:
        rejected = resize_label_mask(values > 0, frame.content_box, size) & (objects.object_ids == 0)
        objects = replace(objects, excluded=objects.excluded | rejected)
    return objects


def segment_training_frame(
    context: RunContext, frame: Frame, feature_map: PatchFeatureMap, scores: Tensor | None, labels: Sequence[Label] = ()
) -> Tensor:
    """Turn a pseudo-label, clicks and boxes into whole objects.

    Args:
        frame: At any resolution.
        feature_map: Of the whole frame, with one row.
        scores: float32 [patches], about 0 on the background and highest on the category. None for `labels` alone.
        labels: One category's labels on the frame.

    Returns:
        The fraction of each patch that the category covers, float32 [patches] in [0, 1].
    """
    generator, grid = create_proposal_generator(context, frame), feature_map.grid
    with time_stage("sam"):
        prompted = segment_labels(PromptSegmenter(generator, feature_map), frame, labels)
        score_map = (
            np.zeros(grid, np.float32) if scores is None else normalize_patch_scores(scores).view(grid).cpu().numpy()
        )
        keyframe = segment_labeled_keyframe(generator, cv2.resize(score_map, generator.mask_size), None, prompted)
    return upload_array(resize_mask(keyframe.mask, grid[::-1]).ravel(), context.device)
