"""Localizes a category in a photo, and computes the unary potentials θᵢ from the model, the seeds and the labels."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from coseg_torch.classification.category_model import Category, CategoryModel
from coseg_torch.classification.frame_labels import FrameLabel
from coseg_torch.features.patch_features import Box, PatchFeatureMap, SuperpixelDescriptors
from coseg_torch.photos.config import PHOTO_CONFIGS, PhotoConfig
from coseg_torch.photos.parts import PhotoFeatures, compute_crop_box
from coseg_torch.photos.seeds import (
    Seed,
    apply_rbf_kernel_,
    fit_kernel_ridge,
    normalize_by_peak,
    normalize_tokens,
    transfer_labels,
)
from coseg_torch.segmentation.appearance import compute_color_log_ratio, fit_color_mixtures
from coseg_torch.segmentation.label_constraints import apply_label_constraints
from coseg_torch.segmentation.superpixel_graph import SuperpixelGraph
from coseg_torch.settings import Settings
from coseg_torch.utils.tensor_ops import linear_ramp, sample_indices

_LOCALIZATION_UPSAMPLING = 4
"""Samples along a patch's side in the map that positions a crop."""
_COLOR_SAMPLE_COUNT = 400
_MAX_COLOR_LOGIT = 4.0
_COLOR_LOGIT_SCALE = 1.3
"""Sharpens the probabilities that the color mixtures are fitted to."""
_LOG_OBJECTNESS_RANGE = -3.0, 1.5
_SELF_TRAINING_RIDGE = 0.5


@dataclass(frozen=True)
class TargetCategory:
    """The category of a model that is being segmented, with the configuration for the model's encoder."""

    model: CategoryModel
    index: int
    config: PhotoConfig
    random_seed: int

    @staticmethod
    def from_model(model: CategoryModel, index: int, settings: Settings) -> "TargetCategory":
        """Select the category at `index` in `model.categories`."""
        config = PHOTO_CONFIGS.get(settings.features.descriptors, PhotoConfig())
        return TargetCategory(model, index, config, settings.seed)

    @property
    def category(self) -> Category:
        return self.model.categories[self.index]

    def compute_class_scores(self, feature_map: PatchFeatureMap) -> Tensor:
        """Return the class score [patches] of the category, reduced where other categories score higher."""
        return self.model.compute_class_scores(self._remove_auxiliary(feature_map).get_descriptors())[self.index]

    def compute_presence_logit(self, feature_map: PatchFeatureMap) -> float:
        """Return the classifier's logit that the photo contains the category."""
        return float(self.model.compute_unconfirmed_logits(self._remove_auxiliary(feature_map))[self.index])

    def _remove_auxiliary(self, feature_map: PatchFeatureMap) -> PatchFeatureMap:
        """Remove the channels that `concatenate_features` appended."""
        return replace(feature_map, tokens=feature_map.tokens[..., : len(self.category.classifier.mean)])


def localize_category(
    feature_map: PatchFeatureMap, target: TargetCategory, seeds: Sequence[Seed], labels: Sequence[FrameLabel]
) -> Box:
    """Return the box to crop from a full photo: around the category's likely patches and all positive labels."""
    config = target.config
    masks = [label.mask for label in labels if label.present and label.mask is not None]
    if any(label.present and label.kind == "mask" for label in labels):
        return compute_crop_box(torch.stack(masks).any(0).float())
    scores = normalize_by_peak(target.compute_class_scores(feature_map))
    if seeds:
        cues = torch.cat([scores[:, None], transfer_labels(feature_map, seeds)], 1)
        scores = cues @ scores.new_tensor(astuple(config.localization_weights))
    log_objectness = feature_map.objectness.flatten().log().clamp(-2, 1)
    scores = scores + config.localization_objectness_weight * (log_objectness - 0.5)
    scores = F.interpolate(scores.view(1, 1, *feature_map.grid), scale_factor=_LOCALIZATION_UPSAMPLING, mode="bilinear")
    weights = (scores[0, 0] - config.localization_threshold).clamp(0, config.localization_threshold)
    boxes = [compute_crop_box(weights)] if weights.any() or not masks else []
    left, top, right, bottom = zip(*boxes, *(compute_crop_box(mask.float()) for mask in masks), strict=True)
    return min(left), min(top), max(right), max(bottom)


