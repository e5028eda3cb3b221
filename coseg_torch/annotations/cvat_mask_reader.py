"""Read CVAT's "Segmentation mask 1.1" layout, in which labelmap.txt assigns a color to each class."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from coseg_torch.annotations.image_matching import DatasetImage, ImageMatcher
from coseg_torch.annotations.label import Label, get_category_key
from coseg_torch.annotations.mask_reader import (
    DAVIS_PALETTE,
    VOID_COLOR_CODE,
    LazyMask,
    list_png_files,
    pack_colors,
    renumber_instances,
)
from coseg_torch.annotations.text_file import read_text_file
from coseg_torch.annotations.unannotated import UnannotatedPolicy, are_unannotated_absent
from coseg_torch.errors import InputError
from coseg_torch.media.image_reader import open_image
from coseg_torch.media.source import UnreadableInputError

LABEL_MAP_FILE = "labelmap.txt"
CLASS_DIRECTORY = "SegmentationClass"
OBJECT_DIRECTORY = "SegmentationObject"
_BACKGROUND = "background"
_VOID_NAMES = ("void", "ignore", "ignored")
_LABEL_MAP_ENTRY = re.compile(r"(.+):(\d{1,3}), ?(\d{1,3}), ?(\d{1,3})(?::[^:]*){0,2}")


@dataclass(frozen=True)
class _ClassMask(LazyMask):
    """One class of a class mask, split into instances by the object mask if there is one."""

    class_path: Path
    object_path: Path | None
    color_code: int

    def read(self) -> np.ndarray:
        inside = _read_color_codes(self.class_path) == self.color_code
        objects = _read_color_codes(self.object_path) if self.object_path else None
        has_objects = objects is not None and objects.shape == inside.shape
        return renumber_instances(inside * (objects + 1) if objects is not None and has_objects else inside)


def read_cvat_masks(directory: Path, matcher: ImageMatcher, unannotated: UnannotatedPolicy) -> Iterator[Label]:
    """Yield a label for each mask and each class that occurs in any mask."""
    label_map, class_directory = directory / LABEL_MAP_FILE, directory / CLASS_DIRECTORY
    entries = _read_label_map(label_map)
    if not (names := list_png_files(class_directory)):
        raise InputError(f"{class_directory}: contains no PNG masks")
    codes_by_mask = {name: set(np.unique(_read_color_codes(class_directory / name)).tolist()) for name in names}
    classes = _select_classes(label_map, entries, set().union(*codes_by_mask.values()))
    for name, codes in codes_by_mask.items():
        if unknown := codes - {0, VOID_COLOR_CODE, *(code for _, code in entries)}:
            raise InputError(
                f"{class_directory / name}: the color {_format_color(min(unknown))} is not listed in {LABEL_MAP_FILE}; "
                "paint without antialiasing"
            )
    annotated = [name for name in names if codes_by_mask[name] & classes.keys()]
    counts, is_own_export = (len(names), len(names) - len(annotated)), _is_own_export(label_map, entries)
    if not are_unannotated_absent(unannotated, directory, *counts, is_own_export=is_own_export):
        names = annotated
    images = [DatasetImage(str(class_directory / name), name.as_posix()) for name in names]
    for name, image, reference in zip(names, images, matcher.match_images(images), strict=True):
        assert reference is not None
        object_path, codes = directory / OBJECT_DIRECTORY / name, codes_by_mask[name]
        present_keys = {get_category_key(classes[code]) for code in codes & classes.keys()}
        for code, category in classes.items():
            mask = _ClassMask(class_directory / name, object_path if object_path.is_file() else None, code)
            position = reference.video_name, reference.frame_index
            if code in codes:
                yield Label(*position, category=category, mask=mask, origin=image.origin)
            elif get_category_key(category) not in present_keys:
                yield Label(*position, present=False, category=category, origin=image.origin)


def _read_label_map(path: Path) -> list[tuple[str, int]]:
    """Return (name, color code) pairs from lines of `name:r,g,b:parts:actions`."""
    entries, file = [], read_text_file(path)
    for line_number, line in enumerate(map(str.strip, file.text.splitlines()), 1):
        if line and not line.startswith("#"):
            if not (entry := _LABEL_MAP_ENTRY.fullmatch(line)):
                raise InputError(f"{path}, line {line_number}: expected NAME:R,G,B::")
            file.check_category_name(entry[1], f"{path}, line {line_number}")
            entries.append((entry[1], int(pack_colors(np.array(entry.groups()[1:], int)))))
    return entries


def _select_classes(path: Path, entries: list[tuple[str, int]], used_codes: set[int]) -> dict[int, str]:
    """Map color codes to the names of the classes that occur, or of all classes if none does."""
    background_code = next((code for name, code in entries if name.lower() == _BACKGROUND), 0)
    names_by_code: dict[int, list[str]] = defaultdict(list)
    for name, code in dict.fromkeys(entries):
        is_background = name.lower() == _BACKGROUND and code == background_code
        if not is_background and not (name.lower() in _VOID_NAMES and code == VOID_COLOR_CODE):
            names_by_code[code].append(unquote(name))  # this package's export percent-encodes reserved characters
    for code, names in names_by_code.items():
        if code == background_code or (len(names) > 1 and code in used_codes):
            conflicting = [repr(name) for name in names] + ["the background"] * (code == background_code)
            raise InputError(
                f"{path}: {' and '.join(conflicting)} have the same color {_format_color(code)}, so their masks "
                "cannot be told apart; give each label its own color and export again, or export as COCO"
            )
    classes = {code: names[0] for code, names in names_by_code.items()}
    return {code: name for code, name in classes.items() if code in used_codes} or classes


def _is_own_export(path: Path, entries: list[tuple[str, int]]) -> bool:
    """This package writes palette masks, and the DAVIS colors in order without CVAT's header line."""
    if [code for _, code in entries] != pack_colors(DAVIS_PALETTE[: len(entries)]).tolist():
        return False
    class_directory = path.parent / CLASS_DIRECTORY
    with open_image(class_directory / list_png_files(class_directory)[0]) as image:
        return image.mode == "P" and not read_text_file(path).text.startswith("#")


def _format_color(code: int) -> str:
    return ",".join(str(code >> shift & 0xFFFF) for shift in (32, 16, 0))


def _read_color_codes(path: Path) -> np.ndarray:
    try:
        with open_image(path) as image:
            return pack_colors(np.asarray(image.convert("RGB")))
    except UnreadableInputError as error:
        raise InputError(f"{path}: {error}") from None
