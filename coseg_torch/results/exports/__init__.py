"""Exports a result as a data set, masks, cut-outs or videos. See docs/exports.md."""

import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from coseg_torch.errors import InputError
from coseg_torch.results.exports import coco, cvat, davis, visual, yolo
from coseg_torch.results.exports.card import write_card
from coseg_torch.results.exports.context import ExportContext, map_in_threads
from coseg_torch.results.exports.destination import check_destination, recover_killed_exports, stage_export
from coseg_torch.results.exports.frames import ExportFrame
from coseg_torch.results.exports.options import EXPORT_FORMATS, EXPORT_OPTIONS, ExportOptions, resolve_options
from coseg_torch.results.exports.plan import Exportable, ExportPlan, plan_export, resolve_result
from coseg_torch.results.exports.source_frames import ProgressCallback, SourceFrameReader
from coseg_torch.results.exports.summary import ExportSummary
from coseg_torch.results.stale_notice import STALE_MESSAGE_PREFIX

__all__ = ["EXPORT_FORMATS", "EXPORT_OPTIONS", "ExportSummary", "export", "preview_export", "write_export"]


class _Format(NamedTuple):
    write: Callable[[ExportContext, Path], None]  # into an empty directory
    suffix: str | None  # a path with this suffix is one file instead of a directory
    pixels: Literal["required", "optional", "unused"]


_FORMATS = {
    "coco": _Format(coco.write_coco, ".json", "optional"),
    "ytvis": _Format(coco.write_ytvis, ".json", "optional"),
    "cvat": _Format(cvat.write_cvat, ".zip", "optional"),
    "yolo": _Format(yolo.write_yolo, None, "optional"),
    "davis": _Format(davis.write_davis, None, "unused"),
    "rgba": _Format(visual.write_cutouts, None, "required"),
    "overlay": _Format(visual.write_overlays, ".mp4", "required"),
    "clips": _Format(visual.write_clips, None, "required"),
}
_OUTDATED_FILE = "OUTDATED.txt"


def export(
    result: Exportable,
    format: str,
    path: str | Path,
    *,
    inputs: Any = None,
    images: bool = True,
    val: float | None = None,
    min_score: float | None = None,
    distinct: bool | None = None,
    max_per_video: int | None = None,
    background: float | Literal["all"] | None = None,
    exclude: str | Sequence[str] = (),
    all_frames: bool = False,
    split_objects: bool | None = None,
    polygons: bool = False,
    progress: bool | ProgressCallback | None = True,
) -> Path:
    """Write a result to `path`, and report its counts. An option that is None takes its default in `EXPORT_OPTIONS`.

    Args:
        result: A result, its directory, one of its videos, or any subset of its frames.
        format: One of `EXPORT_FORMATS`.
        path: A new path or an empty directory. The export appears there only when it is complete.
        inputs: The videos, if they have moved or were given as arrays.
        images: False omits the images from coco, ytvis, cvat and yolo.
        val: The share of each category's objects to hold out for validation, in [0, 1).
        min_score: Leave out frames that contain a mask with a lower score, in [0, 1].
        distinct: Leave out frames that are nearly identical to one that is kept.
        max_per_video: The most object frames from one video; 0 for no cap.
        background: The largest share of background images, in [0, 1]; "all" for every probably empty frame.
        exclude: Names of videos or photos to leave out.
        all_frames: Disable `min_score`, `distinct`, `max_per_video` and `background`, unless they are given.
        split_objects: Write parts of a mask that lie far apart as separate annotations.
        polygons: For coco, write polygons instead of RLE.
        progress: True prints the counts to stderr, and False nothing. A callback takes the stage, the completed
            count and the total; with a total of 0, the stage is a message.

    Returns:
        The absolute `path`.
    """
    summary = write_export(
        result,
        format,
        path,
        inputs=inputs,
        images=images,
        progress=progress if callable(progress) else None,
        val=val,
        min_score=min_score,
        distinct=distinct,
        max_per_video=max_per_video,
        background=background,
        exclude=exclude,
        all_frames=all_frames,
        split_objects=split_objects,
        polygons=polygons,
    )
    for line in summary.format_lines():
        if callable(progress):
            progress(line, 0, 0)
        elif line.startswith(STALE_MESSAGE_PREFIX):
            warnings.warn(line, stacklevel=2)
        elif progress is not False:
            print(line, file=sys.stderr)
    return Path(path).absolute()


