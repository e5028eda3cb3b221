"""Parse booleans, frames, times, ranges and coordinates as people and spreadsheets write them.

Each parser raises a ValueError that names the invalid value.
"""

import contextlib
import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from coseg_torch.errors import InputError

ALL_FRAMES = "all"
PRESENCE_VALUES = dict.fromkeys(("1", "yes", "y", "true", "present"), True) | dict.fromkeys(
    ("0", "no", "n", "false", "absent"), False
)

_DIGIT_GROUPS = re.compile(r"[1-9]\d{0,2}(?:([ '’])\d{3}(?:[.,]\d+)?|([.,])\d{3}(?!\2)[.,]\d+)")
_FRAME_OR_TIME = r"[\d.,:]*\d(?:\.(?!\.))?(?: ?s)?"
_RANGE = re.compile(rf"({_FRAME_OR_TIME}) ?(?:[-‐–—−~]|\.\.\.?|to) ?({_FRAME_OR_TIME}|end)")
_MONTH = (
    r"(?:[ej]an|ene|f[eé][bv]|m[aä]r|mr[zt]|a[pbv]r|ma[ijy]|mei|ju[iln]|a[uo][gû]|ago|se[pt]|o[ck]t|nov|d[eéi][cz])"
)
_DATE = re.compile(
    rf"\d+([-/.])\d+\1\d+(?:[ t][\d: apm]+)?|\d+/\d+|\d+\.?[- ]{_MONTH}[^\W\d]*\.?(?:[- ]\d+)?"
    rf"|{_MONTH}[^\W\d]*\.?[- ]\d+|\d+月\d+日"
)


class Span(NamedTuple):
    """An inclusive range of frame indices (int) or seconds (float)."""

    first: int | float
    last: int | float | None  # None is the video's end

    def __str__(self) -> str:
        ends = ("end" if end is None else f"{end:f}s" if isinstance(end, float) else str(end) for end in self)
        return "-".join(dict.fromkeys(ends))


@contextlib.contextmanager
def error_context(origin: str) -> Iterator[None]:
    """Convert a ValueError to an InputError prefixed with `origin`."""
    try:
        yield
    except ValueError as error:
        raise InputError(f"{origin}: {error}") from None


def _normalize_text(text: str) -> str:
    """Lowercase, and normalize full-width characters, exponents (1.7E+01) and unambiguous digit groups (1,210.5)."""
    text = unicodedata.normalize("NFKC", text).lower().strip().removeprefix("'")
    if grouped := _DIGIT_GROUPS.fullmatch(text):
        text = text.replace(grouped[1] or grouped[2], "")
    return f"{float(text):f}" if re.fullmatch(r"-?\d\.?\d*e[+-]\d\d?", text) else text


def parse_presence(text: str) -> bool:
    presence = PRESENCE_VALUES.get(re.sub(r"[.,]0+$", "", _normalize_text(text)))
    if presence is None:
        raise ValueError(f"present must be 1 or 0, yes or no, or true or false, not {text!r}")
    return presence


def parse_pixels(name: str, text: str, decimal_commas: bool = False) -> float:
    """Parse a coordinate such as 210, 210.5 or 210,5. With `decimal_commas`, a point may be a thousands separator."""
    number = _normalize_text(text).removesuffix("px").strip()
    if re.fullmatch(r"[1-9][.,]\d{3}" if decimal_commas else r"[1-9],\d{3}", number):
        raise ValueError(f"{name} {text!r} could hold a decimal or a thousands separator; write it with digits only")
    if not re.fullmatch(r"[+-]?(\d{1,9}[.,]?\d*|[.,]\d+)", number):
        raise ValueError(f"{name} must be a number of pixels, not {text!r}")
    return float(number.replace(",", "."))


def parse_time(text: str) -> float:
    """Parse 12.5, 12,5, 12.5s, 0:12.5 or 00:00:12.500 to seconds."""
    match = re.fullmatch(r"((?:\d{1,9}:){0,2}(?:\d+\.?\d*|\.\d+)) ?s?", _normalize_text(text).replace(",", "."))
    parts = [float(part) for part in match[1].split(":")] if match else []
    if not parts or any(part >= 60 for part in parts[1:]):
        reject_date(text)
        raise ValueError(f"time must look like 12.5, 0:12.5 or 00:00:12.500, not {text!r}")
    return sum(part * 60**power for power, part in enumerate(reversed(parts)))


def parse_span(text: str, are_times: bool = False) -> Span | None:
    """Parse frames (17, 30-90, all) or times (12.5, 12s, 0:12, 10-20s). With `are_times`, every number is a time.

    Return None for other text, such as an image name.
    """
    normalized = _normalize_text(text)
    if normalized == ALL_FRAMES:
        return Span(0, None)
    match = _RANGE.fullmatch(normalized)
    if not match and not re.fullmatch(_FRAME_OR_TIME, normalized):
        return None
    ends = [end for end in (match.groups() if match else [normalized]) if end != "end"]
    if not are_times and all(re.fullmatch(r"\d+(?:[.,]0*)?", end) for end in ends) and not "".join(ends).isdecimal():
        integer_text = "-".join(re.split("[.,]", end)[0] for end in ends)
        raise ValueError(
            f"{text!r} could be a frame or a time; write {integer_text} for the frame or {integer_text}s for the time"
        )
    values = [int(end) if not are_times and "".join(ends).isdecimal() else parse_time(end) for end in ends]
    if values[0] > values[-1]:
        raise ValueError(f"the range {text!r} ends before it starts")
    return Span(values[0], None if match and len(ends) == 1 else values[-1])


def parse_frame_cell(text: str) -> int | str:
    """Return an index for 17 or 17.0, and the unchanged text for a range or an image name."""
    normalized = _normalize_text(text)
    if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", normalized) and "e" not in text.lower():
        raise ValueError(f"frame {text!r} could hold a decimal or a thousands separator; write it with digits only")
    if integer_text := re.fullmatch(r"\+?(\d{1,15})(?:[.,]0*)?", normalized):
        return int(integer_text[1])
    ends = match.groups() if (match := _RANGE.fullmatch(normalized)) else [normalized]
    if not _DATE.fullmatch(normalized) and any(
        re.fullmatch(r"[-+\d\s.,:]+", end) and not end.isdecimal() for end in ends
    ):
        raise ValueError(
            f"frame must be a whole number from 0 or a range such as 30-90, not {text!r} "
            "(times go in a column named time)"
        )
    return text


def parse_time_cell(text: str) -> str:
    """Normalize a time or time range to text that `parse_span` cannot interpret as frames."""
    return str(parse_span(text, are_times=True) or Span(parse_time(text), parse_time(text)))


def reject_date(text: str) -> None:
    if _DATE.fullmatch(_normalize_text(text)):
        raise ValueError(f"{text!r} is a date; spreadsheets convert a range such as 3-9 to a date, so write 3 to 9")
