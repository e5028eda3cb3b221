"""Appearance models of foreground and background: color mixtures and logistic regression on descriptors."""

import torch
import torch.nn.functional as F
from torch import Tensor


def _compute_moments(colors: Tensor) -> Tensor:
    """Concatenate 1, x and x xᵀ of `colors` [..., 3] into [..., 13]."""
    outer_products = (colors[..., None] * colors[..., None, :]).flatten(-2)
    return torch.cat([torch.ones_like(colors[..., :1]), colors, outer_products], -1)


def fit_color_mixtures(samples: Tensor, component_count: int = 8, iterations: int = 6) -> Tensor:
    """Fit a batch of Gaussian mixtures by expectation-maximization.

    Args:
        samples: CIELAB colors, float32 [B, n, 3], in random order: the first ones initialize the components.
        component_count: Gaussians in each mixture.
        iterations: EM iterations.

    Returns:
        Coefficients, float32 [B, 13, component_count], from a color's moments to each component's log joint density.
    """
    moments = _compute_moments(samples)
    responsibilities = (-torch.cdist(samples, samples[:, :component_count])).softmax(2)
    for _ in range(iterations):
        sums = responsibilities.mT @ moments
        mass = sums[..., :1] + 1e-3
        mean, second_moment = (sums[..., 1:] / mass).split([3, 9], 2)
        covariance = second_moment.unflatten(2, (3, 3)) - mean[..., None] * mean[..., None, :]
        covariance = covariance + 4 * torch.eye(3, device=samples.device)
        precision = torch.linalg.inv_ex(covariance)[0]
        linear = (precision @ mean[..., None])[..., 0]
        constant = (mass / samples.shape[1]).log() - (covariance.logdet()[..., None] + (linear * mean).sum(2, True)) / 2
        coefficients = torch.cat([constant, linear, -precision.flatten(2) / 2], 2).mT
        responsibilities = (moments @ coefficients).softmax(2)
    return coefficients


def compute_color_log_ratio(mixtures: Tensor, colors: Tensor) -> Tensor:
    """Eq. 11: the log-likelihood ratio of foreground to background.

    Args:
        mixtures: The foreground and background mixtures from `fit_color_mixtures`, float32 [2, 13, component_count].
        colors: CIELAB, float32 [..., 3].

    Returns:
        The log ratio of each color, float32 [...].
    """
    log_joint = (mixtures.mT @ _compute_moments(colors).flatten(0, -2).T).clamp(min=-30)
    log_density = log_joint.exp().sum(1).log()
    return (log_density[0] - log_density[1]).view(colors.shape[:-1])


def compute_color_affinity(differences: list[Tensor], bandwidth: float) -> Tensor:
    """Compute exp(-(distance / `bandwidth`)²) from the `differences` in three color channels, overwriting them."""
    first, second, third = (difference.square_() for difference in differences)
    return first.add_(second).add_(third).mul_(-1 / bandwidth**2).clamp_(min=-20).exp_()


def compute_principal_axes(points: Tensor, count: int) -> Tensor:
    """Compute the `count` leading principal axes [C, count] from a sample of the unit vectors `points` [N, C]."""
    covariance = torch.cov(points[:: len(points) // 3000 + 1].T).double()
    covariance.diagonal().add_(1e-3)  # the solver fails on the near-zero eigenvalues of uniform frames
    return torch.linalg.eigh(covariance).eigenvectors[:, -count:].float()


def fit_logistic(
    features: Tensor, targets: Tensor, ridge: float, weights: Tensor | None = None, steps: int = 4
) -> Tensor:
    """Fit a logistic regression by Newton's method.

    Args:
        features: Floating point [n, F].
        targets: [n] in [0, 1].
        ridge: The loss is the weighted mean log loss plus `ridge` / 2 times the squared coefficients.
        weights: Non-negative sample weights [n]; uniform by default.
        steps: Newton iterations.

    Returns:
        Coefficients [F + 1], with the bias last.
    """
    design = F.pad(features, (0, 1), value=1.0)
    weights = torch.ones_like(targets) if weights is None else weights
    weights = weights / weights.sum()
    penalty = F.pad(torch.full_like(features[0], ridge), (0, 1), value=1e-6)
    coefficients = torch.zeros_like(penalty)
    for _ in range(steps):
        probability = (design @ coefficients).sigmoid()
        hessian = (design.T * (weights * (probability * (1 - probability) + 1e-4))) @ design + penalty.diag()
        gradient = design.T @ (weights * (targets - probability)) - penalty * coefficients
        coefficients = coefficients + torch.linalg.solve_ex(hessian, gradient)[0]
    return coefficients
