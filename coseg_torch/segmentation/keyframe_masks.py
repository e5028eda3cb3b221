"""Whole objects in one image: a score map prompts SAM, and selects among its proposals."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_

import cv2
import numpy as np
import torch
from torch import Tensor

from coseg_torch.media.arrays import get_image_size
from coseg_torch.segmentation.instance_separation import add_instance, find_split_logits
from coseg_torch.segmentation.mask_ops import (
    Region,
    count_pixels,
    dilate_mask,
    find_components,
    find_interior_points,
    open_mask,
    remove_small_components,
    resize_mask,
    select_components,
)
from coseg_torch.segmentation.mask_proposals import (
    MaskProposals,
    PointType,
    Prompt,
    ProposalGenerator,
    make_bounding_box_prompt,
    make_point_prompt,
)
from coseg_torch.utils.tensor_ops import topk_mean, upload_array


@dataclass(frozen=True)
class KeyframeConfig:
    """Scores are normalized: about 0 on the background and 1 at the object's peak."""

    peak_patch_count: int = 4
    """A frame's peak is the mean class score of this many patches."""
    min_peak_score: float = 0.1
    prompt_score: float = 0.5
    """The connected components above this score are prompts."""
    extent_score: float = 0.3
    """SAM's region also holds what is connected to them above this score."""
    single_point_count: int = 4
    """Prompts of one point each, which separate touching objects."""
    remainder_radius: int = 2
    """In pixels of a proposal: a thinner part of the score map that the masks leave is a difference in outline."""
    neutral_score: float = 0.35
    """A proposal gains by each pixel above this score, and loses by each one below."""
    quality_weight: float = 0.3
    """The loss per pixel of a proposal of quality 0."""
    blend_sharpness: float = 5.0
    """The log weight of the best gain when proposals are blended."""
    min_gain_ratio: float = 0.05
    """A further proposal needs this fraction of the first one's gain, unless it is a separate object."""
    separate_object_score: float = 0.7
    """The mean score from which a proposal that is mostly outside the selected ones is a separate object."""
    max_overlap: float = 0.3
    """A proposal with more of its area on other objects is not a separate one."""
    max_object_count: int = 12
    """Per region and batch of prompts."""
    max_batch_count: int = 24
    """A region in which a batch reaches `max_object_count` is prompted again, up to this many times in all."""
    max_region_count: int = 3
    max_split_fraction: float = 0.4
    """A region is split in two if these have less than this fraction of its area."""
    min_excluded_thickness: float = 0.02
    """Excluded parts of a mask are cut off if their half-width exceeds this fraction of the image's longer side."""
    prompted_quality: float = 0.9
    """Of a keyframe with a clicked or boxed object."""


KEYFRAME_CONFIG = KeyframeConfig()
_EXCLUDED_CORE, _EXCLUDED_EXTENT = 0.7, 0.4
"""The hysteresis thresholds on the probability that a label excludes a pixel."""


@dataclass(frozen=True)
class KeyframeMask:
    """The objects of one category in one image."""

    object_ids: np.ndarray
    """int32 [H, W]: 0 for background, and one positive value for each object."""
    quality: float
    """In [0, 1]: the mean `MaskProposals.quality` of its pixels; 1 for the user's own mask."""

    @property
    def mask(self) -> np.ndarray:
        return self.object_ids > 0


@dataclass(frozen=True)
class _SelectedMask:
    mask: np.ndarray
    """bool [H, W]."""
    quality: float
    first_object: np.ndarray | None
    """bool [H, W]: if `mask` holds two objects, one of them is where this is set."""


def normalize_patch_scores(scores: Tensor) -> Tensor:
    """Divide class `scores` [..., patches] by their peak, so that a hard frame is segmented as fully as any."""
    peak = topk_mean(scores, KEYFRAME_CONFIG.peak_patch_count).clamp(min=KEYFRAME_CONFIG.min_peak_score)
    return (scores / peak).clamp(max=1)


