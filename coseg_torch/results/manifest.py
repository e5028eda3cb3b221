"""The manifest of a result's masks, checked against the files to detect the user's corrections.

A file that is unchanged since publication is not opened. Any other is compared by checksum and then by its values, so
copying the directory or saving a mask unchanged does not count as a correction.
"""

import json
import os
import zlib
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from coseg_torch.errors import InputError
from coseg_torch.media.source import Size, describe_error
from coseg_torch.results import version1
from coseg_torch.results.edited_masks import NEW_TRACK, decode_edited_mask
from coseg_torch.results.files import (
    INDEX_FILE,
    PUBLISH_STAMP_FILE,
    RUN_FILE,
    compute_content_hash,
    get_change_time_ns,
    get_empty_mask_name,
    get_file_identity,
    get_mask_name,
    has_writer_signature,
    open_mask,
    read_run_file,
    to_packed_rgb,
)
from coseg_torch.results.records import FrameRecord, MaskLegend, ObjectResult, measure_objects, read_rows


class Manifest:
    def __init__(self, directory: Path) -> None:
        self.directory, run = directory, read_run_file(directory)
        try:
            self.run: dict[str, Any] = version1.migrate_run(run) if run["version"] == 1 else run
            self.videos: dict[str, dict[str, Any]] = {video["name"]: video for video in self.run["videos"]}
            self.empty_mask_sizes: list[Size] = [(int(w), int(h)) for w, h in self.run.get("empty_masks", ())]
            # Corrections of frames that the run did not cover: video -> (fingerprint, row).
            self.detached_corrections: dict[str, list[tuple[str, FrameRecord]]] = {}
            for video, fingerprint, row in self.run["set_aside"]:
                self.detached_corrections.setdefault(video, []).append((fingerprint, FrameRecord.from_json(row)))
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(f"{directory / RUN_FILE}: damaged ({error!r})") from error
        for name in (*self.videos, *self.detached_corrections):
            get_mask_name(name, "0")
        self._publish_time_ns = 0  # stays 0 in a copy of the directory, whose file times are meaningless
        with suppress(OSError, ValueError):
            run_identity = get_file_identity(directory / RUN_FILE)
            if json.loads((directory / PUBLISH_STAMP_FILE).read_bytes()) == run_identity:
                self._publish_time_ns = run_identity[1]
        self._masks_directory = str(directory / "masks")
        self._checked_rows: dict[str, tuple[tuple[int, ...], FrameRecord]] = {}
        self._value_histories: dict[str, dict[int, list[tuple[int, str, int]]]] = {}

    def iter_rows(self, video: str) -> Iterator[FrameRecord]:
        """Iterate over a video's rows as the run wrote them."""
        if self.run["version"] == 1:
            return iter(self._version1_rows[video])
        return read_rows(self.directory / INDEX_FILE, self.videos[video]["frames"], self.videos[video]["offset"])

    def is_complete(self) -> bool:
        """Whether every row can be read."""
        try:
            if self.run["version"] == 1:
                return bool(self._version1_rows)
            return bool(compute_content_hash(self.directory / INDEX_FILE) == self.run["files"][INDEX_FILE])
        except (InputError, OSError, KeyError):
            return False

    def get_mask_path(self, video: str, row: FrameRecord) -> Path:
        """Return the path of the frame's own mask file, which need not exist for an absent frame."""
        return self.directory / get_mask_name(video, row.stem)

    def uses_shared_mask(self, row: FrameRecord) -> bool:
        """Whether the row has no file of its own. Before version 3, every row had one."""
        return self.run["version"] >= 3 and not row.file_size

    def check_empty_masks(self) -> None:
        """Raise InputError if a shared empty mask was painted on, since the edit cannot be assigned to a frame."""
        for size in self.empty_mask_sizes:
            path = self.directory / get_empty_mask_name(size)
            if path.is_file() and get_change_time_ns(path.lstat()) >= self._publish_time_ns:
                with open_mask(path) as image:
                    is_painted = to_packed_rgb(image).any()
                if is_painted:
                    raise InputError(
                        f"{path}: was painted on, but all absent frames of this size share it; to correct one frame, "
                        f"move the file to {self.directory / 'masks'}/VIDEO/FRAME.png, or else delete it"
                    )

    def check_row(self, video: str, row: FrameRecord) -> FrameRecord | None:
        """Return the row for the file as it is, or None if it is missing. Raises InputError if it is invalid."""
        name = f"{self._masks_directory}/{video}/{row.stem}.png"
        try:
            status = os.lstat(name)
        except (FileNotFoundError, NotADirectoryError):
            return None
        is_unmodified = get_change_time_ns(status) < self._publish_time_ns and 0 < status.st_size == row.file_size
        if is_unmodified and not row.legend:
            return row
        stamp = status.st_ino, status.st_size, status.st_ctime_ns, status.st_mtime_ns
        if name not in self._checked_rows or self._checked_rows[name][0] != stamp:
            data = self._read_file(video, row)
            if 0 < len(data) == row.file_size and zlib.crc32(data) == row.checksum:
                return row
            self._checked_rows[name] = stamp, self._measure_changed_file(video, row, data)
        return self._checked_rows[name][1]

    def get_current_row(self, video: str, row: FrameRecord) -> FrameRecord:
        """Like `check_row`, but return `row` for a missing or invalid file; reading its pixels raises the error."""
        try:
            return self.check_row(video, row) or row
        except InputError:
            return row

    def list_possibly_edited_rows(self, video: str) -> list[FrameRecord]:
        """List the rows whose files may have been edited. An unedited video costs one `stat` per file."""
        if not self._publish_time_ns:
            return list(self.iter_rows(video))
        entry, existing = self.videos[video], set()
        modified = set(entry["corrected"])
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(f"{self._masks_directory}/{video}") as files:
            for file in files:
                if file.name.endswith(".png"):
                    existing.add(stem := file.name.removesuffix(".png"))
                    with suppress(FileNotFoundError):
                        if get_change_time_ns(file.stat(follow_symlinks=False)) >= self._publish_time_ns:
                            modified.add(stem)
        if not modified and len(existing) == entry["present_frames"]:
            return []
        rows = self.iter_rows(video)
        return [row for row in rows if row.stem in modified or (row.stem in existing and self.uses_shared_mask(row))]

    def read_values(self, video: str, row: FrameRecord) -> np.ndarray:
        """Read the file's current values, uint8 [H, W]."""
        if self.uses_shared_mask(row) and not os.path.lexists(self.get_mask_path(video, row)):
            return np.zeros(row.size[::-1], np.uint8)
        data = self._read_file(video, row)
        if not row.legend and 0 < len(data) == row.file_size and zlib.crc32(data) == row.checksum:
            if not row.objects:
                return np.zeros(row.size[::-1], np.uint8)
            with open_mask(self.get_mask_path(video, row), data) as image:
                return np.array(image)
        unchanged = row.legend and zlib.crc32(data) == row.checksum
        return self._decode_edited_file(
            video, row, data, row.legend if row.legend and unchanged else self._build_legend(video, row)
        )[0]

    @cached_property
    def _version1_rows(self) -> dict[str, list[FrameRecord]]:
        return version1.read_table(self.directory, self.videos)

    def _read_file(self, video: str, row: FrameRecord) -> bytes:
        try:
            with open(f"{self._masks_directory}/{video}/{row.stem}.png", "rb", buffering=0) as file:  # noqa: PTH123 (faster)
                return file.read()
        except OSError as error:
            hint = "; run again to regenerate it" * isinstance(error, FileNotFoundError)
            raise InputError(
                f"{self.get_mask_path(video, row)}: cannot read this mask ({describe_error(error)}){hint}"
            ) from error

    def _measure_changed_file(self, video: str, row: FrameRecord, data: bytes) -> FrameRecord:
        """Build the row for a file whose bytes differ from those written. Its values may be unchanged."""
        file_size, checksum = len(data), zlib.crc32(data)
        # Version 1 recorded no checksums, and only the first frame's size.
        if self.run["version"] == 1 and not row.file_size and has_writer_signature(data):
            size, shapes, digest = _measure_file(self.get_mask_path(video, row).parent, data)
            if list(shapes.values()) == [(item.area, item.box) for item in row.objects]:
                return row._replace(size=size, file_size=file_size, checksum=checksum, digest=digest)
        legend = self._build_legend(video, row)
        values, objects_by_value = self._decode_edited_file(video, row, data, legend)
        shapes, digest = measure_objects(values)
        if row.file_size and digest == row.digest:
            return row
        objects = []
        for value, shape in shapes.items():
            category, track = objects_by_value[value]
            if track == NEW_TRACK:
                track = self.videos.get(video, {}).get("tracks", 0) + value
            objects.append(ObjectResult(value, category, track, 1.0, *shape))
        size, probability = (values.shape[1], values.shape[0]), float(bool(objects))
        row = row._replace(size=size, probability=probability, objects=tuple(objects), legend=legend)
        return row._replace(file_size=file_size, checksum=checksum, digest=digest, used_in_training=False)

    def _decode_edited_file(
        self, video: str, row: FrameRecord, data: bytes, legend: MaskLegend
    ) -> tuple[np.ndarray, dict[int, tuple[str, int]]]:
        path = self.get_mask_path(video, row)
        with open_mask(path, data) as image:
            if image.size != row.size and (row.file_size or not self._sizes_may_vary(video, data)):
                raise InputError("{}: is {}×{}, but the frame is {}×{}".format(path, *image.size, *row.size))
            try:
                return decode_edited_mask(image, legend)
            except ValueError as error:
                raise InputError(f"{path}: {error}") from None

    def _sizes_may_vary(self, video: str, data: bytes) -> bool:
        """Whether the mask may differ from `row.size`: version 1 recorded only the first frame's size."""
        is_image_source = self.videos.get(video, {}).get("fps") is None
        return self.run["version"] == 1 and (has_writer_signature(data) or is_image_source)

    def _build_legend(self, video: str, row: FrameRecord) -> MaskLegend:
        """Build the legend that applies to an edit of this mask made now."""
        categories, instances = self.run["categories"], self.run["instances"]
        objects_by_value = {} if instances else {number: (name, number) for number, name in enumerate(categories, 1)}
        for value, uses in self._get_value_history(video).items() if instances else ():
            objects_by_value[value] = uses[max(0, bisect_right(uses, row.frame, key=lambda use: use[0]) - 1)][1:]
        objects_by_value |= {item.value: (item.category, item.track) for item in row.objects}
        original_boxes = [(item.value, item.box) for item in row.objects]
        return MaskLegend(
            categories,
            instances,
            [(value, *identity_fields) for value, identity_fields in objects_by_value.items()],
            original_boxes,
        )

    def _get_value_history(self, video: str) -> dict[int, list[tuple[int, str, int]]]:
        """Map each mask value to the first frame, category and track of every object that has used it."""
        if video not in self._value_histories:
            history: dict[int, list[tuple[int, str, int]]] = {}
            for row in self.iter_rows(video) if video in self.videos else ():
                for item in () if row.legend else row.objects:
                    uses = history.setdefault(item.value, [])
                    if not uses or uses[-1][2] != item.track:
                        uses.append((row.frame, item.category, item.track))
            self._value_histories[video] = history
        return self._value_histories[video]


@lru_cache(4)  # most masks are identical empty files
def _measure_file(directory: Path, data: bytes) -> tuple[Size, dict[int, Any], int]:
    with open_mask(directory, data) as image:
        return image.size, *measure_objects(np.array(image))
