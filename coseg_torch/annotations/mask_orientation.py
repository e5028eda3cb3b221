"""Infer whether a mask of a photo with an EXIF orientation is in stored or in upright coordinates."""

from pathlib import Path
from typing import Any

import cv2
import numpy as np

from coseg_torch.annotations.mask_reader import OrientedMask
from coseg_torch.media.arrays import get_image_size, resize_image
from coseg_torch.media.image_reader import ImageSource, read_image, read_image_geometry
from coseg_torch.media.source import Source, limit_size

MIN_CONTRAST_RATIO = 1.5  # of the oriented mask's boundary to the unoriented one's, for the orientation to apply
CONTRAST_MAX_PIXELS = 100_000  # resolution at which boundary contrast is measured


def infer_mask_orientation(mask: Any, values: np.ndarray, source: Source, index: int) -> int | None:
    """Return the photo's EXIF orientation if the mask is in stored coordinates, or None if it is upright.

    The mask's size usually decides. If both fit, the orientation applies only if it clearly raises boundary contrast.
    """
    photo = source.get_image(index) if isinstance(source, ImageSource) else None
    if not isinstance(photo, Path) or isinstance(mask, OrientedMask):
        return None
    size, orientation = read_image_geometry(photo)
    if orientation == 1 or (isinstance(mask, Path) and read_image_geometry(mask)[1] != 1):
        return None
    oriented = OrientedMask(values > 0, orientation).read()
    if get_image_size(oriented) != size:
        return None
    if values.shape != oriented.shape:
        return orientation
    pixels = read_image(photo, CONTRAST_MAX_PIXELS)[1]
    oriented_contrast, contrast = (compute_boundary_contrast(pixels, candidate) for candidate in (oriented, values))
    return orientation if oriented_contrast > MIN_CONTRAST_RATIO * contrast else None


def compute_boundary_contrast(pixels: np.ndarray, values: np.ndarray) -> float:
    """Compute the mean morphological gradient of uint8 [h, w, 3] `pixels` along the boundary of an [H, W] mask."""
    size, kernel = limit_size(get_image_size(pixels), CONTRAST_MAX_PIXELS), np.ones((3, 3), np.uint8)
    contrast = cv2.morphologyEx(resize_image(pixels, size), cv2.MORPH_GRADIENT, kernel).max(axis=2)
    boundary = cv2.morphologyEx(resize_image((values > 0).astype(np.uint8), size), cv2.MORPH_GRADIENT, kernel)
    return float(cv2.mean(contrast, boundary)[0])
