"""Collects the labels that an export must honor: those of the run, and those in the output directory's labels.csv."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from coseg_torch.annotations import Label, RejectedRow, partition_label_file
from coseg_torch.annotations.label import DEFAULT_CATEGORY
from coseg_torch.media import Frame, Source
from coseg_torch.media.image_reader import ImageSource
from coseg_torch.results.files import LABELS_FILE, RUN_FILE, get_change_time_ns
from coseg_torch.results.result import Result, VideoResult
from coseg_torch.results.run_info import LabelSummary
from coseg_torch.results.stale_notice import read_notice

_NO_PIXELS = np.zeros((1, 1, 3), np.uint8)


class UserLabel(NamedTuple):
    summary: LabelSummary  # under the category's current name
    pending: Label | None  # the label itself, if the run did not have it
    priority: int  # where labels of one frame and category differ in priority, the highest apply


@dataclass(frozen=True)
class UserLabels:
    by_video: dict[str, list[UserLabel]]
    category_names: dict[str, str | None]  # name in the result -> current name, or None if it was removed
    categories: list[str]  # the current names, in order
    is_changed: bool  # whether labels.csv was given new labels after the run
    ignored_row_count: int  # rows of labels.csv that are invalid for this result


class _RecordedVideo(Source):
    """A source without pixels, rebuilt from a result, so that labels resolve even if the video has moved."""

    def __init__(self, video: VideoResult) -> None:
        Source.__init__(self, video.name, video.path)
        self._video, self.size = video, video.size

    def iter_frames(
        self, max_pixels: int | None = None, indices: Any = None, content_box: Any = None
    ) -> Iterator[Frame]:
        for record in filter(None, map(self._video.at, indices)):
            yield Frame(record.frame, record.time, record.stem, record.size, _NO_PIXELS)

    def _iter_raw_frames(self, max_pixels: int | None, indices: Any) -> Iterator[Any]:
        return iter(())

    def count_frames(self) -> int:
        stride = int(self._video._result.info.settings.get("every", 1))
        return len(self._video.photos) or self._video[-1].frame + stride

    def get_timestamps(self) -> Sequence[float] | None:
        frames, times = zip(*((record.frame, record.time) for record in self._video), strict=True)
        return None if times[0] is None else np.interp(range(frames[-1] + 1), frames, times).tolist()

    def get_fingerprint(self) -> str:
        return self._video.fingerprint


class _RecordedPhotos(_RecordedVideo, ImageSource):
    """Lets labels name a photo by its file."""

    def __init__(self, video: VideoResult) -> None:
        super().__init__(video)
        self.is_photo_collection = True
        self.images = dict(
            (stem, path) if path.is_file() else (path.name, _NO_PIXELS) for stem, path in video.photos.items()
        )

    def find_read_error(self, index: int) -> None:
        return None


def list_recorded_sources(result: Result) -> list[Source]:
    """Rebuild a result's sources, without pixels, for resolving names and labels."""
    return [_RecordedPhotos(video) if video.photos else _RecordedVideo(video) for video in result.videos.values()]


def load_user_labels(result: Result) -> UserLabels:
    """Merge the run's labels with labels.csv. The newer of the two has priority, and only a newer file renames."""
    path = result.directory / LABELS_FILE
    file_labels, ignored_rows, is_newer = list[Label](), list[RejectedRow](), False
    if path.is_file() and path.read_bytes().strip():
        file_labels, ignored_rows = partition_label_file(list_recorded_sources(result), result.info.skipped, path)
        is_newer = path.stat().st_mtime_ns > (result.directory / RUN_FILE).stat().st_mtime_ns
    file_summaries = [LabelSummary.from_label(label) for label in file_labels]
    names: dict[str, str | None] = {name: name for name in result.categories}
    names |= _infer_renames(result.info.marks, file_summaries) if is_newer else {}
    names |= read_notice(result.directory).category_names
    categories = list(dict.fromkeys(filter(None, map(names.get, result.categories))))
    run_summaries = [
        replace(summary, category=name) for summary in result.info.marks if (name := names.get(summary.category))
    ]
    by_video, known, is_changed = defaultdict[str, list[UserLabel]](list), set(run_summaries), False
    for summary in run_summaries:
        if summary.present or summary.prompt or not is_newer:  # an absent label may have been withdrawn since
            by_video[summary.video].append(UserLabel(summary, None, priority=1))
    only_category = categories[0] if len(categories) == 1 else None
    for label, summary in zip(file_labels, file_summaries, strict=True):
        if not (is_newer or summary.is_rejection) and _is_replaced_since(result[summary.video], path):
            continue
        if summary.category not in categories:
            if only_category and (summary.category == DEFAULT_CATEGORY or not is_newer):
                summary = replace(summary, category=only_category)
            elif is_newer and summary.present and summary.area:
                categories.append(summary.category)
        is_pending = summary not in known
        is_changed |= is_pending and is_newer
        # An older file's rejections hold even where the run had other labels.
        priority = 2 if is_newer else int(summary.is_rejection)
        by_video[summary.video].append(UserLabel(summary, label if is_pending else None, priority))
    return UserLabels(by_video, names, categories, is_changed, len(ignored_rows))


def _is_replaced_since(video: VideoResult, label_path: Path) -> bool:
    """Whether the video's file changed after the labels were saved, so that they may describe other content."""
    if video.path is None or not video.path.is_file():
        return False
    return get_change_time_ns(video.path.stat()) > label_path.stat().st_mtime_ns


def _infer_renames(before: Sequence[LabelSummary], after: Sequence[LabelSummary]) -> dict[str, str]:
    """Map each category that has lost all its labels to the one that has gained at least half of the present ones."""
    gained = defaultdict[LabelSummary, list[str]](list)
    for summary in sorted(set(after) - set(before), key=lambda summary: summary.category):
        gained[replace(summary, category="")].append(summary.category)
    renames = {}
    for name in {summary.category for summary in before} - {summary.category for summary in after}:
        lost = [replace(summary, category="") for summary in before if summary.category == name and summary.present]
        votes = Counter(new_name for summary in lost for new_name in gained[summary])
        if votes and 2 * max(votes.values()) >= len(lost):
            renames[name] = votes.most_common(1)[0][0]
    return renames
