"""An append-only key-value file that tolerates damage at any byte."""

import hashlib
import os
import struct
import threading
import zlib
from pathlib import Path
from typing import BinaryIO

_MAGIC = b"\x89CSG"
_HEADER = struct.Struct("<4s16sII")
"""The magic number, the hash of the key, the length of the payload, and the CRC-32 of that hash and the payload."""
_SEARCH_CHUNK_BYTES = 1 << 20
HEADER_BYTES = _HEADER.size


def _hash_key(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()[:16]


def _find_magic(file: BinaryIO, start: int, stop: int) -> int | None:
    """Return the offset of the first magic number from `start`."""
    for offset in range(start, stop, _SEARCH_CHUNK_BYTES):
        file.seek(offset)
        if (found := file.read(_SEARCH_CHUNK_BYTES + len(_MAGIC)).find(_MAGIC)) >= 0:
            return offset + found
    return None


class RecordFile:
    """A sequence of checksummed records, of which the last with a given key counts.

    A damaged or torn record reads as missing, and the others stay readable. Each record is appended in one `write`
    call, so threads and processes may share a file. No handle stays open, so the file may be deleted at any time.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()
        self._offsets: dict[bytes, int] = {}
        self._scanned_offset = 0

    def read(self, key: str) -> bytes | None:
        """Return the payload, or None if it is missing or damaged."""
        key_hash = _hash_key(key)
        try:
            with self._lock, self.path.open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                payload = self._read_payload(file, key_hash, size)
                if payload is None:
                    self._scan_headers(file, size)
                    payload = self._read_payload(file, key_hash, size)
                return payload
        except FileNotFoundError:
            self._offsets, self._scanned_offset = {}, 0
            return None

    def get_size(self) -> int:
        try:
            return self.path.stat().st_size
        except FileNotFoundError:
            return 0

    def append_record(self, key: str, payload: bytes) -> None:
        key_hash = _hash_key(key)
        header = _HEADER.pack(_MAGIC, key_hash, len(payload), zlib.crc32(payload, zlib.crc32(key_hash)))
        with self._lock, self.path.open("ab") as file:
            file.write(header + payload)

    def _read_payload(self, file: BinaryIO, key_hash: bytes, size: int) -> bytes | None:
        offset = self._offsets.get(key_hash)
        if offset is None or offset + HEADER_BYTES > size:
            return None
        file.seek(offset)
        _, _, length, checksum = _HEADER.unpack(file.read(HEADER_BYTES).ljust(HEADER_BYTES))
        payload = file.read(min(length, size))
        return payload if zlib.crc32(payload, zlib.crc32(key_hash)) == checksum else None

    def _scan_headers(self, file: BinaryIO, size: int) -> None:
        """Register the records after `_scanned_offset`. A length is trusted only if it leads to a header or the end."""
        offset: int | None = self._scanned_offset if self._scanned_offset <= size else 0
        while offset is not None and offset + HEADER_BYTES <= size:
            file.seek(offset)
            magic, key_hash, length, _ = _HEADER.unpack(file.read(HEADER_BYTES).ljust(HEADER_BYTES))
            end = offset + HEADER_BYTES + length
            self._scanned_offset = offset  # the last record is scanned again, as it may still have been incomplete
            if magic == _MAGIC:
                self._offsets[key_hash] = offset
                file.seek(min(end, size))
                if file.read(len(_MAGIC)) == _MAGIC or (end == size and self._read_payload(file, key_hash, size)):
                    offset = end
                    continue
            offset = _find_magic(file, offset + 1, size)
