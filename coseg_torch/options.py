"""The keyword arguments that the public functions share, typed for editors. settings.py validates their values."""

from os import PathLike
from typing import TYPE_CHECKING, TypedDict

from coseg_torch.settings import FlowMethod, SuperpixelMethod

if TYPE_CHECKING:
    import torch


class Options(TypedDict, total=False):
    """One key for each field of `Resources`, `Settings`, `FeatureSettings` and `LoopSettings`, which describe them."""

    device: "str | torch.device"
    weights: str | PathLike[str] | None
    cache_dir: str | PathLike[str] | None
    cache_size: float
    every: int
    workers: int
    scheduler: str | None

    seed: int
    naming: bool
    mask_interval: float

    descriptors: str
    boundaries: bool
    flow: FlowMethod
    superpixels: SuperpixelMethod
    superpixel_count: int
    working_pixels: int
    whole_patches: int
    closeup_patches: int
    key_gap: float
    key_change: float

    rounds: int
    learners: int
    training_frames: int
    training_masks: int
    boosting: bool
    spatial_learners: bool
    context: bool
    temporal_edges: bool
