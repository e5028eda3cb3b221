"""How the user's labels constrain a result, in pipeline order.

Labels are rasterized, require a mask in their frames, fix superpixels, and masks are finally written as given. With
SAM, `prompt_masks` and `label_transfer` replace the step on superpixels.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from coseg_torch.annotations import Label
from coseg_torch.classification.frame_labels import FrameLabel, LabelKind, LabelsByFrame
from coseg_torch.features.clip import index_fields
from coseg_torch.features.patch_features import SuperpixelDescriptors
from coseg_torch.media.source import Box, Size, limit_size
from coseg_torch.segmentation.compositing import SegmentedObject
from coseg_torch.segmentation.superpixel_graph import SuperpixelGraph
from coseg_torch.utils.tensor_ops import sample_indices, upload_array

_MAX_LABEL_MASK_PIXELS = 432 * 240


@dataclass(frozen=True)
class LabelConstraintConfig:
    constraint_logit: float = 50.0
    """The magnitude of the logit of a superpixel that a label fixes."""
    box_score_ratio: float = 0.8
    """A box selects the superpixels that reach this normalized score, or this fraction of the highest inside it."""
    score_tolerance: float = 0.1
    """A label corrects a normalized score that is further than this from 1 or 0."""
    kernel_sharpness: float = 8.0
    """Corrections spread to similar descriptors with the kernel exp(this · (cosine - 1))."""
    kernel_ridge: float = 0.1
    kernel_sample_count: int = 600


LABEL_CONSTRAINT_CONFIG = LabelConstraintConfig()


def resize_label_mask(mask: np.ndarray, content_box: Box, size: Size) -> np.ndarray:
    """Crop a bool `mask` [H, W] to `content_box` and resize it to `size`. A non-empty crop stays non-empty."""
    x, y, width, height = content_box
    coverage = cv2.resize(mask[y : y + height, x : x + width].astype(np.float32), size, interpolation=cv2.INTER_AREA)
    return coverage > min(0.5, coverage.max() / 2)


def get_prompt_slices(label: Label, content_box: Box, size: Size) -> tuple[slice, slice]:
    """Return the rows and columns of a box or click in an image of `content_box` at `size`: at least one pixel."""
    corners = np.reshape(label.box or (*(label.click or ()), 0, 0), (2, 2)).cumsum(0)
    low, high = (corners - content_box[:2]) * size / content_box[2:]
    left, top = np.clip(low, 0, np.subtract(size, 1)).astype(int)
    right, bottom = np.clip(np.ceil(high), (left + 1, top + 1), size).astype(int)
    return slice(top, bottom), slice(left, right)


def rasterize_label(label: Label, content_box: Box, device: torch.device) -> FrameLabel:
    """Convert a label in full-frame pixels to a low-resolution mask over `content_box` (x, y, width, height).

    A click or box outside the content box is clamped to its edge. A mask wholly outside becomes a frame label.
    """
    if not label.has_prompt:
        return FrameLabel(label.present)
    size = limit_size(content_box[2:], _MAX_LABEL_MASK_PIXELS)
    kind: LabelKind = "mask" if label.mask is not None else "box" if label.box else "click"
    if kind == "mask":
        mask = resize_label_mask(label.read_mask() > 0, content_box, size)
    else:
        mask = np.zeros(size[::-1], bool)
        mask[get_prompt_slices(label, content_box, size)] = True
    if not mask.any():
        mask[0, 0] = True
        return FrameLabel(True) if label.present else FrameLabel(False, "click", upload_array(mask, device))
    return FrameLabel(label.present, kind, upload_array(mask, device))


def build_presence_labels(frame_labels: LabelsByFrame, frame_count: int, device: torch.device) -> Tensor:
    """Return int8 [frame_count]: 1 present, 0 absent, -1 unknown. A negative prompt leaves its frame unknown."""
    presence = np.full(frame_count, -1, np.int8)
    for position, labels in frame_labels.items():
        presence[position] = max((one.present for one in labels if one.present or one.kind == "frame"), default=-1)
    return upload_array(presence, device)


def find_constrained_superpixels(
    graph: SuperpixelGraph, frame_labels: LabelsByFrame, scores: Tensor
) -> tuple[Tensor, Tensor]:
    """Find the superpixels that clicks, boxes and masks fix. A click overrides the others.

    Args:
        graph: The superpixels of T frames.
        frame_labels: One category's labels.
        scores: Normalized scores, float32 [T, S]. They select the object inside a box. Superpixels adjacent to a box
            are background unless they score at least 0.5, as another instance does.

    Returns:
        The fixed foreground and the fixed background, each bool [T, S].
    """
    foreground, background = torch.zeros_like(scores, dtype=torch.bool), torch.zeros_like(scores, dtype=torch.bool)
    for position, labels in frame_labels.items():
        superpixels = index_fields(graph.superpixels, slice(position, position + 1))
        in_boxes = torch.zeros_like(foreground[0])
        for label in sorted((one for one in labels if one.kind != "frame"), key=lambda one: one.kind == "click"):
            covered = label.to_superpixel_mask(superpixels)
            if not label.present:
                background[position] |= covered if label.kind == "click" else covered & ~foreground[position]
                foreground[position] &= ~background[position]
                continue
            if label.kind == "mask":
                background[position] = ~covered
            elif label.kind == "box":
                in_boxes |= covered
                best = scores[position].masked_fill(~covered, -torch.inf).max()
                threshold = torch.minimum(best, LABEL_CONSTRAINT_CONFIG.box_score_ratio * best.clamp(max=1))
                covered &= scores[position] >= threshold
            foreground[position] |= covered
            background[position] &= ~covered
        adjacent = (superpixels.average_neighbors(in_boxes[None].float())[0] > 0) & ~in_boxes
        background[position] |= adjacent & ~foreground[position] & (scores[position] < 0.5)
    return foreground, background


def _propagate_residuals(residuals: Tensor, is_known: Tensor, descriptors: SuperpixelDescriptors, seed: int) -> Tensor:
    """Extend `residuals` [T, S] from the superpixels that are `is_known` to similar ones by kernel ridge regression."""
    config, generator = LABEL_CONSTRAINT_CONFIG, torch.Generator().manual_seed(seed)
    weights = (is_known * (residuals.abs() + 0.1)).flatten()
    indices = sample_indices(weights, config.kernel_sample_count, generator).unique()
    support = F.normalize(descriptors.interpolate_patches(descriptors.patches, indices), dim=1)

    def compute_kernel(queries: Tensor) -> Tensor:
        return (queries @ support.T).sub_(1).mul_(config.kernel_sharpness).exp_()

    gram = compute_kernel(support) + config.kernel_ridge * torch.eye(len(support), device=support.device)
    coefficients = torch.linalg.solve_ex(gram, residuals.flatten()[indices, None])[0]
    patch_residuals = torch.cat([compute_kernel(chunk) @ coefficients for chunk in descriptors.patches.split(4096)])
    return descriptors.interpolate_patches(patch_residuals)[..., 0]


def apply_label_constraints(
    scores: Tensor, graph: SuperpixelGraph, descriptors: SuperpixelDescriptors, frame_labels: LabelsByFrame, seed: int
) -> tuple[Tensor, Tensor | float]:
    """Correct normalized scores at the superpixels that clicks, boxes and masks fix, and at similar ones.

    Args:
        scores: Normalized scores, float32 [T, S], about 0 on the background and 1 on the object.
        graph: The superpixels of the T frames.
        descriptors: Their descriptors.
        frame_labels: One category's labels.
        seed: The random seed for sampling the fixed superpixels.

    Returns:
        The corrected scores, float32 [T, S], and the logits [T, S] that enforce the labels (0.0 if none is spatial).
    """
    if all(label.kind == "frame" for labels in frame_labels.values() for label in labels):
        return scores, 0.0
    config = LABEL_CONSTRAINT_CONFIG
    foreground, background = find_constrained_superpixels(graph, frame_labels, scores)
    tolerance = config.score_tolerance
    residuals = foreground * (1 - tolerance - scores).relu() - background * (scores - tolerance).relu()
    scores = scores + _propagate_residuals(residuals, foreground | background, descriptors, seed)
    scores = torch.where(foreground, scores.clamp(min=1), torch.where(background, scores.clamp(max=0), scores))
    return scores, config.constraint_logit * (foreground.float() - background.float())


def _restore_covered_categories(
    track_map: np.ndarray, original: np.ndarray, objects: Mapping[int, SegmentedObject], categories: set[str]
) -> None:
    """Give, in place, each of `categories` that mask labels covered the free pixel nearest to its `original` pixels."""
    for category in sorted(categories):
        track_ids = [track_id for track_id, one in objects.items() if one.category == category]
        if np.isin(track_map, track_ids).any() or track_map.all() or not (mask := np.isin(original, track_ids)).any():
            continue
        distance = cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, 3)
        track_map.flat[np.where(track_map == 0, distance, np.inf).argmin()] = original[mask][0]


def enforce_mask_labels(
    track_map: np.ndarray,
    objects: Mapping[int, SegmentedObject],
    labels: Sequence[Label],
    category_names: Sequence[str],
    instances: bool,
    allocate_track: Callable[[str], int],
) -> tuple[np.ndarray, dict[int, SegmentedObject]]:
    """Write each positive mask label exactly as given, and clear its category under each negative mask.

    Args:
        track_map: Integer track ids [H, W] of the full frame. Not modified.
        objects: By track id.
        labels: The frame's labels.
        category_names: Labels of other categories are ignored.
        instances: Whether each value of a mask is a separate object, which takes over the track that it overlaps most.
        allocate_track: Returns the track id for a new object of the given category.

    Returns:
        The track ids [H, W], and the objects by track id.
    """
    objects, original = dict(objects), track_map
    for label in sorted(labels, key=lambda label: label.present):
        if label.mask is None or label.category not in category_names:
            continue
        values, track_map = label.read_mask(), track_map.astype(np.int32)
        in_category = np.isin(track_map, [track for track, one in objects.items() if one.category == label.category])
        if not label.present:
            track_map[in_category & (values > 0)] = 0
            continue
        predicted, used_ids = track_map * in_category, {0}
        track_map[in_category] = 0
        for mask in [values == value for value in np.unique(values[values > 0])] if instances else [values > 0]:
            overlaps = np.bincount(predicted[mask])
            candidates = (int(track) for track in np.argsort(-overlaps) if overlaps[track] and track not in used_ids)
            track_id = next(candidates, 0) or allocate_track(label.category)
            track_map[mask], objects[track_id] = track_id, SegmentedObject(label.category, 1.0)
            used_ids.add(track_id)
    if track_map is not original:
        _restore_covered_categories(track_map, original, objects, {one.category for one in labels if one.present})
    return track_map, objects
