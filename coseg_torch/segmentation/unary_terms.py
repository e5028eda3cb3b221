"""The data terms that are constant over the rounds: from class scores, or from saliency if no label selects an object.

A normalized score is about 0 on a frame's background and 1 at the peak of its object.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from coseg_torch.classification.frame_labels import LabelsByFrame
from coseg_torch.features.boundary_saliency import BoundaryCues
from coseg_torch.features.patch_features import SuperpixelDescriptors
from coseg_torch.features.saliency import (
    compute_attention_saliency,
    compute_boundary_saliency,
    compute_interior_score,
    compute_motion_saliency,
)
from coseg_torch.segmentation.label_constraints import apply_label_constraints
from coseg_torch.segmentation.superpixel_graph import SuperpixelGraph
from coseg_torch.utils.tensor_ops import linear_ramp, topk_mean, weighted_mean


@dataclass(frozen=True)
class CategoryTermsConfig:
    """Thresholds and ramps are on normalized scores."""

    logit_scale: float = 11.0
    """Logits per unit of normalized score, centered on 0.5. Higher values trust the category over the appearance."""
    peak_superpixel_count: int = 8
    """A frame's peak is the mean class score of this many superpixels."""
    min_peak_ratio: float = 0.85
    """The lower bound of a frame's peak, relative to the mean peak of its shot."""
    min_peak_score: float = 0.3
    foreground_threshold: float = 0.75
    background_threshold: float = 0.38
    """They select the first round's training regions. A wider gap gives fewer samples and fewer errors."""
    min_candidate_score: float = 0.45
    """Later rounds train the foreground model only on superpixels above this."""
    motion_weight: float = 0.3
    """Normalized score per unit of motion saliency above the baseline."""
    max_motion_baseline: float = 0.3
    """The baseline is the object's mean motion saliency, up to this."""
    motion_ramp: tuple[float, float] = (0.1, 0.55)
    """The scores between which motion goes from no effect to full effect."""
    max_saliency_weight: float = 0.6
    agreement_ramp: tuple[float, float] = (0.25, 0.5)
    """The IoUs of saliency and category over a shot between which saliency goes from no weight to full weight."""
    uncertainty_rise: tuple[float, float] = (0, 0.15)
    uncertainty_fall: tuple[float, float] = (0.65, 0.85)
    """Saliency acts only on scores between these two ramps, so that a static second instance is kept."""


@dataclass(frozen=True)
class SaliencyTermsConfig:
    """Thresholds are on saliency, and select regions as in `CategoryTermsConfig`."""

    logit_scale: float = 0.7
    logit_bias: float = 0.3
    saliency_range: tuple[float, float] = (0.03, 0.9)
    """Saliency is clamped to this range before it is converted to logits."""
    category_weight: float = 1.5
    """Logits per unit of normalized score of the category, which was trained on the saliency."""
    foreground_threshold: float = 0.5
    moving_foreground_threshold: float = 0.25
    """The threshold for a superpixel that moves and differs from the frame's border."""
    background_threshold: float = 0.15
    min_candidate_score: float = 0.4
    static_support: float = 0.2
    """Added to the motion in `UnaryTerms.component_support`, so that a static component has some."""


@dataclass(frozen=True)
class BoundaryTermsConfig:
    """As `SaliencyTermsConfig`, for boundary saliency. That is sharper, and comes with weaker descriptors."""

    logit_scale: float = 2.0
    neutral_saliency: float = 0.27
    saliency_offset: float = 0.03
    """The logit is `logit_scale` · log((saliency + `saliency_offset`) / `neutral_saliency`)."""
    category_weight: float = 1.5
    foreground_threshold: float = 0.45
    background_threshold: float = 0.15
    min_candidate_score: float = 0.2
    max_background_candidate_score: float = 0.6
    """Later rounds train the background model only on superpixels below this."""
    peak_superpixel_count: int = 16


@dataclass(frozen=True)
class KeyframeTermsConfig:
    vote_weight: float = 6.0
    """Logits per unit of the warped keyframe masks' vote."""
    score_weight: float = 4.0
    """Logits per unit of normalized score, centered on 0.5."""
    min_training_vote: float = 0.7
    """The appearance model trains on the superpixels whose vote has this magnitude."""


KEYFRAME_TERMS_CONFIG = KeyframeTermsConfig()
CATEGORY_TERMS_CONFIG = CategoryTermsConfig()
SALIENCY_TERMS_CONFIG = SaliencyTermsConfig()
BOUNDARY_TERMS_CONFIG = BoundaryTermsConfig()


