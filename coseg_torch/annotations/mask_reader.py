"""Decode label masks in the encodings that annotation and image editing tools write. Masks are loaded lazily."""

import io
import os
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from coseg_torch.errors import InputError
from coseg_torch.media.arrays import get_image_size, is_array, to_channels_last, to_numpy
from coseg_torch.media.image_reader import open_image
from coseg_torch.media.names import natural_sort_key
from coseg_torch.media.source import UnreadableInputError

MAX_MASK_VALUE = 255
VOID_COLOR_CODE = 224 << 32 | 224 << 16 | 192  # `pack_colors` of the palette's last entry
_VOID_INDEX = 255
_MAX_CLASS_INDEX = 32  # a mask with no higher value holds class indices, not intensities
_MIN_SOLID_FRACTION = 0.25  # of a color's pixels that equal their right and lower neighbors, in a region
_MAX_MIDTONE_FRACTION = 0.2  # of pixels in the middle half of the intensity range; more indicates a photo

_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, count=9, bitorder="little")
DAVIS_PALETTE = np.packbits(_BITS.reshape(256, 3, 3), axis=1)[:, 0]  # uint8 [256, 3]; index bits interleave R, G and B


class LazyMask(ABC):
    """A small, picklable reference to a mask that is more than one file or array."""

    @abstractmethod
    def read(self) -> np.ndarray:
        """Return uint8 [H, W]. Raise InputError or UnreadableInputError on failure."""


@dataclass(frozen=True, eq=False)
class LayeredMask(LazyMask):
    """Several masks of one frame, whose instances remain distinct. Later masks occlude earlier ones."""

    masks: tuple[Any, ...]

    def read(self) -> np.ndarray:
        merged = load_mask(self.masks[0]).astype(np.int32)
        for values in map(load_mask, self.masks[1:]):
            if values.shape != merged.shape:
                raise UnreadableInputError(
                    "its layers are {}×{} and {}×{}".format(*get_image_size(merged), *get_image_size(values))
                )
            merged = np.where(values, values + merged.max(), merged)
        return renumber_instances(merged)


@dataclass(frozen=True)
class OrientedMask(LazyMask):
    """A mask in a photo's stored coordinates, to which the photo's EXIF orientation is applied."""

    mask: Any
    orientation: int

    def read(self) -> np.ndarray:
        if self.orientation == 1:
            return load_mask(self.mask)
        image = Image.fromarray(load_mask(self.mask))
        image.getexif()[ExifTags.Base.Orientation] = self.orientation
        ImageOps.exif_transpose(image, in_place=True)
        return np.array(image)


def load_mask(mask: Any, has_void: bool = True) -> np.ndarray:
    """Load a path, array, tensor or `LazyMask` as uint8 [H, W]: 0 for background, and one value per instance.

    With `has_void`, the value 255 beside class indices is VOC's and DAVIS's void label, and becomes background.
    """
    is_file = isinstance(mask, str | os.PathLike)
    try:
        if isinstance(mask, LazyMask):
            return mask.read()
        if is_file:
            with open_image(Path(mask)) as image:
                ImageOps.exif_transpose(image, in_place=True)
                return _image_to_mask(image, has_void)
        if isinstance(mask, Image.Image):
            return _image_to_mask(mask, has_void)
        if is_array(mask):
            return _extract_instances(to_channels_last(to_numpy(mask)))
        raise UnreadableInputError(
            f"it must be a path, an array, a tensor or a COCO segmentation, not {type(mask).__name__}"
        )
    except UnreadableInputError as error:
        raise InputError(f"{mask if is_file else 'the mask'}: {error}") from None


def list_png_files(directory: Path) -> list[Path]:
    """List the PNG files below `directory` as relative paths, in natural order."""
    names = [path.relative_to(directory) for path in directory.rglob("*") if path.suffix.lower() == ".png"]
    names = [name for name in names if not name.name.startswith("._") and "__MACOSX" not in name.parts]
    return sorted(names, key=lambda name: natural_sort_key(str(name)))


