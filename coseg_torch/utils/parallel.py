"""Task parallelism on thread pools, with one core per thread.

On small tensors this is faster than PyTorch's intra-op parallelism, which uses all cores for every operation.
"""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import closing
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from typing import TypeVar

import torch

from coseg_torch.utils.timing import add_timings, collect_timings

Item = TypeVar("Item")
Value = TypeVar("Value")

_MAX_CONCURRENT_TASKS = 4
"""Each can hold a window of frames. More would also mostly wait for the GIL."""
_pool_start_lock = threading.Lock()
"""Held while a pool starts, during which a new thread would read PyTorch's thread count as 1."""


@dataclass(frozen=True)
class _TaskGroup:
    """The tasks of one `concurrent_map`."""

    core_count: int
    cancelled: threading.Event = field(default_factory=threading.Event)


_task_group: ContextVar[_TaskGroup | None] = ContextVar("task_group", default=None)


def get_core_count() -> int:
    """Return the number of threads on which `parallel_map` would run."""
    with _pool_start_lock:
        return group.core_count if (group := _task_group.get()) else torch.get_num_threads()


@cache
def _start_pool(name: str, thread_count: int, core_count: int) -> ThreadPoolExecutor:
    """Return a pool in which each thread limits PyTorch to one core. Call it with PyTorch at `core_count` threads."""
    pool, barrier = ThreadPoolExecutor(thread_count, name), threading.Barrier(thread_count)

    def initialize_thread(_: int) -> None:
        torch.get_num_threads()  # a thread's first use copies the process's count, which must not undo the next line
        torch.set_num_threads(1)
        barrier.wait()

    try:
        list(pool.map(initialize_thread, range(thread_count)))
    finally:
        barrier.abort()  # after Ctrl-C, the threads that did start would wait forever
        torch.set_num_threads(core_count)  # `initialize_thread` also changed the count that new threads start with
    return pool


def _get_pools(core_count: int) -> tuple[ThreadPoolExecutor, ThreadPoolExecutor]:
    """Return the pools of `parallel_map` and of `concurrent_map`. Both start at once, so no task starts one."""
    with _pool_start_lock:
        task_count = min(core_count, _MAX_CONCURRENT_TASKS)
        return _start_pool("coseg", core_count, core_count), _start_pool("coseg-task", task_count, core_count)


def _map_on_pool(
    pool: ThreadPoolExecutor,
    function: Callable[[Item], Value],
    items: Iterable[Item],
    max_pending: int,
    on_exit: Callable[[], None] = lambda: None,
) -> Generator[Value, None, None]:
    """Yield the results in order. On exit, call `on_exit`, and wait for the calls that have started."""
    inference_mode, pending = torch.is_inference_mode_enabled(), deque[Future[Value]]()

    def run_task(item: Item) -> Value:
        with torch.inference_mode(inference_mode):
            return function(item)

    def pop_result() -> Value:
        wait([pending[0]])  # it stays in `pending` until it is done, so that Ctrl-C leaves no task running
        return pending.popleft().result()

    try:
        for item in items:
            pending.append(pool.submit(run_task, item))
            if len(pending) >= max_pending:
                yield pop_result()
        while pending:
            yield pop_result()
    finally:
        on_exit()
        wait([future for future in pending if not future.cancel()])


def _check_cancellation(item: Item) -> Item:
    if (group := _task_group.get()) and group.cancelled.is_set():
        raise CancelledError
    return item


def parallel_map(function: Callable[[Item], Value], items: Iterable[Item]) -> Iterator[Value]:
    """An ordered, lazy `map` on `get_core_count()` threads, which inherit the caller's inference mode.

    It reads about two items per thread ahead of its consumer. Concurrent callers share one pool, and a call nested
    inside `function` runs sequentially.
    """
    if (core_count := get_core_count()) == 1:
        yield from map(function, items)
        return
    yield from _map_on_pool(_get_pools(core_count)[0], function, map(_check_cancellation, items), 2 * core_count + 1)


def concurrent_map(
    function: Callable[[Item], Value], items: Iterable[Item], items_per_thread: int = 8
) -> Generator[Value, None, None]:
    """Like `parallel_map`, for long tasks that call `parallel_map` themselves, such as one per video.

    One task's serial parts then overlap the others' work. Their stage timings are added to the caller's. Closing the
    generator cancels each running task at its next `parallel_map`.

    Args:
        items_per_thread: Bounds the results that wait for the consumer, and thus their memory.
    """
    group = _TaskGroup(get_core_count())
    if group.core_count == 1 or _task_group.get():
        yield from map(function, items)
        return

    def run_task(item: Item) -> tuple[Value, dict[str, float]]:
        _task_group.set(group)
        with collect_timings() as timings:
            return function(item), timings

    def unpack_result(result: tuple[Value, dict[str, float]]) -> Value:
        add_timings(result[1])
        return result[0]

    pool, max_pending = _get_pools(group.core_count)[1], items_per_thread * min(group.core_count, _MAX_CONCURRENT_TASKS)
    with closing(_map_on_pool(pool, run_task, items, max_pending, group.cancelled.set)) as results:
        yield from map(unpack_result, results)
