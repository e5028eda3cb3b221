"""How far the `score` of objects.csv is from the true IoU.

PATHS alternate between a result directory and its case. A case holds truth/VIDEO/STEM.png, or verdicts.csv (video,
frame, category, present) and truth/CATEGORY/VIDEO/STEM.png, in which 255 is not scored. For the latter, the result's
categories need the case's names. Several instances of a category count as one mask, with their area-weighted score.
Frames with a click, box or mask label are left out.
"""

import csv
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import typer
from PIL import Image

from benchmarks.common import print_table
from coseg_torch import Result
from coseg_torch.results import jaccard
from coseg_torch.results.files import read_mask

UNSCORED_VALUE = 255


def read_absent_frames(case: Path) -> set[tuple[str, int, str]] | None:
    """Return the (video, frame, category) that verdicts.csv says are absent, or None if the case has no such file."""
    if not (case / "verdicts.csv").exists():
        return None
    with (case / "verdicts.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["present"] == "0"]
    return {(row["video"], int(row["frame"]), row["category"]) for row in rows}


def iter_scores_and_ious(result: Result, case: Path) -> Iterator[tuple[float, float]]:
    """Yield the score and the true IoU of each category's mask in each frame that has ground truth."""
    absent = read_absent_frames(case)
    if absent is not None and (unknown := [name for name in result.categories if not (case / "truth" / name).is_dir()]):
        raise typer.BadParameter(f"{result.directory}: {case} has no category {unknown[0]!r}")
    prompted = {(one.video, frame) for one in result.info.marks if one.prompt for frame in one.frames}
    for record in result:
        for category in () if (record.video, record.frame) in prompted else {one.category for one in record.objects}:
            objects = [one for one in record.objects if one.category == category]
            score = float(np.average([one.score for one in objects], weights=[one.area for one in objects]))
            path = case / "truth" / ("" if absent is None else category) / record.video / f"{record.stem}.png"
            if absent and (record.video, record.frame, category) in absent:
                yield score, 0.0
            elif path.exists():
                truth = read_mask(path).astype(bool) if absent is None else np.array(Image.open(path))
                is_scored = truth.astype(int) != UNSCORED_VALUE
                yield score, jaccard(record.mask_of(category) & is_scored, (truth > 0) & is_scored)


def summarize_pairs(pairs: list[tuple[float, float]]) -> tuple[int, float, float, float, float]:
    scores, ious = np.transpose(pairs)
    constant_error = np.abs(ious - np.median(ious)).mean()
    return len(pairs), scores.mean(), ious.mean(), np.abs(scores - ious).mean(), constant_error


def main(paths: list[Path]) -> None:
    if len(paths) % 2:
        raise typer.BadParameter("each result directory needs its case after it")
    pairs_by_name = {
        str(directory): list(iter_scores_and_ious(Result.load(directory), case))
        for directory, case in zip(paths[::2], paths[1::2], strict=True)
    }
    pairs_by_name["all masks"] = [pair for pairs in pairs_by_name.values() for pair in pairs]
    if not pairs_by_name["all masks"]:
        raise typer.BadParameter("no mask of the results has ground truth in its case")
    print_table(
        ["result", "masks", "mean score", "mean IoU", "mean absolute difference", "that of the best constant"],
        ((name, *summarize_pairs(pairs)) for name, pairs in pairs_by_name.items() if pairs),
    )


if __name__ == "__main__":
    main.__doc__ = __doc__
    typer.run(main)
