"""Read-only views of a finished result in its output directory."""

import bisect
import html
import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, overload

import numpy as np

from coseg_torch.annotations import Label
from coseg_torch.annotations.coco_geometry import CocoMask
from coseg_torch.errors import InputError
from coseg_torch.media.source import Box, Size
from coseg_torch.results import stale_notice
from coseg_torch.results.files import (
    LABEL_MASKS_DIRECTORY,
    LABELS_FILE,
    MODEL_FILE,
    REPORT_FILE,
    RUN_FILE,
    TOP_LEVEL_FILES,
    get_empty_mask_name,
    get_file_stamp,
)
from coseg_torch.results.manifest import Manifest
from coseg_torch.results.output_directory import STAGED_MASKS_DIRECTORY, OutputDirectory, get_staged_video_directory
from coseg_torch.results.records import FrameRecord, ObjectResult, iter_presence_runs
from coseg_torch.results.replacement import ResultMerger
from coseg_torch.results.run_info import RunInfo


@dataclass(frozen=True, slots=True)
class FrameResult:
    """One frame or photo: a row of frames.csv. If its mask was corrected, it describes the correction."""

    video: str
    frame: int  # counted from 0 in display order
    time: float | None  # seconds on a player's clock; None for images
    present: bool  # exactly when the mask is not empty
    probability: float  # that the object is present, in [0, 1]
    area: int  # pixels, of all objects
    box: Box  # x, y, width, height around all objects; zeros when absent
    stem: str
    objects: tuple[ObjectResult, ...]
    _row: FrameRecord = field(repr=False, compare=False)
    _result: "Result" = field(repr=False, compare=False)

    @property
    def size(self) -> Size:
        """Width and height of the upright frame."""
        return self._row.size

    @property
    def score(self) -> float:
        """The lowest score among `objects`; 0 if there are none."""
        return self._row.score

    @property
    def corrected(self) -> bool:
        """Whether the user edited this mask in the output directory."""
        return self._row.legend is not None

    @property
    def examined(self) -> bool:
        """Whether the classifier scored this frame itself. False in results of format versions 1 and 2."""
        return self._row.examined

    @property
    def mask_path(self) -> Path:
        """The PNG to read. Absent frames share an empty one, so save edits to `correction_path`."""
        if self._result._manifest.uses_shared_mask(self._row):
            return self._result.directory / get_empty_mask_name(self.size)
        return self.correction_path

    @property
    def correction_path(self) -> Path:
        """Where to save a corrected mask of this frame: masks/<video>/<stem>.png."""
        return self._result._manifest.get_mask_path(self.video, self._row)

    @property
    def values(self) -> np.ndarray:
        """Each object's `value`, 0 elsewhere, uint8 [H, W]. Read from disk on each access."""
        self._result._check_not_replaced()
        return self._result._manifest.read_values(self.video, self._row)

    @property
    def mask(self) -> np.ndarray:
        """The union of all objects, bool [H, W]. Read from disk on each access."""
        return self.values != 0

    def mask_of(self, target: str | ObjectResult) -> np.ndarray:
        """Return the bool [H, W] mask of `target`, a category name or one of `objects`."""
        if isinstance(target, str) and target not in self._result.categories:
            raise InputError(f"no category {target!r}; the result has {', '.join(self._result.categories)}")
        return np.isin(self.values, [item.value for item in self.objects if target in (item, item.category)])


