"""SigLIP embeddings of a frame's regions. The regions are clusters of its patch descriptors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from coseg_torch.features.patch_features import PatchFeatureMap
from coseg_torch.models.protocols import SemanticImageEncoder
from coseg_torch.utils.image_ops import resize_image
from coseg_torch.utils.parallel import parallel_map
from coseg_torch.utils.tensor_ops import topk_mean, upload_array

REGION_EMBEDDINGS_VERSION = 1
"""Part of the cache key. Increment it when a change here alters the output."""


@dataclass(frozen=True)
class RegionConfig:
    region_count: int = 20
    kmeans_iterations: int = 8
    affinity_sharpness: float = 5.0
    """A region's embedding includes the others' by exp(this · cosine), so that a part is seen with its object."""
    novel_patch_count: int = 8
    max_novel_similarity: float = 0.45
    """A frame is novel if its `novel_patch_count` least familiar patches have a lower mean cosine to known patches."""
    frames_per_representative: int = 3
    """At most one in this many sampled frames of a shot is a representative frame."""
    chunk_size: int = 12
    """The number of a shot's sampled frames that are compared at once."""
    memory_size: int = 4
    """The number of a shot's earlier representative frames whose patches are known."""


REGION_CONFIG = RegionConfig()


@dataclass(frozen=True)
class RegionEmbeddings:
    """The R regions of one frame. They do not depend on any query or label."""

    tokens: Tensor
    """int8 [R, D]: the quantized embeddings."""
    assignment: Tensor
    """uint8 [rows, columns]: the region of each patch. Every region has a patch."""

    def get_embeddings(self) -> Tensor:
        """Return the unit embeddings, float32 [R, D]."""
        return F.normalize(self.tokens.float(), dim=1)

    def to_patches(self, values: Tensor) -> Tensor:
        """Expand per-region `values` [R, ...] to the patches [P, ...]."""
        return values[self.assignment.flatten().long()]

    def average_patches(self, values: Tensor) -> Tensor:
        """Average per-patch `values`, float32 [P], within each region. Returns float32 [R]."""
        membership = F.one_hot(self.assignment.flatten().long(), len(self.tokens)).float()
        return values @ membership / membership.sum(0)


def cluster_patches(descriptors: Tensor) -> Tensor:
    """Cluster unit `descriptors` [P, C] by spherical k-means into labels int64 [P] without gaps.

    The farthest-point initialization is deterministic, and gives a small distinct object a cluster of its own.
    """
    config, similarity = REGION_CONFIG, descriptors @ descriptors.T
    seeds = [similarity.sum(1).argmax(0, keepdim=True)]
    nearest = similarity[seeds[0]][0]
    for _ in range(config.region_count - 1):
        seeds.append(nearest.argmin(0, keepdim=True))
        nearest = torch.maximum(nearest, similarity[seeds[-1]][0])
    labels = similarity[:, torch.cat(seeds)].argmax(1)
    for _ in range(config.kmeans_iterations):
        centers = F.normalize(F.one_hot(labels, config.region_count).float().T @ descriptors, dim=1)
        labels = (descriptors @ centers.T).argmax(1)
    return labels.unique(return_inverse=True)[1]


def pool_regions(patch_embeddings: Tensor, feature_map: PatchFeatureMap) -> RegionEmbeddings:
    """Pool one frame's `patch_embeddings`, float32 [h, w, D], over the clusters of its `feature_map`."""
    descriptors = feature_map.get_descriptors()
    labels = cluster_patches(descriptors)
    membership = F.one_hot(labels).float().T
    aligned = F.interpolate(patch_embeddings.permute(2, 0, 1)[None], feature_map.grid, mode="bilinear")[0].flatten(1).T
    centers = F.normalize(F.normalize(membership, p=1, dim=1) @ descriptors - descriptors.mean(0), dim=1)
    affinity = (REGION_CONFIG.affinity_sharpness * centers @ centers.T).exp()
    embeddings = F.normalize(affinity @ (membership @ aligned), dim=1)
    return RegionEmbeddings(quantize_embeddings(embeddings), labels.view(feature_map.grid).byte())


def quantize_embeddings(embeddings: Tensor) -> Tensor:
    """Quantize `embeddings` [n, D] to int8, keeping only their directions. SigLIP's have a few large components."""
    return (127 * F.normalize(embeddings, p=torch.inf, dim=1)).round().char()


def encode_regions(
    images: Sequence[np.ndarray], feature_maps: Sequence[PatchFeatureMap], encoder: SemanticImageEncoder
) -> list[RegionEmbeddings]:
    """Compute the region embeddings of frames.

    Args:
        images: RGB frames of any size, each uint8 [H, W, 3].
        feature_maps: The patch features of each whole frame.
        encoder: Runs on the device of `feature_maps`.
    """

    def encode_frame(frame: tuple[np.ndarray, PatchFeatureMap]) -> RegionEmbeddings:
        image, feature_map = resize_image(frame[0], (encoder.image_size, encoder.image_size)), frame[1]
        return pool_regions(encoder(upload_array(image[None], feature_map.tokens.device))[0], feature_map)

    return list(parallel_map(encode_frame, zip(images, feature_maps, strict=True)))


def select_novel_frames(feature_maps: Sequence[PatchFeatureMap], references: Sequence[PatchFeatureMap]) -> list[int]:
    """Greedily select the frames of a shot that show something that no other selected frame does.

    Args:
        feature_maps: Consecutive sampled frames, each of one frame and all on one grid.
        references: Frames that were selected earlier in the shot. Without any, the middle frame is always selected.

    Returns:
        Indices into `feature_maps`.
    """
    config, selected = REGION_CONFIG, [] if references else [len(feature_maps) // 2]
    descriptors = torch.stack([feature_map.get_descriptors() for feature_map in feature_maps])
    known = torch.cat([one.get_descriptors() for one in references]) if references else descriptors[selected[0]]
    similarity = torch.full_like(descriptors[..., 0], -1)
    while len(selected) < -(-len(feature_maps) // config.frames_per_representative):
        similarity = torch.maximum(similarity, (descriptors @ known.T).amax(2))
        familiarity = -topk_mean(-similarity, config.novel_patch_count)[:, 0]
        if familiarity.min() >= config.max_novel_similarity:
            break
        selected.append(int(familiarity.argmin()))
        known = descriptors[selected[-1]]
    return selected
