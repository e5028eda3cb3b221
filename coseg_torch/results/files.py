"""File names and low-level readers and writers of a result: mask PNGs and run.json. See docs/formats.md."""

import hashlib
import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image, PngImagePlugin
from pycocotools import mask as coco_mask

from coseg_torch.annotations.mask_reader import DAVIS_PALETTE
from coseg_torch.errors import InputError
from coseg_torch.media.source import Size, describe_error, hash_file

FORMAT = "coseg-result"
VERSION = 3
FRAMES_FILE = "frames.csv"
OBJECTS_FILE = "objects.csv"
INDEX_FILE = "coseg-index.jsonl"
RUN_FILE = "run.json"
REPORT_FILE = "report.html"
MODEL_FILE = "model.safetensors"
TOP_LEVEL_FILES = (MODEL_FILE, REPORT_FILE, FRAMES_FILE, OBJECTS_FILE, INDEX_FILE)  # listed in run.json
LABELS_FILE = "labels.csv"
LABEL_MASKS_DIRECTORY = "labels-masks"
EMPTY_MASKS_DIRECTORY = "empty-masks"
STALE_NOTICE_FILE = ".coseg/outdated.json"
PUBLISH_STAMP_FILE = ".coseg/published.json"

GRAY_STEP = 0x010101  # packed RGB of gray level 1

_UNSAFE_PATH_PATTERN = re.compile(r"/\.{0,2}/|\x00" + (r"|[\\:]" if os.name == "nt" else ""))
_SIGNATURE = ("Software", "coseg-torch")
_SIGNATURE_OFFSET = 41  # after the PNG signature, the header chunk, and the text chunk's length and type


def encode_mask(values: np.ndarray) -> bytes:
    """Encode a uint8 or bool [H, W] mask as an 8-bit palette PNG with this package's signature."""
    image, metadata, buffer = Image.fromarray(values.view(np.uint8)), PngImagePlugin.PngInfo(), io.BytesIO()
    image.putpalette(DAVIS_PALETTE.tobytes())
    metadata.add_text(*_SIGNATURE)
    image.save(buffer, "PNG", pnginfo=metadata, compress_level=1, compress_type=3)  # 3: run-length matches only
    return buffer.getvalue()


@lru_cache(8)
def encode_empty_mask(size: Size) -> bytes:
    return encode_mask(np.zeros(size[::-1], np.uint8))


def encode_rle(mask: np.ndarray) -> dict[str, Any]:
    """Encode a bool [H, W] mask as compressed COCO RLE."""
    rle = coco_mask.encode(cv2.transpose(mask.view(np.uint8)).T)  # Fortran order, several times faster than NumPy's
    return {"size": rle["size"], "counts": rle["counts"].decode()}


def has_writer_signature(data: bytes) -> bool:
    """Whether a PNG has the text chunk and compression level of `encode_mask`. Used where no checksum is known."""
    header = data.partition(b"IDAT")[2][:2]
    return data.startswith("\0".join(_SIGNATURE).encode(), _SIGNATURE_OFFSET) and header == b"\x78\x01"


@contextmanager
def open_mask(path: Path, data: bytes | None = None) -> Iterator[Image.Image]:
    """Open the image at `path`, or its content `data` if given. Read errors are raised as InputError."""
    try:
        with Image.open(path if data is None else io.BytesIO(data)) as image:
            yield image
    except Image.UnidentifiedImageError as error:
        raise InputError(f"{path}: cannot read this mask (not an image)") from error
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{path}: cannot read this mask ({describe_error(error)})") from error


def read_values(path: Path) -> np.ndarray:
    """Read a PNG of any mode.

    Returns:
        Its palette indices, gray levels or 0xRRGGBB colors, int32 [H, W]; 0 where it is fully transparent.
    """
    with open_mask(path) as image:
        if len(image.getbands()) == 1:
            return np.asarray(image).astype(np.int32)
        return to_packed_rgb(image)


def read_mask(path: Path) -> np.ndarray:
    """Read a PNG of any mode as a bool [H, W] mask that is True at non-zero pixels."""
    return read_values(path) != 0


def to_packed_rgb(image: Image.Image) -> np.ndarray:
    """Convert to 0xRRGGBB, int32 [H, W]; 0 where the image is black or fully transparent."""
    if image.mode.startswith(("I", "F")):
        levels = np.asarray(image)
        return np.ceil(np.abs(levels) / max(1, levels.max() / 255)).clip(0, 255).astype(np.int32) * GRAY_STEP
    pixels = np.asarray(image.convert("RGBA")).view(">u4")[..., 0]
    return np.where(pixels & 0xFF, pixels >> 8, 0).astype(np.int32)


def get_mask_name(video: str, stem: str) -> str:
    """Return a mask's path relative to the output directory. Raises InputError if it would escape masks/."""
    name = f"masks/{video}/{stem}.png"
    if "/" in stem or _UNSAFE_PATH_PATTERN.search(name):
        raise InputError(f"{video}/{stem}: not a valid path below masks/")
    return name


def get_empty_mask_name(size: Size) -> str:
    """Return the path, relative to the output directory, of the mask that absent frames of `size` share."""
    return f"{EMPTY_MASKS_DIRECTORY}/{size[0]}x{size[1]}.png"


def read_run_file(directory: Path) -> dict[str, Any]:
    """Parse a directory's run.json. Raises InputError unless it has a supported format and version."""
    path = directory / RUN_FILE
    if not path.is_file():
        raise InputError(f"{directory}: contains no finished result ({RUN_FILE} is missing)")
    try:
        run = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: damaged, or not written by coseg ({error})") from error
    if not isinstance(run, dict) or run.get("format") != FORMAT or not isinstance(run.get("version"), int):
        raise InputError(f"{path}: not written by coseg")
    if run["version"] > VERSION:
        raise InputError(f"{path}: format version {run['version']} is newer than {VERSION}; upgrade coseg-torch")
    return run


def write_json(path: Path, content: object) -> None:
    """Write `content`, with NumPy scalars as numbers, and paths and devices as strings."""
    text = json.dumps(content, indent=1, default=lambda v: v.item() if isinstance(v, np.generic) else str(v))
    path.write_text(text + "\n")


def get_file_stamp(path: Path) -> tuple[int, int] | None:
    """Return a value that changes when the file is replaced or edited, or None if it is missing."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def get_file_identity(path: Path) -> list[int]:
    """Return the inode and `get_change_time_ns`, which differ for a copy of the file."""
    status = path.stat()
    return [status.st_ino, get_change_time_ns(status)]


def get_change_time_ns(status: os.stat_result) -> int:
    """Return when a file was last written, replaced or moved, in nanoseconds."""
    return max(status.st_ctime_ns, status.st_mtime_ns)  # ctime cannot be set, but is the creation time on Windows


def remove_banner(page: bytes) -> bytes:
    """Remove the out-of-date banner from a report."""
    return re.sub(rb'(?<=<body>)<p id="outdated"[^<]*</p>(<style>[^<]*</style>)?', b"", page, count=1)


def compute_content_hash(path: Path) -> str:
    """Compute the SHA-256 that run.json records for a top-level file."""
    return hashlib.sha256(remove_banner(path.read_bytes())).hexdigest() if path.name == REPORT_FILE else hash_file(path)


def list_entry_names(directory: Path) -> set[str]:
    """List a directory's entries; empty if it does not exist."""
    return set(os.listdir(directory)) if directory.is_dir() else set()  # noqa: PTH208 (Path.iterdir is ten times slower)
