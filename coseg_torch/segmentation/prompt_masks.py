"""The objects that the user's clicks and boxes indicate in one image. A run and the page's preview both use this."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from coseg_torch.features.patch_features import PatchFeatureMap
from coseg_torch.segmentation.instance_separation import find_split_logits
from coseg_torch.segmentation.mask_ops import (
    Region,
    compute_containment,
    dilate_mask,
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
    make_box_prompt,
    make_point_prompt,
)
from coseg_torch.utils.tensor_ops import upload_array


@dataclass(frozen=True)
class PromptConfig:
    """Weights are on a proposal's log weight in the blend."""

    similarity_thresholds: tuple[float, ...] = (0.3, 0.5)
    """The patches that are this similar to the clicked one give further prompts, which reach the whole object."""
    similarity_temperature: float = 0.1
    affinity_temperature: float = 0.2
    quality_weight: float = 8.0
    cut_weight: float = 11.0
    """On the normalized cut of the patch affinities, which is high for a part of an object."""
    consensus_weight: float = 14.0
    """On the mean IoU with the other proposals."""
    detachment_weight: float = 20.0
    """On the fraction of the proposal that is not connected to the click."""
    fit_weight: float = 20.0
    """On the IoU with the user's box, or with the object that a further click corrects."""
    min_quality_ratio: float = 0.5
    """A click's proposals below this fraction of the best quality only vote. Around a tiny object, most are noise."""
    max_zoom_fraction: float = 0.06
    """A clicked object whose region has less of the image's area is segmented again in that region."""
    max_part_ratio: float = 0.5
    """What a click adds next to an object is a part of it, up to this fraction of its area."""
    max_overlap: float = 0.1
    """A larger clicked object with less of its area on an adjacent one is another instance."""


PROMPT_CONFIG = PromptConfig()
_VIOLATION_PENALTY = 100.0
"""Exceeds any difference between log weights."""


@dataclass(frozen=True)
class UserPrompt:
    """A click or a box, in pixels of the image that is segmented."""

    present: bool
    region: Region
    """One pixel for a click."""
    is_box: bool


@dataclass(frozen=True)
class PromptedObjects:
    """What the labels of one category decide in one image."""

    object_ids: np.ndarray
    """int32 [H, W]: one positive value for each indicated instance."""
    excluded: np.ndarray
    """bool [H, W]: objects and parts that are not the category."""
    is_complete: bool = False
    """Whether all other pixels are background, as with a mask label."""


def _locate_click(click: UserPrompt, region: Region) -> np.ndarray:
    """Return the (x, y) of `click` as fractions of `region`."""
    return (np.add(click.region[:2], 0.5) - region[:2]) / region.size


def _make_click_prompt(clicks: Sequence[UserPrompt], region: Region) -> Prompt:
    """Return those of the `clicks` that lie in `region` as one prompt."""
    points = [(_locate_click(click, region), click.present) for click in clicks]
    types = {True: PointType.FOREGROUND, False: PointType.BACKGROUND}
    return tuple((float(x), float(y), types[present]) for (x, y), present in points if 0 < x < 1 and 0 < y < 1)


def _penalize_violations(proposals: MaskProposals, prompt: Prompt, side: int) -> Tensor:
    """Return log weights [M] against the proposals that contradict a click of `prompt`."""
    misses = [proposals.masks[:, int(y * side) * side + int(x * side)] - point_type for x, y, point_type in prompt]
    return -_VIOLATION_PENALTY * torch.stack(misses).abs().sum(0)


def _compute_detached_fractions(proposals: MaskProposals, point: np.ndarray, side: int) -> Tensor:
    """Return the fraction [M] of each proposal that is not connected to `point`, (x, y) as fractions of the region."""
    marker = np.zeros((side, side), bool)
    marker[tuple((point[::-1] * side).astype(int))] = True
    masks = proposals.masks.view(-1, side, side).cpu().numpy() > 0
    attached = [compute_containment(mask, select_components(dilate_mask(mask, 1), marker)) for mask in masks]
    return upload_array(1 - np.array(attached, np.float32), proposals.masks.device)


