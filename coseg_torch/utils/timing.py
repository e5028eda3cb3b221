"""Wall-clock time per named stage."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_totals: ContextVar[dict[str, float] | None] = ContextVar("totals", default=None)


@contextmanager
def collect_timings() -> Iterator[dict[str, float]]:
    """Yield a dictionary that accumulates the seconds of every enclosed `time_stage` block, by stage."""
    totals: dict[str, float] = defaultdict(float)
    token = _totals.set(totals)
    try:
        yield totals
    finally:
        _totals.reset(token)


@contextmanager
def time_stage(stage: str) -> Iterator[None]:
    """Add the block's duration to `stage`, excluding nested `time_stage` blocks.

    Queued GPU work counts toward the stage that synchronizes with it.
    """
    totals = _totals.get() or {}
    start = time.perf_counter() - sum(totals.values())
    yield
    add_timings({stage: time.perf_counter() - sum((_totals.get() or {}).values()) - start})


def add_timings(seconds: dict[str, float]) -> None:
    """Add `seconds` by stage that were measured elsewhere, such as on a worker."""
    if (totals := _totals.get()) is not None:
        for stage, value in seconds.items():
            totals[stage] += value
