"""The time and disk estimate that is printed before a run starts."""

import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from coseg_torch.errors import InputError
from coseg_torch.pipeline.context import RunContext
from coseg_torch.pipeline.indexing import INDEX_KEY
from coseg_torch.pipeline.video import VideoInput
from coseg_torch.pipeline.video_index import ASSUMED_FRAME_RATE


@dataclass(frozen=True)
class _PresetCost:
    """Times are in seconds of one CPU core that runs the networks in int8."""

    startup_seconds: float
    """Loading the networks and training."""
    sample_seconds: float
    present_frame_seconds: float
    photo_seconds: float
    sample_bytes: int


_PRESET_COSTS = {
    "default": _PresetCost(12, 0.13, 0.18, 2.0, 30_000),
    "fast": _PresetCost(10, 0.09, 0.11, 1.4, 22_000),
    "best": _PresetCost(12, 0.13, 0.45, 3.0, 30_000),
    "paper": _PresetCost(8, 0.03, 0.25, 1.2, 80_000),
}
_SAMPLES_PER_SECOND = 1.6
_SCAN_SECONDS_PER_FRAME = 0.003
_DECODE_SECONDS_PER_PIXEL = 1.5e-8
_THREAD_SCALING_EXPONENT = 0.7
_GPU_SPEEDUP = 20
"""Over one CPU core. An assumption, not a measurement."""
_PHOTO_CACHE_BYTES = 1_000_000
_ROW_BYTES = 250
"""A frame's rows in the result's tables, while both the staged and the published copy exist."""
_REPORT_BYTES = 5_000_000
"""With the model file."""
_FILE_BLOCK_BYTES = 4096
_MASK_PIXELS_PER_BYTE = 400


def _find_existing_ancestor(path: Path) -> Path:
    return next(directory for directory in (path, *path.parents) if directory.exists())


def _format_duration(seconds: float) -> str:
    if seconds > 5400:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 60:.0f} min" if seconds > 90 else f"{seconds:.0f} s"


def _format_bytes(byte_count: float) -> str:
    return f"{byte_count / 1e9:.1f} GB" if byte_count > 1e9 else f"{byte_count / 1e6:.0f} MB"


def _format_range(low: str, high: str) -> str:
    return low if low == high else f"{low} to {high}"


def _count_pixels(video: VideoInput) -> int:
    return video.source.size[0] * video.source.size[1]


def _estimate_sample_count(video: VideoInput) -> float:
    frame_count = video.source_frame_count
    if video.source.is_photo_collection:
        return frame_count
    return min(frame_count, 1 + _SAMPLES_PER_SECOND * frame_count / (video.source.fps or ASSUMED_FRAME_RATE))


def _check_free_space(requirements: Sequence[tuple[Path, float]], subject: str, is_photos: bool) -> None:
    required_bytes = Counter[int]()
    for path, byte_count in requirements:
        directory = _find_existing_ancestor(path)
        required_bytes[file_system := directory.stat().st_dev] += round(byte_count)
        if required_bytes[file_system] > (free_bytes := shutil.disk_usage(directory).free):
            raise InputError(
                f"{directory}: {subject} need at least about {_format_bytes(required_bytes[file_system])}, "
                f"but {_format_bytes(free_bytes)} is free; "
                f"use {'' if is_photos else '--every N to write every Nth frame, or '}a smaller --cache-size"
            )


def estimate_cost(context: RunContext, videos: Sequence[VideoInput], output_directory: Path) -> str:
    """Return one line with the frame count, and the time and disk use from no frame to every frame being present.

    Raises:
        InputError: If a file system has too little free space even for the lower figure.
    """
    cache, cost = context.cache, _PRESET_COSTS[context.settings.preset]
    is_photos, has_cache = videos[0].source.is_photo_collection, cache.directory.is_dir()
    frame_count = sum(video.analyzed_count for video in videos)
    unindexed = [
        video for video in videos if not (has_cache and cache.has_entry(INDEX_KEY, video.get_file_key(context)))
    ]
    sample_count = sum(map(_estimate_sample_count, unindexed))

    cache_bytes = sample_count * (_PHOTO_CACHE_BYTES if is_photos else cost.sample_bytes)
    cache_bytes = min(cache_bytes, max(0, cache.limit_bytes - cache.get_total_bytes()))
    table_bytes = _REPORT_BYTES + _ROW_BYTES * frame_count
    mask_bytes = sum(
        video.analyzed_count
        * _FILE_BLOCK_BYTES
        * (1 + _count_pixels(video) // _MASK_PIXELS_PER_BYTE // _FILE_BLOCK_BYTES)
        for video in videos
    )
    subject = f"{frame_count} {'photos' if is_photos else 'frames'}"
    _check_free_space([(output_directory, table_bytes), (cache.directory, cache_bytes)], subject, is_photos)

    thread_speedup = torch.get_num_threads() ** _THREAD_SCALING_EXPONENT
    speedup = _GPU_SPEEDUP if context.device.type == "cuda" else thread_speedup
    scan_seconds = sum(
        video.source_frame_count * (_SCAN_SECONDS_PER_FRAME + _DECODE_SECONDS_PER_PIXEL * _count_pixels(video))
        for video in unindexed
    )
    min_seconds = (cost.startup_seconds + scan_seconds) / thread_speedup + sample_count * cost.sample_seconds / speedup
    max_seconds = (
        min_seconds + frame_count * (cost.photo_seconds if is_photos else cost.present_frame_seconds) / speedup
    )

    if not is_photos:
        subject += f" in {len(videos)} video{'s' * (len(videos) != 1)}"
    duration = _format_range(*map(_format_duration, (min_seconds, max_seconds)))
    disk = _format_range(*map(_format_bytes, (table_bytes + cache_bytes, table_bytes + cache_bytes + mask_bytes)))
    return f"{subject} on {context.device}: about {duration} and {disk} of disk, depending on how many show an object."
