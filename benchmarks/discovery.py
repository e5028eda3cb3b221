"""Discovery across videos. A SUITE holds categories, each with videos/, truth/ and labels-{1,2,3,single}.csv."""

from collections.abc import Sequence
from itertools import pairwise, product
from pathlib import Path
from typing import Any

import numpy as np
import typer

import coseg_torch
from benchmarks.common import create_temporary_directory, list_cases, print_table
from coseg_torch.results import Result, Score
from coseg_torch.results.files import read_mask

app = typer.Typer(help=__doc__, add_completion=False)
common_options: dict[str, Any] = {"progress": False}
COLUMNS = ["J", "missed", "false", "presence errors"]
PAPER_ERROR_RATES = {"1": "0.83%", "2": "0.49%", "3": "0.24%"}
PROBABILITY_BIN_EDGES = 0, 0.02, 0.5, 0.98, 1


@app.callback()
def set_common_options(context: typer.Context, preset: str = "default", cache_dir: Path | None = None) -> None:
    common_options.update(preset=preset, cache_dir=cache_dir or context.with_resource(create_temporary_directory()))


def run_case(case: Path, labels: str, **overrides: Any) -> Result:
    file = None if labels == "none" else case / f"labels-{labels}.csv"
    return coseg_torch.discover(case / "videos", file, **common_options, **overrides)


def evaluate_case(result: Result, case: Path) -> Score:
    return coseg_torch.evaluate(result, case / "truth").overall


def format_score_cells(scores: Sequence[Score]) -> tuple[object, ...]:
    total = Score.compute_mean(scores)
    return total.j, total.missed, total.false, f"{total.wrong_verdicts:.2%}"


@app.command("labels")
def measure_label_counts(suites: list[Path], kinds: str = "1,2,3,single,none") -> None:
    """The protocol of Table 7: presence errors by the number of labels."""
    cases = list_cases(*suites)
    rows = (
        (k, *format_score_cells([evaluate_case(run_case(c, k), c) for c in cases]), PAPER_ERROR_RATES.get(k, ""))
        for k in kinds.split(",")
    )
    print_table(["labels", *COLUMNS, "paper, on its own data"], rows)


@app.command("calibration")
def measure_calibration(suites: list[Path], kinds: str = "1") -> None:
    """The fraction of unlabeled frames that contain the object, by predicted probability."""
    frames = []
    for case, kind in product(list_cases(*suites), kinds.split(",")):
        result = run_case(case, kind)
        for record in result:
            truth = case / "truth" / record.video / f"{record.stem}.png"
            if truth.exists() and record.frame not in result.info.labels.get(record.video, {}):
                frames.append((record.probability, read_mask(truth).any()))
    probability, is_present = np.array(frames).T
    bin_indices = np.digitize(probability, PROBABILITY_BIN_EDGES[1:-1])
    rows = (
        (f"{low} to {high}", inside.sum(), probability[inside].mean(), is_present[inside].mean())
        for index, (low, high) in enumerate(pairwise(PROBABILITY_BIN_EDGES))
        if (inside := bin_indices == index).any()
    )
    print_table(["probability", "frames", "mean probability", "fraction present"], rows)


@app.command("apply")
def measure_transfer(categories: list[Path], training_videos: int = 4) -> None:
    """A model from each category's first videos, applied to the rest."""
    scores = []
    for case in categories:
        videos = sorted(case.glob("videos/*"))
        model = coseg_torch.discover(videos[:training_videos], case / "labels-1.csv", **common_options)
        scores.append(evaluate_case(coseg_torch.apply(model, videos[training_videos:], **common_options), case))
    print_table(COLUMNS, [format_score_cells(scores)])


if __name__ == "__main__":
    app()