def _mark_click(click: UserPrompt, shape: tuple[int, ...]) -> np.ndarray:
    """Return a bool image with the pixels around `click` set."""
    marker = np.zeros(shape, bool)
    marker[click.region.slices] = True
    return dilate_mask(marker, 2)


def _select_part(mask: np.ndarray, click: UserPrompt) -> np.ndarray:
    """Return the connected part of `mask` at `click`, without the slivers by which two outlines differ."""
    marker, radius = _mark_click(click, mask.shape), max(mask.shape) // 200 + 1
    core = select_components(open_mask(mask, radius), marker)
    return mask & dilate_mask(core, 2 * radius) if core.any() else select_components(mask, marker)


class PromptSegmenter:
    """Segments clicks and boxes in one image, whose whole-image `feature_map` has one row. Results are memoized."""

    def __init__(self, generator: ProposalGenerator, feature_map: PatchFeatureMap) -> None:
        self.generator, self._grid = generator, feature_map.grid
        descriptors = feature_map.get_descriptors()
        descriptors = F.normalize(descriptors - descriptors.mean(0) / 2, dim=1)  # discounts what all patches share
        self._cosines = descriptors @ descriptors.T
        self._masks: dict[tuple[UserPrompt, ...], np.ndarray] = {}

    def _find_similar_regions(self, click: UserPrompt) -> list[np.ndarray]:
        """Return, at the proposals' resolution, the connected regions of patches that resemble the clicked one."""
        config, point = PROMPT_CONFIG, _locate_click(click, self.generator.full_region)
        row, column = (point[::-1] * self._grid).astype(int)
        weights = (self._cosines[row * self._grid[1] + column] / config.similarity_temperature).softmax(0)
        similarity = cv2.resize((self._cosines @ weights).view(self._grid).cpu().numpy(), self.generator.mask_size)
        marker = np.zeros(similarity.shape, bool)
        marker[tuple((point[::-1] * marker.shape).astype(int))] = True
        levels = similarity[marker] * config.similarity_thresholds
        return [select_components((similarity > level) | marker, marker) for level in levels]

    def _compute_normalized_cuts(self, proposals: MaskProposals) -> Tensor:
        """Return the fraction [M] of each proposal's patch affinities that leaves it."""
        affinity = ((self._cosines - 1) / PROMPT_CONFIG.affinity_temperature).exp().fill_diagonal_(0)
        coverage = F.adaptive_avg_pool2d(proposals.masks.unflatten(1, self.generator.mask_size), self._grid).flatten(1)
        association = coverage @ affinity
        return (association * (1 - coverage)).sum(1) / association.sum(1).clamp(min=1e-6)

    def _blend_clicked(self, proposals: MaskProposals, clicks: Prompt, log_weights: Tensor | float) -> Tensor:
        config = PROMPT_CONFIG
        return proposals.blend_best(
            log_weights
            + config.quality_weight * proposals.quality
            + config.consensus_weight * proposals.pairwise_iou.mean(1)
            + _penalize_violations(proposals, clicks, self.generator.mask_size[0])
        )

    def _segment_click(self, click: UserPrompt, others: Sequence[UserPrompt]) -> np.ndarray:
        """Return the whole object at `click`, which does not reach the `others` clicks."""
        generator, region = self.generator, self.generator.full_region
        clicks = [UserPrompt(one is click, one.region, False) for one in (click, *others)]
        points = _make_click_prompt(clicks, region)
        prompts = [points]
        for similar in self._find_similar_regions(click):
            prompts += [points + make_point_prompt(find_interior_points(similar, 3))]
            prompts += [make_bounding_box_prompt(similar) + points]
        proposals = generator.propose_masks(region, prompts)
        detached = _compute_detached_fractions(proposals, _locate_click(click, region), generator.mask_size[0])
        penalty = PROMPT_CONFIG.cut_weight * self._compute_normalized_cuts(proposals)
        penalty += PROMPT_CONFIG.detachment_weight * detached
        is_noise = proposals.quality < PROMPT_CONFIG.min_quality_ratio * proposals.quality.max()
        penalty += _VIOLATION_PENALTY / 4 * is_noise
        if not click.present:  # the further prompts often reach a touching object, so they only vote
            penalty[len(penalty) // len(prompts) :] += _VIOLATION_PENALTY / 2
        mask = generator.render_mask(self._blend_clicked(proposals, points, -penalty), region)
        marker = _mark_click(click, mask.shape)
        zoomed = generator.add_margin(Region.from_mask(remove_small_components(mask) | marker))
        if zoomed.area < PROMPT_CONFIG.max_zoom_fraction * region.area:
            points = _make_click_prompt(clicks, zoomed)
            prompts = [points, make_bounding_box_prompt((mask | marker)[zoomed.slices]) + points]
            logits = self._blend_clicked(generator.propose_masks(zoomed, prompts), points, 0.0)
            mask = remove_small_components(generator.render_mask(logits, zoomed))
        return mask if mask[click.region.slices].all() else mask | marker

    def _segment_box(self, box: UserPrompt) -> np.ndarray:
        """Return the object that fills `box`, clipped to it."""
        generator, region = self.generator, self.generator.add_margin(box.region)
        corners = (np.reshape(box.region, (2, 2)) - region[:2]) / region.size
        proposals = generator.propose_masks(region, [make_box_prompt(*corners)])
        masks = proposals.masks.unflatten(1, generator.mask_size).cpu().numpy() > 0
        extents = np.array([Region.from_mask(remove_small_components(mask)) for mask in masks]).reshape(-1, 2, 2)
        extents = extents / generator.mask_size
        overlap = (np.minimum(extents[:, 1], corners[1]) - np.maximum(extents[:, 0], corners[0])).clip(min=0).prod(1)
        fit = overlap / (np.diff(extents, axis=1).prod((1, 2)) + np.diff(corners, axis=0).prod() - overlap)
        log_weights = PROMPT_CONFIG.fit_weight * upload_array(fit.astype(np.float32), generator.device)
        logits = proposals.blend_best(log_weights + PROMPT_CONFIG.quality_weight * proposals.quality)
        inside = np.zeros(generator.image_size[::-1], bool)
        inside[box.region.slices] = True
        mask = remove_small_components(generator.render_mask(logits, region) & inside)
        return mask if mask.any() else inside

    def _segment_object(self, prompt: UserPrompt, others: Sequence[UserPrompt] = ()) -> np.ndarray:
        key = (prompt, *others)
        if key not in self._masks:
            self._masks[key] = self._segment_box(prompt) if prompt.is_box else self._segment_click(prompt, others)
        return self._masks[key]

    def _find_corrected_part(self, mask: np.ndarray, click: UserPrompt, kept: Sequence[UserPrompt]) -> np.ndarray:
        """Return the part that `click` adds to the object `mask` or removes from it. The `kept` clicks stay inside."""
        generator, region = self.generator, self.generator.full_region
        coverage = resize_mask(mask, generator.mask_size)
        points = _make_click_prompt([click, *kept], region)
        anchors = points if kept else points + make_point_prompt(find_interior_points(coverage >= coverage.max(), 1))
        prompts = [anchors, make_bounding_box_prompt(mask | _mark_click(click, mask.shape)) + anchors]
        proposals, previous = generator.propose_masks(region, prompts), upload_array(coverage, generator.device)
        intersection = proposals.masks @ previous.flatten()
        fit = intersection / (proposals.masks.sum(1) + previous.sum() - intersection).clamp(min=1)
        corrected = generator.render_mask(
            self._blend_clicked(proposals, points, PROMPT_CONFIG.fit_weight * fit), region
        )
        part = _select_part(corrected & ~mask if click.present else mask & ~corrected, click)
        if not part[click.region.slices].all():  # SAM ignored the click, so take its smallest proposal there
            alone = generator.propose_masks(region, [make_point_prompt([_locate_click(click, region)])])
            smallest = generator.render_mask(alone.logits[alone.masks.sum(1).argmin()], region)
            part = _select_part((smallest | _mark_click(click, mask.shape)) & (mask != click.present), click)
        for other in kept:
            part &= ~_mark_click(other, mask.shape)
        return part

    def _separate_clicked_objects(
        self, object_ids: np.ndarray, click: UserPrompt, earlier: Sequence[UserPrompt]
    ) -> None:
        """Split the object under `click` in place, if SAM sees one object there and another at the `earlier` clicks."""
        generator, region = self.generator, self.generator.full_region
        mask = object_ids == object_ids[click.region.slices].item()
        kept = [one for one in earlier if one.present and not one.is_box and mask[one.region.slices].all()]
        if not kept:
            return
        prompts = [make_point_prompt([_locate_click(one, region)]) for one in (click, *kept)]
        coverage = upload_array(resize_mask(mask, generator.mask_size).ravel(), generator.device)
        proposals = generator.propose_masks(region, prompts)
        # A click inside the mask corrects nothing, so it marks an instance even if one point also proposes the whole.
        logits = find_split_logits(proposals, len(proposals.masks), coverage - 0.5)
        if logits is not None:
            side = generator.render_mask(logits, region)
            part = mask & (side == side[click.region.slices].item())
            if not any(part[one.region.slices].all() for one in kept):
                object_ids[part] = object_ids.max() + 1

    def _add_click(self, object_ids: np.ndarray, click: UserPrompt, earlier: Sequence[UserPrompt]) -> None:
        """Add a missing part to an adjacent object of `object_ids`, or else a new object."""
        if object_ids[click.region.slices].all():
            self._separate_clicked_objects(object_ids, click, earlier)
            return
        mask, object_id = self._segment_object(click), object_ids.max() + 1
        added = _select_part(mask & (object_ids == 0), click) if object_ids[mask].any() else mask
        neighbors = object_ids[dilate_mask(added, 3) & (object_ids > 0)]
        if len(neighbors):
            neighbor = object_ids == np.bincount(neighbors).argmax()
            kept = [one for one in earlier if one.present and not one.is_box and neighbor[one.region.slices].all()]
            max_part_area = PROMPT_CONFIG.max_part_ratio * neighbor.sum()
            own = self._segment_object(replace(click, present=False), kept)  # the narrower reading of the click
            is_large = own.sum() >= max_part_area and compute_containment(own, neighbor) < PROMPT_CONFIG.max_overlap
            if is_large or not neighbor[dilate_mask(own, 3)].any():
                added = _select_part(own & (object_ids == 0), click)
            else:
                part = self._find_corrected_part(neighbor, click, kept) & (object_ids == 0)
                if min(part.sum(), added.sum()) < max_part_area:
                    added, object_id = min(part, added, key=np.count_nonzero), object_ids[neighbor][0]
        object_ids[added] = object_id

    def _find_excluded(self, object_ids: np.ndarray, prompt: UserPrompt, others: Sequence[UserPrompt]) -> np.ndarray:
        """Return what a negative `prompt` removes: a part of a prompted object, or else a whole other object."""
        positives = [one for one in others if one.present and not one.is_box and one.region != prompt.region]
        if prompt.is_box:
            mask = self._segment_object(prompt)
            return mask & (object_ids == 0) if compute_containment(object_ids > 0, mask) > 0.5 else mask
        if object_id := object_ids[prompt.region.slices].item():
            target = object_ids == object_id
            return self._find_corrected_part(target, prompt, [p for p in positives if target[p.region.slices].all()])
        return self._segment_object(prompt, positives) & (object_ids == 0)

    def segment_prompts(self, prompts: Sequence[UserPrompt]) -> PromptedObjects:
        """Apply one category's `prompts`, the boxes first and then the clicks in the order in which they were made."""
        shape = self.generator.image_size[::-1]
        object_ids, excluded = np.zeros(shape, np.int32), np.zeros(shape, bool)
        ordered = sorted(prompts, key=lambda one: (not (one.is_box and one.present), -one.is_box * one.region.area))
        for index, prompt in enumerate(ordered):
            if not prompt.present:
                removed = self._find_excluded(object_ids, prompt, ordered[:index])
                object_ids[removed], excluded[removed] = 0, True
            elif prompt.is_box:
                object_ids[self._segment_object(prompt)] = index + 1
            else:
                previous = object_ids > 0
                self._add_click(object_ids, prompt, ordered[:index])
                if not excluded[prompt.region.slices].all():  # an earlier negative prompt still holds
                    object_ids[excluded & ~previous] = 0
        return PromptedObjects(object_ids, excluded & (object_ids == 0))