def compute_cue_logits(
    photo: PhotoFeatures, target: TargetCategory, seeds: Sequence[Seed], labels: Sequence[FrameLabel] = ()
) -> Tensor:
    """Return the parts' logits [S] from every cue except the appearance models fitted to this photo."""
    config, class_scores = target.config, normalize_by_peak(target.compute_class_scores(photo.crop_features))
    columns = [
        photo.sample_crop_patches(torch.stack([class_scores, _compute_log_objectness(photo.crop_features)], 1)),
        photo.sample_full_patches(_compute_log_objectness(photo.full_features)[:, None]),
        (photo.get_centers_in_crop() - 0.5).norm(dim=1, keepdim=True),
    ]
    weights, bias = config.unseeded_weights, config.unseeded_bias
    if seeds:
        columns.append(photo.sample_crop_patches(transfer_labels(photo.crop_features, seeds)))
        weights, bias = config.seeded_weights, config.seeded_bias
    cues = torch.cat(columns, 1)
    logits = cues @ class_scores.new_tensor(astuple(weights)[: cues.shape[1]]) + bias
    if prompts := photo.crop_labels(labels):
        descriptors = SuperpixelDescriptors(photo.crop.feature_maps, photo.crop.anchors)
        scores = logits[None] / config.logit_scale + 0.5
        scores, constraint_logits = apply_label_constraints(
            scores, SuperpixelGraph(photo.crop), descriptors, {0: prompts}, target.random_seed
        )
        logits = ((scores - 0.5) * config.logit_scale + constraint_logits)[0]
    return logits


def _compute_log_objectness(feature_map: PatchFeatureMap) -> Tensor:
    return feature_map.objectness.flatten().log().clamp(*_LOG_OBJECTNESS_RANGE)


def compute_color_logits(photo: PhotoFeatures, probabilities: Tensor, random_seed: int) -> Tensor:
    """Return the parts' logits [S] under color mixtures fitted to their foreground `probabilities` [S]."""
    color, area = photo.superpixels.color[0], photo.superpixels.area[0]
    generator = torch.Generator().manual_seed(random_seed)
    samples = [
        color[sample_indices((weights + 1e-6) * area, _COLOR_SAMPLE_COUNT, generator)]
        for weights in (probabilities, 1 - probabilities)
    ]
    log_ratio = compute_color_log_ratio(fit_color_mixtures(torch.stack(samples)), color)
    return log_ratio.clamp(-_MAX_COLOR_LOGIT, _MAX_COLOR_LOGIT)


def _compute_self_training_scores(photo: PhotoFeatures, config: PhotoConfig, logits: Tensor) -> Tensor:
    """Regress the sign of `logits` [S] from the crop's confident patches. Return scores [S] in about [-1, 1]."""
    descriptors = photo.crop_features.get_descriptors()
    clamped = logits.clamp(-config.logit_scale, config.logit_scale)
    patch_logits = photo.pool_parts_to_patches(clamped)[: len(descriptors)]
    is_foreground = patch_logits > config.foreground_logit
    if not is_foreground.any():
        return torch.zeros_like(logits)
    is_confident = is_foreground | (patch_logits < config.background_logit)
    kernel = apply_rbf_kernel_(descriptors @ descriptors[is_confident].T)
    coefficients = fit_kernel_ridge(kernel[is_confident], patch_logits[is_confident].sign(), _SELF_TRAINING_RIDGE)
    return photo.sample_crop_patches(kernel @ coefficients[:, None])[:, 0]


def compute_potentials(
    photo: PhotoFeatures, target: TargetCategory, seeds: Sequence[Seed], cue_logits: Tensor
) -> Tensor:
    """Return θᵢ [S]: `cue_logits` [S] from `compute_cue_logits`, plus appearance models fitted to this photo."""
    config = target.config
    embedding = F.normalize(photo.pool_parts_to_patches(cue_logits > 0) @ normalize_tokens(photo.get_tokens()), dim=0)
    similarities = [embedding @ seed.embedding for seed in seeds if not seed.depth]
    novelty = 1 - linear_ramp(torch.stack([embedding.new_zeros(()), *similarities]).max(), *config.same_instance_range)
    logits = cue_logits + novelty * config.novel_instance_bias
    color_logits = compute_color_logits(photo, (_COLOR_LOGIT_SCALE * logits).sigmoid(), target.random_seed)
    self_training_scores = _compute_self_training_scores(photo, config, cue_logits)
    return logits + novelty * config.self_training_weight * self_training_scores + config.color_weight * color_logits
