"""Indexing: one low-resolution pass over each source that lists its frames, detects shots and encodes a sample."""

import math
from array import array
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from coseg_torch.features.frame_sampling import SAMPLING_CONFIG, ShotSampler
from coseg_torch.features.shot_detection import is_cut, make_thumbnail
from coseg_torch.media import Frame, SkippedFile
from coseg_torch.pipeline.context import RunContext
from coseg_torch.pipeline.fingerprints import save_source_fingerprint
from coseg_torch.pipeline.progress import ProgressIncrement
from coseg_torch.pipeline.sample_encoding import SampleEntry, encode_samples
from coseg_torch.pipeline.video import MIN_QUANTIZATION_STEP, VideoInput, get_sample_pixels
from coseg_torch.pipeline.video_index import ASSUMED_FRAME_RATE, SerializedVideoIndex, VideoIndex, format_default_stem
from coseg_torch.utils.prefetch import merge_streams
from coseg_torch.utils.timing import time_stage

INDEX_KEY = "index"
_MAX_FRAME_RATE = 240
"""Closer timestamps are taken to be wrong, or the video to be slow motion."""
_STEP_SECONDS = 1.5
"""The quantization step is this over the mean time between samples, which bounds the features to about 35 KB/s."""
_MAX_QUANTIZATION_STEP = 6.0
_RATE_WINDOW_SAMPLES = 8
_CORES_PER_DECODER = 2
_PREFETCHED_SAMPLES = 32
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class ScannedFrame:
    frame: Frame
    time: float
    """In seconds, also where the source has no timestamps."""
    starts_shot: bool
    is_sampled: bool
    camera_travel: float = 0.0
    """See `ShotSampler.camera_travel`."""


def scan_frames(frames: Iterable[Frame], is_photos: bool) -> Iterator[ScannedFrame]:
    """Detect the shots and select the samples of consecutive `frames`. Every photo is a shot and a sample."""
    if is_photos:
        yield from (ScannedFrame(frame, frame.index, True, True) for frame in frames)
        return
    stream = iter(frames)
    if (previous := next(stream, None)) is None:
        return
    previous_thumbnail, previous_time, starts_shot = make_thumbnail(previous.pixels), previous.time or 0.0, True
    sampler = ShotSampler(previous_thumbnail, previous_time)
    for frame in stream:
        thumbnail = make_thumbnail(frame.pixels)
        duration = 1 / ASSUMED_FRAME_RATE if frame.time is None else frame.time - (previous.time or 0.0)
        time = previous_time + max(duration, 1 / _MAX_FRAME_RATE)
        previous_travel = sampler.camera_travel
        has_new_geometry = (frame.size, frame.content_box) != (previous.size, previous.content_box)
        if has_cut := has_new_geometry or is_cut(previous_thumbnail, thumbnail):
            is_sampled, sampler = sampler.finish_shot(), ShotSampler(thumbnail, time)
        else:
            is_sampled = sampler.add_frame(thumbnail, time)
        yield ScannedFrame(previous, previous_time, starts_shot, is_sampled, previous_travel)
        previous, previous_thumbnail, previous_time, starts_shot = frame, thumbnail, time, has_cut
    yield ScannedFrame(previous, previous_time, starts_shot, sampler.finish_shot(), sampler.camera_travel)


