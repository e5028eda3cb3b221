"""The components of one frame's mask: its connected components, split again at narrow necks."""

import cv2
import numpy as np

from coseg_torch.features.superpixels import CELL_SIZE

_MAX_NECK_RATIO = 0.5
"""The maximum thickness of a neck, relative to the blobs on both sides of it."""
_EROSION_LEVELS = (0.15, 0.25, 0.35, 0.45)
"""The thresholds on the distance transform at which necks are searched, as fractions of its maximum."""
_MIN_BLOB_RADIUS = 1.5 * CELL_SIZE
"""In pixels. Superpixel boundaries are too ragged to measure thinner blobs."""


def label_components(mask: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the component index [n], from 0, of the (x, y) `points` [n, 2], which lie on the bool `mask` [H, W]."""
    filled = np.pad(mask, 1).view(np.uint8)
    contours, _ = cv2.findContours(filled, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    cv2.drawContours(filled, contours, -1, (1,), cv2.FILLED)  # a hole would create necks beside it
    label_count, label_map, stats, _ = cv2.connectedComponentsWithStats(filled)
    x, y = points.T + 1
    point_labels = label_map[y, x]
    components = point_labels.copy()
    for label in np.flatnonzero(stats[1:, cv2.CC_STAT_AREA] > 8 * _MIN_BLOB_RADIUS**2) + 1:
        (left, top, width, height, _), selected = stats[label], point_labels == label
        blobs = _split_at_necks(label_map[top - 1 : top + height + 1, left - 1 : left + width + 1] == label)
        components[selected] += label_count * blobs[y[selected] - top + 1, x[selected] - left + 1]
    return np.unique(components, return_inverse=True)[1]


def _split_at_necks(component: np.ndarray) -> np.ndarray:
    """Return the index [H, W] of the nearest blob for each pixel of a connected bool `component` [H, W]."""
    distance = cv2.distanceTransform(component.view(np.uint8), cv2.DIST_L2, 3)
    inverted_cores = None
    for threshold in distance.max() * np.array(_EROSION_LEVELS):
        label_count, cores = cv2.connectedComponents((distance > threshold).view(np.uint8))
        if label_count > 2:
            thick_cores = np.unique(cores[distance >= max(_MIN_BLOB_RADIUS, threshold / _MAX_NECK_RATIO)])
            if len(thick_cores) > (1 if inverted_cores is None else len(inverted_cores)):
                inverted_cores = [cores != core for core in thick_cores]
    if inverted_cores is None:
        return np.zeros(component.shape, int)
    return np.argmin([cv2.distanceTransform(core.view(np.uint8), cv2.DIST_L2, 3) for core in inverted_cores], 0)
