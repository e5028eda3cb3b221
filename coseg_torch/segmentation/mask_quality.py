"""The estimate of a mask's IoU with the ground truth of its category, for videos and photos alike."""

from dataclasses import dataclass

import cv2
import numpy as np
from torch import Tensor

from coseg_torch.segmentation.mask_ops import compute_iou, dilate_mask, select_components


@dataclass(frozen=True)
class MaskQualityConfig:
    stability_logit: float = 3.0
    """A superpixel's label is stable if the magnitude of its logit exceeds this."""
    coefficients: tuple[float, ...] = (1.0, 2.5, 2.5, 1.4)
    """Of a logistic regression of the IoU on the features of `compute_quality_features`."""
    intercept: float = -4.05


MASK_QUALITY_CONFIG = MaskQualityConfig()


@dataclass(frozen=True)
class QualityEvidence:
    """What is known of one category in one frame."""

    presence: float
    outline_confidence: float
    """See `CategoryMasks`."""
    class_scores: np.ndarray
    normalized_scores: np.ndarray
    """Each float32 [h, w], over the same area as the masks."""


def compute_cut_stability(logits: Tensor, area: Tensor) -> Tensor:
    """Return the IoU [T] of the masks that `logits` [T, S] give under a positive and a negative offset."""
    offset = MASK_QUALITY_CONFIG.stability_logit
    return ((logits > offset) * area).sum(1) / ((logits > -offset) * area).sum(1).clamp(min=1)


def compute_quality_features(evidence: QualityEvidence, mask: np.ndarray, others: np.ndarray) -> list[float]:
    """Return features in [0, 1] of an object's bool `mask` [h, w], beside the category's `others` [h, w].

    They are the presence probability, the outline's confidence, the IoU with the score map's component, and the mean
    class score.
    """
    expected = select_components((evidence.normalized_scores > 0.5) & ~dilate_mask(others, 2), mask)
    class_score = evidence.class_scores[mask].clip(0, 1).sum() / max(1, np.count_nonzero(mask))
    return [evidence.presence, evidence.outline_confidence, compute_iou(mask, expected), float(class_score)]


def estimate_track_ious(track_map: np.ndarray, evidence: QualityEvidence) -> dict[int, float]:
    """Return the estimated IoU, in (0, 1), of each track of one category's integer `track_map` [H, W]."""
    config, scores = MASK_QUALITY_CONFIG, {}
    tracks = cv2.resize(track_map, evidence.class_scores.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    for track_id in np.unique(track_map[track_map > 0]).tolist():
        features = compute_quality_features(evidence, tracks == track_id, (tracks > 0) & (tracks != track_id))
        scores[track_id] = float(1 / (1 + np.exp(-np.dot(config.coefficients, features) - config.intercept)))
    return scores