def encode_mask_png(values: np.ndarray) -> bytes:
    """Encode uint8 [H, W] as a PNG with the DAVIS palette. `load_mask` reads the same instances back."""
    if _has_void_index(used := np.unique(values)):  # move the instance to a free value, so that it is not void
        values = np.where(values == _VOID_INDEX, np.setdiff1d(np.arange(1, 256), used)[0], values).astype(np.uint8)
    image, buffer = Image.fromarray(values), io.BytesIO()
    image.putpalette(DAVIS_PALETTE.tobytes())
    image.save(buffer, "PNG")
    return buffer.getvalue()


def pack_colors(colors: np.ndarray) -> np.ndarray:
    """Pack [..., 3] RGB colors into int64 [...] codes."""
    red, green, blue = np.moveaxis(colors[..., :3].astype(np.int64), -1, 0)
    return red << 32 | green << 16 | blue


def renumber_instances(codes: np.ndarray) -> np.ndarray:
    """Map positive codes to uint8 values from 1, in ascending order. Instances beyond `MAX_MASK_VALUE` share it."""
    foreground, values = codes > 0, np.zeros(codes.shape, np.uint8)
    values[foreground] = np.minimum(np.unique(codes[foreground], return_inverse=True)[1] + 1, MAX_MASK_VALUE)
    return values


def _has_void_index(used: np.ndarray) -> bool:
    """Check the ascending distinct values of a mask. Alone, 255 is the object; after 254, it is one more instance."""
    return bool(np.count_nonzero(used) > 1 and used[-1] == _VOID_INDEX and used[-2] < _VOID_INDEX - 1)


def _image_to_mask(image: Image.Image, has_void: bool) -> np.ndarray:
    if image.mode in ("1", "L", "F") or image.mode.startswith("I"):
        return _extract_instances(np.asarray(image)[..., None])
    if image.mode == "P":
        palette = np.zeros((256, 3), np.uint8)
        entries = np.reshape(image.getpalette() or [], (-1, 3))
        palette[: len(entries)] = entries
        indices, used = np.array(image), np.flatnonzero(image.histogram())
        classes = used[:-1] if has_void and _has_void_index(used) else used
        is_blank = not palette.any() and not image.has_transparency_data  # an uninitialized palette
        is_voc = len(classes) < len(used) and classes[0] == 0 and classes[-1] <= _MAX_CLASS_INDEX
        if is_blank or is_voc or np.array_equal(palette[classes], DAVIS_PALETTE[classes]):
            return np.where(indices <= classes[-1], indices, 0).astype(np.uint8)
        _check_palette(used, palette, image.has_transparency_data)
    return _extract_instances(np.asarray(image.convert("RGBA")))


def _check_palette(used: np.ndarray, palette: np.ndarray, has_transparency: bool) -> None:
    """Reject class indices that look like the background, since the mask is read by color."""
    codes = pack_colors(palette[used])
    if len(used) <= _MAX_CLASS_INDEX and not has_transparency and len(darkest := used[codes == codes.min()]) > 1:
        raise UnreadableInputError(
            f"the palette indices {darkest[0]} and {darkest[1]} have the same color, so a class cannot be told apart "
            "from the background; give each index its own color"
        )


def _remove_void(values: np.ndarray) -> np.ndarray:
    """Clear the void label of integer [H, W, C] values: VOC's void color, or 255 beside regions of class indices."""
    if values.shape[2] >= 3 and np.ptp(values[..., :3], axis=2).any():
        codes = pack_colors(values)
        is_void, is_class = codes == VOID_COLOR_CODE, (codes > 0) & (codes != VOID_COLOR_CODE)
        is_indexed = is_void.any() and np.isin(codes, pack_colors(DAVIS_PALETTE)).all()
    else:
        codes = values[..., 0]
        is_void, is_class = codes == _VOID_INDEX, (codes > 0) & (codes != _VOID_INDEX)
        is_indexed = is_void.any() and codes.max(initial=0, where=is_class) <= _MAX_CLASS_INDEX
    if not (is_indexed and is_class.any() and _find_interior(codes)[is_class].mean() >= _MIN_SOLID_FRACTION):
        return values
    cleared = values.copy()
    cleared[..., :3][is_void] = 0
    return cleared


