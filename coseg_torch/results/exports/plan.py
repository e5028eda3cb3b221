"""Plans an export: which frames it contains, with which masks, in which split. Nothing here writes a file."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from coseg_torch.annotations.frame_lookup import VideoLookup
from coseg_torch.errors import InputError
from coseg_torch.media import Source
from coseg_torch.results import stale_notice
from coseg_torch.results.exports.background import select_background_frames
from coseg_torch.results.exports.frames import ExportFrame, load_frames
from coseg_torch.results.exports.instances import Instance, list_instances
from coseg_torch.results.exports.options import TRAINING_SET_FORMATS, ExportOptions
from coseg_torch.results.exports.selection import CONTRADICTED, REJECTED, Selection, select_object_frames
from coseg_torch.results.exports.source_frames import ProgressCallback, SourceFrameReader
from coseg_torch.results.exports.split import assign_splits
from coseg_torch.results.exports.summary import ExportSummary, count_splits, format_count
from coseg_torch.results.exports.user_labels import list_recorded_sources, load_user_labels
from coseg_torch.results.files import LABELS_FILE
from coseg_torch.results.replacement import find_corrections
from coseg_torch.results.result import FrameResult, Result

Exportable = Result | str | Path | Iterable[FrameResult]

_FORMATS_WITH_REJECTED_FRAMES = ("davis", "overlay", "clips")  # these keep the frame, without the rejected masks
_FORMATS_WITHOUT_EMPTY_FRAMES = ("rgba", "clips")


@dataclass(frozen=True)
class ExportPlan:
    result: Result
    options: ExportOptions
    categories: list[str]  # the current names
    frames: list[ExportFrame]  # in order
    left_out: dict[str, int]
    validation: list[str]
    notes: list[str]
    stale_message: str  # empty if the result is current

    @property
    def split_names(self) -> tuple[str, ...]:
        return ("train", "val") if self.options.val or self.options.format == "yolo" else ("all",)

    def list_instances(self, frame: ExportFrame) -> list[Instance]:
        return list_instances(frame, self.options.split_objects, self.result.info.instances)

    def build_summary(self, list_categories: Callable[[ExportFrame], Sequence[str]]) -> ExportSummary:
        """Summarize the export. `list_categories` returns the category of each annotation of a frame."""
        annotations = ((frame, list_categories(frame)) for frame in self.frames)
        splits = count_splits(annotations, self.categories, self.split_names)
        unit, notes = "photo" if self.result.photos else "frame", list(self.notes)
        for category in self.categories if self.options.format in TRAINING_SET_FORMATS else ():
            if not any(split.categories[category].objects for split in splits.values()):
                notes.append(f"The set has no {category}.")
            elif self.validation and not splits["val"].categories[category].objects:
                sources = "photos" if self.result.photos else "videos"
                notes.append(f"The validation split has no {category}, which too few independent {sources} contain.")
        notes += [self.stale_message] if self.stale_message else []
        return ExportSummary(splits, self.left_out, self.validation, notes, unit)


def resolve_result(source: Exportable) -> tuple[Result, dict[str, set[int]] | None]:
    """Return the result to export and, if `source` is a subset, the requested frame indices of each video."""
    if isinstance(source, str | Path | Result):
        return source if isinstance(source, Result) else Result.load(source), None
    records = [source] if isinstance(source, FrameResult) else list(source)
    if not records or not all(isinstance(record, FrameResult) for record in records):
        raise InputError("nothing to export: give a result, its directory, or one or more of its frames")
    if len({(record._result.directory, record._result._stamp) for record in records}) > 1:
        raise InputError("the frames to export come from several results; export each separately")
    requested = defaultdict[str, set[int]](set)
    for record in records:
        requested[record.video].add(record.frame)
    return records[0]._result, dict(requested)


def plan_export(
    result: Result,
    requested: dict[str, set[int]] | None,
    options: ExportOptions,
    reader: SourceFrameReader,
    progress: ProgressCallback,
) -> ExportPlan:
    """Select and split the frames. `requested` is from `resolve_result`. Raises InputError if nothing is left."""
    labels, notes = load_user_labels(result), []
    names = [name for name in result.videos if requested is None or name in requested]
    selection = Selection({name: load_frames(result[name], labels) for name in names})
    if requested is not None:
        selection.leave_out((f for f in selection.list_frames() if f.frame not in requested[f.video]), "not requested")
    _exclude_videos(selection, result, options.exclude)
    _check_mask_files(selection, result)
    if options.format not in _FORMATS_WITH_REJECTED_FRAMES:
        selection.leave_out((frame for frame in selection.list_frames() if frame.is_rejected), REJECTED)
    if options.format in TRAINING_SET_FORMATS:
        frames = selection.list_frames()
        selection.leave_out(
            (frame for frame in frames if frame.is_contradicted and not frame.has_user_mask), CONTRADICTED
        )
    if options.format in _FORMATS_WITHOUT_EMPTY_FRAMES:
        selection.leave_out(selection.list_frames(present=False), "without an object")
    if options.distinct and "distinct" in options.explicit:  # old results need their videos for this
        for frame in selection.list_frames(present=True):
            if not (frame.record and frame.record._row.signature):
                reader.get_source(frame.video)
    load_signatures = partial(reader.load_signatures, progress=progress)
    object_options = replace(options, max_per_video=0) if result.photos else options
    select_object_frames(selection, object_options, load_signatures)
    validation = []
    if options.val and selection.list_frames(present=True):
        validation = assign_splits(selection, result, options.val, load_signatures)
        if not validation:
            cause = "too few frames contain an object, not counting duplicates and copies"
            if "val" in options.explicit:
                raise InputError(f"{result.directory}: nothing can be held out for validation, since {cause}")
            notes.append(f"The validation split is empty, since {cause}. Add images to it before training.")
    elif options.format == "yolo":
        for frame in selection.list_frames():
            frame.split = "train"
    select_background_frames(selection, options, load_signatures, result.photos)
    frames = selection.list_frames()
    if not frames and options.format not in _FORMATS_WITHOUT_EMPTY_FRAMES:
        raise InputError(_describe_empty_selection(selection, result, options))
    if labels.ignored_row_count:
        notes.append(
            f"Ignored {format_count(labels.ignored_row_count, 'row')} of {LABELS_FILE} that this result cannot use."
        )
    stale = {*result.outdated, *["labels"] * labels.is_changed}
    causes = [cause for cause in stale_notice.STALE_CAUSES if cause in stale]
    stale_message = stale_notice.format_stale_message(causes) if causes else ""
    return ExportPlan(
        result, options, labels.categories, frames, selection.count_causes(), validation, notes, stale_message
    )


def _exclude_videos(selection: Selection, result: Result, names: Sequence[str]) -> None:
    """Leave out videos, or photos of a collection, by name, file name or path."""
    if not names:
        return
    sources = list_recorded_sources(result)
    lookup = VideoLookup(sources)
    for name in names:
        photo_index = lookup.find_image_index(sources[0], name)
        try:
            video = sources[0] if photo_index is not None else lookup.find_video(name)
        except ValueError as error:
            raise InputError(f"exclude: {error}") from None
        assert isinstance(video, Source)
        frames = selection.videos.get(video.name, ())
        selection.leave_out((frame for frame in frames if photo_index in (None, frame.frame)), "excluded by name")


def _check_mask_files(selection: Selection, result: Result) -> None:
    """Raise the error of any edited mask that cannot be read, even if the selection would leave its frame out."""
    result._manifest.check_empty_masks()
    for name, frames in selection.videos.items():
        for item in find_corrections(result._manifest, name):
            if item.error and any(frame.stem == item.row.stem and frame not in selection.causes for frame in frames):
                raise item.error


def _describe_empty_selection(selection: Selection, result: Result, options: ExportOptions) -> str:
    unit = "photo" if result.photos else "frame"
    listed = ", ".join(f"{format_count(count, unit)} {cause}" for cause, count in selection.count_causes().items())
    scores = [frame.score for frames in selection.videos.values() for frame in frames if frame.objects]
    hint = (
        f"; its best score is {max(scores):.2f}, so lower --min-score"
        if 0 < max(scores, default=0) < options.min_score
        else ""
    )
    return f"{result.directory}: nothing is left to export: it has {listed}{hint}"
