"""Kernel launches and host synchronizations, counted on the CPU for one window of frames with RAFT and tensor SLIC.

WEIGHTS is a directory that `coseg download` filled. Batches are as large as on a GPU, except that the image encoders
see one image at a time. The counts hardly depend on the frames' size, so the networks see small ones.
"""

import ctypes
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import typer
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import coseg_torch
from benchmarks.accelerator import FAKE_DEVICE, FakeAccelerator, is_on_device
from benchmarks.common import create_temporary_directory, print_table
from coseg_torch.demo import Actor, Shot, make_linear_trajectory, render_video
from coseg_torch.media import write_video
from coseg_torch.models import hiera, layers
from coseg_torch.models.flow import DisFlowEstimator
from coseg_torch.pipeline import context, inference
from coseg_torch.pipeline.windows import MAX_WINDOW_FRAMES
from coseg_torch.utils import tensor_ops

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
"""Parameters of glibc's `mallopt`."""
_MIN_BATCH_SIZE = 32
SYNCING_CALLS = {"cpu", "tolist", "item", "__bool__", "__float__", "__int__", "nonzero", "unique", "equal", "bincount"}
"""Calls that make the host wait for the device."""
STAGES = {
    "boundary_refinement": "boundaries",
    "graph_cut": "cuts",
    "dinov2": "descriptors",
    "raft": "flow",
    "flow": "flow",
    "motion": "temporal edges and keyframes",
    "superpixels": "superpixels",
    "extractor": "superpixels",
    "energy": "energy",
    "sam2": "SAM",
    "hiera": "SAM",
    "siglip2": "SigLIP",
    "mask_propagation": "mask propagation",
    "initial_maps": "unary terms",
    "retrieval": "retrieval",
}
"""The stage of each module, by file stem."""


def get_current_stage() -> str:
    files = (Path(frame.f_code.co_filename).stem for frame, _ in traceback.walk_stack(None))
    return next((STAGES[file] for file in files if file in STAGES), "other")


class KernelCounter(TorchDispatchMode):
    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()
        self.counts, self.device_work = counts, False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.counts[get_current_stage()] += (
            self.device_work and not func.is_view and func != torch.ops.aten.clone.default
        )
        return func(*args, **(kwargs or {}))


class SyncCounter(FakeAccelerator):
    def __init__(self, counts: Counter[str], kernels: KernelCounter) -> None:
        super().__init__()
        self.counts, self.kernels = counts, kernels

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.kernels.device_work = any(map(is_on_device, args)) or "device" in (kwargs or {})
        masked = function.__name__ == "__getitem__" and getattr(args[1], "dtype", None) == torch.bool
        if self.kernels.device_work and (function.__name__ in SYNCING_CALLS or masked):
            self.counts[get_current_stage()] += 1
        return super().__torch_function__(function, types, args, kwargs)


