"""Renders report.html: one offline page of detections by video and time, with the most and least certain frames."""

import base64
import io
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from jinja2 import Environment, PackageLoader
from PIL import Image

from coseg_torch.results.files import REPORT_FILE
from coseg_torch.results.records import FrameRecord, read_rows
from coseg_torch.results.run_info import RunInfo
from coseg_torch.results.stale_notice import get_thumbnail_id
from coseg_torch.results.thumbnails import ThumbnailFrame, encode_jpeg, get_overlay_color

_MAX_TOTAL_IMAGE_BYTES = 6_000_000  # for the whole page, before base64 adds a third
_MIN_IMAGE_BYTES = 4_000
_IMAGES_PER_GROUP = 3
_IMAGES_PER_GROUP_SINGLE_VIDEO = 12
_TIMELINE_BINS = 300
_MIN_CERTAINTY = 0.7  # for a frame to be shown among the most certain


class _PresenceRecord(Protocol):
    @property
    def frame(self) -> int: ...
    @property
    def present(self) -> bool: ...
    @property
    def probability(self) -> float: ...


@dataclass(frozen=True)
class Timeline:
    """A video summarized in equal bins."""

    presence: np.ndarray  # fraction of present frames in each bin
    probability: np.ndarray  # mean of each bin
    end: int  # one past the last frame index

    @classmethod
    def from_records(cls, records: Iterable[_PresenceRecord], count: int, bins: int = _TIMELINE_BINS) -> "Timeline":
        """Summarize `count` records in at most `bins` bins, in constant memory."""
        bins, last = min(bins, count), 0
        sums = [[0.0, 0.0, 0.0] for _ in range(bins)]
        for position, record in enumerate(records):
            total, last = sums[position * bins // count], record.frame
            total[0] += record.present
            total[1] += record.probability
            total[2] += 1
        present, probability, frames = np.array(sums).T
        return cls(present / frames, probability / frames, last + 1)


@dataclass(frozen=True)
class StagedVideo:
    """A video of a result that is about to be published."""

    entry: dict[str, Any]  # in run.json
    index: Path
    thumbnail_frames: list[ThumbnailFrame]
    thumbnail_directory: Path

    def iter_rows(self) -> Iterator[FrameRecord]:
        return read_rows(self.index, self.entry["frames"], self.entry["offset"])


@dataclass
class _CategoryOccurrences:
    """The occurrences of one category in one video."""

    frames: int = 0
    tracks: set[int] = field(default_factory=set)
    spans: list[list[FrameRecord]] = field(default_factory=list)  # first and last


class _Section:
    """The template data of one video."""

    def __init__(self, video: StagedVideo, rejected_frames: set[int]) -> None:
        self.rejected_frames = rejected_frames
        self.staged, self.video, self.occurrences = video, video.entry, dict[str, _CategoryOccurrences]()
        self.timeline = Timeline.from_records(self._collect_occurrences(video.iter_rows()), video.entry["frames"])

    def _collect_occurrences(self, rows: Iterator[FrameRecord]) -> Iterator[FrameRecord]:
        previous = None
        for row in rows:
            for item in row.objects:
                occurrences = self.occurrences.setdefault(item.category, _CategoryOccurrences())
                occurrences.tracks.add(item.track)
                last = occurrences.spans[-1][1] if occurrences.spans else None
                occurrences.frames += last is not row
                if last is not None and (last is previous or last is row) and not self.video["unordered"]:
                    occurrences.spans[-1][1] = row
                elif last is not row:
                    occurrences.spans.append([row, row])
            yield (previous := row)

    def encode_thumbnail_groups(self, count: int, budget: int) -> dict[str, list[tuple[ThumbnailFrame, str]]]:
        """Return up to `count` base64 thumbnails per group, within `budget` bytes in total."""
        # A corrected frame's thumbnail shows the mask that the correction replaced.
        items = [
            item
            for item in self.staged.thumbnail_frames
            if item.frame not in self.rejected_frames and item.stem not in self.video["corrected"]
        ]
        items.sort(key=lambda item: item.certainty)
        certain = [
            item for item in items if item.certainty >= _MIN_CERTAINTY and item.present == bool(self.occurrences)
        ]
        most_certain = certain[::-1][: min(count, (len(items) + 1) // 2)]
        least_certain = [item for item in items if item not in most_certain][:count]
        limit = budget // max(1, len(most_certain + least_certain))
        return {
            title: [
                (item, _encode_thumbnail(self.staged.thumbnail_directory / f"{item.frame}.jpg", limit))
                for item in group
            ]
            for title, group in (("Most certain", most_certain), ("Least certain", least_certain))
            if group
        }


def write_report(path: Path, info: RunInfo, videos: Sequence[StagedVideo]) -> None:
    rejected_frames = defaultdict[str, set[int]](set)
    for summary in info.marks:
        if summary.rejects_frame:
            rejected_frames[summary.video].update(summary.frames)
    for summary in info.marks:
        if summary.present and summary.area:  # the user has drawn the mask that replaces the rejected one
            rejected_frames[summary.video].difference_update(summary.frames)
    sections = [_Section(video, rejected_frames[video.entry["name"]]) for video in videos]
    sections.sort(key=lambda section: -section.video["present_frames"])
    matched = [section for section in sections if section.occurrences]
    # If the byte budget does not cover every video, only videos with detections get thumbnails.
    shown = sections if len(sections) * 2 * _MIN_IMAGE_BYTES <= _MAX_TOTAL_IMAGE_BYTES else matched
    shown = shown[: _MAX_TOTAL_IMAGE_BYTES // (2 * _MIN_IMAGE_BYTES)]
    budget = _MAX_TOTAL_IMAGE_BYTES // max(1, len(shown))
    count = min(
        _IMAGES_PER_GROUP_SINGLE_VIDEO if len(sections) == 1 else _IMAGES_PER_GROUP, budget // (2 * _MIN_IMAGE_BYTES)
    )
    totals: Counter[str] = Counter()
    for section in matched:
        totals.update({category: occurrences.frames for category, occurrences in section.occurrences.items()})
    environment = Environment(
        loader=PackageLoader("coseg_torch.results.report", "."), autoescape=True, trim_blocks=True
    )
    environment.filters |= {
        "timestamp": format_timestamp,
        "step_path": _format_step_path,
        "label_path": _format_label_path,
    }
    page = environment.get_template(REPORT_FILE).stream(
        info=info,
        sections=sections,
        matched=matched,
        get_thumbnail_id=get_thumbnail_id,
        totals=totals,
        colors={
            name: "#{:02x}{:02x}{:02x}".format(*get_overlay_color(number))
            for number, name in enumerate(info.categories, 1)
        },
        get_thumbnails=lambda section_index: (
            sections[section_index].encode_thumbnail_groups(count, budget) if section_index < len(shown) else {}
        ),
        unit="photo" if all(video.entry["unordered"] for video in videos) else "frame",
    )
    page.dump(str(path), encoding="utf-8", errors="replace")


def format_timestamp(seconds: float) -> str:
    """Format as 0:12.5 or 1:02:03.0, which label files also accept."""
    minutes, tenths = divmod(round(10 * max(0, seconds)), 600)
    start = f"{minutes // 60}:{minutes % 60:02}" if minutes >= 60 else str(minutes)
    return f"{start}:{tenths / 10:04.1f}"


def _format_step_path(values: np.ndarray) -> str:
    """Build an SVG step path through values in [0, 1], one unit apart, on a chart of height 100."""
    heights, path, x = np.round(100 - 100 * values).astype(int).tolist(), "", 0
    for height, run in groupby(heights):
        x += len(list(run))
        path += f"V{height}H{x}"
    return f"M0 {heights[0]}{path}"


def _format_label_path(labels: dict[int, bool], presence: bool, scale: float) -> str:
    """Build an SVG path above the chart over the frames labeled `presence`. `scale` is a frame's width."""
    frames, path = sorted(frame for frame, present in labels.items() if present == presence), ""
    for _, run in groupby(enumerate(frames), lambda pair: pair[1] - pair[0]):
        numbers = [frame for _, frame in run]
        path += f"M{(numbers[0] + 0.5) * scale:.2f} -12H{(numbers[-1] + 0.5) * scale + 0.01:.2f}"
    return path


def _encode_thumbnail(path: Path, limit: int) -> str:
    """Encode a thumbnail as base64, downscaled until it takes at most `limit` bytes."""
    data = path.read_bytes()
    if len(data) > limit:
        image = Image.open(io.BytesIO(data))
        while len(data) > limit:
            side = int(max(image.size) * min(0.9, (limit / len(data)) ** 0.5))
            image.thumbnail((side, side))
            data = encode_jpeg(np.asarray(image), quality=65)
    return base64.b64encode(data).decode()
