"""The output directory: locking, file ownership and crash-safe publication.

A run builds its result in DIR/.coseg/staging and then renames that to DIR/.coseg/ready. Before the rename, the previous
result is untouched. After it, `publish_ready_result` moves the files into DIR, and the next process to open DIR
completes an interrupted publication. run.json is removed first and restored last, so its presence implies completeness.
"""

import hashlib
import itertools
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from coseg_torch.errors import InputError
from coseg_torch.media.source import Size
from coseg_torch.results.files import (
    EMPTY_MASKS_DIRECTORY,
    INDEX_FILE,
    OBJECTS_FILE,
    PUBLISH_STAMP_FILE,
    RUN_FILE,
    STALE_NOTICE_FILE,
    TOP_LEVEL_FILES,
    compute_content_hash,
    get_empty_mask_name,
    get_file_identity,
    get_mask_name,
    list_entry_names,
    read_run_file,
)

STAGED_MASKS_DIRECTORY = "masks"  # inside a staged video's directory
_PLAN_FILE = "plan.json"
_CLEARED_FLAG_FILE = "cleared"


class PublishPlan(NamedTuple):
    """The file operations of a publication besides moving staged files. Masks are listed by video and stem."""

    keep: dict[str, list[str]]  # for every new video, the corrections that override staged masks
    remove: dict[str, list[str]]  # generated masks that the new result does not have
    back_up: dict[str, list[str]]  # corrections whose source video has been replaced
    write_stamp: bool = True  # whether every mask matches its row
    drop: Sequence[str] = ()  # tracked top-level files that the new result does not have
    previous_empty_sizes: Sequence[Size] = ()  # of the shared empty masks to remove


def get_staged_video_directory(staging: Path, video: str) -> Path:
    """Return a video's staging directory. Names are hashed, because one may be a path prefix of another."""
    return staging / hashlib.sha256(video.encode(errors="surrogateescape")).hexdigest()[:24]


def back_up_file(path: Path) -> None:
    """Copy a file that contains user edits to <stem>-backup-<first unused number>."""
    shutil.copyfile(path, _find_backup_path(path))


def _find_backup_path(path: Path) -> Path:
    candidates = (path.with_stem(f"{path.stem}-backup-{number}") for number in itertools.count(1))
    return next(candidate for candidate in candidates if not os.path.lexists(candidate))


def _check_plain_directory(path: Path) -> None:
    if path.is_symlink() or (path.exists() and not path.is_dir()):
        raise make_conflict_error(path)


