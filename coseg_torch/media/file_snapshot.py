"""Detect that an input file changed after it was opened."""

from pathlib import Path
from typing import NamedTuple

from coseg_torch.media.source import SourceChangedError, hash_file


class _FileStatus(NamedTuple):
    size: int
    modification_time: int
    inode: int
    change_time: int  # also advances when a writer restores the modification time, as `cp -p` does


class FileSnapshot:
    """The state of a file when it was opened. It can be pickled."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._status = _read_status(path)
        self._digest: str | None = None

    def get_digest(self) -> str:
        """Return the SHA-256 of the content, computed once, or "" if the file cannot be read."""
        if self._digest is None:
            digest = self._hash_current_content()
            self.check_unchanged()
            self._digest = digest
        return self._digest

    def check_unchanged(self) -> None:
        if self.has_changed():
            raise SourceChangedError.from_path(self.path)

    def has_changed(self) -> bool:
        """Check with one `stat` call. After `get_digest`, a file with new metadata but equal content is unchanged."""
        status = _read_status(self.path)
        if status == self._status:
            return False
        if status is None or self._status is None or status.size != self._status.size:
            return True
        if self._digest is None:
            return status._replace(change_time=0) != self._status._replace(change_time=0)
        if self._hash_current_content() != self._digest:
            return True
        self._status = status
        return False

    def _hash_current_content(self) -> str:
        try:
            return hash_file(self.path)
        except OSError:  # decoding reports the cause
            return ""


def _read_status(path: Path) -> _FileStatus | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return _FileStatus(status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns)
