"""Stand-ins for the networks, and the flat-colored scenes that they segment exactly."""

import cv2
import numpy as np
import torch
import torch.nn.functional as F

from coseg_torch.features.patch_features import PatchFeatureMap, quantize_features
from coseg_torch.segmentation.mask_proposals import PointType, ProposalGenerator

NETWORKS = "dinov2", "sam2", "siglip2"
"""What every preset but `paper` needs on the CPU."""
CPU = torch.device("cpu")
SCENE_SIZE = 320, 240
GRAY, RED, BLUE, YELLOW = (110, 110, 110), (220, 30, 30), (30, 60, 220), (240, 230, 50)
_PALETTE = torch.tensor([GRAY, RED, BLUE, YELLOW], dtype=torch.float32)


def make_disc(x, y, radius, size=SCENE_SIZE):
    rows, columns = np.indices(size[::-1])
    return np.hypot(columns - x, rows - y) <= radius


def make_rectangle(left, top, right, bottom, size=SCENE_SIZE):
    mask = np.zeros(size[::-1], bool)
    mask[top:bottom, left:right] = True
    return mask


def render_shapes(*shapes):
    """Paint each (mask, color) on gray, the later ones in front."""
    image = np.full((*shapes[0][0].shape, 3), GRAY, np.uint8)
    for mask, color in shapes:
        image[mask] = color
    return image


def _quantize_colors(image):
    return torch.cdist(image.flatten(0, 1).float(), _PALETTE).argmin(1).view(image.shape[:2])


class FakeMaskPredictor:
    """Proposes the connected regions of one color under a prompt's foreground points, or at its box's center.

    The gray background is proposed only if no point is on a shape.
    """

    image_size = mask_size = 112

    def __init__(self):
        self.encode_count = 0

    def encode_image(self, image):
        self.encode_count += 1
        colors, regions = _quantize_colors(image).numpy(), np.zeros(image.shape[:2], np.int32)
        for color in range(1, len(_PALETTE)):
            components = cv2.connectedComponents((colors == color).view(np.uint8))[1]
            regions = np.where(components > 0, components + regions.max(), regions)
        return [torch.from_numpy(regions)]

    def predict_masks(self, embedding, points, point_types):
        masks = []
        for prompt, types in zip(points, point_types, strict=True):
            targets = prompt[types == PointType.FOREGROUND]
            targets = targets if len(targets) else prompt[types >= PointType.TOP_LEFT].mean(0, keepdim=True)
            x, y = (targets * self.mask_size).long().clamp(0, self.mask_size - 1).T
            regions = embedding[0][y, x]
            masks.append(torch.isin(embedding[0], regions[regions > 0] if regions.any() else regions))
        return torch.stack(masks) * 12.0 - 6, torch.full((len(masks),), 0.9)


def create_fake_generator(image):
    return ProposalGenerator(FakeMaskPredictor(), image, CPU)


def encode_color_patches(image, grid=(15, 20)):
    """Return a one-row feature map whose descriptors are the patches' color histograms."""
    one_hot = F.one_hot(_quantize_colors(torch.from_numpy(image)), 16).float().permute(2, 0, 1)
    descriptors = F.normalize(F.adaptive_avg_pool2d(one_hot, grid), dim=0).permute(1, 2, 0)[None]
    return PatchFeatureMap(quantize_features(descriptors), torch.ones(1, *grid), torch.tensor([[0.0, 0, 1, 1]]))


def install_fake_predictor(monkeypatch):
    """Make runs and previews use a `FakeMaskPredictor`, so that the keyframe path needs no weights."""
    monkeypatch.setattr("coseg_torch.pipeline.object_masks.load_mask_predictor", lambda *_: FakeMaskPredictor())
    monkeypatch.setattr("coseg_torch.pipeline.context.RunContext.check_weights", lambda *_, **__: None)
