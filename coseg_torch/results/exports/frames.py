"""The frames of an export: a result's rows with the user's labels, rejections and category names applied."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from coseg_torch.annotations import Label
from coseg_torch.errors import InputError
from coseg_torch.media.source import Size
from coseg_torch.results.exports.user_labels import UserLabel, UserLabels
from coseg_torch.results.records import ObjectResult, compute_box_iou, measure_objects
from coseg_torch.results.result import FrameResult, VideoResult

_DEFAULT_FPS = 25  # for frames without timestamps
_MAX_REJECTION_GAP_SECONDS = 1.5  # two rejections this close in one shot also reject the frames between them
_MIN_PROMPT_BOX_IOU = 0.5  # of a box label and an object, for the result to agree with the label


@dataclass(slots=True, eq=False)
class ExportFrame:
    video: str
    frame: int
    stem: str
    size: Size
    seconds: float
    shot: int  # each photo is a shot of its own
    record: FrameResult | None  # None if the run did not analyze the frame, and the user has drawn a mask on it
    objects: tuple[ObjectResult, ...]  # under their current category names
    layers: tuple[tuple[Label, np.ndarray], ...] = ()  # pending mask labels, each with a table to `objects`' values
    has_user_mask: bool = False  # accepted, edited, corrected or erased by the user
    is_rejected: bool = False
    is_contradicted: bool = False  # a pending label disagrees with the result, and only a run can resolve that
    absent_label_length: int = 0  # in frames, if every category is labeled absent
    split: str = "all"  # or "train" or "val"

    @property
    def score(self) -> float:
        return min((item.score for item in self.objects), default=0.0)

    @property
    def probability(self) -> float:
        return self.record.probability if self.record else 0.0

    @property
    def item_name(self) -> str:
        return f"{self.video}/{self.stem}"

    def read_values(self) -> np.ndarray:
        """Read each object's `value`, 0 elsewhere, as uint8 [H, W]."""
        if not (self.record and self.record.present):
            values = np.zeros(self.size[::-1], np.uint8)
        else:
            values = self.record.values
            if removed := {item.value for item in self.record.objects} - {item.value for item in self.objects}:
                values = np.where(np.isin(values, list(removed)), 0, values)
        for label, table in self.layers:
            layer = table[label.read_mask()]
            values = np.where(layer, layer, values)
        return values


def load_frames(video: VideoResult, labels: UserLabels) -> list[ExportFrame]:
    """List a video's analyzed frames, and any other frame on which the user has drawn a mask, in order."""
    video_labels = [
        label for label in labels.by_video.get(video.name, ()) if label.summary.category in labels.categories
    ]
    records: dict[int, FrameResult | None] = {record.frame: record for record in video}
    if video.fps is not None:  # an image directory's other stems are not recorded
        for summary, pending, _ in video_labels:
            if pending and summary.present and summary.area:
                records.setdefault(summary.start, None)
    indices = sorted(records)
    frames = [_create_frame(video, index, records[index], labels) for index in indices]
    labels_by_position = defaultdict[int, list[UserLabel]](list)
    for label in [*video_labels, *_interpolate_rejections(video_labels, frames, indices)]:
        for position in range(bisect_left(indices, label.summary.start), bisect_left(indices, label.summary.stop)):
            labels_by_position[position].append(label)
    last_track = max((item.track for frame in frames for item in frame.objects), default=0)
    for position, frame_labels in labels_by_position.items():
        if not frames[position].has_user_mask:  # a corrected file overrides every label
            _apply_labels(frames[position], frame_labels, labels.categories, last_track)
    return frames


def _create_frame(video: VideoResult, index: int, record: FrameResult | None, labels: UserLabels) -> ExportFrame:
    shot = index if video.unordered else bisect_right(video.cuts, index)
    seconds = record.time if record and record.time is not None else index / (video.fps or _DEFAULT_FPS)
    if record is None:
        return ExportFrame(video.name, index, f"{index:05}", video.size, seconds, shot, None, ())
    objects = tuple(
        item._replace(category=name) for item in record.objects if (name := labels.category_names.get(item.category))
    )
    return ExportFrame(
        video.name, index, record.stem, record.size, seconds, shot, record, objects, has_user_mask=record.corrected
    )


