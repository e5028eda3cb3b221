"""The record that a result is out of date: a file that exports read, and a banner in the report."""

import html
import json
import zlib
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from pathlib import Path

from coseg_torch.results.files import REPORT_FILE, STALE_NOTICE_FILE, remove_banner
from coseg_torch.results.output_directory import OutputDirectory

STALE_CAUSES = {
    "labels": "the labels",
    "categories": "the categories",
    "corrections": "the corrected masks",
    "videos": "the videos",
    "preset": "the preset",
    "instances": "the choice of separate instances",
}
STALE_MESSAGE_PREFIX = "This result no longer matches"
_BANNER_STYLE = "background:#fde68a;color:#422006;padding:12px 16px;border-radius:10px;font-weight:600"


@dataclass(frozen=True)
class StaleNotice:
    """Stored as a JSON array of its fields."""

    causes: list[str] = field(default_factory=list)
    rejected: dict[str, list[int]] = field(default_factory=dict)  # video -> frames whose masks newer labels reject
    category_names: dict[str, str | None] = field(default_factory=dict)  # name in the result -> new name, or None


def format_stale_message(causes: Sequence[str]) -> str:
    *others, last = (STALE_CAUSES[cause] for cause in causes)
    listed = f"{', '.join(others)} or {last}" if others else last
    return f"{STALE_MESSAGE_PREFIX} {listed}. Run again to bring it up to date."


def get_thumbnail_id(video: str, frame: int) -> str:
    """Return the HTML ID of a frame's thumbnail in the report."""
    return f"frame-{zlib.crc32(video.encode(errors='replace')):08x}-{frame}"


def add_banner(page: bytes, notice: StaleNotice) -> bytes:
    """Replace a report's banner with one that states the changes and hides the thumbnails of rejected frames."""
    page = remove_banner(page)
    sentences = [format_stale_message(notice.causes)] if notice.causes else []
    ids = [get_thumbnail_id(video, frame) for video, frames in notice.rejected.items() for frame in frames]
    if ids:
        sentences.append(f"Masks rejected since the run: {len(ids):,}. They are counted below, but not shown.")
    for name, new_name in notice.category_names.items():
        sentences.append(f"{name} is now {new_name}." if new_name else f"{name} was removed.")
    if not sentences:
        return page
    banner = f'<p id="outdated" role="alert" style="{_BANNER_STYLE}">{html.escape(" ".join(sentences))}</p>'
    if ids:
        banner += f"<style>{','.join(f'#{name}' for name in ids)}{{display:none}}</style>"
    return page.replace(b"<body>", f"<body>{banner}".encode(errors="replace"), 1)


def read_notice(directory: Path) -> StaleNotice:
    try:
        return StaleNotice(*json.loads((directory / STALE_NOTICE_FILE).read_bytes()))
    except (OSError, ValueError, TypeError):
        return StaleNotice()


def write_notice(directory: OutputDirectory, notice: StaleNotice) -> None:
    """Replace the directory's notice. The caller must hold its publish lock or its run lock."""
    if notice == read_notice(directory.path):
        return
    if (report := directory.path / REPORT_FILE).is_file():
        _replace_atomically(directory, REPORT_FILE, add_banner(report.read_bytes(), notice))
    _replace_atomically(directory, STALE_NOTICE_FILE, json.dumps(astuple(notice)).encode())


def _replace_atomically(directory: OutputDirectory, name: str, data: bytes) -> None:
    (temporary_path := directory.private_directory / "draft").write_bytes(data)
    temporary_path.replace(directory.path / name)
