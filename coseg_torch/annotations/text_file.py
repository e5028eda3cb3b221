"""Read a small text file that a person or a spreadsheet saved."""

from dataclasses import dataclass
from pathlib import Path

import chardet

from coseg_torch.errors import InputError
from coseg_torch.media.source import describe_error

MAX_LABEL_BYTES = 20_000_000
MAX_LABEL_LINES = 1_100_000  # all rows of a spreadsheet
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252")  # what Excel saves
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # .xlsx, .ods and .numbers; .xls


@dataclass(frozen=True)
class TextFile:
    text: str
    is_unicode: bool

    def check_category_name(self, name: str, origin: str) -> None:
        """Reject a name that depends on the code page. Unlike a video's name, it has nothing to be checked against."""
        if not self.is_unicode and not name.isascii():
            raise InputError(
                f"{origin}: the category name has characters outside ASCII, which are ambiguous in a file that is not "
                "Unicode; save the file as UTF-8 ('CSV UTF-8' in Excel)"
            )


def read_text_file(path: Path) -> TextFile:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_LABEL_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {describe_error(error).lower()}") from None
    if data.startswith(_WORKBOOK_SIGNATURES):
        if path.suffix.lower() == ".zip":
            raise InputError(f"{path}: this is an archive; extract it and pass the directory")
        raise InputError(f"{path}: this is a spreadsheet workbook, not CSV text; save the sheet as CSV")
    if len(data) > MAX_LABEL_BYTES or max(map(data.count, b"\r\n")) > MAX_LABEL_LINES:
        raise InputError(f"{path}: labels may take at most {MAX_LABEL_BYTES // 10**6} MB and {MAX_LABEL_LINES:,} lines")
    encoding = str(chardet.detect(data, include_encodings=_ENCODINGS, max_bytes=MAX_LABEL_BYTES)["encoding"])
    try:
        return TextFile(data.decode(encoding), encoding.lower().startswith("utf"))
    except (LookupError, UnicodeDecodeError):
        raise InputError(f"{path}: not text in UTF-8, UTF-16 or Windows-1252; save it as 'CSV UTF-8'") from None
