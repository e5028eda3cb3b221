"""Cached features of a photo collection. Each photo's cache key depends on its own content only."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from coseg_torch.features.clip import ClipFeatures
from coseg_torch.features.patch_features import (
    FULL_FRAME_BOX,
    Box,
    PatchFeatureMap,
    compute_patch_grid,
    crop_image,
    encode_boxes,
)
from coseg_torch.media import Frame
from coseg_torch.models.color_encoder import ColorEncoder
from coseg_torch.models.gradient_encoder import GradientEncoder
from coseg_torch.models.registry import is_pretrained_encoder
from coseg_torch.photos.parts import PhotoFeatures, concatenate_features
from coseg_torch.photos.potentials import TargetCategory
from coseg_torch.photos.propagation import SeedPropagation, TargetPhoto
from coseg_torch.pipeline.context import RunContext
from coseg_torch.pipeline.frame_labels import rasterize_frame_labels
from coseg_torch.pipeline.video import VideoInput
from coseg_torch.pipeline.video_index import VideoIndex
from coseg_torch.utils.timing import time_stage

_COLOR_FEATURE_NORM = 0.45
"""The norm of the color features that are appended to a unit descriptor from a pretrained encoder."""
_GRADIENT_FEATURE_NORM = 0.67
"""The norm of the gradient features that are appended to a unit handcrafted descriptor."""


def read_photo(context: RunContext, video: VideoInput, frame_index: int) -> Frame:
    """Decode one photo at the working resolution."""
    source = video.source
    for frame in source.iter_frames(context.settings.features.working_pixels, [frame_index]):
        return frame
    raise OSError(f"{source.path}: photo {frame_index} can no longer be read; did the file change?")


@dataclass(frozen=True)
class PhotoCollection:
    """Photos are addressed by their position in `index`."""

    context: RunContext
    video: VideoInput
    index: VideoIndex
    on_crop: Callable[[int], None] = lambda _: None
    """Called with the position of each photo whose crop is requested."""

    def read_frame(self, position: int) -> Frame:
        return read_photo(self.context, self.video, self._get_frame_index(position))

    def get_feature_map(self, position: int) -> PatchFeatureMap:
        """Return the indexed features of the whole photo."""
        return self.video.get_feature_maps(self.context, self.index, [self._get_frame_index(position)])[0]

    def get_full_features(self, position: int) -> PatchFeatureMap:
        """Return the features of the whole photo, extended by the color or gradient features used for matching."""

        def compute_features() -> PatchFeatureMap:
            return self._append_matching_features(self.get_feature_map(position), self.read_frame(position).pixels)

        key = self.video.get_frame_key(self.context, "full", self._get_frame_index(position))
        return self.context.cache.get_or_compute(key, PatchFeatureMap, compute_features, self.context.device)

    def load_full_features(self, positions: Sequence[int]) -> dict[int, PatchFeatureMap]:
        return {position: self.get_full_features(position) for position in positions}

    def get_crop_features(self, position: int, box: Box) -> ClipFeatures:
        """Return the superpixels and features of `box` (left, top, right, bottom in [0, 1]) as a one-frame clip."""
        context = self.context
        self.on_crop(position)

        def compute_features() -> ClipFeatures:
            crop = crop_image(self.read_frame(position).pixels, box)
            grid = compute_patch_grid(crop.shape[1] / crop.shape[0], context.settings.features.closeup_patches)
            feature_map = self._append_matching_features(context.extractor.encode_frames([crop], grid), crop)
            return context.extractor([crop], [0], {0: feature_map})

        key = self.video.get_frame_key(context, "crop", self._get_frame_index(position), box)
        return context.cache.get_or_compute(key, ClipFeatures, compute_features, context.device)

    def build_targets(self, features: Mapping[int, PatchFeatureMap], category: str) -> dict[int, TargetPhoto]:
        """Attach the labels of `category` to the photos' full `features`, which are keyed by ascending position."""
        (labels,) = rasterize_frame_labels(self.video, self.index, list(features), [category], self.context.device)
        return {
            position: TargetPhoto(
                feature_map, self.video.get_source_id(self._get_frame_index(position)), labels.get(offset, ())
            )
            for offset, (position, feature_map) in enumerate(features.items())
        }

    def create_propagation(
        self, features: Mapping[int, PatchFeatureMap], target: TargetCategory, category: str
    ) -> SeedPropagation:
        """Set up the joint inference of `category` over the photos in `features`."""

        def load_crops(boxes: dict[int, Box]) -> Iterator[tuple[int, PhotoFeatures]]:
            for position, box in boxes.items():
                yield position, PhotoFeatures(features[position], box, self.get_crop_features(position, box))

        return SeedPropagation(self.build_targets(features, category), target, load_crops)

    def _get_frame_index(self, position: int) -> int:
        return int(self.index.frame_indices[position])

    def _append_matching_features(self, feature_map: PatchFeatureMap, pixels: np.ndarray) -> PatchFeatureMap:
        is_pretrained = is_pretrained_encoder(self.context.settings.features.descriptors)
        encoder = ColorEncoder() if is_pretrained else GradientEncoder()
        with time_stage("descriptors"):
            extra = encode_boxes([pixels], [FULL_FRAME_BOX], feature_map.grid, encoder, self.context.device)
            norm = _COLOR_FEATURE_NORM if is_pretrained else _GRADIENT_FEATURE_NORM
            return concatenate_features(feature_map, extra, norm)
