"""The foreground superpixels of a window, as NumPy arrays.

Tracking is sequential over a few hundred superpixels a frame and branches at each step, so on a GPU it would be bound
by synchronization. All its inputs are therefore copied to the host once.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from coseg_torch.features.clip import ClipFeatures
from coseg_torch.features.patch_features import SuperpixelDescriptors
from coseg_torch.features.superpixels import CELL_SIZE
from coseg_torch.tracking.components import label_components

_PROJECTION_DIM = 64
"""Descriptors are projected to this many dimensions, by the same random matrix in every window."""
_COLOR_SCALE = 25.0
"""The CIELAB distance that equals an appearance distance of 1."""
_DESCRIPTOR_SCALE = 0.6
"""The distance between unit descriptors that equals an appearance distance of 1."""
_MIN_SEPARATION = 0.6
"""Two regions are separate objects if their gap exceeds this fraction of the larger one's size."""
_MIN_AREA_RATIO = 0.25
"""Across a smaller gap, a region can be a separate object only with this fraction of the other's area."""


@dataclass(frozen=True)
class ForegroundSuperpixels:
    """n foreground superpixels of one frame."""

    indices: np.ndarray
    """[n]: their superpixel indices in the frame."""
    centers: np.ndarray
    """[n, 2]: (x, y) in pixels at the analysis resolution."""
    flow: np.ndarray
    """[n, 2]: the optical flow to the next frame."""
    appearance: np.ndarray
    """[n, C]: scaled color and projected descriptor."""
    components: np.ndarray
    """[n]: see `label_components`."""

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: np.ndarray | slice) -> "ForegroundSuperpixels":
        return ForegroundSuperpixels(*(values[index] for values in vars(self).values()))

    @property
    def size(self) -> float:
        """The side of a square of the same area, in pixels."""
        return CELL_SIZE * len(self) ** 0.5


def extract_foreground(
    clip: ClipFeatures, descriptors: SuperpixelDescriptors, mask: Tensor
) -> list[ForegroundSuperpixels]:
    """Return the superpixels of the bool `mask` [T, S], one entry per frame."""
    superpixels, patches = clip.superpixels, descriptors.patches
    flat_indices = mask.flatten().nonzero()[:, 0]
    projection = torch.randn(patches.shape[1], _PROJECTION_DIM, generator=torch.Generator().manual_seed(0))
    projected = F.normalize(
        descriptors.interpolate_patches(patches @ projection.to(patches.device), flat_indices), dim=1
    )
    statistics = torch.cat([superpixels.centroid, clip.flow, superpixels.color / _COLOR_SCALE], 2)
    table = torch.cat([statistics.flatten(0, 1)[flat_indices], projected / _DESCRIPTOR_SCALE], 1).cpu().numpy()
    frame_masks, foregrounds = mask.cpu().numpy(), []
    frame_tables = np.split(table, frame_masks.sum(1).cumsum()[:-1])
    for selected, label_map, rows in zip(frame_masks, superpixels.labels.cpu().numpy(), frame_tables, strict=True):
        indices = np.flatnonzero(selected)
        components = _label_superpixel_components(selected, label_map) if len(indices) else indices
        foregrounds.append(ForegroundSuperpixels(indices, rows[:, :2], rows[:, 2:4], rows[:, 4:], components))
    return foregrounds


def _label_superpixel_components(selected: np.ndarray, label_map: np.ndarray) -> np.ndarray:
    """Read the component of each `selected` [S] superpixel at one of its pixels: its center may lie outside it."""
    mask = selected.take(label_map)
    pixels, sample_pixels = np.flatnonzero(mask), np.zeros(len(selected), int)
    sample_pixels[label_map.take(pixels)] = pixels
    return label_components(mask, np.stack(np.divmod(sample_pixels[selected], mask.shape[1])[::-1], 1))


def compute_squared_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the squared distances [n, m] between the rows of `first` [n, C] and `second` [m, C]."""
    distances = first @ (-2 * second.T)
    distances += np.square(first).sum(1)[:, None]
    distances += np.square(second).sum(1)
    return np.maximum(distances, 0, out=distances)


def compute_gap(first: ForegroundSuperpixels, second: ForegroundSuperpixels) -> float:
    """Return the width of the background between two regions, in pixels."""
    return float(compute_squared_distances(first.centers, second.centers).min()) ** 0.5 - CELL_SIZE


def are_separated(first: ForegroundSuperpixels, second: ForegroundSuperpixels) -> bool:
    return compute_gap(first, second) > _MIN_SEPARATION * max(first.size, second.size)


def have_similar_area(first: ForegroundSuperpixels, second: ForegroundSuperpixels) -> bool:
    return min(len(first), len(second)) >= _MIN_AREA_RATIO * max(len(first), len(second))
