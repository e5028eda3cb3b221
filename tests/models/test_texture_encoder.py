import pytest
import torch

from coseg_torch.models.texture_encoder import TextureEncoder, compute_fourier_features


def test_fourier_features_approximate_a_gaussian_kernel():
    torch.manual_seed(0)
    points = torch.nn.functional.normalize(torch.randn(1, 20) + torch.rand(60, 1) * torch.randn(60, 20), dim=1)
    features = compute_fourier_features(points)
    assert features.norm(dim=1) == pytest.approx(1, abs=1e-5)
    assert (features @ features.T - (3 * (points @ points.T - 1)).exp()).abs().mean() < 0.04


def test_descriptors_distinguish_the_orientation_of_stripes(device):
    stripes = (torch.arange(64) // 4 % 2 * 120 + 60).byte()[:, None, None].expand(64, 64, 3)
    images = torch.stack([stripes, stripes.roll(4, 0), stripes.transpose(0, 1)]).to(device)
    descriptors, objectness = TextureEncoder()(images)
    horizontal, shifted, vertical = descriptors[:, 27]
    assert horizontal @ shifted > 0.95 and horizontal @ vertical < 0.85
    assert objectness.sum(1).cpu() == pytest.approx(1)
