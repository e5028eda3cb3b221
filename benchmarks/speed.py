"""End-to-end frame rate from files to masks, including start-up, compared with the baseline in `peer`.

CASE holds videos/ and labels-{1,3}.csv. --haystack is a directory of cases, each with videos/NAME.mp4 and
truth/NAME/, which is searched for the object of each video in --queries, from one box. --baseline is a checkout of
another release, which runs every command too, so that the kind of CPU cancels out.
"""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import typer

from benchmarks.common import create_temporary_directory, get_cpu_description, print_table, run_command
from benchmarks.synthetic_inputs import list_videos, make_search_label_arguments
from coseg_torch.results import Result
from coseg_torch.utils.devices import select_device


def main(
    case: Path,
    haystack: Path | None = None,
    queries: str = "mallard-fly,rhino",
    device: str = "auto",
    presets: str = "default,fast,best,paper",
    weights: Path | None = None,
    baseline: Path | None = None,
) -> None:
    device_type, stages = select_device(device).type, dict[str, dict[str, float]]()
    peer_rate = float(subprocess.check_output([sys.executable, "-m", "benchmarks.peer", "--device", device_type]))
    print(f"{get_cpu_description()}. The peer: {peer_rate:.3f} frames a second.")
    print(f"coseg --help: {run_command('--help').seconds:.2f} s.")

    def measure_row(name: str, out: Path, *arguments: object) -> tuple[object, ...]:
        command = "run", *arguments, "--device", device, *(["--weights", weights] if weights else [])
        cost, result = run_command(*command, "--out", out), Result.load(out)
        baseline_cost = baseline and run_command(*command, "--out", f"{out}-baseline", checkout=baseline)
        cache_bytes = sum(file.stat().st_size for file in (out / "coseg-cache").iterdir())
        stages[name] = {stage: 1000 * spent / len(result) for stage, spent in result.info.timings.items()}
        rate, present_count = len(result) / cost.seconds, sum(video.present_frames for video in result.videos.values())
        return (
            name,
            f"{present_count} of {len(result)}",
            f"{rate:.1f}",
            round(rate / peer_rate),
            f"{baseline_cost.seconds / cost.seconds:.2f}" if baseline_cost else "",
            f"{baseline_cost.cpu_seconds / cost.cpu_seconds:.2f}" if baseline_cost else "",
            f"{cost.gigabytes:.2f}",
            f"{cache_bytes / 1000 / len(result):.1f}",
        )

    def iter_rows(directory: Path) -> Iterator[tuple[object, ...]]:
        for preset in presets.split(","):
            for name, label_count in [(preset, 1), *[("other labels", 3)] * (preset == "default")]:
                labels = case / f"labels-{label_count}.csv"
                yield measure_row(name, directory / preset, case / "videos", "--labels", labels, "--preset", preset)
            if preset == "default" and haystack:
                for query in queries.split(","):
                    search_arguments = *list_videos(haystack), *make_search_label_arguments(haystack, query)
                    yield measure_row(f"search: {query}", directory / "search", *search_arguments)

    ratios = ["times the peer", "times the baseline", "the same by CPU time"]
    with create_temporary_directory() as directory:
        print_table(
            ["run", "frames found", "frames a second", *ratios, "peak GB", "cache KB a frame"], iter_rows(directory)
        )
    names = dict.fromkeys(stage for run in stages.values() for stage in run)
    print_table(
        ["ms a frame", *stages], ([name, *(f"{run.get(name, 0):.1f}" for run in stages.values())] for name in names)
    )


if __name__ == "__main__":
    main.__doc__ = __doc__
    typer.run(main)
