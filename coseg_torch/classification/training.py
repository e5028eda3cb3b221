"""Training of one category from pseudo-labels: a discriminant, Noisy-OR boosting and a presence threshold."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from coseg_torch.classification.category_model import Category, CategoryName, PatchClassifier, Prototypes
from coseg_torch.classification.mil_boost import Booster, predict_margins, train_booster
from coseg_torch.classification.noisy_or import BAG_SIZE
from coseg_torch.classification.presence import PRESENCE_CONFIG, LabelMemory, pool_top_patches
from coseg_torch.classification.pseudo_labels import LabeledFrame
from coseg_torch.classification.whitening import FeatureWhitener
from coseg_torch.features.patch_features import PatchFeatureMap
from coseg_torch.settings import LoopSettings
from coseg_torch.utils.tensor_ops import fit_kmeans, sample_indices, topk_mean, weighted_mean


@dataclass(frozen=True)
class TrainingConfig:
    hard_negative_count: int = 10
    """The number of best-scoring patches that are mined from each negative label."""
    hard_negative_weight: float = 0.4
    """Their total weight in the covariance, which makes the discriminant suppress them."""
    max_background_weight: float = 0.25
    """A patch with a lower pseudo-label weight also counts as background."""
    prompt_foreground_weight: float = 0.25
    """The share of a pseudo-label in the map that prompts SAM. The rest is a preliminary classifier's score."""
    min_mask_recall: float = 0.3
    """SAM's mask replaces a pseudo-label only if it covers this fraction of it."""
    prototype_weight_exponent: int = 4
    """Prototypes are sampled by this power of the pseudo-labels, whose edges include background."""
    prototype_count: int = 96
    prototype_sample_count: int = 2048
    fold_count: int = 4
    positive_bag_count: int = 400
    negative_bag_count: int = 800
    learner_fraction: float = 0.25
    """Of `LoopSettings.learners`. More stumps flatten the discriminant into steps, which cannot rank frames."""
    calibration_sample_count: int = 2000
    base_threshold: float = 0.35
    """The presence threshold on class scores. Lower raises recall, and accepts more similar classes."""
    reference_score: float = 0.71
    """The mean class score of detected frames at which the threshold equals `base_threshold`."""
    threshold_slope: float = 0.5
    """The change of the threshold per unit of that mean."""
    named_threshold: float = 0.42
    """The threshold under a fully trusted name, whose margin rejects the similar classes."""


TRAINING_CONFIG = TrainingConfig()


@dataclass(frozen=True)
class PatchTargets:
    """The training targets that one frame gives one category."""

    feature_map: PatchFeatureMap
    """Of one frame, with P patches."""
    source_id: int
    foreground: Tensor
    """float32 [P] in [0, 1]: each patch's weight as a positive."""
    background: Tensor
    """float32 [P] in [0, 1]: each patch's weight as a negative."""
    present: bool
    is_labeled: bool = True
    """False if the targets come from a name, not from a user's label."""

    @staticmethod
    def from_pseudo_label(frame: LabeledFrame, weights: Tensor) -> "PatchTargets":
        """Build the targets from the frame's `PseudoLabels.weights`, float32 [P] in [0, 1]."""
        if not frame.label.present:
            return PatchTargets(frame.feature_map, frame.source_id, torch.zeros_like(weights), weights, False)
        background = (1 - weights / TRAINING_CONFIG.max_background_weight).relu()
        return PatchTargets(frame.feature_map, frame.source_id, weights, background, True)

    def to_negative(self) -> "PatchTargets":
        """Turn the foreground into negative targets for another category."""
        return replace(self, foreground=torch.zeros_like(self.foreground), background=self.foreground, present=False)

    def compute_prompt_scores(self, classifier: PatchClassifier) -> Tensor:
        """Blend the foreground with the class scores of `classifier` into a map [P] in [0, 1] for SAM."""
        scores = classifier.compute_scores(self.feature_map.get_descriptors())
        scores = scores / topk_mean(scores * (self.foreground > 0.5), 3).clamp(min=0.1)
        return scores.clamp(0, 1).lerp(self.foreground, TRAINING_CONFIG.prompt_foreground_weight)

    def replace_with_mask(self, coverage: Tensor) -> "PatchTargets | None":
        """Return the targets of an object mask's `coverage` [P], or None if the mask misses the foreground."""
        config = TRAINING_CONFIG
        if weighted_mean(coverage, self.foreground, 0) < config.min_mask_recall:
            return None
        background = (1 - coverage / config.max_background_weight).relu() * (1 - self.foreground)
        return replace(self, foreground=coverage.square(), background=background)

    def pool_foreground(self) -> Tensor:
        """Compute the foreground's weighted mean descriptor, float32 [C]."""
        return weighted_mean(self.feature_map.get_descriptors(), self.foreground[:, None], 0)


