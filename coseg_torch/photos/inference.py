"""Joint multi-target inference: Eq. 2 over the parts of several photos, then a graph cut on each likelihood map."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate, count

import torch
from torch import Tensor

from coseg_torch.features.superpixels import CELL_SIZE
from coseg_torch.photos.belief_propagation import VariationalProgram, compute_concave_entropy_weight, solve_program
from coseg_torch.photos.parts import PhotoFeatures
from coseg_torch.segmentation.graph_cut import Edges, build_spatial_edges, label_components, solve_min_cut

_POTENTIAL_SCALE = 0.5
"""Potentials over cᵢ. Larger potentials would dominate the cross-image term, whose weight is fixed at 1."""
_SMOOTHNESS_WEIGHT = 1.0
"""The weight of the edges within a photo, relative to the potentials."""
_EDGE_ENTROPY_RATIO = 0.15
"""cᵢⱼ over cᵢ."""
_CUT_EDGE_WEIGHT = 1.5
"""The weight of the edges in the final graph cut."""
_MIN_ABSOLUTE_LOGIT = 0.1
"""Keeps the sign of each part's logit equal to its label in the cut."""
_MIN_SUPPORT_RATIO = 0.55
"""A connected component needs this fraction of the best component's support. Similar objects have less."""
_HALF_SUPPORT_AREA = 2 * CELL_SIZE**2
"""The area in pixels at which a component's support is halved."""


def _assign_blocks(photo_count: int, pairs: Iterable[tuple[int, int]]) -> list[int]:
    """Color the photo graph greedily. Photos that share no edge are independent, so they are solved in one batch."""
    earlier_neighbors, block_ids = defaultdict(list), list[int]()
    for pair in pairs:
        earlier_neighbors[max(pair)].append(min(pair))
    for photo_index in range(photo_count):
        used_ids = {block_ids[neighbor] for neighbor in earlier_neighbors[photo_index]}
        block_ids.append(next(block_id for block_id in count() if block_id not in used_ids))
    return block_ids


def infer_part_logits(
    photos: Sequence[PhotoFeatures], photo_potentials: Sequence[Tensor], graph: dict[tuple[int, int], Tensor]
) -> list[Tensor]:
    """Segment several photos jointly.

    Args:
        photos: The photos, each with its own number of parts S.
        photo_potentials: Each photo's unary logits, float32 [S].
        graph: The matched parts of overlapping photos, from `build_overlap_graph`.

    Returns:
        Each photo's logits, float32 [S], positive exactly on the foreground.
    """
    part_counts, potentials = [len(values) for values in photo_potentials], torch.cat(list(photo_potentials))
    offsets, photo_edges = [0, *accumulate(part_counts)], [build_spatial_edges(photo.superpixels) for photo in photos]
    endpoints = torch.cat(
        [torch.stack([edges.first, edges.second]) + offsets[index] for index, edges in enumerate(photo_edges)], 1
    )
    matches = [pairs + pairs.new_tensor([[offsets[a]], [offsets[b]]]) for (a, b), pairs in graph.items()]
    first, second = torch.cat([endpoints[:, :0], *matches], 1)
    inter_edges = Edges(first, second, potentials.new_ones(len(first)))
    intra_edges = Edges(endpoints[0], endpoints[1], torch.cat([edges.weight for edges in photo_edges]))
    entropy_weight = compute_concave_entropy_weight(inter_edges, len(potentials))
    program = VariationalProgram(
        potentials * (_POTENTIAL_SCALE * entropy_weight),
        intra_edges * (_SMOOTHNESS_WEIGHT * _POTENTIAL_SCALE * entropy_weight),
        inter_edges,
        endpoints.new_tensor(_assign_blocks(len(photos), graph)).repeat_interleave(endpoints.new_tensor(part_counts)),
        torch.full_like(potentials, entropy_weight),
        _EDGE_ENTROPY_RATIO * entropy_weight,
    )
    photo_logits = []
    for beliefs, edges in zip(solve_program(program).split(part_counts), photo_edges, strict=True):
        # The edge entropy shrinks a belief toward 0. Undoing that restores the scale of the potentials.
        degree = torch.bincount(torch.cat([edges.first, edges.second]), minlength=len(beliefs))
        logits = beliefs * (1 + _EDGE_ENTROPY_RATIO * degree) / _POTENTIAL_SCALE
        photo_logits.append(apply_graph_cut(logits, edges))
    return photo_logits


def apply_graph_cut(logits: Tensor, edges: Edges) -> Tensor:
    """Return each part's logit [S] conditioned on its neighbors' labels in the minimum cut."""
    sign = solve_min_cut(logits, edges * _CUT_EDGE_WEIGHT) * 2.0 - 1
    return sign * (sign * (logits + _CUT_EDGE_WEIGHT * edges.aggregate_neighbors(sign))).clamp(min=_MIN_ABSOLUTE_LOGIT)


def suppress_weak_components(photo: PhotoFeatures, logits: Tensor, cue_logits: Tensor) -> Tensor:
    """Return `logits` [S], made negative on the connected components that `cue_logits` [S] barely support."""
    area = (logits > 0) * photo.superpixels.area[0]
    components = label_components(logits[None] > 0, build_spatial_edges(photo.superpixels))[0]
    total_area, supported_area = (
        torch.zeros_like(area).scatter_add_(0, components, area * weight)
        for weight in (1, cue_logits.sigmoid().square())
    )
    support = supported_area / (total_area + _HALF_SUPPORT_AREA)
    return torch.where((support < _MIN_SUPPORT_RATIO * support.max())[components], -logits.abs(), logits)
