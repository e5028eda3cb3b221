"""Synthetic videos with ground truth: a striped fish, and a jellyfish that shares its frames and moves more.

The jellyfish is also in the frames labeled absent, so frame labels alone identify the fish.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np

from coseg_torch.demo.animation import (
    BLUE,
    DEEP,
    GREEN,
    TEAL,
    Actor,
    Shot,
    SyntheticVideo,
    make_linear_trajectory,
    make_static_trajectory,
    render_video,
)
from coseg_torch.demo.rendering import Pose
from coseg_torch.media import write_video

__all__ = [
    "BLUE",
    "DEEP",
    "GREEN",
    "TEAL",
    "Actor",
    "Shot",
    "SyntheticVideo",
    "ensure_demo_directory",
    "make_linear_trajectory",
    "make_static_trajectory",
    "render_demo",
    "render_video",
]

_FPS = 12


def _compute_exit_and_reentry_pose(t: float) -> Pose:
    """The fish drops behind, out of the frame's left edge, and catches up again."""
    x = np.interp(t, [0, 0.2, 0.42, 0.58, 0.8, 1], [0.36, 0.28, -0.24, -0.24, 0.28, 0.38])
    return float(x), 0.48 + 0.06 * np.sin(7 * t), 0.12 * np.cos(7 * t)


def _make_jellyfish(x0: float, x1: float, cycles: float) -> Actor:
    """Make a jellyfish that drifts from `x0` to `x1` and oscillates `cycles` times over most of the frame's height."""
    return Actor("jellyfish", lambda t: (x0 + (x1 - x0) * t, 0.5 + 0.22 * np.sin(2 * np.pi * cycles * t), 0.0), 0.44)


_VIDEOS = {
    "reef": (
        Shot(water=None, end=0.14),
        Shot(
            [_make_jellyfish(0.7, 0.86, 1.25), Actor("fish", make_linear_trajectory(0.29, 0.52, 0.36, 0.48), 0.44)],
            BLUE,
            0.72,
        ),
        Shot([_make_jellyfish(0.6, 0.45, 0.6)], GREEN),
    ),
    "lagoon": (
        Shot(
            [_make_jellyfish(0.68, 0.82, 3), Actor("fish", _compute_exit_and_reentry_pose, 0.36, (255, 145, 25))], TEAL
        ),
    ),
    "kelp": (
        Shot([_make_jellyfish(0.4, 0.52, 0.6)], DEEP, 0.28, pan=-1),
        Shot(
            [
                _make_jellyfish(0.32, 0.15, 1.5),
                Actor("fish", make_linear_trajectory(0.72, 0.44, 0.64, 0.52), -0.4, (245, 92, 28)),
            ],
            GREEN,
            pan=-1,
        ),
    ),
    "open-water": (Shot([_make_jellyfish(0.66, 0.4, 1.25)], BLUE, 0.6), Shot(water=DEEP)),
}
_LABELED_VIDEOS = ("reef", "lagoon")


def ensure_demo_directory(output_directory: Path) -> Path:
    """Return the demo data's directory in `output_directory`. If it is missing, render it and publish it atomically."""
    directory = output_directory / "coseg-demo-footage"
    if not directory.exists():
        output_directory.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".coseg-demo-", dir=output_directory) as temporary_directory:
            render_demo(Path(temporary_directory, "data"))
            Path(temporary_directory, "data").rename(directory)
    return directory


def render_demo(directory: Path, seed: int = 0, size: tuple[int, int] = (426, 240), frames: int = 36) -> None:
    """Write `videos/*.mp4`, `truth/<video>/00000.png` (0 or 255) and `labels.csv` below `directory`.

    Args:
        directory: The output directory, which is created if necessary.
        seed: The random seed of the backgrounds and textures.
        size: The width and height in pixels, each rounded up to an even number.
        frames: The number of frames in each video, at least 8.
    """
    if frames < 8:
        raise ValueError(f"frames must be at least 8 to fit the demo's shots, not {frames}")
    size = size[0] + size[0] % 2, size[1] + size[1] % 2
    (directory / "videos").mkdir(parents=True, exist_ok=True)
    rows = ["video,frame,present"]
    for video_index, (name, shots) in enumerate(_VIDEOS.items()):
        video = render_video(shots, frames, size, [seed, video_index])
        write_video(directory / "videos" / f"{name}.mp4", video.pixels, _FPS)
        truth_directory, masks = directory / "truth" / name, video.get_masks("fish")
        truth_directory.mkdir(parents=True, exist_ok=True)
        for index, mask in enumerate(masks):
            cv2.imencode(".png", mask * np.uint8(255))[1].tofile(truth_directory / f"{index:05d}.png")
        if name in _LABELED_VIDEOS:
            areas = masks.sum(axis=(1, 2))
            unoccluded, empty = np.flatnonzero(areas > 0.9 * areas.max()), np.flatnonzero(areas == 0)
            rows += [f"{name},{unoccluded[len(unoccluded) // 3]},1", f"{name},{empty[len(empty) * 2 // 3]},0"]
    (directory / "labels.csv").write_text("\n".join([*rows, ""]))
