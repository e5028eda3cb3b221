"""The state of an export in progress, and the frame loop that all format writers share."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby
from pathlib import Path
from typing import TypeVar

import numpy as np

from coseg_torch.media.names import make_unique_names
from coseg_torch.results.exports.card import ContactSheet
from coseg_torch.results.exports.frames import ExportFrame
from coseg_torch.results.exports.instances import Instance
from coseg_torch.results.exports.plan import ExportPlan
from coseg_torch.results.exports.source_frames import ProgressCallback, SourceFrameReader
from coseg_torch.results.thumbnails import encode_jpeg

Value = TypeVar("Value")

_THREAD_COUNT = min(8, os.cpu_count() or 1)  # each holds a few frames, and more would wait for the one decoder
_JPEG_QUALITY = 90  # 95 takes 1.3 times the space and up to 1.6 times as long to encode


class ExportContext:
    def __init__(self, plan: ExportPlan, reader: SourceFrameReader, progress: ProgressCallback, images: bool) -> None:
        """`images` says whether the writer receives pixels."""
        self.plan, self.reader, self.progress, self._images = plan, reader, progress, images
        self.contact_sheet = ContactSheet(plan)
        self._annotation_categories: dict[ExportFrame, list[str]] = {}

    def iter_videos(self) -> Iterator[tuple[str, list[ExportFrame]]]:
        return ((name, list(frames)) for name, frames in groupby(self.plan.frames, lambda frame: frame.video))

    def map_frames(self, function: Callable[[ExportFrame, np.ndarray | None], Value]) -> Iterator[Value]:
        """Apply `function` to each frame and its pixels, if available, on threads that run beside the decoder."""
        for completed, value in enumerate(map_in_threads(function, self._iter_frames_with_pixels()), 1):
            yield value
            self.progress("Exporting", completed, len(self.plan.frames))

    def map_annotations(
        self, function: Callable[[ExportFrame, list[Instance], np.ndarray | None], Value]
    ) -> Iterator[Value]:
        """Like `map_frames`, with the frame's annotations, which are also recorded for the data set card."""

        def annotate_frame(frame: ExportFrame, pixels: np.ndarray | None) -> Value:
            instances = self.plan.list_instances(frame)
            self._annotation_categories[frame] = [instance.category for instance in instances]
            self.contact_sheet.add_frame(frame, instances, pixels)
            return function(frame, instances, pixels)

        return self.map_frames(annotate_frame)

    def list_annotation_categories(self, frame: ExportFrame) -> list[str]:
        return self._annotation_categories.get(frame) or [item.category for item in frame.objects]

    def read_display_values(self, frame: ExportFrame) -> np.ndarray:
        """Read a uint8 [H, W] mask numbered by category or, with instances, by track, alike in all frames."""
        table, values = np.zeros(256, np.uint8), frame.read_values()
        for item in frame.objects:
            if self.plan.result.info.instances:
                table[item.value] = item.track if 0 < item.track <= 255 else item.value
            else:
                table[item.value] = self.plan.categories.index(item.category) + 1
        return values if all(table[item.value] == item.value for item in frame.objects) else table[values]

    def get_flat_names(self) -> dict[ExportFrame, str]:
        """Map each frame to a unique <video>_<stem> without a directory. Loaders skip names that start with a dot."""
        videos = list(self.plan.result.videos)
        flat_videos = ([f"{'_' * video.startswith('.')}{video.replace('/', '_')}"] for video in videos)
        prefixes = dict(zip(videos, make_unique_names(list(flat_videos)), strict=True))
        unique_names = make_unique_names([[f"{prefixes[frame.video]}_{frame.stem}"] for frame in self.plan.frames])
        return dict(zip(self.plan.frames, unique_names, strict=True))

    def _iter_frames_with_pixels(self) -> Iterator[tuple[ExportFrame, np.ndarray | None]]:
        for name, frames in self.iter_videos():
            if self._images and self.reader.has_pixels(name):
                yield from zip(frames, self.reader.iter_pixels(name, [frame.frame for frame in frames]), strict=True)
            else:
                yield from ((frame, None) for frame in frames)


def map_in_threads(function: Callable[..., Value], tasks: Iterable[tuple[object, ...]]) -> Iterator[Value]:
    """An ordered `starmap` on a thread pool, which reads two tasks per thread ahead."""
    with ThreadPoolExecutor(_THREAD_COUNT, "coseg-export") as pool:
        pending: deque[Future[Value]] = deque()
        for task in tasks:
            pending.append(pool.submit(function, *task))
            if len(pending) > 2 * _THREAD_COUNT:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def write_file(directory: Path, name: str, data: bytes) -> None:
    """Write a file below `directory`, creating its parents."""
    path = directory / name
    try:
        path.write_bytes(data)
    except FileNotFoundError:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)


def write_image(directory: Path, name: str, pixels: np.ndarray | None) -> None:
    if pixels is not None:
        write_file(directory, f"{name}.jpg", encode_jpeg(pixels, _JPEG_QUALITY))
