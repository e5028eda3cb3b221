"""Validate a label's click, box or mask against its frame."""

import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from coseg_torch.annotations.coco_geometry import CocoMask
from coseg_torch.annotations.label import Label
from coseg_torch.annotations.mask_orientation import infer_mask_orientation
from coseg_torch.annotations.mask_reader import OrientedMask, load_mask
from coseg_torch.media.arrays import get_image_size, is_array, to_numpy
from coseg_torch.media.image_reader import ImageSource
from coseg_torch.media.source import Size, Source
from coseg_torch.media.source_discovery import resolve_existing_path


def validate_prompt(label: Label, source: Source) -> Label:
    """Return the label with at most one of mask, box and click, clipped to the frame. Raise ValueError if invalid."""
    if label.mask is not None:
        return _validate_mask(replace(label, click=None, box=None), source)
    box = None if label.box is None else _parse_coordinates(label.box, "a box", "x, y, width and height")
    if box and min(box[2:]) < 0:
        raise ValueError(f"a box's width and height cannot be negative, as in {_format_coordinates(box)}")
    if box and min(box[2:]) > 0:
        x, y, box_width, box_height = box
        width, height = _get_frame_size(source, label.frames, extent=(x + box_width, y + box_height))
        left, top, right, bottom = max(x, 0), max(y, 0), min(x + box_width, width), min(y + box_height, height)
        _check_inside("box", box, left < right and top < bottom, (width, height))
        is_unclipped = (left, top, right, bottom) == (x, y, x + box_width, y + box_height)
        return replace(
            label,
            click=None,
            box=(x, y, box_width, box_height) if is_unclipped else (left, top, right - left, bottom - top),
        )
    if label.click is not None:
        x, y = click = _parse_coordinates(label.click, "a click", "x and y")
        width, height = _get_frame_size(source, label.frames, extent=(x, y))
        _check_inside("click", click, 0 <= x <= width and 0 <= y <= height, (width, height))
        return replace(label, click=(min(x, width - 1), min(y, height - 1)), box=None)
    return replace(label, box=None) if box else label


def _parse_coordinates(values: Any, prompt_name: str, coordinate_names: str) -> tuple[float, ...]:
    try:
        coordinates = tuple(map(float, [] if isinstance(values, str) else values))
    except (TypeError, ValueError):
        coordinates = ()
    if len(coordinates) != coordinate_names.count(",") + 2 or not all(map(math.isfinite, coordinates)):
        raise ValueError(f"{prompt_name} must be {coordinate_names} in pixels, not {values!r}")
    return coordinates


def _format_coordinates(coordinates: tuple[float, ...]) -> str:
    return ",".join(f"{number:g}" for number in coordinates)


def _check_inside(prompt_name: str, coordinates: tuple[float, ...], is_inside: bool, size: Size) -> None:
    if all(0 <= number <= 1 for number in coordinates) and any(number % 1 for number in coordinates):
        raise ValueError(
            f"the {prompt_name} {_format_coordinates(coordinates)} looks like normalized coordinates; specify pixels"
        )
    if not is_inside:
        raise ValueError(
            f"the {prompt_name} {_format_coordinates(coordinates)} lies outside the frame, which is {size[0]}×{size[1]}"
        )


def _get_frame_size(source: Source, frames: range, extent: tuple[float, float], exact: bool = False) -> Size:
    """Return the size of `frames`. A video rarely changes size, so it is decoded only if `extent` misfits frame 0."""
    fits = extent == source.size if exact else extent[0] <= source.size[0] and extent[1] <= source.size[1]
    if fits and not isinstance(source, ImageSource):
        return source.size
    sizes = {frame.size for frame in source.iter_frames(1, frames if source.is_photo_collection else frames[:1])}
    if len(sizes) > 1:
        raise ValueError("these photos differ in size, so one click, box or mask cannot apply to all of them")
    return sizes.pop() if sizes else source.size


def _validate_mask(label: Label, source: Source) -> Label:
    mask = label.mask
    if isinstance(mask, str | os.PathLike):
        mask = resolve_existing_path(mask)
    elif isinstance(mask, dict | list):
        mask = CocoMask((mask,), _get_frame_size(source, label.frames, (math.inf, math.inf)))
    elif is_array(mask):
        mask = to_numpy(mask)
    values = load_mask(mask)
    if orientation := infer_mask_orientation(mask, values, source, label.frames.start):
        mask = OrientedMask(mask, orientation)
        values = mask.read()
    size = _get_frame_size(source, label.frames, get_image_size(values), exact=True)
    if get_image_size(values) != size:
        name, kind = f"{mask}: " if isinstance(mask, Path) else "", "photo" if source.is_photo_collection else "frame"
        raise ValueError(name + "the mask is {}×{} but its {} is {}×{}".format(*get_image_size(values), kind, *size))
    return replace(label, mask=mask) if values.any() else replace(label, mask=None, present=False)