@dataclass(frozen=True)
class UnlabeledFrames:
    """Sampled frames of one video."""

    feature_map: PatchFeatureMap
    source_id: int


def _average_by_source(descriptors: Tensor, source_ids: Tensor) -> Tensor:
    """Average `descriptors` [n, C] within each video, so that a video with many labels does not dominate."""
    return F.normalize((source_ids.unique()[:, None] == source_ids).float(), p=1, dim=1) @ descriptors


def _mine_hard_negatives(negatives: Sequence[PatchTargets], direction: Tensor, mean: Tensor) -> Tensor | None:
    """Collect the offsets [m, C] from `mean` of the patches that score best along `direction`, weighted by score."""
    if not negatives:
        return None
    config, mined = TRAINING_CONFIG, []
    for target in negatives:
        offsets = target.feature_map.get_descriptors() - mean
        top = ((offsets @ direction) + target.background.clamp(min=1e-3).log()).topk(config.hard_negative_count).indices
        mined.append(offsets[top] * target.background[top, None].round())
    offsets = torch.cat(mined)
    weights = F.normalize((offsets @ direction).clamp(min=0.05), p=1, dim=0)
    return offsets * (config.hard_negative_weight * weights[:, None]).sqrt()


@dataclass(frozen=True)
class _PatchSampler:
    """Samples patches from `targets`, each with the cross-validation fold of its video."""

    targets: Sequence[PatchTargets]
    fold_by_source: dict[int, int]
    generator: torch.Generator

    def sample_patches(self, weights: Sequence[Tensor], count: int) -> tuple[Tensor, Tensor]:
        """Sample descriptors [count, C] and folds [count] by each target's `weights` [P], about equally per target."""
        balanced = torch.cat([frame_weights / (frame_weights.sum() + 1) + 1e-12 for frame_weights in weights])
        indices = sample_indices(balanced, count, self.generator)
        tokens = torch.cat([target.feature_map.tokens.flatten(0, 2) for target in self.targets])
        ends = indices.new_tensor([len(frame_weights) for frame_weights in weights]).cumsum(0)
        fold_ids = indices.new_tensor([self.fold_by_source[target.source_id] for target in self.targets])
        return F.normalize(tokens[indices].float(), dim=1), fold_ids[torch.searchsorted(ends, indices, right=True)]


def _fit_prototypes(descriptors: Tensor, fold_ids: Tensor) -> Prototypes:
    """Cluster `descriptors` [n, C] separately in each fold, so that a fold can be held out."""
    folds = fold_ids.unique()
    count_per_fold = TRAINING_CONFIG.prototype_count // len(folds)
    centers = torch.cat([fit_kmeans(descriptors[fold_ids == fold], count_per_fold) for fold in folds])
    return Prototypes(F.normalize(centers, dim=1), folds.repeat_interleave(count_per_fold))


