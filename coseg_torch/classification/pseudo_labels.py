"""Patch-level pseudo-labels from frame labels: the regions that present frames share and absent frames lack."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from coseg_torch.classification.frame_labels import FrameLabel
from coseg_torch.classification.whitening import FeatureWhitener
from coseg_torch.features.patch_features import PatchFeatureMap
from coseg_torch.utils.iteration import interleave_round_robin
from coseg_torch.utils.tensor_ops import linear_ramp, topk_mean


@dataclass(frozen=True)
class PseudoLabelConfig:
    """Weights are relative to a cosine similarity."""

    affinity_sharpness: float = 9.0
    """A patch's region averages the frame's patches by softmax(this · cosine). Lower values give larger regions."""
    attention_weight: float = 0.4
    motion_weight: float = 0.3
    """Higher saliency weights suppress shared floors and walls, and miss static objects."""
    attention_saturation: float = 0.33
    """The fraction of the frame's peak attention that counts as full saliency, so that secondary objects count."""
    negative_weight: float = 1.2
    """The penalty on similarity to patches labeled absent."""
    extent_prior_weight: float = 0.5
    """The weight of attention, motion and that penalty on a pseudo-label's extent."""
    full_prior_similarity: float = 0.5
    """A region's positive prior is scaled down below this fraction of the frame's best similarity to the query."""
    prompt_bonus: float = 3.0
    """The bonus of a region under a click, box or mask. It outweighs every other term."""
    prompt_descriptor_weight: float = 0.5
    """The weight of the prompted region's descriptor in its own frame, beside the descriptor that all frames share."""
    weight_ramp: tuple[float, float] = (0.38, 0.9)
    """The scores between which a pseudo-label rises from 0 to 1, where the frame's median is 0 and its peak 1."""
    max_background_similarity: float = 0.0
    """A frame median more similar to the category than this is not background: the object fills the frame."""
    ambiguity_margin: float = 0.1
    """The labels are ambiguous if a hypothesis with another object scores within this of the best."""
    same_object_weight: float = 0.05
    """The pseudo-label weight from which a region is part of the selected object."""
    same_category_similarity: float = 0.3
    """The cosine from which two frames' salient regions may be of one category."""
    max_search_frames: int = 16
    """The number of present frames that select the category."""
    hypotheses_per_ranking: int = 16
    search_iterations: int = 3
    max_negative_patches: int = 4096


PSEUDO_LABEL_CONFIG = PseudoLabelConfig()


@dataclass(frozen=True)
class LabeledFrame:
    """One label, with the features of its frame."""

    feature_map: PatchFeatureMap
    """Of that frame alone, with P patches."""
    label: FrameLabel
    source_id: int
    """Identifies the video or photo."""
    shot_index: int = 0
    motion: Tensor | None = None
    """Motion saliency in [0, 1], float32 [P], if it was computed."""


@dataclass(frozen=True)
class PseudoLabels:
    """The pseudo-labels of one category."""

    weights: list[Tensor]
    """float32 [P] in [0, 1] for each frame: the foreground if its label is present, else the known background."""
    ambiguous_index: int | None = None
    """The index of a frame in which a click would resolve ambiguous labels."""


@dataclass(frozen=True)
class _RegionCandidates:
    """One candidate region for each of a frame's P patches: the patch averaged with similar ones."""

    descriptors: Tensor
    """[P, C], whitened and of unit length."""
    saliency: Tensor
    """[P]."""
    prior_scores: Tensor
    """[P]: saliency, minus the penalty on similarity to negative patches."""
    prompt_weights: Tensor | None
    """[P] in [0, 1]: the confidence that a click, box or mask refers to each region."""

    @property
    def selection_scores(self) -> Tensor:
        if self.prompt_weights is None:
            return self.prior_scores
        return self.prior_scores + PSEUDO_LABEL_CONFIG.prompt_bonus * self.prompt_weights


def compute_patch_saliency(frame: LabeledFrame) -> Tensor:
    """Compute the weighted sum [P] of attention and motion."""
    config, attention = PSEUDO_LABEL_CONFIG, frame.feature_map.objectness.flatten()
    attention = (attention / (config.attention_saturation * topk_mean(attention, 5))).clamp(max=1)
    return config.attention_weight * attention + (0 if frame.motion is None else config.motion_weight * frame.motion)


def _build_candidates(frame: LabeledFrame, whitener: FeatureWhitener, negatives: Tensor | None) -> _RegionCandidates:
    config, patches = PSEUDO_LABEL_CONFIG, whitener.whiten(frame.feature_map.get_descriptors())
    affinity = (config.affinity_sharpness * patches @ patches.T).softmax(1)
    descriptors, patch_saliency = F.normalize(affinity @ patches, dim=1), compute_patch_saliency(frame)
    # Attention is noisy: averaging keeps a single salient patch from selecting a background region.
    prior_scores = saliency = (patch_saliency + affinity @ patch_saliency) / 2
    if negatives is not None:
        prior_scores = prior_scores - config.negative_weight * (descriptors @ negatives.T).amax(1)
    if frame.label.kind == "frame":
        return _RegionCandidates(descriptors, saliency, prior_scores, None)
    coverage = frame.label.to_patch_coverage(frame.feature_map.grid)
    if frame.label.kind == "box":  # patches similar to the object lie inside the box; the background's also outside
        coverage = (affinity @ coverage) * coverage.sqrt()
    return _RegionCandidates(descriptors, saliency, prior_scores, coverage / coverage.max())


