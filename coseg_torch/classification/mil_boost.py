"""Spatial-MILBoosting: Algorithms 1 and 2.

Weak learners are decision stumps on uint8 features. A data learner reads one feature of the instance; a spatial learner
reads the mean or the maximum of its neighbors' current margins.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from coseg_torch.classification.noisy_or import compute_instance_weights, compute_log_likelihood

BIN_COUNT = 256
"""The number of values of a uint8 feature."""


@dataclass(frozen=True)
class BoostingConfig:
    max_step_size: float = 0.3
    """Larger steps fit the training masks with a few stumps, and then reproduce those masks' errors."""
    max_neighbor_margin: float = 12.8
    """Neighbor margins are quantized between minus and plus this value."""


BOOSTING_CONFIG = BoostingConfig()


@dataclass(frozen=True)
class Booster:
    """The instance classifier H: an initial margin plus the weighted votes of R decision stumps."""

    feature_indices: Tensor
    """int64 [R]: a row of the F data features, or F and F + 1 for the neighbors' mean and maximum margin."""
    thresholds: Tensor
    """int64 [R]: a stump votes +1 above its threshold and -1 otherwise."""
    step_sizes: Tensor
    """float32 [R]: λ, signed with the stump's polarity."""


def quantize_to_uint8(values: Tensor, low: float, high: float) -> Tensor:
    """Map `values` linearly from [`low`, `high`] to uint8, clamping those outside."""
    return ((values - low) * (BIN_COUNT / (high - low))).clamp_(0, BIN_COUNT - 1).byte()


def compute_neighbor_features(margins: Tensor, neighbors: Tensor) -> Tensor:
    """Alg. 1 a: the mean and maximum of `margins` [N] over `neighbors` [D, n], as uint8 features [2, n]."""
    neighbor_margins = margins.index_select(0, neighbors.flatten()).view(neighbors.shape)
    limit = BOOSTING_CONFIG.max_neighbor_margin
    return quantize_to_uint8(torch.stack([neighbor_margins.mean(0), neighbor_margins.amax(0)]), -limit, limit)


def find_best_stump(features: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Alg. 1 b to e: the row of int64 `features` [F, n], threshold and polarity, each [1], that maximize Σ w·h.

    Ties go to the middle threshold, which leaves the widest gap to the training data.
    """
    histogram = weights.new_zeros(len(features), BIN_COUNT).scatter_add_(1, features, weights.expand(len(features), -1))
    cumulative = histogram.cumsum(1)
    gains = cumulative[:, -1:] - 2 * cumulative
    feature_index = gains.abs().amax(1).argmax(0, keepdim=True)
    row = gains.index_select(0, feature_index)[0]
    tie_counts = (row == row.gather(0, row.abs().argmax(0, keepdim=True))).cumsum(0)
    threshold = (2 * tie_counts < tie_counts[-1:]).sum(0, keepdim=True)
    return feature_index, threshold, row.gather(0, threshold).sign()


def search_step_size(margins: Tensor, votes: Tensor, is_positive: Tensor) -> Tensor:
    """Alg. 1 f: the λ [1] on a logarithmic grid that maximizes L(H + λh). The grid includes 0, so L never decreases."""
    grid = BOOSTING_CONFIG.max_step_size * torch.logspace(-5.5, 0, 12, 2, device=margins.device)
    step_sizes = torch.cat([torch.zeros_like(grid[:1]), grid])
    likelihoods = compute_log_likelihood(margins + step_sizes[:, None, None] * votes, is_positive)
    return step_sizes.gather(0, likelihoods.argmax(0, keepdim=True))


def train_booster(
    features: Tensor,
    initial_margins: Tensor,
    neighbors: Tensor | None,
    bags: Tensor,
    is_positive: Tensor,
    learner_count: int,
) -> tuple[Booster, Tensor]:
    """Algorithm 1. No boosting round synchronizes with the host.

    Args:
        features: Data features of all instances, uint8 [F, N].
        initial_margins: float32 [N].
        neighbors: Indices of each instance's neighbors, integer [D, N]. None gives plain MILBoost.
        bags: Instance indices, int64 [B, K]. They need not cover all instances.
        is_positive: Bag labels, bool [B].
        learner_count: The number of stumps.

    Returns:
        The classifier, and its margins on all instances, float32 [N].
    """
    members, feature_count, margins = bags.flatten(), len(features), initial_margins.clone()
    member_features = features.index_select(1, members).long()
    if neighbors is not None:
        member_features = torch.cat([member_features, torch.zeros_like(member_features[:1]).expand(2, -1)])
    stumps = []
    for _ in range(learner_count):
        bag_margins = margins[bags]
        if neighbors is not None:
            spatial_features = compute_neighbor_features(margins, neighbors)
            member_features[feature_count:] = spatial_features.index_select(1, members)
        weights = compute_instance_weights(bag_margins, is_positive).flatten()
        feature_index, threshold, polarity = find_best_stump(member_features, weights)
        values = features.index_select(0, feature_index.clamp(max=feature_count - 1))[0]
        if neighbors is not None:
            spatial_values = spatial_features.index_select(0, (feature_index - feature_count).clamp(min=0))[0]
            values = torch.where(feature_index < feature_count, values, spatial_values)
        votes = (values > threshold.byte()).float().mul_(2).sub_(1)
        step_size = polarity * search_step_size(bag_margins, polarity * votes[bags], is_positive)
        margins = margins.addcmul_(votes, step_size)
        stumps.append((feature_index, threshold, step_size))
    return Booster(*(torch.cat(column) for column in zip(*stumps, strict=True))), margins


def predict_margins(
    booster: Booster, features: Tensor, initial_margins: Tensor, neighbors: Tensor | None = None
) -> Tensor:
    """Algorithm 2.

    Args:
        booster: The trained classifier.
        features: uint8 [F, N].
        initial_margins: float32 [N].
        neighbors: Integer [D, N]. None is only for a booster without spatial learners, whose stumps then vote at once.

    Returns:
        The instances' margins, float32 [N].
    """
    if neighbors is None:
        votes = (features[booster.feature_indices] > booster.thresholds[:, None]) * 2.0 - 1
        return initial_margins + booster.step_sizes @ votes
    margins = initial_margins.clone()
    for feature_index, threshold, step_size in zip(
        booster.feature_indices.tolist(), booster.thresholds.tolist(), booster.step_sizes.tolist(), strict=True
    ):
        spatial_index = feature_index - len(features)
        if spatial_index < 0:
            values = features[feature_index]
        else:
            values = compute_neighbor_features(margins, neighbors)[spatial_index]
        margins.add_((values > threshold).float().mul_(2).sub_(1), alpha=step_size)
    return margins
