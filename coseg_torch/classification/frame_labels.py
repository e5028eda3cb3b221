"""Labels as tensors, in coordinates relative to a frame's content box."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from coseg_torch.features.patch_features import Grid
from coseg_torch.features.superpixel_statistics import Superpixels, sum_per_superpixel

LabelKind = Literal["frame", "click", "box", "mask"]


@dataclass(frozen=True)
class FrameLabel:
    """A label of one category in one frame."""

    present: bool
    kind: LabelKind = "frame"
    mask: Tensor | None = None
    """The rasterized click, box or mask: bool [h, w] over the content box, never empty. None for kind "frame"."""

    def to_patch_coverage(self, grid: Grid) -> Tensor:
        """Compute the covered fraction of each patch, float32 [rows · columns], scaled to a maximum of 1."""
        assert self.mask is not None
        coverage = F.adaptive_avg_pool2d(self.mask[None].float(), grid).flatten()
        return coverage / coverage.max()

    def to_superpixel_mask(self, superpixels: Superpixels) -> Tensor:
        """Select the covered `superpixels` of one frame, as bool [S] with at least one True."""
        assert self.mask is not None
        _, height, width = superpixels.labels.shape
        resized = F.adaptive_avg_pool2d(self.mask[None].float(), (height, width))
        covered_area = sum_per_superpixel(superpixels.labels, resized[..., None])[0, :, 0]
        coverage = covered_area / superpixels.area[0].clamp(min=1)
        return coverage >= torch.clamp(coverage.max(), max=0.5)


LabelsByFrame = Mapping[int, Sequence[FrameLabel]]
"""One category's labels, by the frame's position in a clip."""
