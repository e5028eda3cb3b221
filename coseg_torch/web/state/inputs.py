"""The videos or photos on the page, kept in sync with their directories."""

import hashlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from coseg_torch.errors import InputError
from coseg_torch.media import SkippedFile, Source, find_photos, find_sources
from coseg_torch.media.image_reader import ImageSource


class FileStat(NamedTuple):
    inode: int
    size: int
    modified_ns: int


@dataclass(frozen=True, eq=False)
class VersionedSource:
    """A video or photo collection, with the version that its files had when it was opened."""

    source: Source
    version: str  # changes when one of its files does

    @property
    def name(self) -> str:
        return self.source.name

    @cached_property
    def fingerprint(self) -> str:
        return self.source.get_fingerprint()

    @cached_property
    def photos(self) -> list[tuple[str, Path | None]]:
        """Each photo's name in a label file, and its path. Empty for a video."""
        source = self.source
        images = source.images if isinstance(source, ImageSource) and source.is_photo_collection else {}
        paths = {stem: image if isinstance(image, Path) else None for stem, image in images.items()}
        return [(path.name if path and stem in (path.stem, path.name) else stem, path) for stem, path in paths.items()]

    @cached_property
    def file_ids(self) -> list[str]:
        """An identifier that survives renaming: one for each photo, or one for the video. "" for an array."""
        paths = [path for _, path in self.photos] or list_source_files(self.source)[:1] or [None]
        return ["-".join(map(str, (path and stat_file(path)) or ())) for path in paths]

    def is_current(self) -> bool:
        return _compute_version(self.source) == self.version


@dataclass(frozen=True, eq=False)
class InputListing:
    videos: dict[str, VersionedSource] = field(default_factory=dict)
    skipped: Sequence[SkippedFile] = ()
    error: str | None = None  # why the listing is empty

    @property
    def sources(self) -> list[Source]:
        return [video.source for video in self.videos.values()]

    def get_video(self, name: str, version: str | None = None) -> VersionedSource:
        """Look a video up by name, so that no request can name a path. With `version`, it must still have that."""
        if not (video := self.videos.get(name)):
            raise InputError(f"{name} is no longer among the inputs")
        if version is not None and (video.version != version or not video.is_current()):
            raise InputError(f"{name} has just changed on disk; try again once the page has reloaded it")
        return video


class InputWatcher:
    """`listing` is replaced whenever `refresh_listing` finds a change. An unchanged video stays the same object."""

    def __init__(self, inputs: Any, photos: bool, get_excluded_paths: Callable[[], Sequence[Path]]) -> None:
        self.photos, self._inputs, self._get_excluded_paths = photos, inputs, get_excluded_paths
        self._lock, self._file_stats = threading.Lock(), self._stat_inputs()
        self.listing = self._open_sources({})

    def refresh_listing(self) -> None:
        with self._lock:
            if (file_stats := self._stat_inputs()) != self._file_stats:
                self._file_stats = file_stats
                try:
                    self.listing = self._open_sources(self.listing.videos)
                except InputError as error:
                    self.listing = InputListing(error=str(error))

    def _open_sources(self, previous: Mapping[str, VersionedSource]) -> InputListing:
        found, skipped = (find_photos if self.photos else find_sources)(self._inputs, self._get_excluded_paths())
        sources = [found] if isinstance(found, Source) else found
        videos = [VersionedSource(source, _compute_version(source)) for source in sources]
        by_version = {video.version: video for video in previous.values()}
        return InputListing({video.name: by_version.get(video.version, video) for video in videos}, skipped)

    def _stat_inputs(self) -> list[object]:
        """Return a value that changes with any input file. This is far cheaper than opening every video."""
        inputs = self._inputs.values() if isinstance(self._inputs, Mapping) else self._inputs
        items = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
        visited = {os.path.realpath(path) for path in self._get_excluded_paths()}
        paths = (os.path.expanduser(item) for item in items if isinstance(item, str | os.PathLike))  # noqa: PTH111
        return [*sorted(visited), *((file, stat_file(file)) for path in paths for file in _walk_files(path, visited))]


def _walk_files(path: str, visited: set[str]) -> Iterator[str]:
    yield from [path] if Path(path).is_file() else []
    for directory, subdirectories, files in os.walk(path, followlinks=True):
        visited.add(os.path.realpath(directory))
        subdirectories[:] = [name for name in subdirectories if os.path.realpath(f"{directory}/{name}") not in visited]
        yield from (f"{directory}/{name}" for name in files)


def stat_file(path: str | Path) -> FileStat | None:
    with suppress(OSError):
        status = os.stat(path)  # noqa: PTH116 (a Path for each of many frames costs more than the call)
        return FileStat(status.st_ino, status.st_size, status.st_mtime_ns)
    return None


def list_source_files(source: Source) -> list[Path]:
    items = source.images.values() if isinstance(source, ImageSource) else [source.path]
    return [item for item in items if isinstance(item, Path)]


def _compute_version(source: Source) -> str:
    file_stats = [(str(path), stat_file(path)) for path in list_source_files(source)]
    return hashlib.sha256(ascii([source.name, file_stats]).encode()).hexdigest()[:16]
