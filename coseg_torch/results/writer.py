"""Writes a result: each video is staged as it is segmented, and all are published atomically."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, BinaryIO, Self

from coseg_torch.errors import InputError
from coseg_torch.media import Source
from coseg_torch.media.image_reader import ImageSource
from coseg_torch.media.source import Size
from coseg_torch.results import files
from coseg_torch.results.output_directory import OutputDirectory, get_staged_video_directory
from coseg_torch.results.records import FrameRecord, read_rows
from coseg_torch.results.replacement import ResultMerger, find_corrections, get_source_file_size, open_manifest
from coseg_torch.results.report.rendering import StagedVideo, write_report
from coseg_torch.results.result import Result
from coseg_torch.results.run_info import RunInfo
from coseg_torch.results.staging import STAGED_ROWS_FILE, STAGED_SUMMARY_FILE, STAGED_THUMBNAILS_DIRECTORY, VideoWriter
from coseg_torch.results.tables import write_tables
from coseg_torch.results.thumbnails import ThumbnailFrame


class ResultWriter:
    """Locks an output directory, stages a result beside the previous one, and replaces it on `commit`.

    Masks that the user edited are never replaced.

    Args:
        out: The output directory.
        signature: Identifies the run. Videos that an interrupted run with the same signature finished are reused.
        saves_model: False if the run saves no model, so that an existing model file is not a conflict.
    """

    def __init__(self, out: Path, signature: str, *, saves_model: bool = True) -> None:
        self._directory, self._signature = OutputDirectory(out), signature
        self._files = [name for name in files.TOP_LEVEL_FILES if saves_model or name != files.MODEL_FILE]
        self.model_path = self._directory.staging / files.MODEL_FILE

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(self._directory.acquire_lock(self._files))
            staging, signature = self._directory.staging, f"{files.VERSION} {self._signature}".encode()
            signature_path = staging / "signature"
            if staging.exists() and not (signature_path.is_file() and signature_path.read_bytes() == signature):
                signature_path.unlink(missing_ok=True)  # first, so that a half-removed video never counts as finished
                shutil.rmtree(staging)
            staging.mkdir(exist_ok=True)
            signature_path.write_bytes(signature)
            self._drop_unfinished()
            manifest = open_manifest(self._directory.path)
            if manifest:
                manifest.check_empty_masks()
            self._tracked_videos = {*manifest.videos, *manifest.detached_corrections} if manifest else set()
            corrections = (
                item for video in self._tracked_videos if manifest for item in find_corrections(manifest, video)
            )
            # Corrections made after this point are kept, but the run has not trained on them.
            self._initial_corrections = {(item.video, item.row.stem, item.row.digest) for item in corrections}
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._exit_stack:
            self._drop_unfinished()

    def create_video_writer(self, name: str) -> VideoWriter:
        files.get_mask_name(name, "0")
        self._directory.check_mask_directory(name)
        return VideoWriter(self._directory, name, is_tracked=name in self._tracked_videos)

    def commit(self, sources: Sequence[Source], info: RunInfo) -> Result:
        """Publish the finished videos among `sources`, in that order."""
        staging = self._directory.staging
        sources = [source for source in sources if self.create_video_writer(source.name).finished]
        if not sources:
            raise InputError("; ".join(f"{s.path}: {s.cause}" for s in info.skipped[:3]) or "no frame could be read")
        merger, collector = ResultMerger(self._directory), _RowCollector(info)
        with (staging / files.INDEX_FILE).open("wb") as index:
            videos = [self._merge_video(source, info, merger, index, collector) for source in sources]
        plan = merger.build_plan(collector.empty_mask_sizes)
        info = replace(info, categories=list(collector.categories))
        write_tables(
            staging, ((video.entry["name"], video.iter_rows()) for video in videos), collector.get_ascii_flags()
        )
        write_report(staging / files.REPORT_FILE, info, videos)
        # A run that saves no model keeps the existing one, which may be the model being applied.
        hashes = {
            name: value for name, value in self._directory.get_tracked_files().items() if name == files.MODEL_FILE
        }
        hashes |= {
            name: files.compute_content_hash(staging / name)
            for name in files.TOP_LEVEL_FILES
            if (staging / name).exists()
        }
        run = {
            "format": files.FORMAT,
            "version": files.VERSION,
            "coseg": version("coseg-torch"),
            "files": hashes,
            **asdict(replace(info, labels={}, marks=[])),
            "labels": {name: {int(k): bool(on) for k, on in frames.items()} for name, frames in info.labels.items()},
            "marks": [summary.to_json() for summary in info.marks],
            "empty_masks": sorted(collector.empty_mask_sizes),
            "videos": [video.entry for video in videos],
            "set_aside": [(item.video, item.fingerprint, item.row) for item in merger.detached_corrections],
        }
        files.write_json(staging / files.RUN_FILE, run)
        self._directory.commit_plan(plan)
        return Result(self._directory.path)

    def _merge_video(
        self, source: Source, info: RunInfo, merger: ResultMerger, index: BinaryIO, collector: "_RowCollector"
    ) -> StagedVideo:
        """Append a staged video's rows to the index."""
        directory = get_staged_video_directory(self._directory.staging, source.name)
        summary = json.loads((directory / STAGED_SUMMARY_FILE).read_bytes())
        thumbnail_frames = [ThumbnailFrame(**item) for item in summary.pop("thumbnails")]
        entry = _describe_source(source) | summary | {"present_frames": 0, "corrected": [], "offset": index.tell()}
        rows = _fill_row_defaults(read_rows(directory / STAGED_ROWS_FILE, summary["frames"]), source, info)
        last_track = max(summary["tracks"], len(info.categories))
        for row in merger.merge_video(source, entry["fingerprint"], rows, info, last_track):
            if row.legend:
                row = row._replace(used_in_training=(source.name, row.stem, row.digest) in self._initial_corrections)
                entry["corrected"].append(row.stem)
            if row.objects:
                entry["present_frames"] += 1
                entry["tracks"] = max(entry["tracks"], *(item.track for item in row.objects))
            collector.add_row(source.name, row)
            index.write(row.to_json_line())
        return StagedVideo(
            entry, self._directory.staging / files.INDEX_FILE, thumbnail_frames, directory / STAGED_THUMBNAILS_DIRECTORY
        )

    def _drop_unfinished(self) -> None:
        self.model_path.unlink(missing_ok=True)
        for attempt in self._directory.staging.glob("*.part"):
            shutil.rmtree(attempt, ignore_errors=True)


