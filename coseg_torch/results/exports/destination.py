"""An export's destination: it is built in a hidden directory, and appears at its path only when complete."""

import os
import shutil
import struct
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from coseg_torch.errors import InputError
from coseg_torch.media.directory_scan import EXPORT_MARKER
from coseg_torch.results.files import list_entry_names

_STAGING_PREFIX = ".coseg-export-"
_LOCK_FILE = "lock"  # in a staging directory; held while its export runs
_CONTENT_DIRECTORY = "export"
_READY_DIRECTORY = "ready"  # the complete content, while it moves into an existing directory


def check_destination(path: Path) -> None:
    """Raise InputError unless `path` is new or an empty directory, and is writable. Changes nothing."""
    existing = next(parent for parent in (path, *path.parents) if os.path.lexists(parent))
    if existing == path:
        entries = list_entry_names(path) if path.is_dir() else {path.name}
        if any(not name.startswith(_STAGING_PREFIX) for name in entries):
            raise InputError(f"{path}: already exists; remove it, or export to another path")
    if not existing.is_dir():
        raise InputError(f"{path}: cannot be written ({existing} is not a directory)")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(f"{path}: cannot be written (no permission for {existing})")


def recover_killed_exports(path: Path) -> None:
    """Remove the staging directories in and beside `path` whose process has died, completing any final move."""
    for parent in (path, path.parent):
        for staging in parent.glob(f"{_STAGING_PREFIX}*") if parent.is_dir() else ():
            try:
                with FileLock(staging / _LOCK_FILE).acquire(timeout=0):
                    _move_ready_entries(staging)
            except Timeout:
                if parent == path:
                    raise InputError(f"{path}: another export is writing here") from None
            except OSError:
                continue  # another user's, or already removed
            else:
                shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def stage_export(path: Path, suffix: str | None) -> Iterator[Path]:
    """Yield an empty directory, whose content becomes `path` on success: one file if `suffix` is set."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary = tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=path if path.is_dir() else path.parent)
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"{path}: cannot be written ({error.strerror})") from error
    staging = Path(temporary.name)
    with temporary, FileLock(staging / _LOCK_FILE):
        (content := staging / _CONTENT_DIRECTORY).mkdir()
        yield content
        if suffix:
            _pack_single_file(content, suffix).rename(path)
        elif staging.parent == path:  # it may be a mount point, or the shell's working directory
            content.rename(staging / _READY_DIRECTORY)
            try:
                _move_ready_entries(staging)
            finally:
                _move_ready_entries(staging)  # after Ctrl-C, only renames remain
        else:
            content.rename(path)


def _move_ready_entries(staging: Path) -> None:
    for name in list_entry_names(staging / _READY_DIRECTORY):
        if not os.path.lexists(staging.parent / name):
            (staging / _READY_DIRECTORY / name).rename(staging.parent / name)


def _pack_single_file(content: Path, suffix: str) -> Path:
    """Return the one file of an export. Archives and videos end with the marker that input discovery skips."""
    if suffix == ".zip":
        with zipfile.ZipFile(content.with_suffix(suffix), "w") as archive:  # the images are already compressed
            archive.comment = EXPORT_MARKER
            for path in sorted(content.rglob("*")):
                archive.write(path, path.relative_to(content))
        return content.with_suffix(suffix)
    path = next(path for path in content.rglob("*") if path.is_file())
    if suffix == ".mp4":
        with path.open("ab") as file:
            file.write(struct.pack(">I4s", 8 + len(EXPORT_MARKER), b"free") + EXPORT_MARKER)  # a box that players skip
    return path