def write_export(
    result: Exportable,
    format: str,
    path: str | Path,
    *,
    inputs: Any = None,
    images: bool = True,
    progress: ProgressCallback | None = None,
    **options: Any,
) -> ExportSummary:
    """Like `export`, but return the summary instead of reporting it."""
    resolved_options, path = resolve_options(format, **options), Path(path).absolute()
    progress = progress or _ignore_progress
    result, requested = resolve_result(result)
    recover_killed_exports(path)
    suffix = _check_path(path, resolved_options)
    reader = SourceFrameReader(result, inputs)
    plan = plan_export(result, requested, resolved_options, reader, progress)
    context = ExportContext(plan, reader, progress, _check_sources(plan, reader, suffix, images))
    with stage_export(path, suffix) as directory:
        _FORMATS[format].write(context, directory)
        summary = plan.build_summary(context.list_annotation_categories)
        if suffix in (None, ".zip"):
            write_card(directory, plan, summary, context.contact_sheet)
            if plan.stale_message:
                (directory / _OUTDATED_FILE).write_text(f"{plan.stale_message}\n")
    return summary


def preview_export(
    result: Exportable,
    format: str,
    path: str | Path | None = None,
    *,
    inputs: Any = None,
    images: bool = True,
    **options: Any,
) -> ExportSummary:
    """Return the summary that `write_export` would, or raise its InputError, without writing anything.

    If `path` is None, it is not checked. Repeated calls on one `Result` reuse its opened videos and counted masks.
    """
    resolved_options = resolve_options(format, **options)
    result, requested = resolve_result(result)
    suffix = None if path is None else _check_path(Path(path).absolute(), resolved_options)
    cache, reader = result._preview_cache, SourceFrameReader(result, inputs)
    reader = cache.setdefault("reader", reader) if inputs is None else reader
    plan = plan_export(result, requested, resolved_options, reader, _ignore_progress)
    _check_sources(plan, reader, suffix, images)

    def list_categories(frame: ExportFrame) -> list[str]:
        if not (frame.objects and resolved_options.split_objects):
            return [item.category for item in frame.objects]
        if (key := (frame.video, frame.frame, frame.objects)) not in cache:
            cache[key] = [instance.category for instance in plan.list_instances(frame)]
        return list(cache[key])

    categories = dict(zip(plan.frames, map_in_threads(list_categories, zip(plan.frames)), strict=True))
    return plan.build_summary(categories.__getitem__)


def _ignore_progress(stage: str, completed: int, total: int) -> None:
    pass


def _check_path(path: Path, options: ExportOptions) -> str | None:
    """Validate `path`, and return its suffix if it names a single file of the format."""
    check_destination(path)
    suffix = _FORMATS[options.format].suffix
    if path.suffix.lower() != suffix or path.is_dir():
        return None
    if options.val:
        raise InputError(f"{path}: one file cannot hold a training and a validation set; export to a directory")
    return suffix


def _check_sources(plan: ExportPlan, reader: SourceFrameReader, suffix: str | None, images: bool) -> bool:
    """Check that the format suits the videos and that their pixels are available. Returns whether it uses them."""
    format, videos = plan.options.format, dict.fromkeys(frame.video for frame in plan.frames)
    if plan.result.photos and (format == "clips" or suffix == ".mp4"):
        raise InputError(f"{plan.result.directory}: holds photos, not video; export rgba or overlay to a directory")
    if suffix == ".mp4" and len(videos) > 1:
        raise InputError(f"one {suffix} file cannot hold {len(videos)} videos; export to a directory")
    pixels = _FORMATS[format].pixels
    uses_pixels = pixels == "required" or (pixels == "optional" and images and suffix != ".json")
    for video in videos if uses_pixels else ():
        if reader.has_pixels(video) or pixels == "required" or format == "yolo":
            reader.get_source(video)
    return uses_pixels
