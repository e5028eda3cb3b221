"""Iteration helpers."""

from collections.abc import Iterable
from typing import TypeVar

Item = TypeVar("Item")


def interleave_round_robin(iterables: Iterable[Iterable[Item]]) -> list[Item]:
    """Return the first item of each iterable, then the second of each, and so on.

    Any prefix of the result therefore draws on as many iterables as possible, which spreads a budget evenly.
    """
    indexed_items = (pair for iterable in iterables for pair in enumerate(iterable))
    return [item for _, item in sorted(indexed_items, key=lambda pair: pair[0])]
