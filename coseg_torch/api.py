"""The public functions. They validate inputs and labels before importing PyTorch, so errors are reported quickly."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from coseg_torch.annotations import (
    Label,
    LabelInputs,
    UnannotatedPolicy,
    apply_corrections,
    flatten_label_inputs,
    list_mask_paths,
    make_template_labels,
    resolve_labels,
)
from coseg_torch.errors import InputError, translate_system_errors
from coseg_torch.label_history import LabelHistory, align_categories, list_run_categories, merge_labels
from coseg_torch.media import SkippedFile, Source, find_photos, find_sources
from coseg_torch.options import Options
from coseg_torch.pipeline.progress import ProgressCallback, create_progress_callback
from coseg_torch.queries import DEFAULT_HIT_COUNT, MAX_QUERY_COUNT, Queries, check_naming_enabled, parse_queries
from coseg_torch.results import Result, load_corrections
from coseg_torch.results.files import MODEL_FILE
from coseg_torch.results.search_results import SearchResult, check_search_files, write_search_files
from coseg_torch.settings import Resources, Settings

if TYPE_CHECKING:
    from coseg_torch.pipeline.runner import RunRequest

PathLike = str | os.PathLike[str]


def discover(
    inputs: Any,
    labels: LabelInputs | None = None,
    *,
    find: Queries | None = None,
    out: PathLike | None = None,
    add: bool = False,
    backup_labels: bool = True,
    unannotated: UnannotatedPolicy = "auto",
    all_present: bool = False,
    present: Sequence[str] = (),
    absent: Sequence[str] = (),
    instances: bool = False,
    preset: str = "default",
    progress: bool | ProgressCallback = True,
    **options: Unpack[Options],
) -> Result:
    """Find the frames that show each described or labeled category, and mask it in each.

    Args:
        inputs: Video files, directories, or arrays and tensors of frames: one, a sequence, or a mapping from names.
        labels: A CSV or COCO file, a directory of masks, `{video: {frame: present}}`, a `Label`, or a list of those.
            With no present label and no `find`, the target is the object that the videos have in common.
        find: A category's name such as `"dog"`, `"boat=a small red kayak"`, a list of those, or a mapping from names
            to descriptions. Labels of the same category win where the two disagree.
        out: The output directory. By default a temporary directory, which `Result.save` copies.
        add: Extend the labels and descriptions that `out` already has. New labels win where they conflict.
        backup_labels: Write the labels of an earlier run in `out` that this run drops to labels-backup-N.csv.
        unannotated: What an image without annotations in another tool's export means: `absent`, `unlabeled`, or
            `auto` for absent unless most images have none.
        all_present: Assume that every frame contains the object.
        present, absent: More labels, written as `"clip.mp4:17"`, `"clip.mp4:0:12.5"` or `"cat=clip.mp4:30-90"`.
        instances: Give each object its own mask, box, score and track.
        preset: `default`, `fast`, `best` or `paper`.
        progress: Whether to show progress bars, or a callback of (stage, completed, total).
        options: Resources (`device`, `weights`, `every`, ...), and overrides of the preset (`seed`, ...).

    Returns:
        The presence, mask and score of every analyzed frame.

    Raises:
        InputError: An argument or input cannot be used. Nothing was changed.
    """
    resources, overrides = Resources.split_options(dict(options))
    settings = Settings.from_preset(preset, **overrides)
    label_inputs, queries = flatten_label_inputs(labels), parse_queries(find)
    if all_present and (label_inputs or present or absent or add):
        raise InputError("--all-present says that every frame shows the object, so it cannot be combined with labels")
    sources, skipped = find_sources(inputs, _list_excluded_directories(out, resources), list_mask_paths(label_inputs))
    history = LabelHistory() if out is None else LabelHistory.load(Path(out))
    resolved_labels = resolve_labels(sources, skipped, label_inputs, present, absent, unannotated=unannotated)
    resolved_labels, queries = _combine_labels(
        resolved_labels, queries, history if add else None, out, sources, skipped
    )
    check_naming_enabled(queries, settings)
    from coseg_torch.pipeline.runner import RunRequest

    request = RunRequest(
        sources,
        skipped,
        resources,
        resolved_labels,
        all_present=all_present,
        instances=instances,
        queries=queries,
        dropped_labels=history.list_dropped_labels(resolved_labels) if backup_labels else (),
    )
    return _execute_request(request, out, settings, progress)


def apply(
    model: PathLike | Result,
    inputs: Any,
    *,
    out: PathLike | None = None,
    photos: bool = False,
    instances: bool = False,
    preset: str | None = None,
    progress: bool | ProgressCallback = True,
    **options: Unpack[Options],
) -> Result:
    """Find a saved model's categories in new videos or photos, without labels or training.

    The arguments that are not listed, the result and the errors are those of `discover`.

    Args:
        model: A `model.safetensors` file, the directory that contains one, or a `Result`.
        photos: Read `inputs` as one photo collection, as in `cosegment_photos`.
        preset: By default, the preset that the model was trained with.
    """
    resources, overrides = Resources.split_options(dict(options))
    path = model.directory if isinstance(model, Result) else Path(model)
    path = path / MODEL_FILE if path.is_dir() else path
    if not path.is_file():
        raise InputError(f"{path}: no such model file")
    excluded = _list_excluded_directories(out, resources)
    sources, skipped = _find_photo_collection(inputs, excluded, resources) if photos else find_sources(inputs, excluded)
    from coseg_torch.classification.checkpoint import load_checkpoint
    from coseg_torch.pipeline.runner import RunRequest

    checkpoint = load_checkpoint(path)
    settings = Settings.from_preset(preset or checkpoint.preset, photos, **overrides)
    if "descriptors" not in overrides and settings.preset == checkpoint.preset:
        settings = Settings.from_preset(checkpoint.preset, photos, descriptors=checkpoint.descriptors, **overrides)
    if settings.features.descriptors != checkpoint.descriptors:
        raise InputError(
            f"{path}: made with --preset {checkpoint.preset}, whose descriptors --preset {settings.preset} lacks"
        )
    resolved_labels = _add_corrections([], out, sources, checkpoint.category_names or None)
    request = RunRequest(
        sources,
        skipped,
        resources,
        resolved_labels,
        checkpoint=checkpoint,
        instances=instances,
        command="apply",
        dropped_labels=() if out is None else LabelHistory.load(Path(out)).list_dropped_labels(resolved_labels),
    )
    return _execute_request(request, out, settings, progress)


def cosegment_photos(
    photos: Any,
    templates: Sequence[Any] = (),
    *,
    labels: LabelInputs | None = None,
    find: Queries | None = None,
    out: PathLike | None = None,
    add: bool = False,
    backup_labels: bool = True,
    unannotated: UnannotatedPolicy = "auto",
    instances: bool = False,
    preset: str = "default",
    progress: bool | ProgressCallback = True,
    **options: Unpack[Options],
) -> Result:
    """Find the photos that show each described or labeled category, and mask it in each.

    The arguments that are not listed, the result and the errors are those of `discover`.

    Args:
        photos: A directory, or a sequence or mapping of image files, arrays or tensors.
        templates: One `(image, mask)` pair or a list of pairs, each member a file, array or tensor. The image need not
            be among `photos`.
        labels: As for `discover`. The video name is the directory's name, or `photos` if there is no directory.
    """
    resources, overrides = Resources.split_options(dict(options))
    settings = Settings.from_preset(preset, True, **overrides)
    pairs, label_inputs, queries = _parse_template_pairs(templates), flatten_label_inputs(labels), parse_queries(find)
    excluded = _list_excluded_directories(out, resources) + list_mask_paths(label_inputs)
    excluded += [Path(mask) for _, mask in pairs if isinstance(mask, str | os.PathLike)]
    sources, skipped = _find_photo_collection(photos, excluded, resources)
    template_labels, template_sources = make_template_labels(pairs, sources[0])
    label_inputs = [*label_inputs, *template_labels]
    resolved_labels = resolve_labels(
        sources, skipped, label_inputs, template_sources=template_sources, unannotated=unannotated
    )
    history = LabelHistory() if out is None else LabelHistory.load(Path(out))
    if add and history.has_outside_templates and not template_sources:
        raise InputError(f"{out}: its run had templates from outside the photos; with --add, repeat each --template")
    resolved_labels, queries = _combine_labels(
        resolved_labels, queries, history if add else None, out, sources, skipped
    )
    check_naming_enabled(queries, settings)
    from coseg_torch.pipeline.runner import RunRequest

    request = RunRequest(
        sources,
        skipped,
        resources,
        resolved_labels,
        instances=instances,
        template_sources=template_sources,
        command="photos",
        queries=queries,
        dropped_labels=history.list_dropped_labels(resolved_labels) if backup_labels else (),
    )
    return _execute_request(request, out, settings, progress)


def search(
    inputs: Any,
    find: Queries,
    *,
    out: PathLike | None = None,
    top: int = DEFAULT_HIT_COUNT,
    photos: bool = False,
    preset: str = "default",
    progress: bool | ProgressCallback = True,
    **options: Unpack[Options],
) -> SearchResult:
    """List the frames that best match each text, at most one per shot, without computing masks.

    The arguments that are not listed and the errors are those of `discover`.

    Args:
        out: The directory for search.csv, search.html and the index, which later searches and runs reuse. A result
            that is already there is not changed. With None, nothing is kept unless `cache_dir` is given.
        top: The most hits for each text.
        photos: Read `inputs` as one photo collection, as in `cosegment_photos`.
    """
    resources, overrides = Resources.split_options(dict(options))
    settings, queries = Settings.from_preset(preset, photos, **overrides), parse_queries(find)
    check_naming_enabled(queries, settings)
    if not queries:
        raise InputError("a search needs at least one --find")
    if not isinstance(top, int) or top < 1:
        raise InputError(f"top must be a whole number of at least 1, not {top!r}")
    excluded = _list_excluded_directories(out, resources)
    sources, skipped = _find_photo_collection(inputs, excluded, resources) if photos else find_sources(inputs, excluded)
    with ExitStack() as stack:
        directory = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="coseg-")) if out is None else out
        ).absolute()
        stack.enter_context(translate_system_errors([directory, Path(resources.cache_dir or directory).absolute()]))
        check_search_files(directory)
        from coseg_torch.pipeline.context import RunContext
        from coseg_torch.pipeline.search import run_search

        context, callback = (
            RunContext.create(settings, resources, directory),
            stack.enter_context(create_progress_callback(progress)),
        )
        hits, thumbnails = run_search(context, resources, sources, skipped, queries, top, callback)
        write_search_files(directory, hits, thumbnails)
    return SearchResult(hits, skipped, None if out is None else directory)


def _parse_template_pairs(templates: Any) -> Sequence[Sequence[Any]]:
    if isinstance(templates, tuple | list):
        pairs = templates if all(isinstance(pair, tuple | list) for pair in templates) else [templates]
        if all(len(pair) == 2 and not any(isinstance(part, Label) for part in pair) for pair in pairs):
            return pairs
    raise InputError("templates must be one or more (image, mask) pairs; give other labels as labels=")


def _find_photo_collection(
    photos: Any, exclude: Sequence[Path], resources: Resources
) -> tuple[list[Source], list[SkippedFile]]:
    if resources.every > 1 or resources.workers or resources.scheduler:
        raise InputError("every, workers and scheduler are for videos, not photos")
    source, skipped = find_photos(photos, exclude)
    return [source], skipped


def _list_excluded_directories(out: PathLike | None, resources: Resources) -> list[Path]:
    """Return the directories that input discovery must skip."""
    return [Path(path) for path in (out, resources.cache_dir, resources.weights) if path is not None]


def _combine_labels(
    labels: list[Label],
    queries: dict[str, str],
    history: LabelHistory | None,
    out: PathLike | None,
    sources: Sequence[Source],
    skipped: Sequence[SkippedFile],
) -> tuple[list[Label], dict[str, str]]:
    """Return a run's labels and queries: the given ones, those of a `history` to extend, and the edited masks."""
    earlier: list[Label] = []
    if history is not None:
        if out is None:
            raise InputError("add=True extends the labels of an output directory, so it needs out=")
        earlier, queries = history.list_current_labels(Path(out), sources, skipped), history.queries | queries
    labels = merge_labels(earlier, align_categories(labels, [*queries, *(label.category for label in earlier)]))
    categories = list_run_categories(queries, labels)
    if len(categories) > MAX_QUERY_COUNT:
        raise InputError(f"a run takes at most {MAX_QUERY_COUNT} categories, not {len(categories)}")
    return _add_corrections(labels, out, sources, categories if labels or queries else None), queries


