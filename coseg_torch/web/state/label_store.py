"""labels.csv, shared between the page and external editors, and the undo history."""

import hashlib
import json
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from coseg_torch.annotations import Label, RejectedRow, partition_label_file, write_labels
from coseg_torch.annotations.mask_reader import encode_mask_png
from coseg_torch.errors import InputError
from coseg_torch.media.names import fold_name
from coseg_torch.results.output_directory import OutputDirectory, back_up_file
from coseg_torch.web.state.inputs import InputListing, stat_file
from coseg_torch.web.state.label_operations import add_missing_labels, list_removed_labels, remove_contradictions
from coseg_torch.web.state.source_identity import ContentSignature, LabelTargets, Signatures

LABELS_FILE = "labels.csv"
_MAX_UNDO_STEPS = 1000


@dataclass(frozen=True, eq=False)
class LabelState:
    """Everything that undo restores."""

    labels: Sequence[Label] = ()
    rejected_rows: Sequence[RejectedRow] = ()
    categories: Sequence[str] = ()  # in the page's order, including those without labels
    queries: Mapping[str, str] = field(default_factory=dict)  # category -> search text; "" overrides the result's
    renamed: Mapping[str, str | None] = field(default_factory=dict)  # "<result id> <category>" -> current name
    signatures: Signatures = field(default_factory=dict)


@dataclass(frozen=True)
class UndoStep:
    title: str
    focus: dict[str, Any]  # the location and category that the page shows after an undo or redo
    before: LabelState
    after: LabelState
    successors: Mapping[str, str] = field(default_factory=dict)  # old -> new name of a renamed or merged category


