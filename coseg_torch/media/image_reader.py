"""Image files, as the frames of one video or as a photo collection."""

import contextlib
import hashlib
import itertools
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import cv2
import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageOps

from coseg_torch.media.arrays import (
    MAX_IMAGE_PIXELS,
    array_to_rgb,
    crop_image,
    get_image_size,
    hash_pixels,
    resize_image,
    to_rgb,
)
from coseg_torch.media.content_tracking import RawFrame
from coseg_torch.media.file_snapshot import FileSnapshot
from coseg_torch.media.source import (
    Box,
    FrameSelection,
    Size,
    SkippedFile,
    Source,
    SourceChangedError,
    UnreadableInputError,
    check_size,
    describe_error,
    limit_size,
    memoize_method,
    rescale_box,
    select_indices,
)

pillow_heif.register_heif_opener()

IMAGE_SUFFIX = re.compile(r"\.(jpe?g|jpe|jfif|jp2|png|bmp|tiff?|webp|hei[cf]|avif|p[pgb]m)", re.IGNORECASE)
_FORMATS = ("JPEG", "PNG", "BMP", "HEIF", "GIF", "PPM", "TIFF", "WEBP", "AVIF", "JPEG2000")

ImageInput = Path | np.ndarray  # a file, or uint8 [H, W, 3]


class ImageSource(Source):
    """An ordered mapping from stems to images. An unreadable image keeps its index and yields no frame."""

    def __init__(
        self, name: str, path: Path | None, images: Mapping[str, ImageInput], *, is_photo_collection: bool = False
    ) -> None:
        super().__init__(name, path)
        self.images, self.is_photo_collection = dict(images), is_photo_collection
        self.estimated_frame_count = len(images)
        self._snapshots = {stem: FileSnapshot(image) for stem, image in images.items() if isinstance(image, Path)}
        self._changed_files: dict[str, SkippedFile] = {}
        self._hashes: list[str] | None = None
        self._fingerprint: str | None = None
        causes = []
        for stem, image in self.images.items():
            try:
                self.size = read_image(image, max_pixels=1)[0]
                return
            except UnreadableInputError as error:
                causes.append(f"{stem}: {error}")
        raise UnreadableInputError(
            f"none of its images can be read ({causes[0]})" if causes else "the directory contains no images"
        )

    def _iter_raw_frames(self, max_pixels: int | None, indices: FrameSelection | None) -> Iterator[RawFrame]:
        stems, read_errors = self._list_stems(), []
        for index in select_indices(indices, len(stems)):
            try:
                frame = self._decode_frame(index, stems[index], max_pixels)
            except UnreadableInputError as error:
                read_errors.append(SkippedFile(str(self.images[stems[index]]), str(error)))
                continue
            yield frame
        self.read_errors = sorted({*self.read_errors, *read_errors}, key=str)

    def _decode_frame(self, index: int, stem: str, max_pixels: int | None) -> RawFrame:
        """Decode at a reduced scale, and again only if a crop or letterbox detection needs more pixels."""
        size, pixels = self._read_pixels(stem, max_pixels)

        def get_pixels(min_pixels: int | None) -> np.ndarray:
            is_sufficient = get_image_size(pixels) == size or min_pixels == max_pixels
            return pixels if is_sufficient else self._read_pixels(stem, min_pixels)[1]

        def convert_to_rgb(box: Box, output_size: Size) -> np.ndarray:
            image = get_pixels(max_pixels and round(max_pixels * size[0] * size[1] / (box[2] * box[3])))
            return resize_image(crop_image(image, rescale_box(box, size, get_image_size(image))), output_size)

        return RawFrame(
            index,
            None,
            stem,
            size,
            convert_to_rgb,
            to_gray=lambda: cv2.cvtColor(get_pixels(None), cv2.COLOR_RGB2GRAY),
            get_luma=lambda: cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY),
        )

    def _read_pixels(self, stem: str, max_pixels: int | None) -> tuple[Size, np.ndarray]:
        if stem in self._changed_files:
            raise UnreadableInputError(self._changed_files[stem].cause)
        try:
            return read_image(self.images[stem], max_pixels)
        finally:
            if stem in self._snapshots:
                self._snapshots[stem].check_unchanged()

    @memoize_method
    def _list_stems(self) -> list[str]:
        return list(self.images)

    def get_image(self, index: int) -> ImageInput:
        return self.images[self._list_stems()[index]]

    def find_read_error(self, index: int) -> SkippedFile | None:
        """Return the reason why the image at `index` cannot be decoded, or None."""
        stem = self._list_stems()[index]
        try:
            self._read_pixels(stem, max_pixels=1)
        except UnreadableInputError as error:
            return SkippedFile(str(self.images[stem]), str(error))
        return None

    def count_frames(self) -> int:
        return len(self.images)

    def check_unchanged(self) -> None:
        for snapshot in self._snapshots.values():
            snapshot.check_unchanged()

    def skip_changed_images(self) -> None:
        """Treat the files that have changed as unreadable from now on. This changes the source's fingerprint."""
        for stem in [stem for stem, snapshot in self._snapshots.items() if snapshot.has_changed()]:
            self._changed_files[stem] = SourceChangedError.from_path(self._snapshots.pop(stem).path).skipped_file
        self._hashes = self._fingerprint = None

    def _get_image_hashes(self) -> list[str]:
        """Return each image's content hash, or "" for a file that cannot be read."""

        def hash_image(stem: str, image: ImageInput) -> str:
            if not isinstance(image, Path):
                return hash_pixels(image)
            return self._snapshots[stem].get_digest() if stem in self._snapshots else ""

        if self._hashes is None:
            self._hashes = list(itertools.starmap(hash_image, self.images.items()))
        return self._hashes

    def get_fingerprint(self) -> str:
        if self._fingerprint is None:
            entries = (f"{stem}/{digest}" for stem, digest in zip(self.images, self._get_image_hashes(), strict=True))
            self._fingerprint = hashlib.sha256("".join(entries).encode()).hexdigest()
        return self._fingerprint

    def get_photo_fingerprints(self) -> Sequence[str]:
        return self._get_image_hashes() if self.is_photo_collection else ()


