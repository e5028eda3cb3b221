"""Selection of the noun that names a category: from its labels, or from what the videos of a collection share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from coseg_torch.classification.category_model import CategoryName
from coseg_torch.classification.frame_labels import FrameLabel
from coseg_torch.classification.name_labels import NAME_LABEL_CONFIG, EmbeddedFrame, localize_margins
from coseg_torch.classification.pseudo_labels import LabeledFrame
from coseg_torch.classification.vocabulary import Level, Vocabulary, ZeroShotClassifier
from coseg_torch.features.region_embeddings import RegionEmbeddings
from coseg_torch.utils.tensor_ops import linear_ramp, weighted_mean


@dataclass(frozen=True)
class NamingConfig:
    """All values are in logits of a `ZeroShotClassifier`, unless noted."""

    saturation_margin: float = 6.0
    """A higher margin adds nothing, so that a large, clear object does not outscore the labeled one."""
    min_margin: float = -3.0
    """A lower margin costs nothing more, so that one hard frame among several does not reject a noun."""
    location_penalty: float = 5.0
    """On a region outside the pseudo-label of a frame label. A region outside a click's or box's object is excluded."""
    min_prompt_overlap: float = 0.5
    """The mean pseudo-label weight, relative to the frame's best region, from which a region is the prompted object."""
    outlier_fraction: float = 0.1
    """The quantile of the worst label. Users add labels where a run erred, so a few are a noun's known errors."""
    max_error_margin: float = 3.0
    contradiction_weight: float = 2.0
    """An absent label above `max_error_margin` probably does show the noun, and costs this for each further logit."""
    level_penalty: float = 4.0
    """On a subtype, a subgroup, a part and a background noun, so that labels stand for their class."""
    top_group_penalty: float = 7.0
    """On a group such as `animal`, which fits wherever its classes do. It is chosen only if none of them fits."""
    min_fit: float = -1.5
    trusted_fit: float = 2.5
    """A noun explains the labels from `min_fit`, and is fully trusted from `trusted_fit`."""
    given_name_weight: int = 3
    """A given name that matches counts as this many present labels that fit it."""
    own_name_bonus: float = 3.0
    min_attention: float = 1.0
    """Without labels, a region counts from this multiple of the frame's mean attention."""
    min_shared_fraction: float = 0.15
    """Without labels, a video shows a noun if it is prominent in this fraction of its frames."""
    subgroup_support: float = 0.85
    """Without labels, the factor on the support of a subgroup such as `bird`, so that a shared class is preferred."""


NAMING_CONFIG = NamingConfig()


@dataclass(frozen=True)
class NamedLabel:
    """A label with its frame's regions and its pseudo-label."""

    frame: LabeledFrame
    regions: RegionEmbeddings
    weights: Tensor
    """float32 [P]: see `PseudoLabels.weights`."""

    def compute_margin(self, classifier: ZeroShotClassifier) -> Tensor:
        """Compute the best margin, a scalar or [n], among the regions that the label may refer to, or a mask's mean."""
        config, overlap = NAMING_CONFIG, self.regions.average_patches(self.weights)
        overlap = overlap / overlap.max()
        if self.frame.label.kind == "frame":
            penalty = config.location_penalty * (1 - overlap)
        else:
            penalty = torch.where(overlap < config.min_prompt_overlap, torch.inf, 0)
        margins = classifier.compute_margins(self.regions).movedim(0, -1)
        if self.frame.label.present:
            margins = margins.clamp(max=config.saturation_margin)
            if self.frame.label.kind == "mask":  # the noun must cover it: a woman with a stroller is no `person`
                patch_margins = self.regions.to_patches(margins.clamp(min=-config.saturation_margin).movedim(-1, 0))
                return (F.normalize(self.weights, p=1, dim=0) @ patch_margins).clamp(min=config.min_margin)
        return (margins - penalty).amax(-1).clamp(min=config.min_margin)


def locate_name(label: NamedLabel, name: CategoryName) -> LabeledFrame:
    """Return the label's frame, with a click on the named object if a frame label's pseudo-label lies elsewhere."""
    frame, margins = label.frame, label.regions.to_patches(name.classifier.compute_margins(label.regions))
    if frame.label.kind != "frame" or not frame.label.present or margins.max() < NAME_LABEL_CONFIG.min_positive_margin:
        return frame
    if weighted_mean((margins > 0).float(), label.weights, 0) >= NAMING_CONFIG.min_prompt_overlap:
        return frame
    click = (
        F.one_hot(localize_margins(frame.feature_map, margins).argmax(), len(margins))
        .bool()
        .view(frame.feature_map.grid)
    )
    return replace(frame, label=FrameLabel(True, "click", click))


def compute_label_fit(labels: Sequence[NamedLabel], classifier: ZeroShotClassifier) -> Tensor:
    """Compute how well each category of `classifier` explains `labels`, of which at least one is present.

    The fit is the average of the present labels' mean and worst margins, less a penalty on the absent ones' margins.
    """
    config = NAMING_CONFIG
    present = torch.stack([label.compute_margin(classifier) for label in labels if label.frame.label.present])
    fit = (present.mean(0) + present.quantile(config.outlier_fraction, 0)) / 2
    if margins := [label.compute_margin(classifier).relu() for label in labels if not label.frame.label.present]:
        absent = torch.stack(margins)
        excess = (absent.quantile(1 - config.outlier_fraction, 0) - config.max_error_margin).relu()
        fit = fit - absent.mean(0) - config.contradiction_weight * excess
    return fit


