"""Write validated labels as a CSV label file."""

import contextlib
import csv
import hashlib
import io
import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path

from coseg_torch.annotations.csv_columns import BOX_COLUMNS, COLUMN_SYNONYMS
from coseg_torch.annotations.csv_reader import RejectedRow
from coseg_torch.annotations.frame_lookup import EXACT_NAME_PREFIX
from coseg_torch.annotations.label import DEFAULT_CATEGORY, Label
from coseg_torch.annotations.mask_reader import encode_mask_png

_MONTHS = range(1, 13)  # spreadsheets parse a range that starts with one of these as a date


def write_labels(path: Path, labels: Iterable[Label], rejected_rows: Sequence[RejectedRow] = ()) -> None:
    """Write validated labels and rejected rows atomically. In-memory masks are saved as PNGs in a sibling directory."""
    rows = [label_to_cells(label, path) for label in labels]
    rows += [{name: _escape_formula(name, cell) for name, cell in row.cells.items()} for row in rejected_rows]
    used_columns = {"video", "frame", "present"} | {name for row in rows for name, cell in row.items() if cell}
    if all(row.get("category", DEFAULT_CATEGORY) == DEFAULT_CATEGORY for row in rows):
        used_columns.discard("category")
    text = io.StringIO()
    writer = csv.DictWriter(
        text,
        [name for name in COLUMN_SYNONYMS if name in used_columns - {"probability"}],
        extrasaction="ignore",
        lineterminator="\n",
    )
    writer.writeheader()
    writer.writerows(rows)
    _write_atomically(
        path, text.getvalue().encode("utf-8" if text.getvalue().isascii() else "utf-8-sig")
    )  # Excel needs the BOM


def label_to_cells(label: Label, path: Path) -> dict[str, str]:
    """Format a validated label as a row of the label file at `path`, keyed by column."""
    first, last = label.frames[0], label.frames[-1]
    coordinates = (f"{index:.2f}".rstrip("0").rstrip(".") for index in label.box or label.click or ())
    return {
        "video": EXACT_NAME_PREFIX + label.video,
        "frame": str(first) if first == last else f"{first}{' to ' if first in _MONTHS else '-'}{last}",
        "present": str(int(label.present)),
        "category": label.category if label.category[0].isalpha() else f"'{label.category}",
        **dict(zip(BOX_COLUMNS, coordinates, strict=False)),
        "mask": "" if label.mask is None else _get_mask_cell(label, path.absolute()),
    }


def _escape_formula(column: str, cell: str) -> str:
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@")) and column != "mask" and cell != "-" else cell


def _get_mask_cell(label: Label, path: Path) -> str:
    file = label.mask
    if not isinstance(file, Path):
        data = encode_mask_png(label.read_mask())
        file = path.with_name(f"{path.stem}-masks") / f"{hashlib.sha256(data).hexdigest()[:16]}.png"
        if not file.is_file():
            file.parent.mkdir(exist_ok=True)
            _write_atomically(file, data)
    file, directory = file.parent.resolve() / file.name, path.parent.resolve()
    name = (file.relative_to(directory) if file.is_relative_to(directory) else file).as_posix()
    return name if name[0].isalpha() or name[0] == "/" else f"./{name}"


def _write_atomically(path: Path, data: bytes) -> None:
    partial_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial_path.write_bytes(data)
        partial_path.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial_path.unlink()
