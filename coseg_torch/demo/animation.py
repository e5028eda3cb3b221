"""Renders animated sprites over an underwater background, with per-pixel ground get_masks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np

from coseg_torch.demo import rendering
from coseg_torch.demo.rendering import Color, Pose

Trajectory = Callable[[float], Pose]  # maps a shot's progress in [0, 1] to a pose
Kind = Literal["fish", "jellyfish"]

BLUE, TEAL, GREEN, DEEP = (40, 150, 215), (60, 190, 200), (70, 165, 150), (35, 95, 175)
ORANGE = (255, 122, 20)
_PAN_DISTANCE = 0.25  # frame widths that the camera moves in a shot
_PHASE_STEP = {"fish": 0.8, "jellyfish": 0.5}  # radians that a body's wave advances in a frame


def make_linear_trajectory(x0: float, y0: float, x1: float, y1: float) -> Trajectory:
    """Move from (x0, y0) to (x1, y1), normalized to the frame, with a small oscillation."""
    return lambda t: (x0 + (x1 - x0) * t, y0 + (y1 - y0) * t + 0.03 * np.sin(6 * t), 0.1 * np.cos(6 * t))


def make_static_trajectory(x: float, y: float) -> Trajectory:
    return lambda _: (x, y, 0.0)


@dataclass(frozen=True)
class Actor:
    kind: Kind
    trajectory: Trajectory
    length: float = 0.42  # as a fraction of the frame's width; negative faces left; from 2.5, a fish fills the frame
    tint: Color = ORANGE  # of a fish
    swims: bool = True  # False keeps its body rigid


@dataclass(frozen=True)
class Shot:
    actors: Sequence[Actor] = ()  # each in front of those before it
    water: Color | None = BLUE  # None for a title card
    end: float = 1  # as a fraction of the video
    pan: Literal[-1, 0, 1] = 1  # the camera moves left, not at all, or right


@dataclass(frozen=True)
class SyntheticVideo:
    pixels: np.ndarray  # T×H×W×3 uint8 RGB
    ids: np.ndarray  # T×H×W uint8: the ID of the visible actor, numbered from 1 across all shots
    kinds: tuple[Kind, ...]  # of those actors

    def get_masks(self, kind: Kind) -> np.ndarray:
        """Return the visible pixels of all actors of this `kind`, bool [T, H, W]."""
        return np.array([False, *(other == kind for other in self.kinds)])[self.ids]


def render_video(
    shots: Sequence[Shot], frame_count: int = 12, size: tuple[int, int] = (256, 144), seed: int | Sequence[int] = 0
) -> SyntheticVideo:
    """Render `shots` in sequence. `size` is the width and height, and `seed` determines all textures."""
    rng, (width, height) = np.random.default_rng(seed), size
    actors = [actor for shot in shots for actor in shot.actors]
    tints = dict.fromkeys(actor.tint for actor in actors if actor.kind == "fish") or [ORANGE]
    fishes, jellyfish = {tint: rendering.render_fish(rng, tint) for tint in tints}, rendering.render_jellyfish(rng)
    pixels, ids = np.zeros((frame_count, height, width, 3), np.uint8), np.zeros((frame_count, height, width), np.uint8)
    start, first_id = 0, 1
    for shot in shots:
        count, background_size = round(shot.end * frame_count) - start, (round(width * (1 + _PAN_DISTANCE)), height)
        background = (
            rendering.render_title_card(size)
            if shot.water is None
            else rendering.render_sea(rng, shot.water, background_size)
        )
        for step, t in enumerate(np.linspace(0, 1, count)):
            left = (background.shape[1] - width) * (1 - t, 0, t)[shot.pan + 1] * min(1, 2 * count / frame_count)
            image = cv2.getRectSubPix(background, size, (left + (width - 1) / 2, (height - 1) / 2))
            for actor_id, actor in enumerate(shot.actors, first_id):
                is_fish, phase = actor.kind == "fish", _PHASE_STEP[actor.kind] * step * actor.swims
                sprite = fishes[actor.tint] if is_fish else jellyfish
                opacity = rendering.composite_sprite(
                    image, sprite, actor.trajectory(t), actor.length * width, phase, not is_fish
                )
                ids[start + step][opacity > 0.5] = actor_id
            pixels[start + step] = image.clip(0, 255)
        start, first_id = start + count, first_id + len(shot.actors)
    return SyntheticVideo(pixels, ids, tuple(actor.kind for actor in actors))