def _compute_patch_weights(frame: LabeledFrame, candidates: _RegionCandidates, query: Tensor) -> Tensor:
    """Weight the patches [P] by similarity to the descriptor `query` [C]. They may cover several instances."""
    config, label, prompt_weights = PSEUDO_LABEL_CONFIG, frame.label, candidates.prompt_weights
    if label.kind == "mask":
        return label.to_patch_coverage(frame.feature_map.grid).square()
    similarity, median_prior = candidates.descriptors @ query, candidates.prior_scores.median()
    gate = linear_ramp(similarity / similarity.max().clamp(min=1e-3), 0, config.full_prior_similarity)
    prior_scores = candidates.prior_scores.minimum(median_prior.lerp(candidates.prior_scores, gate))
    scores = similarity + config.extent_prior_weight * prior_scores
    max_baseline = config.extent_prior_weight * median_prior + config.max_background_similarity
    baseline = torch.minimum(scores.median(), max_baseline)
    scores = (scores - baseline) / (topk_mean(scores, 3) - baseline + 1e-6)
    if label.kind == "box" and prompt_weights is not None:
        box_scores = (scores.relu() + prompt_weights) * (prompt_weights > 0)
        # The larger the box, the more its own weights are trusted.
        box_scores = (box_scores / box_scores.max()).lerp(prompt_weights, prompt_weights.mean())
        scores = torch.where(prompt_weights > 0, box_scores, (2 * scores - 1) * label.present)
    return linear_ramp(scores + 1e-3, *config.weight_ramp).clamp(min=1e-6)


def _search_hypotheses(frames: Sequence[_RegionCandidates], group_ids: Tensor) -> tuple[list[Tensor], Tensor, Tensor]:
    """Find H hypotheses, each of which selects one region in each of n frames.

    A hypothesis starts from one high-ranking region. Every frame then repeatedly selects the region most similar to
    the selections of the frames with other `group_ids` [n].

    Returns:
        Each frame's selected patch indices [H], the regions' descriptors [n, H, C], and their scores [n, H].
    """
    config = PSEUDO_LABEL_CONFIG
    # Plain saliency is a second ranking, since the category may resemble a similar class that is labeled absent.
    initial_queries = torch.cat(
        [
            frame.descriptors[ranking.topk(min(config.hypotheses_per_ranking, len(ranking))).indices]
            for frame in frames
            for ranking in (frame.selection_scores, frame.saliency)
        ]
    )
    same_group = group_ids[:, None] == group_ids
    peer_weights = F.normalize(~same_group / same_group.sum(0), p=1, dim=1)
    has_no_peer = peer_weights.sum(1) == 0
    queries = initial_queries.expand(len(frames), -1, -1)
    for _ in range(config.search_iterations):
        selections = [
            (query @ frame.descriptors.T + frame.selection_scores).argmax(1)
            for query, frame in zip(queries, frames, strict=True)
        ]
        descriptors = torch.stack([frame.descriptors[index] for frame, index in zip(frames, selections, strict=True)])
        peer_means = F.normalize(torch.einsum("nm,mhc->nhc", peer_weights, descriptors), dim=2)
        queries = torch.where(has_no_peer[:, None, None], initial_queries, peer_means)
    unary_scores = torch.stack([frame.selection_scores[index] for frame, index in zip(frames, selections, strict=True)])
    return selections, descriptors, (descriptors * peer_means).sum(2) + unary_scores


def _find_ambiguous_frame(selected_weights: Tensor, scores: Tensor, best_hypothesis: Tensor) -> int | None:
    """Find a frame in which a nearly as good hypothesis selects another object, if it does so in most frames.

    `selected_weights` [n, H] is the pseudo-label under each selection. One inside it is a part of the same object.
    """
    config = PSEUDO_LABEL_CONFIG
    is_same_object = (selected_weights < config.same_object_weight).float().mean(0) <= 0.5
    alternative_scores = scores.mean(0).masked_fill(is_same_object, -torch.inf)
    is_ambiguous = alternative_scores.max() > scores[:, best_hypothesis].mean() - config.ambiguity_margin
    return int(selected_weights[:, alternative_scores.argmax()].argmin()) if is_ambiguous else None


def order_by_priority(frames: Sequence[LabeledFrame], indices: Sequence[int]) -> list[int]:
    """Order `indices` into `frames` round-robin over their videos, with clicks, boxes and masks first."""
    by_source: dict[int, list[int]] = {}
    for index in indices:
        by_source.setdefault(frames[index].source_id, []).append(index)
    return sorted(interleave_round_robin(by_source.values()), key=lambda index: frames[index].label.kind == "frame")


