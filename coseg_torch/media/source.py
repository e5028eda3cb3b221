"""The interface of every input: a named stream of upright frames."""

import functools
import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from coseg_torch.errors import InputError
from coseg_torch.media.content_tracking import RawFrame, assign_content_boxes
from coseg_torch.media.content_tracking import Size as Size
from coseg_torch.media.letterbox import Box as Box

FrameSelection = Callable[[int], bool] | Sequence[int]  # a predicate on frame indices, or ascending indices
Value = TypeVar("Value")

_MIN_EVEN_SIDE = 64
"""A downscaled side above this is rounded down to an even number, which FFmpeg scales several times faster."""


def memoize_method(method: Callable[[Any], Value]) -> Callable[[Any], Value]:
    """Cache a method's result on its instance, and so in its pickle. Unlike `cached_property`, it takes no lock."""
    attribute_name = f"_cached_{method.__name__}"

    @functools.wraps(method)
    def memoized_method(self: Any) -> Value:
        if attribute_name not in vars(self):
            setattr(self, attribute_name, method(self))
        return getattr(self, attribute_name)

    return memoized_method


@dataclass(frozen=True)
class Frame:
    """One upright frame of a source."""

    index: int  # from 0, in display order
    time: float | None  # seconds on a player's clock; None for images and arrays
    stem: str  # of its mask file; unique in the source
    size: Size  # at full resolution
    pixels: np.ndarray  # contiguous RGB, uint8 [h, w, 3]: the content box, possibly downscaled
    content_box: Box = (0, 0, 0, 0)  # in full-resolution pixels; the whole frame by default

    def __post_init__(self) -> None:
        if not any(self.content_box):
            object.__setattr__(self, "content_box", (0, 0, *self.size))


@dataclass(frozen=True)
class SkippedFile:
    """A file that was skipped, or read only in part."""

    path: str
    cause: str

    def __str__(self) -> str:
        return f"{self.path}: {self.cause}"


class UnreadableInputError(Exception):
    """A file or array cannot be read. The message is only the cause; the caller adds the name."""


class SourceChangedError(InputError):
    """A file was modified, replaced or removed after it was opened. Its only argument is a `SkippedFile`."""

    @staticmethod
    def from_path(path: Path) -> "SourceChangedError":
        return SourceChangedError(SkippedFile(str(path), "the file changed or was removed while it was in use"))

    @property
    def skipped_file(self) -> SkippedFile:
        return self.args[0]


