import torch

from coseg_torch.segmentation.appearance import compute_color_log_ratio, fit_color_mixtures, fit_logistic


def test_mixtures_separate_interleaved_colors(device):
    torch.manual_seed(0)
    centers = torch.tensor([[[20.0, 0, 0], [60, 30, 0]], [[40, 15, 0], [80, 45, 0]]])
    samples = (centers.repeat(1, 300, 1) + 2 * torch.randn(2, 600, 3)).to(device)
    ratio = compute_color_log_ratio(fit_color_mixtures(samples), samples)
    assert ratio[0].min() > 3 and ratio[1].max() < -3


def test_identical_mixtures_give_a_zero_log_ratio():
    samples = torch.full((2, 50, 3), 40.0)
    assert compute_color_log_ratio(fit_color_mixtures(samples), torch.rand(9, 3) * 100).abs().max() < 1e-3


def test_logistic_regression_reaches_its_optimum():
    torch.manual_seed(0)
    features = torch.randn(500, 3, dtype=torch.float64)
    targets = (features[:, 0] - 0.5 + torch.randn(500) > 0).double()
    coefficients = fit_logistic(features, targets, 0.01, steps=10).requires_grad_()
    loss = torch.nn.functional.binary_cross_entropy_with_logits(features @ coefficients[:3] + coefficients[3], targets)
    (loss + 0.005 * coefficients[:3].square().sum()).backward()
    assert coefficients.grad.abs().max() < 1e-5
