"""Operations on lists of labels that need no masks from a network or a result."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from coseg_torch.annotations import Label
from coseg_torch.results.run_info import LabelSummary

_PLURALS = {"click": "clicks", "box": "boxes", "mask": "masks", "frames": "frame labels"}
_SINGULARS = {"frames": "frame label"}


def compute_label_id(label: Label) -> str:
    mask = label.mask if isinstance(label.mask, Path | None) else LabelSummary.from_label(label).prompt
    content = label.video, label.frames, label.category, label.present, label.click, label.box, str(mask)
    return hashlib.sha256(ascii(content).encode()).hexdigest()[:16]


def get_label_kind(label: Label) -> str:
    return "mask" if label.mask is not None else "box" if label.box else "click" if label.click else "frames"


def is_user_mask(label: Label) -> bool:
    """Whether the label is its frame's whole truth for its category."""
    return label.present and label.mask is not None


def is_rejection(label: Label) -> bool:
    return not label.present and label.mask is not None


def is_absence(label: Label) -> bool:
    return not label.present and not label.has_prompt


def remove_labels(labels: Iterable[Label], scope: Label, predicate: Callable[[Label], bool]) -> list[Label]:
    """Remove the video, frames and category of `scope` from the labels that satisfy `predicate`."""
    remaining, removed = [], scope.frames
    for label in labels:
        start, stop = label.frames.start, label.frames.stop
        overlaps = start < removed.stop and removed.start < stop
        if overlaps and (label.video, label.category) == (scope.video, scope.category) and predicate(label):
            parts = range(start, removed.start), range(removed.stop, stop)
            remaining += [replace(label, frames=part) for part in parts if part]
        else:
            remaining.append(label)
    return remaining


def set_presence(labels: Sequence[Label], new: Label, toggle: bool = True) -> list[Label]:
    """Label frames present or absent. With `toggle`, remove that label if all of the frames have it already."""
    same = [label for label in labels if not label.has_prompt and label.present == new.present]
    if _count_frames(same) - _count_frames(remove_labels(same, new, lambda _: True)) >= len(new.frames):
        return remove_labels(labels, new, lambda label: not label.has_prompt) if toggle else list(labels)
    return [*remove_labels(labels, new, lambda label: not label.has_prompt or are_contradictory(label, new)), new]


def are_contradictory(first: Label, second: Label) -> bool:
    """Whether two labels of one category cannot both hold on a frame."""
    if first.present == second.present:
        return is_user_mask(first) and is_user_mask(second)
    same_prompt = (first.click, first.box, first.mask) == (second.click, second.box, second.mask)
    return is_absence(first) or is_absence(second) or same_prompt


def remove_contradictions(labels: Sequence[Label], winners: Iterable[Label]) -> list[Label]:
    """Remove from `labels` the frames on which they contradict one of `winners`."""
    remaining = list(labels)
    for winner in winners:
        remaining = remove_labels(remaining, winner, lambda label: are_contradictory(label, winner))  # noqa: B023
    return remaining


def add_missing_labels(labels: Sequence[Label], others: Iterable[Label]) -> list[Label]:
    """Add those of `others` that neither repeat nor contradict `labels`."""
    known, merged = set(map(LabelSummary.from_label, labels)), list(labels)
    for label in remove_contradictions([one for one in others if LabelSummary.from_label(one) not in known], labels):
        merged = [*merged, label] if label.has_prompt else set_presence(merged, label, toggle=False)
    return merged


def list_removed_labels(before: Iterable[Label], after: Iterable[Label]) -> list[Label]:
    """Return the labels of `before` that were removed or shortened."""
    remaining = set(after)
    return [label for label in before if label not in remaining]


def format_label_counts(labels: Iterable[Label]) -> str:
    """Return text such as "2 clicks and 1 mask"."""
    counts = Counter(map(get_label_kind, labels))
    *others, last = (
        f"{count} {_PLURALS[kind] if count > 1 else _SINGULARS.get(kind, kind)}" for kind, count in counts.items()
    )
    return f"{', '.join(others)} and {last}" if others else last


def _count_frames(labels: Iterable[Label]) -> int:
    return sum(len(label.frames) for label in labels)
