"""Which of SAM's masks in one image are instances: a mask of two touching objects is split, and a part is merged."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from coseg_torch.segmentation.mask_ops import count_pixels, dilate_mask
from coseg_torch.segmentation.mask_proposals import MaskProposals


@dataclass(frozen=True)
class InstanceSeparationConfig:
    min_quality: float = 0.45
    """From this `MaskProposals.quality`, a proposal is evidence of one object."""
    min_whole_quality: float = 0.35
    min_whole_iou: float = 0.75
    """A single point's proposal with this quality and IoU to a mask shows that the mask is one object."""
    min_containment: float = 0.85
    """The fraction of each of the two objects that lies in the mask."""
    min_coverage: float = 0.65
    """The fraction of the mask that exactly one of the two covers."""
    min_area_ratio: float = 0.2
    """Of two touching masks, one with less of their total area is a part of the other."""


INSTANCE_SEPARATION_CONFIG = InstanceSeparationConfig()
_CONTACT_RADIUS = 2
"""In pixels."""


def find_split_logits(proposals: MaskProposals, single_point_start: int, logits: Tensor) -> Tensor | None:
    """Find two touching objects in one mask.

    Args:
        proposals: M proposals of P pixels.
        single_point_start: The proposals from this index on were prompted by one point each. One point gives a
            person with both shirt and trousers, but seldom two people.
        logits: The mask, float32 [P].

    Returns:
        Logits [P] whose sign tells the two objects apart, or None if the mask is one object.
    """
    config, mask = INSTANCE_SEPARATION_CONFIG, (logits > 0).float()
    clipped, areas, area = proposals.masks * mask, proposals.masks.sum(1), mask.sum().clamp(min=1)
    inside, is_reliable = clipped.sum(1), proposals.quality > config.min_quality
    iou = inside / (areas + area - inside)
    is_whole = (proposals.quality > config.min_whole_quality) & (iou > config.min_whole_iou)
    is_candidate = is_reliable & (inside > config.min_containment * areas) & (inside > config.min_area_ratio * area)
    coverage = (inside[:, None] + inside - 2 * clipped @ clipped.T) / area
    is_pair = is_candidate[:, None] & is_candidate & (coverage > config.min_coverage) & ~is_whole[:, None] & ~is_whole
    pair_scores = is_pair * coverage * torch.minimum(proposals.quality[:, None], proposals.quality)
    if not is_pair.any() or is_whole[single_point_start:].any():
        return None
    first, second = divmod(int(pair_scores.argmax()), len(areas))
    return proposals.logits[first] - proposals.logits[second]


def add_instance(object_ids: np.ndarray, mask: np.ndarray) -> None:
    """Write the bool `mask` into `object_ids` [H, W] under a new id, or that of a much larger adjacent object."""
    contacts, object_id = np.bincount(object_ids[dilate_mask(mask, _CONTACT_RADIUS)])[1:], object_ids.max() + 1
    if contacts.any():
        neighbor_id, area = contacts.argmax() + 1, count_pixels(mask)
        if area < INSTANCE_SEPARATION_CONFIG.min_area_ratio * (area + count_pixels(object_ids == neighbor_id)):
            object_id = neighbor_id
    object_ids[mask] = object_id
