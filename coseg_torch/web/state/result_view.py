"""The output directory's result, restricted to the videos on the page."""

import bisect
import hashlib
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

from coseg_torch.annotations import Label
from coseg_torch.errors import InputError
from coseg_torch.results import FrameResult, Result, Suggestion, VideoResult, suggest
from coseg_torch.results.files import RUN_FILE
from coseg_torch.results.run_info import LabelSummary
from coseg_torch.web.state.inputs import InputListing, VersionedSource, stat_file
from coseg_torch.web.state.tracks import Track, split_tracks

_PRESENCE_BIN_COUNT = 80  # of the bar under a video's name
_SUGGESTION_COUNT = 6


class ResultView:
    """Categories have the result's names. A video has masks only if its content is the one that was analyzed."""

    def __init__(self, listing: InputListing, output_directory: Path | None = None) -> None:
        self.listing = listing
        self.file_stat = stat_file(output_directory / RUN_FILE) if output_directory else None
        self.result: Result | None = None
        self.id: str | None = None
        self.error: str | None = None
        self.suggestions: list[Suggestion] = []
        self.presence: dict[str, dict[str, list[float]]] = {}  # video -> category -> fraction of frames in each bin
        self.summary = ""
        self._videos: dict[VersionedSource, VideoResult] = {}
        self.list_tracks = lru_cache(8)(self._list_tracks)
        try:
            if output_directory and self.file_stat:
                self._index_result(Result.load(output_directory))
        except (InputError, OSError) as error:
            self.error = str(error)

    @property
    def categories(self) -> list[str]:
        return list(self.result.categories) if self.result else []

    @property
    def queries(self) -> dict[str, str]:
        """The run's `find`: the search text of each category that had one."""
        return dict(self.result.info.settings.get("find") or {}) if self.result else {}

    @property
    def has_instances(self) -> bool:
        return self.result is not None and self.result.info.instances

    @cached_property
    def run_labels(self) -> set[LabelSummary]:
        return set(self.result.info.marks if self.result else ())

    @property
    def covers_listing(self) -> bool:
        """Whether the result has exactly the listing's videos, apart from those that the run could not read."""
        if self.result is None or len(self._videos) != len(self.result.videos):
            return False
        skipped = {item.path for item in self.result.info.skipped}
        return all(video in self._videos or str(video.source.path) in skipped for video in self.listing.videos.values())

    def get_video(self, video: VersionedSource) -> VideoResult | None:
        return self._videos.get(video)

    def get_record(self, video: VersionedSource, frame_index: int) -> FrameResult | None:
        return records.at(frame_index) if (records := self.get_video(video)) else None

    def get_shot(self, video: VersionedSource, frame_index: int) -> range:
        """Return the frame indices of the result's shot around `frame_index`; empty for photos or without a result."""
        if video.photos or not (records := self.get_video(video)):
            return range(0)
        bounds = [0, *records.cuts, max(records[-1].frame, frame_index) + 1]
        shot_index = bisect.bisect_right(records.cuts, frame_index)
        return range(bounds[shot_index], bounds[shot_index + 1])

    def compute_suggestions(self, labels: Sequence[Label]) -> None:
        """Called once for each result, so that the list is stable while the user works through it."""
        names = {video.name for video in self._videos}
        suggestions = suggest(self.result, _SUGGESTION_COUNT, labels) if self.result else []
        self.suggestions = [item for item in suggestions if item.video in names]

    def iter_labels(self) -> Iterator[Label]:
        """Yield the run's labels on the unchanged videos. Corrections stay in their files."""
        names = {video.name for video in self._videos}
        return (label for label in (self.result.read_labels() if self.result else ()) if label.video in names)

    def _index_result(self, result: Result) -> None:
        self._videos = {
            video: result.videos[name]
            for name, video in self.listing.videos.items()
            if name in result.videos and result.videos[name].fingerprint == video.fingerprint
        }
        if not self._videos and not result.videos.keys() & self.listing.videos.keys():
            self.error = f"{result.directory} holds a result for other inputs, which a run will replace."
            return
        totals = {category: [0, 0] for category in result.categories}  # frame count and video count
        for video, records in self._videos.items():
            frame_categories = [{item.category for item in record.objects} for record in records]
            self.presence[video.name] = {}
            for category, total in totals.items():
                flags = np.array([category in names for names in frame_categories])
                bins = np.array_split(flags, len(flags) if video.photos else min(len(flags), _PRESENCE_BIN_COUNT))
                self.presence[video.name][category] = [round(float(part.mean()), 2) for part in bins]
                total[:] = total[0] + int(flags.sum()), total[1] + bool(flags.any())
        self.summary = _format_summary(result, totals)
        self.result, self.id = result, hashlib.sha256((result.directory / RUN_FILE).read_bytes()).hexdigest()[:16]

    def _list_tracks(self, categories: tuple[str, ...]) -> list[Track]:
        """Return the tracks of the result's `categories`, lowest score first."""
        tracks = [
            track for video, records in self._videos.items() for track in split_tracks(video, records, categories)
        ]
        return sorted(tracks, key=lambda track: track.score)


def read_category_mask(record: FrameResult, categories: Collection[str]) -> np.ndarray:
    """Return the uint8 [H, W] mask of the objects of `categories`."""
    table = np.zeros(256, np.uint8)
    for item in record.objects:
        table[item.value] = item.value * (item.category in categories)
    return table[record.values] if table.any() else np.zeros(record.size[::-1], np.uint8)


def _format_summary(result: Result, totals: dict[str, list[int]]) -> str:
    unit, several = "photos" if result.photos else "frames", len(result.videos) > 1
    parts = [
        f"{category} in {frames:,} of {len(result):,} {unit}" + f" ({videos} of {len(result.videos)} videos)" * several
        for category, (frames, videos) in totals.items()
    ]
    info = result.info
    is_guess = info.command != "apply" and not info.settings.get("find") and not any(one.present for one in info.marks)
    explanation = " Without a word or a present label, the run guessed the object." * is_guess
    return f"Found {', '.join(parts)}.{explanation}"
