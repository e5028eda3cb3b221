"""The index: its samples, size and cost, and whether it samples brief appearances.

CASES is a directory of cases, each with videos/NAME.mp4 and truth/NAME/. For the appearances, the object of one video
is pasted into another for a quarter of a second, at a seeded time and position.
"""

import math
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from statistics import fmean

import cv2
import numpy as np
import torch
import typer

from benchmarks.common import create_temporary_directory, print_table
from benchmarks.synthetic_inputs import list_videos
from coseg_torch.media import Frame, Source, find_sources
from coseg_torch.pipeline.context import RunContext
from coseg_torch.pipeline.indexing import index_videos, scan_frames
from coseg_torch.pipeline.video import create_video_inputs
from coseg_torch.results.files import read_mask
from coseg_torch.settings import Resources, Settings

_AREA_FRACTIONS = (0.004, 0.015, 0.05)
_CLIP_FRAMES = 30
_CLIP_PIXELS = 400 * 225


@torch.inference_mode()
def measure_index(sources: list[Source], preset: str, device: str) -> tuple[object, ...]:
    with create_temporary_directory() as directory:
        context = RunContext.create(Settings.from_preset(preset), Resources(device=device), directory)
        start = time.process_time()
        videos = create_video_inputs(context, sources, (), 1)
        indexes = [index for index, _ in index_videos(context, lambda _: None, videos)]
        milliseconds = 1000 * (time.process_time() - start) / sum(index.frame_count for index in indexes)
        cosines = []
        for video, index in zip(videos, indexes, strict=True):
            last_sample = [int(index.frame_indices[index.sampled_positions[-1]])]
            (stored,), (frame,) = (
                read(context, index, last_sample) for read in (video.get_feature_maps, video.iter_small_frames)
            )
            exact = context.extractor.encode_frames([frame.pixels])
            cosines.append(float((stored.get_descriptors() * exact.get_descriptors()).sum(1).mean()))
        seconds = sum(index.frame_count / (s.fps or 1) for s, index in zip(sources, indexes, strict=True))
        sample_rate = sum(len(index.sampled_positions) for index in indexes) / seconds
        megabytes_per_hour = context.cache.get_total_bytes() / 1e6 / seconds * 3600
    return preset, f"{sample_rate:.2f}", round(megabytes_per_hour), fmean(cosines), f"{milliseconds:.1f}"


def read_cutout(source: Source) -> np.ndarray:
    """Return the object of the first frame as RGBA, cropped to its bounding box."""
    frame = next(source.iter_frames())
    mask = read_mask(Path(str(source.path)).parents[1] / "truth" / source.name / f"{frame.stem}.png").view(np.uint8)
    x, y, width, height = cv2.boundingRect(mask)
    return np.dstack([frame.pixels, mask])[y : y + height, x : x + width]


def is_appearance_sampled(frames: list[Frame], cutout: np.ndarray, area: float, rng: np.random.Generator) -> bool:
    height, width = frames[0].pixels.shape[:2]
    scale = min(math.sqrt(area * height * width / cutout[..., 3].sum()), height / len(cutout), width / cutout.shape[1])
    cutout = cv2.resize(cutout, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)[:height, :width]
    y, x = rng.integers([height - len(cutout) + 1, width - cutout.shape[1] + 1])
    length = math.ceil(0.25 / ((frames[1].time or 0) - (frames[0].time or 0)) - 1e-3)
    start, edited = rng.integers(len(frames) - length), [replace(f, pixels=f.pixels.copy()) for f in frames]
    for frame in edited[start : start + length]:
        region = frame.pixels[y : y + len(cutout), x : x + cutout.shape[1]]
        np.copyto(region, cutout[..., :3], where=cutout[..., 3:] > 0)
    return any(scanned.is_sampled for scanned in islice(scan_frames(edited, False), start, start + length))


def measure_appearances(sources: list[Source], draws: int) -> Iterator[tuple[object, ...]]:
    cutouts, rng = [read_cutout(source) for source in sources], np.random.default_rng(0)
    hits: dict[float, list[bool]] = {area: [] for area in _AREA_FRACTIONS}
    for number, source in enumerate(sources):
        frames = list(islice(source.iter_frames(_CLIP_PIXELS), _CLIP_FRAMES))
        for area in _AREA_FRACTIONS * draws:
            cutout = cutouts[(number + rng.integers(1, len(sources))) % len(sources)]
            hits[area].append(is_appearance_sampled(frames, cutout, area, rng))
    return ((f"{area:.1%}", f"{sum(flags)} of {len(flags)}") for area, flags in hits.items())


def main(cases: Path, presets: str = "default", device: str = "auto", draws: int = 2) -> None:
    sources = find_sources(list_videos(cases))[0]
    print_table(
        ["preset", "samples a second", "MB an hour", "cosine to the exact features", "CPU ms a frame"],
        (measure_index(sources, preset, device) for preset in presets.split(",")),
    )
    print_table(["object's share of the frame", "appearances sampled"], measure_appearances(sources, draws))


if __name__ == "__main__":
    main.__doc__ = __doc__
    typer.run(main)
