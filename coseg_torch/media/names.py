"""Natural sorting, and unique names that are safe as paths below the output directory."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\\\ud800-\udfff" + (r'<>:"|?*]' if os.name == "nt" else "]"))
_DECIMAL = re.compile(r"(?<![0-9.,])([0-9]+)[.,]([0-9]+)(?![0-9]|[.,][0-9])")  # excludes dates such as 2020.1.5
_MAX_BYTES = 240  # file systems allow 255, and a number or extension may follow


def natural_sort_key(name: str) -> tuple[list[str | int], str]:
    """Return a case-insensitive sort key that orders f_2 before F_10."""
    parts = re.split(r"([0-9]+)", name.casefold())
    return [int(part) if position % 2 else part for position, part in enumerate(parts)], name


def sort_naturally(paths: Iterable[Path]) -> list[Path]:
    """Sort paths by the `natural_sort_key` of their stems, with decimals by value: 0.04 before 0.2.

    If some stem has a trailing zero, as in 1.10, the digits after the point are a counter: 1.9 before 1.10.
    """
    paths = list(paths)
    fractions = [fraction for path in paths for _, fraction in _DECIMAL.findall(path.stem)]
    are_counters = any(len(fraction) > 1 and fraction.endswith("0") for fraction in fractions)
    digit_count = 0 if are_counters else max(map(len, fractions), default=0)

    def get_sort_key(path: Path) -> tuple[object, ...]:
        padded = _DECIMAL.sub(lambda number: f"{number[1]}.{number[2].ljust(digit_count, '0')}", path.stem)
        return natural_sort_key(padded), path.name

    return sorted(paths, key=get_sort_key)


def fold_name(name: str) -> str:
    """Normalize case and Unicode form, so that names which any file system treats as equal compare equal."""
    return unicodedata.normalize("NFC", name).casefold()


def sanitize_name(name: str) -> str:
    """Return a relative POSIX path that cannot escape the directory it is joined to."""
    parts = (_UNSAFE.sub("_", part).encode()[:_MAX_BYTES].decode(errors="ignore").strip() for part in name.split("/"))
    return "/".join(part if part.strip(". ") else "_" for part in parts)


def make_unique_names(choices: Sequence[Sequence[str]]) -> list[str]:
    """Select each item's first candidate name that no other item has, or else its first name with a numeric suffix."""
    candidates = [[sanitize_name(name) for name in names] for names in choices]
    use_counts = Counter(folded_name for names in candidates for folded_name in {fold_name(name) for name in names})
    used_names, result = set(use_counts), []
    suffix_counts: Counter[str] = Counter()
    for names in candidates:
        name = next((name for name in names if use_counts[fold_name(name)] == 1), None)
        while name is None:
            suffix_counts[fold_name(names[0])] += 1
            candidate = f"{names[0]}-{suffix_counts[fold_name(names[0])]}"
            name = None if fold_name(candidate) in used_names else candidate
        used_names.add(fold_name(name))
        result.append(name)
    return result
