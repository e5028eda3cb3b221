"""The data terms of Eq. 1 that every round refits. Each gives one value for each superpixel, as float32 [T, S]."""

from dataclasses import dataclass

import torch
from torch import Tensor

from coseg_torch.features.patch_features import SuperpixelDescriptors
from coseg_torch.segmentation.appearance import compute_color_log_ratio, fit_color_mixtures, fit_logistic
from coseg_torch.segmentation.superpixel_graph import SuperpixelGraph
from coseg_torch.utils.tensor_ops import gather_per_frame, sample_indices


@dataclass(frozen=True)
class DataTermConfig:
    sample_count: int = 1200
    """Foreground samples for the appearance model. The background has twice as many."""
    adjacent_background_fraction: float = 0.4
    """The fraction of background samples that are adjacent to the object, where errors occur."""
    descriptor_ridge: float = 4e-3
    max_color_logit: float = 5.0
    color_smoothing: float = 0.02
    """Additive smoothing of the local color likelihoods, which bounds their ratio."""
    object_motion_quantile: float = 0.3
    """An object's motion is this quantile of its superpixels' motion."""
    static_motion_ratio: float = 2.0
    """A superpixel is penalized if it moves this many times less than the object."""


DATA_TERM_CONFIG = DataTermConfig()


def sample_appearance_nodes(
    graph: SuperpixelGraph, foreground: Tensor, background: Tensor, generator: torch.Generator
) -> Tensor:
    """Sample node indices [3, sample_count]: one row from `foreground` and two from `background`, each bool [T, S]."""
    config, size = DATA_TERM_CONFIG, graph.superpixels.area.sqrt()
    # The square root keeps frames with a large object from dominating.
    foreground_weights = foreground * size / ((foreground * size).sum(1, keepdim=True) + 1).sqrt()
    uniform, adjacent = background * size, background * size * graph.dilate_mask(foreground > 0)
    fraction = config.adjacent_background_fraction
    background_weights = (1 - fraction) * uniform / (uniform.sum() + 1) + fraction * adjacent / (adjacent.sum() + 1)
    foreground_nodes = sample_indices(foreground_weights.flatten(), config.sample_count, generator)
    background_nodes = sample_indices(background_weights.flatten(), 2 * config.sample_count, generator)
    return torch.cat([foreground_nodes, background_nodes]).view(3, -1)


def compute_color_logits(colors: Tensor, samples: Tensor) -> Tensor:
    """Eq. 11: the log-likelihood ratio of `colors` [T, S, 3] under mixtures fitted to the nodes `samples` [3, n]."""
    mixtures, limit = fit_color_mixtures(colors.flatten(0, 1)[samples[:2]]), DATA_TERM_CONFIG.max_color_logit
    return compute_color_log_ratio(mixtures, colors).clamp(-limit, limit)


def compute_descriptor_logits(descriptors: SuperpixelDescriptors, projected: Tensor, samples: Tensor) -> Tensor:
    """Fit a logistic regression to the nodes `samples` [3, n] on `projected` patch descriptors [N, F], and apply it."""
    targets = (torch.arange(samples.numel(), device=samples.device) < samples.shape[1]).float()
    features = descriptors.interpolate_patches(projected, samples.flatten())
    coefficients = fit_logistic(features, targets, DATA_TERM_CONFIG.descriptor_ridge)
    return descriptors.interpolate_patches(projected @ coefficients[:-1, None])[..., 0] + coefficients[-1]


def compute_local_color_logits(graph: SuperpixelGraph, logits: Tensor) -> Tensor:
    """Compute the log-likelihood ratio of each superpixel's color in its surround, as `logits` [T, S] classify that."""
    probability = gather_per_frame(logits.sigmoid().clamp(1e-4, 1 - 1e-4), graph.surround)
    affinity, smoothing = graph.color_affinity, DATA_TERM_CONFIG.color_smoothing
    foreground, foreground_count = (affinity * probability).sum(2), probability.sum(2)
    background = (affinity.sum(2) - foreground).relu() / (probability.shape[2] - foreground_count)
    return ((foreground / foreground_count + smoothing) / (background + smoothing)).log()


def compute_static_penalty(motion: Tensor, foreground: Tensor) -> Tensor:
    """Compute how far `motion` [T, S] falls short of the `foreground`'s, in [0, 1]. 0 if much of that is static."""
    config, foreground_motion = DATA_TERM_CONFIG, torch.where(foreground, motion, torch.nan)
    object_motion = foreground_motion.nanquantile(config.object_motion_quantile, 1, keepdim=True).nan_to_num()
    return (object_motion - config.static_motion_ratio * motion).relu()
