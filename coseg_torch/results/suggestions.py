"""Active learning: selects the frames whose labels should correct the most errors.

Errors affect whole shots, and the shots of one video tend to share them. Frames are therefore grouped into spans, each
a run of the same categories within one shot. A span's utility is the expected number of frames that its label fixes.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from coseg_torch.annotations import Label
from coseg_torch.results.result import FrameResult, Result, VideoResult
from coseg_torch.results.run_info import LabelSummary

_MIN_UNCERTAINTY = 0.02  # a floor, so that among confident spans the long ones rank first
_WRONG_OBJECT_RATE = 0.3  # fraction of poor masks that cover the wrong object, which a label fixes
_MID_SHOT_CHANGE_WEIGHT = 2.0  # in frames; presence rarely changes without a cut
_MAX_CHANGE_UNCERTAINTY = 0.2  # cap on the uncertainty that this weight multiplies
_TRANSFER_RATE = 0.3  # fraction of the errors in a video's similar spans that one label also fixes
# Factors on a span's utility after a nearby label, existing or suggested.
_SAME_SPAN_DISCOUNT = 0.1
_SAME_SHOT_DISCOUNT = 0.3
_SAME_VIDEO_DISCOUNT = 0.6
_SAME_CATEGORY_DISCOUNT = 0.8  # makes several categories alternate


class _FrameKey(NamedTuple):
    video: str
    frame: int


class Suggestion(_FrameKey):
    """A (video, frame) to label."""

    category: str  # the category to label
    present: bool  # the result's prediction for it
    question: str | None  # set where the labels are ambiguous, and a click is required

    def __new__(
        cls, video: str, frame: int, category: str = "", present: bool = False, question: str | None = None
    ) -> Self:
        self = super().__new__(cls, video, frame)
        self.category, self.present, self.question = category, present, question
        return self


@dataclass
class _Span:
    suggestion: Suggestion
    shot: int
    utility: float

    def compute_discount(self, other: "_Span") -> float:
        """Return the fraction of this span's utility that remains once `other` is labeled."""
        proximity = _SAME_SHOT_DISCOUNT if other.shot == self.shot else _SAME_VIDEO_DISCOUNT
        same_category = _SAME_CATEGORY_DISCOUNT if other.suggestion.category == self.suggestion.category else 1
        return same_category * (proximity if other.suggestion.video == self.suggestion.video else 1)


def suggest(result: Result, count: int, labels: Iterable[Label] | None = None) -> list[Suggestion]:
    """Select frames to label.

    Args:
        result: The result to improve.
        count: The maximum number of suggestions.
        labels: The current resolved labels; by default, the run's.

    Returns:
        The run's unanswered questions, followed by other frames in order of decreasing utility.
    """
    marks = result.info.marks if labels is None else [LabelSummary.from_label(label) for label in labels]
    answered = {
        summary.category for summary in set(marks) - set(result.info.marks) if summary.present and summary.prompt
    }
    questions = [
        Suggestion(item.video, item.frame, item.category, True, item.text)
        for item in result.info.questions
        if item.category not in answered and item.video in result.videos
    ]
    by_video = defaultdict[str, list[LabelSummary]](list)
    for summary in [
        *marks,
        *(LabelSummary(item.video, item.frame, item.frame + 1, item.category, True) for item in questions),
    ]:
        by_video[summary.video].append(summary)
    spans = [
        span for name, video in result.videos.items() for span in _iter_spans(video, result.categories, by_video[name])
    ]
    heap, selected = [(-span.utility, span_index, 0) for span_index, span in enumerate(spans)], list[_Span]()
    heapq.heapify(heap)
    while heap and len(questions) + len(selected) < count:  # lazy greedy selection: utility only decreases
        cost, span_index, applied_count = heapq.heappop(heap)
        if applied_count < len(selected):
            discount = float(np.prod([spans[span_index].compute_discount(other) for other in selected[applied_count:]]))
            heapq.heappush(heap, (cost * discount, span_index, len(selected)))
        else:
            selected.append(spans[span_index])
    return [*questions, *(span.suggestion for span in selected)][:count]


def _compute_uncertainty(record: FrameResult) -> float:
    """Estimate the probability that a label would change the frame's predicted categories."""
    if not record.present:
        return record.probability
    return 1 - record.probability + _WRONG_OBJECT_RATE * max(0, record.probability - record.score)


def _iter_spans(video: VideoResult, categories: list[str], marks: list[LabelSummary]) -> Iterator[_Span]:
    """Yield each span that has an unlabeled frame, represented by an uncertain frame near its middle."""
    records = list(video)
    frames = np.array([record.frame for record in records])
    uncertainty = np.array([_compute_uncertainty(record) for record in records])
    corrected = np.array([record.corrected for record in records])
    worst_first = (sorted(record.objects, key=lambda item: item.score) for record in records)
    frame_categories = [list(dict.fromkeys(item.category for item in objects)) for objects in worst_first]
    uncertainty, category_counts = (
        np.maximum(uncertainty, _MIN_UNCERTAINTY),
        Counter(name for names in frame_categories for name in names),
    )
    shots = np.arange(len(frames)) if video.unordered else np.digitize(frames, video.cuts)
    is_labeled = {name: corrected.copy() for name in categories}
    for summary in marks:
        for name in is_labeled if len(categories) == 1 else is_labeled.keys() & {summary.category}:
            is_labeled[name][slice(*np.searchsorted(frames, (summary.start, summary.stop)))] = True
    labeled_shots = {name: set(shots[flags].tolist()) for name, flags in is_labeled.items()}
    edges = (
        n
        for n in range(1, len(frames))
        if shots[n] != shots[n - 1] or set(frame_categories[n]) != set(frame_categories[n - 1])
    )
    spans, group_utility = [], defaultdict[tuple[str, bool], float](float)
    for start, end in pairwise([0, *edges, len(frames)]):
        middle_categories, shot = frame_categories[(start + end) // 2], int(shots[start])
        category = (
            middle_categories[0]
            if middle_categories
            else max(categories, key=lambda name: (category_counts[name], -len(labeled_shots[name])))
        )
        if not (is_unlabeled := ~is_labeled[category][start:end]).any():
            continue
        changes = int(start > 0 and shots[start - 1] == shot) + int(end < len(frames) and shots[end] == shot)
        utility = uncertainty[start:end][is_unlabeled].sum() + _MID_SHOT_CHANGE_WEIGHT * changes * min(
            uncertainty[start:end].mean(), _MAX_CHANGE_UNCERTAINTY
        )
        utility *= (
            _SAME_SPAN_DISCOUNT
            if not is_unlabeled.all()
            else _SAME_SHOT_DISCOUNT
            if shot in labeled_shots[category]
            else 1
        )
        utility *= _SAME_VIDEO_DISCOUNT if labeled_shots[category] else 1
        centrality = np.sin(np.pi * (np.arange(end - start) + 0.5) / (end - start))  # end frames are ambiguous
        frame = int(frames[start + np.argmax(uncertainty[start:end] * centrality * is_unlabeled)])
        spans.append(_Span(Suggestion(video.name, frame, category, bool(middle_categories)), shot, float(utility)))
        group_utility[category, bool(middle_categories)] += utility
    for span in spans:  # the bonus is capped by the span's own utility, so a confident span never represents its group
        span.utility += min(
            span.utility,
            _TRANSFER_RATE * (group_utility[span.suggestion.category, span.suggestion.present] - span.utility),
        )
        yield span
