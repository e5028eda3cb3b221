"""Read a directory of `<video>/<stem>.png` masks as labels, also from an earlier result."""

import csv
import io
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from coseg_torch.annotations.csv_reader import strip_text_marker
from coseg_torch.annotations.frame_lookup import EXACT_NAME_PREFIX
from coseg_torch.annotations.image_matching import DatasetImage, FrameReference, ImageMatcher
from coseg_torch.annotations.label import UNSPECIFIED_CATEGORY, Label
from coseg_torch.annotations.mask_reader import LazyMask, list_png_files, load_mask
from coseg_torch.annotations.notices import log_notice
from coseg_torch.annotations.text_file import read_text_file
from coseg_torch.annotations.value_parsing import error_context
from coseg_torch.errors import InputError
from coseg_torch.media.source import Source

_FrameKey = tuple[str, int | None]  # a video, and one of its frames or any


@dataclass(frozen=True)
class _ValueMask(LazyMask):
    """One category of a result's mask."""

    path: Path
    values: tuple[int, ...] | None  # None selects all

    def read(self) -> np.ndarray:
        values = load_mask(self.path, has_void=False)
        return values if self.values is None else np.where(np.isin(values, self.values), values, 0)


@dataclass(frozen=True)
class _ResultTables:
    directory: Path
    categories: list[str]
    value_categories: dict[_FrameKey, dict[int, str]] | None  # with instances of several categories
    absent_frames: dict[str, list[int]]  # by video
    row_counts: dict[str, int]


def find_mask_directory(directory: Path) -> Path:
    """Return the subdirectory with the masks of a result or of FiftyOne's segmentation export, or `directory`."""
    if (directory / "masks").is_dir() or (directory / "run.json").is_file():
        return directory / "masks"
    return directory / "labels" if (directory / "labels").is_dir() and (directory / "data").is_dir() else directory


def read_mask_directory(directory: Path, matcher: ImageMatcher, *, include_empty: bool) -> list[Label]:
    """Return a label for each mask and category. An empty mask is an absent label if `include_empty`."""
    names, result = list_png_files(directory), _read_result_tables(directory)
    if not names and not result:
        raise InputError(f"{directory}: contains no PNG masks and no COCO file")
    images = [DatasetImage(str(directory / name), name.as_posix()) for name in names]
    matched = [
        (directory / name, reference)
        for name, reference in zip(names, matcher.match_images(images), strict=True)
        if reference and (include_empty or load_mask(directory / name).any())
    ]
    if not result:
        return [
            Label(frame.video_name, frame.frame_index, category=UNSPECIFIED_CATEGORY, mask=path, origin=str(directory))
            for path, frame in matched
        ]
    labels = [label for path, reference in matched for label in _split_categories(path, reference, result)]
    if include_empty:
        labels += _list_absent_labels(directory, result, matcher, {reference for _, reference in matched})
    return labels


def _split_categories(path: Path, reference: FrameReference, result: _ResultTables) -> Iterator[Label]:
    video, frame = reference.video_name, reference.frame_index
    if len(result.categories) < 2:
        yield Label(video, frame, category=result.categories[0], mask=_ValueMask(path, None), origin=str(path))
        return
    categories_by_value = dict(enumerate(result.categories, 1))
    if result.value_categories is not None:
        categories_by_value = result.value_categories[video, None] | result.value_categories[video, frame]
    if unknown_values := set(np.unique(_ValueMask(path, None).read()).tolist()) - {0, *categories_by_value}:
        raise InputError(f"{path}: the value {min(unknown_values)} belongs to no category of its result")
    for category in result.categories:
        values = tuple(value for value, name in categories_by_value.items() if name == category)
        yield Label(video, frame, category=category, mask=_ValueMask(path, values), origin=str(path))


def _list_absent_labels(
    directory: Path, result: _ResultTables, matcher: ImageMatcher, masked: set[FrameReference]
) -> Iterator[Label]:
    """Yield the absent rows of frames.csv that have no mask file, for the videos below `directory`."""
    origin = str(result.directory / "frames.csv")
    for name, frames in result.absent_frames.items():
        if not (result.directory / "masks" / name).is_relative_to(directory):
            continue
        with error_context(origin):
            video = matcher.find_video(name)
        if isinstance(video, Source) and video.is_photo_collection and video.count_frames() != result.row_counts[name]:
            log_notice(f"{origin}: photos were added or removed since this result, so its absent rows are ignored")
            continue
        for reference in (FrameReference(video, frame) for frame in frames):
            if reference not in masked:
                position = reference.video_name, reference.frame_index
                yield from (Label(*position, False, category, origin=origin) for category in result.categories)


def _read_result_tables(directory: Path) -> _ResultTables | None:
    """Return None unless `directory` is a result's mask directory, or inside one."""
    root = next((parent.parent for parent in (directory, *directory.parents) if parent.name == "masks"), None)
    if root is None or not (root / "run.json").is_file():
        return None
    try:
        run = json.loads((root / "run.json").read_bytes())
        categories = run.get("categories") or [UNSPECIFIED_CATEGORY]
        value_categories: dict[_FrameKey, dict[int, str]] | None = None
        if run.get("instances") and len(categories) > 1:
            value_categories = defaultdict(dict)
            for row in _read_table(root / "objects.csv"):
                video, category = (
                    EXACT_NAME_PREFIX + strip_text_marker(row["video"]),
                    strip_text_marker(row["category"]),
                )
                for frame in (None, int(row["frame"])):
                    value_categories[video, frame][int(row["value"])] = category
        absent_frames, row_counts = defaultdict[str, list[int]](list), defaultdict[str, int](int)
        for row in _read_table(root / "frames.csv") if (root / "empty-masks").is_dir() else ():
            row_counts[video := strip_text_marker(row["video"])] += 1
            if row["present"] == "0" and row["mask"].startswith("empty-masks/"):
                absent_frames[video].append(int(row["frame"]))
        return _ResultTables(root, categories, value_categories, absent_frames, row_counts)
    except (OSError, ValueError, KeyError, AttributeError) as error:
        raise InputError(f"{root}: cannot read run.json, frames.csv and objects.csv ({error})") from None


def _read_table(path: Path) -> Iterator[dict[str, str]]:
    return csv.DictReader(io.StringIO(read_text_file(path).text, newline=""))
