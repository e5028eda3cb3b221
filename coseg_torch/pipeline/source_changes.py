"""Recovery from input files that change during a run."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from coseg_torch.annotations import Label
from coseg_torch.errors import InputError
from coseg_torch.media import SkippedFile, Source, SourceChangedError
from coseg_torch.media.image_reader import ImageSource

if TYPE_CHECKING:
    from coseg_torch.pipeline.runner import RunRequest

Value = TypeVar("Value")


def _drop_changed_sources(sources: Sequence[Source], skipped: list[SkippedFile]) -> tuple[list[Source], bool]:
    """Return the sources that remain usable, and whether any changed. The others are appended to `skipped`."""
    remaining, has_changes = [], False
    for source in sources:
        try:
            source.check_unchanged()
        except SourceChangedError as error:
            has_changes = True
            if not (isinstance(source, ImageSource) and source.is_photo_collection):
                skipped.append(error.skipped_file)
                continue
            source.skip_changed_images()  # it loses only those photos, and lists them in its `read_errors`
        remaining.append(source)
    return remaining, has_changes


def _list_present_categories(labels: Sequence[Label]) -> set[str]:
    return {label.category for label in labels if label.present}


def run_without_changed_sources(run: Callable[["RunRequest"], Value], request: "RunRequest") -> Value:
    """Call `run`, and again without each file that changes meanwhile. A repeated call finds the index in the cache.

    Raises:
        InputError: If no source remains, or a category loses all its present labels.
    """
    while True:
        try:
            return run(request)
        except SourceChangedError:
            skipped = list(request.skipped)
            sources, has_changed_sources = _drop_changed_sources(request.sources, skipped)
            templates, has_changed_templates = _drop_changed_sources(request.template_sources, skipped)
            if not has_changed_sources and not has_changed_templates:  # restored, or only a worker sees the change
                raise
        names = {source.name for source in (*sources, *templates)}
        labels = [label for label in request.labels if label.video in names]
        if not sources or _list_present_categories(labels) != _list_present_categories(request.labels):
            raise InputError(
                f"{skipped[-1]}, and no other {'file is labelled present' if sources else 'input remains'}"
            )
        request = replace(request, sources=sources, template_sources=templates, labels=labels, skipped=skipped)
