"""Stages one video's masks, rows and thumbnails on a background thread, concurrently with the device's work."""

import uuid
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from coseg_torch.annotations.mask_reader import MAX_MASK_VALUE
from coseg_torch.errors import InputError
from coseg_torch.media import Frame
from coseg_torch.media.source import Size
from coseg_torch.results import files
from coseg_torch.results.frame_signature import compute_frame_signature
from coseg_torch.results.output_directory import STAGED_MASKS_DIRECTORY, OutputDirectory, get_staged_video_directory
from coseg_torch.results.records import FrameRecord, ObjectResult, measure_objects
from coseg_torch.results.replacement import check_overwritable
from coseg_torch.results.run_info import Detection
from coseg_torch.results.thumbnails import ThumbnailSelector

STAGED_ROWS_FILE = "rows.jsonl"
STAGED_SUMMARY_FILE = "video.json"
STAGED_THUMBNAILS_DIRECTORY = "thumbnails"
_MAX_PENDING_TASKS = 8  # each holds at most one frame
_ABSENT_BATCH_SIZE = 256  # absent rows per task


class VideoWriter:
    """Stages one video's frames in order. It can be pickled until the first frame is added."""

    def __init__(self, directory: OutputDirectory, name: str, *, is_tracked: bool) -> None:
        """`is_tracked` says whether the directory's current result lists masks under `name`."""
        self._directory, self._name, self._is_tracked = directory, name, is_tracked
        self._attempt: _StagingAttempt | None = None
        self._untracked_names: set[str] = set()  # existing files in this video's mask directory

    @property
    def finished(self) -> bool:
        """Whether this video is completely staged, possibly by an interrupted run with the same signature."""
        return get_staged_video_directory(self._directory.staging, self._name).is_dir()

    def add_frame(
        self,
        frame: Frame,
        values: np.ndarray,
        probability: float,
        objects: Sequence[Detection] = (),
        *,
        examined: bool = True,
    ) -> None:
        """Add the next frame.

        Args:
            frame: The frame. Its pixels, of any resolution, are used for thumbnails and duplicate detection.
            values: Each object's value, 0 for background, uint8 or bool [H, W] at `frame.size`.
            probability: The presence probability, in [0, 1].
            objects: The object of each value; objects without pixels are dropped. If empty, a value numbers its
                category or instance, and its score is `probability`.
            examined: Whether the classifier scored this frame itself. Exports take background images only from those.

        Raises:
            InputError: If the frame has more objects than an 8-bit mask can hold.
        """
        if values.shape != frame.size[::-1] or not all(0 <= item.score <= 1 for item in objects):
            raise ValueError(f"{self._name}/{frame.stem}: the mask's shape {values.shape} or a score is invalid")
        if values.itemsize > 1 and values.max() > MAX_MASK_VALUE:
            raise InputError(
                f"{self._name}, frame {frame.index}: has more than {MAX_MASK_VALUE} objects, the most that a mask "
                "can hold; run without --instances"
            )
        attempt, row = self._begin_frame(frame.index, frame.time, frame.stem, frame.size, probability, examined)
        attempt.add_frame(row, frame, np.array(values, np.uint8, order="C"), tuple(objects))

    def add_absent_frame(
        self, index: int, time: float | None, stem: str, size: Size, probability: float, *, examined: bool = False
    ) -> None:
        """Add the next frame as absent, without decoding it or writing a file.

        `index`, `time`, `stem` and `size` are `Frame`'s fields; see `add_frame` for the others.
        """
        attempt, row = self._begin_frame(index, time, stem, size, probability, examined)
        attempt.add_absent_frame(row)

    def add_thumbnail(self, frame: Frame) -> None:
        """Offer the report an image, of any resolution, of the frame just passed to `add_absent_frame`."""
        if not self._attempt or self._attempt.last_row.frame != frame.index:
            raise ValueError(f"{self._name}/{frame.stem}: is not the frame that was added last")
        self._attempt.add_thumbnail(frame)

    def finish_video(self, cuts: Sequence[int] = ()) -> None:
        """Mark the video complete. `cuts` are the frame indices that start a shot. An empty video is omitted."""
        attempt, self._attempt = self._attempt, None
        if attempt:
            attempt.finish_video(cuts)
            if not self.finished:
                attempt.path.rename(get_staged_video_directory(self._directory.staging, self._name))

    def _begin_frame(
        self, index: int, time: float | None, stem: str, size: Size, probability: float, examined: bool
    ) -> tuple["_StagingAttempt", FrameRecord]:
        if not 0 <= probability <= 1 or (self._attempt and index <= self._attempt.last_row.frame):
            raise ValueError(f"{self._name}/{stem}: is out of order, or its probability {probability} is invalid")
        files.get_mask_name(self._name, stem)
        time, size = None if time is None else round(float(time), 4), (int(size[0]), int(size[1]))
        row = FrameRecord(int(index), time, stem, size, round(float(probability), 4), examined=bool(examined))
        if not self._attempt:
            # A directory per attempt isolates a retried task from a worker that was wrongly considered dead.
            path = get_staged_video_directory(self._directory.staging, self._name).with_suffix(
                f".{uuid.uuid4().hex}.part"
            )
            self._untracked_names = (
                set() if self._is_tracked else files.list_entry_names(self._directory.path / "masks" / self._name)
            )
            self._attempt = _StagingAttempt(path, row)
        if self._untracked_names and f"{stem}.png" in self._untracked_names:
            check_overwritable(self._directory.path / files.get_mask_name(self._name, stem))
        self._attempt.last_row = row
        return self._attempt, row


