"""Execution of per-video tasks, in this process or on Dask workers."""

import logging
import signal
import sys
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from multiprocessing import resource_tracker
from typing import Any

import torch

from coseg_torch.errors import CosegError, InputError
from coseg_torch.pipeline.context import RunContext
from coseg_torch.pipeline.forward_decoding import close_idle_decoders
from coseg_torch.settings import Resources
from coseg_torch.utils.devices import select_device, use_device
from coseg_torch.utils.timing import add_timings, collect_timings

Stage = Callable[..., Any]
"""Called as `stage(context, advance, tasks, *shared)` with a `ProgressIncrement`. Returns one result per task."""
_MIN_CHUNKS_PER_WORKER = 8
"""Videos are sent in chunks, so that a worker batches and prefetches across them. Many chunks balance the load."""
_MAX_CHUNK_TASKS = 16
_BROADCAST_ATTEMPTS = 3
_MIN_WORKER_MEMORY_BYTES = 4e9
"""Dask pauses a worker at 80% of its memory limit, and a worker peaks at 2 to 3 GB."""


@dataclass(frozen=True)
class _WorkerResources:
    """The part of its machine that a worker may use."""

    assign_gpu: bool = False
    """True if no GPU index was given. A local worker's name, which is its number, then selects the GPU."""
    thread_count: int | None = None
    """None keeps the value that the worker was started with."""


def _run_stage(stage: Stage, context: RunContext, *arguments: Any) -> list[Any]:
    try:
        return stage(context, *arguments)
    finally:
        close_idle_decoders()


def _run_on_worker(
    stage: Stage, context: RunContext, resources: _WorkerResources, tasks: Sequence[Any], plugin_name: str
) -> tuple[Any, int, dict[str, float]]:
    """Run `stage` on a Dask worker. Return its results, its completed count and its timings."""
    from distributed import get_worker

    if context.device.type == "cuda":
        name, gpu_index = get_worker().name, context.device.index
        if resources.assign_gpu and isinstance(name, int):
            gpu_index = name % torch.cuda.device_count()
        context = replace(context, device=select_device(f"cuda:{gpu_index}"))
    if resources.thread_count and resources.thread_count != torch.get_num_threads():
        torch.set_num_threads(resources.thread_count)
    increments: list[int] = []
    arguments = tasks, *vars(get_worker().plugins[plugin_name])["arguments"]
    with use_device(context.device), collect_timings() as timings:
        return _run_stage(stage, context, increments.append, *arguments), sum(increments), dict(timings)


@contextmanager
def _broadcast_arguments(client: Any, arguments: tuple[Any, ...]) -> Iterator[str]:
    """Send `arguments` once to every worker, including later ones, and yield the name of the plugin that holds them."""
    from distributed import WorkerPlugin

    plugin, name = WorkerPlugin(), f"coseg-{uuid.uuid4().hex}"
    vars(plugin)["arguments"] = arguments
    for remaining_attempts in reversed(range(_BROADCAST_ATTEMPTS)):
        try:
            client.register_plugin(plugin, name)
            break
        except OSError:  # a worker died during the broadcast
            if not remaining_attempts:
                raise
    try:
        yield name
    finally:
        with suppress(OSError, ValueError):  # a lost connection must not hide the error that ended the stage
            client.unregister_worker_plugin(name)


