"""The per-frame table that indexing produces for one source."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from coseg_torch.media.source import Box

ASSUMED_FRAME_RATE = 12
"""For frames without timestamps. Directories of frames are often subsampled."""


@dataclass(frozen=True)
class SerializedVideoIndex:
    """A full `VideoIndex` as tensors, for the cache. A change of its fields needs a new `INDEX_VERSION`."""

    frame_indices: Tensor
    timestamps: Tensor
    shot_ids: Tensor
    camera_travel: Tensor
    shot_sizes: Tensor
    content_boxes: Tensor
    sampled_positions: Tensor
    quantization_steps: Tensor
    custom_stems: Tensor
    """uint8: UTF-8, joined by slashes."""


def format_default_stem(frame_index: int) -> str:
    return f"{frame_index:05d}"


@dataclass(frozen=True)
class VideoIndex:
    """N frames of a source, with all that is written for a frame without an object.

    A frame index is a frame's number in the source. A position is its row in this table. With `--every`, the rows are
    the analyzed frames, and `full` has a row for every frame.
    """

    frame_indices: np.ndarray
    """int64 [N], ascending."""
    timestamps: np.ndarray
    """float64 [N]: in seconds, or NaN."""
    shot_ids: np.ndarray
    """int64 [N], counted from 0. A new shot also starts where the frame size or the content box changes."""
    camera_travel: np.ndarray
    """float64 [N]: the length of the camera's path since the start of the shot, in frame widths or heights."""
    shot_sizes: np.ndarray
    """int64 [shots, 2]: the width and height of each shot's frames."""
    content_boxes: np.ndarray
    """int64 [shots, 4]: the x, y, width and height of each shot's image without letterbox."""
    sampled_positions: np.ndarray
    """int64 [K], ascending, at least one per shot: the frames whose patch features are indexed.

    With `--every`, these are the rows nearest to the samples of `full`.
    """
    quantization_steps: np.ndarray
    """float64, one per sample of `full`: see `compress_feature_map`."""
    custom_stems: list[str] | None = None
    """The names of the mask files, unless they are the frame indices."""
    parent: "VideoIndex | None" = None

    @property
    def frame_count(self) -> int:
        return len(self.frame_indices)

    @property
    def full(self) -> "VideoIndex":
        """The index of all frames, which does not depend on `--every`."""
        return self.parent or self

    @property
    def full_positions(self) -> np.ndarray:
        """int64 [N]: the position of each row in `full`."""
        return np.searchsorted(self.full.frame_indices, self.frame_indices)

    @property
    def frame_sizes(self) -> np.ndarray:
        """int64 [N, 2]: width and height. A broadcast view if all are equal."""
        if self._has_one_size:
            return np.broadcast_to(self.shot_sizes[0], (self.frame_count, 2))
        return self._mixed_frame_sizes

    @cached_property
    def _has_one_size(self) -> bool:
        return len(np.unique(self.shot_sizes, axis=0)) == 1

    @cached_property
    def _mixed_frame_sizes(self) -> np.ndarray:
        return self.shot_sizes[self.shot_ids]

    @property
    def stems(self) -> list[str]:
        """The names of the mask files. The list may be built anew on each access."""
        return self.custom_stems or [format_default_stem(frame_index) for frame_index in self.frame_indices.tolist()]

    def find_positions(self, frame_range: range) -> range:
        """Return the positions of the rows within `frame_range`."""
        return range(*np.searchsorted(self.frame_indices, [frame_range.start, frame_range.stop]).tolist())

    def find_content_box(self, frame_index: int) -> Box:
        """Return the content box of any frame of the source, in that frame's pixels."""
        position = max(0, np.searchsorted(self.full.frame_indices, frame_index, "right").item() - 1)
        return tuple(self.content_boxes[self.full.shot_ids[position]].tolist())

    def get_quantization_steps(self, frame_indices: Sequence[int]) -> list[float]:
        """Return the step with which each frame's features are stored if it is a sample, and 0 otherwise."""
        sampled = self.full.frame_indices[self.full.sampled_positions]
        nearest = np.searchsorted(sampled, frame_indices).clip(max=len(sampled) - 1)
        return np.where(sampled[nearest] == frame_indices, self.quantization_steps[nearest], 0).tolist()

    def get_times(self, positions: np.ndarray) -> np.ndarray:
        """Return the seconds of the rows at `positions`, assuming a frame rate where the source has none."""
        timestamps = self.timestamps[positions]
        return np.where(np.isnan(timestamps), self.frame_indices[positions] / ASSUMED_FRAME_RATE, timestamps)

    def get_duration(self) -> float:
        """Return the seconds from the first to the last frame of the source."""
        duration = float(self.full.timestamps[-1] - self.full.timestamps[0])
        return self.full.frame_count / ASSUMED_FRAME_RATE if math.isnan(duration) else duration

    def get_cuts(self) -> list[int]:
        """Return the frame index of the first row of every shot but the first."""
        return self.frame_indices[1:][np.diff(self.shot_ids) != 0].tolist()

    def select_rows(self, is_selected: np.ndarray) -> "VideoIndex":
        """Return the rows of a full index where bool `is_selected` [N] holds."""
        if is_selected.all():
            return self
        positions = np.flatnonzero(is_selected)
        shot_ids, sample_shots = self.shot_ids[positions], self.shot_ids[self.sampled_positions]
        first, stop = (np.searchsorted(shot_ids, sample_shots, side) for side in ("left", "right"))
        nearest = np.searchsorted((positions[:-1] + positions[1:]) / 2, self.sampled_positions)
        return replace(
            self,
            frame_indices=self.frame_indices[positions],
            timestamps=self.timestamps[positions],
            shot_ids=shot_ids,
            camera_travel=self.camera_travel[positions],
            sampled_positions=np.unique(nearest.clip(first, stop - 1)[first < stop]),
            custom_stems=self.custom_stems and [self.custom_stems[position] for position in positions],
            parent=self,
        )

    def to_tensors(self) -> SerializedVideoIndex:
        stems = np.frombuffer("/".join(self.custom_stems or ()).encode(errors="surrogatepass"), np.uint8)
        arrays = {name: getattr(self, name) for name in SerializedVideoIndex.__dataclass_fields__}
        return SerializedVideoIndex(**{k: torch.tensor(v) for k, v in (arrays | {"custom_stems": stems}).items()})

    @staticmethod
    def from_tensors(stored: SerializedVideoIndex) -> "VideoIndex":
        arrays = {name: tensor.numpy() for name, tensor in vars(stored).items()}
        stems = arrays.pop("custom_stems").tobytes().decode(errors="surrogatepass")
        return VideoIndex(**arrays, custom_stems=stems.split("/") if stems else None)
