"""Handcrafted patch descriptors from gradients, for matching photos without pretrained weights."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from coseg_torch.models.color_encoder import ColorEncoder

_ORIENTATION_COUNT = 8
_FLAT_BIN_VALUE = 2.0
"""The value of one extra, constant bin, which keeps normalization from amplifying noise in flat regions."""


class GradientEncoder:
    """An `ImageEncoder` like dense RootSIFT: orientation histograms of each patch and its eight neighbors.

    The objectness is that of `ColorEncoder`.
    """

    patch_size = 2 * ColorEncoder.patch_size

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        dy, dx = torch.gradient(images.float().mean(3), dim=(1, 2))
        bin_width = 2 * math.pi / _ORIENTATION_COUNT
        orientations = torch.arange(_ORIENTATION_COUNT, device=images.device)[:, None, None] * bin_width
        votes = (torch.atan2(dy, dx)[:, None] - orientations).cos().relu().pow(4) * dy.hypot(dx)[:, None]
        histograms = F.pad(F.avg_pool2d(votes, self.patch_size), (0, 0, 0, 0, 0, 1), value=_FLAT_BIN_VALUE)
        descriptors = F.unfold(F.pad(histograms, (1, 1, 1, 1), mode="replicate"), 3).mT
        return F.normalize(descriptors.sqrt(), dim=2), ColorEncoder()(images[:, ::2, ::2])[1]