def _find_interior(codes: np.ndarray) -> np.ndarray:
    """Return bool [H, W]: the pixels that equal their right and lower neighbors."""
    is_interior = np.zeros(codes.shape, bool)
    is_interior[:-1, :-1] = (codes[:-1, :-1] == codes[1:, :-1]) & (codes[:-1, :-1] == codes[:-1, 1:])
    return is_interior


def _extract_instances(values: np.ndarray) -> np.ndarray:
    """Interpret [H, W, C] values as an alpha matte, class indices, flat colors, or else an intensity to threshold."""
    if values.dtype.kind not in "buif" or not np.isfinite(values).all():
        raise UnreadableInputError("it contains non-numeric or non-finite values")
    if values.dtype.kind in "ui":
        values = _remove_void(values)
    alpha = values[..., -1]
    is_cutout = values.shape[2] == 4 and alpha.min() <= alpha.max() / 2
    intensity = alpha if is_cutout and alpha.any() else values[..., :3].max(axis=2)
    low, high = float(intensity.min()), float(intensity.max())
    if low == high and not (values.shape[2] >= 3 and values.dtype == np.uint8 and np.ptp(pack_colors(values))):
        return np.full(intensity.shape, high > 0, np.uint8)
    if values.dtype.kind != "f" and high <= _MAX_CLASS_INDEX:
        return np.where(intensity > max(low, 0), intensity, 0).astype(np.uint8)
    instances = None if is_cutout or values.dtype.kind == "f" else _split_flat_colors(values)
    if instances is None:
        instances = _threshold_intensity((intensity.astype(np.float32) - low) / max(high - low, 1e-9))
    border = np.concatenate(
        [values[[0, -1]].reshape(-1, values.shape[2]), values[:, [0, -1]].reshape(-1, values.shape[2])]
    )
    is_binary_white = (high >= MAX_MASK_VALUE or values.dtype.kind == "f") and instances.max() == 1
    is_white = not is_cutout and (is_binary_white or (border[:, :3] == MAX_MASK_VALUE).all())
    if is_white and instances[[0, -1]].all() and instances[:, [0, -1]].all():
        raise UnreadableInputError(
            "the mask's whole border is white; the object must be white on black, or opaque on transparent"
        )
    return instances


def _split_flat_colors(values: np.ndarray) -> np.ndarray | None:
    """Assign an instance to each color but the darkest. Return None if most colors come from antialiasing."""
    codes = pack_colors(values) if values.shape[2] >= 3 else values[..., 0].astype(np.int64)
    codes -= codes.min()
    is_interior = _find_interior(codes)
    foreground = codes > 0
    _, color_index, areas = np.unique(codes[foreground], return_inverse=True, return_counts=True)
    is_solid = np.bincount(color_index, is_interior[foreground]) >= _MIN_SOLID_FRACTION * areas
    if len(areas) > 1 and is_solid.mean() < 0.5:
        return None
    return codes.astype(np.uint8) if codes.max() < MAX_MASK_VALUE else renumber_instances(codes)


def _threshold_intensity(intensity: np.ndarray) -> np.ndarray:
    """Binarize [H, W] intensities in [0, 1]."""
    if (abs(intensity - 0.5) < 0.25).mean() > _MAX_MIDTONE_FRACTION and len(np.unique(intensity)) > _MAX_CLASS_INDEX:
        raise UnreadableInputError(
            "it looks like a photo, not a mask; the object must be white on black, or opaque on transparent"
        )
    return (intensity >= 0.5).astype(np.uint8)
