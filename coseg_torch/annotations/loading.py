"""Convert every supported label input to unvalidated `Label`s."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from coseg_torch.annotations.argument_parser import LabelArgument
from coseg_torch.annotations.coco_reader import list_coco_files, read_coco
from coseg_torch.annotations.csv_reader import read_table
from coseg_torch.annotations.cvat_mask_reader import CLASS_DIRECTORY, LABEL_MAP_FILE, OBJECT_DIRECTORY, read_cvat_masks
from coseg_torch.annotations.frame_lookup import VideoLookup
from coseg_torch.annotations.image_matching import ImageMatcher
from coseg_torch.annotations.label import UNSPECIFIED_CATEGORY, Label
from coseg_torch.annotations.mask_directory_reader import find_mask_directory, read_mask_directory
from coseg_torch.annotations.notices import format_names, log_notice
from coseg_torch.annotations.unannotated import UnannotatedPolicy
from coseg_torch.annotations.value_parsing import error_context
from coseg_torch.errors import InputError
from coseg_torch.media.source_discovery import resolve_existing_path

LabelInput = str | os.PathLike[str] | Mapping[Any, Mapping[Any, Any]] | Label | LabelArgument
LabelInputs = LabelInput | Iterable[LabelInput]
"""A CSV or COCO file, a mask directory, a `{video: {frame: present}}` mapping, a `Label`, or several of those."""


def flatten_label_inputs(labels: Any) -> list[LabelInput]:
    """Flatten None, one label input or nested iterables of them to a list."""
    if labels is None:
        return []
    if isinstance(labels, str | os.PathLike | Label | LabelArgument):
        return [labels]
    if isinstance(labels, Mapping) and all(isinstance(frames, Mapping) for frames in labels.values()):
        return [labels]
    if isinstance(labels, Iterable) and not isinstance(labels, Mapping | bytes) and not hasattr(labels, "shape"):
        return [label_input for item in labels for label_input in flatten_label_inputs(item)]
    raise InputError("labels must be a file, a directory, a list of Label, or a mapping such as {'clip': {17: True}}")


def list_mask_paths(inputs: Sequence[LabelInput]) -> list[Path]:
    """List the mask files and directories that `inputs` reference, which source discovery must exclude."""
    masks: list[Any] = []
    for item in inputs:
        if isinstance(item, Label | LabelArgument):
            masks.append(item.mask)
        elif isinstance(item, str | os.PathLike):
            path = _split_video_prefix(item)[1]
            if root := _find_cvat_root(path):
                masks += [root / CLASS_DIRECTORY, root / OBJECT_DIRECTORY]
            elif _list_coco_paths(path):
                continue  # a data set's own images may be the inputs
            elif path.is_dir():
                masks.append(find_mask_directory(path))
            elif path.is_file():  # a pipe can be read only once
                masks += (row.mask for row in read_table(path).rows)
    return [Path(mask) for mask in masks if isinstance(mask, str | os.PathLike)]


def iter_labels(inputs: Sequence[LabelInput], videos: VideoLookup, unannotated: UnannotatedPolicy) -> Iterator[Label]:
    for position, item in enumerate(inputs, 1):
        if isinstance(item, Label):
            yield item if item.origin else replace(item, origin=f"label {position}")
        elif isinstance(item, LabelArgument):
            with error_context(str(item)):
                label = item.to_label(videos)
            yield label
        elif isinstance(item, Mapping):
            for video, frames in item.items():
                for frame, present in frames.items():
                    yield Label(video, frame, present, UNSPECIFIED_CATEGORY, origin=f"labels[{video!r}][{frame!r}]")
        else:
            yield from _read_label_path(item, videos, unannotated)


def _read_label_path(
    item: str | os.PathLike[str], videos: VideoLookup, unannotated: UnannotatedPolicy
) -> Iterator[Label]:
    video_name, path = _split_video_prefix(item)
    with error_context(str(item)):
        video = None if video_name is None else videos.find_video(video_name)
    if root := _find_cvat_root(path):
        yield from read_cvat_masks(root, ImageMatcher(videos, video, root), unannotated)
    elif coco_paths := _list_coco_paths(path):
        location = path.parent.parent if path.is_file() and path.parent.name == "annotations" else path
        yield from read_coco(coco_paths, ImageMatcher(videos, video, location), unannotated)
    elif path.is_dir():
        matcher = ImageMatcher(videos, video, path)
        yield from read_mask_directory(find_mask_directory(path), matcher, include_empty=unannotated != "unlabeled")
    else:
        table, matcher = read_table(path), ImageMatcher(videos, video)
        if video and any("video" in row.cells for row in table.rows):
            raise InputError(f"{path}: the file has a video column, so remove '{video_name}=' before its path")
        if table.unused_columns:
            log_notice(f"{path}: these columns are not used: {format_names(table.unused_columns, 50)}")
        videos.base_directory = path.parent  # for relative video paths, while the caller validates this file's labels
        for row in table.rows:
            with error_context(row.origin):
                label = row.to_label(matcher)
            yield label
        videos.base_directory = Path()


def _split_video_prefix(item: str | os.PathLike[str]) -> tuple[str | None, Path]:
    """Split `VIDEO=PATH`, unless the whole text is an existing path."""
    text = os.fspath(item)
    splits = ((text[:position], text[position + 1 :]) for position, character in enumerate(text) if character == "=")
    for video, path in ((None, text), *splits):
        if video != "" and os.path.exists(os.path.expanduser(path)):  # noqa: PTH110, PTH111 (Path raises on bad names)
            return video, resolve_existing_path(path)
    return None, resolve_existing_path(item)


def _find_cvat_root(path: Path) -> Path | None:
    root = path.parent if path.name in (CLASS_DIRECTORY, LABEL_MAP_FILE) else path
    return root if (root / LABEL_MAP_FILE).is_file() else None


def _list_coco_paths(path: Path) -> list[Path]:
    if path.is_dir():
        return [] if (path / "run.json").is_file() else list_coco_files(path)
    return [path] if path.suffix.lower() == ".json" else []
