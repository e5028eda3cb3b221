"""The windows of frames that are segmented together, and their decoding."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from coseg_torch.media import Frame
from coseg_torch.pipeline.context import RunContext
from coseg_torch.pipeline.video import VideoInput
from coseg_torch.pipeline.video_index import VideoIndex

MAX_WINDOW_FRAMES = 112
"""The most frames that are segmented at once."""
WINDOW_OVERLAP = 8
"""The frames that two windows share where they divide a shot."""


@dataclass(frozen=True)
class Window:
    """Frames of one size and content box that are segmented together."""

    positions: list[int]
    """Ascending positions in the `VideoIndex`."""
    output_range: range
    """The positions that this window writes. The others belong to an adjacent window and only smooth the seam."""


def _find_span_starts(index: VideoIndex, positions: np.ndarray) -> np.ndarray:
    """Return, for each of the ascending `positions` but the first, whether a gap, a cut or a resize precedes it."""
    is_resized = np.diff(index.frame_sizes[positions], axis=0).any(1)
    return (np.diff(positions) != 1) | (np.diff(index.shot_ids[positions]) != 0) | is_resized


def number_spans(index: VideoIndex, positions: Sequence[int]) -> np.ndarray:
    """Return an id from 0 for each of the ascending `positions`, equal for consecutive frames of one shot."""
    return np.cumsum([0, *_find_span_starts(index, np.array(positions))])


def split_into_windows(video: VideoInput, index: VideoIndex, presence: np.ndarray) -> list[Window]:
    """Cover the frames where any `presence` [categories, N] exceeds 0.5.

    Short spans share a window, and a long one is split evenly.
    """
    positions, windows, open_box = np.flatnonzero((presence > 0.5).any(0)), list[Window](), None
    for span in np.split(positions, np.flatnonzero(_find_span_starts(index, positions)) + 1) if len(positions) else ():
        box = video.get_content_box(index, span[0]), index.frame_sizes[span[0]].tolist()
        if box == open_box and len(windows[-1].positions) + len(span) <= MAX_WINDOW_FRAMES:
            last = windows[-1]
            windows[-1] = Window(last.positions + span.tolist(), range(last.output_range.start, span[-1] + 1))
            continue
        chunk_count = 1 if len(span) <= MAX_WINDOW_FRAMES else -(-len(span) // (MAX_WINDOW_FRAMES - WINDOW_OVERLAP))
        for start, stop in pairwise(np.linspace(0, len(span), chunk_count + 1).round().astype(int)):
            padded = span[max(0, start - WINDOW_OVERLAP // 2) : stop + WINDOW_OVERLAP // 2]
            windows.append(Window(padded.tolist(), range(span[start], span[stop - 1] + 1)))
        open_box = box if chunk_count == 1 else None
    return windows


def decode_window(context: RunContext, video: VideoInput, index: VideoIndex, window: Window) -> list[Frame]:
    """Return the window's frames at the working resolution."""
    frame_indices = index.frame_indices[window.positions].tolist()
    frames = list(video.iter_frames(context, index, frame_indices))
    if [frame.index for frame in frames] != frame_indices:
        raise OSError(f"{video.source.path}: indexed frames can no longer be read; did the file change?")
    return frames
