"""Scores a result against a directory of ground-truth masks: overall, by category and by track."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

import numpy as np

from coseg_torch.errors import InputError
from coseg_torch.results.evaluation.metrics import Score
from coseg_torch.results.files import read_values
from coseg_torch.results.result import FrameResult, Result


@dataclass(frozen=True)
class Scores:
    videos: dict[str, Score]  # those with truth; all categories as one object
    overall: Score  # measures are means over the videos; counts are sums
    categories: dict[str, Score] = field(default_factory=dict)  # like `overall`, for those with truth of their own
    track_j: float | None = None  # with instances: the mean J of each true instance and the one track matched to it


def evaluate(result: Result, truth: str | Path) -> Scores:
    """Score a result against ground truth.

    Args:
        result: The result to score.
        truth: A directory of <video>/<stem>.png or <category>/<video>/<stem>.png, at each frame's size. Non-zero is
            object, and each value an instance. Frames without a file are not scored.
    """
    truth = Path(truth)
    if not truth.is_dir():
        raise InputError(f"{truth}: no such directory")
    directories = {None: truth} | {name: truth / name for name in result.categories if (truth / name).is_dir()}
    video_scores, category_scores = defaultdict[str, list[Score]](list), defaultdict[tuple[str, str], list[Score]](list)
    tracks = defaultdict[tuple[object, ...], _TrackOverlaps](_TrackOverlaps)
    for record in result:
        paths = {name: directory / record.video / f"{record.stem}.png" for name, directory in directories.items()}
        if not (truth_ids := {name: _read_truth(path, record) for name, path in paths.items() if path.is_file()}):
            continue
        values = record.values
        predicted_ids = {name: _get_track_ids(record, values, name) for name in truth_ids}
        video_scores[record.video].append(
            Score.from_masks(np.any([*predicted_ids.values()], 0), np.any([*truth_ids.values()], 0))
        )
        for name in truth_ids:
            if name is not None:
                category_scores[name, record.video].append(
                    Score.from_masks(predicted_ids[name] != 0, truth_ids[name] != 0)
                )
            if result.info.instances and (name is not None or len(truth_ids) == 1):
                tracks[name, record.video, result.photos and record.frame].add_frame(
                    truth_ids[name], predicted_ids[name]
                )
    if not video_scores:
        first = next(iter(result))
        raise InputError(f"{truth}: contains no truth for this result, such as {first.video}/{first.stem}.png")
    videos = {name: Score.compute_mean(scores) for name, scores in video_scores.items()}
    by_category = {
        name: [Score.compute_mean(category_scores[key]) for key in category_scores if key[0] == name]
        for name in result.categories
    }
    categories = {name: Score.compute_mean(scores) for name, scores in by_category.items() if scores}
    overlaps = [overlap for accumulator in tracks.values() for overlap in accumulator.match_tracks()]
    return Scores(videos, Score.compute_mean(list(videos.values())), categories, fmean(overlaps) if overlaps else None)


def _read_truth(path: Path, record: FrameResult) -> np.ndarray:
    values = read_values(path)
    if values.shape != record.size[::-1]:
        raise InputError("{}: is {}×{}, but the frame is {}×{}".format(path, *values.shape[::-1], *record.size))
    return values


def _get_track_ids(record: FrameResult, values: np.ndarray, category: str | None) -> np.ndarray:
    """Return track ID + 1 at the pixels of `category` (or of any, if None) and 0 elsewhere, int32 [H, W]."""
    table = np.zeros(256, np.int32)
    for item in record.objects:
        table[item.value] = item.track + 1 if category in (None, item.category) else 0
    return table[values]


class _TrackOverlaps:
    """Accumulates the IoU between one video's ground-truth instances and its predicted tracks."""

    def __init__(self) -> None:
        self._sums = defaultdict[tuple[int, int], float](float)
        self._truth_frames, self._predicted_frames = defaultdict[int, set[int]](set), defaultdict[int, set[int]](set)
        self._frame_count = 0

    def add_frame(self, truth_ids: np.ndarray, predicted_ids: np.ndarray) -> None:
        codes, areas = np.unique(
            (truth_ids.astype(np.int64) << 32 | predicted_ids)[(truth_ids | predicted_ids) != 0], return_counts=True
        )
        intersections = {divmod(code, 1 << 32): area for code, area in zip(codes.tolist(), areas.tolist(), strict=True)}
        truth_areas, predicted_areas = Counter[int](), Counter[int]()
        for (instance, track), area in intersections.items():
            truth_areas[instance] += area
            predicted_areas[track] += area
            self._truth_frames[instance].add(self._frame_count)
            self._predicted_frames[track].add(self._frame_count)
        for (instance, track), area in intersections.items():
            if instance and track:
                self._sums[instance, track] += area / (truth_areas[instance] + predicted_areas[track] - area)
        self._frame_count += 1

    def match_tracks(self) -> list[float]:
        """Return each true instance's mean J over frames with it or its track, under the best one-to-one matching."""
        from scipy.optimize import linear_sum_assignment  # deferred: importing it would slow every command

        rows = {instance: row for row, instance in enumerate(self._truth_frames.keys() - {0})}
        columns = {track: column for column, track in enumerate({track for _, track in self._sums})}
        overlaps = np.zeros((len(rows), max(len(rows), len(columns))))  # extra columns leave an instance unmatched
        for (instance, track), total in self._sums.items():
            frame_count = len(self._truth_frames[instance] | self._predicted_frames[track])
            overlaps[rows[instance], columns[track]] = total / frame_count
        return overlaps[linear_sum_assignment(overlaps, maximize=True)].tolist()
