"""Decodes a mask that an image editor saved: RGB, RGBA, grayscale or re-paletted, in the original or other colors."""

import cv2
import numpy as np
from PIL import Image

from coseg_torch.annotations.mask_reader import DAVIS_PALETTE
from coseg_torch.results.files import GRAY_STEP, to_packed_rgb
from coseg_torch.results.records import MaskLegend, compute_box_iou, get_bounding_box

NEW_TRACK = 0
"""Placeholder track ID of an instance that the user added."""

_PACKED_PALETTE: list[int] = (DAVIS_PALETTE @ [1 << 16, 1 << 8, 1]).tolist()
_VALUE_ENCODINGS = (
    _PACKED_PALETTE,
    [value * GRAY_STEP for value in range(256)],  # the values saved as gray levels
    # the palette converted to grayscale
    [int(level) * GRAY_STEP for level in np.asarray(Image.fromarray(DAVIS_PALETTE[None]).convert("L"))[0]],
)
_NEIGHBOR_KERNEL = np.ones((3, 3), np.uint8)


def decode_edited_mask(image: Image.Image, legend: MaskLegend) -> tuple[np.ndarray, dict[int, tuple[str, int]]]:
    """Decode an edited mask image to object values.

    Args:
        image: The mask in any PIL mode.
        legend: What the mask's values meant when it was edited.

    Returns:
        The values, uint8 [H, W], and a mapping from each value to its category and track.

    Raises:
        ValueError: If a painted color could belong to several categories.
    """
    objects_by_value = {value: (category, track) for value, category, track in legend.objects}
    colors = to_packed_rgb(image)
    if image.mode == "P" and not np.isin(colors, [_PACKED_PALETTE[value] for value in objects_by_value]).any():
        indices = np.asarray(image)  # the original values under another palette, unless it was sorted
        if (
            not colors[indices == 0].any()
            and np.isin(indices, [0, *objects_by_value]).all()
            and _is_background_index_zero(image, colors)
        ):
            return indices, objects_by_value
    if len(objects_by_value) == 1 and len(legend.categories) == 1 and not legend.instances:
        return (colors != 0).view(np.uint8) * np.uint8(next(iter(objects_by_value))), objects_by_value
    used = set(np.unique(colors).tolist())
    encoding = max(
        _VALUE_ENCODINGS,
        key=lambda codes: (
            sum(codes[v] in used for v, _ in legend.original_boxes),
            sum(codes[v] in used for v in objects_by_value),
        ),
    )
    values = np.zeros(colors.shape, np.uint8)
    # If two values share a gray level, the one that the frame contained takes precedence.
    for value in [*objects_by_value, *(value for value, _ in legend.original_boxes)]:
        if encoding[value] in used:
            values[colors == encoding[value]] = value
    if (unknown := (colors != 0) & (values == 0)).any():
        _assign_unknown_colors(values, np.where(unknown, colors, 0), objects_by_value, legend, encoding)
    return values, objects_by_value


def _is_background_index_zero(image: Image.Image, colors: np.ndarray) -> bool:
    """Whether index 0 is the only black entry in use, or the palette is all zeros."""
    return bool(colors[np.asarray(image) != 0].all()) or not any(image.getpalette() or ())


def _assign_unknown_colors(
    values: np.ndarray,
    unknown: np.ndarray,
    objects_by_value: dict[int, tuple[str, int]],
    legend: MaskLegend,
    encoding: list[int],
) -> None:
    """Assign each unknown color, in place, to the object that it replaces, an adjacent object, or a new one."""
    missing_boxes = {value: box for value, box in legend.original_boxes if not (values == value).any()}
    missing_categories, repainted = {objects_by_value[value][0] for value in missing_boxes}, not values.any()
    candidate_categories = missing_categories if repainted and missing_categories else set(legend.categories)
    solid_colors = _find_solid_colors(unknown) or ([int(unknown.max())] if repainted else [])
    for color in solid_colors:
        region = unknown == color
        overlaps = {value: compute_box_iou(box, get_bounding_box(region)) for value, box in missing_boxes.items()}
        if len(solid_colors) >= len(missing_categories) and any(overlaps.values()):
            replaced_value = max(overlaps, key=overlaps.__getitem__)
            values[region] = replaced_value
            del missing_boxes[replaced_value]
            continue
        is_palette_color = (
            legend.instances and color in encoding[1:-1] and encoding.index(color) not in objects_by_value
        )
        region = region if is_palette_color else region & ~_select_adjacent_components(unknown != 0, values != 0)
        if not region.any():
            continue
        if len(candidate_categories) > 1:
            choices = {
                category: f"#{_PACKED_PALETTE[value]:06x}"
                for value, (category, _) in reversed(objects_by_value.items())
            }
            listed = ", ".join(f"{code} for {category}" for category, code in sorted(choices.items()))
            raise ValueError(f"the color #{color:06x} could be any category; paint with {listed}")
        [new_category] = candidate_categories
        value = (
            0
            if legend.instances
            else next((v for v, (category, _) in objects_by_value.items() if category == new_category), 0)
        )
        if not value:
            unused_values = np.setdiff1d(np.arange(1, 256), values).tolist() or [255]
            value = encoding.index(color) if is_palette_color else min(unused_values, key=objects_by_value.__contains__)
            objects_by_value[value] = new_category, NEW_TRACK
        values[region] = value
    _, nearest = cv2.distanceTransformWithLabels(
        (values == 0).view(np.uint8), cv2.DIST_L2, 3, labelType=cv2.DIST_LABEL_PIXEL
    )
    unassigned = (unknown != 0) & (values == 0)
    values[unassigned] = values[values != 0][nearest[unassigned] - 1]


def _find_solid_colors(colors: np.ndarray) -> list[int]:
    """List the colors that fill a 3×3 area, most frequent first. This excludes anti-aliased edges."""
    float_colors = colors.astype(np.float32)  # 24 bits fit
    inner = colors[
        (cv2.erode(float_colors, _NEIGHBOR_KERNEL) == cv2.dilate(float_colors, _NEIGHBOR_KERNEL)) & (colors != 0)
    ]
    unique_colors, counts = np.unique(inner, return_counts=True)
    return unique_colors[np.argsort(-counts, kind="stable")].tolist()


def _select_adjacent_components(unknown_mask: np.ndarray, objects: np.ndarray) -> np.ndarray:
    """Select the connected components of `unknown_mask` that are adjacent to `objects`."""
    components = cv2.connectedComponents(unknown_mask.view(np.uint8))[1]
    return unknown_mask & np.isin(
        components, components[unknown_mask & (cv2.dilate(objects.view(np.uint8), _NEIGHBOR_KERNEL) > 0)]
    )
