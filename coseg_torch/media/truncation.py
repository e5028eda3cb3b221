"""Detect truncation from a container's own framing. FFmpeg's demuxers report most truncated files as a normal end.

Each check reads only headers. Trailing bytes that are not the container's own, such as a phone's metadata, are ignored.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

MP4_FORMAT = "mov,mp4,m4a,3gp,3g2,mj2"
MATROSKA_FORMAT = "matroska,webm"

_TAIL_BYTES = 1 << 17  # two of Ogg's largest pages, or of MPEG-PS's largest packets
_ASF_DATA_OBJECT = bytes.fromhex("3626b2758e66cf11a6d900aa0062ce6c")
_MXF_KEY_PREFIX = bytes.fromhex("060e2b34")
_MXF_PARTITION_PREFIX = bytes.fromhex("060e2b34020501010d01020101")
_EBML_SEGMENT = 0x18538067
_TS_SYNC_BYTE = 0x47
_TS_LAYOUTS = ((188, 188), (192, 188), (204, 204))  # packet size, and distance of the last sync byte from the end
_TS_CHECKED_PACKETS = 4
_DV_FRAME_BYTES = (120_000, 144_000)  # NTSC and PAL; the higher bit rates are multiples


class _FileView:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self.size = file, file.seek(0, 2)

    def read(self, offset: int, count: int) -> bytes:
        self._file.seek(min(offset, self.size))
        return self._file.read(count)

    def read_tail(self) -> bytes:
        return self.read(max(0, self.size - _TAIL_BYTES), _TAIL_BYTES)


def is_container_truncated(path: Path, format_name: str) -> bool:
    """Check whether the file ends before its container says that it does. `format_name` is FFmpeg's demuxer name."""
    if format_name not in _CHECKS:
        return False
    with path.open("rb") as file:
        return _CHECKS[format_name](_FileView(file))


def read_fragmented_duration(path: Path) -> float | None:
    """Return the total duration in seconds that a fragmented MP4 declares in its optional `mehd` box."""
    with path.open("rb") as file:
        view = _FileView(file)
        header, extends = (_find_mp4_box(view, *names) for names in [(b"moov", b"mvhd"), (b"moov", b"mvex", b"mehd")])
        if header is None or extends is None:
            return None
        timescale = int.from_bytes(view.read(header + (20 if view.read(header, 1) == b"\1" else 12), 4))
        duration = int.from_bytes(view.read(extends + 4, 8 if view.read(extends, 1) == b"\1" else 4))
    return duration / timescale if timescale and duration not in (2**32 - 1, 2**64 - 1) else None


def _iter_mp4_boxes(view: _FileView, offset: int, end: int) -> Iterator[tuple[bytes, int, int]]:
    """Yield each box's type, payload offset and end. A partial header has an empty type."""
    while offset < end:
        header = view.read(offset, 16)
        if len(header) < 8:
            yield b"", offset, offset + 8
            return
        size, payload = int.from_bytes(header[:4]), offset + 8
        if size == 1:
            size, payload = int.from_bytes(header[8:].ljust(8, b"\xff")), offset + 16
        offset = offset + max(size, 8) if size else end
        yield header[4:8], payload, offset


def _find_mp4_box(view: _FileView, *names: bytes) -> int | None:
    """Return the payload offset of a nested box."""
    span: tuple[int, int] | None = 0, view.size
    for name in names:
        boxes = _iter_mp4_boxes(view, span[0], min(span[1], view.size)) if span else ()
        span = next(((start, end) for box_type, start, end in boxes if box_type == name), None)
    return span[0] if span else None


def _check_fragmented_mp4(view: _FileView) -> bool:
    """An unfragmented file is checked against its sample table by the decoder."""
    if _find_mp4_box(view, b"moov", b"mvex") is None:
        return False
    box_type = b""
    for box_type, payload, end in _iter_mp4_boxes(view, 0, view.size):
        if box_type == b"mfra":  # the trailer
            return False
        if end > view.size:
            return box_type in (b"", b"moof", b"mdat", b"styp", b"sidx")
        if box_type == b"sidx" and end + _count_indexed_bytes(view.read(payload, end - payload)) > view.size:
            return True
    return box_type in (b"moof", b"styp")


def _count_indexed_bytes(sidx: bytes) -> int:
    """Return the number of bytes after a segment index that it refers to (ISO/IEC 14496-12, 8.16.3)."""
    width = 8 if sidx[:1] == b"\1" else 4
    first_offset, references = int.from_bytes(sidx[12 + width : 12 + 2 * width]), sidx[16 + 2 * width :]
    sizes = (int.from_bytes(references[start : start + 4]) & 0x7FFFFFFF for start in range(0, len(references), 12))
    return first_offset + sum(sizes)


def _check_avi(view: _FileView) -> bool:
    """A file that was written to a pipe, or never finalized, has no RIFF size, so its chunks are walked."""
    offset = 0
    while offset < view.size:
        header = view.read(offset, 8)
        if not header[:4].replace(b" ", b"").isalnum():
            return False
        if len(header) < 8:
            return True
        size = int.from_bytes(header[4:], "little")
        if header[:4] in (b"RIFF", b"LIST") and size in (0, 0xFFFFFFFF):
            offset += 12
        elif offset + 8 + size > view.size:
            return offset == 0 or header[:4] in (b"RIFF", b"LIST") or header[:2].isdigit()
        else:
            offset += 8 + size + size % 2
    return False