@dataclass(frozen=True)
class Executor:
    """Runs stages on the workers of a Dask `client`, or in this process if that is None."""

    context: RunContext
    client: Any = None
    worker_resources: _WorkerResources = field(default_factory=_WorkerResources)

    def map_tasks(
        self, stage: Stage, tasks: Sequence[Any], on_progress: Callable[[int], None], *shared: Any
    ) -> list[Any]:
        """Return the result of `stage` for each of `tasks`, in order.

        Args:
            stage: The function to run.
            tasks: One picklable item per video.
            on_progress: Called with the cumulative number of completed work items.
            shared: Further arguments of `stage`, equal for all tasks.
        """
        completed = 0

        def advance_progress(count: int) -> None:
            nonlocal completed
            completed += count
            on_progress(completed)

        advance_progress(0)
        if self.client is None:
            return _run_stage(stage, self.context, advance_progress, tasks, *shared)
        from distributed import KilledWorker, as_completed

        worker_count = max(1, len(self.client.nthreads()))
        chunk_size = min(_MAX_CHUNK_TASKS, max(1, len(tasks) // (_MIN_CHUNKS_PER_WORKER * worker_count)))
        run_chunk = partial(_run_on_worker, stage, self.context, self.worker_resources)
        results: list[Any] = [None] * len(tasks)
        with _broadcast_arguments(self.client, shared) as plugin_name:
            # Each call embeds its tasks, so that it can be rescheduled after its worker dies.
            chunks = [slice(start, start + chunk_size) for start in range(0, len(tasks), chunk_size)]
            futures = {self.client.submit(partial(run_chunk, tasks[c], plugin_name), pure=False): c for c in chunks}
            try:
                for future in as_completed(list(futures), loop=self.client.loop):
                    results[futures.pop(future)], count, timings = future.result()
                    add_timings(timings)
                    advance_progress(count)
            except KilledWorker as error:
                address = error.last_worker.address
                raise CosegError(f"workers died repeatedly on the same video; the last was {address}") from error
        return results


@contextmanager
def _defer_sigint() -> Iterator[None]:
    """Defer SIGINT until the block exits. Threads and processes started inside inherit the blocked signal."""
    if threading.current_thread() is not threading.main_thread() or not hasattr(signal, "pthread_sigmask"):
        yield
        return
    resource_tracker.ensure_running()  # starting it later would unblock the signal in the thread that starts workers
    received: list[int] = []
    previous_handler = signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
        signal.signal(signal.SIGINT, previous_handler)
        if received:
            signal.raise_signal(signal.SIGINT)


@contextmanager
def _start_local_cluster(worker_count: int) -> Iterator[Any]:
    from distributed import LocalCluster

    with LocalCluster(
        n_workers=worker_count,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        memory_limit=None,
        silence_logs=logging.CRITICAL,  # a task's exception is re-raised in the caller
    ) as cluster:
        try:
            yield cluster
        except BaseException:
            for nanny in list(cluster.workers.values()):  # closing the cluster would wait for the running tasks
                with suppress(TimeoutError):
                    cluster.sync(nanny.close, timeout=0.5)
            raise


def _check_memory_limits(client: Any) -> None:
    limits = client.run(lambda dask_worker: dask_worker.memory_manager.memory_limit)
    if low_limits := [limit for limit in limits.values() if limit and limit < _MIN_WORKER_MEMORY_BYTES]:
        logging.getLogger("coseg_torch").warning(
            "A worker is limited to %.1f GB and may stall or be killed; start workers with --memory-limit 0.",
            min(low_limits) / 1e9,
        )


@contextmanager
def start_executor(context: RunContext, resources: Resources) -> Iterator[Executor]:
    """Start `resources.workers` local workers, connect to `resources.scheduler`, or, with neither, use this process.

    `context.device` is the current device inside the block.
    """
    worker_count, scheduler = resources.workers, resources.scheduler
    if not worker_count and not scheduler:
        with use_device(context.device), ExitStack() as cleanup:
            cleanup.callback(close_idle_decoders)
            yield Executor(context)
        return
    try:
        from distributed import Client
    except ImportError:
        raise InputError("--workers and --scheduler need Dask: install coseg-torch with its `cluster` extra") from None
    # A CPU's rounding depends on the thread count, so there each local worker uses as many threads as the caller.
    thread_divisor = worker_count if context.device.type == "cuda" else 1
    thread_count = None if scheduler else max(1, torch.get_num_threads() // thread_divisor)
    stack = ExitStack()
    stack.callback(close_idle_decoders)
    try:
        if scheduler:
            try:
                client = stack.enter_context(Client(scheduler, set_as_default=False))
            except (OSError, ValueError) as error:
                raise InputError(f"--scheduler {scheduler}: cannot connect ({error})") from error
            _check_memory_limits(client)
        else:
            with _defer_sigint():  # a terminal sends SIGINT to the workers too, and each would print a traceback
                cluster = stack.enter_context(_start_local_cluster(worker_count))
                client = stack.enter_context(Client(cluster, set_as_default=False))
        with use_device(context.device):
            yield Executor(context, client, _WorkerResources(":" not in str(resources.device), thread_count))
    finally:
        with _defer_sigint():
            stack.__exit__(*sys.exc_info())