class Source(ABC):
    """A video, a frame directory, an array or a photo collection. It holds no open file, so it can be pickled."""

    size: Size  # of the first frame, upright
    estimated_frame_count: int
    pixel_aspect = Fraction(1)  # an upright pixel's width over its height
    is_photo_collection = False  # unordered images of any size, each of which is a shot

    def __init__(self, name: str, path: Path | None) -> None:
        self.name = name  # unique in a run, and safe as a relative path
        self.path = path
        self.read_errors: list[SkippedFile] = []  # complete after one pass over all frames

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}, {self.size[0]}×{self.size[1]}>"

    def iter_frames(
        self,
        max_pixels: int | None = None,
        indices: FrameSelection | None = None,
        content_box: Callable[[int], Box] | None = None,
    ) -> Iterator[Frame]:
        """Decode frames in display order. Corrupt or missing data is recorded in `read_errors` and does not raise.

        Args:
            max_pixels: Downscale to at most this area. Without `content_box`, all frames of a video then get
                the pixel size of its first frame. Photos are downscaled individually.
            indices: The frames to decode; all by default.
            content_box: Maps a frame's index to the region to return, in that frame's full-resolution pixels.

        Raises:
            SourceChangedError: Instead of yielding a frame from a file that has changed since it was opened.
        """
        for raw in self._iter_raw_frames(max_pixels, indices):
            box = content_box(raw.index) if content_box else (0, 0, *raw.size)
            has_fixed_size = max_pixels and not content_box and not self.is_photo_collection
            yield _convert_frame(raw, box, limit_size(self.size if has_fixed_size else box[2:], max_pixels))

    def iter_content_frames(
        self, max_pixels: int | None = None, indices: FrameSelection | None = None
    ) -> Iterator[Frame]:
        """Decode frames as `iter_frames` does, and crop each to the content box that is detected in the same pass.

        `Frame.content_box` excludes bars, borders and blurred fill. It changes only where the padding or the frame
        size does, and each frame's pixels equal those of `iter_frames` with a function that returns that box. Photos
        are never cropped.
        """
        if self.is_photo_collection:
            yield from self.iter_frames(max_pixels, indices)
            return
        for raw, box in assign_content_boxes(self._iter_raw_frames(max_pixels, indices)):
            yield _convert_frame(raw, box, limit_size(box[2:], max_pixels))

    @abstractmethod
    def _iter_raw_frames(self, max_pixels: int | None, indices: FrameSelection | None) -> Iterator[RawFrame]:
        """Decode the selected frames. `max_pixels` is a hint for codecs that can decode at a reduced scale."""

    @abstractmethod
    def count_frames(self) -> int:
        """Return the exact number of frames."""

    @abstractmethod
    def get_fingerprint(self) -> str:
        """Return a hash of the content, computed once. Raise SourceChangedError if a file changed before that."""

    def check_unchanged(self) -> None:
        """Raise SourceChangedError if a file has changed since it was opened. It costs one `stat` call per file."""
        return

    def get_photo_fingerprints(self) -> Sequence[str]:
        """Return each photo's content hash, which is independent of the other photos. A video has none."""
        return ()

    def get_timestamps(self) -> Sequence[float] | None:
        """Return every frame's time in seconds, or None if the frames have no timestamps."""
        return None

    @property
    def is_seekable(self) -> bool:
        """False if `iter_frames` must decode from the first frame to reach a list of indices."""
        return True

    @property
    def fps(self) -> float | None:
        """The mean frame rate, or None if the frames have no timestamps."""
        return None


def _convert_frame(raw: RawFrame, box: Box, output_size: Size) -> Frame:
    return Frame(raw.index, raw.time, raw.stem, raw.size, raw.to_rgb(box, output_size), box)


def limit_size(size: Size, max_pixels: int | None) -> Size:
    """Scale (width, height) down to an area of at most `max_pixels`, preserving the aspect ratio."""
    width, height = size
    if max_pixels is None or width * height <= max_pixels:
        return size
    scale = math.sqrt(max_pixels / (width * height))
    width, height = (min(max(1, int(side * scale)), max_pixels) for side in size)
    return width - width % 2 * (width > _MIN_EVEN_SIDE), height - height % 2 * (height > _MIN_EVEN_SIDE)


def rescale_box(box: Box, old_size: Size, new_size: Size) -> Box:
    """Map (x, y, width, height) from an image of `old_size` to one of `new_size`, rounding outward."""
    if old_size == new_size:
        return box
    x, y = box[0] * new_size[0] // old_size[0], box[1] * new_size[1] // old_size[1]
    right = math.ceil((box[0] + box[2]) * new_size[0] / old_size[0])
    bottom = math.ceil((box[1] + box[3]) * new_size[1] / old_size[1])
    return x, y, right - x, bottom - y


def select_indices(indices: FrameSelection | None, frame_count: int) -> Iterator[int]:
    """Yield the selected indices below `frame_count`."""
    if indices is None or callable(indices):
        return (index for index in range(frame_count) if indices is None or indices(index))
    return (int(index) for index in indices if 0 <= index < frame_count)


def check_size(size: Size, max_pixels: int) -> None:
    if size[0] * size[1] > max_pixels:
        raise UnreadableInputError(f"{size[0]}×{size[1]} is above the limit of {max_pixels // 10**6} megapixels")


def describe_error(error: Exception) -> str:
    """Return an error's message without the path and errno that an OSError includes."""
    return getattr(error, "strerror", None) or str(error)


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
