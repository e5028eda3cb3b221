"""Resolves the contradictions between the labels of two categories that become one."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from coseg_torch.annotations import Label
from coseg_torch.web import mask_editing
from coseg_torch.web.state.label_operations import compute_label_id, is_user_mask, list_removed_labels, remove_labels
from coseg_torch.web.state.session import Session


def merge_labels(session: Session, source: str, target: str) -> tuple[list[Label], list[Label]]:
    """Return all labels after merging category `source` into `target`, and those that no longer hold in full.

    The merged category is the union of the two. A negative label of one is therefore dropped on the frames where the
    other is labeled or was found, and a mask label of one also gets the other's mask.
    """
    original = labels = list(session.snapshot.label_state.labels)
    for category, other in ((source, target), (target, source)):
        for scope in _list_present_ranges(session, other):
            labels = remove_labels(labels, replace(scope, category=category), lambda label: not label.present)
    contradicted = list_removed_labels(original, labels)

    mask_labels = [label for label in labels if label.category in (source, target) and is_user_mask(label)]
    labels = [replace(label, category=target) if label.category == source else label for label in labels]
    for video, frame_index in dict.fromkeys((label.video, frame) for label in mask_labels for frame in label.frames):
        path = _save_union(session, video, frame_index, (target, source))
        union = Label(video, frame_index, True, target, mask=path)
        labels = [*remove_labels(labels, union, lambda label: label.present and label.has_prompt), union]
    return _remove_duplicates(labels, target), contradicted


def _list_present_ranges(session: Session, category: str) -> list[Label]:
    snapshot = session.snapshot
    ranges = [label for label in snapshot.label_state.labels if label.category == category and label.present]
    for track in snapshot.list_tracks(category):
        ranges.append(Label(track.video.name, range(track.frames[0], track.frames[-1] + 1)))
    return ranges


def _save_union(session: Session, video: str, frame_index: int, categories: Sequence[str]) -> Path:
    frame_masks = session.get_frame_masks(session.get_video(video), frame_index)
    values, added = (frame_masks.compose_mask(category).values for category in categories)
    for value in np.unique(added[added != 0]):
        values = mask_editing.add_object(values, added == value, separate=True)
    return session.label_store.save_mask(values)


def _remove_duplicates(labels: list[Label], category: str) -> list[Label]:
    """Drop repeated prompts, and shorten overlapping frame labels so that each frame has one."""
    for label in [label for label in labels if label.category == category and not label.has_prompt]:
        labels = [*remove_labels(labels, label, lambda other: not other.has_prompt), label]
    return list({compute_label_id(label): label for label in labels}.values())
