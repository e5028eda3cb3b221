"""Frame-level presence of a category (Eq. 14): from class scores and name margins to smoothed probabilities."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from coseg_torch.classification.noisy_or import compute_bag_evidence
from coseg_torch.utils.tensor_ops import linear_ramp

MAX_LOGIT = 30.0
"""The magnitude of a logit that stands for certainty, as on a labeled frame."""


@dataclass(frozen=True)
class PresenceConfig:
    """A model file stores these values. A frame's candidate is its best patches, and similarities are cosines."""

    top_patch_count: int = 4
    """The patches of a candidate. More miss small objects, and fewer are sensitive to outliers."""
    logit_scale: float = 10.0
    """Logits per unit of class score."""
    neutral_score: float = 0.35
    """The class score at which a patch's probability is one half in the Noisy-OR."""
    min_smoothing_similarity: float = 0.3
    max_smoothing_similarity: float = 0.9
    """Candidates of one video share their class scores, with a weight that rises between these similarities."""
    object_similarity_weight: float = 0.3
    neutral_object_similarity: float = 0.7
    """Class score per unit of similarity to the nearest training object, and the similarity that adds nothing."""
    min_candidate_score: float = 0.2
    """A candidate with a lower class score is not confirmed by the category's name."""
    track_similarity: float = 0.6
    """Candidates of one video this similar are one track, and one frame confirms them."""
    track_sharpness: float = 10.0
    """A candidate averages the confirmed frames' margins by softmax(this · similarity)."""
    min_relative_score: float = 0.6
    """A frame's margin is the best among its patches with this fraction of its peak class score."""
    min_margin: float = -8.0
    max_margin: float = 3.0
    """A name can veto more than it can add, since it also matches an object's usual surroundings."""
    margin_weight: float = 0.8
    """Presence logits per logit of a fully trusted name's margin."""
    label_similarity: float = 0.75
    label_sharpness: float = 15.0
    label_logit: float = 6.0
    """A labeled candidate counts as ±`label_logit`, by exp(`label_sharpness` · (similarity - `label_similarity`))."""
    transition_probability: float = 0.2
    """That the object appears or disappears between two examined frames of a shot. One clear frame outweighs it."""
    min_error_probability: float = 0.01
    """The probability that the model is wrong about a frame, however confident it is."""


PRESENCE_CONFIG = PresenceConfig()


@dataclass(frozen=True)
class LabelMemory:
    """The candidates of the labeled frames. A label overrides the classifiers on whatever closely resembles it."""

    descriptors: Tensor
    """float32 [B, C]: unit offsets from the collection's mean descriptor."""
    is_present: Tensor
    """bool [B]."""

    def override_logits(self, offsets: Tensor, logits: Tensor, config: PresenceConfig) -> Tensor:
        """Move the `logits` [K] of candidates with the unit `offsets` [K, C] toward the labels that they resemble."""
        weights = (config.label_sharpness * (offsets @ self.descriptors.T - config.label_similarity)).exp()
        return (weights @ (config.label_logit * (2.0 * self.is_present - 1)) + logits) / (weights.sum(1) + 1)


def pool_top_patches(descriptors: Tensor, scores: Tensor, config: PresenceConfig) -> tuple[Tensor, Tensor]:
    """Find the candidates of one frame with unit `descriptors` [P, C] and class `scores` [..., P].

    Returns:
        Their mean descriptors [..., C] and their class scores [...], pooled by Eq. 14.
    """
    top_scores, top_indices = scores.topk(config.top_patch_count, -1)
    logits = compute_frame_logits(config.logit_scale * (top_scores - config.neutral_score), config.top_patch_count)
    return descriptors[top_indices].mean(-2), config.neutral_score + logits / config.logit_scale


def pool_candidate_margin(patch_margins: Tensor, scores: Tensor, config: PresenceConfig) -> Tensor:
    """Return the name's margin, a scalar, on the candidate of a frame with `patch_margins` and class `scores` [P]."""
    is_candidate = scores >= torch.minimum(config.min_relative_score * scores.max(), scores.max())
    return patch_margins.masked_fill(~is_candidate, -torch.inf).max().clamp(config.min_margin, config.max_margin)


def compute_track_similarity(offsets: Tensor, source_ids: Tensor) -> Tensor:
    """Return the cosines [K, K] of the candidates' unit `offsets` [K, C], and -1 between different `source_ids`."""
    return (offsets @ offsets.T).masked_fill(source_ids[:, None] != source_ids, -1).fill_diagonal_(1)


