"""Detect the content box inside letterbox bars, borders or blurred fill.

Padding ends in a straight edge that spans the frame and does not move. Natural scenes have such edges too, so the
region outside must also be one flat color or a blurred copy of the content. Ambiguous frames are not cropped.

Intensities are 8-bit gray levels. A line is a row or, after transposing, a column.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

Box = tuple[int, int, int, int]  # x, y, width, height

# Fractions of a frame side.
_MIN_CONTENT_FRACTION = 0.2  # a 2.39:1 film in a 9:16 frame has 0.235
_MIN_FILL_FRACTION = 0.05  # at each end
_MAX_CENTER_OFFSET = 0.005  # depth difference of the bars around centered content, beyond _MIN_BAR_DEPTH

# Pixels.
_MIN_BAR_DEPTH = 3  # thinner bars do not affect segmentation
_MIN_FRAME_SIDE = 32  # smaller frames are not analyzed
_SAMPLES_PER_LINE = 128  # approximate
RINGING_WIDTH = 8  # reach of compression artifacts around an edge
_THUMBNAIL_SIZE = 48  # fill and content are correlated at this resolution

# Gray levels.
MAX_BAR_NOISE = 3
MIN_BAR_STEP = 5  # between a bar and the content
MIN_OVERLAY_CONTRAST = 24  # between a bar and a caption or logo on it
_MAX_BLACK_LEVEL = 20
MIN_FILL_STEP = 2  # between blurred fill and the content

_MAX_OUTLIER_FRACTION = 2e-4  # of an empty bar's pixels that may exceed MIN_OVERLAY_CONTRAST
_MIN_FILL_CONTRAST = 2.5  # ratio of the edge to its neighborhood, and of content detail to fill detail
_FILL_ZOOMS = (1, 1.2, 1.5)  # of the blurred copy, relative to the scale that just covers the frame
_MIN_CORRELATION = 0.6  # between fill and the zoomed content, if both edges are visible
_MIN_CORRELATION_ONE_EDGE = 0.9
_MIN_EDGE_PERSISTENCE = 0.75  # fraction of frames in which an edge must be visible to count as static


@dataclass(frozen=True)
class _Bar:
    depth: int
    color: int
    is_empty: bool  # has no caption or logo
    is_spanned: bool  # the content borders its whole length, with no caption band in between


class LetterboxStatistics:
    """Running statistics of equally sized gray frames, from which bars and blurred fill are detected."""

    def __init__(self) -> None:
        self._low = self._high = np.zeros((0, 0), np.uint8)  # per-pixel minimum and maximum
        # Indexed by axis and frame: the median gradient into each line, and the mean second derivative along it.
        self._edge_profiles: tuple[list[np.ndarray], ...] = ([], [])
        self._detail_profiles: tuple[list[np.ndarray], ...] = ([], [])
        self._thumbnails: list[np.ndarray] = []

    def add_frame(self, gray: np.ndarray) -> bool:
        """Accumulate a uint8 [H, W] frame. Return False once padding is ruled out, whatever frames follow."""
        if min(gray.shape) < _MIN_FRAME_SIDE or (self._thumbnails and gray.shape != self._low.shape):
            self._thumbnails.clear()
            return False
        if np.ptp(gray) <= 2 * MAX_BAR_NOISE:  # a blank frame, as in a fade, may cover the bars too
            return True
        is_first = not self._thumbnails
        self._low = gray.copy() if is_first else np.minimum(self._low, gray)
        self._high = gray.copy() if is_first else np.maximum(self._high, gray)
        self._thumbnails.append(
            _resize_area(
                gray[:: _get_sample_stride(gray.T), :: _get_sample_stride(gray)], _THUMBNAIL_SIZE, _THUMBNAIL_SIZE
            )
        )
        for axis, lines in enumerate((gray, gray.T)):
            stride = _get_sample_stride(lines)
            before, centers, after = (
                lines[:, start : start - 2 or None : stride].astype(np.int16) for start in range(3)
            )
            self._edge_profiles[axis].append(
                _compute_quantile(np.abs(np.diff(centers, axis=0, prepend=centers[:1])), 0.5)
            )
            self._detail_profiles[axis].append(
                np.abs(before + after - 2 * centers).clip(max=MIN_OVERLAY_CONTRAST).mean(1)
            )
        return any(
            self._may_have_bars(axis) or self._is_blurred_at_ends(axis, RINGING_WIDTH, RINGING_WIDTH) for axis in (0, 1)
        )

    def find_box(self) -> Box | None:
        """Return the box inside the outermost bars or fill, or None if there is no padding."""
        if not self._thumbnails:
            return None
        if box := self._get_inner_box(self._find_bar_depths(0), self._find_bar_depths(1)):
            return box
        rows, columns = self._find_fill_depths(0), self._find_fill_depths(1)
        for choice in dict.fromkeys([(rows, columns), (rows, None), (None, columns)]):
            if (box := self._get_inner_box(*choice)) and self._is_synthetic_fill(box):
                return box
        return None

    def _get_inner_box(self, rows: tuple[int, int] | None, columns: tuple[int, int] | None) -> Box | None:
        (top, bottom), (left, right), (height, width) = rows or (0, 0), columns or (0, 0), self._low.shape
        box = left, top, width - left - right, height - top - bottom
        return (
            box
            if box[2:] != (width, height) and min(box[2] / width, box[3] / height) >= _MIN_CONTENT_FRACTION
            else None
        )

    def _get_extrema_from_both_ends(self, axis: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the per-pixel minimum and maximum, with lines ordered from the first end and from the last."""
        low, high = (self._low.T, self._high.T) if axis else (self._low, self._high)
        return [(low, high), (low[::-1], high[::-1])]

    def _may_have_bars(self, axis: int) -> bool:
        first, last = (_find_flat_color(low[0], high[0]) for low, high in self._get_extrema_from_both_ends(axis))
        return _is_same_color(first, last) or any(
            color is not None and color <= _MAX_BLACK_LEVEL for color in (first, last)
        )

    def _find_bar_depths(self, axis: int) -> tuple[int, int]:
        """Return the bar depth at each end of `axis`.

        A flat sky above a straight horizon resembles one bar, so a single bar must be black. An overlay on a bar may be
        a caption or the object, so it is accepted only if the bars are centered or are a black letterbox.
        """
        edge_profile = np.max(self._edge_profiles[axis], 0)
        ends = zip(
            self._get_extrema_from_both_ends(axis), (edge_profile, _reverse_edge_profile(edge_profile)), strict=True
        )
        first, last = (_find_bar(low, high, steps) for (low, high), steps in ends)
        if first and last and _is_same_color(first.color, last.color):
            is_centered = abs(first.depth - last.depth) <= _MIN_BAR_DEPTH + _MAX_CENTER_OFFSET * len(edge_profile)
            is_letterbox = first.color <= _MAX_BLACK_LEVEL and first.is_spanned and last.is_spanned
            if is_centered or is_letterbox or (first.is_empty and last.is_empty):
                return first.depth, last.depth
        first_depth, last_depth = (
            bar.depth if bar and bar.is_empty and bar.is_spanned and bar.color <= _MAX_BLACK_LEVEL else 0
            for bar in (first, last)
        )
        return first_depth, last_depth

    def _is_blurred_at_ends(self, axis: int, first: int, last: int) -> bool:
        """Check that the `first` and `last` lines have little detail, and far less than the lines between them."""
        detail = np.max(self._detail_profiles[axis], 0)
        blur = max(np.median(detail[:first]), np.median(detail[-last:]))
        return bool(
            blur <= MAX_BAR_NOISE
            and _MIN_FILL_CONTRAST * blur < _compute_quantile(detail[first:-last], 1 - _MIN_CONTENT_FRACTION / 2)
        )

    def _find_fill_depths(self, axis: int) -> tuple[int, int] | None:
        """Return the depths of the outermost symmetric pair of edges with only blur outside them.

        An edge is invisible where the content is uniform, so one edge is mirrored if there is no pair.
        """
        edge_profile = np.mean(self._edge_profiles[axis], 0)
        ends = edge_profile, _reverse_edge_profile(edge_profile)
        steps = np.maximum(*ends)
        offsets = np.arange(
            max(RINGING_WIDTH, int(len(edge_profile) * _MIN_FILL_FRACTION)),
            int(len(edge_profile) * (1 - _MIN_CONTENT_FRACTION) / 2),
        )
        neighbor_offsets = np.arange(_MIN_BAR_DEPTH, RINGING_WIDTH + 1)
        baseline = np.maximum(
            *(_compute_quantile(steps[offsets[:, None] + direction * neighbor_offsets], 0.5) for direction in (-1, 1))
        )
        max_ahead = steps[offsets[:, None] + np.arange(RINGING_WIDTH + 1)].max(1)
        peaks = offsets[
            steps[offsets] >= np.maximum(max_ahead / 2, np.maximum(MIN_FILL_STEP, _MIN_FILL_CONTRAST * baseline))
        ]
        for offset in sorted(
            peaks, key=lambda peak: min(end[peak : peak + _MIN_BAR_DEPTH].max() for end in ends) < MIN_FILL_STEP
        ):
            window = slice(offset, offset + _MIN_BAR_DEPTH)
            first, last = (
                int(offset + (end[window].argmax() if end[window].max() >= MIN_FILL_STEP else 0)) for end in ends
            )
            if self._is_blurred_at_ends(axis, first, last):
                return first, last
        return None

    def _is_synthetic_fill(self, box: Box) -> bool:
        """Distinguish blurred fill around `box` from real structure, such as walls around a door in a static shot.

        Fill correlates with a zoomed copy of the content, or changes over time while both edges stay in position.
        """
        (x, y, width, height), (rows, columns) = box, self._low.shape
        left, right = (round(edge * _THUMBNAIL_SIZE / columns) for edge in (x, x + width))
        top, bottom = (round(edge * _THUMBNAIL_SIZE / rows) for edge in (y, y + height))
        inner, fill = np.s_[top:bottom, left:right], np.ones((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE), bool)
        fill[inner] = False
        if not fill.any():
            return False
        cover_scale = max(columns / width, rows / height)
        scales = [
            (1.0, 1.0),
            *((zoom * cover_scale * width / columns, zoom * cover_scale * height / rows) for zoom in _FILL_ZOOMS),
        ]
        similarity = np.array(
            [
                max(
                    _compute_correlation(thumbnail[fill], _make_blurred_zoom(thumbnail[inner], *scale)[fill])
                    for scale in scales
                )
                for thumbnail in self._thumbnails
            ]
        )
        axis, edges = (0, [y, y + height]) if y else (1, [x, x + width])
        has_edge = (
            np.array(self._edge_profiles[axis])[:, np.add.outer(edges, (-1, 0, 1))].max(2) >= MIN_FILL_STEP
        )  # [frame, end]
        if not (has_edge.any(1) | (similarity >= _MIN_CORRELATION)).all():  # some frame has no fill
            return False
        if has_edge.mean(0).min() < _MIN_EDGE_PERSISTENCE:
            return bool(np.median(similarity) >= _MIN_CORRELATION_ONE_EDGE)
        return bool(
            np.median(similarity) >= _MIN_CORRELATION
            or np.median(np.ptp(self._thumbnails, axis=0)[fill]) >= MIN_OVERLAY_CONTRAST
        )


