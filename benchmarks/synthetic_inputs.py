"""Larger inputs, made from a directory of cases that each hold videos/NAME.mp4 and truth/NAME/."""

import math
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import av
import cv2
import numpy as np

from coseg_torch.media import find_sources
from coseg_torch.results.files import read_mask

ABSENT_VIDEOS = "flamingo", "bear", "hike"
"""The DAVIS videos that are labeled absent in a rare-object search."""
LABELED_FRAME_INDEX = 20
"""The index of the labeled frame in each labeled video."""


def list_videos(cases: Path) -> list[Path]:
    return sorted(cases.glob("*/videos/*"))


def make_search_label_arguments(cases: Path, query: str) -> list[str]:
    """Return command arguments that search for the object of the video `query`, from one box."""
    box = cv2.boundingRect(read_mask(cases / query / "truth" / query / f"{LABELED_FRAME_INDEX:05}.png").view(np.uint8))
    return [
        f"--box={query}:{LABELED_FRAME_INDEX}:{','.join(map(str, box))}",
        *(f"--absent={name}:{LABELED_FRAME_INDEX}" for name in ABSENT_VIDEOS),
    ]


def iter_unique_frames(cases: Path, size: tuple[int, int]) -> Iterator[np.ndarray]:
    """Cycle through the videos' frames forever, shifting by one more pixel on each pass so that no frame repeats."""
    for loop_index in count():
        for source in find_sources(list_videos(cases))[0]:
            yield from (np.roll(cv2.resize(frame.pixels, size), loop_index, 1) for frame in source.iter_frames())


def write_looped_video(video: Path, target: Path, loop_count: int = 1) -> None:
    """Remux `video` to play `loop_count` times. A unique title keeps the copy from hitting the feature cache."""
    with av.open(str(video)) as reader, av.open(str(target), "w") as writer:
        writer.metadata["title"], stream = target.stem, writer.add_stream_from_template(reader.streams.video[0])
        for loop_index in range(loop_count):
            reader.seek(0)
            for packet in reader.demux(video=0):
                if packet.size:
                    shift = loop_index * reader.streams.video[0].duration
                    packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                    writer.mux(packet)


def replicate_videos(videos: Path, min_frames: int, directory: Path) -> Path:
    """Create `directory` with copies of the videos, at least `min_frames` frames in total."""
    directory.mkdir()
    for copy in range(math.ceil(min_frames / sum(source.count_frames() for source in find_sources(videos)[0]))):
        for video in videos.iterdir():
            write_looped_video(video, directory / f"{copy}-{video.stem}.mp4")
    return directory
