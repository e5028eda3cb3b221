"""Seeds, the paper's term for photos whose foreground is known, and label transfer from them to other photos."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from coseg_torch.features.patch_features import PatchFeatureMap

_KERNEL_GAMMA = 3.6
"""The regression's kernel is exp(_KERNEL_GAMMA · (cosine − 1))."""
_LABELED_MASK_RIDGE = 0.1
_PREDICTED_MASK_RIDGE = 0.3
_PATCH_SOFTMAX_SCALE = 19.0
"""The log weight of a seed's patch, per unit of cosine similarity."""
_SEED_SOFTMAX_SCALE = 12.0
"""The log weight of a seed, per unit of cosine similarity of its nearest patch."""
_SEED_DEPTH_PENALTY = 1.5
"""Subtracted from a seed's log weight for each step from a label."""
_PEAK_FRACTION = 0.01
"""The peak of a score map is the mean of this fraction of its highest values."""
_MIN_PEAK = 0.2


def normalize_tokens(tokens: Tensor) -> Tensor:
    """Convert int8 `tokens` [N, C] to float32 unit vectors."""
    return F.normalize(tokens.float(), dim=1)


def normalize_by_peak(scores: Tensor) -> Tensor:
    """Scale `scores` [patches] to a peak of 1, because they decrease as the viewpoint changes."""
    return scores / scores.topk(max(2, int(_PEAK_FRACTION * len(scores)))).values.mean().clamp(min=_MIN_PEAK)


def apply_rbf_kernel_(cosines: Tensor) -> Tensor:
    """Convert cosine similarities to kernel values in place."""
    return cosines.sub_(1).mul_(_KERNEL_GAMMA).exp_()


def fit_kernel_ridge(gram: Tensor, targets: Tensor, ridge: float) -> Tensor:
    """Return the coefficients [N] of kernel ridge regression. `gram` [N, N] is overwritten."""
    gram.diagonal().add_(ridge)
    return torch.cholesky_solve(targets[:, None], torch.linalg.cholesky(gram))[:, 0]


@dataclass(frozen=True)
class Seed:
    """A labeled photo, or one that was segmented with high confidence."""

    tokens: Tensor
    """int8 [patches, C]."""
    coverage: Tensor
    """[patches]: the foreground fraction of each patch."""
    coefficients: Tensor
    """[patches]: the coefficients of the kernel ridge regression of `coverage`."""
    embedding: Tensor
    """[C]: the foreground's normalized mean descriptor."""
    depth: int
    """The number of propagation steps from a label."""

    @staticmethod
    def fit(tokens: Tensor, coverage: Tensor, depth: int, is_exact: bool = False) -> "Seed":
        """Fit the regression. `is_exact` means that `coverage` comes from a mask label."""
        descriptors, ridge = normalize_tokens(tokens), _LABELED_MASK_RIDGE if is_exact else _PREDICTED_MASK_RIDGE
        coefficients = fit_kernel_ridge(apply_rbf_kernel_(descriptors @ descriptors.T), coverage, ridge)
        return Seed(tokens, coverage, coefficients, F.normalize(coverage @ descriptors, dim=0), depth)

    @staticmethod
    def from_negatives(tokens: Tensor) -> "Seed":
        """Make a seed of patches that are known to be background."""
        coverage, coefficients, embedding = (
            tokens.new_zeros(size, dtype=torch.float32) for size in (len(tokens), *tokens.shape)
        )
        return Seed(tokens, coverage, coefficients, embedding, 0)


def transfer_labels(feature_map: PatchFeatureMap, seeds: Sequence[Seed]) -> Tensor:
    """Predict each patch's foreground score [patches, 2] by kernel regression and by soft nearest neighbors.

    For each patch, the seed that contains its nearest match has the highest weight.
    """
    descriptors, predictions, log_weights = feature_map.get_descriptors(), [], []
    for seed in seeds:
        similarity = descriptors @ normalize_tokens(seed.tokens).T
        neighbor_coverage = (similarity * _PATCH_SOFTMAX_SCALE).softmax(1) @ seed.coverage
        log_weights.append(_SEED_SOFTMAX_SCALE * similarity.amax(1) - _SEED_DEPTH_PENALTY * seed.depth)
        predictions.append(torch.stack([apply_rbf_kernel_(similarity) @ seed.coefficients, neighbor_coverage], 1))
    scores = (torch.stack(predictions) * torch.stack(log_weights).softmax(0)[..., None]).sum(0)
    scores[:, 0] = normalize_by_peak(scores[:, 0])
    return scores
