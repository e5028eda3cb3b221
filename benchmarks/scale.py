"""Time and peak memory as the input grows. CASES is a directory of cases, each with videos/ and truth/."""

import math
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import typer
from PIL import Image

from benchmarks.common import ProcessCost, create_temporary_directory, print_table, run_command
from benchmarks.synthetic_inputs import (
    ABSENT_VIDEOS,
    iter_unique_frames,
    list_videos,
    make_search_label_arguments,
    replicate_videos,
    write_looped_video,
)
from coseg_torch.media import find_sources, write_video
from coseg_torch.results import Result

app = typer.Typer(help=__doc__, add_completion=False)
COLUMNS = ["input", "seconds", "times the first", "peak GB", "times the first"]
_FRAME_RATE = 25
"""The frame rate of the generated videos."""
_EXPORT_SUFFIXES = {
    "coco": ".json",
    "ytvis": ".json",
    "cvat": ".zip",
    "yolo": "",
    "rgba": "",
    "overlay": "",
    "clips": "",
}


def iter_relative_costs(costs: Iterator[tuple[str, ProcessCost]]) -> Iterator[tuple[object, ...]]:
    first = None
    for name, cost in costs:
        first = first or cost
        time, memory = cost.seconds / first.seconds, cost.gigabytes / first.gigabytes
        yield name, round(cost.seconds), f"{time:.1f}", f"{cost.gigabytes:.2f}", f"{memory:.2f}"


@app.command("videos")
def measure_videos(cases: Path, preset: str = "default", shapes: str = "1x240,1x2400,3x80,30x80,1x100@4k") -> None:
    """Each shape is videos x frames. Every frame is assumed to contain the object, so all are segmented."""

    def measure_shape(shape: str) -> tuple[str, ProcessCost]:
        video_count, frame_count = map(int, shape.removesuffix("@4k").split("x"))
        frames = iter_unique_frames(cases, (3840, 2160) if "@" in shape else (854, 480))
        with create_temporary_directory() as directory:
            for video in range(video_count):
                write_video(directory / f"{video}.mp4", islice(frames, frame_count))
            return shape, run_command("run", directory, "--all-present", "--preset", preset, "--out", directory / "out")

    print_table(COLUMNS, iter_relative_costs(map(measure_shape, shapes.split(","))))


@app.command("piles")
def measure_search(
    cases: Path, query: str = "mallard-fly", preset: str = "default", minutes: int = 60, clips: int = 1000
) -> None:
    """Search a long 720p video and many 1 s clips for the object of video --query. Then `apply` and export."""
    unique_frame_count = sum(source.count_frames() for source in find_sources(list_videos(cases))[0])
    labeled = [video for video in list_videos(cases) if video.stem in (query, *ABSENT_VIDEOS)]

    def measure_row(name: str, out: Path, *arguments: object) -> tuple[object, ...]:
        cost, result = run_command(*arguments), Result.load(out)
        present_count = sum(video.present_frames for video in result.videos.values())
        return name, f"{present_count} of {len(result)}", round(cost.seconds), f"{cost.gigabytes:.2f}"

    def measure_run(name: str, inputs: Path, out: Path) -> tuple[object, ...]:
        labels = make_search_label_arguments(cases, query)
        return measure_row(name, out, "run", inputs, *labeled, *labels, "--preset", preset, "--out", out)

    def iter_rows(directory: Path) -> Iterator[tuple[object, ...]]:
        (directory / "unique").mkdir()
        frames = iter_unique_frames(cases, (640, 360))
        for index in range(min(clips, unique_frame_count // _FRAME_RATE)):
            write_video(directory / "unique" / f"{index}.mp4", islice(frames, _FRAME_RATE))
        inputs = replicate_videos(directory / "unique", clips * _FRAME_RATE, directory / "clips")
        yield measure_run(f"{len(list(inputs.iterdir()))} clips", inputs, directory / "trained")
        out = directory / "applied"
        yield measure_row("apply", out, "apply", directory / "trained", *list_videos(cases), "--out", out)
        for export_format, suffix in _EXPORT_SUFFIXES.items():
            path = directory / f"as-{export_format}{suffix}"
            yield measure_row(f"export {export_format}", out, "export", out, "--format", export_format, "--out", path)
        if minutes:
            write_video(directory / "unique.mp4", islice(iter_unique_frames(cases, (1280, 720)), unique_frame_count))
            loop_count = math.ceil(minutes * 60 * _FRAME_RATE / unique_frame_count)
            write_looped_video(directory / "unique.mp4", directory / "long.mp4", loop_count)
            yield measure_run(f"{minutes} minutes of 720p", directory / "long.mp4", directory / "long")

    with create_temporary_directory() as directory:
        print_table(["run", "frames found", "seconds", "peak GB"], iter_rows(directory))


@app.command("photos")
def measure_photos(cases: Path, preset: str = "default", sizes: str = "50,100,500") -> None:
    """Collections of distinct frames, 50 from each video in turn, with a template for each video."""

    def measure_collection(size: int) -> tuple[str, ProcessCost]:
        with create_temporary_directory() as directory:
            templates: list[object] = []
            sources = [s for s in find_sources(list_videos(cases))[0] if s.count_frames() >= 50]
            for source in sources[: size // 50]:
                assert source.path
                for frame in islice(source.iter_frames(), 50):
                    Image.fromarray(frame.pixels).save(directory / f"{source.name}-{frame.stem}.jpg", quality=92)
                mask = source.path.parents[1] / "truth" / source.name / "00000.png"
                templates += ["--template", directory / f"{source.name}-00000.jpg", mask]
            cost = run_command("photos", directory, *templates, "--preset", preset, "--out", directory / "out")
            return f"{size} photos", cost

    print_table(COLUMNS, iter_relative_costs(measure_collection(int(size)) for size in sizes.split(",")))


if __name__ == "__main__":
    app()
