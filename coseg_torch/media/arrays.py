"""NumPy arrays and tensors as input. An ambiguous layout or value range is rejected."""

import functools
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import cv2
import numpy as np

from coseg_torch.media.content_tracking import RawFrame
from coseg_torch.media.source import (
    Box,
    FrameSelection,
    Size,
    Source,
    UnreadableInputError,
    check_size,
    memoize_method,
    select_indices,
)

MAX_IMAGE_PIXELS = 120_000_000
_CHANNELS = (1, 3, 4)


class ArraySource(Source):
    """An in-memory video: [T, H, W, C], [T, C, H, W], gray [T, H, W], or a list of frames. Conversion is lazy."""

    def __init__(self, name: str, video: Any) -> None:
        super().__init__(name, None)
        if is_array(video):
            video = to_numpy(video)
            if video.ndim not in (3, 4) or (video.ndim == 3 and {video.shape[0], video.shape[2]} & {3, 4}):
                raise UnreadableInputError(f"shape {video.shape} is ambiguous for a video; pass T×H×W×3 or T×3×H×W")
        self._frames = [to_channels_last(to_numpy(frame)) for frame in video]
        if not self._frames:
            raise UnreadableInputError("the array has no frames")
        self._gain = get_uint8_gain(self._frames)
        self.size, self.estimated_frame_count = get_image_size(self._frames[0]), len(self._frames)

    def _iter_raw_frames(self, max_pixels: int | None, indices: FrameSelection | None) -> Iterator[RawFrame]:
        for index in select_indices(indices, len(self._frames)):
            yield make_raw_frame(index, None, self._frames[index], self._gain)

    def count_frames(self) -> int:
        return len(self._frames)

    @memoize_method
    def get_fingerprint(self) -> str:
        return hashlib.sha256("".join(hash_pixels(frame.pixels) for frame in self.iter_frames()).encode()).hexdigest()


def make_raw_frame(index: int, time: float | None, image: np.ndarray, gain: float = 1) -> RawFrame:
    """Wrap an [H, W, C] array whose values times `gain` are in [0, 255]."""

    def convert_to_rgb(box: Box, size: Size) -> np.ndarray:
        return resize_image(to_rgb(crop_image(image, box), gain), size)

    @functools.cache
    def convert_to_gray() -> np.ndarray:
        return cv2.cvtColor(to_rgb(image, gain), cv2.COLOR_RGB2GRAY)

    return RawFrame(
        index, time, f"{index:05d}", get_image_size(image), convert_to_rgb, convert_to_gray, convert_to_gray
    )


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or (hasattr(value, "detach") and hasattr(value, "shape"))


def to_numpy(value: Any) -> np.ndarray:
    if not hasattr(value, "detach"):
        return np.asarray(value)
    if value.is_meta:
        raise UnreadableInputError("a tensor on the meta device has no values")
    value = value.detach().cpu()
    return (value.float() if "bfloat" in str(value.dtype) else value).numpy()


def get_image_size(array: np.ndarray) -> Size:
    """Return (width, height) of an [H, W, ...] array."""
    return array.shape[1], array.shape[0]


def to_channels_last(image: np.ndarray) -> np.ndarray:
    """Return an [H, W, C] view of an [H, W], [H, W, C] or [C, H, W] image, where C is 1, 3 or 4."""
    if image.ndim == 2:
        image = image[..., None]
    elif image.ndim != 3 or (image.shape[0] in _CHANNELS) == (image.shape[2] in _CHANNELS):
        raise UnreadableInputError(
            f"an image of shape {image.shape} has an ambiguous channel axis; pass H×W×3 or 3×H×W"
        )
    elif image.shape[0] in _CHANNELS:
        image = image.transpose(1, 2, 0)
    if not image.size:
        raise UnreadableInputError("the array has no pixels")
    check_size(get_image_size(image), MAX_IMAGE_PIXELS)
    return image


def get_uint8_gain(images: Sequence[np.ndarray]) -> float:
    """Return the factor that maps the values of `images` to [0, 255]."""
    if all(image.dtype == np.uint8 for image in images):
        return 1
    dtype = images[0].dtype
    if dtype.kind not in "uif" or any(image.dtype != dtype for image in images):
        raise UnreadableInputError(f"dtype {dtype} (or a mix of dtypes) is not supported; pass uint8")
    low, high = np.min([image.min() for image in images]), np.max([image.max() for image in images])
    if dtype == np.uint16:
        if high > 255:
            return 1 / 257
    elif dtype.kind == "f" and low > -0.002 and high < 1.002:  # rounding error of less than half a level
        return 255
    elif low >= 0 and high <= 255 and all((image == np.rint(image)).all() for image in images):
        return 1
    raise UnreadableInputError(
        f"{dtype} values from {low:g} to {high:g} have an ambiguous range; pass uint8, or floats in [0, 1]"
    )


def to_rgb(image: np.ndarray, gain: float = 1) -> np.ndarray:
    """Convert [H, W, C] values times `gain` to a new uint8 [H, W, 3] array. Alpha is composited on white."""
    if image.dtype != np.uint8:
        image = np.rint(image.astype(np.float32) * gain).clip(0, 255).astype(np.uint8)
    if image.shape[2] == 4:
        return cv2.bitwise_not(cv2.multiply(~image[..., :3], image[..., [3, 3, 3]], scale=1 / 255))
    return np.repeat(image, 3, axis=2) if image.shape[2] == 1 else np.array(image, order="C")


def array_to_rgb(value: Any) -> np.ndarray:
    """Convert one image array or tensor, in any accepted layout and range, to uint8 [H, W, 3]."""
    image = to_channels_last(to_numpy(value))
    return to_rgb(image, get_uint8_gain([image]))


def resize_image(pixels: np.ndarray, size: Size) -> np.ndarray:
    """Resize an [H, W] or [H, W, C] array to `size` (width, height) by area interpolation. The result is contiguous."""
    if get_image_size(pixels) == size:
        return np.ascontiguousarray(pixels)
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)


def crop_image(pixels: np.ndarray, box: Box) -> np.ndarray:
    """Return the view of an [H, W, ...] array inside `box` (x, y, width, height)."""
    return pixels[box[1] : box[1] + box[3], box[0] : box[0] + box[2]]


def hash_pixels(pixels: np.ndarray) -> str:
    return f"{pixels.shape}{hashlib.sha256(pixels.data).hexdigest()}"
