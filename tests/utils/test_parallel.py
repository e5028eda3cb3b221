import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from coseg_torch.utils.parallel import concurrent_map, get_core_count, parallel_map
from coseg_torch.utils.timing import add_timings, collect_timings


@pytest.fixture
def three_threads():
    original_count = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(original_count)


def test_tasks_use_one_thread_and_the_process_thread_count_is_kept(three_threads):
    assert list(parallel_map(lambda item: (item, torch.get_num_threads()), range(9))) == [(n, 1) for n in range(9)]
    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(torch.get_num_threads).result() == torch.get_num_threads() == 3


def test_calls_may_be_nested_and_concurrent(three_threads):
    def sum_products(start):
        return sum(parallel_map(lambda row: sum(parallel_map(lambda n: n * row, range(10))), range(start, start + 20)))

    with ThreadPoolExecutor(4) as callers:
        assert list(callers.map(sum_products, range(8), timeout=60)) == [45 * (20 * n + 190) for n in range(8)]


def test_an_interrupt_leaves_no_task_running(three_threads):
    started, finished, task_started = [], [], threading.Event()

    def run_task(item):
        started.append(item)
        task_started.set()
        time.sleep(0.05)
        finished.append(item)

    def iter_items():
        yield from range(6)
        task_started.wait()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        list(parallel_map(run_task, iter_items()))
    assert started and sorted(started) == sorted(finished)


def test_concurrent_tasks_overlap_keep_their_order_and_share_the_pool(three_threads):
    barrier = threading.Barrier(3, timeout=30)

    def run_task(item):
        barrier.wait()
        add_timings({"stage": 1.0})
        thread_names = set(parallel_map(lambda _: threading.current_thread().name.rpartition("_")[0], range(4)))
        return item, torch.get_num_threads(), get_core_count(), thread_names

    with collect_timings() as timings:
        assert list(concurrent_map(run_task, range(6))) == [(item, 1, 3, {"coseg"}) for item in range(6)]
    assert timings == {"stage": 6.0}


def test_concurrent_tasks_read_a_bounded_number_of_items_ahead(three_threads):
    items = iter(range(100))
    results = concurrent_map(abs, items, items_per_thread=1)
    assert (next(results), next(items)) == (0, 3)
    results.close()


def test_error_cancels_the_other_concurrent_tasks(three_threads):
    endless_task_started = threading.Event()

    def run_task(is_endless):
        if not is_endless:
            endless_task_started.wait(30)
            raise ZeroDivisionError
        endless_task_started.set()
        while True:
            list(parallel_map(time.sleep, [0.001]))

    with pytest.raises(ZeroDivisionError):
        list(concurrent_map(run_task, [False, True]))