class OutputDirectory:
    def __init__(self, path: Path) -> None:
        self.path = Path(path).absolute()
        self.private_directory = self.path / ".coseg"
        self.staging, self.ready = self.private_directory / "staging", self.private_directory / "ready"

    @contextmanager
    def acquire_lock(self, files: Iterable[str]) -> Iterator[None]:
        """Lock the directory for one run that will write masks and the top-level `files`."""
        if not self.private_directory.is_dir():
            self.check_file_conflicts(files)  # before anything is created, so that an error leaves no files
        try:
            self.private_directory.mkdir(parents=True, exist_ok=True)
            lock = self._get_run_lock().acquire(timeout=0)
        except Timeout:
            raise InputError(
                f"{self.path}: another coseg run is writing here; wait, or use another directory"
            ) from None
        except (FileExistsError, NotADirectoryError, PermissionError) as error:
            raise InputError(f"{self.path}: cannot be used as the output directory ({error.strerror})") from error
        with lock:
            self.publish_ready_result()
            self.check_file_conflicts(files)
            yield

    def wait_until_published(self) -> None:
        """Complete an interrupted publication, or wait for one in progress. Call before reading."""
        while self.ready.is_dir():
            with suppress(Timeout), self._get_run_lock().acquire(timeout=0.1):
                self.publish_ready_result()

    def get_tracked_files(self) -> dict[str, str]:
        """Map the top-level files that the current result lists to their SHA-256 when written."""
        return dict(read_run_file(self.path).get("files", {})) if os.path.lexists(self.path / RUN_FILE) else {}

    def check_file_conflicts(self, files: Iterable[str]) -> None:
        tracked = self.get_tracked_files()
        for name in files:
            if name not in tracked and os.path.lexists(self.path / name):
                raise make_conflict_error(self.path / name)
        self.check_mask_directory("")
        _check_plain_directory(self.path / EMPTY_MASKS_DIRECTORY)

    def check_mask_directory(self, video: str) -> None:
        """Raise InputError if any component of masks/<video>/ is a file or a symlink."""
        directory = self.path
        for part in Path("masks", video).parts:
            directory = directory / part
            _check_plain_directory(directory)

    def commit_plan(self, plan: PublishPlan) -> None:
        """Replace the previous result with the complete one in `staging`."""
        files = [name for name in TOP_LEVEL_FILES if (self.staging / name).exists()]
        self.check_file_conflicts(files)
        tracked = self.get_tracked_files()
        # A copy of a version 1 result has neither of these.
        drop = [name for name in (OBJECTS_FILE, INDEX_FILE) if name in tracked and name not in files]
        for name, written_hash in tracked.items():
            if (
                name in (*files, *drop)
                and (self.path / name).is_file()
                and compute_content_hash(self.path / name) != written_hash
            ):
                back_up_file(self.path / name)
        (self.staging / _PLAN_FILE).write_text(json.dumps(plan._replace(drop=drop)))
        with self.get_publish_lock():
            self.staging.rename(self.ready)
            try:
                self.publish_ready_result()
            except KeyboardInterrupt:
                self.publish_ready_result()  # only renames remain, and stopping here would leave no readable result
                raise

    def get_publish_lock(self) -> FileLock:
        """Return the lock to hold while the visible files change."""
        self.private_directory.mkdir(exist_ok=True)
        return FileLock(self.private_directory / "publishing", thread_local=False)

    def publish_ready_result(self) -> None:
        """Move a committed result into the directory. Idempotent after a crash at any point."""
        if (self.ready / RUN_FILE).exists():
            plan = self._read_plan()
            for name in (
                RUN_FILE,
                PUBLISH_STAMP_FILE,
                STALE_NOTICE_FILE,
                *(name for name in TOP_LEVEL_FILES if name in plan.drop),
            ):
                (self.path / name).unlink(missing_ok=True)
            if not (self.ready / _CLEARED_FLAG_FILE).exists():
                self._remove_old_masks(plan)
                (self.ready / _CLEARED_FLAG_FILE).touch()
            for video in sorted(plan.keep):  # parent directories first
                self._move_masks(video, plan.keep[video])
            for name in list_entry_names(self.ready / EMPTY_MASKS_DIRECTORY):
                (self.path / EMPTY_MASKS_DIRECTORY).mkdir(exist_ok=True)
                (self.ready / EMPTY_MASKS_DIRECTORY / name).replace(self.path / EMPTY_MASKS_DIRECTORY / name)
            for name in (*TOP_LEVEL_FILES, RUN_FILE):
                if (self.ready / name).exists():
                    (self.ready / name).replace(self.path / name)
            if plan.write_stamp:
                (self.path / PUBLISH_STAMP_FILE).write_text(json.dumps(get_file_identity(self.path / RUN_FILE)))
        if self.ready.exists():
            shutil.rmtree(self.ready)

    def _read_plan(self) -> PublishPlan:
        if (self.ready / _PLAN_FILE).exists():
            return PublishPlan(*json.loads((self.ready / _PLAN_FILE).read_bytes()))
        videos = read_run_file(self.ready)["videos"]  # a run of format version 1 was interrupted here
        return PublishPlan({video["name"]: [] for video in videos}, {}, {}, write_stamp=False)

    def _remove_old_masks(self, plan: PublishPlan) -> None:
        with suppress(InputError, OSError):
            _check_plain_directory(self.path / EMPTY_MASKS_DIRECTORY)
            for size in plan.previous_empty_sizes:
                (self.path / get_empty_mask_name(size)).unlink(missing_ok=True)
            (self.path / EMPTY_MASKS_DIRECTORY).rmdir()
        for video, stems in plan.back_up.items():
            self.check_mask_directory(video)
            for path in (self.path / get_mask_name(video, stem) for stem in stems):
                with suppress(FileNotFoundError):  # moved before a crash
                    path.rename(_find_backup_path(path))
        for video, stems in plan.remove.items():
            with suppress(InputError):  # never follow a symlink
                self.check_mask_directory(video)
                for stem in stems:
                    (self.path / get_mask_name(video, stem)).unlink(missing_ok=True)
                with suppress(OSError):
                    for directory in (Path(video), *Path(video).parents[:-1]):
                        (self.path / "masks" / directory).rmdir()

    def _move_masks(self, video: str, keep: list[str]) -> None:
        staged, target = get_staged_video_directory(self.ready, video), (self.path / get_mask_name(video, "0")).parent
        target.parent.mkdir(parents=True, exist_ok=True)
        if (staged / STAGED_MASKS_DIRECTORY).is_dir():  # else moved before a crash, or staged by format version 1
            staged /= STAGED_MASKS_DIRECTORY
            if not target.is_dir():
                staged.rename(target)
        target.mkdir(exist_ok=True)
        for name in list_entry_names(staged) - {f"{stem}.png" for stem in keep}:
            if name.endswith(".png"):
                os.replace(f"{staged}/{name}", f"{target}/{name}")  # noqa: PTH105 (faster)

    def _get_run_lock(self) -> FileLock:
        return FileLock(self.private_directory / "lock", thread_local=False)


def make_conflict_error(path: Path) -> InputError:
    return InputError(f"{path}: not written by coseg, and a run would replace it; move it, or use another directory")
