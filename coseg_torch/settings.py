"""Frozen, validated settings, and the presets, each a set of values for the one pipeline.

Field names are public: they are keyword arguments of the API, and keys in `run.json` and the model file.
"""

from dataclasses import dataclass, fields, replace
from os import PathLike
from typing import Any, Literal, get_args, get_origin

from coseg_torch.errors import InputError

Preset = Literal["default", "fast", "best", "paper"]
FlowMethod = Literal["auto", "raft", "raft-large", "dis"]
SuperpixelMethod = Literal["auto", "tensor", "fast-slic"]

DEFAULT_ENCODER = "dinov2"


@dataclass(frozen=True)
class _ValidatedFields:
    """Validates each `Literal`, `bool`, `int` and `float` field against its annotation."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if get_origin(field.type) is Literal and value not in get_args(field.type):
                raise InputError(f"{field.name} must be one of {', '.join(get_args(field.type))}, not {value!r}")
            if field.type is bool and not isinstance(value, bool):
                raise InputError(f"{field.name} must be True or False, not {value!r}")
            if field.type in (int, float):
                minimum = 1 if field.type is int and field.default else 0
                if not isinstance(value, int if field.type is int else int | float) or not value >= minimum:
                    raise InputError(f"{field.name} must be a number of at least {minimum}, not {value!r}")


@dataclass(frozen=True)
class FeatureSettings(_ValidatedFields):
    """Every setting that affects the cached `ClipFeatures`."""

    descriptors: str = DEFAULT_ENCODER
    """A key of `models.registry.IMAGE_ENCODERS`, validated there. A saved model keeps the one it was trained with."""
    boundaries: bool = False
    """Compute saliency from color and motion boundaries, for encoders that have no attention."""
    flow: FlowMethod = "auto"
    superpixels: SuperpixelMethod = "auto"
    superpixel_count: int = 900
    """Per frame. The frame is analyzed at a size that gives each superpixel 8×8 pixels."""
    working_pixels: int = 854 * 480
    """Larger frames are downscaled to this area while they are decoded."""
    whole_patches: int = 300
    """The number of patches over a whole keyframe."""
    closeup_patches: int = 200
    """The number of patches over the crop around the object in a keyframe."""
    key_gap: float = 8.0
    """The keyframe interval in a static shot, in frames."""
    key_change: float = 1.0
    """How strongly zoom and flow error shorten the keyframe interval."""


@dataclass(frozen=True)
class LoopSettings(_ValidatedFields):
    """The loop of classifier training and segmentation. The boolean fields exist for the ablations."""

    rounds: int = 2
    """Each round refits the appearance model and solves the graph cut."""
    learners: int = 40
    """Weak learners per boosted classifier."""
    training_frames: int = 240
    """The number of unlabelled frames sampled to model the background. Every labelled frame is used in addition."""
    training_masks: int = 6
    """The most frames per category whose pseudo-labels SAM turns into whole objects for training."""
    boosting: bool = True
    """False keeps only the linear discriminant that initializes boosting."""
    context: bool = False
    """Add the paper's auto-context classifiers to each round."""
    spatial_learners: bool = True
    """False trains the auto-context classifiers with plain MILBoost instead of Spatial-MILBoost."""
    temporal_edges: bool = False
    """Add the paper's edges between temporal neighbors to the graph."""


