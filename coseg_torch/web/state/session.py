"""The state behind the page, kept in sync with the disk: inputs, labels, result, and whether they match."""

import threading
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

from coseg_torch.annotations import list_mask_paths
from coseg_torch.annotations.label import DEFAULT_CATEGORY
from coseg_torch.errors import InputError
from coseg_torch.media import Frame
from coseg_torch.pipeline.progress import ProgressCallback
from coseg_torch.queries import check_naming_enabled, parse_queries
from coseg_torch.results import Result, find_stale_causes, mark_outdated, preview_export, write_export
from coseg_torch.results.files import RUN_FILE
from coseg_torch.results.output_directory import OutputDirectory
from coseg_torch.settings import Resources, Settings
from coseg_torch.web.backend import PipelineBackend
from coseg_torch.web.frame_masks import FrameMasks
from coseg_torch.web.frame_reader import FrameReader
from coseg_torch.web.state.categories import CategoryTable
from coseg_torch.web.state.inputs import InputWatcher, VersionedSource, stat_file
from coseg_torch.web.state.label_store import LABELS_FILE, LabelState, LabelStore
from coseg_torch.web.state.previews import PreviewWorker
from coseg_torch.web.state.propagation import PropagationWorker
from coseg_torch.web.state.result_view import ResultView
from coseg_torch.web.state.search import Search, SearchFunction, SearchWorker
from coseg_torch.web.state.shots import ShotScanner
from coseg_torch.web.state.tasks import TaskRunner
from coseg_torch.web.state.tracks import Track

_MAX_FRAME_PIXELS = 1920 * 1080
_MAX_THUMBNAIL_PIXELS = 400 * 240
_LOOKBEHIND_FRAMES = 12
_SYNC_DUTY_CYCLE = 0.05  # the largest fraction of the time that checking the disk may take
_MAX_SYNC_INTERVAL = 10.0  # seconds


@dataclass(frozen=True)
class SessionSnapshot:
    """All that the page shows at one moment. It is replaced and never mutated, so requests need no lock."""

    result_view: ResultView
    label_state: LabelState
    instances: bool
    stale_causes: tuple[str, ...] = ()  # keys of `stale_notice.STALE_CAUSES`
    label_error: str | None = None

    @cached_property
    def categories(self) -> CategoryTable:
        return CategoryTable(self.label_state, self.result_view)

    def list_tracks(self, category: str) -> list[Track]:
        return self.result_view.list_tracks(self.categories.get_result_categories(category))

    def get_track(self, category: str, video: str, track_id: str) -> Track:
        for track in self.list_tracks(category):
            if (track.video.name, track.id) == (video, track_id):
                return track
        raise InputError(f"the result has no such track of {category} in {video} any more")


