"""Find the videos, frame directories and photos among the inputs, and assign them unique names."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coseg_torch.errors import InputError
from coseg_torch.media.animation import AnimationSource, is_animation
from coseg_torch.media.arrays import ArraySource, array_to_rgb, is_array
from coseg_torch.media.directory_scan import DirectoryScanner, get_real_path, is_hidden, is_image, is_video_name
from coseg_torch.media.image_reader import ImageInput, ImageSource
from coseg_torch.media.names import fold_name, make_unique_names, sanitize_name
from coseg_torch.media.source import SkippedFile, Source, UnreadableInputError, describe_error
from coseg_torch.media.video_source import VideoSource

_FIRST_IMAGE_ONLY = "the file has several frames, and only the first is read as a photo"


@dataclass
class _SourceCandidate:
    """A name, and the file, image directory or array from which a source may be opened."""

    name: str
    path: Path | None = None
    images: Sequence[Path] = ()
    array: Any = None

    def list_name_choices(self) -> list[str]:
        """List the name, then disambiguated forms: with the extension, then with parent directories."""
        if self.path is None:
            return [self.name]
        full_name = self.name if self.images else self.name + self.path.suffix
        parent_names = self.path.parts[1 : -1 - self.name.count("/")]
        prefixes = ["", *("/".join(parent_names[-depth:]) + "/" for depth in range(1, len(parent_names) + 1))]
        return [prefix + name for prefix in prefixes for name in (self.name, full_name)]

    def open_source(self) -> Source:
        if self.path is None:
            return ArraySource(self.name, self.array)
        if self.images:
            return ImageSource(self.name, self.path, _map_stems_to_paths(self.images))
        if not self.path.is_file():
            raise UnreadableInputError("not a regular file, or a broken link")
        return (AnimationSource if is_image(self.path) else VideoSource)(self.name, self.path)


def find_sources(
    inputs: Any, exclude: Sequence[Path] = (), mask_paths: Sequence[Path] = ()
) -> tuple[list[Source], list[SkippedFile]]:
    """Open the videos among `inputs`.

    Args:
        inputs: A path, array or tensor, a sequence of those, or a mapping from names to them.
        exclude: Files to ignore, and output directories. In an output directory, as in an earlier result, only the
            user's own videos are read.
        mask_paths: Files and directories of label masks, which are ignored entirely.

    Returns:
        The sources, with unique names, and the files that were skipped.

    Raises:
        InputError: If no input is usable, or an array is invalid.
    """
    items = _normalize_inputs(inputs, allow_frame_lists=True)
    input_paths = (item for _, item in items if isinstance(item, Path))
    scanner = DirectoryScanner(
        set(map(get_real_path, exclude)), set(map(get_real_path, mask_paths)), set(map(get_real_path, input_paths))
    )
    candidates: dict[object, _SourceCandidate] = {}
    skipped = scanner.skipped
    for position, (name, item) in enumerate(items):
        if not isinstance(item, Path):
            candidates[position] = _SourceCandidate(name or f"video-{position}", array=item)
            continue
        if item.is_dir():
            item_candidates = [
                _SourceCandidate(candidate.name, candidate.path, candidate.images)
                for candidate in scanner.iter_candidates(item, name or "")
            ]
            if not item_candidates:
                skipped.append(SkippedFile(str(item), "the directory contains no videos or frames"))
        else:
            item_candidates = [
                _SourceCandidate(name or item.stem, item, [item] if is_image(item) and not is_animation(item) else ())
            ]
        for candidate in item_candidates:  # a file reached twice is read once, unless it was given two names
            candidates.setdefault(
                (name, candidate.path and get_real_path(candidate.path.parent) / candidate.path.name), candidate
            )

    sources, name_choices = [], []
    for candidate in candidates.values():
        try:
            sources.append(candidate.open_source())
            name_choices.append(candidate.list_name_choices())
        except UnreadableInputError as error:
            if candidate.path is None:
                raise InputError(f"{candidate.name}: {error}") from None
            skipped.append(SkippedFile(str(candidate.path), str(error)))
    if not sources:
        suffix = f" ({len(skipped) - 1} more inputs are unusable)" if len(skipped) > 1 else ""
        raise InputError(f"{skipped[0]}{suffix}" if skipped else "no input was given")
    for source, unique_name in zip(sources, make_unique_names(name_choices), strict=True):
        source.name = unique_name
    return sources, skipped


def find_photos(inputs: Any, exclude: Sequence[Path] = ()) -> tuple[Source, list[SkippedFile]]:
    """Open a photo collection.

    Args:
        inputs: A directory, or a sequence or mapping of paths, arrays or tensors.
        exclude: Files to ignore.

    Returns:
        One source whose frames are the photos, and the files that were skipped.
    """
    if is_array(inputs) and inputs.ndim == 4:
        inputs = list(inputs)
    items, scanner = _normalize_inputs(inputs), DirectoryScanner({get_real_path(path) for path in exclude})
    images: list[ImageInput] = []
    name_choices, skipped = list[list[str]](), list[SkippedFile]()
    directory = items[0][1] if len(items) == 1 and isinstance(items[0][1], Path) and items[0][1].is_dir() else None
    error_subject = str(directory or "photos")
    try:
        for position, (name, item) in enumerate(items):
            if not isinstance(item, Path):
                error_subject = name or f"photo {position}"
                images.append(array_to_rgb(item))
                name_choices.append([name or f"{position:05d}"])
                continue
            photo_paths, skipped_files = _select_photos(scanner.list_entries(item)) if item.is_dir() else ([item], [])
            images += photo_paths
            name_choices += [[name] if name and path == item else [path.stem, path.name] for path in photo_paths]
            skipped += skipped_files
            skipped += [SkippedFile(str(path), _FIRST_IMAGE_ONLY) for path in photo_paths if is_animation(path)]
        error_subject = str(directory or "photos")
        stems = make_unique_names([[name.replace("/", "_") for name in names] for names in name_choices])
        name = sanitize_name(directory.name if directory else "photos")
        return ImageSource(name, directory, dict(zip(stems, images, strict=True)), is_photo_collection=True), skipped
    except (UnreadableInputError, OSError) as error:
        raise InputError(f"{error_subject}: {describe_error(error)}") from None


def _select_photos(entries: Sequence[Path]) -> tuple[list[Path], list[SkippedFile]]:
    """Split a directory's entries into photos and skipped files."""
    files = [path for path in entries if path.is_file()]
    photos = [path for path in files if (is_image(path) or path.suffix.lower() == ".gif") and not is_hidden(path)]
    stems, skipped = {fold_name(path.stem) for path in photos}, []
    for path in sorted(set(files) - set(photos)):
        if not is_video_name(path):
            skipped.append(
                SkippedFile(str(path), "the file is hidden" if is_image(path) else "not an image in a known format")
            )
        elif fold_name(path.stem) not in stems:  # a live photo's video has the photo's stem
            skipped.append(SkippedFile(str(path), "a video, not a photo"))
    return photos, skipped


