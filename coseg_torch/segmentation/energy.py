"""The energy of Eq. 1, minimized in rounds that alternate between appearance fitting and a graph cut."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from coseg_torch.classification.mil_boost import Booster
from coseg_torch.features.patch_features import SuperpixelDescriptors
from coseg_torch.features.superpixels import CELL_SIZE
from coseg_torch.segmentation import data_terms
from coseg_torch.segmentation.appearance import compute_principal_axes
from coseg_torch.segmentation.auto_context import build_temporal_edges, compute_context_features, compute_context_logits
from coseg_torch.segmentation.graph_cut import Edges, label_components, solve_min_cut
from coseg_torch.segmentation.superpixel_graph import SuperpixelGraph
from coseg_torch.segmentation.unary_terms import UnaryTerms
from coseg_torch.settings import LoopSettings


@dataclass(frozen=True)
class EnergyConfig:
    """Weights multiply each term's logits. `UnaryTerms.logits` have weight 1."""

    descriptor_weight: float = 1.1
    color_weight: float = 0.6
    """Color follows edges better than descriptors do, but leaks into regions of the object's color."""
    local_color_weight: float = 0.8
    context_weight: float = 0.7
    static_weight: float = 3.0
    """With saliency: the penalty on moving less than the object, as a static distractor or a reflection does."""
    spatial_weight: float = 3.5
    temporal_weight: float = 2.0
    """Eq. 12 and 13. Higher weights give smoother masks, and lose thin parts."""
    descriptor_dimensions: int = 64
    """The principal components that the appearance model uses."""
    min_component_ratio: float = 0.01
    """A connected component with less than this fraction of the largest one's area is removed."""
    min_support_ratio: float = 0.4
    """With saliency: likewise for a component's mean `UnaryTerms.component_support`."""
    support_half_area: int = 4 * CELL_SIZE**2
    """The area in pixels at which a component's support counts half."""
    fallback_logit_range: float = 2.0
    """The fallback mask of an empty frame holds the superpixels within this of the highest logit."""


ENERGY_CONFIG = EnergyConfig()
_EMPTY_SUPERPIXEL_LOGIT = -50.0


@dataclass(frozen=True)
class CutResult:
    """The result of one round."""

    logits: Tensor
    """float32 [T, S]: the sum of the data terms, in favor of the foreground."""
    mask: Tensor
    """bool [T, S]."""


