import json

import pytest
import torch
from safetensors.torch import load_file

from coseg_torch.demo import Actor, Shot, make_static_trajectory, render_video
from coseg_torch.models.registry import locate_weights
from coseg_torch.models.sam2 import Sam2MaskPredictor

SIZE = Sam2MaskPredictor.image_size
POINTS = torch.tensor([[[0.5, 0.5], [0.0, 0.0]], [[0.15, 0.3], [0.85, 0.7]], [[0.45, 0.5], [0.1, 0.9]]])
POINT_TYPES = torch.tensor([[1, -1], [2, 3], [1, 0]])


@pytest.fixture(scope="module")
def directory(require_weights):
    require_weights("sam2")
    return locate_weights("sam2", None)


@pytest.fixture(scope="module")
def image():
    video = render_video([Shot([Actor("fish", make_static_trajectory(0.5, 0.5))])], 2, (SIZE, SIZE))
    return torch.from_numpy(video.pixels[0])


@pytest.fixture(scope="module")
@torch.inference_mode()
def expected(directory, image):
    """The logits and predicted IoUs of transformers' implementation, in float32."""
    transformers = pytest.importorskip("transformers", reason="needs the dev extra")
    config = json.loads((directory / "config.json").read_bytes())
    config["prompt_encoder_config"]["image_size"] = SIZE
    config["vision_config"]["backbone_feature_sizes"] = [[SIZE // stride] * 2 for stride in (4, 8, 16)]
    parts = {name: config[name] for name in ("vision_config", "prompt_encoder_config", "mask_decoder_config")}
    with torch.device("meta"):
        network = transformers.Sam2Model(transformers.Sam2Config(**parts)).eval()
    network.load_state_dict(load_file(directory / "model.safetensors"), assign=True, strict=False)
    pixels = (image / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    output = network(pixels.permute(2, 0, 1)[None], POINTS[None] * SIZE - 0.5, POINT_TYPES[None])
    return output.pred_masks.flatten(0, 2), output.iou_scores.flatten()


@torch.inference_mode()
def test_masks_match_transformers(directory, image, expected, device, precision):
    predictor, tolerance = Sam2MaskPredictor(directory, device), 0.005 if precision == "float32" else 0.5
    embedding = predictor.encode_image(image.to(device))
    logits, predicted_iou = predictor.predict_masks(embedding, POINTS.to(device), POINT_TYPES.to(device))
    tolerance = max(tolerance, 0.1 * (device.type == "cuda"))  # cuDNN convolves float32 in TF32
    assert (logits.cpu() - expected[0]).abs().mean() < tolerance
    assert (predicted_iou.cpu() - expected[1]).abs().max() < tolerance / 5
