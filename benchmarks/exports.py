"""The quality of the default training set against ground truth, and the speed of exports.

    python -m benchmarks.exports quality RESULT CASE [--min-score S]
    python -m benchmarks.exports speed VIDEO_CASE... [--present N] [--baseline CHECKOUT]

`quality` takes a finished result whose categories have the case's names. `speed` needs no run: it builds a result from
the ground truth of `davis` cases. With `--baseline`, release 0.2.0 exports the same frames.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import time
import zlib
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.common import create_temporary_directory, print_table
from coseg_torch.annotations.coco_geometry import CocoMask
from coseg_torch.media import find_sources
from coseg_torch.results import Result, ResultWriter, RunInfo, jaccard, write_export
from coseg_torch.results.files import PUBLISH_STAMP_FILE, encode_empty_mask, get_file_identity, read_mask
from coseg_torch.results.records import FrameRecord

_UNSCORED = 255  # in a ground-truth mask
_GOOD_IOU = 0.7


def compute_best_iou(mask: np.ndarray, truth: np.ndarray) -> float:
    """Compute the IoU of an annotation with the one true instance that it matches best."""
    mask = mask & (truth != _UNSCORED)
    return max((jaccard(mask, truth == value) for value in np.unique(truth[mask]) if value), default=0.0)


def measure_quality(result: Result, case: Path, **options: object) -> list[tuple[str, int, int]]:
    """Export as split COCO, which selects as `yolo` does, and return each measure's count and total."""
    with create_temporary_directory() as directory:
        summary = write_export(result, "coco", directory, images=False, **{"val": 0.2, **options})
        files = [json.loads(path.read_bytes()) for path in directory.glob("*/_annotations.coco.json")]
    with (case / "verdicts.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["category"] in summary.splits["train"].categories]
    presence = defaultdict(dict)
    for row in rows:
        presence[row["video"], int(row["frame"])][row["category"]] = row["present"] == "1"
    expected = {(row["video"], row["category"]) for row in rows if row["present"] == "1"}
    ious, is_true_object, has_missed_object, supplied = [], [], [], set()
    for coco in files:
        by_image = defaultdict(list)
        for annotation in coco["annotations"]:
            by_image[annotation["image_id"]].append(annotation)
        for image in coco["images"]:
            video, known = image["video"], presence[image["video"], image["frame"]]
            if not by_image[image["id"]] and known:
                has_missed_object.append(any(known.values()))
            for annotation in by_image[image["id"]]:
                category = coco["categories"][annotation["category_id"] - 1]["name"]
                supplied.add((video, category))
                is_true_object += [known[category]] if category in known else []
                path = case / "truth" / category / video / f"{image['frame']:05}.png"
                if known.get(category) and path.is_file():
                    mask = CocoMask((annotation["segmentation"],), (image["width"], image["height"])).read() > 0
                    ious.append(compute_best_iou(mask, np.array(Image.open(path))))
    scored = [iou >= _GOOD_IOU for iou in ious]
    print(*summary.format_lines(), sep="\n")
    return [
        ("objects on frames that show their category", sum(is_true_object), len(is_true_object)),
        (f"of those with a true mask, IoU ≥ {_GOOD_IOU}", sum(scored), len(scored)),
        ("background images that show a category", sum(has_missed_object), len(has_missed_object)),
        ("videos that show a category and supply it", len(expected & supplied), len(expected)),
    ]


def print_quality(result: Result, case: Path, min_score: float | None) -> None:
    rows = measure_quality(result, case, min_score=min_score)
    shares = [count / total if total else float("nan") for _, count, total in rows]
    table = [
        (name, f"{count} of {total}", f"{share:.1%}") for (name, count, total), share in zip(rows, shares, strict=True)
    ]
    # Only some present frames have a true mask, so pooling them with all false objects would understate the share.
    table.insert(2, (f"objects with IoU ≥ {_GOOD_IOU} (the product of both)", "", f"{shares[0] * shares[1]:.1%}"))
    print_table(("measure", "count", "share"), table)


def write_truth_result(cases: list[Path], out: Path, present_count: int | None) -> Result:
    """Write the ground truth of the first `present_count` videos as a result, and the other videos as absent."""
    sources = find_sources([path for case in cases for path in sorted(case.glob("videos/*"))])[0]
    with ResultWriter(out, "truth", saves_model=False) as writer:
        for source in sources:
            video, truth = writer.create_video_writer(source.name), source.path.parents[1] / "truth" / source.path.stem
            if source in sources[:present_count]:
                for frame in source.iter_frames():
                    video.add_frame(frame, read_mask(truth / f"{frame.stem}.png"), 0.9)
            else:
                for index, seconds in enumerate(source.get_timestamps()):
                    video.add_absent_frame(index, seconds, f"{index:05}", source.size, 0.01, examined=index % 12 == 0)
            video.finish_video()
        return writer.commit(sources, RunInfo("run", "Ground truth."))


def time_export(checkout: Path, *arguments: object) -> tuple[float, float]:
    """Run `coseg export` from `checkout`, and return its wall-clock and CPU seconds. Requires Linux."""
    start, command = time.perf_counter(), [sys.executable, "-m", "coseg_torch", "export", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    with subprocess.Popen(
        command, cwd=checkout, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"the export from {checkout} failed")
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime


def convert_to_version2(result: Result, out: Path) -> None:
    """Copy a result for release 0.2.0, which needs a file for every frame and knows fewer fields."""
    result.save(out)

    run, index = json.loads((out / "run.json").read_bytes()), out / "coseg-index.jsonl"
    rows, lines = (FrameRecord.from_json(json.loads(line)) for line in index.read_text().splitlines()), []
    for video in run["videos"]:
        video["offset"] = sum(map(len, lines))
        for row in islice(rows, video["frames"]):
            if not row.objects:
                (out / "masks" / video["name"] / f"{row.stem}.png").write_bytes(data := encode_empty_mask(row.size))
                row = row._replace(file_size=len(data), checksum=zlib.crc32(data))
            lines.append(json.dumps(row[: FrameRecord._fields.index("examined")]) + "\n")
    index.write_text("".join(lines))
    (out / "run.json").write_text(json.dumps(run | {"version": 2}))
    (out / PUBLISH_STAMP_FILE).write_text(json.dumps(get_file_identity(out / "run.json")))


def iter_speed_rows(
    cases: list[Path], baseline: Path | None, present_count: int | None
) -> Iterator[tuple[object, ...]]:
    with create_temporary_directory() as directory:
        result = write_truth_result([case.absolute() for case in cases], directory / "out", present_count)
        if baseline:
            convert_to_version2(result, directory / "baseline")
        baseline_costs = {
            format: time_export(baseline, directory / "baseline", "--format", format, "--out", directory / format)
            for format in (("yolo", "cvat") if baseline else ())
        }
        for position, arguments in enumerate([["yolo"], ["yolo", "--all-frames"], ["cvat"]]):
            destination = directory / str(position)
            cost = time_export(
                Path(__file__).parents[1], result.directory, "--out", destination, "--format", *arguments
            )
            ratios = np.divide(baseline_costs.get(arguments[0], np.nan), cost)
            yield " ".join(arguments), len(result), *cost, *ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    quality, speed = commands.add_parser("quality"), commands.add_parser("speed")
    quality.add_argument("result", type=Path)
    quality.add_argument("case", type=Path)
    quality.add_argument("--min-score", type=float)
    speed.add_argument("cases", type=Path, nargs="+")
    speed.add_argument("--baseline", type=Path, help="a checkout of release 0.2.0")
    speed.add_argument("--present", type=int, help="how many of the videos contain the object; all by default")
    arguments = parser.parse_args()
    if arguments.command == "quality":
        print_quality(Result.load(arguments.result), arguments.case, arguments.min_score)
    else:
        header = ("export", "frames", "seconds", "CPU seconds", "speed-up", "CPU speed-up")
        print_table(header, iter_speed_rows(arguments.cases, arguments.baseline, arguments.present))


if __name__ == "__main__":
    main()