class LabelStore:
    """The file is the source of truth: every change is saved at once, and external edits are reloaded.

    `state` is replaced and never mutated, so it can be read without the lock.
    """

    def __init__(self, output_directory: Path, listing: InputListing, photos: bool) -> None:
        self.path = output_directory / LABELS_FILE
        self._metadata_path = OutputDirectory(output_directory).private_directory / "review.json"
        self.lock, self._photos = threading.RLock(), photos
        self.undo_stack, self.redo_stack = deque[UndoStep](maxlen=_MAX_UNDO_STEPS), deque[UndoStep]()
        self.error: str | None = None  # why the file cannot be read
        self.state, self._saved_hash = LabelState(), ""  # the hash of the content that the page last saved
        self.successors: dict[str, str] = {}  # lets a page that still has a category's old name follow it
        self.known_result_id: str | None = None
        self._created_masks: set[Path] = set()  # files that only this session's labels can refer to
        self._load_metadata()
        self.targets = LabelTargets(listing, photos, self.path)
        self._load_labels()

    def sync_with_disk(self, listing: InputListing) -> None:
        """Apply changes of the file and of the inputs. One that invalidates earlier states clears the history."""
        with self.lock:
            previous, is_edited = self.targets.listing, stat_file(self.path) != self._file_stat
            if listing is previous and not is_edited:
                return
            if self._photos and self.state.labels and not is_edited:
                self._save_state(self.state)  # by name, while the indices still refer to the same photos
            self.targets = LabelTargets(listing, self._photos, self.path)
            rejected_count = len(self.state.rejected_rows)
            self._load_labels()
            removed_videos = set(previous.videos.values()) - set(listing.videos.values())
            if is_edited or rejected_count != len(self.state.rejected_rows) or removed_videos:
                self.undo_stack.clear()
                self.redo_stack.clear()
                self._created_masks.clear()

    def import_labels(self, result_id: str, result_time_ns: int, read_labels: Callable[[], Iterable[Label]]) -> None:
        """Add the labels of a run that was started elsewhere, unless the label file was saved after that run.

        Where they contradict the file's labels, those win.
        """
        with self.lock:
            is_older = self._file_stat.modified_ns > result_time_ns if self._file_stat else bool(self._saved_hash)
            if result_id == self.known_result_id or is_older or self.error:
                return
            if (labels := add_missing_labels(self.state.labels, read_labels())) != list(self.state.labels):
                self._save_state(replace(self.state, labels=labels))
                self._load_labels()
                self.undo_stack.clear()
                self.redo_stack.clear()
            self.record_result(result_id)

    def record_result(self, result_id: str) -> None:
        """Record that the label file has held all labels of this result."""
        with self.lock, suppress(OSError):  # a read-only directory can still be viewed
            self.known_result_id = result_id
            self._save_metadata()

    def apply_change(
        self, title: str, focus: dict[str, Any], successors: Mapping[str, str] | None = None, **changes: Any
    ) -> None:
        """Replace fields of `state`, as one undo step."""
        with self.lock:
            before = self.state
            self._save_state(replace(before, **changes))
            self._push_step(UndoStep(title, focus, before, self.state, successors or {}))
            self.successors.update(successors or {})

    def initialize_categories(self, categories: Sequence[str], queries: Mapping[str, str]) -> None:
        """Set the categories that the server was started with. This is no undo step."""
        with self.lock:
            self.state = replace(self.state, categories=categories, queries=queries)
            self._save_metadata()

    def reattach_rows(self, name: str, target: str) -> list[Label]:
        """Move the rows that are set aside under `name` to the input `target`.

        Returns:
            The moved labels that contradict the target's own, and were dropped or shortened.
        """
        with self.lock:
            if target not in self.targets.by_name:
                raise InputError(f"{target} is no longer among the inputs")
            before, targets = self.state, self.targets
            rows = [row for row in before.rejected_rows if targets.get_row_target(row) == name]
            other_rows = [row for row in before.rejected_rows if targets.get_row_target(row) != name]
            moved, invalid_rows = self._parse_rows([targets.retarget_row(row, target) for row in rows])
            consistent = remove_contradictions(moved, before.labels)
            signatures = {key: signature for key, signature in before.signatures.items() if key != name}
            labels, rejected_rows = [*before.labels, *consistent], [*other_rows, *invalid_rows]
            self._save_state(replace(before, labels=labels, rejected_rows=rejected_rows, signatures=signatures))
            self._parse_file()
            self._push_step(UndoStep(f"moving the labels of {name}", {}, before, self.state))
            return list_removed_labels(moved, consistent)

    def step_history(self, backward: bool) -> dict[str, Any]:
        """Undo or redo one step, and return its `focus`."""
        with self.lock:
            source, target = (self.undo_stack, self.redo_stack) if backward else (self.redo_stack, self.undo_stack)
            if not source:
                return {}
            self._save_state(source[-1].before if backward else source[-1].after)
            target.append(step := source.pop())
            self.successors.update({new: old for old, new in step.successors.items()} if backward else step.successors)
            return step.focus

    def save_mask(self, values: np.ndarray) -> Path:
        """Write a label's mask to a content-addressed file, which several undo steps can share."""
        data = encode_mask_png(values)
        path = self.path.with_name("labels-masks") / f"{hashlib.sha256(data).hexdigest()[:16]}.png"
        if not path.is_file() or path.stat().st_size < len(data):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
            self._created_masks.add(path)
        return path

    def close(self) -> None:
        """Delete the mask files that only the undo history refers to."""
        with self.lock:
            if stat_file(self.path) == self._file_stat:
                text = self._read_bytes().decode(errors="replace")
                for path in self._created_masks:
                    if path.name not in text:
                        path.unlink(missing_ok=True)

    def _push_step(self, step: UndoStep) -> None:
        self.undo_stack.append(step)
        self.redo_stack.clear()

    def _read_bytes(self) -> bytes:
        return self.path.read_bytes() if self.path.exists() else b""

    def _load_labels(self) -> None:
        self._parse_file()
        if self.error:
            return
        signatures = self.state.signatures
        if renames := self.targets.plan_renames(signatures):
            self._rename_targets(renames, {renames.get(name, name): one for name, one in signatures.items()})
        else:
            self._update_signatures()

    def _update_signatures(self) -> None:
        state = self.state
        signatures = self.targets.update_signatures(state.signatures, state.labels, state.rejected_rows)
        if signatures != state.signatures:
            self.state = replace(state, signatures=signatures)
            self._save_metadata()

    def _parse_file(self) -> None:
        listing, self._file_stat, self.error = self.targets.listing, stat_file(self.path), None
        labels, rejected_rows = list[Label](), list[RejectedRow]()
        try:
            if self._read_bytes().strip():
                labels, rejected_rows = partition_label_file(listing.sources, listing.skipped, self.path)
        except (InputError, OSError) as error:
            self.error = str(error)
        spellings = {fold_name(label.category): label.category for label in labels}  # the file's spelling wins
        known = (spellings.get(fold_name(name), name) for name in self.state.categories)
        categories = list(dict.fromkeys([*known, *spellings.values()]))
        self.state = replace(self.state, labels=labels, rejected_rows=rejected_rows, categories=categories)

    def _parse_rows(self, rows: Sequence[RejectedRow]) -> tuple[list[Label], list[RejectedRow]]:
        """Validate `rows` by themselves, in a file beside labels.csv so that their relative mask paths resolve."""
        listing, path = self.targets.listing, self.path.with_name(f".{uuid.uuid4().hex}.csv")
        try:
            write_labels(path, [], rows)
            return partition_label_file(listing.sources, listing.skipped, path)
        finally:
            path.unlink(missing_ok=True)

    def _rename_targets(self, renames: Mapping[str, str], signatures: Signatures) -> None:
        """Rename the targets of rows, and validate all rows again."""
        targets = self.targets
        rows = [
            targets.retarget_row(row, renames[name]) if (name := targets.get_row_target(row)) in renames else row
            for row in [*targets.labels_to_rows(self.state.labels), *self.state.rejected_rows]
        ]
        self._save_state(replace(self.state, labels=[], rejected_rows=rows, signatures=signatures))
        self._parse_file()
        self._update_signatures()

    def _save_state(self, state: LabelState) -> None:
        if self.error:
            raise InputError(f"{self.error}. Correct or remove the file first")
        order = {name: index for index, name in enumerate(state.categories)}  # the run numbers them in file order
        labels = sorted(state.labels, key=lambda label: (order.get(label.category, 0), label.video, label.frames.start))
        signatures = self.targets.update_signatures(state.signatures, labels, state.rejected_rows)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if (content := self._read_bytes()) and hashlib.sha256(content).hexdigest() != self._saved_hash:
            back_up_file(self.path)  # an external file may hold extra columns or times, which saving drops
        write_labels(self.path, [], [*self.targets.labels_to_rows(labels), *state.rejected_rows])
        self._file_stat, self._saved_hash = stat_file(self.path), hashlib.sha256(self._read_bytes()).hexdigest()
        self.state = replace(state, labels=labels, signatures=signatures)
        if any(self.targets.get_row_target(row) in self.targets.by_name for row in state.rejected_rows):
            self._parse_file()  # a row that a removed label contradicted returns now, and not at the next start
        self._save_metadata()

    def _load_metadata(self) -> None:
        with suppress(OSError, ValueError, TypeError, LookupError, AttributeError):  # the labels load without it
            metadata = json.loads(self._metadata_path.read_bytes())
            signatures = {name: ContentSignature(*fields) for name, fields in metadata["seen"].items()}
            self.state = LabelState(
                categories=list(map(str, metadata.get("categories", ()))),
                queries=dict(metadata.get("queries", {})),
                renamed=dict(metadata["renamed"]),
                signatures=signatures,
            )
            self._saved_hash, self.known_result_id = metadata["written"], metadata.get("result")

    def _save_metadata(self) -> None:
        state = self.state
        metadata = {
            "written": self._saved_hash,
            "seen": state.signatures,
            "result": self.known_result_id,
            "renamed": state.renamed,
            "categories": state.categories,
            "queries": state.queries,
        }
        self._metadata_path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = self._metadata_path.with_suffix(".partial")
        temporary_path.write_text(json.dumps(metadata))
        temporary_path.replace(self._metadata_path)
