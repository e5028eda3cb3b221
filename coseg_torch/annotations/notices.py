"""Notices about label input that is valid but only partly used."""

import logging
from collections.abc import Sequence

_MAX_LISTED_NAMES = 8


def log_notice(message: str) -> None:
    """Log a warning on the `coseg_torch` logger, which prints to stderr unless the program configures logging."""
    printable = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in message)
    logging.getLogger("coseg_torch").warning("%s", printable)


def format_names(names: Sequence[str], max_count: int = _MAX_LISTED_NAMES) -> str:
    listed = ", ".join(f"{name!r:.200}" for name in names[:max_count])
    return listed if len(names) <= max_count else f"{listed} and {len(names) - max_count} more"
