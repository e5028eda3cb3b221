import pytest
import torch

from benchmarks import reference
from coseg_torch.classification import noisy_or


@pytest.mark.parametrize("seed", range(5))
def test_instance_weights_are_the_gradient(seed, device):
    torch.manual_seed(seed)
    margins = (3 * torch.randn(40, 1 + 2 * seed, dtype=torch.float64)).to(device).requires_grad_()
    is_positive = (torch.rand(40) < 0.5).to(device)
    bag_probability = 1 - (1 - margins.sigmoid()).prod(1)
    torch.where(is_positive, bag_probability, 1 - bag_probability).log().sum().backward()
    torch.testing.assert_close(
        noisy_or.compute_instance_weights(margins, is_positive), margins.grad, rtol=1e-5, atol=1e-6
    )


@pytest.mark.parametrize("size", [1, 2, 10, 1000, 10_000])
@pytest.mark.parametrize("mean_margin", [-40, -10, 0, 15])
def test_noisy_or_agrees_with_float64(size, mean_margin, device):
    torch.manual_seed(size)
    margins = mean_margin + 2 * torch.randn(6, size)
    for label in (True, False):
        is_positive = torch.full((6,), label)
        expected = reference.compute_log_likelihood(margins.double().numpy(), is_positive.numpy())
        actual = noisy_or.compute_log_likelihood(margins.to(device), is_positive.to(device))
        assert float(actual) == pytest.approx(expected, rel=1e-4, abs=1e-5)
        assert noisy_or.compute_instance_weights(margins.to(device), is_positive.to(device)).isfinite().all()


def test_padding_does_not_change_bag_evidence():
    margins = torch.tensor([[0.5, -1.0]])
    assert noisy_or.compute_bag_evidence(
        torch.cat([margins, torch.full((1, 3), -torch.inf)], 1)
    ) == noisy_or.compute_bag_evidence(margins)
