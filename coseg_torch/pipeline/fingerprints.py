"""Content hashes of sources and weights. The cache remembers those of large videos, so that they are read once."""

import time
import zlib
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

import torch
from torch import Tensor

from coseg_torch.media import Source
from coseg_torch.pipeline.feature_cache import FeatureCache

_FILE_KEY = "fingerprints-1"
_MIN_REMEMBERED_BYTES = 4 << 20
"""Smaller files are hashed in every run, which takes about as long as opening them."""
_MIN_FILE_AGE_SECONDS = 3
"""A file system's clock can tick as slowly as every 2 s, and would hide a second change within one tick."""
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class SourceFingerprint:
    digest: str
    frame_count: int
    unsaved_key: str | None = None
    """The file's state before it was hashed, if the cache should remember the hash."""


def _describe_file_state(path: Path | None) -> str | None:
    """Return a string that any write to the file changes, or None if its hash is not to be remembered."""
    if path is None or not path.is_file():
        return None
    status = path.stat()
    if status.st_size < _MIN_REMEMBERED_BYTES or time.time() - status.st_ctime < _MIN_FILE_AGE_SECONDS:
        return None
    return repr((str(path.resolve()), status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns))


def get_source_fingerprint(cache: FeatureCache, source: Source) -> SourceFingerprint:
    """Look up or compute the hash and the frame count of `source`, without writing to the cache."""
    key = _describe_file_state(source.path)
    if key and (stored := cache.load(key, Tensor, _CPU, _FILE_KEY)) is not None:
        frame_count, *characters = stored.tolist()
        return SourceFingerprint(bytes(characters).decode(), frame_count)
    return SourceFingerprint(source.get_fingerprint(), source.count_frames(), key)


def save_source_fingerprint(cache: FeatureCache, fingerprint: SourceFingerprint) -> None:
    if fingerprint.unsaved_key:
        value = torch.tensor([fingerprint.frame_count, *fingerprint.digest.encode()])
        cache.save(fingerprint.unsaved_key, value, _FILE_KEY)


@lru_cache(maxsize=16)
def _compute_crc32(path: Path, _change_time: int) -> int:
    checksum = 0
    with path.open("rb") as file:
        for chunk in iter(partial(file.read, 1 << 20), b""):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def compute_file_checksum(path: Path) -> int:
    """Return the CRC-32 of a weights file, which is several times as fast to compute as a cryptographic hash."""
    return _compute_crc32(path, path.stat().st_ctime_ns)
