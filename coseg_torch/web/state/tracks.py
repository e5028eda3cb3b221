"""Groups a result's objects into the tracks that the Check tab shows."""

import bisect
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from coseg_torch.results import ObjectResult, VideoResult
from coseg_torch.web.state.inputs import VersionedSource

_DEFAULT_FPS = 25  # for frames without timestamps
_MAX_GAP_SECONDS = 1.0  # an object that is absent for longer starts a new track
_SAMPLE_INTERVAL_SECONDS = 1.0
_MAX_SAMPLE_COUNT = 10  # every labeled frame adds to a run's training time


@dataclass(eq=False)
class Track:
    """One object's continuous appearance in one shot, or one object in one photo."""

    video: VersionedSource
    id: str  # unique within the video
    fps: float
    objects: dict[int, ObjectResult] = field(default_factory=dict)  # by frame index, ascending
    corrected_frames: list[int] = field(default_factory=list)  # whose mask files the user had edited

    @cached_property
    def frames(self) -> list[int]:
        return list(self.objects)

    @cached_property
    def score(self) -> float:
        return float(np.mean([item.score for item in self.objects.values()]))

    @cached_property
    def sample_frames(self) -> list[int]:
        """The evenly spaced frames that are labeled when the whole track is accepted."""
        seconds = (self.frames[-1] - self.frames[0] + 1) / self.fps
        count = int(np.clip(round(seconds / _SAMPLE_INTERVAL_SECONDS), 1, min(len(self.frames), _MAX_SAMPLE_COUNT)))
        return [self.frames[(2 * index + 1) * len(self.frames) // (2 * count)] for index in range(count)]

    @cached_property
    def rejection_frames(self) -> list[int]:
        """The ends, and a frame each second between them. Exports leave out the frames between such rejections."""
        step = max(1, round(_SAMPLE_INTERVAL_SECONDS * self.fps))
        last_frames = {(index - self.frames[0] - 1) // step: index for index in self.frames}
        return list(last_frames.values())

    @property
    def cover_frame(self) -> int:
        return self.sample_frames[len(self.sample_frames) // 2]


def split_tracks(video: VersionedSource, records: VideoResult, categories: Collection[str]) -> list[Track]:
    """Split the objects of `categories` by track number, at cuts, and at long gaps."""
    fps, tracks = records.fps or _DEFAULT_FPS, list[Track]()
    open_tracks: dict[tuple[int, int], tuple[Track, int]] = {}  # (shot, track number) -> track and its last frame
    previous_frame = -1
    for record in records:
        shot = record.frame if video.photos else bisect.bisect_right(records.cuts, record.frame)
        for item in record.objects:
            if item.category in categories:
                track, last_frame = open_tracks.get((shot, item.track), (None, 0))
                if track is None or previous_frame - last_frame > _MAX_GAP_SECONDS * fps:  # `every` makes no gap
                    tracks.append(track := Track(video, f"{item.track}-{record.frame}", fps))
                track.objects[record.frame] = item
                track.corrected_frames += [record.frame] * record.corrected
                open_tracks[shot, item.track] = track, record.frame
        previous_frame = record.frame
    return tracks
