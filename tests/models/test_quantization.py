import pytest
import torch
import torch.nn.functional as F

from coseg_torch.models.quantization import QuantizedLinear, quantize_rows


def make_layer_inputs(seed):
    """A weight, a bias, and tokens whose magnitudes differ by a factor of up to a million."""
    generator = torch.Generator().manual_seed(seed)
    weight, bias, tokens = (torch.randn(shape, generator=generator) for shape in [(24, 64), (24,), (2, 9, 64)])
    return weight, bias, tokens * 10 ** (6 * torch.rand(2, 9, 1, generator=generator) - 3)


@pytest.mark.parametrize("seed", range(5))
def test_rounding_error_is_at_most_half_a_step(seed):
    rows = make_layer_inputs(seed)[2].flatten(0, 1)
    values, scales = quantize_rows(rows)
    assert ((values * scales - rows).abs() <= 0.501 * scales).all() and (values.abs().amax(1) == 127).all()


@pytest.mark.parametrize("seed", range(5))
def test_outlier_tokens_do_not_affect_other_tokens(seed):
    weight, bias, tokens = make_layer_inputs(seed)
    layer, expected = QuantizedLinear(weight, bias), F.linear(tokens, weight, bias)
    outputs = layer(tokens)
    assert ((outputs - expected).norm(dim=2) < 0.02 * (expected - bias).norm(dim=2)).all()
    assert torch.equal(outputs[1, :3], layer(tokens[1, :3]))


def test_zero_token_gives_the_bias():
    weight, bias, _ = make_layer_inputs(0)
    assert torch.equal(QuantizedLinear(weight, bias)(torch.zeros(1, 64))[0], bias)
