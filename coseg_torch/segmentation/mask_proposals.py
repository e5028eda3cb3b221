"""SAM's mask proposals for regions of one image."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum

import cv2
import numpy as np
import torch
from torch import Tensor

from coseg_torch.media.arrays import get_image_size
from coseg_torch.models.protocols import MaskPredictor
from coseg_torch.segmentation.mask_ops import Region
from coseg_torch.utils.tensor_ops import upload_array


@dataclass(frozen=True)
class ProposalConfig:
    region_scale: float = 1.5
    region_padding: int = 48
    """A region's side is the object's times `region_scale`, plus this many pixels."""
    max_aspect_ratio: float = 2.0
    max_region_fraction: float = 0.6
    """A region with more of the image's area is replaced by the whole image, whose embedding can be shared."""
    max_logit: float = 6.0
    logit_bias: float = 1.0
    """Added to blended logits, because SAM's low-resolution masks erode thin parts."""
    edge_contrast: float = 8.0
    """The color difference, in gray levels, from which an image edge attracts a mask's outline."""
    min_blend_iou: float = 0.5
    """Proposals with this IoU to the selected one are averaged with it, so that a near tie changes little."""


PROPOSAL_CONFIG = ProposalConfig()


class PointType(IntEnum):
    """See `MaskPredictor.predict_masks`."""

    BACKGROUND = 0
    FOREGROUND = 1
    TOP_LEFT = 2
    BOTTOM_RIGHT = 3


Prompt = tuple[tuple[float, float, int], ...]
"""Points as (x, y, `PointType`), with x and y as fractions of a region."""


def make_point_prompt(points: Iterable[Iterable[float]], point_type: PointType = PointType.FOREGROUND) -> Prompt:
    return tuple((float(x), float(y), point_type) for x, y in points)


def make_box_prompt(top_left: Sequence[float], bottom_right: Sequence[float]) -> Prompt:
    return make_point_prompt([top_left], PointType.TOP_LEFT) + make_point_prompt([bottom_right], PointType.BOTTOM_RIGHT)


def make_bounding_box_prompt(mask: np.ndarray) -> Prompt:
    """Return the box of a bool `mask` that covers the prompted region."""
    return make_box_prompt(*(np.reshape(Region.from_mask(mask), (2, 2)) / get_image_size(mask)))


@dataclass(frozen=True)
class MaskProposals:
    """M candidate masks over one region, each flattened to P pixels."""

    logits: Tensor
    """float32 [M, P]."""
    masks: Tensor
    """float32 [M, P]: 1 where `logits` are positive, else 0."""
    quality: Tensor
    """float32 [M] in [0, 1]: SAM's predicted IoU, times the mask's stability under a change of threshold."""
    pairwise_iou: Tensor
    """float32 [M, M]."""

    def blend_best(self, log_weights: Tensor) -> Tensor:
        """Average the best proposal and those that overlap it by softmax(`log_weights` [M]). Returns logits [P]."""
        config, best = PROPOSAL_CONFIG, log_weights.argmax(0, keepdim=True)
        is_similar = (self.pairwise_iou[best][0] > config.min_blend_iou).index_fill(0, best, True)
        weights = log_weights.masked_fill(~is_similar, -torch.inf).softmax(0)
        return weights @ self.logits.clamp(-config.max_logit, config.max_logit) + config.logit_bias


def _apply_guided_filter(image: np.ndarray, mask: np.ndarray, radius: int) -> np.ndarray:
    """Filter a bool `mask` under the guidance of an RGB `image` (He et al., 2010), with a scalar color variance."""

    def compute_mean(values: np.ndarray) -> np.ndarray:
        return cv2.blur(values, (2 * radius + 1,) * 2)

    channels, target = cv2.split(image.astype(np.float32)), mask.astype(np.float32)
    means, target_mean = [compute_mean(channel) for channel in channels], compute_mean(target)
    variance = compute_mean(np.square(channels).sum(0)) - np.square(means).sum(0) + PROPOSAL_CONFIG.edge_contrast**2
    slopes = [
        (compute_mean(c * target) - mean * target_mean) / variance for c, mean in zip(channels, means, strict=True)
    ]
    intercept = target_mean - np.multiply(slopes, means).sum(0)
    return compute_mean(intercept) + np.multiply([compute_mean(slope) for slope in slopes], channels).sum(0)


