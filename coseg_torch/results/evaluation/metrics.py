"""Metrics against ground truth: region overlap, boundary accuracy and frame-level presence."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

import cv2
import numpy as np


def jaccard(mask: np.ndarray, truth: np.ndarray) -> float:
    """Compute J, the intersection over union of two bool [H, W] masks; 1 if both are empty."""
    union = np.count_nonzero(mask | truth)
    return float(np.count_nonzero(mask & truth) / union) if union else 1.0


def pixel_error(mask: np.ndarray, truth: np.ndarray) -> int:
    """Count the pixels at which two bool [H, W] masks differ, as reported for SegTrack."""
    return int(np.count_nonzero(mask != truth))


def boundary_f(mask: np.ndarray, truth: np.ndarray) -> float:
    """Compute F, the DAVIS boundary measure of two bool [H, W] masks. The tolerance is ⌈0.008 · diagonal⌉ pixels."""
    mask_boundary, truth_boundary = _find_boundary(mask), _find_boundary(truth)
    if not mask_boundary.any() or not truth_boundary.any():
        return float(mask_boundary.any() == truth_boundary.any())
    tolerance = math.ceil(0.008 * math.hypot(*mask.shape))
    x, y, width, height = cv2.boundingRect((mask_boundary | truth_boundary).view(np.uint8))
    mask_boundary, truth_boundary = (
        mask_boundary[y : y + height, x : x + width],
        truth_boundary[y : y + height, x : x + width],
    )
    precision, recall = (
        _compute_matched_fraction(mask_boundary, truth_boundary, tolerance),
        _compute_matched_fraction(truth_boundary, mask_boundary, tolerance),
    )
    return 2 * precision * recall / (precision + recall) if precision + recall else 0.0


def _find_boundary(mask: np.ndarray) -> np.ndarray:
    """Select the pixels that differ from their east, south or south-east neighbor."""
    padded = np.pad(mask, ((0, 1), (0, 1)), mode="edge")
    return np.ascontiguousarray((mask != padded[:-1, 1:]) | (mask != padded[1:, :-1]) | (mask != padded[1:, 1:]))


def _compute_matched_fraction(points: np.ndarray, targets: np.ndarray, radius: int) -> float:
    distance = cv2.distanceTransform((~targets).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    return float(np.mean(distance[points] <= radius + 1e-4))


@dataclass(frozen=True)
class Score:
    """The metrics of a frame, a video or a result. A ratio with a denominator of 0 is None."""

    frames: int  # frames with ground truth
    shown: int  # of those, frames that contain the object
    missed: int  # false negatives
    false: int  # false positives
    j: float | None  # region IoU over the frames that contain the object; a missed frame scores 0
    f: float | None  # boundary F-measure over the same frames
    pixel_error: float  # misclassified pixels per frame, over all frames
    accuracy: float  # labelling accuracy: the fraction of correct pixels, over all frames

    @classmethod
    def from_masks(cls, mask: np.ndarray, truth: np.ndarray) -> "Score":
        """Score a predicted bool [H, W] `mask` against `truth` of the same shape."""
        is_predicted, shown, error_count = bool(mask.any()), bool(truth.any()), pixel_error(mask, truth)
        j, f = (jaccard(mask, truth), boundary_f(mask, truth)) if shown else (None, None)
        return cls(
            1,
            int(shown),
            int(shown > is_predicted),
            int(is_predicted > shown),
            j,
            f,
            error_count,
            1 - error_count / truth.size,
        )

    @classmethod
    def compute_mean(cls, parts: Sequence["Score"]) -> "Score":
        """Sum the counts and average the metrics, with equal weight for each of `parts`."""
        return cls(
            frames=sum(part.frames for part in parts),
            shown=sum(part.shown for part in parts),
            missed=sum(part.missed for part in parts),
            false=sum(part.false for part in parts),
            j=_mean_or_none(part.j for part in parts),
            f=_mean_or_none(part.f for part in parts),
            pixel_error=fmean(part.pixel_error for part in parts),
            accuracy=fmean(part.accuracy for part in parts),
        )

    @property
    def wrong_verdicts(self) -> float:
        """The fraction of frames that are false negatives or false positives."""
        return (self.missed + self.false) / self.frames

    @property
    def absence_precision(self) -> float | None:
        """The fraction of the frames predicted absent that are absent."""
        true_negatives = self.frames - self.shown - self.false
        return true_negatives / (true_negatives + self.missed) if true_negatives + self.missed else None

    @property
    def absence_recall(self) -> float | None:
        """The fraction of the absent frames that are predicted absent."""
        absent = self.frames - self.shown
        return 1 - self.false / absent if absent else None


def _mean_or_none(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
