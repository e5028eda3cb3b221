"""Videos in which the target category shares its frames with other objects.

A CASE holds videos/, verdicts.csv (video, frame, category, present) and, for some of those frames,
truth/CATEGORY/VIDEO/00000.png, in which 255 is not scored. A draw labels three present and three absent frames.
"""

import csv
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import cv2
import numpy as np
import typer
from PIL import Image

import coseg_torch
from benchmarks.common import create_temporary_directory, print_table, run_command
from coseg_torch import Label, Result
from coseg_torch.annotations import write_labels
from coseg_torch.results import jaccard, suggest

app = typer.Typer(help=__doc__, add_completion=False)
common_options: dict[str, Any] = {"progress": False}
ABLATIONS: dict[str, dict[str, Any]] = {
    "default": {},
    "without SigLIP": {"naming": False},
    "without boosting": {"boosting": False},
    "with auto-context and spatial learners": {"context": True},
    "with temporal edges": {"temporal_edges": True},
}
FrameKey = tuple[str, int]


@app.callback()
def set_common_options(context: typer.Context, cache_dir: Path | None = None) -> None:
    common_options.update(cache_dir=cache_dir or context.with_resource(create_temporary_directory()))


@dataclass(frozen=True)
class CategoryCase:
    """One category in one case."""

    case: Path
    category: str
    presence: dict[FrameKey, bool]

    def read_truth(self, video: str, frame: int) -> np.ndarray | None:
        path = self.case / "truth" / self.category / video / f"{frame:05}.png"
        return np.array(Image.open(path)) if path.exists() else None

    def make_label(self, key: FrameKey) -> Label:
        return Label(*key, self.presence[key], self.category)

    def sample_labels(self, seed: int, boxes: bool = False) -> list[Label]:
        """Sample three present and three absent frames, each set from distinct videos. A box marks one instance."""
        keys, chosen = random.Random(seed).sample(sorted(self.presence), len(self.presence)), []
        for present in (True, False):
            eligible = (
                p for p in keys if self.presence[p] == present and (not present or self.read_truth(*p) is not None)
            )
            chosen += list({key[0]: key for key in eligible}.values())[:3]
        labels = []
        for key in chosen:
            ids = self.read_truth(*key) if boxes and self.presence[key] else None
            box = None if ids is None else cv2.boundingRect((ids == ids[ids > 0].min()).view(np.uint8))
            labels.append(Label(*key, self.presence[key], self.category, box=box))
        return labels

    def run_discovery(self, labels: Sequence[Label], **overrides: Any) -> Result:
        return coseg_torch.discover(self.case / "videos", labels, **common_options, **overrides)

    def count_presence_errors(self, result: Result) -> int:
        return sum(result[video][frame].present != presence for (video, frame), presence in self.presence.items())

    def compute_scores(self, result: Result) -> tuple[float, float]:
        """Return J, averaged by video, and the F1 of presence."""
        overlaps = defaultdict(list)
        for video, frame in self.presence:
            if (ids := self.read_truth(video, frame)) is not None and ids.any():
                overlaps[video].append(jaccard(result[video][frame].mask & (ids < 255), (ids > 0) & (ids < 255)))
        true_positives = sum(
            presence and result[video][frame].present for (video, frame), presence in self.presence.items()
        )
        f1 = 2 * true_positives / (2 * true_positives + self.count_presence_errors(result))
        return fmean(map(fmean, overlaps.values())), f1


def load_category_cases(*cases: Path) -> Iterator[CategoryCase]:
    for case in cases:
        presence: dict[str, dict[FrameKey, bool]] = defaultdict(dict)
        with (case / "verdicts.csv").open(newline="") as file:
            for row in csv.DictReader(file):
                presence[row["category"]][row["video"], int(row["frame"])] = row["present"] == "1"
        yield from (CategoryCase(case, category, frames) for category, frames in presence.items())


