"""Converts masks to polygons. A polygon has no holes, so each hole is joined to its outer contour by a zero-width slit.

Readers rasterize differently: COCO's fills the pixels whose centers lie inside, and Ultralytics' (OpenCV's) also fills
the pixels on the contour. Each format gets the contour that reproduces the mask.
"""

from collections.abc import Sequence

import cv2
import numpy as np

from coseg_torch.results.records import get_bounding_box

_TOLERANCE = 0.75  # maximum deviation of a simplified contour in pixels; just enough to straighten a staircase
_MIN_AREA_PER_PERIMETER = 25  # above this ratio, simplification costs at most 0.03 IoU
_NEGLIGIBLE_AREA_FRACTION = 0.01  # the smallest components, up to this fraction of the area, are dropped


def trace_edge_polygons(mask: np.ndarray) -> list[np.ndarray]:
    """Return one int [N, 2] polygon of (x, y) along pixel edges for each component of a bool [H, W] mask."""
    x, y, width, height = get_bounding_box(mask)
    double = cv2.resize(mask[y : y + height, x : x + width].view(np.uint8), None, None, 2, 2, cv2.INTER_NEAREST)
    components = [
        [_remove_repeated_points((ring + 1) // 2) for ring in component] for component in _trace_components(double)
    ]
    return [
        _join_rings(component) + np.array([x, y])
        for component in _simplify_rings(components, int(np.count_nonzero(mask)))
    ]


def trace_center_polygon(mask: np.ndarray) -> np.ndarray:
    """Return one int [N, 2] polygon of (x, y) through the centers of the boundary pixels of a bool [H, W] mask.

    Components are joined by bridges one pixel wide, since a YOLO label has one polygon per object.
    """
    x, y, width, height = get_bounding_box(mask)
    crop = np.ascontiguousarray(mask[y : y + height, x : x + width])
    area = int(np.count_nonzero(crop))
    polygons = [_join_rings(component) for component in _simplify_rings(_trace_components(crop.view(np.uint8)), area)]
    areas = np.array([cv2.contourArea(polygon) + cv2.arcLength(polygon, True) / 2 + 1 for polygon in polygons])
    order = np.argsort(areas, kind="stable")
    largest_first = order[np.cumsum(areas[order]) > _NEGLIGIBLE_AREA_FRACTION * area][::-1]
    polygon = _join_rings([polygons[position] for position in largest_first])
    return np.resize(polygon, (max(3, len(polygon)), 2)) + np.array([x, y])


def _trace_components(mask: np.ndarray) -> list[list[np.ndarray]]:
    """Return the outer contour and then the holes of each connected component."""
    rings, hierarchy = cv2.findContours(mask, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    parents = hierarchy[0, :, 3].tolist()
    components = {position: [rings[position][:, 0]] for position, parent in enumerate(parents) if parent < 0}
    for ring, parent in zip(rings, parents, strict=True):
        if parent >= 0:
            components[parent].append(ring[:, 0])
    return list(components.values())


def _remove_repeated_points(ring: np.ndarray) -> np.ndarray:
    return ring[(ring != np.roll(ring, 1, 0)).any(1)]


def _simplify_rings(components: list[list[np.ndarray]], area: int) -> list[list[np.ndarray]]:
    """Reduce the number of points several-fold, unless the mask is thin enough for that to change it."""
    if area < _MIN_AREA_PER_PERIMETER * sum(
        cv2.arcLength(ring, True) for component in components for ring in component
    ):
        return components
    return [
        [
            simplified if len(simplified := cv2.approxPolyDP(ring, _TOLERANCE, True)[:, 0]) > 3 else ring
            for ring in component
        ]
        for component in components
    ]


def _join_rings(rings: Sequence[np.ndarray]) -> np.ndarray:
    """Join all rings into one path that reaches each along a short segment and returns along it."""
    if len(rings) == 1:
        return rings[0]
    # As complex numbers, since NumPy is slow along an axis of length 2.
    path, *others = (ring.astype(np.float32).view(np.complex64)[:, 0] for ring in rings)
    for ring in others:
        start = _find_nearest_point(ring, path[_find_nearest_point(path, ring[0])])
        fork = _find_nearest_point(path, ring[start])
        path = np.concatenate([path[: fork + 1], ring[start:], ring[: start + 1], path[fork:]])
    return path.view(np.float32).reshape(-1, 2).astype(np.int32)


def _find_nearest_point(points: np.ndarray, target: complex) -> int:
    return int(np.abs(points - target).argmin())
