"""Selection of the frames that are indexed: by time while the image changes, and at every abrupt local change."""

import math
from collections import deque
from dataclasses import dataclass

import cv2
import numpy as np


@dataclass(frozen=True)
class SamplingConfig:
    """Times are in seconds. Sizes and differences refer to a thumbnail of 128×72 pixels with 8 bits per channel."""

    min_appearance: float = 0.25
    """An appearance of this duration that starts abruptly contains a sample. Also the shortest interval in a shot."""
    onset_delay: float = 0.125
    """From an abrupt change to its sample, so that an entering object is in view."""
    interval: float = 1.0
    """Between samples while the image changes gradually."""
    max_interval: float = 8.0
    """Between samples of a static image."""
    max_tail: float = 0.6
    """A shot's last frame is sampled if the previous sample is older than this and differs from it."""
    max_camera_shift: float = 0.5
    """Between samples, as a fraction of the frame's width or height."""
    static_window: int = 3
    static_threshold: float = 12.0
    """Two thumbnails are equal if their mean absolute difference is below this in every `static_window`."""
    onset_window: int = 7
    onset_threshold: float = 8.0
    """A change is abrupt if the mean motion-compensated residual in an `onset_window` exceeds its baseline by this."""
    baseline_radius: int = 7
    local_baseline_gain: float = 1.5
    """Of the largest recent residual within `baseline_radius`. An object that keeps deforming causes no onset."""
    global_baseline_gain: float = 0.3
    """Of the largest recent residual anywhere."""
    baseline_frames: int = 2
    """The baseline covers at most this many previous frames, all within `min_appearance`."""


SAMPLING_CONFIG = SamplingConfig()
_TIME_TOLERANCE = 1e-3


def _compute_local_difference(first: np.ndarray, second: np.ndarray, window: int) -> np.ndarray:
    """Return uint8 [h, w]: the largest absolute channel difference, averaged over `window`×`window` pixels."""
    red, green, blue = cv2.split(cv2.absdiff(first, second))
    return cv2.blur(cv2.max(cv2.max(red, green), blue), (window, window))


def _is_static(first: np.ndarray, second: np.ndarray) -> bool:
    config = SAMPLING_CONFIG
    return bool(_compute_local_difference(first, second, config.static_window).max() < config.static_threshold)


class ShotSampler:
    """Selects the frames of one shot in a single pass, with a delay of one frame. Every shot gets a sample."""

    def __init__(self, thumbnail: np.ndarray, time: float) -> None:
        """Start with the shot's first frame. Thumbnails come from `make_thumbnail`, and times are in seconds."""
        self._thumbnail, self._time = thumbnail, time
        self._sample, self._sample_time = thumbnail, -math.inf
        self._deadline = time + SAMPLING_CONFIG.onset_delay
        self._camera_shift = np.zeros(2)
        self.camera_travel = 0.0
        """The length of the camera's path in the shot up to the latest frame, in frame widths or heights."""
        self._residuals = deque[tuple[float, np.ndarray]](maxlen=SAMPLING_CONFIG.baseline_frames)
        self._flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
        self._flow.setFinestScale(1)
        self._grid = np.indices(thumbnail.shape[:2], np.float32)[::-1].transpose(1, 2, 0).copy()

    def add_frame(self, thumbnail: np.ndarray, time: float) -> bool:
        """Add the next frame, and return whether the frame before it is sampled."""
        config = SAMPLING_CONFIG
        is_sampled = time > self._deadline + _TIME_TOLERANCE or self._is_due(time, config.interval)
        if is_sampled:
            self._sample, self._sample_time, self._deadline = self._thumbnail, self._time, math.inf
            self._camera_shift[:] = 0
        if self._detect_onset(thumbnail, time):
            deadline = max(time + config.onset_delay, self._sample_time + config.min_appearance)
            self._deadline = min(self._deadline, deadline)
        self._thumbnail, self._time = thumbnail, time
        return is_sampled

    def finish_shot(self) -> bool:
        """Return whether the shot's last frame is sampled."""
        return self._deadline < math.inf or self._is_due(self._time, SAMPLING_CONFIG.max_tail)

    def _is_due(self, time: float, interval: float) -> bool:
        config, elapsed = SAMPLING_CONFIG, time - self._sample_time - _TIME_TOLERANCE
        if self._deadline < math.inf or elapsed < config.min_appearance:
            return False
        is_late = elapsed > interval or float(abs(self._camera_shift).max()) > config.max_camera_shift
        return elapsed > config.max_interval or (is_late and not _is_static(self._sample, self._thumbnail))

    def _detect_onset(self, thumbnail: np.ndarray, time: float) -> bool:
        """Return whether optical flow explains some region much worse than in the preceding frames."""
        config = SAMPLING_CONFIG
        if _is_static(self._thumbnail, thumbnail):
            return False
        current, previous = (cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in (thumbnail, self._thumbnail))
        flow = self._flow.calc(current, previous, None)  # type: ignore[call-overload]
        shift = np.divide(cv2.mean(flow)[:2], current.shape[::-1])
        self._camera_shift += shift
        self.camera_travel += float(abs(shift).max())
        warped = cv2.remap(self._thumbnail, self._grid + flow, None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)  # type: ignore[call-overload]
        residual = _compute_local_difference(thumbnail, warped, config.onset_window)
        recent = [image for image_time, image in self._residuals if time - image_time < config.min_appearance]
        baseline = np.maximum.reduce([np.zeros_like(residual), *recent])
        local_baseline = cv2.dilate(baseline, np.ones((2 * config.baseline_radius + 1,) * 2, np.uint8))
        self._residuals.append((time, residual))
        excess = cv2.addWeighted(residual, 1, local_baseline, -config.local_baseline_gain, 0).max()
        return bool(excess > config.onset_threshold + config.global_baseline_gain * baseline.max())