class _RowCollector:
    """Collects the names and sizes in a result's rows. Corrections may add categories to the run."""

    def __init__(self, info: RunInfo) -> None:
        self.categories, self._videos, self._stems = dict.fromkeys(info.categories), True, True
        self.empty_mask_sizes: set[Size] = set()

    def add_row(self, video: str, row: FrameRecord) -> None:
        self._videos &= video.isascii()
        if row.file_size:
            self._stems &= row.stem.isascii()
        else:
            self.empty_mask_sizes.add(row.size)
        for item in row.objects:
            self.categories.setdefault(item.category)

    def get_ascii_flags(self) -> dict[str, bool]:
        """Return, by file name, whether each table contains only ASCII."""
        categories = "".join(self.categories).isascii()
        return {files.FRAMES_FILE: self._videos and self._stems, files.OBJECTS_FILE: self._videos and categories}


def _fill_row_defaults(rows: Iterator[FrameRecord], source: Source, info: RunInfo) -> Iterator[FrameRecord]:
    """Fill in the category names and source file sizes, which `VideoWriter` does not know."""
    for row in rows:
        if row.objects and not row.objects[0].category:
            names = [info.categories[0 if info.instances else item.value - 1] for item in row.objects]
            row = row._replace(objects=tuple(o._replace(category=n) for o, n in zip(row.objects, names, strict=True)))
        yield (
            row._replace(source_file_size=get_source_file_size(source, row.stem))
            if isinstance(source, ImageSource)
            else row
        )


def _describe_source(source: Source) -> dict[str, Any]:
    """Return the run.json keys that an export needs to reopen the source."""
    entry = {"name": source.name, "path": source.path, "fingerprint": source.get_fingerprint(), "fps": source.fps}
    images = source.images if source.is_photo_collection and isinstance(source, ImageSource) else {}
    photos = {stem: path for stem, path in images.items() if isinstance(path, Path)}
    return entry | {"unordered": source.is_photo_collection, "photos": photos}