@contextlib.contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """Open an image lazily and check its size. Any failure, also inside the block, raises UnreadableInputError."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Pillow warns of sizes that are within our own limit
            image = Image.open(path, formats=_FORMATS)
        with image:
            check_size(image.size, MAX_IMAGE_PIXELS)
            yield image
    except Image.DecompressionBombError:
        raise UnreadableInputError(f"the image is above the limit of {MAX_IMAGE_PIXELS // 10**6} megapixels") from None
    except Image.UnidentifiedImageError:
        raise UnreadableInputError("not an image in a known format") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:  # varies by decoder
        raise UnreadableInputError(" ".join(describe_error(error).split())) from None


def get_exif_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, 1 to 8. Orientations from 5 swap width and height."""
    value = image.getexif().get(ExifTags.Base.Orientation)
    return value if isinstance(value, int) and 1 <= value <= 8 else 1


def read_image_geometry(path: Path) -> tuple[Size, int]:
    """Return the upright (width, height) and the EXIF orientation."""
    with open_image(path) as image:
        orientation = get_exif_orientation(image)
        if image.format == "TIFF":  # Pillow reports the upright size already
            return image.size, orientation
        return (image.size if orientation < 5 else (image.height, image.width)), orientation


def read_image(image_input: ImageInput, max_pixels: int | None = None) -> tuple[Size, np.ndarray]:
    """Decode an image and apply its EXIF orientation.

    Args:
        image_input: A file, or a uint8 [H, W, 3] array, which is copied.
        max_pixels: Lets a JPEG be decoded at a reduced scale that has at least this many pixels.

    Returns:
        The upright (width, height) at full resolution, and RGB pixels, uint8 [h, w, 3].
    """
    if not isinstance(image_input, Path):
        return get_image_size(image_input), image_input.copy()
    with open_image(image_input) as image:
        size = None
        if image.format in ("JPEG", "MPO"):
            size = image.size if get_exif_orientation(image) < 5 else (image.height, image.width)
            image.draft(None, limit_size(image.size, max_pixels))
        ImageOps.exif_transpose(image, in_place=True)
        return size or image.size, image_to_rgb(image)


def image_to_rgb(image: Image.Image) -> np.ndarray:
    """Convert to uint8 [H, W, 3]. Alpha is composited on white."""
    if image.mode.startswith("I"):  # 16-bit gray, which `convert` would clip
        return to_rgb(np.asarray(image)[..., None], 1 / 257)
    if image.mode == "F":
        return array_to_rgb(np.asarray(image))
    if image.has_transparency_data:
        return to_rgb(np.asarray(image.convert("RGBA")))
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))
