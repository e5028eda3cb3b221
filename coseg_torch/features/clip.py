"""The output of feature extraction."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from coseg_torch.features.boundary_saliency import BoundaryCues
from coseg_torch.features.motion import DenseFlow
from coseg_torch.features.patch_features import KeyframeAnchors, PatchFeatureMap
from coseg_torch.features.superpixel_statistics import Superpixels

TensorDataclass = TypeVar("TensorDataclass")


def index_fields(batch: TensorDataclass, index: Tensor | slice) -> TensorDataclass:
    """Index every field of a dataclass of tensors along dimension 0."""
    instance: Any = batch
    return replace(instance, **{field.name: getattr(instance, field.name)[index] for field in fields(instance)})


def concatenate_fields(batches: Sequence[TensorDataclass]) -> TensorDataclass:
    """Concatenate one or more dataclasses of tensors, field by field, along dimension 0."""
    first: Any = batches[0]
    return replace(first, **{f.name: torch.cat([getattr(batch, f.name) for batch in batches]) for f in fields(first)})


@dataclass(frozen=True)
class ClipFeatures:
    """The features of T frames of one video, with S superpixels per frame. A photo is a clip of one frame."""

    superpixels: Superpixels
    shot_ids: Tensor
    """int64 [T]: equal for frames with no cut between them."""
    temporal_neighbors: Tensor
    """int16 [T, S, 2]: the corresponding superpixel in the previous and the next frame, or -1."""
    flow: Tensor
    """float32 [T, S, 2]: the mean (x, y) flow to the next frame, in pixels."""
    residual_speed: Tensor
    """float32 [T, S]: the speed after camera motion compensation, in pixels per frame."""
    keyframe_indices: Tensor
    """int64 [K]: ascending, in [0, T)."""
    feature_maps: tuple[PatchFeatureMap, ...]
    """The map of the whole keyframes, followed by the maps of any crops that were added for a category."""
    anchors: KeyframeAnchors
    boundaries: BoundaryCues | None = None
    """Set if `FeatureSettings.boundaries` is. Saliency then comes from these cues instead of the attention."""
    dense_flow: DenseFlow | None = None
    """At the superpixels' resolution. `select_frames` drops it."""

    def __len__(self) -> int:
        return len(self.shot_ids)

    def select_frames(self, indices: list[int]) -> "ClipFeatures":
        """Return the frames at ascending `indices` in [0, T), with the keyframes they refer to. A gap becomes a cut."""
        index = torch.tensor(indices, device=self.shot_ids.device)
        starts_shot = (index.diff(prepend=index[:1] - 2) != 1) | (self.shot_ids[index] != self.shot_ids[index - 1])
        at_cut = torch.stack([starts_shot, starts_shot.roll(-1)], 1)
        anchors = index_fields(self.anchors, index)
        used_keyframes, renumbered = anchors.keyframe_index.unique(return_inverse=True)
        keyframe_indices = torch.searchsorted(index, self.keyframe_indices[used_keyframes])
        return ClipFeatures(
            superpixels=index_fields(self.superpixels, index),
            shot_ids=starts_shot.cumsum(0) - 1,
            temporal_neighbors=self.temporal_neighbors[index].masked_fill(at_cut[:, None], -1),
            flow=self.flow[index],
            residual_speed=self.residual_speed[index],
            keyframe_indices=keyframe_indices.clamp(max=len(indices) - 1),
            feature_maps=tuple(index_fields(feature_map, used_keyframes) for feature_map in self.feature_maps),
            anchors=replace(anchors, keyframe_index=renumbered),
            boundaries=self.boundaries and index_fields(self.boundaries, index),
        )
