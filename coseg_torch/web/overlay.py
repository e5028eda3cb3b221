"""Renders masks as a transparent image to composite over a frame: a fill and an outline for each object."""

import io
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image

from coseg_torch.media.source import Size
from coseg_torch.results.thumbnails import get_overlay_color

_LONG_SIDE = 1280  # also for small frames, so that outlines stay thin on the screen
_OUTLINE_WIDTH = 3  # pixels at that size
_SELECTED_ALPHA = 105  # of the selected category's fill
_UNSELECTED_ALPHA = 55
_WHITE = (255, 255, 255, 255)  # outlines the selected category, whose fill may match the frame's colors
_MAX_COLORS = 127  # each needs two of the 256 palette entries: fill and outline


@dataclass(frozen=True)
class OverlayLayer:
    values: np.ndarray  # uint8 [H, W]
    category_number: int | None  # selects the color; None gives each mask value its own color
    is_selected: bool


def get_css_color(category_number: int) -> str:
    """Return a category's color as in the report, in CSS notation."""
    return "#{:02x}{:02x}{:02x}".format(*get_overlay_color(category_number))


def render_overlay(layers: Sequence[OverlayLayer], size: Size) -> bytes:
    """Return a palette PNG with transparency. Later layers cover earlier ones."""
    width, height = (max(1, round(side * _LONG_SIDE / max(size))) for side in size)
    indices, palette = np.zeros((height, width), np.uint8), [(0, 0, 0, 0)]
    for layer in layers:
        values = layer.values if layer.category_number is None else (layer.values != 0).view(np.uint8)
        lookup_table = np.zeros(256, np.uint8)
        for value in np.flatnonzero(cv2.calcHist([values], [0], None, [256], [0, 256]).ravel()[1:]) + 1:
            if len(palette) < 2 * _MAX_COLORS:
                color = get_overlay_color(layer.category_number or int(value))
                palette += (
                    [(*color, _SELECTED_ALPHA), _WHITE]
                    if layer.is_selected
                    else [(*color, _UNSELECTED_ALPHA), (*color, 255)]
                )
            lookup_table[value] = len(palette) - 2
        scaled = cv2.resize(cv2.LUT(values, lookup_table), (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
        cv2.copyTo(scaled, scaled, indices)
    edges = cv2.morphologyEx(indices, cv2.MORPH_GRADIENT, np.ones((2 * _OUTLINE_WIDTH + 1,) * 2, np.uint8))
    image = Image.fromarray(indices + ((edges != 0) & (indices != 0)))
    image.putpalette(bytes(channel for color in palette for channel in color), "RGBA")
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()
