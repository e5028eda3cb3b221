import cv2
import numpy as np
import pytest
import torch

from coseg_torch.features.boundary_saliency import compute_border_distance
from coseg_torch.features.clip import ClipFeatures
from coseg_torch.features.extractor import load_feature_extractor
from coseg_torch.features.patch_features import SuperpixelDescriptors
from coseg_torch.features.superpixel_statistics import compute_superpixel_statistics
from coseg_torch.segmentation.superpixel_graph import SuperpixelGraph
from coseg_torch.segmentation.unary_terms import build_saliency_terms
from coseg_torch.settings import Settings
from coseg_torch.utils.serialization import flatten_tensors, unflatten_tensors


def make_noise_image(seed):
    return cv2.resize(np.random.default_rng(seed).integers(40, 200, (32, 48, 3), np.uint8), (192, 128))


def make_disk_mask(center_x, radius=22):
    return cv2.circle(np.zeros((128, 192), np.uint8), (center_x, 64), radius, 1, -1) > 0


def extract_clip(frames, shot_ids, device):
    settings = Settings.from_preset("paper", superpixel_count=384).features
    return load_feature_extractor(settings, device, None)(frames, shot_ids, {})


@pytest.mark.parametrize("has_gap", [False, True])
def test_border_distance_is_positive_only_inside_a_closed_contour(has_gap, device):
    cells = torch.arange(225).view(15, 15)
    labels = cells.repeat_interleave(8, 0).repeat_interleave(8, 1)[None].short().to(device)
    superpixels = compute_superpixel_statistics(torch.zeros(1, 120, 120, 3, dtype=torch.uint8, device=device), labels)
    values = torch.zeros(15, 15)
    values[5:10, 5:10], values[6:9, 6:9] = 50, 0
    values[7, 5] = 0 if has_gap else 50
    distance = compute_border_distance(superpixels, values.view(1, -1, 1).to(device)).view(15, 15).cpu()
    assert distance[:5].max() == 0 and distance[5, 7] > 45
    assert distance[7, 7] == pytest.approx(0 if has_gap else 2 * distance[5, 7])


def test_saliency_finds_a_camouflaged_object_during_a_pan(device):
    expected = np.stack([make_disk_mask(80 + 3 * t) for t in range(8)])
    frames = [
        np.where(mask[..., None], np.roll(make_noise_image(1), 3 * t, 1), np.roll(make_noise_image(0), -2 * t, 1))
        for t, mask in enumerate(expected)
    ]
    clip = extract_clip(frames, [0] * 8, device)
    descriptors = SuperpixelDescriptors(clip.feature_maps, clip.anchors)
    terms = build_saliency_terms(SuperpixelGraph(clip), descriptors, None, False, {}, 0)
    labels = clip.superpixels.labels.flatten(1).long()
    predicted = (terms.logits > 0).gather(1, labels).view(expected.shape).cpu().numpy()
    assert (predicted & expected).sum() / (predicted | expected).sum() > 0.6


def test_boundary_cues_stop_at_a_cut_and_survive_serialization(device):
    frames = [
        np.where(make_disk_mask(80 + 3 * t)[..., None], np.roll(make_noise_image(1), 3 * t, 1), make_noise_image(0))
        for t in range(3)
    ]
    clip = extract_clip([*frames, frames[-1], frames[-1]], [0, 0, 0, 1, 1], device)
    restored = unflatten_tensors(ClipFeatures, flatten_tensors(clip.select_frames([2, 3]))).boundaries
    assert torch.equal(restored.color_distance, clip.boundaries.color_distance[2:4])
    assert restored.motion_saliency[0].max() > 0.8 and restored.motion_saliency[1].max() < 0.01
