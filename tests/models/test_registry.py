import pytest
import torch

from coseg_torch import CosegError
from coseg_torch.models import registry
from coseg_torch.models.weights import HubWeights
from coseg_torch.settings import DEFAULT_ENCODER


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("raft", "use --flow dis"),
        ("sam2", "use --preset paper"),
        ("siglip2", "use frame labels"),
        ("dinov2", "use --preset paper"),
    ],
)
def test_missing_weights_error_names_a_fallback(tmp_path, name, advice):
    with pytest.raises(CosegError, match=f"is missing; .*--weights DIR, or {advice}"):
        registry.locate_weights(name, tmp_path)


def test_unavailable_weights_fail_a_test_only_if_required(require_weights, monkeypatch):
    def raise_network_error(self):
        raise OSError("no network")

    monkeypatch.setattr(HubWeights, "fetch_files", raise_network_error)
    monkeypatch.setenv("COSEG_REQUIRE_WEIGHTS", "dinov2")
    with pytest.raises(CosegError, match="no network"):
        require_weights("dinov2")
    with pytest.raises(pytest.skip.Exception):
        require_weights("sam2")


def test_pretrained_encoder_loads_its_weights_on_the_first_call(tmp_path):
    encoder = registry.load_image_encoder(DEFAULT_ENCODER, torch.device("cpu"), tmp_path)
    assert encoder.patch_size == registry.IMAGE_ENCODERS[DEFAULT_ENCODER].patch_size
    with pytest.raises(CosegError, match="is missing"):
        encoder(torch.zeros(1, 28, 28, 3, dtype=torch.uint8))


@pytest.mark.parametrize("name", registry.IMAGE_ENCODERS)
def test_encoder_implements_the_protocol(name, require_weights, device):
    if registry.is_pretrained_encoder(name):
        require_weights(name)
    encoder = registry.load_image_encoder(name, device, None)
    shape = 2, 4 * encoder.patch_size, 5 * encoder.patch_size, 3
    images = torch.randint(256, shape, generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    descriptors, objectness = encoder(images.to(device))
    assert descriptors.dtype == objectness.dtype == torch.float32 and objectness.shape == (2, 20)
    torch.testing.assert_close(descriptors.norm(dim=2).cpu(), torch.ones(2, 20))
    torch.testing.assert_close(objectness.sum(1).cpu(), torch.ones(2))
