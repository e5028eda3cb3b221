"""Application of prompted objects to an existing mask, for previews between two runs."""

from itertools import count

import numpy as np

from coseg_torch.segmentation.mask_ops import compute_containment, dilate_mask, open_mask, select_components
from coseg_torch.segmentation.prompt_masks import PROMPT_CONFIG, PromptedObjects


def _remove_object(object_ids: np.ndarray, mask: np.ndarray, min_remainder_area: float) -> None:
    """Clear `mask` in place, with the slivers and the parts under `min_remainder_area` that it leaves beside it."""
    radius = max(mask.shape) // 100 + 1
    object_ids[mask] = 0
    adjacent = select_components(object_ids > 0, dilate_mask(mask, 2))
    kept = adjacent & dilate_mask(open_mask(adjacent, radius), radius)
    kept = adjacent & (kept | select_components(adjacent & ~dilate_mask(mask, radius), kept))
    object_ids[adjacent & ~kept if np.count_nonzero(kept) >= min_remainder_area else adjacent] = 0


def merge_prompted_objects(current: np.ndarray, prompted: PromptedObjects, boxes: np.ndarray) -> np.ndarray:
    """Return the instance ids, int32 [H, W], after the prompts. Objects that no prompt touches stay.

    Args:
        current: Integer [H, W], 0 for background.
        prompted: The prompts' objects. One that mostly coincides with a current object takes its id.
        boxes: bool [H, W]: the positive boxes. A boxed object replaces the current one, and a clicked one extends it.
    """
    object_ids = current.astype(np.int32)
    if prompted.excluded.any():
        _remove_object(object_ids, prompted.excluded, 0)
    used_ids = {0}
    for value in np.unique(prompted.object_ids[prompted.object_ids > 0]):
        mask = prompted.object_ids == value
        counts = np.bincount(object_ids[dilate_mask(mask, 2)], minlength=2)
        object_id = int(counts[1:].argmax()) + 1
        if not counts[object_id] or object_id in used_ids:
            object_id = next(one for one in count(1) if one not in used_ids and not (object_ids == one).any())
        elif compute_containment(mask, boxes) == 1:
            _remove_object(object_ids, mask, PROMPT_CONFIG.max_part_ratio * np.count_nonzero(mask))
        object_ids[mask] = object_id
        used_ids.add(object_id)
    return object_ids