@dataclass(frozen=True)
class UnaryTerms:
    """The input of the rounds. Every tensor is [T, S]."""

    normalized_scores: Tensor
    logits: Tensor
    """The sum of the constant data terms."""
    foreground: Tensor
    background: Tensor
    """bool: the first round's training regions, with an uncertain margin between them."""
    foreground_candidates: Tensor
    background_candidates: Tensor
    """bool: later rounds train only on these parts of the previous cut, so that its errors are not reinforced."""
    component_support: Tensor | None = None
    """Set if only the most salient object is requested: the values by which connected components are ranked."""
    class_scores: Tensor | None = None


def _average_over_shots(graph: SuperpixelGraph, values: Tensor) -> Tensor:
    """Average `values` [T, 1] over each frame's shot."""
    same_shot = (graph.clip.shot_ids[:, None] == graph.clip.shot_ids).float()
    return same_shot @ values / same_shot.sum(1, keepdim=True)


def _compute_peak_scores(class_scores: Tensor) -> Tensor:
    return topk_mean(class_scores, CATEGORY_TERMS_CONFIG.peak_superpixel_count)


def normalize_class_scores(graph: SuperpixelGraph, class_scores: Tensor) -> Tensor:
    """Eq. 4: divide `class_scores` [T, S] by their frame's peak, so that a hard frame is segmented as fully as any.

    Motion adjusts the scores near the object, but cannot select another one.
    """
    config, peaks, motion = CATEGORY_TERMS_CONFIG, _compute_peak_scores(class_scores), graph.motion_saliency
    peaks = torch.maximum(peaks, config.min_peak_ratio * _average_over_shots(graph, peaks))
    scores = class_scores / peaks.clamp(min=config.min_peak_score)
    object_motion = weighted_mean(motion, (scores > 0.5) * graph.superpixels.area, 1, keepdim=True)
    baseline = object_motion.clamp(max=config.max_motion_baseline)
    return scores + config.motion_weight * (motion - baseline) * linear_ramp(scores, *config.motion_ramp)


def _compute_saliency(
    graph: SuperpixelGraph, descriptors: SuperpixelDescriptors, interior_score: Tensor, gate: Tensor | float = 1.0
) -> Tensor:
    """Sec. 3.1: the initial probability maps [T, S], from the clip's boundary cues if it has them, else attention."""
    if graph.clip.boundaries is None:
        return compute_attention_saliency(graph.clip, descriptors, interior_score, gate)
    saliency = compute_boundary_saliency(graph.clip, graph.clip.boundaries, descriptors, interior_score) * gate
    saliency = (saliency * graph.smooth_by_color(graph.smooth_by_color(saliency))).sqrt()
    return (saliency / (topk_mean(saliency, BOUNDARY_TERMS_CONFIG.peak_superpixel_count) + 1e-6)).clamp(max=1)


def _blend_with_saliency(graph: SuperpixelGraph, descriptors: SuperpixelDescriptors, scores: Tensor) -> Tensor:
    """Move uncertain normalized `scores` toward the saliency, in shots where the category is the salient object."""
    config, area, threshold = CATEGORY_TERMS_CONFIG, graph.superpixels.area, SALIENCY_TERMS_CONFIG.min_candidate_score
    saliency = graph.smooth_temporally(_compute_saliency(graph, descriptors, torch.ones_like(scores)))
    category_mask, salient_mask = scores > 0.5, saliency > threshold
    intersection, union = (
        _average_over_shots(graph, (mask * area).sum(1, keepdim=True))
        for mask in (category_mask & salient_mask, category_mask | salient_mask)
    )
    agreement = linear_ramp(intersection / (union + 1), *config.agreement_ramp)
    uncertainty = linear_ramp(scores, *config.uncertainty_rise) * (1 - linear_ramp(scores, *config.uncertainty_fall))
    return scores.lerp(saliency / (2 * threshold), config.max_saliency_weight * agreement * uncertainty)


def build_category_terms(
    graph: SuperpixelGraph,
    descriptors: SuperpixelDescriptors,
    class_scores: Tensor,
    frame_labels: LabelsByFrame,
    seed: int,
) -> UnaryTerms:
    """Build the unary terms from a category's `class_scores`, float32 [T, S], and its labels."""
    config = CATEGORY_TERMS_CONFIG
    scores = _blend_with_saliency(graph, descriptors, normalize_class_scores(graph, class_scores))
    scores, label_logits = apply_label_constraints(scores, graph, descriptors, frame_labels, seed)
    # At least half of the object trains the appearance model, not only its few most discriminative parts.
    median_score = torch.where(scores > 0.5, scores, torch.nan).nanmedian(1, keepdim=True).values
    return UnaryTerms(
        normalized_scores=scores,
        logits=config.logit_scale * (scores - 0.5) + label_logits,
        foreground=scores >= median_score.nan_to_num(1).clamp(max=config.foreground_threshold),
        background=scores < config.background_threshold,
        foreground_candidates=scores > config.min_candidate_score,
        background_candidates=scores < config.foreground_threshold,
    )


