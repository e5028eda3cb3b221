"""Assigns frames to the training and validation splits, keeping each video and its copies on one side."""

import zlib
from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations

import numpy as np

from coseg_torch.results.exports.frames import ExportFrame
from coseg_torch.results.exports.options import GOOD_SCORE
from coseg_torch.results.exports.selection import Selection, SignatureLoader
from coseg_torch.results.exports.similarity import find_copies, sample_evenly
from coseg_torch.results.result import Result

SPLIT_GAP = "between the training and validation spans"

_EMPTY_VAL_COST = 1.0  # of a category without validation objects; a share's error costs at most 1
_EMPTY_TRAIN_COST = 1000.0
_SEARCH_STEPS = 2000  # groups times restarts of the local search
_MAX_RESTARTS = 100
_REFERENCE_FRAMES = 50_000  # shared among the videos, for copy detection
_MIN_REFERENCES_PER_VIDEO = 64
_SPAN_BOUNDARY_COUNT = 50  # candidate ends of a validation span
_INTERIOR_SPAN_COST = 0.1  # per category; a span at either end borders the training frames only once
_GAP_SECONDS = 1.0
_MAX_GAP_FRACTION = 0.1  # of the time over which a short video shows objects


def assign_splits(selection: Selection, result: Result, share: float, load_signatures: SignatureLoader) -> list[str]:
    """Set every frame's `split`, so that validation gets about `share` of each category's selected objects.

    Returns:
        The validation videos, photos or spans, as text. Empty if the objects cannot be split.
    """
    groups = _group_copies(selection, result, load_signatures)
    categories = sorted({item.category for frame in selection.list_frames(present=True) for item in frame.objects})
    object_frames = [[frame for frame in group if frame.objects and frame not in selection.causes] for group in groups]
    counts = np.array([_count_objects(frames, categories).sum(0) for frames in object_frames])
    is_val = choose_groups(counts, share)
    for group, frames, is_val_group in zip(groups, object_frames, is_val, strict=True):
        if result.photos and not frames and is_val.any():
            is_val_group = zlib.crc32(group[0].item_name.encode(errors="replace")) < share * 2**32
        # A video without detections has no signatures, so it cannot be shown not to be a copy: it only trains.
        for frame in group:
            frame.split = "val" if is_val_group else "train"
    if is_val.any() or result.photos:
        val_frames = [frame for frame in selection.list_frames(present=True) if frame.split == "val"]
        return list(dict.fromkeys(frame.stem if result.photos else frame.video for frame in val_frames))
    return [span for group in groups for span in _hold_out_span(selection, group, categories, share)]


