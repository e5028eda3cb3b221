"""The size-bounded cache directory: one `RecordFile` of compressed tensors per video or photo."""

import hashlib
import math
import os
import threading
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path
from typing import TypeVar

import safetensors.numpy
import torch
from torch import Tensor

from coseg_torch.utils.record_file import HEADER_BYTES, RecordFile
from coseg_torch.utils.serialization import flatten_tensors, unflatten_tensors
from coseg_torch.utils.tensor_ops import upload_array
from coseg_torch.utils.timing import time_stage

Value = TypeVar("Value")
_SUFFIX = ".coseg-cache"
_MAX_OVERFLOW_BYTES = 32 << 20
_ZLIB_MEMORY_LEVEL = 5
"""Small blocks, each with its own Huffman table, follow the falling variance of a factorization's components."""


def hash_parts(*parts: object) -> str:
    """Hash the `repr` of `parts`. The result is the same in every release."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@cache
def _hash_source_code() -> str:
    paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def make_cache_key(*parts: object) -> str:
    """Hash `parts` and the package's source code, for values that have no explicit version, such as staged masks."""
    return hash_parts(_hash_source_code(), parts)


@dataclass(frozen=True)
class FeatureCache:
    """Holds at most `limit_bytes`. Files that this run has not used are evicted first; then nothing is added.

    A value is a tensor, or a dataclass or tuple of values. It is stored under `key` in the file `file_key`, which
    defaults to a file of its own. All methods are thread-safe.
    """

    directory: Path
    limit_bytes: int
    start_time: float = field(default_factory=time.time)

    def has_entry(self, key: str, file_key: str | None = None) -> bool:
        """Return whether the entry is on disk and undamaged."""
        return _open_file(self, file_key or key).read(key) is not None

    def load(
        self, key: str, value_type: type[Value], device: torch.device, file_key: str | None = None
    ) -> Value | None:
        """Return the entry on `device`, or None if it is missing or damaged."""
        with time_stage("cache"):
            payload = _get_overflow(self).payloads.get((file_key, key)) or _open_file(self, file_key or key).read(key)
            if payload is None:
                return None
            arrays = safetensors.numpy.load(zlib.decompress(payload))
            return _restore_value(value_type, {name: upload_array(array, device) for name, array in arrays.items()})

    def save(self, key: str, value: Value, file_key: str | None = None, max_file_bytes: float = math.inf) -> Value:
        """Store `value`, and return it as `load` would, with float32 rounded to half precision.

        If the cache is full or the file would exceed `max_file_bytes`, it goes to a bounded buffer in memory instead.
        """
        with time_stage("cache"):
            tensors = {
                name: (tensor.half() if tensor.dtype == torch.float32 else tensor).contiguous()
                for name, tensor in flatten_tensors(value).items()
            }
            compressor = zlib.compressobj(strategy=zlib.Z_RLE, memLevel=_ZLIB_MEMORY_LEVEL)
            content = safetensors.numpy.save({name: tensor.cpu().numpy() for name, tensor in tensors.items()})
            payload, file = compressor.compress(content) + compressor.flush(), _open_file(self, file_key or key)
            size = HEADER_BYTES + len(payload)
            if file.get_size() + size <= max_file_bytes and _get_quota(self).reserve_bytes(size):
                self.directory.mkdir(parents=True, exist_ok=True)
                file.append_record(key, payload)
                _mark_used(file.path)
            else:
                _get_overflow(self).add_payload((file_key, key), payload)
            return _restore_value(type(value), tensors)

    def get_or_compute(
        self, key: str, value_type: type[Value], compute: Callable[[], Value], device: torch.device
    ) -> Value:
        value = self.load(key, value_type, device)
        return self.save(key, compute()) if value is None else value

    def list_files(self) -> list[tuple[float, int, Path]]:
        """Return the last access time, size and path of each file, least recently used first."""
        files = []
        for path in self.directory.glob(f"*{_SUFFIX}"):
            with suppress(FileNotFoundError):  # another worker may evict it concurrently
                status = path.stat()
                files.append((status.st_mtime, status.st_size, path))
        return sorted(files)

    def get_total_bytes(self) -> int:
        return sum(size for _, size, _ in self.list_files())

    def get_path(self, file_key: str) -> Path:
        return self.directory / f"{file_key}{_SUFFIX}"


def _restore_value(value_type: type[Value], tensors: dict[str, Tensor]) -> Value:
    widened = {name: t.float() if t.dtype == torch.float16 else t for name, t in tensors.items()}
    return unflatten_tensors(value_type, widened)


def _mark_used(path: Path) -> None:
    """Set the modification time by this machine's clock, which `start_time` also comes from."""
    with suppress(FileNotFoundError):
        try:
            os.utime(path, (time.time(),) * 2)
        except PermissionError:  # only the owner may set an explicit time
            with suppress(PermissionError):
                os.utime(path)


@lru_cache(maxsize=64)
def _open_file(feature_cache: FeatureCache, file_key: str) -> RecordFile:
    file = RecordFile(feature_cache.get_path(file_key))
    _mark_used(file.path)
    return file


class _Quota:
    """The bytes that this process may still add to the cache in one run."""

    def __init__(self, feature_cache: FeatureCache) -> None:
        self._is_exhausted = False
        self._cache, self._lock = feature_cache, threading.Lock()
        self._remaining_bytes = 0  # may be written before the directory is measured again

    def reserve_bytes(self, size: int) -> bool:
        with self._lock:
            if size > self._remaining_bytes and not self._is_exhausted:
                self._remaining_bytes = self._evict_files(max(size, self._cache.limit_bytes // 100))
                self._is_exhausted = size > self._remaining_bytes
            self._remaining_bytes -= size
            return not self._is_exhausted

    def _evict_files(self, requested: int) -> int:
        """Evict files of earlier runs, oldest first. Other workers write too, so grant no more than `requested`."""
        files = self._cache.list_files()
        free_bytes = self._cache.limit_bytes - sum(size for _, size, _ in files)
        for access_time, size, path in files:
            if free_bytes < requested and access_time < self._cache.start_time:
                path.unlink(missing_ok=True)
                free_bytes += size
        return min(free_bytes, requested)


@lru_cache(maxsize=8)
def _get_quota(feature_cache: FeatureCache) -> _Quota:
    return _Quota(feature_cache)


class _OverflowBuffer:
    """The most recent payloads that were not written to disk."""

    def __init__(self) -> None:
        self.payloads: dict[tuple[str | None, str], bytes] = {}
        self._total_bytes, self._lock = 0, threading.Lock()

    def add_payload(self, key: tuple[str | None, str], payload: bytes) -> None:
        with self._lock:
            self._total_bytes += len(payload) - len(self.payloads.pop(key, b""))
            self.payloads[key] = payload
            while self._total_bytes > _MAX_OVERFLOW_BYTES:
                self._total_bytes -= len(self.payloads.pop(next(iter(self.payloads))))


@lru_cache(maxsize=2)
def _get_overflow(_: FeatureCache) -> _OverflowBuffer:
    return _OverflowBuffer()
