"""The data set card of an export: README.md and a contact sheet."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw

from coseg_torch.media.directory_scan import EXPORT_MARKER
from coseg_torch.results.exports.frames import ExportFrame
from coseg_torch.results.exports.instances import Instance, rasterize_instances
from coseg_torch.results.exports.options import EXPORT_OPTIONS
from coseg_torch.results.exports.plan import ExportPlan
from coseg_torch.results.exports.similarity import sample_evenly
from coseg_torch.results.exports.summary import ExportSummary
from coseg_torch.results.thumbnails import downscale_image, draw_overlay, get_overlay_color

_CARD_FILE = "README.md"
_CONTACT_SHEET_FILE = "contact-sheet.jpg"
_COLUMN_COUNT = 8
_OBJECT_TILES = {"all": 48, "train": 32, "val": 16}
_BACKGROUND_TILES = {"all": 8, "train": 6, "val": 2}
_TILE_SIZE = (224, 144)
_CAPTION_HEIGHT = 28
_TILE_MARGIN = 4


class ContactSheet:
    """Collects thumbnails of a sample of each split, ordered by category, while the export decodes its frames."""

    def __init__(self, plan: ExportPlan) -> None:
        self._categories = plan.categories
        self._tiles: dict[ExportFrame, Image.Image | None] = {}
        for split in plan.split_names:
            frames = [frame for frame in plan.frames if frame.split == split]
            object_frames = sorted((frame for frame in frames if frame.objects), key=lambda f: f.objects[0].category)
            self._tiles |= dict.fromkeys(sample_evenly(object_frames, _OBJECT_TILES[split]))
            self._tiles |= dict.fromkeys(sample_evenly([f for f in frames if not f.objects], _BACKGROUND_TILES[split]))

    def add_frame(self, frame: ExportFrame, instances: list[Instance], pixels: np.ndarray | None) -> None:
        if pixels is None or frame not in self._tiles:
            return
        scale = min(_TILE_SIZE[0] / frame.size[0], _TILE_SIZE[1] / frame.size[1])
        numbers = [self._categories.index(instance.category) + 1 for instance in instances]
        image = downscale_image(pixels, (max(1, int(frame.size[0] * scale)), max(1, int(frame.size[1] * scale))))
        image = draw_overlay(image, rasterize_instances(instances, numbers, frame.size))
        for instance, number in zip(instances, numbers, strict=True):
            cv2.rectangle(image, [round(scale * value) for value in instance.box], get_overlay_color(number))
        tile = Image.new("RGB", (_TILE_SIZE[0], _TILE_SIZE[1] + _CAPTION_HEIGHT), "white")
        tile.paste(Image.fromarray(image))
        content = ", ".join(dict.fromkeys(instance.category for instance in instances)) or "background"
        caption = f"{'' if frame.split == 'all' else f'{frame.split}: '}{content}\n{frame.item_name[-40:]}"
        ImageDraw.Draw(tile).text((0, image.shape[0]), caption, "black", spacing=2)
        self._tiles[frame] = tile

    def save(self, path: Path) -> bool:
        """Write the sheet, unless no frame came with pixels. Returns whether it was written."""
        if not (tiles := [tile for tile in self._tiles.values() if tile]):
            return False
        width, height = tiles[0].width + _TILE_MARGIN, tiles[0].height + _TILE_MARGIN
        sheet = Image.new(
            "RGB", (width * min(_COLUMN_COUNT, len(tiles)), height * -(-len(tiles) // _COLUMN_COUNT)), "white"
        )
        for position, tile in enumerate(tiles):
            sheet.paste(tile, (position % _COLUMN_COUNT * width, position // _COLUMN_COUNT * height))
        sheet.save(path, quality=85)
        return True


def write_card(directory: Path, plan: ExportPlan, summary: ExportSummary, contact_sheet: ContactSheet) -> None:
    options = plan.options
    lines = [f"# coseg export: {options.format}", "", _escape_markdown(plan.result.info.summary), ""]
    lines += [line for note in summary.notes for line in (f"**{_escape_markdown(note)}**", "")]
    rows: list[tuple[object, ...]] = []
    for split, counts in summary.splits.items():
        rows += [(split, name, item.images, item.objects, item.videos) for name, item in counts.categories.items()]
        rows += [
            (split, "(background)", counts.background, 0, ""),
            (split, "(total)", counts.images, counts.objects, counts.videos),
        ]
    lines += _format_table("Contents", ("split", "category", "images", "objects", "videos"), rows)
    if contact_sheet.save(directory / _CONTACT_SHEET_FILE):
        lines += [f"![A sample of the images with their annotations]({_CONTACT_SHEET_FILE})", ""]
    if summary.validation:
        lines += ["## Validation", "", *(f"- {_escape_markdown(name)}" for name in summary.validation), ""]
    if summary.left_out:
        lines += _format_table("Left out", ("cause", f"{summary.unit}s"), summary.left_out.items())
    values = {name: getattr(options, name) for name in EXPORT_OPTIONS[options.format]}
    values["exclude"] = ", ".join(options.exclude) or "none"
    unset = {"max_per_video": "automatic", "background": "every empty frame"}
    lines += _format_table(
        "Options", ("option", "value"), ((k, unset[k] if v is None else v) for k, v in values.items())
    )
    (directory / _CARD_FILE).write_bytes("\n".join([*lines, ""]).encode(errors="replace") + EXPORT_MARKER)


def _format_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    body = (f"| {' | '.join(_escape_markdown(str(cell)) for cell in row)} |" for row in rows)
    return [f"## {title}", "", f"| {' | '.join(header)} |", "|---" * len(header) + "|", *body, ""]


def _escape_markdown(text: str) -> str:
    """Keep names from being rendered as markup. An underscore inside a word is not markup."""
    return re.sub(r"[\\`*\[\]<>|#&~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
