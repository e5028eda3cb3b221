"""Confident dense correspondences between photos, which replace the paper's NRDC, and the photo overlap graph."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from coseg_torch.features.patch_features import PatchFeatureMap
from coseg_torch.photos.parts import PhotoFeatures
from coseg_torch.utils.image_ops import make_pixel_grid

_MIN_MATCH_SIMILARITY = 0.6
"""The minimum cosine similarity of matched patches."""
_MAX_COLOR_DISTANCE = 15.0
"""The maximum CIELAB distance between matched parts."""
_MIN_OVERLAP = 0.02
"""The fraction of a photo's parts that must be matched for two photos to overlap."""
_MAX_DEGREE = 4
"""The maximum number of photos that one is matched with. It bounds the eigenvalue of Claim 1 and the time per photo."""


def _make_patch_coordinates(feature_map: PatchFeatureMap) -> Tensor:
    """Return the (x, y) of each patch [patches, 2], in patches."""
    tokens = feature_map.tokens
    return make_pixel_grid(tokens.shape[1], tokens.shape[2], tokens.device).flatten(0, 1)


def match_patches(first: PatchFeatureMap, second: PatchFeatureMap) -> tuple[Tensor, Tensor]:
    """Return, for each patch of `first`, the index of its nearest patch in `second` and whether the match is confident.

    A confident match is cycle-consistent to one patch, and three adjacent patches map to within two patches of it.
    """
    similarity = first.get_descriptors() @ second.get_descriptors().T
    (best_similarity, forward), backward = similarity.max(1), similarity.argmax(0)
    sources = _make_patch_coordinates(first)
    is_mutual = (sources[backward[forward]] - sources).abs().amax(1) <= 1
    targets = _make_patch_coordinates(second)[forward].T.reshape(2, 1, *first.tokens.shape[1:3])
    neighborhoods = F.unfold(F.pad(targets, (1, 1, 1, 1), value=-9.0), 3)
    is_coherent = ((neighborhoods - neighborhoods[:, 4:5]).abs().amax(0) <= 2).sum(0) > 3
    return forward, is_mutual & is_coherent & (best_similarity > _MIN_MATCH_SIMILARITY)


def match_parts(first: PhotoFeatures, second: PhotoFeatures) -> Tensor:
    """Return one-to-one part pairs [2, M]. Each part follows its patch's match, then takes the closest color nearby."""
    matched_patches, is_confident = match_patches(first.crop_features, second.crop_features)
    first_coordinates, second_coordinates = (_make_patch_coordinates(photo.crop_features) for photo in (first, second))
    centers = first.get_centers_in_crop() * (first_coordinates[-1] + 1)
    patches = centers[:, 1].long() * first.crop_features.tokens.shape[2] + centers[:, 0].long()
    targets = (second_coordinates[matched_patches[patches]] + centers.frac()) / (second_coordinates[-1] + 1)
    target_parts = second.find_parts_at(targets)
    candidates = torch.cat([target_parts[:, None], second.superpixels.neighbors[0, target_parts].long()], 1)
    color_differences = second.superpixels.color[0, candidates] - first.superpixels.color[0, :, None]
    distance, best = color_differences.norm(dim=2).min(1)
    is_valid = is_confident[patches] & (distance < _MAX_COLOR_DISTANCE) & (first.superpixels.area[0] > 0)
    first_parts = is_valid.nonzero()[:, 0]
    first_parts = first_parts[distance[first_parts].argsort(stable=True)]
    second_parts = candidates[first_parts, best[first_parts]]
    rank = torch.arange(len(first_parts), device=first_parts.device)
    best_rank = rank.new_zeros(second.superpixels.area.shape[1])
    best_rank.scatter_reduce_(0, second_parts, rank, "amin", include_self=False)
    return torch.stack([first_parts, second_parts])[:, best_rank[second_parts] == rank]


def build_overlap_graph(photos: Sequence[PhotoFeatures]) -> dict[tuple[int, int], Tensor]:
    """Return the matched parts [2, M] of each overlapping pair. Only pairs with similar mean descriptors are tried."""
    means = F.normalize(torch.stack([photo.crop_features.get_descriptors().mean(0) for photo in photos]), dim=1)
    similarity, nearest = (means @ means.T).fill_diagonal_(-2).topk(min(2 * _MAX_DEGREE, len(photos) - 1), 1)
    pairs = [(min(index, other), max(index, other)) for index, row in enumerate(nearest.tolist()) for other in row]
    order = similarity.flatten().argsort(descending=True, stable=True).tolist()
    attempt_counts, graph = [0] * len(photos), {}
    for first, second in dict.fromkeys(pairs[index] for index in order):
        if max(attempt_counts[first], attempt_counts[second]) < _MAX_DEGREE:
            attempt_counts[first] += 1
            attempt_counts[second] += 1
            matches = match_parts(photos[first], photos[second])
            if matches.shape[1] > _MIN_OVERLAP * photos[first].superpixels.area.shape[1]:
                graph[first, second] = matches
    return graph
