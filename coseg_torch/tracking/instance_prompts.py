"""Constraints on instances from the user's clicks, boxes and masks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Literal

import numpy as np
from torch import Tensor

from coseg_torch.tracking.foreground import ForegroundSuperpixels
from coseg_torch.tracking.merging import PairConstraints
from coseg_torch.tracking.track import Track, compute_assignment_costs

_MIN_CONTAINMENT = 0.9
"""A track with this fraction of its area inside a box is a part of the boxed object."""
_MIN_DUPLICATE_IOU = 0.9
"""Two boxes or masks with this IoU mark the same instance."""
_MAX_OUTSIDE_RATIO = 0.15
"""The part of a track outside a box is another object if it exceeds this fraction of the part inside."""


@dataclass(frozen=True)
class InstancePrompt:
    """One instance in one frame. Two prompts in a frame mark two instances."""

    position: int
    """The frame's offset in the clip."""
    superpixels: Tensor
    """[S] bool: those under the click, with their centers in the box, or under one value of the mask."""
    kind: Literal["click", "box", "mask", "proposal"]
    """A proposal is one of SAM's masks. It may hold several objects, so it splits tracks but never joins them."""


def enforce_instance_prompts(
    prompts: Sequence[InstancePrompt],
    foreground: ForegroundSuperpixels,
    track_ids: np.ndarray,
    constraints: PairConstraints,
    allocate_child_id: Callable[[int], int],
) -> None:
    """Modify one frame's `track_ids` [n] in place to satisfy its `prompts`, and add what they imply to `constraints`.

    `allocate_child_id` returns the ID of a new track that splits off the given one.
    """
    if len(prompts) == 1 and prompts[0].kind == "mask":  # a binary mask may cover any number of objects
        return
    selections = [(prompt.kind, prompt.superpixels.cpu().numpy()[foreground.indices]) for prompt in prompts]
    instances = _remove_duplicates([(kind, inside) for kind, inside in selections if inside.any()])
    initial_ids, instance_ids = track_ids.copy(), list[int]()
    for _, inside in instances:
        best_id = max(np.unique(initial_ids[inside]).tolist(), key=lambda key: _compute_iou(initial_ids == key, inside))
        instance_ids.append(best_id if best_id not in instance_ids else -best_id)  # negative: already taken
    for track_id in {abs(instance_id) for instance_id in instance_ids}:
        indices = [index for index, instance_id in enumerate(instance_ids) if abs(instance_id) == track_id]
        for index in indices[1:]:
            instance_ids[index] = allocate_child_id(track_id)
        selected = initial_ids == track_id
        masks = [instances[index][1] & selected for index in indices]
        mask_ids = [instance_ids[index] for index in indices]
        outside = selected & ~np.any(masks, 0)
        has_only_boxes = all(instances[index][0] == "box" for index in indices)
        if has_only_boxes and outside.sum() > _MAX_OUTSIDE_RATIO * (selected & ~outside).sum():
            masks, mask_ids = [*masks, outside], [*mask_ids, allocate_child_id(track_id)]
        assignment = _assign_to_masks(foreground[selected], [mask[selected] for mask in masks])
        track_ids[selected] = np.take(mask_ids, assignment)
        constraints.distinct.update(map(frozenset, combinations(mask_ids, 2)))
    constraints.distinct.update(map(frozenset, combinations(instance_ids, 2)))
    for (kind, inside), instance_id in zip(instances, instance_ids, strict=True):
        for other_id in set(track_ids[inside].tolist()) - set(instance_ids):
            if inside[track_ids == other_id].mean() >= _MIN_CONTAINMENT and kind in ("box", "mask"):
                constraints.same_box.add(frozenset((instance_id, other_id)))
        if kind == "mask":
            track_ids[inside] = instance_id


def _remove_duplicates(selections: list[tuple[str, np.ndarray]]) -> list[tuple[str, np.ndarray]]:
    """Drop each click inside a box or mask, and each further box on the same superpixels."""
    unique: list[tuple[str, np.ndarray]] = []
    for kind, inside in sorted(selections, key=lambda item: item[0] == "click"):
        if not any(
            other[inside].all() if kind == "click" else _compute_iou(other, inside) >= _MIN_DUPLICATE_IOU
            for _, other in unique
        ):
            unique.append((kind, inside))
    return unique


def _compute_iou(first: np.ndarray, second: np.ndarray) -> float:
    return (first & second).sum() / (first | second).sum()


def _assign_to_masks(region: ForegroundSuperpixels, masks: list[np.ndarray]) -> np.ndarray:
    """Return, for each superpixel, the index of the only bool mask that contains it, or else of the most similar."""
    mask_counts = np.sum(masks, 0)
    cores = [mask & (mask_counts == 1) if (mask & (mask_counts == 1)).any() else mask for mask in masks]
    nearest = compute_assignment_costs(region, [Track.from_observation(region[core], 0) for core in cores], 0).argmin(1)
    return np.where(mask_counts == 1, np.argmax(masks, 0), nearest)
