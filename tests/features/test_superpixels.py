from importlib.util import find_spec

import cv2
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from coseg_torch.features import superpixels
from coseg_torch.features.superpixel_statistics import compute_superpixel_statistics
from coseg_torch.features.superpixels import compute_analysis_size, fast_slic, tensor_slic
from coseg_torch.utils.image_ops import rgb_to_lab
from coseg_torch.utils.tensor_ops import gather_per_frame

aten = torch.ops.aten


class Tf32Emulation(TorchDispatchMode):
    """Truncates the operands of every matmul to TF32's ten mantissa bits."""

    matmul_count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket in (aten.mm, aten.bmm, aten.addmm, aten.baddbmm):
            self.matmul_count += 1
            args = (*args[:-2], *((x.view(torch.int32) & -8192).view(torch.float32) for x in args[-2:]))
        return function(*args, **kwargs or {})


def compute_color_error(images, labels):
    mean_colors = gather_per_frame(compute_superpixel_statistics(images, labels).color, labels)
    return (mean_colors - rgb_to_lab(images)).norm(dim=3).mean()


@pytest.mark.parametrize("slic", [tensor_slic, fast_slic])
def test_superpixels_do_not_cross_an_edge(slic, device):
    if slic is fast_slic and not find_spec("fast_slic"):
        pytest.skip("needs fast-slic")
    mask = cv2.circle(np.zeros((96, 128), np.uint8), (61, 45), 29, 1, -1) > 0
    image = torch.from_numpy(np.where(mask[..., None], (220, 40, 40), (40, 120, 60)).astype(np.uint8))
    labels = slic(image[None].to(device))[0].cpu().numpy()
    assert labels.min() >= 0 and labels.max() < 192 and len(np.unique(labels)) > 150
    foreground_fraction = np.bincount(labels.ravel(), mask.ravel()) / np.bincount(labels.ravel()).clip(1)
    assert ((foreground_fraction > 0.5)[labels] != mask).mean() < 0.003


@pytest.mark.parametrize("size", [(16, 16), (12, 200), (200, 12), (7680, 4320), (1, 5000)])
def test_analysis_size_is_valid_for_dis(size):
    width, height = compute_analysis_size(*size, 1620)
    assert min(width, height) >= 32 and width % 8 == height % 8 == 0 and 1400 < width * height / 64 < 1800


@pytest.mark.parametrize("size", [(432, 240), (3240, 32)])
def test_tensor_slic_is_exact_under_tf32(size, monkeypatch):
    image = cv2.resize(np.random.default_rng(0).integers(0, 256, (20, 40, 3), np.uint8), size)
    images = torch.from_numpy(image)[None]
    expected = tensor_slic(images)
    with Tf32Emulation():
        actual = tensor_slic(images)
    # The CIELAB conversion has a matmul too, which is inexact.
    assert compute_color_error(images, actual) < 1.01 * compute_color_error(images, expected)
    monkeypatch.setattr(superpixels, "rgb_to_lab", lambda rgb: rgb * 0.75 - 96)
    expected = tensor_slic(images)
    with Tf32Emulation() as mode:
        assert torch.equal(tensor_slic(images), expected)
    assert mode.matmul_count