class _IndexBuilder:
    """Accumulates scanned frames in compact arrays."""

    def __init__(self) -> None:
        self._frame_indices, self._shot_ids, self._sampled_positions = array("q"), array("q"), array("q")
        self._timestamps, self._camera_travel, self._steps = array("d"), array("d"), array("d")
        self._shot_geometry: list[tuple[int, ...]] = []
        self._custom_stems: dict[int, str] = {}
        self._sample_times = deque[float](maxlen=_RATE_WINDOW_SAMPLES + 1)

    def add_frame(self, scanned: ScannedFrame) -> None:
        frame = scanned.frame
        if scanned.starts_shot:
            self._shot_geometry.append((*frame.size, *frame.content_box))
        if frame.stem != format_default_stem(frame.index):
            self._custom_stems[frame.index] = frame.stem
        self._frame_indices.append(frame.index)
        self._timestamps.append(math.nan if frame.time is None else frame.time)
        self._camera_travel.append(scanned.camera_travel)
        self._shot_ids.append(len(self._shot_geometry) - 1)

    def add_sample(self, time: float) -> float:
        """Mark the last frame as a sample. Return its quantization step, which is coarser where samples are dense."""
        times = self._sample_times
        times.append(time)
        duration = time - times[0] + (_RATE_WINDOW_SAMPLES + 1 - len(times)) * SAMPLING_CONFIG.interval
        step = min(max(_STEP_SECONDS * _RATE_WINDOW_SAMPLES / duration, MIN_QUANTIZATION_STEP), _MAX_QUANTIZATION_STEP)
        self._sampled_positions.append(len(self._frame_indices) - 1)
        self._steps.append(step)
        return step

    def build_index(self) -> VideoIndex:
        geometry, stems = np.array(self._shot_geometry, np.int64).reshape(-1, 6), self._custom_stems
        return VideoIndex(
            np.array(self._frame_indices),
            np.array(self._timestamps),
            np.array(self._shot_ids),
            np.array(self._camera_travel),
            geometry[:, :2],
            geometry[:, 2:],
            np.array(self._sampled_positions),
            np.array(self._steps),
            [stems.get(index) or format_default_stem(index) for index in self._frame_indices] if stems else None,
        )


_ScanItem = tuple[int, tuple[SampleEntry, np.ndarray] | None]
"""The number of frames since the previous item, and a sample that the cache lacks."""


def _scan_video(context: RunContext, video: VideoInput, indexes: list[VideoIndex]) -> Generator[_ScanItem, None, None]:
    """Yield the samples, and finally store the full index and append it to `indexes`."""
    builder, scanned_count = _IndexBuilder(), 0
    frames = video.source.iter_content_frames(get_sample_pixels(context))
    for scanned in scan_frames(frames, video.source.is_photo_collection):
        builder.add_frame(scanned)
        scanned_count += 1
        if scanned.is_sampled:
            entry = video.get_sample_entry(context, scanned.frame.index, builder.add_sample(scanned.time))
            is_cached = context.cache.has_entry(entry.key, entry.file_key)
            yield scanned_count, None if is_cached else (entry, scanned.frame.pixels)
            scanned_count = 0
    video.source.check_unchanged()
    indexes.append(index := builder.build_index())
    if not video.source.read_errors:  # every run decodes a damaged file again, and so reports the damage
        context.cache.save(INDEX_KEY, index.to_tensors(), video.get_file_key(context))
    yield scanned_count, None


def index_videos(
    context: RunContext, advance: ProgressIncrement, videos: Sequence[VideoInput]
) -> list[tuple[VideoIndex, list[SkippedFile]]]:
    """Return each video's index and read errors, and store the features of its samples in the cache.

    A video that is already indexed is not decoded.

    Raises:
        SourceChangedError: If a file changes. No frame of its new content has reached the cache.
    """
    results: list[list[VideoIndex]] = []
    for video in videos:
        stored = context.cache.load(INDEX_KEY, SerializedVideoIndex, _CPU, video.get_file_key(context))
        results.append([VideoIndex.from_tensors(stored)] if stored else [])
    advance(sum(video.source_frame_count for video, result in zip(videos, results, strict=True) if result))
    for video in videos:
        if video.stored_fingerprint:
            save_source_fingerprint(context.cache, video.stored_fingerprint)
    scans = [_scan_video(context, video, result) for video, result in zip(videos, results, strict=True) if not result]
    thread_count = 1 + math.ceil(torch.get_num_threads() / _CORES_PER_DECODER)

    def iter_samples(items: Iterator[_ScanItem]) -> Iterator[tuple[SampleEntry, np.ndarray]]:
        for scanned_count, sample in items:
            advance(scanned_count)
            if sample:
                yield sample

    if scans:
        with merge_streams(scans, thread_count, _PREFETCHED_SAMPLES) as items, time_stage("descriptors"):
            deque(encode_samples(context, iter_samples(items)), maxlen=0)
    return [
        (video.select_analyzed_rows(index), video.source.read_errors)
        for video, (index,) in zip(videos, results, strict=True)
    ]