def _compute_level_penalties(vocabulary: Vocabulary) -> Tensor:
    """Return each noun's penalty, float32 [V]. Synonyms and the groups that are not objects are no candidates."""
    config, levels = NAMING_CONFIG, vocabulary.levels
    is_group, is_stuff = levels == Level.GROUP, vocabulary.is_part | vocabulary.is_background
    penalties = config.level_penalty * ((levels != Level.CLASS).float() + is_stuff)
    penalties = penalties.masked_fill(is_group & (vocabulary.is_a.sum(1) == 1), config.top_group_penalty)
    return penalties.masked_fill((levels == Level.SYNONYM) | (is_group & is_stuff), torch.inf)


def _ignore_locations(labels: Sequence[NamedLabel]) -> list[NamedLabel]:
    """A frame label does not say where the object is, so its pseudo-label is no evidence against a given name."""
    return [
        replace(one, weights=torch.ones_like(one.weights)) if one.frame.label.kind == "frame" else one for one in labels
    ]


def _compute_trust(fit: Tensor) -> float:
    return float(linear_ramp(fit, NAMING_CONFIG.min_fit, NAMING_CONFIG.trusted_fit))


def weigh_name(name: CategoryName, labels: Sequence[NamedLabel], has_matches: bool = False) -> CategoryName | None:
    """Return `name` with the trust that `labels` give it, or None if it does not explain them.

    A name that the user gave and that `has_matches` in the collection keeps part of its trust whatever the labels,
    since they may only be corrections of its errors.
    """
    config, trust = NAMING_CONFIG, _compute_trust(compute_label_fit(_ignore_locations(labels), name.classifier))
    prior_count, label_count = config.given_name_weight * has_matches, sum(one.frame.label.present for one in labels)
    trust = (prior_count + label_count * trust) / (prior_count + label_count)
    return replace(name, trust=trust) if trust else None


def _build_noun_name(vocabulary: Vocabulary, index: int, trust: float = 1.0) -> CategoryName:
    return CategoryName(vocabulary.nouns[index].text, vocabulary.build_noun_classifier(index), trust)


def infer_name(
    labels: Sequence[NamedLabel], vocabulary: Vocabulary, own_name: CategoryName | None = None
) -> CategoryName | None:
    """Find the noun that explains one category's labels.

    Args:
        labels: At least one is present.
        vocabulary: The candidates.
        own_name: The category's own name, which is preferred as far as it fits.

    Returns:
        None if no noun explains the labels, as for one individual among its class.
    """
    config = NAMING_CONFIG
    fits = compute_label_fit(labels, vocabulary.all_nouns_classifier)
    scores = fits - _compute_level_penalties(vocabulary)
    best_score = float(scores.max())
    if own_name is not None:
        own_fit = float(compute_label_fit(_ignore_locations(labels), own_name.classifier))
        if own_fit > max(best_score - config.own_name_bonus, config.min_fit):
            return weigh_name(own_name, labels)
    if best_score <= config.min_fit:
        return None
    return _build_noun_name(vocabulary, int(scores.argmax()), _compute_trust(fits[scores.argmax()]))


def find_common_noun(
    frames: Sequence[EmbeddedFrame],
    durations: Sequence[float],
    absent_labels: Sequence[NamedLabel],
    vocabulary: Vocabulary,
) -> CategoryName | None:
    """Find the object class that the most videos show prominently.

    Args:
        frames: Frames that represent the collection.
        durations: How much of its video each stands for, in any unit.
        absent_labels: A noun that they clearly show is excluded.
        vocabulary: The candidates.

    Returns:
        None if no two videos or photos share one.
    """
    config, classifier, scores = NAMING_CONFIG, vocabulary.all_nouns_classifier, []
    for frame in frames:
        attention = frame.regions.average_patches(frame.feature_map.objectness.flatten())
        prominence = (attention / attention.max()).sqrt() * (attention >= config.min_attention)
        scores.append((classifier.compute_margins(frame.regions).sigmoid() * prominence[:, None]).amax(0))
    source_ids = torch.tensor([frame.source_id for frame in frames], device=scores[0].device)
    weights = (source_ids.unique()[:, None] == source_ids) * scores[0].new_tensor(durations)
    fractions = F.normalize(weights, p=1, dim=1) @ torch.stack(scores)
    penalties = _compute_level_penalties(vocabulary)
    is_subgroup = (vocabulary.levels == Level.GROUP) & (penalties == config.level_penalty)
    is_candidate = ((penalties == 0) | is_subgroup) & ((fractions > config.min_shared_fraction).sum(0) > 1)
    for label in absent_labels:
        is_candidate &= label.compute_margin(classifier) < config.trusted_fit
    support = fractions.sqrt().sum(0) * torch.where(is_subgroup, config.subgroup_support, 1) * is_candidate
    return _build_noun_name(vocabulary, int(support.argmax())) if is_candidate.any() else None
