"""The model that is trained across videos, and its mapping from patches to class scores and presence logits.

A class score is about 0 on the collection's mean patch and 1 on the labeled objects.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from coseg_torch.classification.mil_boost import Booster, predict_margins, quantize_to_uint8
from coseg_torch.classification.presence import PRESENCE_CONFIG, LabelMemory, PresenceConfig, pool_top_patches
from coseg_torch.classification.vocabulary import ZeroShotClassifier
from coseg_torch.features.patch_features import PatchFeatureMap


@dataclass(frozen=True)
class CategoryModelConfig:
    """A model file stores these values."""

    logit_scale: float = 12.0
    """Initial margins per unit of linear score."""
    min_prototype_similarity: float = 0.65
    """A patch scores by its cosine to a foreground prototype in excess of this, and of any background prototype's."""
    prototype_score_scale: float = 3.5
    """Class score per unit of that excess. The linear discriminant alone misses an object's untextured parts."""


CATEGORY_MODEL_CONFIG = CategoryModelConfig()


@dataclass(frozen=True)
class Prototypes:
    """Cluster centers of one class's patch descriptors."""

    descriptors: Tensor
    """float32 [K, C], of unit length."""
    fold_ids: Tensor
    """int64 [K]: the cross-validation fold, a group of videos, that each came from."""


@dataclass(frozen=True)
class PatchClassifier:
    """The boosted instance classifier H on patches: a linear discriminant, corrected by decision stumps."""

    mean: Tensor
    """float32 [C]: the collection's mean descriptor."""
    direction: Tensor
    """float32 [C]: the discriminant."""
    foreground: Prototypes
    background: Prototypes
    booster: Booster
    calibration: Tensor
    """float32 [2]: the slope and intercept that map a margin to a class score."""
    config: CategoryModelConfig = CATEGORY_MODEL_CONFIG

    def compute_stump_inputs(self, descriptors: Tensor, held_out_fold: int | None = None) -> tuple[Tensor, Tensor]:
        """Compute the stumps' uint8 features [F, N] and the initial margins [N] of `descriptors` [N, C].

        Prototypes of `held_out_fold` are ignored if their class has others, so a training video is scored as unseen.
        """
        config, nearest = self.config, []
        for prototypes in (self.foreground, self.background):
            cosines = descriptors @ prototypes.descriptors.T
            if held_out_fold is not None and not (is_held_out := prototypes.fold_ids == held_out_fold).all():
                cosines = cosines.masked_fill(is_held_out, -1)
            nearest.append(cosines.amax(1))
        foreground_cosine, background_cosine = nearest
        linear_scores = descriptors @ self.direction - self.mean @ self.direction
        excess = foreground_cosine - background_cosine.clamp(min=config.min_prototype_similarity)
        initial_scores = torch.maximum(linear_scores, (excess * config.prototype_score_scale).clamp(max=1))
        features = quantize_to_uint8(torch.stack([linear_scores, foreground_cosine - background_cosine]), -0.5, 1.5)
        return features, config.logit_scale * (initial_scores - 0.5)

    def compute_scores(self, descriptors: Tensor) -> Tensor:
        """Compute the class scores, float32 [N], of unit `descriptors`, float32 [N, C]."""
        margins = predict_margins(self.booster, *self.compute_stump_inputs(descriptors))
        return self.calibration[0] * margins + self.calibration[1]


@dataclass(frozen=True)
class CategoryName:
    """The text that describes a category."""

    text: str
    classifier: ZeroShotClassifier
    trust: float = 1.0
    """In [0, 1]: how well it explains the category's labels."""


@dataclass(frozen=True)
class Exemplar:
    """The patches of a labeled photo. Each photo is segmented from the exemplars that are most similar to it."""

    tokens: Tensor
    """int8 [P, C]: the quantized descriptors that `photos.parts` builds."""
    coverage: Tensor
    """[P] in [0, 1]: the category's fraction of each patch. All are 0 for patches that a negative label excludes."""
    source_id: Tensor
    """Identifies the photo."""
    is_exact: Tensor
    """bool scalar: the mask is a user's label, not an estimate."""


@dataclass(frozen=True)
class Category:
    """The trained parameters of one category."""

    classifier: PatchClassifier
    label_memory: LabelMemory
    object_descriptors: Tensor
    """float32 [n + 1, C]: the unit mean descriptor of each of n training objects, and their mean."""
    threshold: Tensor
    """Scalar: the class score above which the category is present in a frame."""
    uses_saliency: Tensor
    """bool scalar: no label selected among a frame's objects, so saliency selects and segments the object."""
    context_layers: tuple[Booster, ...] = ()
    """The auto-context classifier of each round after the first; empty without auto-context."""
    exemplars: tuple[Exemplar, ...] = ()
    """Empty unless photos were labeled."""
    name: CategoryName | None = None
    """None if no text was given and none explains the labels. The classifier then decides alone."""

    def center_descriptors(self, descriptors: Tensor) -> Tensor:
        """Map `descriptors` [..., C] to unit offsets from the collection's mean."""
        return F.normalize(descriptors - self.classifier.mean, dim=-1)

    def compute_presence_logits(
        self, descriptors: Tensor, scores: Tensor, margins: Tensor | None, config: PresenceConfig
    ) -> Tensor:
        """Compute the logit that each of K frames shows the category.

        Args:
            descriptors: The mean descriptors of the frames' candidates, float32 [K, C].
            scores: Their class scores, float32 [K].
            margins: The name's margins on them, float32 [K], or None to ignore the name.
            config: The model's.
        """
        similarity = (F.normalize(descriptors, dim=1) @ self.object_descriptors.T).amax(1)
        scores = scores + config.object_similarity_weight * (similarity - config.neutral_object_similarity)
        logits = config.logit_scale * (scores - self.threshold)
        if self.name is not None and margins is not None:
            logits = logits + config.margin_weight * self.name.trust * margins
        return self.label_memory.override_logits(self.center_descriptors(descriptors), logits, config)


@dataclass(frozen=True)
class CategoryModel:
    categories: tuple[Category, ...]
    presence_config: PresenceConfig = PRESENCE_CONFIG

    def compute_class_scores(self, descriptors: Tensor) -> Tensor:
        """Score patches for every category. A positive score is reduced, at most to 0, by its gap to the highest.

        Args:
            descriptors: Unit patch descriptors, float32 [N, C].

        Returns:
            Class scores, float32 [num_categories, N].
        """
        scores = torch.stack([category.classifier.compute_scores(descriptors) for category in self.categories])
        return (2 * scores - scores.amax(0)).maximum(scores.clamp(max=0))

    def compute_unconfirmed_logits(self, feature_map: PatchFeatureMap) -> Tensor:
        """Compute one frame's presence logits, float32 [num_categories], from the patch classifiers alone."""
        config, patches = self.presence_config, feature_map.get_descriptors()
        descriptors, scores = pool_top_patches(patches, self.compute_class_scores(patches), config)
        candidates = zip(self.categories, descriptors.split(1), scores.split(1), strict=True)
        return torch.cat([one.compute_presence_logits(mean, score, None, config) for one, mean, score in candidates])
