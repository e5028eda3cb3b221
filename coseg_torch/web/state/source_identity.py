"""Records the content that labels were made on, so that they never apply to another file with the same name.

A label target is a video, or one photo of a collection. When its content is replaced, its rows are set aside under a
name that no input has, so that `coseg run --labels` cannot misapply them either.
"""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from coseg_torch.annotations import Label, RejectedRow
from coseg_torch.annotations.csv_writer import label_to_cells
from coseg_torch.annotations.frame_lookup import EXACT_NAME_PREFIX
from coseg_torch.media.source import hash_file
from coseg_torch.web.state.inputs import InputListing, VersionedSource, list_source_files, stat_file

_REPLACED_SUFFIX = re.compile(r" \(replaced( \d+)?\)$")
_MAX_ROWS_IN_NOTICE = 3


class ContentSignature(NamedTuple):
    """`size` and `modified_ns` are cheap to read, and avoid most hashing."""

    size: int
    modified_ns: int
    fingerprint: str


Signatures = Mapping[str, ContentSignature]  # by target name


@dataclass(frozen=True)
class LabelTarget:
    name: str
    video: VersionedSource
    photo_index: int | None = None

    @cached_property
    def _photo_path(self) -> Path | None:
        return None if self.photo_index is None else self.video.photos[self.photo_index][1]

    @cached_property
    def _size_and_time(self) -> tuple[int, int]:
        paths = [self._photo_path] if self._photo_path else list_source_files(self.video.source)
        stats = list(filter(None, map(stat_file, paths)))
        return sum(stat.size for stat in stats), sum(stat.modified_ns for stat in stats)

    @cached_property
    def signature(self) -> ContentSignature:
        fingerprint = hash_file(self._photo_path) if self._photo_path else self.video.fingerprint
        return ContentSignature(*self._size_and_time, fingerprint)

    def matches_signature(self, signature: ContentSignature) -> bool:
        if self._size_and_time[0] != signature.size:
            return False
        is_untouched = signature.size > 0 and self._size_and_time == signature[:2]
        return is_untouched or self.signature.fingerprint == signature.fingerprint


class LabelTargets:
    """The label targets of one listing, and their rows in the label file at `labels_path`."""

    def __init__(self, listing: InputListing, photos: bool, labels_path: Path) -> None:
        self.listing, self._labels_path, self._column = listing, labels_path, "frame" if photos else "video"
        self.by_name = {
            name: LabelTarget(name, video, photo_index)
            for video in listing.videos.values()
            for photo_index, name in (enumerate(name for name, _ in video.photos) if photos else [(None, video.name)])
        }

    def get_label_targets(self, label: Label) -> list[str]:
        photos = self.listing.videos[label.video].photos
        return [photos[frame][0] for frame in label.frames] if photos else [label.video]

    def get_row_target(self, row: RejectedRow) -> str:
        return row.cells.get(self._column, "").removeprefix(EXACT_NAME_PREFIX)

    def labels_to_rows(self, labels: Iterable[Label]) -> list[RejectedRow]:
        """Photos are identified by name, since adding one changes the indices of others."""
        return [
            self.retarget_row(RejectedRow("", "", label_to_cells(label, self._labels_path)), name)
            for label in labels
            for name in self.get_label_targets(label)
        ]

    def retarget_row(self, row: RejectedRow, name: str) -> RejectedRow:
        if self._column == "video":
            return replace(row, cells=row.cells | {"video": EXACT_NAME_PREFIX + name})
        cells = {"frame": name if name[0].isalnum() else EXACT_NAME_PREFIX + name}  # never a spreadsheet formula
        if name in self.by_name:
            cells["video"] = EXACT_NAME_PREFIX + self.by_name[name].video.name
        return replace(row, cells=row.cells | cells)

    def update_signatures(self, known: Signatures, labels: Iterable[Label], rows: Iterable[RejectedRow]) -> Signatures:
        """Return the `known` signatures of targets with labels or rows, and those of newly labeled targets."""
        labeled = {name for label in labels for name in self.get_label_targets(label)}
        retained = {name: known[name] for name in labeled | set(map(self.get_row_target, rows)) if name in known}
        return retained | {name: self.by_name[name].signature for name in labeled - retained.keys()}

    def plan_renames(self, signatures: Signatures) -> dict[str, str]:
        """Return new names for the rows of replaced targets, and the original names for restored targets."""
        renames = {}
        for name, signature in signatures.items():
            original = self.by_name.get(_REPLACED_SUFFIX.sub("", name))
            if name in self.by_name and not self.by_name[name].matches_signature(signature):
                names = (f"{name} (replaced{f' {number}' * (number > 1)})" for number in itertools.count(1))
                renames[name] = next(new for new in names if new not in signatures and new not in self.by_name)
            elif name not in self.by_name and original and original.matches_signature(signature):
                renames[name] = original.name
        return renames

    def build_notices(self, rows: Sequence[RejectedRow], signatures: Signatures) -> list[dict[str, Any]]:
        """Return one notice for each missing target, naming any input with its content, and one for invalid rows."""
        missing, errors = Counter[str](), []
        for row in rows:
            name = self.get_row_target(row)
            if name and name not in self.by_name and (name in signatures or "frame" in row.cells):
                missing[name] += 1
            else:
                errors.append(f"{Path(row.origin).name}: {row.cause}")
        notices = [self._describe_missing(name, count, signatures.get(name)) for name, count in missing.items()]
        if errors:
            listed, omitted_count = "; ".join(errors[:_MAX_ROWS_IN_NOTICE]), len(errors) - _MAX_ROWS_IN_NOTICE
            omitted = f"; and {omitted_count} more" * (omitted_count > 0)
            notices.append({"text": f"Set aside until the file is corrected: {listed}{omitted}."})
        return notices

    def _describe_missing(self, name: str, row_count: int, signature: ContentSignature | None) -> dict[str, Any]:
        targets = self.by_name.values()
        new_name = next((target.name for target in targets if signature and target.matches_signature(signature)), None)
        original = _REPLACED_SUFFIX.sub("", name)
        cause = "was replaced" if original != name else "is not among the inputs"
        cause = f"is now called {new_name}" if new_name else cause
        text = f"{original} {cause}, so its {f'{row_count} labels are' if row_count > 1 else 'label is'} set aside."
        return {"text": text, "missing": name, "target": new_name or (original if original in self.by_name else "")}