@dataclass(frozen=True)
class VideoResult(Sequence[FrameResult]):
    """One video's frames in order. Indexed by position, which is the frame index unless `every` was used."""

    name: str
    path: Path | None  # the input; None for arrays
    fingerprint: str
    size: Size  # of the first frame
    fps: float | None
    cuts: tuple[int, ...]  # frame indices that start a shot
    frames: int  # the number of rows
    unordered: bool  # a collection of photos
    photos: dict[str, Path] = field(repr=False)  # stem -> file, for a photo collection
    _result: "Result" = field(repr=False, compare=False)

    def __len__(self) -> int:
        return self.frames

    def __getitem__(self, position: Any) -> Any:
        rows = self._rows[position]
        return (
            [self._to_frame_result(row) for row in rows] if isinstance(position, slice) else self._to_frame_result(rows)
        )

    def __iter__(self) -> Iterator[FrameResult]:
        """Stream the frames in constant memory."""
        self._result._check_not_replaced()
        return map(self._to_frame_result, self._result._manifest.iter_rows(self.name))

    def at(self, frame: int) -> FrameResult | None:
        """Return the record with frame index `frame`, or None if that frame was not analyzed."""
        position = bisect.bisect_left(self._rows, frame, key=lambda row: row.frame)
        return self[position] if position < len(self) and self._rows[position].frame == frame else None

    @property
    def present_frames(self) -> int:
        manifest = self._result._manifest
        changes = (
            manifest.get_current_row(self.name, row).present - row.present
            for row in manifest.list_possibly_edited_rows(self.name)
        )
        return int(manifest.videos[self.name]["present_frames"]) + sum(changes)

    @property
    def corrections(self) -> list[FrameResult]:
        """The frames whose masks the user edited."""
        self._result._check_not_replaced()
        return [
            record
            for record in map(self._to_frame_result, self._result._manifest.list_possibly_edited_rows(self.name))
            if record.corrected
        ]

    def spans(self, category: str | None = None) -> list[tuple[FrameResult, FrameResult]]:
        """List the first and last frame of each consecutive run that contains `category`, or any object."""
        return list(iter_presence_runs(self, category))

    @cached_property
    def _rows(self) -> list[FrameRecord]:
        self._result._check_not_replaced()
        return list(self._result._manifest.iter_rows(self.name))

    def _to_frame_result(self, row: FrameRecord) -> FrameResult:
        row = self._result._manifest.get_current_row(self.name, row)
        shape = (True, row.probability, row.area, row.box) if row.objects else (False, row.probability, 0, (0, 0, 0, 0))
        return FrameResult(self.name, row.frame, row.time, *shape, row.stem, row.objects, row, self._result)


