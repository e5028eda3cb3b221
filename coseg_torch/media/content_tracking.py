"""Assign a content box to each frame of a stream, in one pass with bounded lookahead.

Letterbox detection is expensive, so it runs on a window of upcoming frames, and only at a cut, at a fixed interval, or
when the current padding no longer holds. Every frame is verified against the current padding on a coarse grid of
pixels, so even one full-width frame among pillarboxed ones keeps its sides.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from coseg_torch.media.letterbox import (
    MAX_BAR_NOISE,
    MIN_BAR_STEP,
    MIN_FILL_STEP,
    MIN_OVERLAY_CONTRAST,
    RINGING_WIDTH,
    Box,
    LetterboxStatistics,
    detect_content_box,
)

Size = tuple[int, int]  # width, height

_GRID_SIZE = 128  # samples per side at which every frame is verified
_THUMBNAIL_SIZE = 8  # side of the block means that are compared between consecutive frames
_MIN_CUT_DIFFERENCE = 8  # mean absolute difference of consecutive thumbnails, in gray levels
_MIN_CUT_RATIO = 2  # of that difference to the smaller of the two before it, which excludes steady fast motion
_DETECTION_INTERVAL = 50  # frames; finds padding that appears without a cut, as after a dissolve
_MAX_WINDOW_PIXELS = 32_000_000  # of the decoded frames that the lookahead holds
_MIN_WINDOW_FRAMES = 2
_SAMPLES_PER_WINDOW = 6
_MAX_CHANGED_FRACTION = 0.1  # of the padding's samples that may differ by more than MIN_BAR_STEP
_MAX_OVERLAY_SAMPLES = 1  # padding samples that may differ by more than MIN_OVERLAY_CONTRAST
_MIN_EDGE_RATIO = 2  # of the gradient at the content's edge to the gradient just outside it
_MIN_STATIC_EDGE_FRACTION = 0.75  # of a window's samples that must show the edge at one position
_EDGE_JITTER = 2  # pixels by which repeated detections of one edge differ
_MIN_BOX_CHANGE = 0.06  # fraction of a side; cropping less than this more is not worth starting a new shot


@dataclass(frozen=True)
class RawFrame:
    """A decoded frame before cropping, scaling and color conversion. Each conversion runs only on demand."""

    index: int
    time: float | None
    stem: str
    size: Size  # upright, at full resolution
    to_rgb: Callable[[Box, Size], np.ndarray]  # uint8 [h, w, 3] of a box, resized
    to_gray: Callable[[], np.ndarray]  # uint8 [H, W] at full resolution and full range
    get_luma: Callable[[], np.ndarray]  # the cheapest upright uint8 intensity, at any resolution and range


@dataclass(frozen=True)
class _ProbedFrame:
    raw: RawFrame
    luma: np.ndarray
    grid: np.ndarray  # uint8 [_GRID_SIZE, _GRID_SIZE]: point samples that include the outermost lines
    follows_cut: bool

    @property
    def is_blank(self) -> bool:
        return bool(np.ptp(self.grid) <= 2 * MAX_BAR_NOISE)


class _Padding:
    """A content box, and the appearance of the region outside it in the frames on which it was detected."""

    def __init__(self, box: Box, samples: Sequence[_ProbedFrame]) -> None:
        self.box, self._size = box, samples[0].raw.size
        rows, columns = (_mask_padded_lines(box[axis], box[axis + 2], self._size[axis]) for axis in (1, 0))
        self._outside = rows[:, None] | columns
        values = np.array([sample.grid[self._outside] for sample in samples], np.int16)
        self._low, self._high = values.min(0), values.max(0)
        self._is_dynamic = bool((self._high - self._low > MIN_OVERLAY_CONTRAST).any()) or bool(
            np.mean(abs(values - np.median(values)) > MIN_BAR_STEP) > _MAX_CHANGED_FRACTION
        )

    def matches_frame(self, frame: _ProbedFrame) -> bool:
        """Check that the padding is unchanged or, for blurred fill and changing captions, that its edge remains."""
        if frame.raw.size != self._size:
            return False
        values = frame.grid[self._outside]
        excess = np.maximum(self._low - values, values - self._high)
        if np.count_nonzero(excess > MIN_OVERLAY_CONTRAST) <= _MAX_OVERLAY_SAMPLES and np.count_nonzero(
            excess > MIN_BAR_STEP
        ) <= _MAX_CHANGED_FRACTION * len(values):
            return True
        return self._is_dynamic and not frame.follows_cut and _has_edge(frame, self.box)


def assign_content_boxes(frames: Iterable[RawFrame]) -> Iterator[tuple[RawFrame, Box]]:
    """Yield each frame with the box inside its bars, borders or blurred fill. The box is piecewise constant."""
    stream, lookahead = _probe_frames(frames), deque[_ProbedFrame]()
    padding: _Padding | None = None
    size, box, frames_until_detection = None, None, 0
    while frame := lookahead.popleft() if lookahead else next(stream, None):
        if frame.raw.size != size:
            size, box = frame.raw.size, None
        if padding and not padding.matches_frame(frame):
            padding, frames_until_detection = None, 0
        if (frame.follows_cut or frames_until_detection <= 0) and not frame.is_blank:
            frames_until_detection = _DETECTION_INTERVAL
            if LetterboxStatistics().add_frame(frame.raw.to_gray()):
                padding = _update_padding(padding, box, _sample_window(frame, lookahead, stream))
        frames_until_detection -= 1
        box = padding.box if padding else (0, 0, *frame.raw.size)
        yield frame.raw, box


def _probe_frames(frames: Iterable[RawFrame]) -> Iterator[_ProbedFrame]:
    """Sample each frame, and flag an abrupt change, a new size, or a border line that has become uniform."""
    previous_size, previous_thumbnail, recent_differences = None, None, deque([0.0], maxlen=2)
    was_uniform = np.ones(4, bool)
    for raw in frames:
        luma = raw.get_luma()
        rows, columns = (np.arange(_GRID_SIZE) * (side - 1) // (_GRID_SIZE - 1) for side in luma.shape)
        grid = np.ascontiguousarray(luma[rows][:, columns])
        thumbnail = cv2.resize(grid, (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE), interpolation=cv2.INTER_AREA)
        difference = 0.0 if previous_thumbnail is None else cv2.mean(cv2.absdiff(thumbnail, previous_thumbnail))[0]
        border_ranges = np.ptp([grid[0], grid[-1], grid[:, 0], grid[:, -1]], axis=1)
        is_uniform = border_ranges <= np.where(was_uniform, MIN_OVERLAY_CONTRAST, MAX_BAR_NOISE)  # with hysteresis
        follows_cut = (
            raw.size != previous_size
            or difference > max(_MIN_CUT_DIFFERENCE, _MIN_CUT_RATIO * min(recent_differences))
            or bool((is_uniform & ~was_uniform).any())
        )
        yield _ProbedFrame(raw, luma, grid, follows_cut)
        previous_size, previous_thumbnail, was_uniform = raw.size, thumbnail, is_uniform
        recent_differences.append(difference)


def _sample_window(
    first: _ProbedFrame, lookahead: deque[_ProbedFrame], stream: Iterator[_ProbedFrame]
) -> list[_ProbedFrame]:
    """Extend `lookahead` from `stream`, and return evenly spaced frames from `first` up to the next cut."""
    width, height = first.raw.size
    length = min(_DETECTION_INTERVAL, max(_MIN_WINDOW_FRAMES, _MAX_WINDOW_PIXELS // (width * height)))
    lookahead.extend(itertools.islice(stream, max(0, length - 1 - len(lookahead))))
    following = itertools.takewhile(lambda frame: not frame.follows_cut, lookahead)
    window = [first, *(frame for frame in following if not frame.is_blank)]
    return [window[position] for position in np.unique(np.linspace(0, len(window) - 1, _SAMPLES_PER_WINDOW, dtype=int))]


def _update_padding(current: _Padding | None, previous_box: Box | None, samples: list[_ProbedFrame]) -> _Padding | None:
    """Detect padding in `samples`. Padding that still matches is kept unless a clearly smaller box is found."""
    size, grays = samples[0].raw.size, [sample.raw.to_gray() for sample in samples]
    box = detect_content_box(grays)
    if box[2:] == size:
        return current
    if previous_box and _is_similar_box(box, previous_box, size):  # the box changes only to uncover content
        left, top = min(box[0], previous_box[0]), min(box[1], previous_box[1])
        right, bottom = (max(item[axis] + item[axis + 2] for item in (box, previous_box)) for axis in (0, 1))
        union = left, top, right - left, bottom - top
        is_jitter = np.abs(np.subtract(union, previous_box)).max() <= _EDGE_JITTER
        box = previous_box if is_jitter else union
        return None if box[2:] == size else _Padding(box, samples)
    if current and (box[2] > current.box[2] + _EDGE_JITTER or box[3] > current.box[3] + _EDGE_JITTER):
        return current  # dark content hides the edges on one axis
    if previous_box and len(samples) == 1:
        return current  # one frame between two cuts is too little evidence
    if np.mean([_has_edge(sample, box) for sample in samples]) < _MIN_STATIC_EDGE_FRACTION:
        return current  # the box is the path of a large object on a plain background
    return _Padding(box, samples)


def _is_similar_box(first: Box, second: Box, size: Size) -> bool:
    corners = np.array([(x, y, x + width, y + height) for x, y, width, height in (first, second)])
    return bool((np.ptp(corners, axis=0) <= _MIN_BOX_CHANGE * np.tile(size, 2)).all())


def _mask_padded_lines(start: int, length: int, side: int) -> np.ndarray:
    """Return bool [_GRID_SIZE]: the grid lines outside the content and its compression artifacts."""
    positions = np.arange(_GRID_SIZE) * (side - 1) // (_GRID_SIZE - 1)
    is_padded = (positions < start - RINGING_WIDTH) | (positions >= start + length + RINGING_WIDTH)
    is_padded[[0, -1]] = start > 0, start + length < side
    return is_padded


def _has_edge(frame: _ProbedFrame, box: Box) -> bool:
    """Check for a straight edge along at least one side of `box` that is not a side of the frame."""
    scale = frame.luma.shape[1] / frame.raw.size[0]
    left, top, right, bottom = (round(scale * value) for value in (box[0], box[1], box[0] + box[2], box[1] + box[3]))
    rows = frame.luma[:, left : right : max(1, (right - left) // _GRID_SIZE)]
    columns = frame.luma[top : bottom : max(1, (bottom - top) // _GRID_SIZE)].T
    sides = (rows, top), (rows[::-1], len(rows) - bottom), (columns, left), (columns[::-1], len(columns) - right)
    for lines, depth in sides:
        if depth > 1:
            band = lines[max(0, depth - RINGING_WIDTH) : depth + 2].astype(np.int16)
            steps = np.median(np.abs(np.diff(band, axis=0)), axis=1)  # the last three are within a pixel of the edge
            background = np.median(steps[:-3]) if len(steps) > 3 else 0
            if steps[-3:].max() >= max(MIN_FILL_STEP, _MIN_EDGE_RATIO * background):
                return True
    return False
