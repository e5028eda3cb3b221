"""Auto-context (Sec. 3.1 and 4): one classifier for each round, trained across videos on the previous round."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from coseg_torch.classification.mil_boost import BIN_COUNT, Booster, train_booster
from coseg_torch.classification.noisy_or import BAG_SIZE, NEUTRAL_MARGIN
from coseg_torch.features.clip import concatenate_fields
from coseg_torch.segmentation.energy import CutResult, Energy
from coseg_torch.utils.tensor_ops import sample_indices


@dataclass(frozen=True)
class CascadeConfig:
    foreground_bag_count: int = 800
    background_bag_count: int = 640
    adjacent_bag_count: int = 480
    """Further negative bags, from the background adjacent to the object."""
    learner_fraction: float = 0.5
    """Of `LoopSettings.learners`."""


CASCADE_CONFIG = CascadeConfig()


def _sample_bags(
    energies: Sequence[Energy], results: Sequence[CutResult], generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Eq. 3 and 7 with small bags: node indices [B, BAG_SIZE] into the concatenated clips, and bag labels [B]."""
    config, clip_weights = CASCADE_CONFIG, []
    for energy, result in zip(energies, results, strict=True):
        foreground, background = energy.select_training_regions(result)
        adjacent = background & energy.graph.dilate_mask(foreground)
        weights = torch.stack([foreground, background, adjacent]) * energy.graph.superpixels.area.sqrt()
        clip_weights.append((weights / (weights.sum(2, keepdim=True) + 1)).flatten(1))
    bag_counts = config.foreground_bag_count, config.background_bag_count, config.adjacent_bag_count
    rows = zip(torch.cat(clip_weights, 1), bag_counts, strict=True)
    bags = torch.cat([sample_indices(row, count * BAG_SIZE, generator) for row, count in rows]).view(-1, BAG_SIZE)
    return bags, torch.arange(len(bags), device=bags.device) < config.foreground_bag_count


def _calibrate_layer(layer: Booster, margins: Tensor, masks: Tensor) -> Booster:
    """Append a constant stump to `layer`, so that its `margins` [N] select as many nodes as `masks` [N] contain.

    One positive instance satisfies a Noisy-OR bag, so each round would otherwise erode the masks.
    """
    rank = masks.sum(0, keepdim=True).clamp(max=len(margins) - 1)
    decision_margin = margins.sort(descending=True).values.gather(0, rank)
    max_threshold = torch.full_like(layer.thresholds[:1], BIN_COUNT - 1)  # never exceeded, so the vote is always -1
    bias_stump = Booster(torch.zeros_like(max_threshold), max_threshold, decision_margin - NEUTRAL_MARGIN)
    return concatenate_fields([layer, bias_stump])


def train_cascade(energies: Sequence[Energy], seed: int) -> tuple[Booster, ...]:
    """Alternate between graph cuts and Spatial-MILBoosting.

    Args:
        energies: One category's energies on one or more clips, all with the same settings.
        seed: The random seed for sampling bags.

    Returns:
        One classifier for each round after the first, whose maps are the first to contain an object's whole shape.
    """
    settings, generator = energies[0].settings, torch.Generator().manual_seed(seed)
    node_offsets = accumulate((energy.unary_terms.logits.numel() for energy in energies), initial=0)
    neighbors = None
    if settings.spatial_learners:
        neighbors = torch.cat(
            [e.graph.neighbors + offset for e, offset in zip(energies, node_offsets, strict=False)], 1
        )
    learner_count = math.ceil(CASCADE_CONFIG.learner_fraction * settings.learners)
    layers: list[Booster] = []
    previous: Sequence[CutResult | None] = [None] * len(energies)
    for _ in range(settings.rounds - 1):
        results = [energy.run_round(result, *layers[-1:]) for energy, result in zip(energies, previous, strict=True)]
        contexts = [energy.compute_context(result) for energy, result in zip(energies, results, strict=True)]
        features = torch.cat(contexts).T.contiguous()
        initial_margins = torch.full_like(features[0], NEUTRAL_MARGIN, dtype=torch.float32)
        bags, is_positive = _sample_bags(energies, results, generator)
        layer, margins = train_booster(features, initial_margins, neighbors, bags, is_positive, learner_count)
        layers.append(_calibrate_layer(layer, margins, torch.cat([result.mask.flatten() for result in results])))
        previous = results
    return tuple(layers)
