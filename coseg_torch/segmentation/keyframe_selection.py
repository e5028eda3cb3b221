"""Which frames SAM segments: the ends of each shot, regular intervals, and wherever propagation fails."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from torch import Tensor

from coseg_torch.segmentation.mask_propagation import WarpedMasks, compute_batch_iou, find_adjacent_keyframes


@dataclass(frozen=True)
class KeyframeSelectionConfig:
    min_interval_ratio: float = 1 / 7
    """The shortest time between two keyframes, as a fraction of the longest."""
    short_shot_ratio: float = 1 / 3
    """A shot that lasts less than this fraction of the longest interval starts with one keyframe."""
    min_agreement: float = 0.7
    """A keyframe is added where the masks that are warped from the two sides have a lower IoU."""
    min_score_fit: float = 0.75
    """Or where their IoU with the score map falls below this fraction of the keyframes' own, as if an object enters."""


KEYFRAME_SELECTION_CONFIG = KeyframeSelectionConfig()


def list_candidates(
    times: np.ndarray, shot_ids: np.ndarray, encoded: Collection[int], exact: Collection[int], interval: float
) -> np.ndarray:
    """Return the ascending offsets of the frames that can be keyframes, at least one in each shot.

    They are the `encoded` frames, whose scores are the most accurate, but for those within `interval` of an `exact`
    one: the user's own mask propagates better than SAM segments. See `select_initial_keyframes` for the rest.
    """
    candidates = np.unique(list(encoded)).astype(int)
    for offset in exact:
        is_near = (shot_ids[candidates] == shot_ids[offset]) & (np.abs(times[candidates] - times[offset]) < interval)
        candidates = candidates[~is_near]
    candidates = np.union1d(candidates, list(exact)).astype(int)
    middles = [np.median(np.flatnonzero(shot_ids == s)) for s in np.setdiff1d(shot_ids, shot_ids[candidates])]
    return np.union1d(candidates, middles).astype(int)


def select_initial_keyframes(
    times: np.ndarray, shot_ids: np.ndarray, candidates: np.ndarray, required: Collection[int], interval: float
) -> list[int]:
    """Return the `required` frames, and `candidates` at the ends of each shot and at most `interval` seconds apart.

    Args:
        times: The time of each of T frames in seconds, ascending.
        shot_ids: Integer [T].
        candidates: The ascending offsets of the frames that can be keyframes; at least one in each shot.
        required: Offsets of labeled frames, which are candidates.
        interval: Positive.
    """
    keyframes, short_duration = set(required), KEYFRAME_SELECTION_CONFIG.short_shot_ratio * interval
    for shot_id in np.unique(shot_ids):
        frames = candidates[shot_ids[candidates] == shot_id]
        (start, stop), knots = times[frames[[0, -1]]], [times[t] for t in frames if t in required]
        if stop - start < short_duration:
            targets = [] if knots else [(start + stop) / 2]
        else:
            targets = [end for end in (start, stop) if all(abs(end - knot) > short_duration for knot in knots)]
            knots = sorted(knots + targets)
            for first, last in pairwise(knots):
                targets += list(np.linspace(first, last, int(np.ceil((last - first) / interval)) + 1)[1:-1])
        keyframes.update(int(frames[np.abs(times[frames] - target).argmin()]) for target in targets)
    return sorted(keyframes)


def select_additional_keyframes(
    times: np.ndarray,
    shot_ids: np.ndarray,
    candidates: np.ndarray,
    keyframes: np.ndarray,
    interval: float,
    warped: WarpedMasks,
    score_masks: Tensor,
) -> list[int]:
    """Return at most one new keyframe for each gap between the `keyframes`, where propagation fails in it.

    Args:
        warped: The masks of `keyframes`, warped to all frames.
        score_masks: bool [T, h, w]: the thresholded score maps. See `select_initial_keyframes` for the others.
    """
    config, adjacent = KEYFRAME_SELECTION_CONFIG, find_adjacent_keyframes(shot_ids, keyframes)
    agreement = warped.compute_agreement().cpu().numpy()
    fit = compute_batch_iou(warped.compute_votes() > 0, score_masks).cpu().numpy()
    keyframe_fit = (fit[adjacent] * warped.weight.cpu().numpy()).sum(0)
    has_failed = ((agreement < config.min_agreement) & (adjacent >= 0).all(0)) | (
        fit < config.min_score_fit * keyframe_fit
    )
    distance = np.where(adjacent >= 0, np.abs(times[adjacent] - times), np.inf).min(0)
    best_by_gap: dict[tuple[int, ...], int] = {}
    for frame in sorted(candidates.tolist(), key=distance.__getitem__):
        if has_failed[frame] and distance[frame] >= config.min_interval_ratio * interval:
            best_by_gap[tuple(adjacent[:, frame])] = frame
    return sorted(best_by_gap.values())
