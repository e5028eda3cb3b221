"""Writes exports for viewing: cut-outs, overlays and clips."""

from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path

import cv2
import numpy as np

from coseg_torch.media import write_video_excerpt
from coseg_torch.results.exports.context import ExportContext, write_file
from coseg_torch.results.exports.frames import ExportFrame
from coseg_torch.results.result import VideoResult
from coseg_torch.results.thumbnails import draw_overlay, encode_jpeg


def write_cutouts(context: ExportContext, directory: Path) -> None:
    """Write a full-size PNG for each frame. The background is erased, not only transparent."""

    def write_frame(frame: ExportFrame, pixels: np.ndarray | None) -> None:
        assert pixels is not None
        cutout = cv2.copyTo(cv2.cvtColor(pixels, cv2.COLOR_RGB2BGRA), frame.read_values())
        write_file(directory, f"{frame.item_name}.png", cv2.imencode(".png", cutout)[1].tobytes())

    for _ in context.map_frames(write_frame):
        pass


def write_overlays(context: ExportContext, directory: Path) -> None:
    """Write each video with its masks drawn on, at the input's frame rate; for photos, a JPEG of each."""
    result = context.plan.result

    def draw_frame(frame: ExportFrame, pixels: np.ndarray | None) -> np.ndarray:
        assert pixels is not None
        image = draw_overlay(pixels, context.read_display_values(frame)) if frame.objects else pixels
        if result[frame.video].unordered:
            write_file(directory, f"{frame.item_name}.jpg", encode_jpeg(image, quality=90))
        return image

    indices = {name: [frame.frame for frame in frames] for name, frames in context.iter_videos()}
    drawn_frames = zip(context.plan.frames, context.map_frames(draw_frame), strict=True)
    for name, group in groupby(drawn_frames, lambda pair: pair[0].video):
        if not result[name].unordered:
            (path := directory / f"{name}.mp4").parent.mkdir(parents=True, exist_ok=True)
            write_video_excerpt(path, (image for _, image in group), context.reader.get_source(name), indices[name])


def write_clips(context: ExportContext, directory: Path) -> None:
    """Write a video for each run of present frames, including the frames that `every` skipped inside it."""
    completed = 0
    for name, frames in context.iter_videos():
        video = context.plan.result[name]
        runs = list(_iter_frame_runs(video, {frame.frame for frame in frames}))
        is_video_file = video.fps is not None  # an image directory's gaps may be unreadable images
        clips = [range(run[0], run[-1] + 1) if is_video_file else run for run in runs]
        pixels = context.reader.iter_pixels(name, [index for clip in clips for index in clip])
        (directory / name).mkdir(parents=True, exist_ok=True)
        for run, clip in zip(runs, clips, strict=True):
            path = directory / name / f"{clip[0]:05}-{clip[-1]:05}.mp4"
            write_video_excerpt(path, islice(pixels, len(clip)), context.reader.get_source(name), clip)
            context.progress("Exporting", completed := completed + len(run), len(context.plan.frames))


def _iter_frame_runs(video: VideoResult, selected: set[int]) -> Iterator[list[int]]:
    """Yield the runs of `selected` frame indices that no unselected analyzed frame interrupts."""
    indices = sorted(selected.union(record.frame for record in video))
    return (list(run) for is_selected, run in groupby(indices, selected.__contains__) if is_selected)
