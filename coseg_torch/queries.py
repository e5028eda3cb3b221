"""Parsing of `--find`: the texts that describe categories. This module does not import PyTorch."""

import unicodedata
from collections.abc import Mapping, Sequence

from coseg_torch.errors import InputError
from coseg_torch.settings import Settings

Queries = str | Sequence[str] | Mapping[str, str]
"""`"dog"` or `"boat=a small red kayak"`, a list of those, or a mapping from category names to descriptions."""
DEFAULT_HIT_COUNT = 24
MAX_QUERY_COUNT = 255
"""Category numbers are 8-bit mask values."""
MAX_NAME_LENGTH = 100
MAX_TEXT_LENGTH = 200
"""In characters. The text encoder reads 64 tokens."""


def _clean_text(text: object, query: object) -> str:
    if not isinstance(text, str):
        raise InputError(f"find must be a string, a list of strings or a mapping of strings, not {query!r}")
    text = " ".join(unicodedata.normalize("NFC", text).split())
    if not any(character.isalnum() for character in text) or not text.isprintable():
        raise InputError(f"--find {query!r}: expected printable words, as in `dog` or `boat=a small red kayak`")
    if len(text) > MAX_TEXT_LENGTH:
        raise InputError(f"--find {text[:30]!r}...: {len(text)} characters exceed the limit of {MAX_TEXT_LENGTH}")
    return text


def parse_queries(find: Queries | None) -> dict[str, str]:
    """Validate `find` and return each category's description by its name, in the given order.

    Raises:
        InputError: A text is empty or too long, or one name has two descriptions.
    """
    pairs: list[tuple[object, object, object]] = []
    if isinstance(find, Mapping):
        pairs = [(name, text, {name: text}) for name, text in find.items()]
    elif find is not None:
        for query in find if isinstance(find, list | tuple) else [find]:
            parts = query.split("=", 1) if isinstance(query, str) else [query]
            pairs.append((parts[0], parts[-1], query))
    queries, spellings = dict[str, str](), dict[str, str]()
    for raw_name, raw_text, query in pairs:
        name, text = _clean_text(raw_name, query), _clean_text(raw_text, query)
        if len(name) > MAX_NAME_LENGTH:
            raise InputError(
                f"--find {name[:30]!r}...: a name has at most {MAX_NAME_LENGTH} characters; write NAME=TEXT"
            )
        name = spellings.setdefault(name.casefold(), name)
        if queries.setdefault(name, text).casefold() != text.casefold():
            raise InputError(f"--find gives {name!r} two descriptions: {queries[name]!r} and {text!r}")
    if len(queries) > MAX_QUERY_COUNT:
        raise InputError(f"--find is given {len(queries)} times; the limit is {MAX_QUERY_COUNT}")
    return queries


def check_naming_enabled(queries: Mapping[str, str], settings: Settings) -> None:
    """Raise `InputError` if there are `queries` but `settings` exclude the network that reads them."""
    if queries and not settings.naming:
        cause = "--preset paper" if settings.preset == "paper" else "naming=False"
        raise InputError(f"--find needs SigLIP 2, which {cause} does not use; label some frames, or use --preset fast")
