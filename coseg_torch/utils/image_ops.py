"""Image operations: resizing, color conversion, filtering and warping."""

from functools import lru_cache

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from coseg_torch.utils.tensor_ops import upload_array


def resize_image(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize `image` [H, W, ...] to `size`, a (width, height), with antialiasing.

    Sampling at twice `size` and halving is several times faster than area interpolation of the whole image.
    """
    return cv2.resize(cv2.resize(image, (2 * size[0], 2 * size[1])), size, interpolation=cv2.INTER_AREA)


def rgb_to_lab(rgb: Tensor) -> Tensor:
    """Convert channels-last `rgb` [..., 3] in [0, 255] to float CIELAB [..., 3], with L in [0, 100]."""
    from kornia import color

    return color.rgb_to_lab((rgb / 255).reshape(-1, 3).T[..., None])[..., 0].T.reshape(rgb.shape)


def make_pixel_grid(height: int, width: int, device: torch.device) -> Tensor:
    """Return the (x, y) index of every pixel, float32 [height, width, 2]."""
    axes = (torch.arange(length, device=device, dtype=torch.float32) for length in (width, height))
    return torch.stack(torch.meshgrid(*axes, indexing="xy"), -1)


def box_filter(values: Tensor, radius: int) -> Tensor:
    """Average float `values` [B, C, H, W] over a square of side 2 · `radius` + 1, ignoring pixels outside the image."""
    kernel_size = 2 * radius + 1
    values = F.avg_pool2d(values, (kernel_size, 1), 1, (radius, 0), count_include_pad=False)
    return F.avg_pool2d(values, (1, kernel_size), 1, (0, radius), count_include_pad=False)


@lru_cache(maxsize=16)
def _get_sampling_transform(height: int, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return each pixel in `grid_sample`'s coordinates, [height, 2 · width], and a pixel's size there, [2 · width].

    With x and y interleaved in the last dimension, operations on them vectorize.
    """
    scale = upload_array(np.tile(np.array([2 / width, 2 / height], np.float32), width), device)
    return (make_pixel_grid(height, width, device).flatten(1) + 0.5) * scale - 1, scale


def warp_by_flow(targets: Tensor, flow: Tensor) -> Tensor:
    """Warp target images back to the source frames, with bilinear sampling and border replication.

    Args:
        targets: Float32 [B, C, H, W].
        flow: The (x, y) displacement from source to target in pixels, float32 [B, H, W, 2].

    Returns:
        `targets` sampled at each pixel plus its `flow`, float32 [B, C, H, W].
    """
    _, height, width, _ = flow.shape
    origin, scale = _get_sampling_transform(height, width, flow.device)
    grid = torch.addcmul(origin, flow.flatten(2), scale).view(-1, height, width, 2)
    return F.grid_sample(targets, grid, "bilinear", "border", align_corners=False)
