"""Read the CSV label file, as people and spreadsheets save it."""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from coseg_torch.annotations.csv_columns import (
    list_unused_columns,
    match_columns,
    parse_prompt,
    reassign_presence_column,
)
from coseg_torch.annotations.image_matching import ImageMatcher
from coseg_torch.annotations.label import DEFAULT_CATEGORY, Label
from coseg_torch.annotations.mask_reader import load_mask
from coseg_torch.annotations.text_file import read_text_file
from coseg_torch.annotations.value_parsing import (
    PRESENCE_VALUES,
    parse_frame_cell,
    parse_pixels,
    parse_presence,
    parse_time_cell,
)
from coseg_torch.errors import InputError

_MAX_TITLE_ROWS = 100
_NULL_VALUES = ("", "na", "n/a", "nan", "none", "null", "-")
_RESULT_MASK = re.compile(r"(^|/)(masks/.+|empty-masks)/[^/]+\.png$")
_TOTAL_CELL = re.compile(r"((grand|sub) ?)?(totals?|totale|sum|summe|gesamt|count|average|mean)\b.*", re.IGNORECASE)
_UNIT_CELL = re.compile(
    r"\(.*\)|\[.*\]|px|pixels?|m?s|secs?|seconds|(hh?:)?mm?:ss.*|#|index|frames?|units?|[01]/[01]|y(es)?/no?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class RejectedRow:
    """A row that is not valid for the current inputs. `write_labels` preserves it."""

    origin: str
    cause: str
    cells: dict[str, str]

    def __str__(self) -> str:
        return f"{self.origin}: {self.cause}"


@dataclass(frozen=True)
class CsvRow:
    origin: str  # for error messages, such as "labels.csv, line 3"
    cells: dict[str, str]  # by column; a malformed line is stored whole under "video"
    directory: Path
    decimal_commas: bool = False
    error_message: str = ""

    @property
    def mask(self) -> Path | None:
        return self.directory / self.cells["mask"].replace("\\", "/") if self._has_value("mask") else None

    def to_label(self, matcher: ImageMatcher) -> Label:
        """Return an unvalidated label. Raise ValueError if the row is not one."""
        cells = self.cells
        if self.error_message:
            raise ValueError(self.error_message)
        try:
            video, frames = self._parse_position(matcher)
        except ValueError as error:
            raise ValueError(self._describe_non_label() or str(error)) from None
        coordinates, mask = parse_prompt(self._has_value, self._parse_coordinate), self.mask
        has_only_category = cells.keys() <= {"video", "frame", "time", "category"} and self._has_value("category")
        present = parse_presence(cells.get("present") or ("1" if coordinates or mask or has_only_category else ""))
        if mask and "probability" in cells and _is_stale_mask(mask, present, coordinates):
            mask = None
        click, box = (coordinates, None) if len(coordinates) == 2 else (None, coordinates or None)
        category = strip_text_marker(cells.get("category", DEFAULT_CATEGORY))
        return Label(video, frames, present, category, click, box, mask, self.origin)

    def _parse_position(self, matcher: ImageMatcher) -> tuple[str, int | str]:
        cells = self.cells
        if not cells.get("video", cells.get("frame")):
            raise ValueError(f"the {'video' if 'video' in cells else 'image'} is missing")
        if "video" not in cells:
            reference = matcher.find_frame(cells["frame"])
            return reference.video_name, reference.frame_index
        if not cells.get("frame") and not cells.get("time"):
            raise ValueError("the frame or time is missing")
        if (message := self._describe_non_label()) and not matcher.videos.has_video(cells["video"]):
            raise ValueError(message)
        return cells["video"], parse_frame_cell(cells["frame"]) if cells.get("frame") else parse_time_cell(
            cells["time"]
        )

    def _describe_non_label(self) -> str | None:
        """Return an error message if the row resembles a spreadsheet's totals or units row."""
        values = [value for value in self.cells.values() if value]
        keys = [self.cells.get(column, "") for column in ("video", "frame", "time")]
        is_dashes = set(values) == {"-"}  # the unit of a dimensionless column
        if is_dashes or any(map(_UNIT_CELL.fullmatch, values)):
            kind = "units"
        elif any(map(_TOTAL_CELL.fullmatch, keys)) or not any(keys):
            kind = "totals"
        else:
            return None
        return f"{', '.join(values)[:100]!r} looks like a {kind} row, not a label; delete the row"

    def _has_value(self, column: str) -> bool:
        return self.cells.get(column, "").lower() not in _NULL_VALUES

    def _parse_coordinate(self, column: str) -> float:
        return parse_pixels(column, self.cells[column], self.decimal_commas)


@dataclass(frozen=True)
class CsvTable:
    rows: list[CsvRow]
    unused_columns: list[str]  # as the header spells them


def strip_text_marker(cell: str) -> str:
    """Remove the leading apostrophe that stops a spreadsheet from evaluating a cell."""
    return re.sub(r"^'(?=[\W\d_])", "", cell)


def read_table(path: Path) -> CsvTable:
    """Parse a label file with any common separator, and any title rows above its header."""
    file = read_text_file(path)
    lines = io.StringIO(file.text, newline=None).readlines()
    for separator in ",;\t|":
        records = _split_rows(lines, separator)
        first_rows = (cells for _, cells, _ in itertools.islice(records, _MAX_TITLE_ROWS))
        if header := next(filter(match_columns, first_rows), None):
            break
    else:
        raise InputError(f"{path}: no header row with the columns video, frame (or time) and present")
    columns = match_columns(header)
    if duplicates := [name for name, positions in columns.items() if len(positions) > 1]:
        raise InputError(f"{path}: the header has more than one {duplicates[0]} column")
    body = [(line, cells, error) for line, cells, error in records if cells != header and not _is_comment(cells)]
    columns, rows = reassign_presence_column(header, columns, [cells for _, cells, _ in body]), []
    for line, cells, error in body:
        if len(cells) > len(header):
            error = f"{len(cells)} values under {len(header)} columns; put quotes around a value that contains a comma"
        named = {name: cells[position] if position < len(cells) else "" for name, (position,) in columns.items()}
        origin = f"{path}, line {line}"
        file.check_category_name(named.get("category", ""), origin)
        named = {"video": separator.join(cells)} if error else named
        rows.append(CsvRow(origin, named, path.parent, separator == ";", error))
    return CsvTable(rows, list_unused_columns(header, columns))


def _is_comment(cells: list[str]) -> bool:
    """A video's name may start with # too, but then the row has a frame number or a presence value."""
    return cells[0].startswith("#") and not any(cell.lower() in PRESENCE_VALUES or cell.isdecimal() for cell in cells)


def _is_stale_mask(mask: Path, present: bool, box: tuple[float, ...]) -> bool:
    """For a row of frames.csv: the row was copied without its mask, or was absent and has been edited to present."""
    if not mask.is_file():
        return bool(_RESULT_MASK.search(mask.as_posix()))
    return not any(box[2:]) and not (present and load_mask(mask).any())


def _split_rows(lines: list[str], separator: str) -> Iterator[tuple[int, list[str], str]]:
    """Yield each non-empty row's line number, stripped cells without trailing empty ones, and error message."""
    start, end = 0, "\n\0"  # a sentinel, which an unclosed quote includes in its cell
    while start < len(lines):
        offset, rest = start, (lines[index] for index in range(start, len(lines)))
        reader = csv.reader(itertools.chain(rest, end), delimiter=separator, skipinitialspace=True)
        with contextlib.suppress(csv.Error):
            for row in itertools.takewhile(lambda row: not (row and row[-1].endswith(end)), reader):
                cells = [cell.strip().strip("\0") for cell in row]
                while cells and not cells[-1]:
                    cells.pop()
                if cells:
                    yield start + 1, cells, ""
                start = offset + reader.line_num
        if start < len(lines):
            yield start + 1, [lines[start].strip()], "a quote is opened and never closed"
            start += 1
