"""SLIC superpixels: a batched tensor implementation for any device, and fast-slic on the CPU."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from coseg_torch.utils.image_ops import make_pixel_grid, rgb_to_lab

CELL_SIZE = 8
"""The side of a superpixel's initial grid cell, in pixels."""
_COMPACTNESS = 10.0
"""The CIELAB distance that is equivalent to a spatial distance of `CELL_SIZE`. More gives squarer superpixels."""
_LAB_QUANTIZATION = 4
"""Integer steps per CIELAB unit in `tensor_slic`."""
_CANDIDATE_INDEX_SCALE = 16
"""A candidate's index divided by this is added to its integer distance, so one `amin` yields both, without ties."""


def compute_analysis_size(width: int, height: int, superpixel_count: int) -> tuple[int, int]:
    """Return the (width, height) with about `superpixel_count` cells and the frame's aspect ratio.

    Both are multiples of `CELL_SIZE` and at least 32.
    """
    rows = min(max(4, round(math.sqrt(superpixel_count * height / width))), max(4, superpixel_count // 4))
    return max(4, round(superpixel_count / rows)) * CELL_SIZE, rows * CELL_SIZE


def tensor_slic(images: Tensor, iterations: int = 4) -> Tensor:
    """Segment images into SLIC superpixels.

    The pixels of a cell choose among the centroids of the 3×3 surrounding cells, so an iteration is one batched matmul.
    Colors and positions are integers, and positions are relative to the cell's corner. All factors therefore stay
    below 2048, which TF32 represents exactly, and all sums are exact in any order.

    Args:
        images: RGB, uint8 [B, H, W, 3]. H and W are multiples of `CELL_SIZE`.
        iterations: The number of assignment steps.

    Returns:
        Superpixel indices in [0, H · W / CELL_SIZE²), int16 [B, H, W]. An index may be unused.
    """
    batch_size, height, width, _ = images.shape
    rows, columns, device = height // CELL_SIZE, width // CELL_SIZE, images.device
    cell_count = batch_size * rows * columns
    spatial_scale = round(_LAB_QUANTIZATION * _COMPACTNESS / CELL_SIZE)
    cells = images.reshape(batch_size, rows, CELL_SIZE, columns, CELL_SIZE, 3).transpose(2, 3)
    colors = rgb_to_lab(cells.reshape(cell_count, CELL_SIZE**2, 3)).mul_(_LAB_QUANTIZATION).round_()
    # A point is (L, a, b, x, y, 1). Summing the last channel counts pixels.
    positions = F.pad(make_pixel_grid(CELL_SIZE, CELL_SIZE, device).view(-1, 2) * spatial_scale, (0, 1), value=1)
    points = torch.cat([colors, positions.expand(cell_count, -1, -1)], 2)
    corners = make_pixel_grid(rows, columns, device).view(-1, 1, 2) * (CELL_SIZE * spatial_scale)
    corners = F.pad(corners, (3, 1)).repeat(batch_size, 1, 1)
    cell_indices = torch.arange(cell_count, device=device, dtype=torch.float64).view(batch_size, 1, rows, columns)
    candidates = F.unfold(F.pad(cell_indices, (1, 1, 1, 1), mode="replicate"), 3).mT.reshape(-1, 9).long()
    centroids = points.mean(1).round_() + corners[:, 0]
    index_codes = torch.arange(9, device=device)[:, None] / _CANDIDATE_INDEX_SCALE
    for iteration in range(iterations):
        means = centroids[candidates] - corners
        # The squared distance, without the term that is the same for all nine candidates.
        distances = torch.baddbmm(means.square().sum(2, keepdim=True) + index_codes, means, points.mT, alpha=-2)
        min_distances = distances.amin(1, keepdim=True)
        if iteration < iterations - 1:
            cell_sums = distances.eq_(min_distances) @ points
            cell_sums = torch.addcmul(cell_sums, cell_sums[..., 5:], corners)
            sums = torch.zeros_like(centroids).index_add_(0, candidates.flatten(), cell_sums.view(-1, 6))
            centroids = torch.where(sums[:, 5:] > 0, (sums / sums[:, 5:]).round_(), centroids)
    nearest = (min_distances[:, 0] % 1 * _CANDIDATE_INDEX_SCALE).long()
    labels = (candidates % (rows * columns)).short().gather(1, nearest)
    labels = labels.view(batch_size, rows, columns, CELL_SIZE, CELL_SIZE).transpose(2, 3)
    return labels.reshape(batch_size, height, width)


def fast_slic(images: Tensor) -> Tensor:
    """Segment images with the fast-slic package. The argument and the result are those of `tensor_slic`."""
    from fast_slic import Slic

    superpixel_count = images.shape[1] * images.shape[2] // CELL_SIZE**2
    labels = [
        # A reused Slic would keep the centroids of the previous frame.
        Slic(superpixel_count, compactness=20, min_size_factor=0.1, num_threads=1).iterate(image, 5)
        for image in images.contiguous().cpu().numpy()
    ]
    return torch.from_numpy(np.stack(labels)).clamp(0, superpixel_count - 1).to(images.device)
