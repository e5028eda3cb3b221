"""Random access to the frames of a source, under the same indices as in a run."""

import threading
from collections.abc import Iterator

from coseg_torch.media import Frame, Source
from coseg_torch.media.video_source import VideoSource

_MAX_SKIPPED_FRAMES = 100  # up to here, decoding forward is faster than seeking to a keyframe
_CACHED_FRAME_COUNT = 16


class FrameReader:
    """Decodes forward from the last frame read, and seeks when that would be slow. Thread-safe.

    A backward seek also caches the `lookbehind` frames before its target, so that stepping backward is quick.
    """

    def __init__(self, source: Source, max_pixels: int, lookbehind: int = 0) -> None:
        self._source, self._max_pixels = source, max_pixels
        is_video = isinstance(source, VideoSource)
        self._lookbehind, self._max_skip = (lookbehind, _MAX_SKIPPED_FRAMES) if is_video else (0, 0)
        self._lock, self._cache = threading.Lock(), dict[int, Frame]()
        self._stream: Iterator[Frame] | None = None
        self._next_index = 0

    def read_frame(self, index: int) -> Frame | None:
        """Return None if `index` is out of range or the frame cannot be decoded."""
        with self._lock:
            if index not in self._cache and index < self._source.count_frames():
                self._decode_until(index)
            return self._cache.get(index)

    def _decode_until(self, index: int) -> None:
        if self._stream is None or not self._next_index <= index <= self._next_index + self._max_skip:
            first = max(0, index - self._lookbehind) if index < self._next_index else index
            self._stream = self._source.iter_frames(self._max_pixels, range(first, self._source.count_frames()))
        for frame in self._stream:
            self._cache[frame.index], self._next_index = frame, frame.index + 1
            if len(self._cache) > _CACHED_FRAME_COUNT:
                del self._cache[next(iter(self._cache))]
            if frame.index >= index:
                return
        self._stream = None