def choose_groups(counts: np.ndarray, share: float) -> np.ndarray:
    """Choose the validation groups by local search from seeded random starts.

    Args:
        counts: The number of objects of each kind in each group, [num_groups, num_kinds].
        share: The fraction of each kind to hold out. Every kind stays in training.

    Returns:
        Whether each group validates, bool [num_groups].
    """
    totals, candidates = counts.sum(0), np.flatnonzero(counts.any(1))
    best, rng = np.zeros(len(counts), bool), np.random.default_rng(0)
    best_cost = _compute_cost(0 * totals, totals, share)
    for _ in range(int(np.clip(_SEARCH_STEPS // max(1, len(candidates)), 1, _MAX_RESTARTS))):
        is_val = counts.any(1) & (rng.random(len(counts)) < share)
        val_counts = counts[is_val].sum(0)
        cost, previous_cost = _compute_cost(val_counts, totals, share), np.inf
        while cost < previous_cost:
            previous_cost = cost
            for index in rng.permutation(candidates):
                changed = val_counts + (-counts[index] if is_val[index] else counts[index])
                if (changed_cost := _compute_cost(changed, totals, share)) < cost:
                    is_val[index], val_counts, cost = not is_val[index], changed, changed_cost
        if cost < best_cost:
            best, best_cost = is_val, cost
    return best


def _compute_cost(val_counts: np.ndarray, totals: np.ndarray, share: float) -> float:
    val_counts, totals = val_counts[totals > 0], totals[totals > 0]
    penalties = _EMPTY_VAL_COST * (val_counts == 0) + _EMPTY_TRAIN_COST * (val_counts == totals)
    return float((np.abs(val_counts / totals - share) + penalties).sum())


def _count_objects(frames: Sequence[ExportFrame], categories: Sequence[str]) -> np.ndarray:
    """Count all objects and the good objects of each category, int [num_frames, 2 * num_categories]."""
    counts = np.zeros((len(frames), len(categories), 2), int)
    for position, frame in enumerate(frames):
        for item in frame.objects:
            counts[
                position, categories.index(item.category), : 1 + (frame.has_user_mask or item.score >= GOOD_SCORE)
            ] += 1
    return counts.reshape(len(frames), 2 * len(categories))


def _group_copies(selection: Selection, result: Result, load_signatures: SignatureLoader) -> list[list[ExportFrame]]:
    """Group the frames of videos, or photos, that have the same file content or similar frames with detections."""
    videos = selection.videos.values()
    units = [[frame] for frames in videos for frame in frames] if result.photos else list(videos)
    reference_count = max(_MIN_REFERENCES_PER_VIDEO, _REFERENCE_FRAMES // len(units))
    references = []
    for frames in units:
        detected = [frame for frame in frames if frame.objects or result.photos]
        is_recorded = any(frame.record and frame.record._row.signature for frame in detected)
        references.append(sample_evenly(detected, reference_count if is_recorded else _MIN_REFERENCES_PER_VIDEO))
    loaded = load_signatures([frame for frames in references for frame in frames])
    signatures = {
        index: known for index, frames in enumerate(references) if (known := [loaded[f] for f in frames if f in loaded])
    }
    indices = list(signatures)
    pairs = [(indices[a], indices[b]) for a, b in find_copies(list(signatures.values()))]
    if not result.photos:
        first_by_fingerprint: dict[str, int] = {}
        for index, frames in enumerate(units):
            pairs.append((index, first_by_fingerprint.setdefault(result[frames[0].video].fingerprint, index)))
    parents = list(range(len(units)))  # a union-find forest; importing SciPy's would add 0.3 s to every export

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = index = parents[parents[index]]
        return index

    for first, second in pairs:
        parents[find_root(first)] = find_root(second)
    groups = defaultdict[int, list[ExportFrame]](list)
    for index, frames in enumerate(units):
        groups[find_root(index)] += frames
    return list(groups.values())


def _hold_out_span(
    selection: Selection, group: Sequence[ExportFrame], categories: Sequence[str], share: float
) -> list[str]:
    """Validate on one span of time, which is the same in all copies, and leave a gap beside it."""
    durations = {video: frames[-1].seconds or 1.0 for video, frames in selection.videos.items()}

    def get_relative_time(frame: ExportFrame) -> float:
        return frame.seconds / durations[frame.video]

    frames = sorted(
        (frame for frame in group if frame.objects and frame not in selection.causes), key=get_relative_time
    )
    times = np.array([get_relative_time(frame) for frame in frames])
    boundaries = [0, *sample_evenly((np.flatnonzero(np.diff(times)) + 1).tolist(), _SPAN_BOUNDARY_COUNT), len(frames)]
    cumulative = np.pad(_count_objects(frames, categories).cumsum(0), ((1, 0), (0, 0)))
    totals = cumulative[-1]

    def compute_span_cost(span: tuple[int, int]) -> float:
        is_interior = span[0] > 0 and span[1] < len(frames)
        cost = _compute_cost(cumulative[span[1]] - cumulative[span[0]], totals, share)
        return cost + is_interior * _INTERIOR_SPAN_COST * np.count_nonzero(totals)

    start, stop = min(reversed(list(combinations(boundaries, 2))), key=compute_span_cost)
    if not frames or compute_span_cost((start, stop)) >= _EMPTY_TRAIN_COST:
        return []
    # A span at either end also takes its share of the empty frames beyond it.
    first = times[start] if start else (1 - share) * times[0]
    last = times[stop - 1] if stop < len(frames) else times[-1] + share * (1 - times[-1])
    max_gap = _MAX_GAP_FRACTION * (times[-1] - times[0])
    for frame in group:
        distance = max(first - get_relative_time(frame), get_relative_time(frame) - last)
        is_in_gap = 0 < distance <= min(_GAP_SECONDS / durations[frame.video], max_gap)
        if distance <= 0 or (is_in_gap and frame.has_user_mask):
            frame.split = "val"
        elif is_in_gap:
            selection.leave_out([frame], SPLIT_GAP)
    val_frames = defaultdict[str, list[int]](list)
    for frame in group:
        if frame.split == "val":
            val_frames[frame.video].append(frame.frame)
    return [f"{video}, frames {indices[0]}-{indices[-1]}" for video, indices in val_frames.items()]
