"""Detects the cuts of the displayed videos on background threads."""

import threading
import time
from collections.abc import Iterator
from weakref import WeakKeyDictionary

import numpy as np

from coseg_torch.features.shot_detection import find_cuts
from coseg_torch.media import Source
from coseg_torch.web.state.inputs import VersionedSource

_SCAN_PIXELS = 256 * 144
_IDLE_TIMEOUT = 1.5  # seconds; several times the page's polling interval


class ShotScanner:
    """A scan pauses while no page polls it, so that videos that the user skipped take no CPU time."""

    def __init__(self) -> None:
        self._scans: WeakKeyDictionary[VersionedSource, _Scan] = WeakKeyDictionary()
        self._lock = threading.Lock()

    def poll_cuts(self, video: VersionedSource) -> tuple[list[int] | None, int]:
        """Return the indices of the frames that start a shot (None during the scan), and the scanned frame count."""
        with self._lock:
            scan = self._scans.setdefault(video, _Scan(video.source))
            scan.resume_scan()
            return (scan.cuts if scan.is_complete else None), scan.last_index + 1

    def close(self) -> None:
        with self._lock:
            for scan in self._scans.values():
                scan.pause_scan()


class _Scan:
    """Holds no decoder while paused: it resumes at the last frame that it read."""

    def __init__(self, source: Source) -> None:
        self.cuts, self.last_index, self.is_complete = list[int](), 0, False
        self._source, self._deadline = source, 0.0
        self._thread: threading.Thread | None = None

    def resume_scan(self) -> None:
        self._deadline = time.monotonic() + _IDLE_TIMEOUT
        if not self.is_complete and not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self._scan_until_idle, name="coseg-shots", daemon=True)
            self._thread.start()

    def pause_scan(self) -> None:
        self._deadline = 0
        if self._thread:
            self._thread.join()

    def _scan_until_idle(self) -> None:
        frame_indices, reached_end = list[int](), False

        def iter_pixels() -> Iterator[np.ndarray]:
            nonlocal reached_end
            for frame in self._source.iter_frames(_SCAN_PIXELS, range(self.last_index, self._source.count_frames())):
                frame_indices.append(frame.index)
                self.last_index = frame.index
                yield frame.pixels
                if len(frame_indices) > 1 and time.monotonic() > self._deadline:
                    return
            reached_end = True

        self.cuts += [frame_indices[position] for position in find_cuts(iter_pixels())]
        self.is_complete = reached_end
