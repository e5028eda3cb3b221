"""Detects changes since a run: corrected mask files, and different labels, videos or preset."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from coseg_torch.annotations import Label
from coseg_torch.errors import InputError
from coseg_torch.media import Source
from coseg_torch.media.image_reader import ImageSource
from coseg_torch.results import stale_notice
from coseg_torch.results.manifest import Manifest
from coseg_torch.results.output_directory import OutputDirectory
from coseg_torch.results.replacement import Correction, find_corrections, open_manifest, rename_single_category
from coseg_torch.results.result import Result
from coseg_torch.results.run_info import LabelSummary


def load_corrections(
    directory: str | Path, sources: Sequence[Source] | None = None, categories: Sequence[str] | None = None
) -> list[Label]:
    """Convert the masks that the user edited in an output directory to labels.

    Args:
        directory: The output directory. It need not hold a result.
        sources: If given, only corrections of these sources whose content is unchanged are returned.
        categories: The next run's category names. If given, only labels of these are returned. A result's only
            category may have been renamed.

    Returns:
        For each corrected frame and each category, a mask label or an absent label.
    """
    OutputDirectory(Path(directory)).wait_until_published()
    if not (manifest := open_manifest(Path(directory).absolute())):
        return []
    manifest.check_empty_masks()
    if sources is None:
        matches = [(item, item.row.frame) for video in manifest.videos for item in find_corrections(manifest, video)]
        matches = [
            (item, frame) for item, frame in matches if item.fingerprint == manifest.videos[item.video]["fingerprint"]
        ]
    else:
        matches = [
            pair for source in sources for pair in _match_to_source(find_corrections(manifest, source.name), source)
        ]
    return [label for item, frame in matches for label in _correction_to_labels(manifest, item, frame, categories)]


def _match_to_source(matches: list[Correction], source: Source) -> Iterator[tuple[Correction, int]]:
    """Yield the corrections that still match `source`, each with its frame index there."""
    if matches:
        fingerprint = source.get_fingerprint()
        indices_by_stem = {stem: n for n, stem in enumerate(source.images)} if isinstance(source, ImageSource) else {}
        yield from (
            (entry, indices_by_stem.get(entry.row.stem, entry.row.frame))
            for entry in matches
            if entry.matches_source(source, fingerprint)
        )


def _correction_to_labels(
    manifest: Manifest, item: Correction, frame: int, categories: Sequence[str] | None
) -> Iterator[Label]:
    if item.error:
        raise item.error
    values, row = manifest.read_values(item.video, item.row), rename_single_category(item.row, categories or ())
    assert row.legend
    for category in dict.fromkeys([*row.legend.categories, *(entry.category for entry in row.objects)]):
        if not categories or category in categories:
            category_values = [entry.value for entry in row.objects if entry.category == category]
            mask = values * np.isin(values, category_values) if category_values else None
            yield Label(
                item.video,
                frame,
                bool(category_values),
                category,
                mask=mask,
                origin=str(manifest.get_mask_path(item.video, row)),
            )


def find_stale_causes(
    result: Result,
    labels: Iterable[Label] | None = None,
    sources: Sequence[Source] | None = None,
    preset: str | None = None,
) -> list[str]:
    """List which of "labels", "corrections", "videos" and "preset" differ from the run's.

    Args:
        result: The result to compare with.
        labels: The current resolved labels. Labels of corrected frames are ignored, since corrections override them.
        sources: The current inputs.
        preset: The current preset.

    An argument that is None is not compared.
    """
    corrected = {(name, record.frame): record for name, video in result.videos.items() for record in video.corrections}
    videos, skipped = result.videos, {item.path for item in result.info.skipped}
    run_labels = (summary for summary in result.info.marks if summary.video in videos)  # not external templates
    current_labels = (LabelSummary.from_label(label) for label in labels or () if label.video in videos)
    differs = {
        "labels": labels is not None
        and _group_frames_by_label(current_labels, corrected) != _group_frames_by_label(run_labels, corrected),
        "corrections": any(not record._row.used_in_training for record in corrected.values()),
        "videos": sources is not None
        and {
            entry.name: entry.get_fingerprint()
            for entry in sources
            if entry.name in videos or str(entry.path) not in skipped
        }
        != {name: video.fingerprint for name, video in videos.items()},
        "preset": preset is not None and preset != result.info.settings.get("preset", preset),
    }
    return [cause for cause, changed in differs.items() if changed]


def _group_frames_by_label(
    summaries: Iterable[LabelSummary], ignored: Iterable[tuple[str, int]]
) -> dict[tuple[object, ...], set[int]]:
    """Map each distinct label to its frame indices, independent of the labels' order and ranges."""
    frames_by_label, ignored_frames = defaultdict[tuple[object, ...], set[int]](set), defaultdict[object, set[int]](set)
    for video, frame in ignored:
        ignored_frames[video].add(frame)
    for summary in summaries:
        frames_by_label[summary.video, summary.category, summary.present, summary.prompt].update(summary.frames)
    return {key: remaining for key, frames in frames_by_label.items() if (remaining := frames - ignored_frames[key[0]])}


def mark_outdated(
    result: Result,
    causes: Sequence[str],
    labels: Iterable[Label] | None = None,
    category_names: Mapping[str, str | None] | None = None,
) -> None:
    """Record changes since the run, for the report and later exports.

    Args:
        result: The result. Nothing is recorded if another has replaced it.
        causes: Keys of `STALE_CAUSES`; empty if the result is current.
        labels: The current resolved labels. The report hides the masks that they reject.
        category_names: The current name of each renamed or merged category of the result; None if it was removed.
    """
    names = {name: new_name for name, new_name in (category_names or {}).items() if name != new_name}
    new_labels = set(map(LabelSummary.from_label, labels or ())) - set(result.info.marks)
    directory = OutputDirectory(result.directory)
    with directory.get_publish_lock():
        try:
            result._check_not_replaced()
        except InputError:
            return
        rejected = defaultdict[str, set[int]](set)
        for summary in new_labels:
            if summary.video in result.videos and not summary.present:
                rejected[summary.video].update(_iter_rejected_frames(result, summary, names))
        frames = {video: sorted(rejected[video]) for video in sorted(rejected) if rejected[video]}
        ordered_causes = [cause for cause in stale_notice.STALE_CAUSES if cause in causes]
        stale_notice.write_notice(directory, stale_notice.StaleNotice(ordered_causes, frames, names))


def _iter_rejected_frames(result: Result, summary: LabelSummary, names: Mapping[str, str | None]) -> Iterator[int]:
    """Yield the frames of an absent label on which the result has a generated mask of its category."""
    for record in filter(None, map(result[summary.video].at, summary.frames)):
        categories = {names.get(item.category, item.category) for item in record.objects}
        if categories and not record.corrected and (summary.category in categories or len(result.categories) == 1):
            yield record.frame