class _StagingAttempt:
    """One attempt to stage a video."""

    def __init__(self, path: Path, first: FrameRecord) -> None:
        (path / STAGED_MASKS_DIRECTORY).mkdir(parents=True)
        self.path, self.last_row, self._masks = path, first, str(path / STAGED_MASKS_DIRECTORY)
        self._thumbnail_selector, self._thread = ThumbnailSelector(), ThreadPoolExecutor(1, "coseg-masks")
        self._pending: deque[Future[None]] = deque()
        self._absent: list[FrameRecord] = []
        self._summary: dict[str, Any] = {"size": first.size, "frames": 0, "tracks": 0}

    def add_frame(self, row: FrameRecord, frame: Frame, values: np.ndarray, objects: tuple[Detection, ...]) -> None:
        self._flush_absent()
        self._submit_task(self._write_frame, row, frame, values, objects)

    def add_absent_frame(self, row: FrameRecord) -> None:
        self._absent.append(row)
        if len(self._absent) == _ABSENT_BATCH_SIZE:
            self._flush_absent()

    def add_thumbnail(self, frame: Frame) -> None:
        self._submit_task(self._thumbnail_selector.add_candidate, frame, None, self.last_row)

    def finish_video(self, cuts: Sequence[int]) -> None:
        self._flush_absent()
        self._thread.shutdown()
        for future in self._pending:
            future.result()
        thumbnail_frames = [
            asdict(item) for item in self._thumbnail_selector.save(self.path / STAGED_THUMBNAILS_DIRECTORY)
        ]
        files.write_json(
            self.path / STAGED_SUMMARY_FILE,
            self._summary | {"cuts": list(map(int, cuts)), "thumbnails": thumbnail_frames},
        )

    def _submit_task(self, function: Callable[..., None], *arguments: object) -> None:
        if len(self._pending) >= _MAX_PENDING_TASKS:
            self._pending.popleft().result()
        self._pending.append(self._thread.submit(function, *arguments))

    def _flush_absent(self) -> None:
        if self._absent:
            self._submit_task(self._append_rows, self._absent)
            self._absent = []

    def _write_frame(self, row: FrameRecord, frame: Frame, values: np.ndarray, objects: tuple[Detection, ...]) -> None:
        shapes, digest = measure_objects(values)
        detections = {int(item.value): item for item in objects} or {
            v: Detection(v, "", v, row.probability) for v in shapes
        }
        if unknown := shapes.keys() - detections.keys():
            raise ValueError(f"{row.stem}: the mask's values {sorted(unknown)} belong to no object")
        if shapes:
            object_results = (
                ObjectResult(value, item.category, int(item.track), round(float(item.score), 4), *shapes[value])
                for value, item in sorted(detections.items())
                if value in shapes
            )
            data = files.encode_mask(values)
            row = row._replace(
                objects=tuple(object_results), file_size=len(data), checksum=zlib.crc32(data), digest=digest
            )
            row = row._replace(signature=compute_frame_signature(frame.pixels))
            self._summary["tracks"] = max(self._summary["tracks"], *(item.track for item in row.objects))
            self._save_mask(row.stem, data)
        self._append_rows([row])
        self._thumbnail_selector.add_candidate(frame, values, row)

    def _save_mask(self, stem: str, data: bytes) -> None:
        with open(f"{self._masks}/{stem}.png", "xb") as file:  # noqa: PTH123 (faster)
            file.write(data)

    def _append_rows(self, rows: list[FrameRecord]) -> None:
        self._summary["frames"] += len(rows)
        with (self.path / STAGED_ROWS_FILE).open("ab") as file:
            file.writelines(row.to_json_line() for row in rows)