@dataclass(frozen=True)
class Settings(_ValidatedFields):
    """The settings of one run. `Settings.from_preset("fast", rounds=2)` starts from a preset."""

    preset: Preset = "default"
    features: FeatureSettings = FeatureSettings()
    loop: LoopSettings = LoopSettings()
    naming: bool = True
    """Use SigLIP 2 to name categories and to confirm candidates."""
    mask_interval: float = 1.5
    """The longest time between two keyframes that SAM 2.1 segments, in seconds. 0 does without SAM."""
    seed: int = 0

    @property
    def uses_sam(self) -> bool:
        return self.mask_interval > 0

    @staticmethod
    def from_preset(preset: str = "default", photos: bool = False, /, **overrides: Any) -> "Settings":
        """Build the settings of a preset.

        Args:
            preset: One of `Preset`.
            photos: Use the preset's values for a photo collection, and reject overrides that apply only to videos.
            **overrides: Values for fields of this class, `FeatureSettings` or `LoopSettings`.

        Raises:
            InputError: An override is unknown or invalid.
        """
        base = Settings(preset=preset)  # type: ignore[arg-type]
        values = _PRESETS[preset] | overrides
        if photos:
            nested_fields = fields(FeatureSettings) + fields(LoopSettings)
            video_defaults = {field.name: field.default for field in nested_fields if field.name in _VIDEO_ONLY_FIELDS}
            if rejected := [name for name, value in video_defaults.items() if overrides.get(name, value) != value]:
                raise InputError(f"{', '.join(rejected)}: for videos, not photos")
            photo_values = _PHOTO_PRESETS.get(preset, _PHOTO_PRESETS["default"])
            values = _PRESETS[preset] | photo_values | video_defaults | overrides

        def apply_values(group: Any) -> Any:
            return replace(group, **{f.name: values.pop(f.name) for f in fields(group) if f.name in values})

        settings = apply_values(replace(base, features=apply_values(base.features), loop=apply_values(base.loop)))
        if values:
            raise InputError(f"unknown setting: {', '.join(values)}")
        return settings


@dataclass(frozen=True)
class Resources(_ValidatedFields):
    """The device, directories and workers of a run, and its frame stride."""

    device: Any = "auto"
    """`auto`, `cpu`, `cuda`, `cuda:N` or a `torch.device`."""
    weights: str | PathLike[str] | None = None
    """A directory that `coseg download` filled."""
    cache_dir: str | PathLike[str] | None = None
    """By default `coseg-cache` in the output directory."""
    cache_size: float = 20.0
    """In GB."""
    every: int = 1
    """Analyze every Nth frame, and the labelled ones."""
    workers: int = 0
    """The number of local Dask workers. With 0, everything runs in this process."""
    scheduler: str | None = None
    """The address of a Dask cluster that shares this file system."""

    @staticmethod
    def split_options(options: dict[str, Any]) -> tuple["Resources", dict[str, Any]]:
        """Return the `Resources` that `options` specify, and the remaining options."""
        remaining = dict(options)
        resources = Resources(**{f.name: remaining.pop(f.name) for f in fields(Resources) if f.name in remaining})
        if resources.workers and resources.scheduler:
            raise InputError("--workers starts a cluster and --scheduler joins one; give only one of them")
        return resources, remaining


_VIDEO_ONLY_FIELDS = ("boundaries", "key_gap", "key_change", "context", "spatial_learners", "temporal_edges")
_PHOTO_PRESETS: dict[str, dict[str, Any]] = {
    "default": {"superpixel_count": 2500, "closeup_patches": 500, "working_pixels": 1_600_000},
    "fast": {"superpixel_count": 1200, "closeup_patches": 220, "working_pixels": 1_600_000},
}
"""A photo has no adjacent frames to add detail, so its crop has more patches. Its superpixels cover only the crop."""
_PHOTO_PRESETS["paper"] = _PHOTO_PRESETS["default"] | {"descriptors": "colour"}  # matching adds gradient descriptors
_PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "fast": {
        "superpixel_count": 700,
        "whole_patches": 180,
        "closeup_patches": 120,
        "key_gap": 12.0,
        "mask_interval": 4.0,
        "training_masks": 4,
    },
    "best": {"mask_interval": 0.3, "superpixel_count": 1620, "key_gap": 4.0, "training_masks": 16},
    "paper": {
        "naming": False,
        "mask_interval": 0.0,
        "descriptors": "texture",
        "superpixel_count": 1620,
        "key_gap": 5.0,
        "boundaries": True,
        "flow": "dis",
        "rounds": 3,
        "context": True,
        "temporal_edges": True,
    },
}