def detect_content_box(grays: Sequence[np.ndarray]) -> Box:
    """Detect the content box that equally sized uint8 [H, W] frames share. Nested padding is removed layer by layer."""
    size = grays[0].shape[1], grays[0].shape[0]
    x, y, (width, height) = 0, 0, size
    while True:
        statistics = LetterboxStatistics()
        is_consistent = all(statistics.add_frame(gray[y : y + height, x : x + width]) for gray in grays)
        inner = statistics.find_box() if is_consistent else None
        if inner is None or min(inner[2] / size[0], inner[3] / size[1]) < _MIN_CONTENT_FRACTION:
            return x, y, width, height
        x, y, width, height = x + inner[0], y + inner[1], inner[2], inner[3]


def _find_bar(low: np.ndarray, high: np.ndarray, edge_profile: np.ndarray) -> _Bar | None:
    """Find the bar that starts at line 0, given the per-pixel extrema and the gradient into each line."""
    color, min_content = _find_flat_color(low[0], high[0]), int(_MIN_CONTENT_FRACTION * len(low))
    if color is None:
        return None
    deviation = _compute_max_deviation(low, high, color)
    level, is_banded = _compute_quantile(deviation[:, :: _get_sample_stride(deviation)], 0.5), False
    for depth in np.flatnonzero(edge_profile[: len(low) - min_content] >= MIN_BAR_STEP).tolist():
        if depth < _MIN_BAR_DEPTH or 2 * int(edge_profile[depth]) < edge_profile[depth : depth + RINGING_WIDTH].max():
            continue  # ringing before the edge
        if _compute_quantile(level[:depth], 0.75) > MAX_BAR_NOISE + MIN_BAR_STEP * (depth < 2 * RINGING_WIDTH):
            return None
        # Unlike a vignette, a bar's edge is abrupt and steeper than the content after it.
        is_sharp = level[depth - _MIN_BAR_DEPTH] <= max(MAX_BAR_NOISE, level[depth + 1] / 4)
        is_sharp &= edge_profile[depth] > np.median(edge_profile[depth + _MIN_BAR_DEPTH : depth + RINGING_WIDTH])
        if is_sharp and _compute_quantile(level[depth : depth + min_content], 0.1) <= MAX_BAR_NOISE:
            is_banded = True  # the bar continues: this edge belongs to a caption, or the content is very dark
        elif is_sharp:
            outside = deviation[: max(1, depth - RINGING_WIDTH)]
            is_empty = (
                np.median(outside) <= MAX_BAR_NOISE and np.mean(outside > MIN_OVERLAY_CONTRAST) <= _MAX_OUTLIER_FRACTION
            )
            return _Bar(
                depth,
                color,
                bool(is_empty),
                not is_banded and bool(_compute_quantile(deviation[depth + 1], 0.1) >= MIN_BAR_STEP),
            )
    return None