def _sample_bags(classifier: PatchClassifier, sampler: _PatchSampler) -> tuple[Tensor, Tensor]:
    """Eq. 3 and 7 with small bags: the instances' descriptors and folds, positive bags first.

    Negative bags favor the false positives of `classifier`.
    """
    config, hard_weights = TRAINING_CONFIG, []
    for target in sampler.targets:
        _, margins = classifier.compute_stump_inputs(target.feature_map.get_descriptors())
        hard_weights.append(target.background * margins.sigmoid().sqrt())
    foreground_weights = [target.foreground for target in sampler.targets]
    positives, positive_folds = sampler.sample_patches(foreground_weights, config.positive_bag_count * BAG_SIZE)
    negatives, negative_folds = sampler.sample_patches(hard_weights, config.negative_bag_count * BAG_SIZE)
    return torch.cat([positives, negatives]), torch.cat([positive_folds, negative_folds])


def _boost_classifier(classifier: PatchClassifier, sampler: _PatchSampler, learner_count: int) -> Booster:
    """Run Algorithm 1 from the margins of `classifier`, on out-of-fold prototype features."""
    descriptors, fold_ids = _sample_bags(classifier, sampler)
    features, initial_margins = classifier.compute_stump_inputs(descriptors)
    for fold in sorted(set(sampler.fold_by_source.values())):
        features[:, fold_ids == fold] = classifier.compute_stump_inputs(descriptors[fold_ids == fold], fold)[0]
    bags = torch.arange(len(descriptors), device=descriptors.device).view(-1, BAG_SIZE)
    is_positive = bags[:, 0] < TRAINING_CONFIG.positive_bag_count * BAG_SIZE
    return train_booster(features, initial_margins, None, bags, is_positive, learner_count)[0]


def _calibrate_classifier(classifier: PatchClassifier, foreground: Tensor, unlabeled: Tensor) -> PatchClassifier:
    """Set the calibration so that the descriptors `foreground` score 1 on average, and `unlabeled` 0."""
    high, low = (
        predict_margins(classifier.booster, *classifier.compute_stump_inputs(descriptors)).mean()
        for descriptors in (foreground, unlabeled)
    )
    return replace(classifier, calibration=torch.stack([torch.ones_like(low), -low]) / (high - low).clamp(min=1e-3))


def train_classifier(
    targets: Sequence[PatchTargets],
    samples: Sequence[UnlabeledFrames],
    whitener: FeatureWhitener,
    settings: LoopSettings,
    seed: int,
) -> PatchClassifier:
    """Train the patch classifier alone. The arguments are those of `train_category`."""
    config, mean = TRAINING_CONFIG, whitener.mean
    positives, negatives = [one for one in targets if one.present], [one for one in targets if not one.present]
    source_ids = torch.tensor([target.source_id for target in positives], device=mean.device)
    object_means = _average_by_source(torch.stack([target.pool_foreground() for target in positives]), source_ids)
    hard_negatives = _mine_hard_negatives(negatives, whitener.fit_discriminant(object_means), mean)

    sources = dict.fromkeys(target.source_id for target in [*positives, *negatives])
    fold_by_source = {source_id: index % config.fold_count for index, source_id in enumerate(sources)}
    sampler = _PatchSampler(targets, fold_by_source, torch.Generator().manual_seed(seed))
    core_weights = [target.foreground**config.prototype_weight_exponent for target in targets]
    foreground, foreground_folds = sampler.sample_patches(core_weights, config.prototype_sample_count)
    background_weights = [target.background for target in targets]
    background, background_folds = sampler.sample_patches(background_weights, config.prototype_sample_count)

    classifier = PatchClassifier(
        mean=mean,
        direction=whitener.fit_discriminant(object_means, hard_negatives),
        foreground=_fit_prototypes(foreground, foreground_folds),
        background=_fit_prototypes(background, background_folds),
        booster=Booster(source_ids[:0], source_ids[:0], mean[:0]),
        calibration=mean.new_zeros(2),
    )
    if settings.boosting:
        learner_count = max(1, round(config.learner_fraction * settings.learners))
        classifier = replace(classifier, booster=_boost_classifier(classifier, sampler, learner_count))
    return _calibrate_classifier(classifier, foreground, sample_descriptors(samples, config.calibration_sample_count))


