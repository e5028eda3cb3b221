"""The GPU's table for the manual: the CUDA tests, agreement with the CPU, the peer, and the time of each stage.

It needs no data: by default it renders the demo at 854×480. Throughput is measured from files to masks with a cold
cache, after a warm-up run has loaded the networks. `--device cpu --min-frames 100` is a dry run.
"""

import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import typer

import coseg_torch
from benchmarks.common import create_temporary_directory, get_cpu_description, print_table
from benchmarks.peer import measure_frame_rate
from benchmarks.synthetic_inputs import replicate_videos
from coseg_torch.demo import render_demo
from coseg_torch.media import find_sources
from coseg_torch.pipeline.context import RunContext
from coseg_torch.pipeline.indexing import index_videos
from coseg_torch.pipeline.video import create_video_inputs
from coseg_torch.results import Result, jaccard
from coseg_torch.settings import Resources, Settings
from coseg_torch.utils.devices import select_device
from coseg_torch.utils.timing import collect_timings

_INDEXING_FRAME_FACTOR = 5
"""Indexing is timed on this many times as many frames, because it is faster."""


def run_cuda_tests() -> bool:
    tests = Path(__file__).parents[1] / "tests"
    return subprocess.run([sys.executable, "-m", "pytest", "-q", "-k", "cuda", tests], check=False).returncode == 0


def compare_results(first: Result, second: Result) -> tuple[float, int]:
    """Return the mean J over the frames that either result finds, and the number whose presence differs."""
    pairs = [(a, b) for a, b in zip(first, second, strict=True) if a.present or b.present]
    return fmean([jaccard(a.mask, b.mask) for a, b in pairs] or [1]), sum(a.present != b.present for a, b in pairs)


def measure_indexing(videos: Path, context: RunContext) -> tuple[int, dict[str, float]]:
    """Return the frame count, and the seconds by stage."""
    start = time.perf_counter()
    with collect_timings() as timings:
        inputs = create_video_inputs(context, find_sources(videos)[0], (), 1)
        indexes = index_videos(context, lambda _: None, inputs)
    return sum(index.frame_count for index, _ in indexes), timings | {"total": time.perf_counter() - start}


def main(
    videos: Path | None = None,
    labels: Path | None = None,
    weights: Path | None = None,
    preset: str = "default",
    flow: str = "raft",
    device: str = "cuda",
    min_frames: int = 2000,
    tests: bool = True,
) -> None:
    selected = select_device(device)
    hardware = torch.cuda.get_device_name(selected) if selected.type == "cuda" else "no GPU"
    print(f"{hardware}; {get_cpu_description()}; PyTorch {torch.__version__}", flush=True)
    tests_passed = not tests or run_cuda_tests()
    peer_rate = measure_frame_rate(str(selected))
    options: dict[str, Any] = {"weights": weights, "flow": flow, "superpixels": "tensor", "progress": False}
    with create_temporary_directory() as directory:
        if videos is None:
            render_demo(directory / "demo", size=(854, 480))
            videos, labels = directory / "demo/videos", directory / "demo/labels.csv"
        on_device = coseg_torch.discover(videos, labels, preset=preset, device=device, **options)
        present_video = max(on_device.videos, key=lambda name: on_device[name].present_frames / len(on_device[name]))

        (directory / "present").mkdir()
        source = next(source for source in find_sources(videos)[0] if source.name == present_video)
        (directory / "present" / Path(str(source.path)).name).symlink_to(Path(str(source.path)).absolute())
        copies = replicate_videos(directory / "present", min_frames, directory / "segmented")
        segmented = coseg_torch.apply(on_device, copies, device=device, **options)
        present_count = sum(video.present_frames for video in segmented.videos.values())

        settings = Settings.from_preset(preset, flow=flow)
        context = RunContext.create(settings, Resources(device=device, weights=weights), directory)
        copies = replicate_videos(videos, _INDEXING_FRAME_FACTOR * min_frames, directory / "indexed")
        runs = {
            f"`apply`, {present_count / len(segmented):.0%} present": (len(segmented), segmented.info.timings),
            "indexing": measure_indexing(copies, context),
        }
        rates = {name: frame_count / timings["total"] for name, (frame_count, timings) in runs.items()}
        print_table(
            ["run", "frames", "frames a second", "times the peer"],
            [
                ("the peer", "", f"{peer_rate:.2f}", 1),
                *((name, runs[name][0], f"{rate:.1f}", f"{rate / peer_rate:.1f}") for name, rate in rates.items()),
            ],
        )
        stages = dict.fromkeys(stage for _, timings in runs.values() for stage in timings)
        print_table(
            ["ms a frame", *runs],
            ([stage, *(f"{1000 * t.get(stage, 0) / count:.2f}" for count, t in runs.values())] for stage in stages),
        )
        if selected.type == "cuda":
            print(f"\nPeak GPU memory: {torch.cuda.max_memory_allocated(selected) / 1e9:.1f} GB.", flush=True)
            on_cpu = coseg_torch.discover(videos, labels, preset=preset, device="cpu", **options)
            agreement, differing_count = compare_results(on_device, on_cpu)
            print(f"Against the CPU: J {agreement:.3f}; presence differs in {differing_count} of {len(on_cpu)} frames.")
    if not tests_passed:
        sys.exit("The CUDA tests failed.")


if __name__ == "__main__":
    main.__doc__ = __doc__
    typer.run(main)