class HostTimer(TorchFunctionMode):
    """Accumulates the thread's CPU time between tensor operations, by the module that issues the next one.

    Each key also says whether the time is that of a task, which a run would execute beside other tasks.
    """

    def __init__(self) -> None:
        super().__init__()
        self.seconds, self.last_time = defaultdict[tuple[bool, str], float](float), time.thread_time()
        self.is_in_task = False

    def map_tasks(self, function: Callable[[Any], Any], items: Iterable[Any], **_: Any) -> Iterator[Any]:
        """`concurrent_map` on this thread."""
        for item in items:
            self.run_as_device_work(setattr, self, "is_in_task", True)
            result = function(item)
            self.run_as_device_work(setattr, self, "is_in_task", False)
            yield result

    def run_as_device_work(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        elapsed = time.thread_time() - self.last_time
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
        module = next((Path(file).stem for file in files if "coseg_torch" in file), "output")
        self.seconds[self.is_in_task, module] += elapsed
        self.last_time = time.thread_time()
        result = function(*args, **kwargs)
        self.last_time = time.thread_time()
        return result

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.run_as_device_work(function, *args, **(kwargs or {}))


def run_like_gpu_batches(function: tensor_ops.BatchFunction, item_count: int, batch_size: int) -> Any:
    return tensor_ops._run_gpu_batches(function, item_count, max(batch_size, _MIN_BATCH_SIZE))


def measure_host_milliseconds(video: np.ndarray, weights: Path) -> dict[tuple[bool, str], float]:
    """Return the time outside tensor operations for each further frame, by the keys of `HostTimer`.

    DIS replaces RAFT and is counted as device time. Batches run on the calling thread, as with a GPU. PNG writing
    and the work of `parallel_map` run on other threads, and are not counted. A shorter run gives the fixed cost.
    """
    estimate_flow, timers, lengths = DisFlowEstimator.__call__, list[HostTimer](), (len(video) // 4, len(video))

    def estimate_as_device_work(*args: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return timers[-1].run_as_device_work(estimate_flow, *args)

    ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)  # as with a GPU's caching allocator, freeing a tensor is then cheap
    ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    options = {"weights": weights, "flow": "dis", "superpixels": "tensor", "progress": False}
    model = coseg_torch.discover(video[:2], [coseg_torch.Label(0, 0, click=(256, 240))], **options)
    with create_temporary_directory() as directory, patch.object(DisFlowEstimator, "__call__", estimate_as_device_work):
        for length in lengths:
            write_video(file := directory / f"{length}.mp4", video[:length])
            timers.append(HostTimer())
            with timers[-1], patch.object(inference, "concurrent_map", timers[-1].map_tasks):
                coseg_torch.apply(model, file, **options)
                timers[-1].run_as_device_work(lambda: None)
    short, long = (timer.seconds for timer in timers)
    return {key: 1000 * (long[key] - short[key]) / (lengths[1] - lengths[0]) for key in {*short, *long}}


def main(weights: Path) -> None:
    full_size_video = render_video(
        [Shot([Actor("fish", make_linear_trajectory(0.3, 0.5, 0.7, 0.5))])], MAX_WINDOW_FRAMES, (854, 480)
    ).pixels
    torch.set_num_threads(2)
    with patch.multiple(tensor_ops, _CPU_BATCH_BYTES=1 << 30, _run_cpu_batches=run_like_gpu_batches):
        host = measure_host_milliseconds(full_size_video, weights)
    for is_in_task, title in enumerate(["serial host work", "host work of concurrent windows"]):
        rows = sorted(((key[1], ms) for key, ms in host.items() if key[0] == is_in_task), key=lambda row: -row[1])
        print_table([title, "ms a frame"], [*rows[:8], ("all", sum(ms for _, ms in rows))])
    torch.set_num_threads(1)  # the counters see one thread
    video = full_size_video[:, ::2, ::2]
    options = {
        "superpixel_count": 260,
        "whole_patches": 40,
        "closeup_patches": 30,
        "weights": weights,
        "progress": False,
    }
    model = coseg_torch.discover(video[:2], [coseg_torch.Label(0, 0, click=(128, 120))], flow="dis", **options)
    operations, syncs = Counter[str](), Counter[str]()
    with (
        patch.object(context, "select_device", lambda _: FAKE_DEVICE),
        patch.multiple(tensor_ops, _CPU_BATCH_BYTES=1 << 40, _run_cpu_batches=run_like_gpu_batches),
        patch.object(layers, "prefers_int8", lambda _: False),
        patch.object(hiera, "_CPU_BAND_BYTES", 1 << 40),
        KernelCounter(operations) as kernels,
        SyncCounter(syncs, kernels),
    ):
        for frames in (video[:2], video):  # the first run loads the networks
            operations.clear()
            syncs.clear()
            result = coseg_torch.apply(model, frames, flow="raft", superpixels="tensor", **options)
    print(f"{result.videos['video-0'].present_frames} of {len(result)} frames show the object.")
    counts = [(name, count, syncs[name]) for name, count in operations.most_common()]
    print_table(["stage", "operations", "host syncs"], [*counts, ("all", operations.total(), syncs.total())])


if __name__ == "__main__":
    main.__doc__ = __doc__
    typer.run(main)
