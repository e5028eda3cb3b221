"""Reads results of format version 1, which had one category and only frames.csv as a record. No file is rewritten."""

import csv
from pathlib import Path
from typing import Any

from coseg_torch.annotations.label import DEFAULT_CATEGORY
from coseg_torch.errors import InputError
from coseg_torch.media.source import describe_error
from coseg_torch.results.files import FRAMES_FILE, get_mask_name
from coseg_torch.results.records import FrameRecord, ObjectResult


def migrate_run(run: dict[str, Any]) -> dict[str, Any]:
    """Add the keys of later versions to the content of a version 1 run.json."""
    videos = [video | {"unordered": run["command"] == "photos", "corrected": []} for video in run["videos"]]
    added = {"categories": [DEFAULT_CATEGORY], "instances": False, "questions": [], "marks": [], "set_aside": []}
    return run | added | {"videos": videos}


def read_table(directory: Path, videos: dict[str, dict[str, Any]]) -> dict[str, list[FrameRecord]]:
    """Read each video's rows from a frames.csv that a spreadsheet may have sorted or saved again."""
    path, rows = directory / FRAMES_FILE, {name: list[FrameRecord]() for name in videos}
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines(keepends=True)
        header = next(line for line in lines if "probability" in line and "mask" in line)
        separator = max(",;\t", key=header.count)
        columns = next(csv.reader([header], delimiter=separator))
        for cells in csv.DictReader((line for line in lines if line != header), columns, delimiter=separator):
            if cells["mask"]:
                video, _, stem = cells["mask"].removeprefix("masks/").removesuffix(".png").rpartition("/")
                get_mask_name(video, stem)
                rows[video].append(_parse_row(cells, stem, videos[video]["size"]))
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text; save it as 'CSV UTF-8', or run again") from None
    except (KeyError, StopIteration) as error:
        detail = f"names no column or video {error}" if error.args else "has no columns probability and mask"
        raise InputError(f"{path}: {detail}; restore it, or run again") from None
    except (OSError, ValueError, AttributeError, csv.Error) as error:
        raise InputError(f"{path}: cannot be read ({describe_error(error)}); restore it, or run again") from error
    if any(len({row.frame for row in rows[name]}) != video["frames"] for name, video in videos.items()):
        row_count, written = sum(map(len, rows.values())), sum(video["frames"] for video in videos.values())
        raise InputError(f"{path}: has {row_count} rows, but the run wrote {written}; restore it, or run again")
    return {name: sorted(set(video_rows), key=lambda row: row.frame) for name, video_rows in rows.items()}


def _parse_row(cells: dict[str, str], stem: str, size: list[int]) -> FrameRecord:
    def parse_number(column: str) -> float:
        return float(cells[column].replace(",", "."))

    area, x, y, width, height = (int(parse_number(column)) for column in ("area", "x", "y", "width", "height"))
    objects = (
        (ObjectResult(1, DEFAULT_CATEGORY, 1, parse_number("probability"), area, (x, y, width, height)),)
        if area
        else ()
    )
    time = parse_number("time") if cells["time"] else None
    return FrameRecord(int(parse_number("frame")), time, stem, (size[0], size[1]), parse_number("probability"), objects)