def _normalize_inputs(inputs: Any, allow_frame_lists: bool = False) -> list[tuple[str | None, Any]]:
    """Return (explicit name or None, input) pairs. Paths are made absolute and must exist."""
    pairs: list[tuple[str | None, Any]]
    if isinstance(inputs, Mapping):
        pairs = [(str(name), item) for name, item in inputs.items()]
    elif isinstance(inputs, str | os.PathLike) or is_array(inputs) or not hasattr(inputs, "__iter__"):
        pairs = [(None, inputs)]
    else:
        inputs = list(inputs)
        pairs = [(None, item) for item in ([inputs] if allow_frame_lists and _is_frame_list(inputs) else inputs)]
    for position, (name, item) in enumerate(pairs):
        if isinstance(item, str | os.PathLike):
            pairs[position] = name, resolve_existing_path(item)
        elif not is_array(item) and not (allow_frame_lists and _is_frame_list(item)):
            raise InputError(f"an input must be a path, an array or a tensor, not {type(item).__name__}")
    return pairs


def resolve_existing_path(raw_path: str | os.PathLike[str]) -> Path:
    """Return the absolute path without resolving a final symlink. Raise InputError if it does not exist."""
    path = Path(os.path.expanduser(raw_path))  # noqa: PTH111 (Path.expanduser raises on a name such as ~draft.mp4)
    try:
        path.stat()
    except (OSError, ValueError) as error:
        hint = "; download it first" if "://" in str(raw_path) else ""
        raise InputError(f"{raw_path}: {describe_error(error).lower()}{hint}") from None
    if raw_path == "":
        raise InputError("a path is empty")
    return get_real_path(path) if path.name in ("", "..") else get_real_path(path.parent) / path.name


def _is_frame_list(value: object) -> bool:
    def is_frame(item: Any) -> bool:
        return is_array(item) and (item.ndim == 2 or (item.ndim == 3 and (item.shape[2] in (3, 4) or len(item) == 3)))

    return isinstance(value, list | tuple) and bool(value) and all(map(is_frame, value))


def _map_stems_to_paths(images: Sequence[Path]) -> dict[str, ImageInput]:
    return dict(zip(make_unique_names([[path.stem, path.name] for path in images]), images, strict=True))
