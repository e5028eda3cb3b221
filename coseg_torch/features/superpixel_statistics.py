"""The area, centroid, mean color and adjacency of superpixels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from coseg_torch.features.superpixels import CELL_SIZE
from coseg_torch.utils.image_ops import make_pixel_grid, rgb_to_lab
from coseg_torch.utils.tensor_ops import gather_per_frame

MAX_NEIGHBORS = 8
"""A superpixel keeps this many neighbors, those with the longest shared borders."""


@dataclass(frozen=True)
class Superpixels:
    """The superpixels of T frames, S per frame. A superpixel that SLIC left empty has area 0."""

    labels: Tensor
    """int16 [T, H, W]: each pixel's superpixel index, at the analysis size."""
    area: Tensor
    """float32 [T, S], in pixels."""
    centroid: Tensor
    """float32 [T, S, 2]: (x, y) in pixels."""
    color: Tensor
    """float32 [T, S, 3]: the mean color, in CIELAB."""
    neighbors: Tensor
    """int16 [T, S, MAX_NEIGHBORS]: the adjacent superpixels, padded with the superpixel's own index."""
    border_length: Tensor
    """uint8 [T, S, MAX_NEIGHBORS]: the border shared with each neighbor in pixels, 0 for padding."""

    def get_labels_at(self, points: Tensor) -> Tensor:
        """Return the superpixel indices [T, ...] at (x, y) pixel `points` [T, ..., 2], clamped to the frame."""
        return sample_labels(self.labels, points)

    def average_neighbors(self, values: Tensor) -> Tensor:
        """Average float `values` [T, S] over each superpixel's neighbors, weighted by `border_length`."""
        weights = self.border_length.float()
        return (gather_per_frame(values, self.neighbors) * weights).sum(2) / weights.sum(2).clamp(min=1)

    def get_normalized_centroid(self) -> Tensor:
        """Return `centroid` in normalized coordinates, float32 [T, S, 2] in [0, 1]."""
        return normalize_points(self.centroid, self.labels)


def normalize_points(points: Tensor, labels: Tensor) -> Tensor:
    """Convert (x, y) pixel `points` [..., 2] to fractions of the width and height of `labels` [T, H, W]."""
    return torch.stack([(points[..., 0] + 0.5) / labels.shape[2], (points[..., 1] + 0.5) / labels.shape[1]], -1)


def sample_labels(labels: Tensor, points: Tensor) -> Tensor:
    """Return `labels` [T, H, W] at the pixels nearest to (x, y) `points` [T, ..., 2], clamped to the frame."""
    _, height, width = labels.shape
    x, y = (points + 0.5).int().unbind(-1)
    return gather_per_frame(labels.flatten(1), y.clamp(0, height - 1) * width + x.clamp(0, width - 1))


def sum_per_superpixel(labels: Tensor, values: Tensor) -> Tensor:
    """Sum pixel values over each superpixel.

    Args:
        labels: Superpixel indices in [0, S), integer [T, H, W], where S = H · W / CELL_SIZE².
        values: Any real or bool dtype, [T, H, W, C].

    Returns:
        The sums, float32 [T, S, C].
    """
    frame_count, height, width = labels.shape
    index, shape = labels.flatten(1).long(), (frame_count, height * width // CELL_SIZE**2)
    sums = [
        values.new_zeros(shape, dtype=torch.float32).scatter_add_(1, index, channel.float())
        for channel in values.flatten(1, 2).unbind(2)
    ]
    return torch.stack(sums, 2)


def _compute_adjacency(labels: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return `Superpixels.neighbors` and `Superpixels.border_length`, for `count` superpixels per frame."""
    frame_count, device = len(labels), labels.device
    nodes = labels.int() + (torch.arange(frame_count, device=device, dtype=torch.int32) * count)[:, None, None]
    edge_keys = [
        (torch.minimum(first, second).long() * count + torch.maximum(first, second) % count)[first != second]
        for first, second in ((nodes[:, :, :-1], nodes[:, :, 1:]), (nodes[:, :-1], nodes[:, 1:]))
    ]
    edges, lengths = torch.cat(edge_keys).unique(return_counts=True)
    low = edges // count
    high = low - low % count + edges % count
    node, neighbor, length = torch.cat([low, high]), torch.cat([high, low]) % count, lengths.clamp(max=255).repeat(2)
    sort_keys, order = (node * 256 - length).sort(stable=True)  # by superpixel, then by descending border length
    node, neighbor, length = node[order], neighbor[order], length[order]
    rank = torch.arange(len(node), device=device) - torch.searchsorted(sort_keys, node * 256 - 255)
    slot = (node, rank.clamp(max=MAX_NEIGHBORS))  # surplus neighbors go to an extra column, which is dropped
    neighbors = torch.arange(count, device=device).repeat(frame_count)[:, None].repeat(1, MAX_NEIGHBORS + 1)
    neighbors.index_put_(slot, neighbor)
    border_length = torch.zeros_like(neighbors).index_put_(slot, length)
    shape = frame_count, count, MAX_NEIGHBORS
    return neighbors[:, :MAX_NEIGHBORS].short().view(shape), border_length[:, :MAX_NEIGHBORS].byte().view(shape)


def compute_superpixel_statistics(images: Tensor, labels: Tensor) -> Superpixels:
    """Measure the superpixels of a label map.

    Args:
        images: RGB, uint8 [T, H, W, 3].
        labels: Superpixel indices in [0, H · W / CELL_SIZE²), int16 [T, H, W].
    """
    frame_count, height, width = labels.shape
    area = sum_per_superpixel(labels, torch.ones_like(images[..., :1]))
    positions = make_pixel_grid(height, width, labels.device).expand(frame_count, -1, -1, -1)
    centroid = sum_per_superpixel(labels, positions) / area.clamp(min=1)
    color = rgb_to_lab(sum_per_superpixel(labels, images) / area.clamp(min=1))
    return Superpixels(labels, area[..., 0], centroid, color, *_compute_adjacency(labels, area.shape[1]))
