"""Counts the simulated clicks that the review page needs for a mask with IoU 0.85.

A CASE is as in `benchmarks.categories`, with videos/ or photos/. Each click lands on the pixel that is deepest inside
the current error: positive in a missed region, negative in a false one. The truth is all of the category in the frame.
"""

import random
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from statistics import fmean, median

import cv2
import numpy as np
import typer
from PIL import Image

from benchmarks.common import create_temporary_directory, print_table
from coseg_torch.results import jaccard
from coseg_torch.web.backend import PipelineBackend
from coseg_torch.web.frame_masks import FrameMasks
from coseg_torch.web.state.label_editing import LabelEditor
from coseg_torch.web.state.session import Session

TARGET_IOU = 0.85
MAX_CLICKS = 8
UNSCORED = 255
CATEGORY = "object"


def find_next_click(mask: np.ndarray, truth: np.ndarray) -> tuple[tuple[int, int], bool]:
    """Return the x and y of the next click, and whether it is positive."""
    is_object = (truth != 0) & (truth != UNSCORED)
    errors = [np.pad(error, 1).view(np.uint8) for error in (mask & (truth == 0), is_object & ~mask)]
    depths = np.stack([cv2.distanceTransform(error, cv2.DIST_L2, 5)[1:-1, 1:-1] for error in errors])
    is_missed, y, x = np.unravel_index(depths.argmax(), depths.shape)
    return (int(x), int(y)), bool(is_missed)


def simulate_clicks(session: Session, frame_masks: FrameMasks, truth: np.ndarray) -> list[float]:
    """Return the IoU after each click, until it reaches TARGET_IOU or MAX_CLICKS are used."""
    mask, is_scored, ious = np.zeros(truth.shape, bool), truth != UNSCORED, list[float]()
    while len(ious) < MAX_CLICKS and max(ious, default=0) < TARGET_IOU:
        click, present = find_next_click(mask, truth)
        editor = LabelEditor(frame_masks, CATEGORY, session.label_store.save_mask)
        frame_masks = frame_masks.with_labels(editor.add_prompt(editor.create_label(present, click=click)))
        mask = frame_masks.compose_mask(CATEGORY).values != 0
        ious.append(jaccard(mask & is_scored, (truth != 0) & is_scored))
    return ious


def iter_case_ious(case: Path, frame_count: int, seed: int, preset: str) -> Iterator[list[float]]:
    paths, photos = sorted((case / "truth").glob("*/*/*.png")), (case / "photos").is_dir()
    with create_temporary_directory() as directory:
        backend = PipelineBackend(case / ("photos" if photos else "videos"), directory, photos, {"preset": preset})
        with closing(Session(backend)) as session:
            for path in sorted(random.Random(seed).sample(paths, min(frame_count, len(paths)))):
                frame_masks = session.get_frame_masks(session.get_video(path.parent.name), int(path.stem))
                yield simulate_clicks(session, frame_masks, np.array(Image.open(path)))


def summarize_case(name: str, ious: list[list[float]]) -> tuple[object, ...]:
    """A frame that never reaches TARGET_IOU counts as MAX_CLICKS + 1."""
    counts = [len(values) + (values[-1] < TARGET_IOU) for values in ious]
    shares = [fmean(count <= limit for count in counts) for limit in (1, 3, MAX_CLICKS)]
    return name, len(counts), f"{median(counts):g}", *shares, fmean(values[0] for values in ious)


def main(cases: list[Path], frames: int = 100, seed: int = 0, preset: str = "default") -> None:
    """Samples FRAMES truth masks from each of CASES."""
    header = ["case", "frames", "median clicks", "1 click", "≤ 3", f"≤ {MAX_CLICKS}", "IoU of the first click"]
    print_table(header, (summarize_case(case.name, list(iter_case_ious(case, frames, seed, preset))) for case in cases))


if __name__ == "__main__":
    typer.run(main)
