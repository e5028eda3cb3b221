"""Writes frames.csv and objects.csv. They are outputs only; a result is read from its index file."""

import csv
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from coseg_torch.results.files import FRAMES_FILE, OBJECTS_FILE, get_empty_mask_name
from coseg_torch.results.records import FrameRecord

FRAME_COLUMNS = ("video", "frame", "time", "present", "probability", "area", "x", "y", "width", "height", "mask")
OBJECT_COLUMNS = ("video", "frame", "value", "category", "track", "score", "area", "x", "y", "width", "height")


def escape_formula(cell: str) -> str:
    """Prefix a cell that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def write_tables(
    directory: Path, videos: Iterable[tuple[str, Iterable[FrameRecord]]], is_ascii: dict[str, bool]
) -> None:
    """Write both tables. `is_ascii` says, by file name, whether a table contains only ASCII.

    Excel needs a byte-order mark to read UTF-8, but the mark breaks simple scripts, so only non-ASCII tables get one.
    """
    with ExitStack() as stack:
        frames, objects = (
            csv.writer(stack.enter_context((directory / name).open("w", -1, encoding, "surrogateescape", newline="")))
            for name in (FRAMES_FILE, OBJECTS_FILE)
            for encoding in ["utf-8" if is_ascii[name] else "utf-8-sig"]
        )
        frames.writerow(FRAME_COLUMNS)
        objects.writerow(OBJECT_COLUMNS)
        for video, rows in videos:
            name = escape_formula(video)
            for row in rows:
                time = "" if row.time is None else f"{row.time:.4f}"
                shape = (1, f"{row.probability:.4f}", row.area) if row.objects else (0, f"{row.probability:.4f}", 0)
                mask = f"masks/{video}/{row.stem}.png" if row.file_size else get_empty_mask_name(row.size)
                frames.writerow((name, row.frame, time, *shape, *row.box, mask))
                for value, category, track, score, area, box in row.objects:
                    objects.writerow(
                        (name, row.frame, value, escape_formula(category), track, f"{score:.4f}", area, *box)
                    )
