"""One category's pixel masks in a clip: SAM's on the keyframes, and the minimum of Eq. 1 on the other frames."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch

from coseg_torch.classification.mil_boost import Booster
from coseg_torch.features.clip import index_fields
from coseg_torch.media.source import Size
from coseg_torch.segmentation.boundary_refinement import align_logits_with_mask, refine_masks
from coseg_torch.segmentation.energy import Energy
from coseg_torch.segmentation.keyframe_supervision import KeyframeSupervision, build_supervised_energy
from coseg_torch.segmentation.mask_ops import remove_small_components, resize_mask
from coseg_torch.segmentation.mask_propagation import find_adjacent_keyframes
from coseg_torch.segmentation.mask_quality import compute_cut_stability
from coseg_torch.utils.timing import time_stage

_MIN_AGREEMENT_WITHOUT_CUT = 0.9
"""A frame whose two warped masks have this IoU takes their blend, which the cut does not improve."""


@dataclass(frozen=True)
class CategoryMasks:
    """One category in T frames."""

    masks: list[np.ndarray]
    """bool [height, width], possibly empty."""
    outline_confidence: np.ndarray
    """[T] in [0, 1]: SAM's quality on the adjacent keyframes, or without SAM the stability of the cut."""


def segment_without_keyframes(
    energy: Energy, layers: Sequence[Booster], images: Sequence[np.ndarray], size: Size
) -> CategoryMasks:
    """Minimize `energy` with the auto-context `layers`, and refine its masks on the T RGB `images` at `size`."""
    result, superpixels = energy.run_rounds(layers)[-1], energy.graph.superpixels
    with time_stage("boundaries"):
        masks = refine_masks(images, superpixels, align_logits_with_mask(result.logits, result.mask), size)
    return CategoryMasks(masks, compute_cut_stability(result.logits, superpixels.area).cpu().numpy())


def _interpolate_quality(supervision: KeyframeSupervision, shot_ids: np.ndarray) -> np.ndarray:
    quality = np.zeros(len(shot_ids))
    quality[list(supervision.keyframes)] = [keyframe.quality for keyframe in supervision.keyframes.values()]
    adjacent = find_adjacent_keyframes(shot_ids, np.array(sorted(supervision.keyframes)))
    return (quality[adjacent] * supervision.warped.weight.cpu().numpy()).sum(0)


def segment_between_keyframes(
    energy: Energy,
    supervision: KeyframeSupervision,
    layers: Sequence[Booster],
    images: Sequence[np.ndarray],
    size: Size,
) -> CategoryMasks:
    """Propagate the keyframes' masks to all frames. See `segment_without_keyframes` for the arguments."""
    votes, keyframes = supervision.warped.compute_votes(), supervision.keyframes
    is_settled = (supervision.warped.compute_agreement() >= _MIN_AGREEMENT_WITHOUT_CUT) & (votes > 0).flatten(1).any(1)
    masks = {offset: resize_mask(one.mask, size) > 0.5 for offset, one in keyframes.items()}
    masks = {t: mask for t, mask in masks.items() if mask.any() or not energy.requires_mask[t]}
    settled = [t for t in is_settled.nonzero()[:, 0].tolist() if t not in masks]
    for offset, frame_votes in zip(settled, votes[settled].cpu().numpy(), strict=True):
        masks[offset] = remove_small_components(cv2.resize(frame_votes, size) > 0)
    if unsettled := [offset for offset in range(len(images)) if offset not in masks]:
        offsets = sorted({*unsettled, *keyframes})  # the keyframes train the appearance model
        supervised = build_supervised_energy(energy, supervision.scores, votes, offsets)
        result = supervised.run_rounds(layers)[-1] if layers else supervised.run_round(None)
        rows = torch.tensor(np.searchsorted(offsets, unsettled), device=votes.device)
        superpixels, logits = index_fields(supervised.graph.superpixels, rows), result.logits[rows]
        with time_stage("boundaries"):
            logits = align_logits_with_mask(logits, result.mask[rows])
            refined = refine_masks([images[t] for t in unsettled], superpixels, logits, size, votes[unsettled])
        masks |= zip(unsettled, refined, strict=True)
    quality = _interpolate_quality(supervision, energy.graph.clip.shot_ids.cpu().numpy())
    return CategoryMasks([masks[offset] for offset in range(len(images))], quality)