def smooth_scores(scores: Tensor, similarity: Tensor, config: PresenceConfig) -> Tensor:
    """Average the candidates' class `scores` [K] over those with a high `similarity` [K, K]."""
    weights = linear_ramp(similarity, config.min_smoothing_similarity, config.max_smoothing_similarity)
    return F.normalize(weights, p=1, dim=1) @ scores


def select_track_frames(
    similarity: Tensor, candidates: Sequence[int], confirmed: Sequence[int], config: PresenceConfig
) -> list[int]:
    """Greedily select from `candidates`, in their order, one frame of each track that `confirmed` does not cover."""
    is_same_track, selected = (similarity >= config.track_similarity).cpu(), []
    is_covered = is_same_track[list(confirmed)].any(0)
    for index in candidates:
        if not is_covered[index]:
            selected.append(index)
            is_covered |= is_same_track[index]
    return selected


def propagate_margins(margins: Tensor, similarity: Tensor, config: PresenceConfig) -> Tensor:
    """Spread the `margins` [M] of confirmed frames by their `similarity` [K, M]. Unrelated frames get about 0."""
    logits = config.track_sharpness * F.pad(similarity, (0, 1), value=config.min_smoothing_similarity)
    return logits.softmax(1)[:, :-1] @ margins


def compute_frame_logits(margins: Tensor, top_k: int) -> Tensor:
    """Eq. 14: the presence logit [...] of each frame from its instances' `margins` [..., N].

    The Noisy-OR covers the `top_k` instances, so that a large background cannot outweigh a small object. They lie on
    the same object, so their evidence is averaged.
    """
    mean_evidence = compute_bag_evidence(margins.topk(min(top_k, margins.shape[-1]), -1).values) / top_k
    return mean_evidence + torch.log(-torch.expm1(-mean_evidence))


def _compute_forward_messages(logits: list[float], starts_shot: list[bool], switch: float) -> list[float]:
    """Compute the logit that each frame receives from the earlier frames of its shot."""
    messages = [0.0]
    for logit, is_cut in zip(logits[:-1], starts_shot[1:], strict=True):
        ratio = math.exp(logit + messages[-1])
        messages.append(0.0 if is_cut else math.log((ratio * (1 - switch) + switch) / (ratio * switch + 1 - switch)))
    return messages


def smooth_presence(
    logits: Tensor, shot_ids: Tensor, labels: Tensor, config: PresenceConfig = PRESENCE_CONFIG
) -> Tensor:
    """Run forward-backward on a two-state Markov chain that restarts at every cut.

    Args:
        logits: Per-frame presence logits, float32 [T].
        shot_ids: Integer [T], equal for frames with no cut between them.
        labels: Integer [T]: 1 present, 0 absent, -1 unlabeled. Labels are never overridden.

    Returns:
        Marginal probabilities in [0, 1], float32 [T].
    """
    unary = torch.where(labels < 0, logits.clamp(-MAX_LOGIT, MAX_LOGIT), (2 * labels - 1) * MAX_LOGIT)
    values, cuts = unary.tolist(), (shot_ids.diff() != 0).tolist()
    forward = _compute_forward_messages(values, [True, *cuts], config.transition_probability)
    backward = _compute_forward_messages(values[::-1], [True, *cuts[::-1]], config.transition_probability)[::-1]
    return torch.where(labels < 0, (unary + unary.new_tensor(forward) + unary.new_tensor(backward)).sigmoid(), labels)


def logits_to_probabilities(logits: Tensor, config: PresenceConfig = PRESENCE_CONFIG) -> Tensor:
    """Convert presence logits of any shape to probabilities at least `min_error_probability` from 0 and 1."""
    error = config.min_error_probability
    return logits.sigmoid().clamp(error, 1 - error)


def calibrate_presence(
    marginals: Tensor, logits: Tensor, labels: Tensor, config: PresenceConfig = PRESENCE_CONFIG
) -> Tensor:
    """Compute the reported probabilities: each frame's own, clamped to the side of 0.5 that the chain chose.

    The chain treats a shot's frames as independent, but their errors are correlated, so it is overconfident.

    Args:
        marginals: The output of `smooth_presence`, float32 [T].
        logits: Per-frame presence logits, float32 [T].
        labels: Integer [T]: 1 present, 0 absent, -1 unlabeled.

    Returns:
        Probabilities in [0, 1], float32 [T].
    """
    probabilities = logits_to_probabilities(logits, config)
    clamped = torch.where(marginals > 0.5, probabilities.clamp(min=0.51), probabilities.clamp(max=0.49))
    return torch.where(labels < 0, clamped, labels)
