"""The options of an export: which format takes which, their defaults, and their validation."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal

from coseg_torch.errors import InputError

GOOD_SCORE = 0.7  # the lowest score of a mask that is fit to train on
TRAINING_SET_FORMATS = ("coco", "yolo")

_UNFILTERED = {"exclude": (), "min_score": 0.0}
_TRAINING_SET = {
    "exclude": (),
    "min_score": GOOD_SCORE,
    "distinct": True,
    "max_per_video": None,
    "background": 0.1,
    "all_frames": False,
    "split_objects": True,
}
_ALL_FRAMES = {"min_score": 0.0, "distinct": False, "max_per_video": 0, "background": None}

EXPORT_OPTIONS: dict[str, dict[str, Any]] = {
    "coco": _TRAINING_SET | {"val": 0.0, "polygons": False},
    "ytvis": _UNFILTERED,
    "cvat": _UNFILTERED | {"distinct": False, "split_objects": True},
    "yolo": _TRAINING_SET | {"val": 0.2},
    "davis": {"exclude": ()},
    "rgba": _UNFILTERED | {"distinct": False},
    "overlay": _UNFILTERED,
    "clips": _UNFILTERED,
}
"""The options that each format takes, with their defaults."""
EXPORT_FORMATS = tuple(EXPORT_OPTIONS)


@dataclass(frozen=True)
class ExportOptions:
    """Validated options; see `export`. A field that the format does not take has the value that disables it."""

    format: str
    explicit: frozenset[str]  # the options that the user set
    exclude: tuple[str, ...] = ()
    min_score: float = 0.0
    distinct: bool = False
    max_per_video: int | None = 0  # None for an automatic cap, 0 for none
    background: float | Literal["all"] | None = None  # None keeps every empty frame, even an uncertain one
    all_frames: bool = False
    split_objects: bool = False
    val: float = 0.0
    polygons: bool = False


def resolve_options(format: str, **options: Any) -> ExportOptions:
    """Validate `options` and fill in the format's defaults for those that are None. Raises InputError."""
    if format not in EXPORT_OPTIONS:
        raise InputError(f"no export format {format!r}; choose from {', '.join(EXPORT_FORMATS)}")
    defaults = EXPORT_OPTIONS[format]
    for name, value in options.items():
        formats = [other for other in EXPORT_FORMATS if name in EXPORT_OPTIONS[other]]
        if not formats:
            raise InputError(f"no export option {name!r}; {format} takes {', '.join(defaults)}")
        if value and name not in defaults and (format, name) != ("yolo", "polygons"):  # yolo has nothing else
            raise InputError(f"{name} does not apply to {format}; it is for {', '.join(formats)}")
    given = {name: value for name, value in options.items() if value is not None and name in defaults}
    values: dict[str, Any] = defaults | (_ALL_FRAMES if given.get("all_frames") else {}) | given
    exclude = values["exclude"]
    values["exclude"] = tuple(map(str, exclude if isinstance(exclude, list | tuple | set) else [exclude]))
    resolved = ExportOptions(format, frozenset(given), **values)
    if not _is_fraction(resolved.val) or resolved.val == 1:
        raise InputError(f"val is a share from 0 to below 1, such as 0.2, not {resolved.val!r}")
    if not _is_fraction(resolved.min_score):
        raise InputError(f"min_score is from 0 to 1, not {resolved.min_score!r}")
    if resolved.background not in (None, "all") and not _is_fraction(resolved.background):
        raise InputError(f"background is a share from 0 to 1, such as 0.1, or all; not {resolved.background!r}")
    cap = resolved.max_per_video
    if cap is not None and not (isinstance(cap, Integral) and int(cap) >= 0):
        raise InputError(f"max_per_video is a number of frames, or 0 for no cap; not {cap!r}")
    return resolved


def _is_fraction(value: Any) -> bool:
    return isinstance(value, Real) and 0 <= float(value) <= 1
