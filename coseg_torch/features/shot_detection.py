"""Shot cut detection on thumbnails. It does not import PyTorch, so that the review server starts without it."""

from collections.abc import Iterable
from itertools import pairwise

import cv2
import numpy as np

_THUMBNAIL_SIZE = (128, 72)
_MIN_HISTOGRAM_DISTANCE = 0.15
"""Below this there is no cut, and the flow is not computed."""
_CUT_THRESHOLD = 0.2
"""On the product of the histogram distance and the alignment error."""
_NOISE_VARIANCE = 2.0
"""Added to the covariance and both variances, so that two flat images have a correlation of 1."""
_GRID_X, _GRID_Y = np.meshgrid(*(np.arange(side, dtype=np.float32) for side in _THUMBNAIL_SIZE))


def _compute_histogram_distance(previous: np.ndarray, current: np.ndarray) -> float:
    """Return the Hellinger distance of the RGB histograms, in [0, 1]."""
    first, second = (cv2.calcHist([image], [0, 1, 2], None, [8] * 3, [0, 256] * 3) for image in (previous, current))
    return cv2.compareHist(first, second, cv2.HISTCMP_BHATTACHARYYA)


def _compute_alignment_error(previous: np.ndarray, current: np.ndarray) -> float:
    """Return 1 minus the correlation of the high-pass filtered images, after aligning them by optical flow."""
    first, second = (cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in (previous, current))
    flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST).calc(first, second, None)  # type: ignore[call-overload]
    warped = cv2.remap(
        second, _GRID_X + flow[..., 0], _GRID_Y + flow[..., 1], cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE
    )
    a, b = (image - cv2.blur(image.astype(np.float32), (9, 9)) for image in (first, warped))
    noise = _NOISE_VARIANCE * a.size
    return float(1 - ((a * b).sum() + noise) / np.sqrt(((a * a).sum() + noise) * ((b * b).sum() + noise)))


def make_thumbnail(frame: np.ndarray) -> np.ndarray:
    """Downscale an RGB `frame`, uint8 [H, W, 3], to the input of `is_cut`, uint8 [72, 128, 3]."""
    width, height = _THUMBNAIL_SIZE
    return cv2.resize(cv2.resize(frame, (2 * width, 2 * height)), _THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA)


def is_cut(previous: np.ndarray, current: np.ndarray) -> bool:
    """Whether a cut separates two results of `make_thumbnail`.

    A fade changes only the colors, and a fast pan only the layout. A cut changes both.
    """
    distance = _compute_histogram_distance(previous, current)
    if distance <= _MIN_HISTOGRAM_DISTANCE:
        return False
    return distance * _compute_alignment_error(previous, current) > _CUT_THRESHOLD


def find_cuts(frames: Iterable[np.ndarray]) -> list[int]:
    """Return the indices, excluding 0, of the RGB `frames`, each uint8 [H, W, 3], that start a shot."""
    return [index for index, pair in enumerate(pairwise(map(make_thumbnail, frames)), 1) if is_cut(*pair)]
