"""Merges a new result into an output directory: which masks are replaced or removed, and how corrections are kept."""

import os
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from coseg_torch.errors import InputError
from coseg_torch.media.image_reader import ImageSource
from coseg_torch.media.source import Size, Source
from coseg_torch.results.files import (
    EMPTY_MASKS_DIRECTORY,
    encode_empty_mask,
    get_empty_mask_name,
    has_writer_signature,
    list_entry_names,
    open_mask,
)
from coseg_torch.results.manifest import Manifest
from coseg_torch.results.output_directory import (
    STAGED_MASKS_DIRECTORY,
    OutputDirectory,
    PublishPlan,
    get_staged_video_directory,
    make_conflict_error,
)
from coseg_torch.results.records import FrameRecord, ObjectResult
from coseg_torch.results.run_info import RunInfo


class Correction(NamedTuple):
    """A mask file that the user edited."""

    video: str
    fingerprint: str  # of the source that it was drawn on
    row: FrameRecord
    error: InputError | None = None  # set if the file is invalid; `row` is then the one that the run wrote

    def matches_source(self, source: Source, fingerprint: str) -> bool:
        """Whether the corrected frame is unchanged in `source`. An image directory may gain or lose other files."""
        return fingerprint == self.fingerprint or 0 < self.row.source_file_size == get_source_file_size(
            source, self.row.stem
        )


def get_source_file_size(source: Source, stem: str) -> int:
    """Return the size in bytes of the image file that a frame is read from, or 0 if there is none."""
    if isinstance(source, ImageSource) and isinstance(image := source.images.get(stem), Path):
        with suppress(OSError):
            return image.stat().st_size
    return 0


def open_manifest(directory: Path) -> Manifest | None:
    """Return None if the directory has no result or a damaged one. A new run may replace either."""
    with suppress(InputError):
        manifest = Manifest(directory)
        if manifest.is_complete():
            return manifest
    return None


def find_corrections(manifest: Manifest, video: str) -> list[Correction]:
    """List a video's corrections, including those of frames that the last run did not cover."""
    rows = (
        [(manifest.videos[video]["fingerprint"], row) for row in manifest.list_possibly_edited_rows(video)]
        if video in manifest.videos
        else []
    )
    corrections = []
    for fingerprint, row in [*rows, *manifest.detached_corrections.get(video, ())]:
        try:
            if (current := manifest.check_row(video, row)) and current.legend:
                corrections.append(Correction(video, fingerprint, current))
        except InputError as error:
            corrections.append(Correction(video, fingerprint, row, error))
    return corrections


def rename_single_category(row: FrameRecord, categories: Sequence[str]) -> FrameRecord:
    """Rename the category of a single-category correction if `categories` also has exactly one."""
    if not row.legend or not len(categories) == len(row.legend.categories) == 1:
        return row
    names = {row.legend.categories[0]: categories[0]}
    known = [(value, names.get(category, category), track) for value, category, track in row.legend.objects]
    objects = tuple(item._replace(category=names.get(item.category, item.category)) for item in row.objects)
    return row._replace(objects=objects, legend=row.legend._replace(categories=list(categories), objects=known))


def check_overwritable(path: Path) -> None:
    """Raise InputError unless an untracked file at a mask's path was written by `encode_mask`."""
    if path.is_symlink() or not path.is_file() or not has_writer_signature(path.read_bytes()):
        raise make_conflict_error(path)


class _ExistingMasks(NamedTuple):
    """The files in one video's mask directory."""

    file_names: set[str]
    generated: set[str]  # stems of the masks that are as the previous run wrote them
    corrections: dict[str, Correction]  # by stem


