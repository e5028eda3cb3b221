"""Transfer of the user's masks, clicks and boxes through a shot, by matching patches between its sampled frames.

A patch has two values in [0, 1]: how surely it is the category, and how surely it is not. Both 0 mean unknown.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from coseg_torch.features.patch_features import Grid, PatchFeatureMap
from coseg_torch.segmentation.mask_ops import resize_mask
from coseg_torch.segmentation.prompt_masks import PromptedObjects
from coseg_torch.utils.image_ops import make_pixel_grid
from coseg_torch.utils.tensor_ops import linear_ramp, upload_array


@dataclass(frozen=True)
class LabelTransferConfig:
    temperature: float = 0.03
    """Of the softmax over the cosines of a patch's matches."""
    max_distance_penalty: float = 0.15
    """A match's cosine is reduced by its squared distance in frame sides, up to this. It tells equal objects apart."""
    cosine_ramp: tuple[float, float] = (0.4, 0.6)
    """The cosines of the best match between which a patch goes from unknown to fully known."""
    certainty_ramp: tuple[float, float] = (0.5, 0.9)
    """The values between which a label takes effect. Near an outline the class scores are the more accurate."""
    label_weight: float = 0.75
    """The weight of the transferred labels against the class scores."""
    target_margin: float = 0.15
    """Labels pull scores this far beyond 0 and 1, so that they outweigh any class score."""


LABEL_TRANSFER_CONFIG = LabelTransferConfig()


@dataclass(frozen=True)
class LabeledPatches:
    """N patches with transferred labels."""

    descriptors: Tensor
    """float32 [N, C], of unit length."""
    positions: Tensor
    """float32 [N, 2]: x and y as fractions of the content box."""
    values: Tensor
    """float32 [N, 2]."""

    @staticmethod
    def from_feature_map(feature_map: PatchFeatureMap, values: Tensor | None = None) -> "LabeledPatches":
        """Return the patches of a map with one row, by default all unknown. Its box is relative to the content box."""
        (rows, columns), (low, high) = feature_map.grid, feature_map.box[0].chunk(2)
        centers = (make_pixel_grid(rows, columns, low.device).flatten(0, 1) + 0.5) / low.new_tensor([columns, rows])
        values = torch.zeros_like(centers) if values is None else values
        return LabeledPatches(feature_map.get_descriptors(), low + centers * (high - low), values)


def compute_patch_labels(objects: PromptedObjects, grid: Grid, device: torch.device) -> Tensor:
    """Return the values, float32 [rows · columns, 2], that a frame's labels give its patches."""

    def compute_coverage(mask: np.ndarray) -> np.ndarray:
        """Return it relative to its peak, so that an object smaller than a patch labels that patch."""
        coverage = resize_mask(mask, grid[::-1]).ravel()
        return coverage / max(coverage.max(), 1e-6)

    object_ids, negative = objects.object_ids, compute_coverage(objects.excluded)
    coverages = (compute_coverage(object_ids == value) for value in np.unique(object_ids[object_ids > 0]))
    positive = sum(coverages, np.zeros_like(negative)).clip(max=1)
    return upload_array(np.stack([positive, 1 - positive if objects.is_complete else negative], 1), device)


def transfer_labels(query: LabeledPatches, memory: Sequence[LabeledPatches]) -> LabeledPatches:
    """Return `query` with the values of its best matches in `memory`."""
    config = LABEL_TRANSFER_CONFIG
    cosines = query.descriptors @ torch.cat([frame.descriptors for frame in memory]).T
    penalty = torch.cdist(query.positions, torch.cat([frame.positions for frame in memory])).square()
    weights = ((cosines - penalty.clamp(max=config.max_distance_penalty)) / config.temperature).softmax(1)
    values = weights @ torch.cat([frame.values for frame in memory])
    return replace(query, values=values * linear_ramp(cosines.amax(1, keepdim=True), *config.cosine_ramp))


def propagate_labels(frames: Iterable[tuple[PatchFeatureMap, Tensor | None]]) -> list[Tensor | None]:
    """Carry labels through a sequence of frames of one shot, in either temporal order.

    Args:
        frames: Each frame's whole-image features, and the result of `compute_patch_labels` if it has labels.

    Returns:
        Each frame's values, float32 [patches, 2], or None before the first labeled frame.
    """
    memory, results = list[LabeledPatches](), list[Tensor | None]()
    for feature_map, labels in frames:
        patches = LabeledPatches.from_feature_map(feature_map)
        patches = transfer_labels(patches, memory) if memory else patches
        if labels is not None:
            memory = [replace(patches, values=labels + F.relu(1 - labels.sum(1, keepdim=True)) * patches.values)]
        elif memory:
            memory = [memory[0], patches]  # the last labeled frame stays, which limits drift
        results.append(memory[-1].values if memory else None)
    return results


def correct_scores(scores: Tensor, values: Tensor) -> Tensor:
    """Pull normalized `scores` [...] toward the transferred labels `values` [..., 2]."""
    config = LABEL_TRANSFER_CONFIG
    positive, negative = linear_ramp(values, *config.certainty_ramp).unbind(-1)
    pull = positive * (1 + config.target_margin - scores) - negative * (scores + config.target_margin)
    return scores + config.label_weight * pull
