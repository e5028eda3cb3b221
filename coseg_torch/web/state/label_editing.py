"""What each action on a frame does to the labels. A new label replaces those that contradict it.

Clicks and boxes stay prompts, from which the preview and the run segment the object. Only keeping or painting saves a
mask label, which the run keeps exactly. On a frame that has one, a click or box edits that mask.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from coseg_torch.annotations import Label
from coseg_torch.errors import InputError
from coseg_torch.web import mask_editing
from coseg_torch.web.frame_masks import DisplayedMask, FrameMasks
from coseg_torch.web.state.label_operations import (
    are_contradictory,
    is_absence,
    is_rejection,
    is_user_mask,
    remove_labels,
)

_SAME_POINT_RADIUS = 0.25  # of the square root of an object's area; opposite clicks this close are not a refinement


@dataclass(frozen=True)
class LabelEditor:
    """Each action returns all labels as they are after it. `save_mask` writes a mask to a file."""

    frame_masks: FrameMasks
    category: str
    save_mask: Callable[[np.ndarray], Path]

    def __post_init__(self) -> None:
        if (record := self.frame_masks.record) and record.corrected:
            raise InputError(f"you corrected this mask in {record.mask_path}, which wins; edit or delete that file")

    @property
    def labels(self) -> Sequence[Label]:
        return self.frame_masks.label_state.labels

    def create_label(self, present: bool, **fields: Any) -> Label:
        return Label(self.frame_masks.video.name, self.frame_masks.frame_index, present, self.category, **fields)

    def add_prompt(self, prompt: Label) -> list[Label]:
        """Add a positive or negative click or box."""
        frame_labels = self.frame_masks.get_labels(self.category)
        if any(map(is_user_mask, frame_labels)):
            return self._edit_user_mask(prompt)
        if prompt.present:
            masks = [label.read_mask() for label in frame_labels if is_rejection(label)]
            revoked = [mask for mask in masks if _covers_label(mask, prompt)]
            obsolete = [
                label
                for label in frame_labels
                if not label.present and label.has_prompt and any(_covers_label(mask, label) for mask in revoked)
            ]
        else:
            obsolete = self._find_mistaken_prompts(prompt)

        def is_replaced(label: Label) -> bool:
            is_duplicate = (label.click, label.box) == (prompt.click, prompt.box)
            return is_duplicate or label in obsolete or are_contradictory(label, prompt)

        return [*remove_labels(self.labels, prompt, is_replaced), prompt]

    def apply_stroke(self, region: np.ndarray, present: bool, instances: bool) -> list[Label]:
        displayed = self._compose_mask().values
        values = mask_editing.add_stroke(displayed, region, instances) if present else displayed * ~region
        return list(self.labels) if np.array_equal(values, displayed) else self.set_mask(values)

    def keep_mask(self) -> list[Label]:
        displayed = self._compose_mask()
        return list(self.labels) if displayed.origin in ("user", "none") else self.set_mask(displayed.values)

    def accept_object(self, region: np.ndarray, box: Sequence[int]) -> list[Label]:
        """Accept the result's object in `region`, with the edits that the page shows.

        A mask label would also assert the frame's other objects, so beside those the object gets its `box` instead.
        """
        editor = self._with_labels(self.revoke_rejection(region))
        displayed = editor._compose_mask()
        values, is_shown = displayed.values, displayed.values[region].any()
        if displayed.origin == "user" and is_shown:
            return list(editor.labels)
        if not is_shown:
            values = mask_editing.add_object(values, region, separate=True)
        if displayed.origin != "user" and np.count_nonzero(np.unique(values)) > 1:
            return editor.add_prompt(self.create_label(True, box=tuple(box)))
        return editor.set_mask(values)

    def revoke_rejection(self, region: np.ndarray) -> list[Label]:
        """Remove the labels that say that the object in `region` is absent or of another category."""

        def is_revoked(label: Label) -> bool:
            return is_absence(label) or (is_rejection(label) and _covers_label(region, label))

        return remove_labels(self.labels, self.create_label(True), is_revoked)

    def reject_object(self, region: np.ndarray) -> list[Label]:
        """Label `region` as not of the category. That says nothing of the rest of the frame."""
        rejection = self.create_label(False, mask=self.save_mask(region.view(np.uint8)))

        def is_replaced(label: Label) -> bool:
            return label.mask == rejection.mask or (label.present and label.has_prompt and _covers_label(region, label))

        labels = [*remove_labels(self.labels, rejection, is_replaced), rejection]
        for label in self.frame_masks.get_labels(self.category):
            if is_user_mask(label) and is_replaced(label):
                remainder = mask_editing.remove_instances(label.read_mask(), region)
                labels += [self.create_label(True, mask=self.save_mask(remainder))] if remainder.any() else []
        return labels

    def set_mask(self, values: np.ndarray) -> list[Label]:
        """Make `values` the frame's whole truth for the category, and remove its pixels from other categories."""

        def is_superseded(label: Label) -> bool:
            is_negative_prompt = not label.present and label.has_prompt
            return not is_negative_prompt or _covers_label(values, label)

        labels = remove_labels(self.labels, self.create_label(True), is_superseded)
        labels.append(
            self.create_label(True, mask=self.save_mask(values)) if values.any() else self.create_label(False)
        )
        for other in self.frame_masks.labels:
            if other.category == self.category or not (other.present and other.has_prompt) or other.box:
                continue
            if _covers_label(values, other):
                scope = replace(other, frames=self.create_label(True).frames)
                labels = remove_labels(labels, scope, partial(operator.is_, other))
                if other.mask is not None and (remainder := other.read_mask() * (values == 0)).any():
                    labels.append(replace(scope, mask=self.save_mask(remainder)))
        return labels

    def _edit_user_mask(self, prompt: Label) -> list[Label]:
        values = self._compose_mask().values
        if prompt.present:
            region = self.frame_masks.predict_mask([prompt]) != 0
            return self.set_mask(mask_editing.add_object(values, region, separate=prompt.box is not None))
        labels = remove_labels(
            self.labels, prompt, lambda label: (label.click, label.box) == (prompt.click, prompt.box)
        )
        editor = self._with_labels([*labels, prompt])
        if not values[_get_slices(prompt)].any():
            return list(editor.labels)
        remainder = values * (self.frame_masks.predict_mask([prompt], values) != 0)
        return editor.set_mask(remainder) if remainder.any() else editor.reject_object(values != 0)

    def _find_mistaken_prompts(self, negative: Label) -> list[Label]:
        """Return the positive prompts that `negative` revokes, because it is about their whole object.

        That is so if it repeats a click, or if it selects one of several prompted objects. Otherwise it refines.
        """
        frame_labels = self.frame_masks.get_labels(self.category)
        positives = [label for label in frame_labels if label.present and label.has_prompt]
        if not positives or not (values := self._compose_mask().values)[_get_center(negative)]:
            return []
        instance = values == values[_get_center(negative)]
        prompts = [label for label in positives if _covers_label(instance, label)]
        radius = _SAME_POINT_RADIUS * math.sqrt(np.count_nonzero(instance))
        repeated = [
            label for label in prompts if label.click and math.dist(*map(_get_center, (label, negative))) < radius
        ]
        if repeated or len(prompts) == len(positives):
            return repeated
        region = self.frame_masks.predict_mask([replace(negative, present=True)])
        return [label for label in prompts if _covers_label(region, label)]

    def _compose_mask(self) -> DisplayedMask:
        return self.frame_masks.compose_mask(self.category)

    def _with_labels(self, labels: Sequence[Label]) -> "LabelEditor":
        return replace(self, frame_masks=self.frame_masks.with_labels(labels))


def _covers_label(values: np.ndarray, label: Label) -> bool:
    """Whether a mask covers a label's click, its box's center, or part of its mask."""
    return bool(values[label.read_mask() != 0].any() if label.mask is not None else values[_get_center(label)])


def _get_center(label: Label) -> tuple[int, int]:
    """Return the row and column of a click, or of a box's center."""
    rows, columns = _get_slices(label)
    return (rows.start + rows.stop - 1) // 2, (columns.start + columns.stop - 1) // 2


def _get_slices(label: Label) -> tuple[slice, slice]:
    """Return the rows and columns of a click or box."""
    x, y, width, height = label.box or (*(label.click or ()), 1, 1)
    return slice(int(y), int(y) + max(1, int(height))), slice(int(x), int(x) + max(1, int(width)))