def compute_negative_weights(frame: LabeledFrame, whitener: FeatureWhitener) -> Tensor:
    """Compute what a negative label excludes, its whole frame or the prompted object, as float32 [P] in [0, 1]."""
    if frame.label.kind == "frame":
        return torch.ones_like(frame.feature_map.objectness.flatten())
    candidates = _build_candidates(frame, whitener, None)
    return _compute_patch_weights(frame, candidates, candidates.descriptors[candidates.selection_scores.argmax()])


def _collect_negative_patches(
    frames: Sequence[LabeledFrame], negative_weights: dict[int, Tensor], whitener: FeatureWhitener
) -> Tensor | None:
    """Collect whitened descriptors [N, C] of excluded patches. Past the limit, each label gives its most salient."""
    patches = []
    for index, weights in negative_weights.items():
        count = min(len(weights), PSEUDO_LABEL_CONFIG.max_negative_patches // len(negative_weights) + 1)
        top = (weights * (1 + compute_patch_saliency(frames[index]))).topk(count).indices
        patches.append(whitener.whiten(frames[index].feature_map.get_descriptors()[top]) * (weights[top, None] > 0.5))
    return torch.cat(patches) if patches else None


def compute_pseudo_labels(frames: Sequence[LabeledFrame], whitener: FeatureWhitener) -> PseudoLabels:
    """Infer which patches of the labeled frames show one category.

    Args:
        frames: The category's labels. At least one must be present.
        whitener: The collection's descriptor statistics.

    Returns:
        Patch weights in the order of `frames`.
    """
    config = PSEUDO_LABEL_CONFIG
    weights = {i: compute_negative_weights(one, whitener) for i, one in enumerate(frames) if not one.label.present}
    negatives = _collect_negative_patches(frames, weights, whitener)
    present_indices = order_by_priority(frames, [index for index in range(len(frames)) if index not in weights])
    search_frames = [frames[index] for index in present_indices[: config.max_search_frames]]
    search_candidates = [_build_candidates(frame, whitener, negatives) for frame in search_frames]
    # Frames of one video also share their background, so they are compared across videos, or else across shots.
    is_single_video = len({frame.source_id for frame in search_frames}) == 1
    group_ids = [frame.shot_index if is_single_video else frame.source_id for frame in search_frames]
    selections, descriptors, scores = _search_hypotheses(
        search_candidates, torch.tensor(group_ids, device=whitener.mean.device)
    )
    best_hypothesis = scores.mean(0).argmax()
    shared_descriptor = descriptors[:, best_hypothesis].mean(0)
    for rank, index in enumerate(present_indices):
        is_searched = rank < len(search_candidates)
        candidates = search_candidates[rank] if is_searched else _build_candidates(frames[index], whitener, negatives)
        prompted = candidates.descriptors[candidates.selection_scores.argmax()] * (frames[index].label.kind != "frame")
        query = shared_descriptor + config.prompt_descriptor_weight * prompted
        weights[index] = _compute_patch_weights(frames[index], candidates, query)
    selected_weights = torch.stack(
        [weights[i][selected] for i, selected in zip(present_indices, selections, strict=False)]
    )
    has_prompt = search_frames[0].label.kind != "frame"
    ambiguous_rank = None if has_prompt else _find_ambiguous_frame(selected_weights, scores, best_hypothesis)
    ambiguous_index = None if ambiguous_rank is None else present_indices[ambiguous_rank]
    return PseudoLabels([weights[index] for index in range(len(frames))], ambiguous_index)


def select_common_regions(descriptors: Tensor, source_ids: Tensor, negatives: Tensor | None) -> Tensor:
    """Without a present label, select the salient regions of the category that occurs in the most videos.

    Args:
        descriptors: One salient region of each of n frames, whitened and of unit length, float32 [n, C].
        source_ids: Each frame's video, int64 [n].
        negatives: Patches labeled absent, whitened and of unit length, float32 [m, C], or None.

    Returns:
        bool [n], with at least one True.
    """
    threshold = PSEUDO_LABEL_CONFIG.same_category_similarity
    similarity, membership = descriptors @ descriptors.T, (source_ids[:, None] == source_ids.unique()).float()
    is_allowed = torch.ones_like(similarity[0], dtype=torch.bool)
    if negatives is not None:
        is_allowed = (descriptors @ negatives.T).amax(1) < 2 * threshold
    coverage = linear_ramp(similarity, 0, 2 * threshold) @ F.normalize(membership * is_allowed[:, None], p=1, dim=0)
    best_index = (coverage.sqrt().sum(1) + is_allowed * len(descriptors)).argmax()
    is_best = torch.arange(len(descriptors), device=descriptors.device) == best_index
    return (similarity[best_index] > threshold) & is_allowed | is_best