def _build_label_memory(classifier: PatchClassifier, targets: Sequence[PatchTargets]) -> LabelMemory:
    labeled, candidates = [target for target in targets if target.is_labeled], [classifier.mean[None][:0]]
    for target in labeled:
        weights, descriptors = (
            target.foreground if target.present else target.background,
            target.feature_map.get_descriptors(),
        )
        # The classifier suppresses a similar class in an absent frame, but that is still what the label refers to.
        scores = classifier.compute_scores(descriptors) + (descriptors @ classifier.foreground.descriptors.T).amax(1)
        candidates.append(
            pool_top_patches(descriptors, scores[None] + weights.clamp(min=1e-3).log(), PRESENCE_CONFIG)[0]
        )
    offsets = F.normalize(torch.cat(candidates) - classifier.mean, dim=1)
    return LabelMemory(offsets, offsets.new_tensor([target.present for target in labeled], dtype=torch.bool))


def _estimate_threshold(classifier: PatchClassifier, samples: Sequence[UnlabeledFrames]) -> Tensor:
    """Raise the threshold where the category scores high throughout the collection, since similar classes then do."""
    config, frame_scores = TRAINING_CONFIG, []
    for sample in samples:
        scores = classifier.compute_scores(sample.feature_map.get_descriptors())
        frame_scores.append(
            topk_mean(scores.view(len(sample.feature_map.tokens), -1), PRESENCE_CONFIG.top_patch_count)[:, 0]
        )
    weights = torch.cat([(scores > config.base_threshold) / len(scores) for scores in frame_scores])
    mean_score = (weights @ torch.cat(frame_scores) + config.reference_score) / (weights.sum() + 1)
    return config.base_threshold + config.threshold_slope * (mean_score - config.reference_score)


def sample_descriptors(samples: Sequence[UnlabeledFrames], count: int = 20_000) -> Tensor:
    """Take about `count` unit descriptors, float32 [N, C], at a constant stride through `samples`."""
    stride = sum(sample.feature_map.objectness.numel() for sample in samples) // count | 1
    tokens = torch.cat([sample.feature_map.tokens.flatten(0, 2)[::stride] for sample in samples])
    return F.normalize(tokens.float(), dim=1)


def train_category(
    targets: Sequence[PatchTargets],
    samples: Sequence[UnlabeledFrames],
    whitener: FeatureWhitener,
    uses_saliency: bool,
    settings: LoopSettings,
    seed: int,
    name: CategoryName | None = None,
) -> Category:
    """Train one category.

    Args:
        targets: Its patch targets. At least one must be present.
        samples: Unlabeled frames of the collection, which calibrate the scores and the threshold.
        whitener: The collection's descriptor statistics.
        uses_saliency: See `Category.uses_saliency`.
        settings: Whether to boost, and with how many learners.
        seed: The random seed for sampling patches.
        name: See `Category.name`.

    Returns:
        The category on the device of `whitener`, without auto-context layers or exemplars.
    """
    classifier = train_classifier(targets, samples, whitener, settings, seed)
    objects = F.normalize(torch.stack([target.pool_foreground() for target in targets if target.present]), dim=1)
    objects = torch.cat([objects, F.normalize(objects.mean(0, keepdim=True), dim=1)])
    threshold = _estimate_threshold(classifier, samples)
    threshold = threshold + (name.trust if name else 0) * (TRAINING_CONFIG.named_threshold - threshold)
    return Category(
        classifier,
        _build_label_memory(classifier, targets),
        objects,
        threshold,
        torch.tensor(uses_saliency, device=objects.device),
        name=name,
    )