class ProposalGenerator:
    """Runs SAM on regions of `image`, RGB uint8 [H, W, 3]. Embeddings and proposals are memoized."""

    def __init__(self, predictor: MaskPredictor, image: np.ndarray, device: torch.device) -> None:
        self._predictor, self._image, self.device = predictor, image, device
        self.image_size, self.mask_size = get_image_size(image), (predictor.mask_size, predictor.mask_size)
        self.full_region = Region(0, 0, *self.image_size)
        self._embeddings: dict[Region, Sequence[Tensor]] = {}
        self._outputs: dict[tuple[Region, Prompt], list[Tensor]] = {}

    def add_margin(self, box: Region) -> Region:
        """Return the region in which SAM sees an object with the bounding `box`."""
        config = PROPOSAL_CONFIG
        size = np.multiply(box.size, config.region_scale) + config.region_padding
        region = box.resize_within(size.clip(min=size.max() / config.max_aspect_ratio), self.image_size)
        return region if region.area < config.max_region_fraction * self.full_region.area else self.full_region

    def encode_region(self, region: Region) -> Sequence[Tensor]:
        if region not in self._embeddings:
            side = self._predictor.image_size
            interpolation = cv2.INTER_AREA if min(region.size) > side else cv2.INTER_CUBIC
            crop = cv2.resize(self._image[region.slices], (side, side), interpolation=interpolation)
            self._embeddings[region] = self._predictor.encode_image(upload_array(crop, self.device))
        return self._embeddings[region]

    def propose_masks(self, region: Region, prompts: Sequence[Prompt]) -> MaskProposals:
        """Return the proposals of all `prompts`, in their order. Prompts of equal length are decoded in one batch."""
        embedding, missing = self.encode_region(region), [p for p in prompts if (region, p) not in self._outputs]
        for length in {len(prompt) for prompt in missing}:
            batch = list(dict.fromkeys(prompt for prompt in missing if len(prompt) == length))
            points = upload_array(np.array(batch, np.float32), self.device)
            predicted = self._predictor.predict_masks(embedding, points[..., :2], points[..., 2].long())
            for prompt, *output in zip(batch, *(tensor.chunk(len(batch)) for tensor in predicted), strict=True):
                self._outputs[region, prompt] = output
        outputs = [self._outputs[region, prompt] for prompt in prompts]
        logits, predicted_iou = (torch.cat(parts) for parts in zip(*outputs, strict=True))
        logits = logits.flatten(1)
        masks, stability = (logits > 0).float(), (logits > 1).sum(1) / ((logits > -1).sum(1) + 1)
        intersection, area = masks @ masks.T, masks.sum(1)
        pairwise_iou = intersection / (area[:, None] + area - intersection).clamp(min=1)
        return MaskProposals(logits, masks, predicted_iou * stability, pairwise_iou)

    def sample_region(self, values: np.ndarray, region: Region) -> np.ndarray:
        """Resample float32 `values` [h, w], which cover the image at any resolution, to the proposals of `region`."""
        scale = np.divide(get_image_size(values), self.image_size)
        step = scale * region.size / self.mask_size
        matrix = np.column_stack([np.diag(step), scale * region[:2] + step / 2 - 0.5])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(values, matrix, self.mask_size, flags=flags, borderMode=cv2.BORDER_REPLICATE)

    def render_mask(self, logits: Tensor, region: Region) -> np.ndarray:
        """Return the bool mask [H, W] of the image from the `logits` [P] of `region`, snapped to its edges."""
        mask, radius = np.zeros(self.image_size[::-1], bool), max(1, round(max(region.size) / self.mask_size[0]))
        coarse = cv2.resize(logits.view(self.mask_size).cpu().numpy(), region.size) > 0
        if coarse.any():
            box = Region.from_mask(coarse)
            crop = box.resize_within(np.add(box.size, 8 * radius), region.size).slices
            snapped = _apply_guided_filter(self._image[region.slices][crop], coarse[crop], radius) > 0.5
            mask[region.slices][crop] = snapped if snapped.any() else coarse[crop]
        return mask
