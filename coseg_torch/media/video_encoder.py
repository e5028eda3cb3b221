"""Encode frames as a video that browsers can play."""

import itertools
from collections.abc import Iterable, Sequence
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np

from coseg_torch.media.source import Source

_BT709 = 1  # FFmpeg's enum value for the color matrix, primaries and transfer curve
_DEFAULT_FPS = 25  # for frames without timestamps
_TIME_BASE = Fraction(1, 90_000)  # MPEG's clock, in which common frame durations are integers
_X264_OPTIONS = {"crf": "18", "preset": "veryfast", "x264-params": "cpu-independent=1"}
"""Without `cpu-independent`, x264's AVX-512 rate control is not deterministic."""


def write_video_excerpt(
    path: Path | str, frames: Iterable[np.ndarray], source: Source, frame_indices: Sequence[int]
) -> None:
    """Encode `frames` as `write_video` does, with the timing and pixel aspect ratio that they have in `source`.

    Args:
        path: The output file.
        frames: RGB frames, uint8 [H, W, 3] each.
        source: The video that the frames come from.
        frame_indices: The ascending index of each frame in `source`.
    """
    source_timestamps = source.get_timestamps()
    timestamps = [source_timestamps[index] if source_timestamps else index / _DEFAULT_FPS for index in frame_indices]
    fps = (len(timestamps) - 1) / (timestamps[-1] - timestamps[0]) if timestamps[-1] > timestamps[0] else source.fps
    write_video(path, frames, fps, timestamps=timestamps, pixel_aspect=source.pixel_aspect)


def write_video(
    path: Path | str,
    frames: Iterable[np.ndarray],
    fps: float | None = None,
    *,
    timestamps: Sequence[float] | None = None,
    pixel_aspect: Fraction = Fraction(1),
) -> None:
    """Encode frames as H.264 in MP4. The file is written atomically.

    Args:
        path: The output file.
        frames: RGB frames, uint8 [H, W, 3] each. They are resized to the first frame's size, and an odd side is
            padded by replicating the last row or column.
        fps: Frames per second, 25 by default. With `timestamps`, it sets only the last frame's duration.
        timestamps: The time of each frame in seconds. Only the differences are used.
        pixel_aspect: A pixel's width over its height.
    """
    path, frames = Path(path).absolute(), iter(frames)
    first = next(frames, None)
    if first is None:
        raise ValueError(f"{path}: a video needs at least one frame")
    height, width = first.shape[:2]
    partial_path = path.with_name(f".{path.name}.partial")
    try:
        with av.open(str(partial_path), "w", format="mp4", options={"movflags": "faststart"}) as container:
            rate = max(Fraction(fps or _DEFAULT_FPS).limit_denominator(1001), Fraction(1, 1001))
            stream = container.add_stream("libx264", rate, _X264_OPTIONS)
            assert isinstance(stream, av.VideoStream)
            codec = stream.codec_context
            codec.width, codec.height, codec.pix_fmt = width + width % 2, height + height % 2, "yuv420p"
            codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
            codec.thread_type, codec.thread_count = "FRAME", 4  # fixed, because the output depends on it
            codec.sample_aspect_ratio = pixel_aspect
            if timestamps is not None:
                codec.time_base, codec.max_b_frames = (
                    _TIME_BASE,
                    0,
                )  # B-frames would corrupt variable frame durations
            pts = -1
            for index, pixels in enumerate(itertools.chain([first], frames)):
                if pixels.shape[:2] != (height, width):
                    pixels = cv2.resize(pixels, (width, height))
                pixels = cv2.copyMakeBorder(pixels, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
                video_frame = av.VideoFrame.from_ndarray(pixels.astype(np.uint8, copy=False), "rgb24")
                video_frame = video_frame.reformat(format="yuv420p", dst_colorspace="ITU709", threads=1)
                if timestamps is not None:
                    pts = max(pts + 1, round((timestamps[index] - timestamps[0]) / _TIME_BASE))
                    video_frame.pts, video_frame.time_base, video_frame.duration = (
                        pts,
                        _TIME_BASE,
                        round(1 / rate / _TIME_BASE),
                    )
                container.mux(stream.encode(video_frame))
            container.mux(stream.encode())
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)