class Result(Sequence[FrameResult]):
    """Every frame of a run. `result[7]` is a frame and `result["clip"]` a video; rows and masks load on demand."""

    def __init__(self, directory: str | Path) -> None:
        self.directory = Path(directory).absolute()
        OutputDirectory(self.directory).wait_until_published()
        self._stamp = get_file_stamp(self.directory / RUN_FILE)
        self._manifest = Manifest(self.directory)
        try:
            self.info = RunInfo.from_json(self._manifest.run)
            self.videos = {name: self._to_video_result(video) for name, video in self._manifest.videos.items()}
            self._files = [name for name in TOP_LEVEL_FILES if name in self._manifest.run["files"]]
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{self.directory / RUN_FILE}: damaged ({error!r})") from error
        self._preview_cache: dict[object, Any] = {}  # for `preview_export`
        self._video_list = list(self.videos.values())
        self._start_positions = [0, *accumulate(video.frames for video in self._video_list)]

    @classmethod
    def load(cls, directory: str | Path) -> "Result":
        """Open the result in `directory`."""
        return cls(directory)

    @property
    def categories(self) -> list[str]:
        """The category names, numbered from 1 in this order."""
        return self.info.categories

    @property
    def photos(self) -> bool:
        """Whether the result is of photos rather than videos."""
        return all(video.unordered for video in self._video_list)

    @property
    def outdated(self) -> list[str]:
        """The recorded changes since the run: keys of `STALE_CAUSES`, such as "labels" and "corrections"."""
        causes = set(stale_notice.read_notice(self.directory).causes) - {"corrections"}
        if any(not record._row.used_in_training for video in self._video_list for record in video.corrections):
            causes.add("corrections")
        return [cause for cause in stale_notice.STALE_CAUSES if cause in causes]

    @property
    def model_path(self) -> Path | None:
        """The saved model that `apply` takes, or None if the result has none."""
        return self.directory / MODEL_FILE if MODEL_FILE in self._files else None

    def read_labels(self) -> list[Label]:
        """Rebuild the run's labels. Corrections are omitted, and so are rejected masks before format version 3."""
        labels = []
        for summary in self.info.marks:
            if summary.video not in self.videos:
                continue
            record = self.videos[summary.video].at(summary.start)
            kind, *numbers = summary.prompt.split() or [""]
            prompt: dict[str, Any] = {}
            if record and record.corrected and len(summary.frames) == 1:
                continue
            if kind in ("click", "box"):
                prompt[kind] = tuple(map(float, numbers))
            elif rle := None if summary.present else self.info.rejected_masks.get(summary.prompt):
                prompt["mask"] = CocoMask((rle,), (rle["size"][1], rle["size"][0]))
            elif kind and summary.present and record:  # a run writes a labeled mask unchanged
                prompt["mask"] = record.values * record.mask_of(summary.category)
            elif kind:
                continue
            labels.append(Label(summary.video, summary.frames, summary.present, summary.category, **prompt))
        return labels

    def save(self, directory: str | Path) -> "Result":
        """Copy the result, without the feature cache, to `directory`. Existing files are handled as by a run."""
        target = OutputDirectory(Path(directory))
        if target.path.resolve() == self.directory.resolve():
            return self
        self._manifest.check_empty_masks()
        files = [name for name in self._files if (self.directory / name).exists()]
        with target.acquire_lock(files):
            shutil.rmtree(target.staging, ignore_errors=True)
            merger = ResultMerger(target)
            for name, video in self.videos.items():
                (staged := get_staged_video_directory(target.staging, name) / STAGED_MASKS_DIRECTORY).mkdir(
                    parents=True
                )
                for record in video:
                    if not self._manifest.uses_shared_mask(record._row) or os.path.lexists(record.correction_path):
                        shutil.copy(record.correction_path, staged)
                merger.copy_video(name, (row.stem for row in self._manifest.iter_rows(name)))
            for name in (*files, RUN_FILE):
                shutil.copy2(self.directory / name, target.staging)  # exports compare run.json's time with the labels'
            self._check_not_replaced()
            target.commit_plan(merger.build_plan(self._manifest.empty_mask_sizes)._replace(write_stamp=False))
            if (self.directory / LABELS_FILE).is_file() and not os.path.lexists(target.path / LABELS_FILE):
                for mask in self.directory.glob(f"{LABEL_MASKS_DIRECTORY}/*.png"):
                    (target.path / LABEL_MASKS_DIRECTORY).mkdir(exist_ok=True)
                    if not os.path.lexists(copy := target.path / LABEL_MASKS_DIRECTORY / mask.name):
                        shutil.copy(mask, copy)
                shutil.copy2(self.directory / LABELS_FILE, target.path)
            stale_notice.write_notice(target, stale_notice.read_notice(self.directory))
        return Result(target.path)

    def __len__(self) -> int:
        return self._start_positions[-1]

    def __iter__(self) -> Iterator[FrameResult]:
        """Stream the frames, video by video, in constant memory."""
        for video in self._video_list:
            yield from video

    @overload
    def __getitem__(self, key: int) -> FrameResult: ...
    @overload
    def __getitem__(self, key: slice) -> list[FrameResult]: ...
    @overload
    def __getitem__(self, key: str) -> VideoResult: ...
    def __getitem__(self, key: int | slice | str) -> FrameResult | list[FrameResult] | VideoResult:
        if isinstance(key, str):
            return self.videos[key]
        if isinstance(key, slice):
            return [self[position] for position in range(len(self))[key]]
        position = range(len(self))[key]
        video_index = bisect.bisect_right(self._start_positions, position) - 1
        return self._video_list[video_index][position - self._start_positions[video_index]]

    def __repr__(self) -> str:
        present, names = sum(video.present_frames for video in self._video_list), ", ".join(self.categories)
        return f"<Result {self.directory}: {len(self.videos)} videos, {names} in {present} of {len(self)} frames>"

    def _repr_html_(self) -> str:
        """Render the report in an iframe, which isolates its style from the notebook."""
        self._check_not_replaced()
        notice = replace(stale_notice.read_notice(self.directory), causes=self.outdated)
        page = html.escape(stale_notice.add_banner((self.directory / REPORT_FILE).read_bytes(), notice).decode())
        page = page.replace("href=&quot;#", "href=&quot;about:srcdoc#")  # else a link would load the notebook
        return (
            f'<iframe title="coseg report" sandbox srcdoc="{page}" style="width:100%;height:640px;border:0"></iframe>'
        )

    def _to_video_result(self, entry: dict[str, Any]) -> VideoResult:
        path, (width, height) = Path(entry["path"]) if entry["path"] else None, entry["size"]
        rest = entry["fps"], tuple(entry["cuts"]), int(entry["frames"]), entry["unordered"]
        photos = {stem: Path(file) for stem, file in entry["photos"].items()}
        return VideoResult(entry["name"], path, entry["fingerprint"], (width, height), *rest, photos, self)

    def _check_not_replaced(self) -> None:
        if get_file_stamp(self.directory / RUN_FILE) != self._stamp:
            raise InputError(f"{self.directory}: this result has been replaced or removed; load the directory again")
