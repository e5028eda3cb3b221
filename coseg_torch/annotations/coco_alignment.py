"""Infer how a COCO file's coordinates relate to the upright frames.

A file may state another resolution than the image has. For a photo with an EXIF orientation, tools also disagree: most
annotate the upright image, some the stored pixels, and Label Studio the upright image scaled to the stored size.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from coseg_torch.annotations.coco_geometry import CoordinateMap, get_corners, has_segmentation
from coseg_torch.annotations.image_matching import FrameReference
from coseg_torch.annotations.mask_orientation import CONTRAST_MAX_PIXELS, MIN_CONTRAST_RATIO, compute_boundary_contrast
from coseg_torch.annotations.notices import log_notice
from coseg_torch.errors import InputError
from coseg_torch.media.arrays import get_image_size
from coseg_torch.media.image_reader import read_image, read_image_geometry
from coseg_torch.media.source import Size, Source, UnreadableInputError

_ASPECT_TOLERANCE = 0.02  # of the log aspect ratio; covers the rounding of a resized image's sides
_MAX_CONTRAST_SAMPLES = 16  # images per file
_MIN_WEAK_CONTRAST_RATIO = 2.5  # for boxes, which follow edges loosely, and for overriding the stated size


@dataclass(frozen=True)
class AnnotatedFrame:
    origin: str
    reference: FrameReference
    stated_size: Size | None
    annotations: Sequence[dict[str, Any]]
    has_copy: bool  # the data set includes an image of the stated size, which matches the frame


def infer_coordinate_maps(
    path: Path, frames: Sequence[AnnotatedFrame], *, is_upright: bool
) -> list[CoordinateMap | None]:
    """Return each frame's coordinate map, or None for a frame that cannot be read.

    Args:
        path: The COCO file.
        frames: Its annotated frames.
        is_upright: The tool that wrote the file is known to annotate upright images.
    """
    maps = _read_frame_geometry(frames)
    oriented = [(frame, item) for frame, item in zip(frames, maps, strict=True) if item and item.orientation != 1]
    ambiguous = [(frame, item) for frame, item in oriented if _fits_stored_pixels(item)]
    uses_stored = bool(ambiguous) and not is_upright and _uses_stored_pixels(path, ambiguous)
    stretched_count = 0
    for position, (frame, item) in enumerate(zip(frames, maps, strict=True)):
        if item is None or (uses_stored and item.orientation != 1 and _fits_stored_pixels(item)):
            continue
        maps[position] = replace(item, orientation=1)
        if item.orientation < 5 and _is_transposed(item) and not frame.has_copy:
            raise InputError(
                "{}: the stated size is {}×{} but the frame is {}×{}, and the direction of rotation is unknown; "
                "annotate the upright frame".format(frame.origin, *item.stated_size, *item.frame_size)
            )
        is_explained = frame.has_copy or _is_transposed(item)
        stretched_count += not is_explained and not _has_same_aspect(item.stated_size, item.frame_size)
    if stretched_count:
        log_notice(
            f"{path}: {stretched_count} images state another aspect ratio; their annotations are stretched to fit"
        )
    return maps


def _read_frame_geometry(frames: Sequence[AnnotatedFrame]) -> list[CoordinateMap | None]:
    """Return maps with each photo's EXIF orientation. A video is decoded only where the stated size differs."""
    mismatches: dict[Source, set[int]] = defaultdict(set)
    for frame in frames:
        video, index = frame.reference
        if isinstance(video, Source) and frame.reference.image is None and frame.stated_size not in (None, video.size):
            mismatches[video].add(index)
    decoded_sizes = {
        (video, decoded.index): decoded.size
        for video, indices in mismatches.items()
        for decoded in video.iter_frames(1, sorted(indices))
    }
    maps: list[CoordinateMap | None] = []
    for frame in frames:
        (video, index), image, geometry = frame.reference, frame.reference.image, None
        if isinstance(image, Path):
            with contextlib.suppress(UnreadableInputError):  # validation drops the label
                geometry = read_image_geometry(image)
        elif image is not None:
            geometry = get_image_size(image), 1
        elif isinstance(video, Source):
            geometry = decoded_sizes.get((video, index), video.size), 1
        maps.append(CoordinateMap(frame.stated_size or geometry[0], *geometry) if geometry else None)
    return maps


def _has_same_aspect(first: Size, second: Size) -> bool:
    return abs(math.log(first[0] * second[1] / (first[1] * second[0]))) <= _ASPECT_TOLERANCE


def _is_transposed(item: CoordinateMap) -> bool:
    stated, frame = item.stated_size, item.frame_size
    return _has_same_aspect(stated, frame[::-1]) and not _has_same_aspect(stated, frame)


def _fits_stored_pixels(item: CoordinateMap) -> bool:
    return _has_same_aspect(item.stated_size, item.frame_size[::-1] if item.orientation >= 5 else item.frame_size)


def _uses_stored_pixels(path: Path, frames: Sequence[tuple[AnnotatedFrame, CoordinateMap]]) -> bool:
    """Decide for a whole file, since one tool wrote it.

    A stated size with swapped sides indicates stored pixels, except in a result.json, which Label Studio writes. That
    default is overridden only if the shapes clearly follow the images' edges the other way.
    """
    has_swapped_size = any(_is_transposed(item) for _, item in frames)
    is_stored = has_swapped_size and path.name != "result.json"
    log_ratios, has_boxes = [], False
    for frame, item in frames[:_MAX_CONTRAST_SAMPLES]:
        with contextlib.suppress(UnreadableInputError, ValueError):  # reported when the labels are built
            assert frame.reference.image is not None
            pixels = read_image(frame.reference.image, CONTRAST_MAX_PIXELS)[1]
            has_boxes |= not all(has_segmentation(annotation, item.stated_size) for annotation in frame.annotations)
            stored, upright = (
                compute_boundary_contrast(pixels, _rasterize_shapes(frame.annotations, candidate)) + 1
                for candidate in (item, replace(item, orientation=1))
            )
            log_ratios.append(math.log(upright / stored if is_stored else stored / upright))
    min_ratio = _MIN_WEAK_CONTRAST_RATIO if has_boxes or has_swapped_size else MIN_CONTRAST_RATIO
    evidence = float(np.mean(log_ratios)) if log_ratios else 0.0  # against the default
    if has_swapped_size and abs(evidence) <= math.log(min_ratio):
        convention = "the stored pixels" if is_stored else "the upright image, as Label Studio writes them"
        log_notice(
            f"{path}: the sizes ignore the photos' EXIF rotation; coordinates are taken to refer to {convention}"
        )
    return is_stored != bool(evidence > math.log(min_ratio))


def _rasterize_shapes(annotations: Sequence[dict[str, Any]], item: CoordinateMap) -> np.ndarray:
    mask = np.zeros(item.frame_size[::-1], np.uint8)
    for annotation in annotations:
        if has_segmentation(annotation, item.stated_size):
            mask |= item.map_mask((annotation["segmentation"],)).read()
        elif (corners := get_corners(annotation, item.stated_size)) is not None:
            cv2.rectangle(mask, np.clip(item.map_box(corners), -mask.size, mask.size).astype(int).tolist(), 1, -1)
    return mask