def _interpolate_rejections(
    labels: Sequence[UserLabel], frames: Sequence[ExportFrame], indices: Sequence[int]
) -> list[UserLabel]:
    """Reject the frames between nearby rejected masks, which is how the review page rejects a track."""
    rejections = [label for label in labels if label.summary.area and label.summary.rejects_frame]
    rejections.sort(key=lambda label: (label.summary.category, label.summary.start))
    between = []
    for first, second in pairwise(rejections):
        start, stop = (max(0, bisect_right(indices, label.summary.start) - 1) for label in (first, second))
        is_near = frames[stop].seconds - frames[start].seconds <= _MAX_REJECTION_GAP_SECONDS
        if is_near and frames[start].shot == frames[stop].shot and first.summary.category == second.summary.category:
            summaries = (replace(first.summary, start=index, stop=index + 1) for index in indices[start + 1 : stop])
            between += [UserLabel(summary, None, max(first.priority, second.priority)) for summary in summaries]
    return between


def _apply_labels(frame: ExportFrame, labels: Sequence[UserLabel], categories: Sequence[str], last_track: int) -> None:
    absent_lengths, masks, rejected, was_present = [], [], set(), bool(frame.objects)
    for category in categories:
        candidates = [label for label in labels if label.summary.category == category]
        top_priority = max((label.priority for label in candidates), default=0)
        applied = [label for label in candidates if label.priority == top_priority]
        positive = [label for label in applied if label.summary.present]
        negative = [label for label in applied if label.summary.rejects_frame]
        absent = [label for label in applied if not label.summary.present and not label.summary.prompt]
        objects = [item for item in frame.objects if item.category == category]
        is_removed = False
        if mask := next((label for label in positive if label.summary.area), None):
            frame.has_user_mask |= len(mask.summary.frames) == 1
            masks += [(category, mask.pending, objects)] if mask.pending else []
            is_removed = mask.pending is not None
        elif any(label.summary.area for label in negative):
            rejected.add(category)
            is_removed = True
        elif negative and not any(label.summary.prompt for label in positive):
            rejected.add(category)
            is_removed = any(label.pending for label in negative)
        elif absent:
            absent_lengths.append(min(len(label.summary.frames) for label in absent))
            is_removed = True
        else:
            pending = [label.pending for label in applied if label.pending]
            frame.is_contradicted |= not all(_agrees_with_objects(label, objects) for label in pending)
        if is_removed:
            frame.objects = tuple(item for item in frame.objects if item.category != category)
    for category, label, replaced in masks:
        _add_mask_label(frame, label, category, replaced, last_track)
    if len(absent_lengths) == len(categories):
        frame.absent_label_length = min(absent_lengths)
        frame.has_user_mask = was_present and frame.absent_label_length == 1
    if frame.has_user_mask:
        frame.objects = tuple(item for item in frame.objects if item.category not in rejected)
    frame.is_rejected = bool(rejected) and not frame.has_user_mask


def _agrees_with_objects(label: Label, objects: Sequence[ObjectResult]) -> bool:
    """Whether the label hits one of `objects` exactly if it is a present label. Boxes stand in for the masks."""
    boxes = [item.box for item in objects]
    if label.box:
        x, y, width, height = (max(1, round(number)) for number in label.box)
        boxes = [box for box in boxes if compute_box_iou(box, (x, y, width, height)) >= _MIN_PROMPT_BOX_IOU]
    elif click := label.click:
        boxes = [box for box in boxes if all(0 <= click[axis] - box[axis] < box[axis + 2] for axis in (0, 1))]
    return bool(boxes) == label.present


def _add_mask_label(
    frame: ExportFrame, label: Label, category: str, replaced: Sequence[ObjectResult], last_track: int
) -> None:
    """Draw a mask label over the frame's objects. An instance keeps the track of the object that had its value."""
    used = {item.value for item in (*frame.objects, *(frame.record.objects if frame.record else ()))}
    unused = [value for value in range(255, 0, -1) if value not in used]
    shapes, table = measure_objects(label.read_mask())[0], np.zeros(256, np.uint8)
    if len(shapes) > len(unused):
        raise InputError(f"{label.origin}: frame {frame.frame} of {frame.video} would have more than 255 objects")
    tracks = {item.value: item.track for item in replaced}
    if len(shapes) == len(replaced) == 1:
        tracks = dict.fromkeys(shapes, replaced[0].track)
    for (label_value, shape), value in zip(shapes.items(), unused, strict=False):
        table[label_value] = value
        frame.objects += (
            ObjectResult(value, category, tracks.get(label_value, last_track + label_value), 1.0, *shape),
        )
    frame.layers += ((label, table),)
    visible = measure_objects(frame.read_values())[0]  # the label may cover other categories' objects
    frame.objects = tuple(
        item._replace(area=visible[item.value][0], box=visible[item.value][1])
        for item in frame.objects
        if item.value in visible
    )