def _check_asf(view: _FileView) -> bool:
    header_size = int.from_bytes(view.read(16, 8), "little")
    data_header = view.read(header_size, 24)
    return data_header[:16] == _ASF_DATA_OBJECT and header_size + int.from_bytes(data_header[16:], "little") > view.size


def _check_matroska(view: _FileView) -> bool:
    """A live recording has elements of unknown size, whose children are walked instead."""
    offset = 0
    while offset < view.size:
        header = view.read(offset, 12)
        id_length = 9 - header[0].bit_length()
        if id_length > 4:
            return False
        if len(header) <= id_length:
            return True
        size_length = 9 - header[id_length].bit_length()
        if size_length > 8:
            return False
        unknown_size = (1 << 7 * size_length) - 1
        size = int.from_bytes(header[id_length : id_length + size_length]) & unknown_size
        offset += id_length + size_length + (0 if size == unknown_size else size)
        if int.from_bytes(header[:id_length]) == _EBML_SEGMENT and size not in (0, unknown_size):
            break
    return offset > view.size


def _check_flv(view: _FileView) -> bool:
    offset = int.from_bytes(view.read(5, 4)) + 4
    while (header := view.read(offset, 11)) and header[0] & 0x1F in (8, 9, 18):  # audio, video and script tags
        offset += 11 + int.from_bytes(header[1:4])
        if offset > view.size:
            return True
        offset += 4  # some muxers omit the last tag's trailing size
    return False


def _check_transport_stream(view: _FileView) -> bool:
    tail = view.read_tail()
    return not any(
        set(tail[-distance::-size][:_TS_CHECKED_PACKETS]) == {_TS_SYNC_BYTE} for size, distance in _TS_LAYOUTS
    )


def _check_program_stream(view: _FileView) -> bool:
    """Walk the packets of the last pack."""
    tail = view.read_tail()
    pack = tail[max(0, tail.rfind(b"\0\0\1\xba")) :]
    if not pack.startswith(b"\0\0\1\xba"):
        return False
    if len(pack) < 14:
        return True
    offset = 14 + (pack[13] & 7) if pack[4] >> 6 == 1 else 12  # MPEG-2 or MPEG-1
    while pack[offset : offset + 3] == b"\0\0\1" and pack[offset + 3 : offset + 4] != b"\xb9":
        offset += 6 + int.from_bytes(pack[offset + 4 : offset + 6])
    return offset > len(pack)


def _check_ogg(view: _FileView) -> bool:
    """The last page must be complete and have the end-of-stream flag (RFC 3533, section 6)."""
    tail = view.read_tail()
    page = tail[max(0, tail.rfind(b"OggS\0")) :]
    return not (len(page) > 26 and page[5] & 4 and len(page) >= 27 + page[26] + sum(page[27 : 27 + page[26]]))


def _check_mxf(view: _FileView) -> bool:
    """The header partition gives the footer's offset. If it does not, the key-length-value packets are walked."""
    offset = 0
    while (header := view.read(offset, 25)) and _MXF_KEY_PREFIX.startswith(header[:4]):
        if len(header) < 17:
            return True
        length_bytes = header[16] & 0x7F if header[16] & 0x80 else 0
        value = offset + 17 + length_bytes
        if header.startswith(_MXF_PARTITION_PREFIX + b"\2") and (footer := int.from_bytes(view.read(value + 24, 8))):
            return footer >= view.size
        offset = value + (int.from_bytes(header[17 : 17 + length_bytes]) if length_bytes else header[16])
    return offset > view.size


def _check_ivf(view: _FileView) -> bool:
    offset = int.from_bytes(view.read(6, 2), "little")
    while header := view.read(offset, 4):
        offset += 12 + int.from_bytes(header, "little")
    return offset > view.size


def _check_y4m(view: _FileView) -> bool:
    """Frames have a fixed size, which is the distance between the first two frame headers."""
    start = view.read(0, _TAIL_BYTES).find(b"\nFRAME\n") + 1
    if not start:
        return False
    for offset in range(start + 1, view.size, _TAIL_BYTES):
        if (position := view.read(offset, _TAIL_BYTES + 5).find(b"FRAME\n")) >= 0:
            return (view.size - start) % (offset + position - start) != 0
    return False


_CHECKS: dict[str, Callable[[_FileView], bool]] = {
    MP4_FORMAT: _check_fragmented_mp4,
    MATROSKA_FORMAT: _check_matroska,
    "avi": _check_avi,
    "asf": _check_asf,
    "flv": _check_flv,
    "mpegts": _check_transport_stream,
    "mpeg": _check_program_stream,
    "ogg": _check_ogg,
    "mxf": _check_mxf,
    "ivf": _check_ivf,
    "yuv4mpegpipe": _check_y4m,
    "gif": lambda view: not view.read_tail().rstrip(b"\0\r\n ").endswith(b"\0;"),  # the trailer
    "dv": lambda view: all(view.size % frame_bytes for frame_bytes in _DV_FRAME_BYTES),
}
