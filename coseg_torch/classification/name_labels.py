"""Training targets from a name: the frames in which its zero-shot classifier is confident, either way."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from coseg_torch.classification.category_model import CategoryName, PatchClassifier
from coseg_torch.classification.presence import PRESENCE_CONFIG, pool_candidate_margin
from coseg_torch.classification.training import PatchTargets
from coseg_torch.features.patch_features import PatchFeatureMap
from coseg_torch.features.region_embeddings import RegionEmbeddings
from coseg_torch.utils.tensor_ops import linear_ramp, topk_mean


@dataclass(frozen=True)
class NameLabelConfig:
    """Margins are logits of a `ZeroShotClassifier`."""

    min_positive_margin: float = 2.0
    """A frame with a region above this margin is a positive example."""
    match_margin_growth: float = 0.33
    """See `compute_match_margin`."""
    max_negative_margin: float = -3.0
    """A frame with no region above this margin is a negative example."""
    min_negative_trust: float = 0.7
    """A less trusted name gives no negative examples, since it may fail to see the object."""
    margin_weight: float = 0.3
    """The share of the name's own map in a patch's score. The rest is the preliminary classifier's."""
    weight_ramp: tuple[float, float] = (0.45, 0.85)
    """The scores between which a pseudo-label rises from 0 to 1, where the frame's peak is 1."""
    max_background_score: float = 0.2
    """A patch of a positive example is a negative below this score, even where the name matches."""
    min_peak_scores: tuple[float, float] = (0.6, 0.2)
    """The preliminary class score that a positive example needs, under a name of no trust and of full trust."""
    max_labeled_similarity: float = 0.75
    """A positive example is dropped if its patches are on average this similar to patches that are labeled absent."""
    matched_frame_count: int = 24
    """The number of frames with the best margins that become examples."""
    mined_frame_count: int = 16
    """The number of further frames, with the best preliminary class scores, that the name sorts into examples."""
    min_mined_score: float = 0.15
    min_familiar_score: float = 0.7
    confirmation_ramp: tuple[float, float] = (0.3, 0.7)
    """Trust in a name falls to 0 with the fraction that it confirms of the frames above `min_familiar_score`."""


NAME_LABEL_CONFIG = NameLabelConfig()


@dataclass(frozen=True)
class EmbeddedFrame:
    """A frame with the features of both encoders."""

    feature_map: PatchFeatureMap
    regions: RegionEmbeddings
    source_id: int


def compute_match_margin(frame_count: int) -> float:
    """Return the margin that one of `frame_count` searched frames must exceed, or else a name matches nothing.

    It grows with the count, as does the best margin that an absent object reaches by chance.
    """
    return NAME_LABEL_CONFIG.min_positive_margin + NAME_LABEL_CONFIG.match_margin_growth * math.log(max(1, frame_count))


def localize_margins(feature_map: PatchFeatureMap, margins: Tensor) -> Tensor:
    """Turn one frame's patch `margins` [P], of which some are positive, into scores [P] in [0, 1] on the object.

    SigLIP spreads a frame's subject over plain surroundings, such as the sky around an airplane. So the scores come
    from the descriptors, by their similarity to the matching patches that DINOv2 attends to.
    """
    descriptors = feature_map.get_descriptors()
    offsets = descriptors - descriptors.mean(0)
    scores = offsets @ ((margins.relu().square() * feature_map.objectness.flatten()) @ offsets)
    scores = (scores - scores[margins > 0].max().clamp(max=0) + 1e-6) * (margins > 0)
    return (scores / topk_mean(scores, 3).clamp(min=1e-9)).clamp(0, 1)


