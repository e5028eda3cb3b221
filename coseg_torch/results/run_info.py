"""The data that a run passes to the writer: detections, questions and run metadata."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np

from coseg_torch.annotations.label import DEFAULT_CATEGORY, Label
from coseg_torch.media.source import SkippedFile
from coseg_torch.results.files import encode_rle

_SUMMARY_KEYS = ("video", "start", "stop", "category", "present", "place")  # LabelSummary's fields in run.json


@dataclass(frozen=True)
class Detection:
    """One object in one frame. The writer measures its area and box from the mask."""

    value: int  # in that frame's mask, 1 to 255
    category: str
    track: int  # identifies the object across its video
    score: float  # estimated mask quality, in [0, 1]


@dataclass(frozen=True)
class Question:
    """A request for a click in this frame, to resolve ambiguous labels."""

    category: str
    video: str
    frame: int
    text: str


@dataclass(frozen=True)
class LabelSummary:
    """The part of a label that a result stores, to detect later changes."""

    video: str
    start: int
    stop: int  # exclusive
    category: str
    present: bool
    prompt: str = ""  # "click X Y", "box X Y W H" or "mask AREA CRC"; empty for a frame-level label

    @classmethod
    def from_label(cls, label: Label) -> "LabelSummary":
        """Summarize a resolved label."""
        if label not in _SUMMARY_CACHE:
            frames = label.frames
            _SUMMARY_CACHE[label] = cls(
                label.video, frames.start, frames.stop, label.category, label.present, _summarize_prompt(label)
            )
        return _SUMMARY_CACHE[label]

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> "LabelSummary":
        return cls(*(entry[key] for key in _SUMMARY_KEYS))

    def to_json(self) -> dict[str, Any]:
        return dict(zip(_SUMMARY_KEYS, vars(self).values(), strict=True))

    @property
    def frames(self) -> range:
        return range(self.start, self.stop)

    @property
    def area(self) -> int | None:
        """The area of the label's mask in pixels, or None if it has no mask."""
        return int(self.prompt.split()[1]) if self.prompt.startswith("mask") else None

    @property
    def is_rejection(self) -> bool:
        """Whether this is a negative prompt, which does not say whether the frame contains the category."""
        return not self.present and bool(self.prompt)

    @property
    def rejects_frame(self) -> bool:
        """Whether it is a negative prompt on one frame. One on a range marks a distractor instead, such as a logo."""
        return self.is_rejection and len(self.frames) == 1


_SUMMARY_CACHE: WeakKeyDictionary[Label, LabelSummary] = WeakKeyDictionary()  # so that a label's mask is read once


def _summarize_prompt(label: Label) -> str:
    if label.mask is not None:
        values = np.ascontiguousarray(label.read_mask())
        return f"mask {np.count_nonzero(values)} {zlib.crc32(values.data):08x}"
    numbers = " ".join(f"{number:.1f}" for number in label.box or label.click or ())
    return numbers and f"{'box' if label.box else 'click'} {numbers}"


@dataclass
class RunInfo:
    """Metadata of a run. The fields are keys of run.json."""

    command: str  # "run", "apply" or "photos"
    summary: str  # one sentence: how the object was chosen
    settings: dict[str, Any] = field(default_factory=dict)
    labels: dict[str, dict[int, bool]] = field(default_factory=dict)  # video -> frame -> any category present
    timings: dict[str, float] = field(default_factory=dict)  # stage -> seconds
    skipped: list[SkippedFile] = field(default_factory=list)
    categories: list[str] = field(default_factory=lambda: [DEFAULT_CATEGORY])  # numbered from 1, in this order
    instances: bool = False
    questions: list[Question] = field(default_factory=list)
    marks: list[LabelSummary] = field(default_factory=list)  # every label
    rejected_masks: dict[str, dict[str, Any]] = field(default_factory=dict)  # LabelSummary.prompt -> COCO RLE

    def __post_init__(self) -> None:
        self.marks = self.marks or [
            LabelSummary(video, int(frame), int(frame) + 1, category, bool(present))
            for video, frames in self.labels.items()
            for frame, present in frames.items()
            for category in self.categories[:1]
        ]

    @classmethod
    def from_json(cls, run: dict[str, Any]) -> Self:
        """Build from the content of run.json."""
        labels = {name: {int(index): on for index, on in frames.items()} for name, frames in run["labels"].items()}
        skipped = [SkippedFile(item["path"], item["cause"]) for item in run["skipped"]]
        return cls(
            **{key: run[key] for key in ("command", "summary", "settings", "timings", "categories", "instances")},
            labels=labels,
            skipped=skipped,
            questions=[Question(**item) for item in run["questions"]],
            marks=[LabelSummary.from_json(item) for item in run["marks"]],
            rejected_masks=run.get("rejected_masks", {}),
        )

    def record_labels(self, labels: Iterable[Label]) -> Self:
        """Fill `labels`, `marks` and `rejected_masks` from the run's resolved labels."""
        labels = list(labels)
        self.rejected_masks = {
            LabelSummary.from_label(label).prompt: encode_rle(label.read_mask() != 0)
            for label in labels
            if label.mask is not None and not label.present
        }
        self.marks, self.labels = [LabelSummary.from_label(label) for label in labels], {}
        for summary in sorted(self.marks, key=lambda summary: summary.present):
            if not summary.is_rejection:
                self.labels.setdefault(summary.video, {}).update(dict.fromkeys(summary.frames, summary.present))
        return self
