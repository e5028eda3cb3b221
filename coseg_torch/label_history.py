"""How a run's labels and queries combine with each other, and with those that its output directory already has."""

import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from coseg_torch.annotations import Label, apply_corrections, list_categories, partition_label_file, write_labels
from coseg_torch.annotations.label import DEFAULT_CATEGORY
from coseg_torch.errors import CosegError, InputError
from coseg_torch.media import SkippedFile, Source
from coseg_torch.media.names import fold_name
from coseg_torch.results import Result
from coseg_torch.results.files import LABELS_FILE, RUN_FILE
from coseg_torch.results.run_info import LabelSummary


@dataclass(frozen=True)
class LabelHistory:
    """What the run that wrote an output directory was given."""

    labels: list[Label] = field(default_factory=list)
    queries: dict[str, str] = field(default_factory=dict)
    has_outside_templates: bool = False
    """It used templates that are not among its photos, which a result does not store."""

    @staticmethod
    def load(output_directory: Path) -> "LabelHistory":
        """Read the history of `output_directory`. It is empty without a readable result."""
        try:
            result = Result.load(output_directory)
            labels = result.read_labels()
        except (CosegError, OSError):
            return LabelHistory()
        has_outside_templates = result.photos and any(mark.video not in result.videos for mark in result.info.marks)
        return LabelHistory(labels, dict(result.info.settings.get("find") or {}), has_outside_templates)

    def list_current_labels(
        self, output_directory: Path, sources: Sequence[Source], skipped: Sequence[SkippedFile]
    ) -> list[Label]:
        """Return the labels on `sources` of the run and of the directory's labels.csv. The later of the two wins."""
        names, path, run_path = (
            {one.name for one in sources},
            output_directory / LABELS_FILE,
            output_directory / RUN_FILE,
        )
        labels = [label for label in self.labels if label.video in names]
        if not path.is_file() or not path.read_bytes().strip():
            return labels
        reviewed = partition_label_file(sources, skipped, path)[0]
        is_run_later = run_path.is_file() and run_path.stat().st_mtime > path.stat().st_mtime
        return merge_labels(reviewed, labels) if is_run_later else merge_labels(labels, reviewed)

    def list_dropped_labels(self, labels: Sequence[Label]) -> list[Label]:
        """Return the earlier labels that `labels` do not repeat."""
        kept: dict[tuple[object, ...], list[range]] = {}
        for label in labels:
            kept.setdefault(_get_label_key(label), []).append(label.frames)
        return [
            label
            for label in self.labels
            if not any(
                label.frames[0] in one and label.frames[-1] in one for one in kept.get(_get_label_key(label), ())
            )
        ]


def _get_label_key(label: Label) -> tuple[object, ...]:
    """Identify a label apart from its frames. A result keeps a mask's area but not its pixel values."""
    summary = LabelSummary.from_label(label)
    return label.video, label.category, label.present, summary.prompt if summary.area is None else summary.area


def _overrides_label(new: Label, old: Label) -> bool:
    """Whether `new` contradicts or repeats `old` on the frames that they share."""
    if new.has_prompt and old.has_prompt:
        if new.mask is None or old.mask is None:
            return new.mask is old.mask and (new.click, new.box) == (old.click, old.box)
        return (new.present and old.present) or _get_label_key(new) == _get_label_key(old)
    if new.has_prompt or old.has_prompt:
        prompted, plain = (new, old) if new.has_prompt else (old, new)
        return prompted.present and not plain.present
    return new.present != old.present or new.frames == old.frames


def merge_labels(earlier: Sequence[Label], later: Sequence[Label]) -> list[Label]:
    """Combine two validated lists of labels. Where they conflict on a frame, `later` wins."""
    by_target: dict[tuple[str, str], list[Label]] = {}
    for label in later:
        by_target.setdefault((label.video, label.category), []).append(label)
    merged = []
    for old in earlier:
        overlapping = (
            new
            for new in by_target.get((old.video, old.category), ())
            if new.frames.start < old.frames.stop and old.frames.start < new.frames.stop
        )
        overriding = [new for new in overlapping if _overrides_label(new, old)]
        merged += [label for label in apply_corrections([old], overriding) if label not in overriding]
    return [*merged, *later]


def align_categories(labels: Sequence[Label], category_names: Sequence[str]) -> list[Label]:
    """Give `labels` the spelling of the known `category_names`.

    Labels that name no category mean the only known one or, if absent, all of them.

    Raises:
        InputError: A present label could mean several.
    """
    spellings = {fold_name(name): name for name in category_names}
    if not spellings or DEFAULT_CATEGORY in spellings or list_categories(labels) != [DEFAULT_CATEGORY]:
        return [replace(label, category=spellings.get(fold_name(label.category), label.category)) for label in labels]
    names = list(spellings.values())
    if len(names) > 1 and (present := [label for label in labels if label.present]):
        raise InputError(f"{present[0].origin}: specify which category is present: {' or '.join(map(repr, names[:4]))}")
    return [replace(label, category=name) for label in labels for name in names]


def list_run_categories(queries: Mapping[str, str], labels: Sequence[Label]) -> list[str]:
    """List a run's categories in the order of their numbers: the described ones, then the others that have labels."""
    return list(dict.fromkeys([*queries, *(label.category for label in labels)])) or [DEFAULT_CATEGORY]


def write_label_backup(output_directory: Path, labels: Sequence[Label]) -> Path:
    """Write `labels` to the first unused labels-backup-<number>.csv in `output_directory`, and return its path."""
    candidates = (output_directory / f"labels-backup-{number}.csv" for number in itertools.count(1))
    path = next(candidate for candidate in candidates if not os.path.lexists(candidate))
    write_labels(path, labels)
    return path
