"""Validate labels against the videos, and reject contradictory labels."""

import numbers
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from coseg_torch.annotations.argument_parser import LabelArgument
from coseg_torch.annotations.csv_reader import RejectedRow, read_table
from coseg_torch.annotations.frame_lookup import VideoLookup
from coseg_torch.annotations.image_matching import ImageMatcher
from coseg_torch.annotations.label import DEFAULT_CATEGORY, Label, get_category_key, list_categories
from coseg_torch.annotations.loading import LabelInputs, flatten_label_inputs, iter_labels
from coseg_torch.annotations.mask_reader import MAX_MASK_VALUE, LayeredMask
from coseg_torch.annotations.prompt_validation import validate_prompt
from coseg_torch.annotations.unannotated import UnannotatedPolicy
from coseg_torch.annotations.value_parsing import parse_presence
from coseg_torch.errors import InputError
from coseg_torch.media.source import SkippedFile, Source, UnreadableInputError

_RejectCallback = Callable[[str, str], None]  # takes a label's origin and the cause
_MAX_CATEGORY_LENGTH = 100  # characters


def resolve_labels(
    sources: Sequence[Source],
    skipped: Sequence[SkippedFile],
    labels: LabelInputs | None = None,
    present: Sequence[str] = (),
    absent: Sequence[str] = (),
    *,
    template_sources: Sequence[Source] = (),
    unannotated: UnannotatedPolicy = "auto",
) -> list[Label]:
    """Load and validate labels.

    Labels on unreadable files or frames are dropped, unless that removes a category's last present label or all labels.

    Args:
        sources: The videos, or one photo collection.
        skipped: The input files that could not be opened.
        labels: Label files, directories, mappings or `Label`s.
        present: Labels in the syntax of `--present`.
        absent: Labels in the syntax of `--absent`.
        template_sources: Sources that only templates refer to.
        unannotated: What an image without annotations in another tool's export means: `absent`, `unlabeled`, or
            `auto` for absent unless most images have none.

    Returns:
        The labels in input order, each with a source's name and a `range` of frame indices.

    Raises:
        InputError: For the first invalid label, with its origin.
    """

    def reject_label(origin: str, cause: str) -> None:
        raise InputError(f"{origin}: {cause}") from None

    if unannotated not in get_args(UnannotatedPolicy):
        raise InputError(f"unannotated must be auto, absent or unlabeled, not {unannotated!r}")
    videos = VideoLookup([*sources, *skipped], template_sources=template_sources)
    arguments = [
        LabelArgument(option, text)
        for option, texts in (("present", present), ("absent", absent))
        for text in ([texts] if isinstance(texts, str) else texts)
    ]
    accepted, dropped = _resolve_references(
        iter_labels(flatten_label_inputs(labels) + arguments, videos, unannotated), videos, reject_label
    )
    accepted = _merge_and_check_conflicts(_resolve_categories(accepted, reject_label), reject_label)
    present_categories = {get_category_key(label.category) for label in accepted if label.present}
    for label, cause in dropped:
        is_last = (
            get_category_key(label.category) not in present_categories if label.category else not present_categories
        )
        if (label.present and is_last) or not accepted:
            raise InputError(f"{cause}; no other {'present ' if accepted else ''}label is left ({label.origin})")
    return accepted


def partition_label_file(
    sources: Sequence[Source], skipped: Sequence[SkippedFile], path: Path
) -> tuple[list[Label], list[RejectedRow]]:
    """Split a CSV file into valid labels and rejected rows. Video names must match exactly, not by path suffix."""
    rows = {row.origin: row for row in read_table(path).rows}
    videos = VideoLookup([*sources, *skipped], path.parent, exact=True)
    matcher = ImageMatcher(videos)
    causes: dict[str, str] = {}
    raw_labels = []
    for row in rows.values():
        try:
            raw_labels.append(row.to_label(matcher))
        except ValueError as error:
            causes[row.origin] = str(error)
    accepted, dropped = _resolve_references(raw_labels, videos, causes.__setitem__)
    causes |= {label.origin: str(cause) for label, cause in dropped}
    accepted = _merge_and_check_conflicts(_resolve_categories(accepted, causes.__setitem__), causes.__setitem__)
    rejected_rows = [
        RejectedRow(origin, causes[origin], {"category": DEFAULT_CATEGORY} | row.cells)
        for origin, row in rows.items()
        if origin in causes
    ]
    return [label for label in accepted if label.origin not in causes], rejected_rows


def apply_corrections(labels: Sequence[Label], corrections: Sequence[Label]) -> list[Label]:
    """Return `labels` with `corrections` replacing every label of the same frame and category."""
    corrected_frames: dict[tuple[str, str], list[int]] = defaultdict(list)
    for label in corrections:
        corrected_frames[label.video, label.category] += label.frames
    remaining = []
    for label in labels:
        cuts = sorted(
            frame for frame in corrected_frames.get((label.video, label.category), ()) if frame in label.frames
        )
        starts, stops = [label.frames.start, *(cut + 1 for cut in cuts)], [*cuts, label.frames.stop]
        remaining += (
            [replace(label, frames=frames) for frames in map(range, starts, stops) if frames] if cuts else [label]
        )
    order = list_categories([*labels, *corrections])
    return sorted([*remaining, *corrections], key=lambda label: order.index(label.category))


