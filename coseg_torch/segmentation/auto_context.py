"""The spatiotemporal auto-context feature (Eq. 2) and the temporal consistency term (Eq. 13).

A node index is a superpixel's index in the flattened [T, S] clip.
"""

import math

import torch
from torch import Tensor

from coseg_torch.classification.mil_boost import Booster, predict_margins
from coseg_torch.classification.noisy_or import NEUTRAL_MARGIN
from coseg_torch.features.superpixel_statistics import Superpixels
from coseg_torch.segmentation.graph_cut import Edges
from coseg_torch.utils.tensor_ops import gather_per_frame, run_in_batches

RING_RADII = (0.025, 0.05, 0.09, 0.15, 0.25)
"""As fractions of the square root of the frame's area."""
RAY_COUNT = 8
POINT_COUNT = 1 + RAY_COUNT * len(RING_RADII)
_MAX_CONTEXT_LOGIT = 6.0


def build_sampling_offsets(height: int, width: int) -> Tensor:
    """Build the structure's (x, y) pixel offsets, int32 [41, 2]: the center, then eight rays at each radius."""
    angles = torch.arange(RAY_COUNT) * (2 * math.pi / RAY_COUNT)
    rings = torch.tensor(RING_RADII)[:, None, None] * torch.stack([angles.cos(), angles.sin()], 1)
    return torch.cat([torch.zeros(1, 2), rings.flatten(0, 1) * math.sqrt(height * width)]).round().int()


def build_sampling_structure(superpixels: Superpixels, points: slice = slice(None)) -> Tensor:
    """Find the superpixel, int16 [T, S, n], under n of the 41 `points` around each centroid, clamped to the frame."""
    (frame_count, height, width), device = superpixels.labels.shape, superpixels.labels.device
    offset_x, offset_y = build_sampling_offsets(height, width)[points].to(device).unbind(1)

    def sample_labels(batch: slice) -> tuple[Tensor]:
        x, y = (superpixels.centroid[batch, :, None] + 0.5).int().unbind(3)
        pixel_indices = (y + offset_y).clamp_(0, height - 1).mul_(width).add_((x + offset_x).clamp_(0, width - 1))
        return (gather_per_frame(superpixels.labels[batch].flatten(1), pixel_indices),)

    return run_in_batches(sample_labels, frame_count, 64 * POINT_COUNT * superpixels.area.shape[1], device)[0]


def flatten_temporal_neighbors(links: Tensor) -> Tensor:
    """Convert per-frame `links` [T, S, 2] to previous and next node indices [2, T·S]. -1 becomes the node itself."""
    frame_count, superpixel_count, _ = links.shape
    nodes = torch.arange(frame_count * superpixel_count, device=links.device).view(frame_count, superpixel_count)
    neighbors = [
        torch.where(link >= 0, nodes[:, :1] + offset + link, nodes)
        for link, offset in zip(links.unbind(2), (-superpixel_count, superpixel_count), strict=True)
    ]
    return torch.stack(neighbors).flatten(1)


def average_along_tracks(values: Tensor, temporal_neighbors: Tensor, radius: int = 4) -> Tensor:
    """Average `values` [T, S] over each chain of `temporal_neighbors` [2, T·S], `radius` frames either way."""
    total = values.flatten().clone()
    for nodes in temporal_neighbors:
        shifted = values.flatten()
        for _ in range(radius):
            total += (shifted := shifted[nodes])
    return (total / (2 * radius + 1)).view_as(values)


def compute_context_features(probability: Tensor, structure: Tensor, temporal_neighbors: Tensor) -> Tensor:
    """Eq. 2: sample a probability map around each superpixel and its two temporal neighbors.

    Args:
        probability: float32 [T, S] in [0, 1].
        structure: From `build_sampling_structure`, int16 [T, S, 41].
        temporal_neighbors: From `flatten_temporal_neighbors`, int64 [2, T·S].

    Returns:
        uint8 [T·S, 123]: the samples of the previous, the own and the next frame.
    """
    quantized, (frame_count, superpixel_count) = (probability * 255).round().byte(), probability.shape

    def sample_map(batch: slice) -> tuple[Tensor]:
        return (gather_per_frame(quantized[batch], structure[batch]),)

    samples = run_in_batches(sample_map, frame_count, 64 * POINT_COUNT * superpixel_count, quantized.device)[0]
    nodes = torch.arange(probability.numel(), device=quantized.device)
    triples = torch.stack([temporal_neighbors[0], nodes, temporal_neighbors[1]], 1)
    return samples.flatten(0, 1).index_select(0, triples.flatten()).view(len(nodes), -1)


def compute_context_logits(layer: Booster, context: Tensor, neighbors: Tensor) -> Tensor:
    """Eq. 4 and 5: the logits [T·S] that an auto-context classifier gives the features `context` [T·S, 123]."""
    initial_margins = torch.full_like(context[:, 0], NEUTRAL_MARGIN, dtype=torch.float32)
    logits = predict_margins(layer, context.T, initial_margins, neighbors) - NEUTRAL_MARGIN
    return logits.clamp(-_MAX_CONTEXT_LOGIT, _MAX_CONTEXT_LOGIT)


def build_temporal_edges(context: Tensor, temporal_neighbors: Tensor) -> Edges:
    """Eq. 13, with L1 distances of `context` scaled by their mean. Mutual neighbors get one edge."""
    nodes = torch.arange(len(context), device=context.device)
    before, after = temporal_neighbors
    kept = torch.cat([after != nodes, (before != nodes) & (after[before] != nodes)]).nonzero()[:, 0]
    first, second = nodes.repeat(2)[kept], torch.cat([after, before])[kept]
    if not len(kept):
        return Edges(first, second, kept.float())

    def compute_distances(batch: slice) -> tuple[Tensor]:
        a, b = context.index_select(0, first[batch]), context.index_select(0, second[batch])
        return ((torch.maximum(a, b) - torch.minimum(a, b)).float().sum(1),)

    distance = run_in_batches(compute_distances, len(kept), 64 * context.shape[1], context.device)[0]
    scale = distance.square().sum() / distance.sum().clamp(min=1) + 1  # self-weighted, to ignore uniform background
    return Edges(first, second, torch.exp(-distance / scale))
