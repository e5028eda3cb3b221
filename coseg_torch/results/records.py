"""Per-frame records of a result: one JSON array per line of the index file. Field order is the file format."""

import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import cv2
import numpy as np

from coseg_torch.errors import InputError
from coseg_torch.media.source import Box, Size, describe_error


class ObjectResult(NamedTuple):
    """One object in one frame: a row of objects.csv."""

    value: int  # in the frame's mask
    category: str
    track: int  # identifies the object across its video
    score: float  # estimated mask quality, in [0, 1]
    area: int  # pixels
    box: Box


class MaskLegend(NamedTuple):
    """What a mask's values meant when the user edited it. Later runs may number objects differently."""

    categories: list[str]
    instances: bool
    objects: list[tuple[int, str, int]]  # value, category, track
    original_boxes: list[tuple[int, Box]]  # value and box of each object before the edit


class FrameRecord(NamedTuple):
    frame: int
    time: float | None
    stem: str
    size: Size
    probability: float
    objects: tuple[ObjectResult, ...] = ()
    file_size: int = 0  # of the mask, in bytes; 0 if the frame has no file of its own, and in version 1
    checksum: int = 0  # CRC-32 of the file
    digest: int = 0  # CRC-32 of the mask's values
    source_file_size: int = 0  # of the image that the frame was read from, in bytes
    legend: MaskLegend | None = None  # set if the mask is a correction
    used_in_training: bool = False  # whether the run had the correction as a label
    examined: bool = False  # whether the classifier scored this frame itself; not recorded before version 3
    signature: str = ""  # see `compute_frame_signature`; recorded for present frames since version 3

    @property
    def present(self) -> bool:
        return bool(self.objects)

    @property
    def area(self) -> int:
        return sum(item.area for item in self.objects)

    @property
    def box(self) -> Box:
        return get_enclosing_box([item.box for item in self.objects])

    @property
    def score(self) -> float:
        return min((item.score for item in self.objects), default=0.0)

    def to_json_line(self) -> bytes:
        return _encode_json(self).encode() + b"\n"

    @classmethod
    def from_json(cls, fields: list[Any]) -> "FrameRecord":
        """Build from a parsed line of `to_json_line`."""
        fields[3] = tuple(fields[3])
        fields[5] = tuple(ObjectResult._make([*item[:5], tuple(item[5])]) for item in fields[5]) if fields[5] else ()
        fields[10] = fields[10] and MaskLegend(*fields[10])
        return cls(*fields)


_encode_json = json.JSONEncoder(separators=(",", ":")).encode
_PARSE_BATCH_SIZE = 512  # lines; batched parsing is three times as fast


def read_rows(path: Path, count: int, offset: int = 0) -> Iterator[FrameRecord]:
    """Stream `count` rows, starting at byte `offset` of an index file."""
    try:
        with path.open("rb") as file:
            file.seek(offset)
            while count:
                if not (lines := list(islice(file, min(count, _PARSE_BATCH_SIZE)))):
                    raise ValueError("unexpected end of file")
                count -= len(lines)
                yield from map(FrameRecord.from_json, json.loads(b"[%s]" % b",".join(lines)))
    except (OSError, ValueError, TypeError, LookupError) as error:
        raise InputError(f"{path}: cannot be read ({describe_error(error)}); run again to regenerate it") from error


class _HasObjects(Protocol):
    @property
    def objects(self) -> tuple[ObjectResult, ...]: ...


RecordT = TypeVar("RecordT", bound=_HasObjects)


def contains_category(record: _HasObjects, category: str | None) -> bool:
    """Whether a frame contains an object of `category`, or any object if it is None."""
    return bool(record.objects) and (category is None or any(item.category == category for item in record.objects))


def iter_presence_runs(records: Iterable[RecordT], category: str | None = None) -> Iterator[tuple[RecordT, RecordT]]:
    """Yield the first and last record of each consecutive run that contains `category`, or any object."""
    for is_present, run in groupby(records, lambda record: contains_category(record, category)):
        if is_present:
            frames = list(run)
            yield frames[0], frames[-1]


def get_enclosing_box(boxes: Sequence[Box]) -> Box:
    """Return the smallest (x, y, width, height) box around `boxes`; zeros if there are none."""
    if len(boxes) < 2:
        return boxes[0] if boxes else (0, 0, 0, 0)
    left, top = min(box[0] for box in boxes), min(box[1] for box in boxes)
    return left, top, max(x + w for x, _, w, _ in boxes) - left, max(y + h for _, y, _, h in boxes) - top


def get_bounding_box(mask: np.ndarray) -> Box:
    """Return the (x, y, width, height) box of the non-zero pixels of a uint8 or bool [H, W] array."""
    x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
    return x, y, width, height


def compute_box_iou(a: Sequence[int], b: Sequence[int]) -> float:
    """Compute the intersection over union of two (x, y, width, height) boxes."""
    width, height = (max(0, min(a[i] + a[i + 2], b[i] + b[i + 2]) - max(a[i], b[i])) for i in (0, 1))
    return width * height / (a[2] * a[3] + b[2] * b[3] - width * height)


def measure_objects(values: np.ndarray) -> tuple[dict[int, tuple[int, Box]], int]:
    """Measure each object of a uint8 [H, W] mask.

    Returns:
        The area and (x, y, width, height) box of each non-zero value, and a CRC-32 of the values (0 if all are zero).
    """
    x, y, width, height = box = get_bounding_box(values)
    if not width:
        return {}, 0
    crop, shapes = np.ascontiguousarray(values[y : y + height, x : x + width]), {}
    for value in np.flatnonzero(cv2.calcHist([crop], [0], None, [256], [0, 256])).tolist():
        if value:
            region = crop == value
            left, top, *extent = get_bounding_box(region)
            shapes[value] = int(np.count_nonzero(region)), (x + left, y + top, extent[0], extent[1])
    return shapes, zlib.crc32(crop.data, zlib.crc32(repr(box).encode()))