def _reverse_edge_profile(edge_profile: np.ndarray) -> np.ndarray:
    """Return the gradient into each line, with lines ordered from the other end."""
    return np.roll(edge_profile[::-1], 1)


def _find_flat_color(low: np.ndarray, high: np.ndarray) -> int | None:
    """Return the level that most pixels of a line have in every frame, if there is one."""
    color = (int(_compute_quantile(low, 0.5)) + int(_compute_quantile(high, 0.5))) // 2
    return color if _compute_quantile(_compute_max_deviation(low, high, color), 0.75) <= MAX_BAR_NOISE else None


def _is_same_color(first: int | None, last: int | None) -> bool:
    return first is not None and last is not None and abs(first - last) <= MAX_BAR_NOISE


def _compute_max_deviation(low: np.ndarray, high: np.ndarray, color: int) -> np.ndarray:
    """Compute each pixel's largest absolute difference from `color` over all frames."""
    return np.maximum(np.maximum(high, color) - color, color - np.minimum(low, color))


def _compute_quantile(values: np.ndarray, quantile: float) -> np.ndarray:
    """Reduce the last axis. On such short lines, sorting is several times faster than `np.quantile`."""
    return np.sort(values.astype(np.float32, order="C"))[..., int(quantile * (values.shape[-1] - 1))]


def _get_sample_stride(lines: np.ndarray) -> int:
    return max(1, lines.shape[1] // _SAMPLES_PER_LINE)


def _resize_area(gray: np.ndarray, width: int, height: int) -> np.ndarray:
    return cv2.resize(gray, (width, height), interpolation=cv2.INTER_AREA)


def _make_blurred_zoom(image: np.ndarray, scale_x: float, scale_y: float) -> np.ndarray:
    """Resize `image` to `scale_x` by `scale_y` thumbnails, and return the blurred central thumbnail."""
    zoomed = cv2.resize(image, (round(scale_x * _THUMBNAIL_SIZE), round(scale_y * _THUMBNAIL_SIZE)))
    top, left = ((side - _THUMBNAIL_SIZE) // 2 for side in zoomed.shape)
    return cv2.blur(zoomed[top : top + _THUMBNAIL_SIZE, left : left + _THUMBNAIL_SIZE], (5, 5))


def _compute_correlation(first: np.ndarray, second: np.ndarray) -> float:
    first, second = first - first.mean(), second - second.mean()
    return float(first @ second / (np.linalg.norm(first) * np.linalg.norm(second) + 1e-6))
