"""Progress reporting, as terminal progress bars or through the user's callback."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

ProgressCallback = Callable[[str, int, int], None]
"""Called with the stage name, the completed count and the total. If the total is 0, the name is a message."""
ProgressIncrement = Callable[[int], None]
"""Called with the number of work items completed since the previous call."""


_FIRST_LOG_SECONDS = 1.0  # since the previous line, for a stage's first one
_LOG_INTERVAL_SECONDS = 5.0
_LOG_INTERVAL_FRACTION = 0.1  # of the time elapsed, which keeps the log of a long run short
_MAX_LOG_INTERVAL_SECONDS = 60.0


@contextmanager
def create_progress_callback(progress: bool | ProgressCallback) -> Iterator[ProgressCallback]:
    """Convert the `progress` argument of the public functions to a callback.

    Args:
        progress: A callback, which is yielded unchanged; False for no output; True for progress bars on stderr or,
            if that is not a terminal, for a line of text now and then.
    """
    if callable(progress):
        yield progress
        return
    console = Console(stderr=True, quiet=not progress)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    task_ids: dict[str, TaskID] = {}
    supports_bars = console.is_terminal or (console.is_jupyter and find_spec("ipywidgets"))
    logged_stages: set[str] = set()
    start_time = logged_time = time.monotonic()

    def print_message(message: str) -> None:
        console.print(message, markup=False, highlight=False, emoji=False, soft_wrap=True)

    with Progress(*columns, console=console, disable=not (progress and supports_bars)) as display:

        def report_progress(stage: str, completed: int, total: int) -> None:
            nonlocal logged_time
            if not total:
                print_message(stage)
                return
            now = time.monotonic()
            interval = min(
                max(_LOG_INTERVAL_SECONDS, _LOG_INTERVAL_FRACTION * (now - start_time)), _MAX_LOG_INTERVAL_SECONDS
            )
            if not supports_bars and now - logged_time >= (interval if stage in logged_stages else _FIRST_LOG_SECONDS):
                print_message(f"{stage}: {completed:,} of {total:,} ({now - start_time:.0f} s)")
                logged_stages.add(stage)
                logged_time = now
            if stage not in task_ids:
                task_ids[stage] = display.add_task(stage)
            display.update(task_ids[stage], completed=completed, total=total)

        yield report_progress
