"""The result of a search, and its files search.csv and search.html."""

import base64
import csv
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
from jinja2 import Environment, PackageLoader

from coseg_torch.errors import InputError
from coseg_torch.media import Frame, SkippedFile
from coseg_torch.results.tables import escape_formula
from coseg_torch.results.thumbnails import downscale_image, encode_jpeg, get_overlay_color

SEARCH_TABLE_FILE = "search.csv"
SEARCH_PAGE_FILE = "search.html"
SEARCH_COLUMNS = ("query", "rank", "video", "frame", "time", "score", "x", "y", "width", "height")
THUMBNAIL_PIXELS = 320 * 200
_SIGNATURES = {
    SEARCH_TABLE_FILE: ",".join(SEARCH_COLUMNS).encode(),
    SEARCH_PAGE_FILE: b'<meta name="generator" content="coseg search">',
}
"""Bytes near the start of each file that show that a search wrote it."""


@dataclass(frozen=True)
class SearchHit:
    """The best frame of one shot for one query."""

    query: str
    rank: int
    """From 1 within the query."""
    video: str
    frame: int
    time: float | None
    """In seconds."""
    score: float
    """In (0.5, 1). Higher is a clearer match."""
    box: tuple[int, int, int, int]
    """(x, y, width, height) around the matching region, in pixels of the upright frame."""


@dataclass(frozen=True)
class SearchResult:
    """The hits of each query, best first. A query that matches nothing has an empty list."""

    hits: dict[str, list[SearchHit]]
    skipped: list[SkippedFile]
    """The inputs that were skipped or cut short."""
    directory: Path | None
    """Where search.csv and search.html are, if they were written."""


def check_search_files(output_directory: Path) -> None:
    """Raise `InputError` if a search would overwrite a file that no search wrote."""
    if output_directory.exists() and not output_directory.is_dir():
        raise InputError(f"{output_directory}: not a directory")
    for name, signature in _SIGNATURES.items():
        path = output_directory / name
        if path.is_symlink() or path.is_dir() or (path.exists() and signature not in path.read_bytes()[:256]):
            raise InputError(f"{path}: `coseg search` did not write this; move it, or choose another --out")


def render_thumbnail(frame: Frame, box: tuple[int, int, int, int]) -> bytes:
    """Draw `box`, in the full frame's pixels, on the frame's decoded content, and return a small JPEG."""
    left, top, width, height = frame.content_box
    scale = min(1, (THUMBNAIL_PIXELS / (width * height)) ** 0.5)
    image = downscale_image(frame.pixels, (max(1, round(width * scale)), max(1, round(height * scale))))
    x, y, box_width, box_height = (round(value * scale) for value in (box[0] - left, box[1] - top, *box[2:]))
    cv2.rectangle(image, (x, y, box_width, box_height), get_overlay_color(1), 2)
    return encode_jpeg(image)


def _format_table(hits: Sequence[SearchHit]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(SEARCH_COLUMNS)
    for hit in hits:
        time = "" if hit.time is None else f"{hit.time:.4f}"
        query, video = escape_formula(hit.query), escape_formula(hit.video)
        writer.writerow((query, hit.rank, video, hit.frame, time, f"{hit.score:.4f}", *hit.box))
    return text.getvalue().encode("utf-8" if text.getvalue().isascii() else "utf-8-sig", "surrogateescape")


def write_search_files(
    output_directory: Path, hits: Mapping[str, Sequence[SearchHit]], thumbnails: Mapping[SearchHit, bytes]
) -> None:
    """Replace search.csv and search.html, each atomically. `thumbnails` are JPEG images."""
    template = Environment(loader=PackageLoader(__package__, "report"), autoescape=True).get_template(SEARCH_PAGE_FILE)
    images = {hit: base64.b64encode(image).decode() for hit, image in thumbnails.items()}
    contents = {
        SEARCH_TABLE_FILE: _format_table([hit for query_hits in hits.values() for hit in query_hits]),
        SEARCH_PAGE_FILE: template.render(hits=hits, images=images).encode(errors="replace"),
    }
    check_search_files(output_directory)
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, content in contents.items():
        temporary_path = output_directory / f".{name}.partial"
        temporary_path.write_bytes(content)
        temporary_path.replace(output_directory / name)