def _add_corrections(
    labels: list[Label], out: PathLike | None, sources: Sequence[Source], categories: Sequence[str] | None
) -> list[Label]:
    """Add the masks that the user edited in the output directory. They override other labels of their frames."""
    return labels if out is None else apply_corrections(labels, load_corrections(Path(out), sources, categories))


def _execute_request(
    request: "RunRequest", out: PathLike | None, settings: Settings, progress: bool | ProgressCallback
) -> Result:
    """Run the pipeline. Without `out`, the temporary output directory is deleted when the result is finalized."""
    from coseg_torch.pipeline.context import RunContext
    from coseg_torch.pipeline.runner import run_pipeline

    output_directory = Path(tempfile.mkdtemp(prefix="coseg-") if out is None else out).absolute()
    with ExitStack() as cleanup:
        if out is None:
            cleanup.callback(shutil.rmtree, output_directory, ignore_errors=True)
        cache_directory = Path(request.resources.cache_dir or output_directory).absolute()
        with (
            translate_system_errors([output_directory, cache_directory]),
            create_progress_callback(progress) as callback,
        ):
            context = RunContext.create(settings, request.resources, output_directory)
            result = run_pipeline(request, output_directory, context, callback)
        weakref.finalize(result, cleanup.pop_all().close)
        return result
