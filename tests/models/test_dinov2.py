import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from coseg_torch.models.dinov2 import Dinov2Encoder
from coseg_torch.models.registry import locate_weights


@pytest.fixture(scope="module")
def weights_directory(require_weights):
    require_weights("dinov2")
    return locate_weights("dinov2", None)


@pytest.fixture(scope="module")
def images(fish_frames):
    return torch.from_numpy(fish_frames[:, 30:114, 80:206].copy())


@pytest.fixture(scope="module")
def fish_frames():
    from coseg_torch.demo import Actor, Shot, make_linear_trajectory, render_video

    return render_video([Shot([Actor("fish", make_linear_trajectory(0.6, 0.44, 0.4, 0.52))])], 3).pixels


@torch.inference_mode()
def test_descriptors_match_timm(weights_directory, images, device, precision):
    timm = pytest.importorskip("timm", reason="needs the dev extra")
    with torch.device("meta"):
        reference = timm.create_model("vit_small_patch14_reg4_dinov2", dynamic_img_size=True).eval()
    reference.load_state_dict(load_file(weights_directory / "model.safetensors"), assign=True)
    mean, std = (torch.tensor(reference.pretrained_cfg[key]) for key in ("mean", "std"))
    expected = reference.forward_features(((images / 255 - mean) / std).permute(0, 3, 1, 2))[:, 5:]
    descriptors, objectness = Dinov2Encoder(weights_directory, device)(images.to(device))
    assert F.cosine_similarity(descriptors.cpu(), expected, dim=2).mean() > (0.99 if "int8" in precision else 0.999)
    assert torch.allclose(objectness.sum(1).cpu(), torch.ones(3))


@torch.inference_mode()
def test_descriptors_do_not_depend_on_the_other_images(weights_directory, images, device, precision):
    encoder, images = Dinov2Encoder(weights_directory, device), images.to(device)
    assert all(torch.equal(a[1:], b) for a, b in zip(encoder(images), encoder(images[1:]), strict=True))