@app.command("ablations")
def measure_ablations(cases: list[Path], draw: int = 0) -> None:
    """The contribution of each component, from frame labels."""
    rows = defaultdict(list)
    for category_case in load_category_cases(*cases):
        for name, overrides in ABLATIONS.items():
            result = category_case.run_discovery(category_case.sample_labels(draw), **overrides)
            rows[name].append(category_case.compute_scores(result))
    print_table(["method", "J", "F1"], ((name, *np.mean(scores, 0)) for name, scores in rows.items()))


@app.command("names")
def measure_names(cases: list[Path], draw: int = 0) -> None:
    """Each category from its name, from frame labels that do not reveal it, and from both."""
    rows = defaultdict(list)
    for category_case in load_category_cases(*cases):
        name, labels = category_case.category, category_case.sample_labels(draw)
        anonymous = [replace(label, category="c1") for label in labels]
        for method, own_labels, find in (("name", [], name), ("labels", anonymous, None), ("both", labels, name)):
            rows[method].append(category_case.compute_scores(category_case.run_discovery(own_labels, find=find)))
    print_table(["given", "J", "F1"], ((method, *np.mean(scores, 0)) for method, scores in rows.items()))


@app.command("search")
def measure_search(case: Path, texts: list[str]) -> None:
    """The time of each of several searches into one directory against the first: whole processes, from a cold cache."""
    with create_temporary_directory() as directory:
        seconds = [run_command("search", case / "videos", "--find", text, "--out", directory).seconds for text in texts]
    rows = ((text, round(duration, 1), duration / seconds[0]) for text, duration in zip(texts, seconds, strict=True))
    print_table(["text", "seconds", "ratio"], rows)


@app.command("suggestions")
def measure_suggestions(case: Path, draw: int = 0) -> None:
    """Presence errors after six more labels: suggested ones in two rounds, and random ones.

    A suggested frame is replaced by the nearest frame of its video whose truth is known.
    """

    def measure_row(category_case: CategoryCase) -> tuple[object, ...]:
        initial_labels = category_case.sample_labels(draw)
        labels, result = list(initial_labels), category_case.run_discovery(initial_labels)
        initial_errors = category_case.count_presence_errors(result)
        unlabeled = set(category_case.presence) - {(label.video, label.frames[0]) for label in initial_labels}
        random_labels = [category_case.make_label(key) for key in random.Random(draw).sample(sorted(unlabeled), 6)]
        for total in (3, 6):
            for video, frame in suggest(result, 20):
                candidates = [(abs(other - frame), other) for name, other in unlabeled if name == video]
                if candidates and len(labels) < len(initial_labels) + total:
                    unlabeled.remove(key := (video, min(candidates)[1]))
                    labels.append(category_case.make_label(key))
            result = category_case.run_discovery(labels)
        return (
            category_case.category,
            initial_errors,
            category_case.count_presence_errors(result),
            category_case.count_presence_errors(category_case.run_discovery(initial_labels + random_labels)),
        )

    print_table(["category", "initial", "suggested", "random"], map(measure_row, load_category_cases(case)))


@app.command("costs")
def measure_costs(case: Path, draw: int = 0) -> None:
    """All categories at once, and instances, against one category: whole processes with a cold cache."""
    sampled = [category_case.sample_labels(draw, boxes=True) for category_case in load_category_cases(case)]
    runs = {"one category": (sampled[0], []), "with --instances": (sampled[0], ["--instances"])}
    runs[f"{len(sampled)} categories"] = [label for labels in sampled for label in labels], []
    seconds = {}
    for name, (labels, extra_arguments) in runs.items():
        with create_temporary_directory() as directory:
            write_labels(file := directory / "labels.csv", labels)
            arguments = case / "videos", "--labels", file, "--out", directory / "out", *extra_arguments
            seconds[name] = run_command("run", *arguments).seconds
    print_table(
        ["run", "seconds", "ratio"],
        ((name, round(value), value / seconds["one category"]) for name, value in seconds.items()),
    )


if __name__ == "__main__":
    app()
