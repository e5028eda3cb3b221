"""Prefetching of generators on background threads, so that decoding overlaps computation."""

import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from queue import Queue
from typing import Any, TypeVar

from coseg_torch.utils.timing import time_stage

Item = TypeVar("Item")


@contextmanager
def merge_streams(
    streams: Iterable[Generator[Item, None, None]], thread_count: int, depth: int
) -> Iterator[Iterator[Item]]:
    """Read generators on background threads. Leaving the context closes the started ones.

    Args:
        streams: The generators. An exception in one is re-raised in the consumer.
        thread_count: The maximum number of streams that are read at once.
        depth: The maximum number of items that all threads together read ahead.

    Yields:
        An iterator over the items as they arrive. Each stream's items stay in order.
    """
    pending, queue = deque(streams), Queue[tuple[bool, Any]]()
    capacity, stop = threading.Semaphore(depth), threading.Event()

    def read_streams() -> None:
        try:
            while not stop.is_set() and (stream := _pop_left(pending)):
                with closing(stream):
                    for item in stream:
                        capacity.acquire()
                        if stop.is_set():
                            break
                        queue.put((True, item))
            queue.put((False, None))
        except BaseException as error:
            queue.put((False, error))

    def iter_items() -> Iterator[Item]:
        running_count = len(threads)
        while running_count:
            with time_stage("decoding"):
                is_item, value = queue.get()
            if is_item:
                capacity.release()
                yield value
            elif value is not None:
                raise value
            running_count -= not is_item

    threads = [threading.Thread(target=read_streams, name="coseg-decode", daemon=True) for _ in range(thread_count)]
    try:
        for thread in threads:
            thread.start()
        yield iter_items()
    finally:
        stop.set()
        capacity.release(thread_count)
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join()


def _pop_left(items: deque[Item]) -> Item | None:
    """Pop atomically, or return None if `items` is empty."""
    with suppress(IndexError):
        return items.popleft()
    return None
