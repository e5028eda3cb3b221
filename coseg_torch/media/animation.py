"""Multi-frame image files: animated WebP, PNG and AVIF, and TIFF stacks."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from coseg_torch.media.arrays import MAX_IMAGE_PIXELS, get_image_size, make_raw_frame
from coseg_torch.media.content_tracking import RawFrame
from coseg_torch.media.file_snapshot import FileSnapshot
from coseg_torch.media.image_reader import image_to_rgb, open_image
from coseg_torch.media.source import (
    FrameSelection,
    SkippedFile,
    Source,
    UnreadableInputError,
    check_size,
    memoize_method,
    select_indices,
)

_SEQUENCE_SUFFIX = re.compile(r"\.(png|webp|avif|tiff?|gif)", re.IGNORECASE)
_DEFAULT_DELAY_MS = 100  # what browsers use if the file specifies none


def is_animation(path: Path) -> bool:
    """Check whether an image file has several frames. A TIFF's smaller preview page does not count."""
    if _SEQUENCE_SUFFIX.fullmatch(path.suffix):
        with contextlib.suppress(UnreadableInputError), open_image(path) as image:
            if getattr(image, "is_animated", False):
                size = image.size
                if image.format == "TIFF":
                    image.seek(1)
                return image.size == size
    return False


class AnimationSource(Source):
    """A multi-frame image file. Pillow composites each frame over the previous one."""

    path: Path

    def __init__(self, name: str, path: Path) -> None:
        super().__init__(name, path)
        self._snapshot = FileSnapshot(path)
        with open_image(path) as image:
            self._first_page = int(getattr(image, "default_image", None) or 0)  # skip an APNG's fallback image
            self._has_timestamps = image.format != "TIFF"
            self.estimated_frame_count = getattr(image, "n_frames", 1) - self._first_page
            self.size = get_image_size(self._read_frame(image, 0))

    def _iter_raw_frames(self, max_pixels: int | None, indices: FrameSelection | None) -> Iterator[RawFrame]:
        timestamps, selected = self.get_timestamps(), select_indices(indices, self.count_frames())
        try:
            with open_image(self.path) as image:
                for index in selected:
                    pixels = self._read_frame(image, index)
                    self.check_unchanged()
                    yield make_raw_frame(index, timestamps[index] if timestamps else None, pixels)
        except UnreadableInputError as error:
            self.check_unchanged()
            self.read_errors = [SkippedFile(str(self.path), str(error))]

    def count_frames(self) -> int:
        return len(self._get_delays())

    @memoize_method
    def get_timestamps(self) -> Sequence[float] | None:
        return (
            [start / 1000 for start in itertools.accumulate([0, *self._get_delays()[:-1]])]
            if self._has_timestamps
            else None
        )

    @property
    def is_seekable(self) -> bool:
        return False

    @property
    def fps(self) -> float | None:
        return (
            1000 * self.count_frames() / sum(self._get_delays())
            if self._has_timestamps and self.count_frames()
            else None
        )

    def get_fingerprint(self) -> str:
        return self._snapshot.get_digest()

    def check_unchanged(self) -> None:
        self._snapshot.check_unchanged()

    def _read_frame(self, image: Image.Image, index: int) -> np.ndarray:
        _load_page(image, self._first_page + index)
        return image_to_rgb(ImageOps.exif_transpose(image) or image)

    @memoize_method
    def _get_delays(self) -> list[float]:
        """Return the display duration of each decodable frame, in milliseconds."""
        delays = []
        try:
            with open_image(self.path) as image:
                for index in range(self.estimated_frame_count):
                    _load_page(image, self._first_page + index)
                    delays.append(image.info.get("duration") or _DEFAULT_DELAY_MS)
        except UnreadableInputError as error:
            self.read_errors = [SkippedFile(str(self.path), f"truncated after {len(delays)} frames ({error})")]
        self.check_unchanged()
        return delays


def _load_page(image: Image.Image, page_index: int) -> None:
    image.seek(page_index)
    check_size(image.size, MAX_IMAGE_PIXELS)
    image.load()