def _group_boxes(generator: ProposalGenerator, boxes: Sequence[Region], max_count: int) -> list[Region]:
    """Merge `boxes` into at most `max_count` groups, so that SAM sees small, distant objects at a higher resolution."""
    union = reduce(or_, boxes)
    orders = [sorted(boxes, key=lambda box: box[axis] + box[axis + 2]) for axis in (0, 1)] if max_count > 1 else []
    splits = [(order[:index], order[index:]) for order in orders for index in range(1, len(order))]
    areas = [sum(generator.add_margin(reduce(or_, group)).area for group in split) for split in splits]
    if not splits or min(areas) > KEYFRAME_CONFIG.max_split_fraction * generator.add_margin(union).area:
        return [union]
    smaller, larger = sorted(splits[int(np.argmin(areas))], key=len)
    return [reduce(or_, smaller), *_group_boxes(generator, larger, max_count - 1)]


def _build_prompts(foreground: np.ndarray, excluded: np.ndarray) -> list[Prompt]:
    """Prompt each connected component of `foreground` by its box and by points, and against `excluded` beside it."""
    prompts = []
    for component in find_components(foreground, KEYFRAME_CONFIG.max_object_count):
        points = make_point_prompt(find_interior_points(component, 5))
        prompts += [make_bounding_box_prompt(component) + points[:3], points]
        adjacent = excluded & dilate_mask(component, len(component) // 8)
        if adjacent.any():
            prompts.append(points[:3] + make_point_prompt(find_interior_points(adjacent, 2), PointType.BACKGROUND))
    return prompts


def _select_proposals(proposals: MaskProposals, scores: Tensor, is_taken: Tensor) -> Iterator[tuple[Tensor, float]]:
    """Greedily yield the logits [P] and the quality of the proposals that best explain `scores` [P].

    Proposals that overlap the pixels that are `is_taken` [P] are other objects, and are not considered.
    """
    config, masks = KEYFRAME_CONFIG, proposals.masks
    area, is_free = masks.sum(1).clamp(min=1), (~is_taken).float()
    is_eligible = 1 - masks @ is_free / area <= config.max_overlap
    has_high_score = masks @ scores / area > config.separate_object_score
    min_gain = (scores - config.neutral_score).relu() @ is_taken.float() * config.min_gain_ratio
    for _ in range(config.max_object_count):
        new_area = masks @ is_free
        gains = masks @ ((scores - config.neutral_score) * is_free)
        gains = gains - config.quality_weight * (1 - proposals.quality) * new_area
        is_separate = has_high_score & (1 - new_area / area <= config.max_overlap)
        gains = gains * (is_eligible & (is_separate | (gains > min_gain)))
        best_gain, quality = torch.stack([gains, proposals.quality])[:, gains.argmax()].tolist()
        if best_gain <= 0:
            return
        logits = proposals.blend_best(config.blend_sharpness * gains / best_gain)
        yield logits, quality
        is_free = is_free * (logits <= 0) * (1 - masks[gains.argmax()])
        min_gain = min_gain.clamp(min=config.min_gain_ratio * best_gain)


def _segment_region(
    generator: ProposalGenerator, region: Region, scores: np.ndarray, excluded: np.ndarray, taken: np.ndarray
) -> list[_SelectedMask]:
    """Return the masks that explain `scores` in `region`, the best first."""
    config, region_scores = KEYFRAME_CONFIG, generator.sample_region(scores, region)
    is_taken = resize_mask(taken[region.slices], generator.mask_size) > 0.5
    foreground = (region_scores > config.prompt_score) & ~is_taken
    if is_taken.any():  # without the rim that the coarse scores leave around those objects
        foreground = open_mask(foreground, config.remainder_radius)
    if not foreground.any():
        return []
    is_excluded = (generator.sample_region(excluded, region) > _EXCLUDED_CORE) & ~foreground
    prompts = _build_prompts(foreground, is_excluded)
    prompts += [make_point_prompt([point]) for point in find_interior_points(foreground, config.single_point_count)]
    tensors = (upload_array(array.ravel(), generator.device) for array in (region_scores, is_taken))
    proposals, selected = generator.propose_masks(region, prompts), []
    single_point_start = len(proposals.masks) // len(prompts) * (len(prompts) - config.single_point_count)
    for logits, quality in _select_proposals(proposals, *tensors):
        split_logits = find_split_logits(proposals, single_point_start, logits)
        first_object = None if split_logits is None else generator.render_mask(split_logits, region)
        selected.append(_SelectedMask(generator.render_mask(logits, region), quality, first_object))
    return selected


def _is_truncated(mask: np.ndarray, region: Region) -> bool:
    """Whether `mask` [H, W] reaches a side of `region` that is not a side of the image."""
    image = Region(0, 0, *get_image_size(mask))
    return any(a == b != c for a, b, c in zip(Region.from_mask(mask), region, image, strict=True))


def _remove_excluded_parts(object_ids: np.ndarray, excluded: np.ndarray) -> None:
    """Clear, in place, the thick parts of the objects that a label excludes. Patches are too coarse for thin ones."""
    probability, mask = cv2.resize(excluded, get_image_size(object_ids)), object_ids > 0
    radius = round(KEYFRAME_CONFIG.min_excluded_thickness * max(mask.shape))
    core = open_mask(mask & (probability > _EXCLUDED_CORE), radius)
    if core.any():
        removed = mask & dilate_mask(core, 2 * radius) & (probability > _EXCLUDED_EXTENT)
        object_ids[~select_components(mask & ~removed, mask & (probability < _EXCLUDED_EXTENT / 2))] = 0


def segment_keyframe(
    generator: ProposalGenerator,
    scores: np.ndarray,
    excluded: np.ndarray | None = None,
    taken: np.ndarray | None = None,
) -> KeyframeMask:
    """Segment the objects that a coarse score map indicates.

    Args:
        generator: SAM on an image of H×W pixels.
        scores: Normalized scores over the image at any resolution, float32 [h, w].
        excluded: The probability that a label excludes each pixel, float32 [h, w] in [0, 1].
        taken: bool [H, W]: pixels that prompts have already decided. Only other objects are returned.

    Returns:
        The objects. Where no proposal fits and nothing is `taken`, they are the thresholded scores, with quality 0.
    """
    config, size = KEYFRAME_CONFIG, generator.image_size
    excluded = np.zeros_like(scores) if excluded is None else excluded
    taken = np.zeros(size[::-1], bool) if taken is None else taken
    extent = select_components(scores > config.extent_score, scores > config.prompt_score)
    components = find_components(extent, config.max_object_count * config.max_batch_count)
    boxes = [Region.from_mask(component).rescale_from(get_image_size(scores), size) for component in components]
    object_ids, total_quality = np.zeros(size[::-1], np.int32), 0.0
    for box in _group_boxes(generator, boxes, config.max_region_count) if boxes else ():
        region, is_used = generator.add_margin(box), taken | (object_ids > 0)
        objects = _segment_region(generator, region, scores, excluded, is_used)
        if objects and _is_truncated(objects[0].mask, region):
            region = generator.add_margin(region)
            objects = _segment_region(generator, region, scores, excluded, is_used)
        for batch_count in range(1, config.max_batch_count):
            if len(objects) < batch_count * config.max_object_count:
                break
            is_used = is_used | np.any([one.mask for one in objects[-config.max_object_count :]], 0)
            objects += _segment_region(generator, region, scores, excluded, is_used)
        for one in objects:
            is_new = remove_small_components(one.mask & ~taken & (object_ids == 0))
            parts = [is_new] if one.first_object is None else [is_new & one.first_object, is_new & ~one.first_object]
            for part in sorted(parts, key=count_pixels, reverse=True):
                add_instance(object_ids, part)
            total_quality += one.quality * count_pixels(is_new)
    quality = total_quality / max(1, count_pixels(object_ids))
    if not object_ids.any() and not taken.any():
        object_ids[cv2.resize(scores, size) > config.prompt_score] = 1
    if excluded.any():
        _remove_excluded_parts(object_ids, excluded)
    return KeyframeMask(object_ids, quality)