def build_keyframe_terms(votes: Tensor, scores: Tensor) -> UnaryTerms:
    """Build the unary terms from the warped keyframe masks' `votes` in [-1, 1] and normalized `scores`, each [T, S]."""
    config = KEYFRAME_TERMS_CONFIG
    foreground, background = votes > config.min_training_vote, votes < -config.min_training_vote
    logits = config.vote_weight * votes + config.score_weight * (scores - 0.5)
    return UnaryTerms((votes + 1) / 2, logits, foreground, background, ~background, ~foreground)


def build_boundary_terms(
    cues: BoundaryCues, saliency: Tensor, category_scores: Tensor, label_logits: Tensor | float
) -> UnaryTerms:
    """Build the unary terms from boundary saliency.

    Args:
        cues: The clip's boundary cues.
        saliency: float32 [T, S] in [0, 1].
        category_scores: The category's normalized scores, float32 [T, S]; 0.5 is neutral.
        label_logits: The logits that enforce labels, float32 [T, S], or 0.0.
    """
    config = BOUNDARY_TERMS_CONFIG
    saliency_logits = config.logit_scale * ((saliency + config.saliency_offset) / config.neutral_saliency).log()
    return UnaryTerms(
        normalized_scores=saliency,
        logits=saliency_logits + config.category_weight * (category_scores - 0.5) + label_logits,
        foreground=saliency > config.foreground_threshold,
        background=saliency < config.background_threshold,
        foreground_candidates=saliency > config.min_candidate_score,
        background_candidates=saliency < config.max_background_candidate_score,
        component_support=saliency * (cues.motion_saliency + SALIENCY_TERMS_CONFIG.static_support),
    )


def build_saliency_terms(
    graph: SuperpixelGraph,
    descriptors: SuperpixelDescriptors,
    class_scores: Tensor | None,
    gate_by_category: bool,
    frame_labels: LabelsByFrame,
    seed: int,
) -> UnaryTerms:
    """Build the unary terms from saliency.

    Objectness misses an object's untextured parts. Superpixels that differ from the frame's border therefore do not
    start as background, and start as foreground if they also move.

    Args:
        graph: The superpixels of T frames, S to a frame.
        descriptors: Their descriptors.
        class_scores: Scores of a category that was trained on the saliency, float32 [T, S], or None.
        gate_by_category: Whether to suppress saliency where `class_scores` are low.
        frame_labels: The category's labels.
        seed: The random seed for propagating the labels.
    """
    config, motion = SALIENCY_TERMS_CONFIG, compute_motion_saliency(graph.clip)
    interior_score = compute_interior_score(graph.superpixels, descriptors)
    if class_scores is None:
        category_scores = torch.full_like(interior_score, 0.5)
    else:
        peaks = _compute_peak_scores(class_scores)
        category_scores = class_scores / peaks.clamp(min=CATEGORY_TERMS_CONFIG.min_peak_score)
    gate = linear_ramp(category_scores, 0, CATEGORY_TERMS_CONFIG.background_threshold) if gate_by_category else 1.0
    saliency = _compute_saliency(graph, descriptors, interior_score, gate)
    saliency, label_logits = apply_label_constraints(saliency, graph, descriptors, frame_labels, seed)
    saliency, interior_score = saliency.clamp(0, 1), interior_score * gate
    if graph.clip.boundaries:
        return build_boundary_terms(graph.clip.boundaries, saliency, category_scores, label_logits)
    smoothed = graph.smooth_temporally(saliency)
    saliency_logits = config.logit_scale * smoothed.clamp(*config.saliency_range).logit() + config.logit_bias
    is_moving = (saliency > config.moving_foreground_threshold) & (
        interior_score * motion > config.foreground_threshold
    )
    return UnaryTerms(
        normalized_scores=saliency,
        logits=saliency_logits + config.category_weight * (category_scores - 0.5) + label_logits,
        foreground=(saliency > config.foreground_threshold) | is_moving,
        background=(saliency < config.background_threshold) & (interior_score < config.min_candidate_score),
        foreground_candidates=smoothed >= config.min_candidate_score,
        background_candidates=interior_score * graph.motion_saliency <= 2 * config.background_threshold,
        component_support=graph.smooth_temporally(saliency * (motion + config.static_support)),
    )
