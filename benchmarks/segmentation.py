"""One video at a time, assuming that every frame contains the object: Tables 2 and 3 of Wang et al., and DAVIS.

DATA is a directory in DAVIS layout (JPEGImages/480p, Annotations/480p) or SegTrack v2 layout (JPEGImages, GroundTruth),
or a directory of cases that each hold videos/NAME.mp4 and truth/NAME/. Several objects in a video count as one.

For an ablation, each --set NAME=VALUE overrides a setting of the preset, as in --set context=true --set flow=dis.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import numpy as np
import typer

import coseg_torch
from benchmarks.common import list_cases, print_table
from coseg_torch.results import Score
from coseg_torch.results.files import read_mask

PAPER_ERROR = {"girl": 1053, "birdfall": 152, "parachute": 189}
PAPER_J = {"girl": 0.905, "birdfall": 0.703, "parachute": 0.924, "frog": 0.831, "worm": 0.804, "soldier": 0.853}
PAPER_J |= {"monkey": 0.898, "bird_of_paradise": 0.945}


def list_sequences(data: Path) -> list[tuple[Path, Path]]:
    """Return each video with its directory of ground-truth masks."""
    for frames, truth in (("JPEGImages/480p", "Annotations/480p"), ("JPEGImages", "GroundTruth")):
        if (data / frames).is_dir():
            return [(video, data / truth / video.name) for video in list_cases(data / frames)]
    return [
        (video, case / "truth" / video.stem) for case in list_cases(data) for video in sorted(case.glob("videos/*"))
    ]


def iter_truth_masks(truth: Path, stems: list[str]) -> Iterator[tuple[int, np.ndarray]]:
    """Yield (position, mask). If every frame has a file, they are paired by order: SegTrack's names do not match."""
    objects = []
    for directory in list_cases(truth) or [truth]:
        files = sorted(file for file in directory.iterdir() if file.suffix.lower() in (".png", ".bmp"))
        objects.append(dict(zip(stems if len(files) == len(stems) else [f.stem for f in files], files, strict=True)))
    for position, stem in enumerate(stems):
        if masks := [read_mask(files[stem]) for files in objects if stem in files]:
            yield position, np.any(masks, 0)


def parse_override(text: str) -> tuple[str, Any]:
    """Split NAME=VALUE. A VALUE that is not a number or a boolean stays a string."""
    name, separator, value = text.partition("=")
    if not separator:
        raise typer.BadParameter(f"--set takes NAME=VALUE, not {text!r}")
    try:
        return name.replace("-", "_"), json.loads(value.lower())
    except ValueError:
        return name.replace("-", "_"), value


def iter_rows(data: Path, options: dict[str, Any]) -> Iterator[tuple[object, ...]]:
    scores = []
    for video, truth in list_sequences(data):
        result = coseg_torch.discover(video, all_present=True, progress=False, **options)
        masks = iter_truth_masks(truth, [frame.stem for frame in result])
        scores.append(
            score := Score.compute_mean([Score.from_masks(result[position].mask, mask) for position, mask in masks])
        )
        name = truth.name
        yield name, score.j, PAPER_J.get(name, ""), score.f, round(score.pixel_error), PAPER_ERROR.get(name, "")
    yield "mean", fmean(score.j or 0 for score in scores), "", fmean(score.f or 0 for score in scores), "", ""


def main(
    data: Path,
    preset: str = "default",
    cache_dir: Path | None = None,
    overrides: Annotated[list[str] | None, typer.Option("--set", metavar="NAME=VALUE")] = None,
) -> None:
    options = {"preset": preset, "cache_dir": cache_dir} | dict(map(parse_override, overrides or ()))
    print_table(["video", "J", "paper's J", "F", "pixel error", "paper's error"], iter_rows(data, options))


if __name__ == "__main__":
    main.__doc__ = __doc__
    typer.run(main)
