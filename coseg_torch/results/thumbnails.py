"""Mask overlays, and the selection of a video's thumbnails for the report."""

import colorsys
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from coseg_torch.media import Frame
from coseg_torch.results.records import FrameRecord, measure_objects

_OVERLAY_COLORS = ((255, 45, 140), (0, 200, 255), (255, 200, 0), (60, 220, 90), (160, 100, 255), (255, 120, 30))
_HUE_STEP = 0.618034  # the golden ratio, in turns, which separates consecutive hues
_OPACITY = 0.4
_THUMBNAIL_SIZE = 320  # pixels along the longer side
_MAX_SEGMENTS = 12  # per video; each keeps its most and least certain frame


def get_overlay_color(number: int) -> tuple[int, int, int]:
    """Return the RGB color of a category or track `number`, counted from 1."""
    if number <= len(_OVERLAY_COLORS):
        return _OVERLAY_COLORS[number - 1]
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(number * _HUE_STEP % 1, 0.8, 1))
    return red, green, blue


def draw_overlay(pixels: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Tint and outline each object of a mask.

    Args:
        pixels: RGB image, uint8 [H, W, 3].
        values: Object values, 0 for background, uint8 or bool of any size; resized to the image.

    Returns:
        A new RGB image, uint8 [H, W, 3].
    """
    image, values = np.array(pixels), values.view(np.uint8)
    if values.shape != image.shape[:2]:
        values = cv2.resize(values, image.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    contours: list[np.ndarray] = []
    for value, (_, (x, y, width, height)) in measure_objects(values)[0].items():
        window = np.s_[y : y + height, x : x + width]
        region = (values[window] == value).view(np.uint8)
        blend = np.column_stack([(1 - _OPACITY) * np.eye(3), _OPACITY * np.array(get_overlay_color(value))])
        image[window] = cv2.copyTo(cv2.transform(image[window], blend), region, image[window].copy())
        contours += cv2.findContours(region, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE, offset=(x, y))[0]
    cv2.drawContours(image, contours, -1, (255, 255, 255), max(1, max(values.shape) // 500))
    return image


def encode_jpeg(pixels: np.ndarray, quality: int = 75) -> bytes:
    """Encode an RGB image, uint8 [H, W, 3]. OpenCV takes about two thirds of Pillow's time."""
    return cv2.imencode(".jpg", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), [cv2.IMWRITE_JPEG_QUALITY, quality])[
        1
    ].tobytes()


def downscale_image(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Downscale to `size` (width, height). Going through twice that size is several times faster than INTER_AREA."""
    return cv2.resize(cv2.resize(pixels, (2 * size[0], 2 * size[1])), size, interpolation=cv2.INTER_AREA)


@dataclass(frozen=True)
class ThumbnailFrame:
    """A frame that the report may show."""

    frame: int
    time: float | None
    stem: str
    present: bool
    probability: float
    score: float

    @property
    def certainty(self) -> float:
        """The confidence in the frame's prediction: in its worst mask if present, else in its absence."""
        return min(self.score, self.probability) if self.present else 1 - self.probability

    @property
    def display_rank(self) -> tuple[bool, float]:
        """Sort key under which confident present frames rank highest."""
        return self.present, self.certainty


class ThumbnailSelector:
    """Keeps the most and least certain frame of each segment of a video. Segments double in length as it grows."""

    def __init__(self) -> None:
        self._segments: list[tuple[ThumbnailFrame, ThumbnailFrame]] = []
        self._images: dict[ThumbnailFrame, np.ndarray] = {}
        self._candidate_count, self._segment_length = 0, 1

    def add_candidate(self, frame: Frame, values: np.ndarray | None, row: FrameRecord) -> None:
        candidate = ThumbnailFrame(row.frame, row.time, row.stem, row.present, row.probability, row.score)
        if self._candidate_count == _MAX_SEGMENTS * self._segment_length:
            self._segments = [
                _select_extremes(*a, *b) for a, b in zip(self._segments[::2], self._segments[1::2], strict=True)
            ]
            self._segment_length *= 2
        previous = self._segments.pop() if self._candidate_count % self._segment_length else ()
        self._segments.append(_select_extremes(*previous, candidate))
        self._candidate_count += 1
        if candidate in self._segments[-1]:
            self._images[candidate] = _render_thumbnail(frame, values if row.present else None)
            self._images = {kept: self._images[kept] for part in self._segments for kept in part}

    def save(self, directory: Path) -> list[ThumbnailFrame]:
        """Write <frame>.jpg for each selected frame."""
        directory.mkdir()
        kept = sorted({item for part in self._segments for item in part}, key=lambda item: item.frame)
        for item in kept:
            (directory / f"{item.frame}.jpg").write_bytes(encode_jpeg(self._images[item]))
        return kept


def _select_extremes(*items: ThumbnailFrame) -> tuple[ThumbnailFrame, ThumbnailFrame]:
    return max(items, key=lambda item: item.display_rank), min(items, key=lambda item: item.certainty)


def _render_thumbnail(frame: Frame, values: np.ndarray | None) -> np.ndarray:
    x, y, width, height = frame.content_box
    scale = min(1, _THUMBNAIL_SIZE / max(width, height))
    image = downscale_image(frame.pixels, (max(1, round(width * scale)), max(1, round(height * scale))))
    return image if values is None else draw_overlay(image, values[y : y + height, x : x + width])
