"""Context sampling, Noisy-OR and Algorithm 1 in plain vectorized NumPy: the tests' reference and a speed baseline."""

import numpy as np

from coseg_torch.classification.mil_boost import BIN_COUNT, BOOSTING_CONFIG


def build_sampling_structure(labels: np.ndarray, centroids: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    frame_count, height, width = labels.shape
    points = (centroids + 0.5).astype(int)[:, :, None] + offsets
    x, y = points[..., 0].clip(0, width - 1), points[..., 1].clip(0, height - 1)
    return labels[np.arange(frame_count)[:, None, None], y, x]


def compute_context_features(probability: np.ndarray, structure: np.ndarray, temporal: np.ndarray) -> np.ndarray:
    quantized = (probability * 255).round().astype(np.uint8)
    samples = quantized[np.arange(len(quantized))[:, None, None], structure].reshape(quantized.size, -1)
    return np.concatenate([samples[temporal[0]], samples, samples[temporal[1]]], 1)


def compute_log_likelihood(margins: np.ndarray, positive: np.ndarray) -> np.ndarray:
    total = np.logaddexp(0, margins).sum(-1)
    return np.where(positive, np.log(-np.expm1(-total)), -total).sum(-1)


def compute_instance_weights(margins: np.ndarray, positive: np.ndarray) -> np.ndarray:
    total = np.logaddexp(0, margins).sum(-1)
    return np.where(positive, 1 / np.expm1(total), -1)[:, None] / (1 + np.exp(-margins))


def train_booster(
    features: np.ndarray,
    initial_margins: np.ndarray,
    neighbors: np.ndarray,
    bags: np.ndarray,
    positive: np.ndarray,
    learners: int,
) -> np.ndarray:
    """Return the margins [N] after Algorithm 1. The arguments are those of `mil_boost.train_booster`."""
    margins, max_margin = initial_margins, BOOSTING_CONFIG.max_neighbor_margin
    steps = np.array([0, *BOOSTING_CONFIG.max_step_size * np.logspace(-5.5, 0, 12, base=2)], np.float32)
    members, rows = bags.ravel(), len(features) + 2
    sampled, starts = features[:, members], np.arange(rows)[:, None] * BIN_COUNT
    for _ in range(learners):
        neighbor_margins = margins[neighbors]
        spatial = (np.stack([neighbor_margins.mean(0), neighbor_margins.max(0)]) + max_margin) * (
            BIN_COUNT / (2 * max_margin)
        )
        spatial = spatial.clip(0, BIN_COUNT - 1).astype(np.uint8)
        bins = np.concatenate([sampled, spatial[:, members]]) + starts
        weights = np.tile(compute_instance_weights(margins[bags], positive).ravel(), rows)
        cumulative_weights = np.bincount(bins.ravel(), weights, rows * BIN_COUNT).reshape(rows, BIN_COUNT).cumsum(1)
        gains = cumulative_weights[:, -1:] - 2 * cumulative_weights
        feature, first = np.unravel_index(np.abs(gains).argmax(), gains.shape)
        ties = np.flatnonzero(gains[feature] == gains[feature, first])
        values = features[feature] if feature < len(features) else spatial[feature - len(features)]
        sign = np.float32(np.sign(gains[feature, first]))
        votes = np.where(values > ties[(len(ties) - 1) // 2], sign, -sign)
        likelihoods = compute_log_likelihood(margins[bags] + steps[:, None, None] * votes[bags], positive)
        margins = margins + steps[likelihoods.argmax()] * votes
    return margins
