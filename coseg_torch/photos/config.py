"""The tuned values of the photo method. They depend on cosine similarities, so each image encoder has its own set.

A similarity is the cosine between the mean descriptors of a region and of a seed's foreground.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class CueWeights:
    """The logit per unit of each cue of a part. The last two cues exist only with seeds: see `transfer_labels`."""

    class_score: float
    crop_log_objectness: float
    photo_log_objectness: float
    center_distance: float
    seed_regression: float = 0.0
    seed_nearest_neighbors: float = 0.0


@dataclass(frozen=True)
class LocalizationWeights:
    """The weights of the class score and of both outputs of `transfer_labels` in the map that positions a crop."""

    class_score: float
    seed_regression: float
    seed_nearest_neighbors: float


@dataclass(frozen=True)
class PhotoConfig:
    """The defaults are tuned for DINOv2."""

    unseeded_weights: CueWeights = CueWeights(7.0, 0.4, 0.3, 0.0)
    unseeded_bias: float = -3.7
    seeded_weights: CueWeights = CueWeights(0.6, 0.18, 0.25, 0.0, 3.4, 4.1)
    seeded_bias: float = -4.15
    same_instance_range: tuple[float, float] = (0.78, 0.92)
    """The similarities to a labeled object over which a region changes from another instance to the same instance."""
    novel_instance_bias: float = 1.0
    """Added to the logits of another instance, because the cues miss the parts of it that no label showed."""
    self_training_weight: float = 2.5
    """For another instance, the weight of a regression fitted to the photo's own confident patches."""
    color_weight: float = 0.55
    """The weight of the color mixtures fitted to the photo."""
    foreground_logit: float = 1.0
    """A patch above this logit is confident foreground."""
    background_logit: float = -3.0
    """A patch below this logit is confident background."""
    logit_scale: float = 9.0
    """The logit per unit of the normalized score that clicks and boxes correct."""

    localization_weights: LocalizationWeights = LocalizationWeights(0.2, 0.55, 0.25)
    localization_objectness_weight: float = 0.06
    localization_threshold: float = 0.33
    """The normalized score above which a patch is included in the crop."""

    min_seed_similarity: float = 0.4
    """A photo is cropped and segmented if one of its patches has this similarity to a seed's foreground."""
    min_model_logit: float = -1.0
    """It is also segmented if the category model's presence logit exceeds this."""
    retry_similarity_gain: float = 0.05
    """It is segmented again only if a new seed's similarity exceeds that of all earlier seeds by this much."""
    presence_threshold: float = 0.53
    """The similarity above which a region is the category."""
    presence_temperature: float = 0.04
    """The change of similarity that changes the presence logit by 1."""
    model_logit_weight: float = 0.5
    """The weight of the category model's logit in the presence logit."""
    min_seed_logit: float = 3.3
    """The presence logit above which a photo becomes a seed."""
    min_refinement_logit: float = -6.0
    """The presence logit below which a photo is excluded from later rounds."""
    depth_penalty: float = 0.015
    """Subtracted from the similarity for each step between a seed and a label, to stop drift to other objects."""
    max_seeds: int = 3
    """The maximum number of labeled seeds that one photo uses, and of propagated seeds."""


_COLOR_CONFIG = PhotoConfig(
    unseeded_weights=CueWeights(5.5, 1.0, 0.0, -3.8),
    unseeded_bias=-1.0,
    seeded_weights=CueWeights(0.0, 0.5, 0.1, -3.8, 7.0, 0.3),
    seeded_bias=-2.3,
    novel_instance_bias=0.0,
    self_training_weight=0.0,
    localization_weights=LocalizationWeights(0.0, 0.9, 0.1),
    presence_threshold=0.78,
    model_logit_weight=0.15,
)

PHOTO_CONFIGS = {
    "colour": _COLOR_CONFIG,
    "texture": replace(_COLOR_CONFIG, presence_threshold=0.65, model_logit_weight=0.3),  # its cosines are lower
}
"""By `FeatureSettings.descriptors`, for the handcrafted encoders. Pretrained encoders use `PhotoConfig()`."""