class Session:
    """`queries` maps categories to add to their search texts."""

    def __init__(
        self, backend: PipelineBackend, instances: bool = False, queries: Mapping[str, str] | None = None
    ) -> None:
        self.backend = backend
        self.output_directory = directory = backend.output_directory
        if any(path.exists() and not path.is_dir() for path in (directory, *directory.parents)):
            raise InputError(f"{directory}: cannot be used as the output directory (a file is in the way)")
        resources, overrides = Resources.split_options(dict(backend.options))
        self._settings = Settings.from_preset(overrides.pop("preset", "default"), **overrides)
        check_naming_enabled(queries or {}, self._settings)
        self.can_search, self.initial_search = self._settings.naming, next(iter(queries or ()), None)
        excluded = [Path(path) for path in (directory, resources.cache_dir, resources.weights) if path is not None]
        self.inputs = InputWatcher(backend.inputs, backend.photos, lambda: excluded + _list_external_masks(directory))
        self.label_store = LabelStore(directory, self.inputs.listing, backend.photos)
        if queries:
            table = CategoryTable(self.label_store.state, ResultView(self.inputs.listing))
            self.label_store.initialize_categories(**table.plan_addition(queries))
        self.previews, self.propagation = PreviewWorker(backend.create_previewer()), PropagationWorker()
        self.shots, self.searches = ShotScanner(), SearchWorker(backend.create_searcher)
        self.tasks = TaskRunner(backend.import_pipeline, self.sync_with_disk)
        self._instances: bool | None = instances or None  # None follows the result
        self._get_reader = lru_cache(2)(lambda video: FrameReader(video.source, _MAX_FRAME_PIXELS, _LOOKBEHIND_FRAMES))
        self._get_thumbnail_reader = lru_cache(4)(lambda video: FrameReader(video.source, _MAX_THUMBNAIL_PIXELS))
        self._sync_lock, self._next_sync_time, self._has_synced = threading.Lock(), 0.0, False
        self.snapshot, self.revision = self._build_snapshot(ResultView(self.inputs.listing)), uuid.uuid4().hex

    def get_status(self) -> dict[str, Any]:
        """Cheap enough to poll. The page fetches everything else again when `revision` changes."""
        loading = self._has_new_result()  # also after a run in a terminal
        if (loading or time.monotonic() > self._next_sync_time) and not self._sync_lock.locked():
            threading.Thread(target=self.sync_with_disk, daemon=True).start()
        return {"task": self.tasks.get_status(), "loading": loading, "revision": self.revision}

    def sync_with_disk(self) -> None:
        """Reload whatever has changed on disk, and record in the result whether it is stale."""
        with self._sync_lock:
            start = time.thread_time()
            self.inputs.refresh_listing()
            listing, result_view = self.inputs.listing, self.snapshot.result_view
            OutputDirectory(self.output_directory).wait_until_published()
            if result_view.listing is not listing or self._has_new_result():
                result_view = ResultView(listing, self.output_directory)
            with self.label_store.lock:  # so that no edit sees labels and inputs of different moments
                self.label_store.sync_with_disk(listing)
                if result_view is not self.snapshot.result_view:
                    self._import_labels(result_view)
                    result_view.compute_suggestions(self.label_store.state.labels)
                snapshot = self._build_snapshot(result_view)
                self._publish_snapshot(snapshot, self._record_staleness(snapshot))
                interval = min((time.thread_time() - start) / _SYNC_DUTY_CYCLE, _MAX_SYNC_INTERVAL)
                self._next_sync_time, self._has_synced = time.monotonic() + interval, True

    @contextmanager
    def lock_labels(self) -> Iterator[None]:
        """Lock the labels for an edit. Other requests continue meanwhile, from the last snapshot."""
        if not self._has_synced:
            self.sync_with_disk()  # an earlier run's labels are imported first
        with self.label_store.lock:
            self.label_store.sync_with_disk(self.label_store.targets.listing)
            self._publish_edit()
            yield
            self._publish_edit()

    def set_instances(self, instances: bool) -> None:
        with self.lock_labels():
            self._instances = instances

    def get_video(self, name: str, version: str | None = None) -> VersionedSource:
        return self.snapshot.result_view.listing.get_video(name, version)

    def poll_cuts(self, video: VersionedSource) -> tuple[list[int] | None, int]:
        """Return the indices of the frames that start a shot (None during the scan), and the scanned frame count."""
        records = self.snapshot.result_view.get_video(video)
        if video.photos:
            return list(range(1, len(video.photos))), 0
        if records and len(records) == video.source.count_frames():  # with `every`, the recorded cuts are inexact
            return list(records.cuts), 0
        return self.shots.poll_cuts(video)

    def prepare_frame(self, video: VersionedSource, frame_index: int) -> None:
        """Prepare the frame for a click and then, once there is something to find, start the next run's process."""
        with suppress(CancelledError):
            self.previews.prepare_frame(video, frame_index).result()
            if self.snapshot.label_state.labels or self.snapshot.categories.queries:
                self.tasks.prestart_process()

    def read_frame(self, video: VersionedSource, index: int, thumbnail: bool = False) -> Frame:
        if frame := (self._get_thumbnail_reader if thumbnail else self._get_reader)(video).read_frame(index):
            return frame
        name = video.photos[index][0] if index < len(video.photos) else f"frame {index} of {video.name}"
        raise InputError(f"{name} cannot be read")

    def get_frame_masks(self, video: VersionedSource, index: int, thumbnail: bool = False) -> FrameMasks:
        snapshot = self.snapshot
        record = snapshot.result_view.get_record(video, index)
        size = record.size if record else self.read_frame(video, index, thumbnail).size
        return FrameMasks(video, index, size, snapshot.categories, self.previews, self.propagation)

    def require_search(self) -> None:
        if not self.can_search:
            raise InputError("searching needs SigLIP 2, which this preset does not use")

    def validate_query(self, text: str) -> str:
        """Return a category's search text as a run will record it. "" is none."""
        if not text.strip():
            return ""
        self.require_search()
        return parse_queries({DEFAULT_CATEGORY: text})[DEFAULT_CATEGORY]

    def start_search(self, function: SearchFunction) -> Search:
        return self.searches.start_search(self.snapshot.result_view.listing, function)

    def start_run(self) -> None:
        self.sync_with_disk()
        snapshot = self.snapshot
        if error := snapshot.label_error or self.inputs.listing.error:
            raise InputError(error)
        arguments = snapshot.label_state.labels, snapshot.categories.queries, snapshot.instances
        backup_labels = snapshot.result_view.id is None or snapshot.result_view.id != self.label_store.known_result_id
        self.tasks.start_run(partial(self.backend.run_pipeline, *arguments, backup_labels=backup_labels))
        self.searches.stop_search()  # the run completes the same index

    def load_result(self) -> Result:
        """Return the result, once its directory records the latest edits."""
        self.sync_with_disk()
        if (result := self.snapshot.result_view.result) is None:
            raise InputError("there is no result to export yet")
        return result

    def start_export(self, format: str, path: Path, options: dict[str, Any]) -> None:
        """Raise InputError for a bad `path` or option before the export starts."""
        result = self.load_result()
        preview_export(result, format, path, **options)

        def write_files(progress: ProgressCallback) -> str:
            summary = write_export(result, format, path, progress=progress, **options)
            count = sum(split.images for split in summary.splits.values())
            return f"Wrote {count:,} {summary.unit}{'s' * (count != 1)} to {path}."

        self.tasks.start_export(write_files)

    def close(self) -> None:
        for worker in (self.propagation, self.previews, self.searches, self.tasks, self.shots):
            worker.close()
        if self._has_synced and not self._next_sync_time:
            self.sync_with_disk()  # so that the result records the last edit
        self.label_store.close()

    def _import_labels(self, view: ResultView) -> None:
        if view.id and view.file_stat:
            if self.tasks.is_running and view.id != self.snapshot.result_view.id:  # the page's own run
                self.label_store.record_result(view.id)
            self.label_store.import_labels(view.id, view.file_stat.modified_ns, view.iter_labels)

    def _has_new_result(self) -> bool:
        return self.snapshot.result_view.file_stat != stat_file(self.output_directory / RUN_FILE)

    def _record_staleness(self, snapshot: SessionSnapshot) -> tuple[str, ...]:
        """Compare the result with the page's state, and record the differences for the report and for exports."""
        view, labels = snapshot.result_view, snapshot.label_state.labels
        if not view.result:
            return ()
        try:
            causes = [
                *find_stale_causes(view.result, labels, preset=self._settings.preset),
                *_list_option_causes(snapshot),
            ]
            causes += ["videos"] * (not view.covers_listing)
            mark_outdated(view.result, causes, labels, category_names=snapshot.categories.current_names)
        except (InputError, OSError):  # a newer result is being published, or the directory is read-only
            return self.snapshot.stale_causes
        return tuple(causes)

    def _build_snapshot(self, result_view: ResultView) -> SessionSnapshot:
        """The caller holds the label store's lock."""
        instances = result_view.has_instances if self._instances is None else self._instances
        return SessionSnapshot(result_view, self.label_store.state, instances, label_error=self.label_store.error)

    def _publish_edit(self) -> None:
        """Until `sync_with_disk` has compared them, edited labels are assumed to differ from the result's."""
        previous, snapshot = self.snapshot, self._build_snapshot(self.snapshot.result_view)
        causes = {*previous.stale_causes} - {*_list_option_causes(previous)} | {*_list_option_causes(snapshot)}
        if list(snapshot.label_state.labels) != list(previous.label_state.labels):
            causes.add("labels")
        self._publish_snapshot(snapshot, causes)
        self._next_sync_time = 0

    def _publish_snapshot(self, snapshot: SessionSnapshot, stale_causes: Iterable[str]) -> None:
        previous = self.snapshot
        snapshot = replace(snapshot, stale_causes=tuple(sorted(stale_causes)) if snapshot.result_view.result else ())
        if snapshot != previous:
            if (snapshot.label_state, snapshot.result_view) != (previous.label_state, previous.result_view):
                self.tasks.clear_status()
            self.snapshot, self.revision = snapshot, uuid.uuid4().hex


def _list_option_causes(snapshot: SessionSnapshot) -> list[str]:
    """Return the stale causes that need no comparison of labels or files."""
    differs = {
        "instances": snapshot.instances != snapshot.result_view.has_instances,
        "categories": snapshot.categories.differs_from_result,
    }
    return [cause for cause, is_different in differs.items() if is_different]


def _list_external_masks(output_directory: Path) -> list[Path]:
    """A run excludes its labels' masks from its inputs, and the page must index photos as the run does."""
    with suppress(InputError):
        paths = list_mask_paths([output_directory / LABELS_FILE])
        return [path for path in paths if not path.resolve().is_relative_to(output_directory.resolve())]
    return []