class Energy:
    """The energy of one category on T frames, in all of which it is present.

    Args:
        graph: The frames' superpixels, S to a frame.
        descriptors: Their descriptors.
        unary_terms: The data terms that are constant over the rounds.
        requires_mask: bool [T]: frames whose mask must not be empty.
        settings: The number of rounds, and which terms are used.
        seed: The random seed for sampling superpixels.
    """

    def __init__(
        self,
        graph: SuperpixelGraph,
        descriptors: SuperpixelDescriptors,
        unary_terms: UnaryTerms,
        requires_mask: Tensor,
        settings: LoopSettings,
        seed: int,
    ) -> None:
        self.graph, self.descriptors, self.unary_terms = graph, descriptors, unary_terms
        self.requires_mask, self.settings, self.seed = requires_mask, settings, seed
        axes = compute_principal_axes(descriptors.patches, ENERGY_CONFIG.descriptor_dimensions)
        self._projected_patches = descriptors.patches @ axes

    def select_training_regions(self, previous: CutResult | None) -> tuple[Tensor, Tensor]:
        """Select the foreground and background, each bool [T, S], that the round after `previous` trains on."""
        terms = self.unary_terms
        if previous is None:
            return terms.foreground, terms.background
        return previous.mask & terms.foreground_candidates, ~previous.mask & terms.background_candidates

    def compute_context(self, previous: CutResult | None) -> Tensor:
        """Apply Eq. 2 to the probabilities of `previous`, or to the normalized scores in the first round."""
        if previous is None:
            probability = self.unary_terms.normalized_scores.clamp(0, 1)
        else:
            probability = (previous.logits / 2).sigmoid()
        return compute_context_features(probability, self.graph.sampling_structure, self.graph.temporal_neighbors)

    def build_terms(self, previous: CutResult | None, layer: Booster | None) -> tuple[Tensor, Edges]:
        """Eq. 1: the summed data terms, as logits [T, S], and the consistency terms of the round after `previous`."""
        config, graph, logits = ENERGY_CONFIG, self.graph, self.unary_terms.logits
        edges = graph.spatial_edges * config.spatial_weight
        if layer or self.settings.temporal_edges:
            context = self.compute_context(previous)
            if layer:
                context_logits = compute_context_logits(layer, context, graph.neighbors).view_as(logits)
                logits = logits + config.context_weight * context_logits
            if self.settings.temporal_edges:
                edges += build_temporal_edges(context, graph.temporal_neighbors) * config.temporal_weight
        foreground, background = self.select_training_regions(previous)
        logits = logits + self._compute_appearance_logits(foreground, background)
        logits = logits + config.local_color_weight * data_terms.compute_local_color_logits(graph, logits)
        if self.unary_terms.component_support is not None:
            static_penalty = data_terms.compute_static_penalty(graph.motion_saliency, foreground)
            logits = logits - config.static_weight * static_penalty
        return logits.masked_fill(graph.superpixels.area == 0, _EMPTY_SUPERPIXEL_LOGIT), edges

    def run_round(self, previous: CutResult | None, layer: Booster | None = None) -> CutResult:
        """Refit the appearance model to `previous` (None in the first round) and minimize Eq. 1.

        `layer` is the round's auto-context classifier, if any.
        """
        (logits, edges), area = self.build_terms(previous, layer), self.graph.superpixels.area
        mask = solve_min_cut(logits * area / CELL_SIZE**2, edges) & (area > 0)
        return CutResult(logits, self._fill_empty_frames(self._filter_components(mask), logits))

    def run_rounds(self, layers: Sequence[Booster] = ()) -> list[CutResult]:
        """Sec. 4: return the result of each round. Rounds after the first use the auto-context `layers`, if any."""
        results = [self.run_round(None)]
        for index in range(self.settings.rounds - 1):
            layer = layers[min(index, len(layers) - 1)] if layers and self.settings.context else None
            results.append(self.run_round(results[-1], layer))
        return results

    def _compute_appearance_logits(self, foreground: Tensor, background: Tensor) -> Tensor:
        """Fit and apply the color and descriptor models. The logits are 0 if either region is empty."""
        config, generator = ENERGY_CONFIG, torch.Generator().manual_seed(self.seed)
        samples = data_terms.sample_appearance_nodes(self.graph, foreground, background, generator)
        color_logits = data_terms.compute_color_logits(self.graph.superpixels.color, samples)
        descriptor_logits = data_terms.compute_descriptor_logits(self.descriptors, self._projected_patches, samples)
        logits = config.color_weight * color_logits + config.descriptor_weight * descriptor_logits
        return logits * (foreground.any() & background.any())

    def _filter_components(self, mask: Tensor) -> Tensor:
        """Remove the connected components that are small, or have little support relative to the frame's best."""
        config, support = ENERGY_CONFIG, self.unary_terms.component_support
        area, component_ids = mask * self.graph.superpixels.area, label_components(mask, self.graph.spatial_edges)
        component_area = torch.zeros_like(area).scatter_add_(1, component_ids, area)
        keep = component_area > config.min_component_ratio * component_area.amax(1, keepdim=True)
        if support is not None:
            total_support = torch.zeros_like(area).scatter_add_(1, component_ids, area * support)
            mean_support = total_support / (component_area + config.support_half_area)
            keep &= mean_support >= config.min_support_ratio * mean_support.amax(1, keepdim=True)
        return mask & keep.gather(1, component_ids)

    def _fill_empty_frames(self, mask: Tensor, logits: Tensor) -> Tensor:
        """Give an empty frame the region around its highest logit, if that is positive or the frame requires a mask."""
        max_logit, max_index = logits.max(1, keepdim=True)
        near_maximum = self.graph.dilate_mask(torch.zeros_like(mask).scatter_(1, max_index, True))
        fallback = near_maximum & (logits >= max_logit - ENERGY_CONFIG.fallback_logit_range)
        return mask | (fallback & (self.requires_mask[:, None] | (max_logit > 0)) & ~mask.any(1, keepdim=True))
