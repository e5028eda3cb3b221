"""The settings, device, weights and cache that all stages of a run share."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

from coseg_torch.features.extractor import FeatureExtractor, load_feature_extractor, resolve_feature_settings
from coseg_torch.models.registry import PRETRAINED_WEIGHTS, locate_weights
from coseg_torch.pipeline.feature_cache import FeatureCache
from coseg_torch.pipeline.fingerprints import compute_file_checksum
from coseg_torch.settings import Resources, Settings
from coseg_torch.utils.devices import select_device

INDEX_VERSION = 2
"""Increase it with any change to what an index holds: decoding, content boxes, cuts, sampling, features or format."""


@dataclass(frozen=True)
class RunContext:
    """Small and picklable, because it is sent to workers. `settings` contains no `auto` value."""

    settings: Settings
    device: torch.device
    weights_directory: Path | None
    cache: FeatureCache

    @staticmethod
    def create(settings: Settings, resources: Resources, output_directory: Path) -> "RunContext":
        """Select the device and resolve `auto` settings. The cache defaults to a subdirectory of the output."""
        device = select_device(resources.device)
        weights_directory = None if resources.weights is None else Path(resources.weights).absolute()
        cache_directory = Path(resources.cache_dir or output_directory / "coseg-cache").absolute()
        cache = FeatureCache(cache_directory, int(min(resources.cache_size, 1e9) * 1e9))
        settings = replace(settings, features=resolve_feature_settings(settings.features, device))
        return RunContext(settings, device, weights_directory, cache)

    @property
    def extractor(self) -> FeatureExtractor:
        return load_feature_extractor(self.settings.features, self.device, self.weights_directory)

    @cached_property
    def index_identity(self) -> tuple[object, ...]:
        """Everything except the pixels that determines an index. It is equal across releases, paths and devices."""
        name, checksums = self.settings.features.descriptors, []
        if name in PRETRAINED_WEIGHTS:
            directory = locate_weights(name, self.weights_directory)
            checksums = [compute_file_checksum(directory / file) for file in PRETRAINED_WEIGHTS[name].files]
        return INDEX_VERSION, name, self.settings.features.whole_patches, checksums

    @cached_property
    def feature_identity(self) -> tuple[object, ...]:
        """The feature settings, the device type, and the size and time of each file in `weights_directory`."""
        paths = sorted(self.weights_directory.glob("*/*")) if self.weights_directory else []
        statuses = [path.stat() for path in paths if path.is_file()]
        return self.settings.features, self.device.type, [(status.st_size, status.st_mtime) for status in statuses]

    def check_weights(self, needs_flow: bool = True) -> None:
        """Locate or download the weights of every network, so that missing ones fail before any heavy work."""
        features = self.settings.features
        is_needed = {
            features.descriptors: True,
            features.flow: needs_flow,
            "sam2": self.settings.uses_sam,
            "siglip2": self.settings.naming,
        }
        for name in is_needed:
            if is_needed[name] and name in PRETRAINED_WEIGHTS:
                locate_weights(name, self.weights_directory)
