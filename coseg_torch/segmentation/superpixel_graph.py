"""The spatial and temporal neighborhoods of a clip's superpixels."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from coseg_torch.features.clip import ClipFeatures
from coseg_torch.features.patch_features import PatchFeatureMap
from coseg_torch.features.saliency import compute_motion_saliency
from coseg_torch.segmentation.appearance import compute_color_affinity
from coseg_torch.segmentation.auto_context import (
    RAY_COUNT,
    average_along_tracks,
    build_sampling_structure,
    flatten_temporal_neighbors,
)
from coseg_torch.segmentation.graph_cut import Edges, build_spatial_edges
from coseg_torch.utils.tensor_ops import gather_per_frame

_SURROUND_RING_COUNT = 3
"""The rings of the sampling structure that form a superpixel's surround."""
_COLOR_BANDWIDTH = 10.0
"""The CIELAB distance within which two superpixels count as the same color."""


class SuperpixelGraph:
    """The graph on a clip of T frames with S superpixels each. Every property is computed on first use."""

    def __init__(self, clip: ClipFeatures) -> None:
        self.clip, self.superpixels = clip, clip.superpixels

    def with_crops(self, crops: Sequence[PatchFeatureMap]) -> "SuperpixelGraph":
        """Return a copy whose clip also has the feature maps `crops`. It shares the properties computed so far."""
        graph = copy(self)
        graph.clip = replace(self.clip, feature_maps=(*self.clip.feature_maps, *crops))
        return graph

    @cached_property
    def spatial_edges(self) -> Edges:
        return build_spatial_edges(self.superpixels)

    @cached_property
    def temporal_neighbors(self) -> Tensor:
        """int64 [2, T·S]: see `flatten_temporal_neighbors`."""
        return flatten_temporal_neighbors(self.clip.temporal_neighbors)

    @cached_property
    def sampling_structure(self) -> Tensor:
        """int16 [T, S, 41]: see `build_sampling_structure`."""
        return build_sampling_structure(self.superpixels)

    @cached_property
    def neighbors(self) -> Tensor:
        """int32 [D, T·S]: the node indices of the adjacent superpixels."""
        area = self.superpixels.area
        frame_starts = torch.arange(len(area), device=area.device, dtype=torch.int32)[:, None, None] * area.shape[1]
        return (frame_starts + self.superpixels.neighbors).flatten(0, 1).T.contiguous()

    @cached_property
    def surround(self) -> Tensor:
        """int64 [T, S, n]: the superpixels under the inner rings of the sampling structure."""
        return build_sampling_structure(self.superpixels, slice(1, 1 + _SURROUND_RING_COUNT * RAY_COUNT)).long()

    @cached_property
    def color_affinity(self) -> Tensor:
        """float32 [T, S, n] in (0, 1]: the color similarity to each superpixel of the `surround`."""
        channels = self.superpixels.color.unbind(2)
        differences = [gather_per_frame(channel, self.surround).sub_(channel[..., None]) for channel in channels]
        return compute_color_affinity(differences, _COLOR_BANDWIDTH)

    @cached_property
    def motion_saliency(self) -> Tensor:
        """float32 [T, S] in [0, 1]: motion relative to the camera, smoothed temporally."""
        return self.smooth_temporally(compute_motion_saliency(self.clip))

    def smooth_temporally(self, values: Tensor) -> Tensor:
        """Average `values`, float32 [T, S], along each superpixel's chain of temporal neighbors."""
        return average_along_tracks(values, self.temporal_neighbors)

    def smooth_by_color(self, values: Tensor) -> Tensor:
        """Average `values`, float32 [T, S], over each superpixel and its `surround`, weighted by `color_affinity`."""
        weighted_sum = (gather_per_frame(values, self.surround) * self.color_affinity).sum(2)
        return (weighted_sum + values) / (self.color_affinity.sum(2) + 1)

    def dilate_mask(self, mask: Tensor) -> Tensor:
        """Dilate `mask`, bool [T, S], by the second ring of the sampling structure."""
        return gather_per_frame(mask, self.surround[:, :, RAY_COUNT : 2 * RAY_COUNT]).any(2) | mask
