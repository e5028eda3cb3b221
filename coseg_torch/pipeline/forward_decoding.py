"""Decoders that stay open between requests, for sources that cannot seek.

Without them, every request would decode from the first frame, and a pass over a video would take quadratic time.
"""

import math
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import cast

from coseg_torch.media import Frame, Source
from coseg_torch.media.source import Box

_MAX_IDLE_DECODERS = 12
"""Each round of requests within a part of a video needs a decoder of its own, which the next part reuses."""
_MIN_IDLE_DECODERS = 2
_MAX_IDLE_PIXELS = 25_000_000
"""The total frame area of the idle decoders, each of which holds its reference frames."""


@dataclass(eq=False)
class _ForwardDecoder:
    source: Source
    max_pixels: int
    frames: Iterator[Frame]
    requested: set[int] = field(default_factory=set)
    """`frames` tests each index against this set, as it reaches that frame."""
    next_index: int = 0

    def close(self) -> None:
        cast(Generator[Frame, None, None], self.frames).close()


_idle_decoders: list[_ForwardDecoder] = []
_lock = threading.Lock()


def _acquire_decoder(
    source: Source, max_pixels: int, first_index: int, get_content_box: Callable[[int], Box]
) -> _ForwardDecoder:
    """Take the idle decoder that is nearest before `first_index`, or open one."""
    with _lock:
        usable = [
            decoder
            for decoder in _idle_decoders
            if decoder.source is source and decoder.max_pixels == max_pixels and decoder.next_index <= first_index
        ]
        if usable:
            _idle_decoders.remove(decoder := max(usable, key=lambda decoder: decoder.next_index))
            return decoder
    requested: set[int] = set()
    frames = source.iter_frames(max_pixels, requested.__contains__, get_content_box)
    return _ForwardDecoder(source, max_pixels, frames, requested)


def close_idle_decoders(keep_count: int = 0) -> None:
    """Close all but the `keep_count` most recently used decoders."""
    with _lock:
        while len(_idle_decoders) > keep_count:
            _idle_decoders.pop(0).close()


def decode_frames(
    source: Source, max_pixels: int, frame_indices: Sequence[int], get_content_box: Callable[[int], Box]
) -> Iterator[Frame]:
    """Like `source.iter_frames`, but continue an earlier request's decoder if `source` cannot seek."""
    if source.is_seekable or not len(frame_indices):
        yield from source.iter_frames(max_pixels, frame_indices, get_content_box)
        return
    decoder = _acquire_decoder(source, max_pixels, frame_indices[0], get_content_box)
    decoder.requested.clear()
    decoder.requested.update(frame_indices)
    for frame in decoder.frames:
        if frame.index >= frame_indices[-1]:  # release it first, because the caller may never resume this generator
            decoder.next_index = frame.index + 1
            with _lock:
                _idle_decoders.append(decoder)
            affordable_count = _MAX_IDLE_PIXELS // math.prod(source.size)
            close_idle_decoders(min(max(affordable_count, _MIN_IDLE_DECODERS), _MAX_IDLE_DECODERS))
            yield frame
            return
        yield frame