def compute_name_scores(frame: EmbeddedFrame, name: CategoryName, classifier: PatchClassifier | None) -> Tensor | None:
    """Score the patches of a frame that clearly shows a named category.

    Args:
        frame: Any frame.
        name: The category's name.
        classifier: A preliminary classifier, which refines the outline and vetoes what it does not recognize.

    Returns:
        float32 [P], about 0 on the background and 1 at the peak, or None if the frame is no positive example.
    """
    config, margins = NAME_LABEL_CONFIG, frame.regions.to_patches(name.classifier.compute_margins(frame.regions))
    if margins.max() <= config.min_positive_margin:
        return None
    scores = localize_margins(frame.feature_map, margins)
    if classifier is None:
        return scores
    class_scores = classifier.compute_scores(frame.feature_map.get_descriptors())
    peak_score, (untrusted, trusted) = topk_mean(class_scores * (margins > 0), 3), config.min_peak_scores
    if peak_score < untrusted + name.trust * (trusted - untrusted):
        return None
    scores = (class_scores / peak_score).clamp(max=1).lerp(scores, config.margin_weight)
    return scores / scores.max()


def validate_name(
    frames: Sequence[EmbeddedFrame], name: CategoryName, classifier: PatchClassifier
) -> CategoryName | None:
    """Lower the trust in `name` if it denies the `frames` that closely resemble the labels that trained `classifier`.

    A noun can fit a few labels by chance. Returns None if no trust is left.
    """
    config, votes = NAME_LABEL_CONFIG, [True]
    for frame in frames:
        scores = classifier.compute_scores(frame.feature_map.get_descriptors())
        if topk_mean(scores, PRESENCE_CONFIG.top_patch_count) > config.min_familiar_score:
            margins = frame.regions.to_patches(name.classifier.compute_margins(frame.regions))
            votes.append(bool(pool_candidate_margin(margins, scores, PRESENCE_CONFIG) > 0))
    trust = name.trust * float(linear_ramp(torch.tensor(votes).float().mean(), *config.confirmation_ramp))
    return replace(name, trust=trust) if trust else None


def _resembles_absent_label(frame: EmbeddedFrame, foreground: Tensor, labeled: Sequence[PatchTargets]) -> bool:
    absent = [one.feature_map.get_descriptors()[one.background > 0.5] for one in labeled if not one.present]
    if not any(map(len, absent)):
        return False
    similarity = (frame.feature_map.get_descriptors()[foreground > 0.5] @ torch.cat(absent).T).amax(1)
    return bool(similarity.mean() > NAME_LABEL_CONFIG.max_labeled_similarity)


def build_name_targets(
    frames: Sequence[EmbeddedFrame],
    name: CategoryName,
    classifier: PatchClassifier | None,
    labeled: Sequence[PatchTargets] = (),
) -> dict[int, PatchTargets]:
    """Pseudo-label the frames in which a name is clearly present or clearly absent.

    A video with a positive example gives no negative one, which would most likely be a hard view of the object.

    Args:
        frames: Unlabeled frames.
        name: The category's name.
        classifier: See `compute_name_scores`.
        labeled: The targets from the user's labels, which win where the name disagrees.

    Returns:
        The targets, by index into `frames`.
    """
    config, targets, negative_indices = NAME_LABEL_CONFIG, {}, []
    for index, frame in enumerate(frames):
        margins = frame.regions.to_patches(name.classifier.compute_margins(frame.regions))
        if (scores := compute_name_scores(frame, name, classifier)) is not None:
            foreground = linear_ramp(scores, *config.weight_ramp)
            background = ((scores < config.max_background_score) | (foreground == 0) & (margins < 0)).float()
            if not _resembles_absent_label(frame, foreground, labeled):
                targets[index] = PatchTargets(frame.feature_map, frame.source_id, foreground, background, True, False)
        elif margins.max() < config.max_negative_margin and name.trust >= config.min_negative_trust:
            negative_indices.append(index)
    positive_sources = {target.source_id for target in (*targets.values(), *labeled) if target.present}
    for index in negative_indices:
        frame, ones = frames[index], torch.ones_like(frames[index].feature_map.objectness.flatten())
        if frame.source_id not in positive_sources:
            targets[index] = PatchTargets(frame.feature_map, frame.source_id, 1 - ones, ones, False, False)
    return targets