class ResultMerger:
    """Call `merge_video` or `copy_video` for each video of the new result, and then `build_plan`."""

    def __init__(self, directory: OutputDirectory) -> None:
        self._directory, self._manifest = directory, open_manifest(directory.path)
        self._plan = PublishPlan(keep={}, remove=defaultdict(list), back_up=defaultdict(list))
        self.detached_corrections: list[Correction] = []  # complete after `build_plan`
        if self._manifest:
            self._manifest.check_empty_masks()

    def merge_video(
        self, source: Source, fingerprint: str, rows: Iterable[FrameRecord], info: RunInfo, last_track: int
    ) -> Iterator[FrameRecord]:
        """Yield a staged video's rows, with corrections overriding the generated masks."""
        video = source.name
        masks = self._begin_video(video)
        for row in rows:
            correction = masks.corrections.pop(row.stem, None)
            if correction is None:
                self._claim_mask_path(video, row.stem, masks, is_staged=row.present)
            elif not correction.matches_source(source, fingerprint):
                self._plan.back_up[video].append(row.stem)
            elif correction.error:
                raise correction.error
            else:
                self._plan.keep[video].append(row.stem)
                row = self._adopt_correction(correction, row, info, last_track)
            yield row
        self._retire_masks(video, masks)

    def copy_video(self, video: str, stems: Iterable[str]) -> None:
        """Register a video with the frames `stems`, whose staged masks are published unchanged."""
        masks = self._begin_video(video)
        staged = list_entry_names(get_staged_video_directory(self._directory.staging, video) / STAGED_MASKS_DIRECTORY)
        for stem in stems:
            if stem in masks.corrections:
                raise make_conflict_error(self._directory.path / "masks" / video / f"{stem}.png")
            self._claim_mask_path(video, stem, masks, is_staged=f"{stem}.png" in staged)
        self._retire_masks(video, masks)

    def build_plan(self, empty_mask_sizes: Iterable[Size]) -> PublishPlan:
        """Stage the shared empty masks of the new result, and return the operations that publish it."""
        previous_sizes = set()
        if manifest := self._manifest:
            for video in {*manifest.videos, *manifest.detached_corrections} - self._plan.keep.keys():
                self._retire_masks(video, self._classify_masks(video))
            self.detached_corrections.sort(key=lambda item: (item.video, item.row.frame))
            previous_sizes = set(manifest.empty_mask_sizes)
        staged = self._directory.staging / EMPTY_MASKS_DIRECTORY
        shutil.rmtree(staged, ignore_errors=True)  # left by a commit that failed
        staged.mkdir()
        for size in empty_mask_sizes:
            name = get_empty_mask_name(size)
            if size not in previous_sizes and os.path.lexists(self._directory.path / name):
                check_overwritable(self._directory.path / name)
            (self._directory.staging / name).write_bytes(encode_empty_mask(size))
        return self._plan._replace(previous_empty_sizes=sorted(previous_sizes))

    def _begin_video(self, video: str) -> _ExistingMasks:
        self._directory.check_mask_directory(video)
        self._plan.keep[video] = []
        return self._classify_masks(video)

    def _classify_masks(self, video: str) -> _ExistingMasks:
        masks = _ExistingMasks(list_entry_names(self._directory.path / "masks" / video), set(), {})
        if manifest := self._manifest:
            masks.corrections.update((item.row.stem, item) for item in find_corrections(manifest, video))
            for row in manifest.iter_rows(video) if video in manifest.videos else ():
                is_written = f"{row.stem}.png" in masks.file_names and not manifest.uses_shared_mask(row)
                if is_written and row.stem not in masks.corrections:
                    masks.generated.add(row.stem)
        return masks

    def _claim_mask_path(self, video: str, stem: str, masks: _ExistingMasks, is_staged: bool) -> None:
        """Plan to overwrite an existing file of a new frame, or to remove it if the frame has no staged mask."""
        if f"{stem}.png" in masks.file_names:
            if stem not in masks.generated:
                check_overwritable(self._directory.path / "masks" / video / f"{stem}.png")
            masks.generated.discard(stem)
            if not is_staged:
                self._plan.remove[video].append(stem)

    def _retire_masks(self, video: str, masks: _ExistingMasks) -> None:
        """Handle previous masks of frames that the new result does not have."""
        self._plan.remove[video] += masks.generated
        self.detached_corrections += masks.corrections.values()

    def _adopt_correction(
        self, correction: Correction, staged: FrameRecord, info: RunInfo, last_track: int
    ) -> FrameRecord:
        """Convert a correction to a row of the new result: it keeps its values and takes the new run's track IDs."""
        row = rename_single_category(correction.row, info.categories)
        tracks = self._match_tracks(correction, row, staged) if info.instances and staged.objects else {}
        objects: list[ObjectResult] = []
        for item in row.objects:
            if not info.instances and item.category in info.categories:
                tracks[item.value] = info.categories.index(item.category) + 1
            objects.append(item._replace(track=tracks.get(item.value, last_track + item.value)))
        return row._replace(
            frame=staged.frame, time=staged.time, source_file_size=staged.source_file_size, objects=tuple(objects)
        )

    def _match_tracks(self, correction: Correction, row: FrameRecord, staged: FrameRecord) -> dict[int, int]:
        """Map each value of a correction to the track of the staged object that it overlaps most."""
        assert self._manifest
        edited_values = self._manifest.read_values(correction.video, correction.row)
        with open_mask(
            get_staged_video_directory(self._directory.staging, correction.video)
            / STAGED_MASKS_DIRECTORY
            / f"{staged.stem}.png"
        ) as image:
            intersections = np.bincount(
                (edited_values.astype(np.int32) * 256 + np.asarray(image)).ravel(), minlength=256 * 256
            )
        pairs = [(int(intersections[a.value * 256 + b.value]), a, b) for a in row.objects for b in staged.objects]
        tracks: dict[int, int] = {}
        for area, a, b in sorted(pairs, reverse=True):
            if area and a.category == b.category and a.value not in tracks and b.track not in tracks.values():
                tracks[a.value] = b.track
        return tracks