def _resolve_references(
    raw_labels: Iterable[Label], videos: VideoLookup, reject_label: _RejectCallback
) -> tuple[list[Label], list[tuple[Label, SkippedFile]]]:
    """Validate videos, frames and prompts. Return the valid labels, and those on unreadable files or frames."""
    accepted, dropped = [], []
    for label in raw_labels:
        try:
            flag: Any = label.present
            present = parse_presence(str(flag.item() if hasattr(flag, "item") else flag))
            label = replace(label, present=present, category=_normalize_category(label.category))
            video = videos.find_video(
                f"video-{label.video}" if isinstance(label.video, numbers.Integral) else str(label.video)
            )
            frames = video if isinstance(video, SkippedFile) else videos.find_frames(video, label.frames)
            if isinstance(frames, SkippedFile):
                dropped.append((label, frames))
            elif isinstance(video, Source):
                accepted.append(validate_prompt(replace(label, video=video.name, frames=frames), video))
        except (ValueError, UnreadableInputError) as error:
            reject_label(label.origin, str(error))
    return accepted, dropped


def _normalize_category(category: object) -> str:
    name = " ".join(unicodedata.normalize("NFC", str(category)).split())
    if (
        category is None
        or len(name) > _MAX_CATEGORY_LENGTH
        or any(unicodedata.category(character) in ("Cc", "Cs") for character in name)
    ):
        raise ValueError(
            f"a category's name must be text of at most {_MAX_CATEGORY_LENGTH} characters, not {category!r:.120}"
        )
    return name


def _resolve_categories(labels: list[Label], reject_label: _RejectCallback) -> Iterator[Label]:
    """Use each category's first spelling. An unspecified category means the only one or, for absence, all of them."""
    spellings: dict[str, str] = {}
    for label in labels:
        if label.category and len(spellings) < MAX_MASK_VALUE:
            spellings.setdefault(get_category_key(label.category), label.category)
    names = list(spellings.values()) or [DEFAULT_CATEGORY]
    for label in labels:
        if label.category and get_category_key(label.category) not in spellings:
            reject_label(label.origin, f"a run takes at most {MAX_MASK_VALUE} categories")
        elif label.category:
            yield replace(label, category=spellings[get_category_key(label.category)])
        elif label.present and len(names) > 1:
            reject_label(label.origin, f"specify which category is present: {' or '.join(map(repr, names[:4]))}")
        else:
            yield from (replace(label, category=name) for name in names)


def _merge_and_check_conflicts(labels: Iterable[Label], reject_label: _RejectCallback) -> list[Label]:
    """Remove duplicates, merge each frame's masks, and reject labels that contradict earlier ones."""
    accepted: dict[tuple[object, ...], Label] = {}
    masks: dict[tuple[object, ...], dict[object, Any]] = defaultdict(dict)
    covered: dict[tuple[str, str, str], bytearray] = defaultdict(
        bytearray
    )  # one byte per frame keeps long ranges cheap
    for label in labels:
        mask = label.mask if isinstance(label.mask, Path | None) else id(label.mask)
        is_full_mask = label.present and mask is not None
        key = label.video, label.category, label.frames, label.click, label.box, "truth" if is_full_mask else mask
        try:
            if key not in accepted:
                _check_overlap(label, accepted.values(), covered)
            elif accepted[key].present != label.present:
                raise ValueError(_describe_conflict(label, accepted[key], label.frames.start))
        except ValueError as error:
            reject_label(label.origin, str(error))
            continue
        accepted.setdefault(key, label)
        if is_full_mask:
            masks[key][mask] = label.mask
    joined = {
        key: replace(accepted[key], mask=LayeredMask(tuple(parts.values())))
        for key, parts in masks.items()
        if len(parts) > 1
    }
    return list((accepted | joined).values())


def _get_frame_claims(label: Label) -> dict[str, str]:
    """Map each frame-level assertion of a label to the assertion that it excludes."""
    if not label.present:
        return {} if label.has_prompt else {"absent": "present"}
    return {"present": "absent"} | ({} if label.mask is None else {"mask": "mask"})


def _check_overlap(label: Label, earlier: Iterable[Label], covered: dict[tuple[str, str, str], bytearray]) -> None:
    """Raise ValueError if the label contradicts `covered`; otherwise add it to `covered`."""
    start, stop, video_and_category = label.frames.start, label.frames.stop, (label.video, label.category)
    for excluded in _get_frame_claims(label).values():
        if (frame := covered[*video_and_category, excluded].find(1, start, stop)) >= 0:
            others = (
                other
                for other in earlier
                if (other.video, other.category) == video_and_category and excluded in _get_frame_claims(other)
            )
            raise ValueError(_describe_conflict(label, next(other for other in others if frame in other.frames), frame))
    for claim in _get_frame_claims(label):
        frames = covered[*video_and_category, claim]
        frames.extend(bytes(max(0, stop - len(frames))))
        frames[start:stop] = b"\1" * (stop - start)


def _describe_conflict(label: Label, other: Label, frame: int) -> str:
    conflict = "has two masks" if label.present == other.present else "is labelled present and absent"
    category_text = "" if label.category == DEFAULT_CATEGORY else f" for {label.category!r}"
    return f"frame {frame} of {label.video} {conflict}{category_text} ({other.origin})"
