"""Pixel masks from superpixel logits. Only a band of pixels along the boundary is reclassified."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from coseg_torch.features.clip import index_fields
from coseg_torch.features.superpixel_statistics import Superpixels
from coseg_torch.features.superpixels import CELL_SIZE
from coseg_torch.segmentation.appearance import compute_color_affinity
from coseg_torch.segmentation.mask_ops import remove_small_components
from coseg_torch.utils.image_ops import box_filter
from coseg_torch.utils.parallel import parallel_map
from coseg_torch.utils.tensor_ops import gather_per_frame, run_in_batches, upload_array


@dataclass(frozen=True)
class RefinementConfig:
    min_logit_magnitude: float = 0.2
    """Of a superpixel whose data terms disagree with the cut."""
    temperature: float = 2.0
    """Applied to the logits before they are blurred."""
    logit_bias: float = 0.8
    color_weight: float = 2.2
    color_bandwidth: float = 6.5
    """The CIELAB distance from a pixel to a superpixel of the same color."""
    edge_bandwidth: float = 10.0
    """The CIELAB distance between adjacent pixels across an edge."""
    band_margin: float = 0.17
    """Pixels whose blurred probability is further than this from 0 and 1 are reclassified."""
    max_growth_radius: int = 5
    """How far the mask may grow, in quarters of a superpixel."""
    color_smoothing: float = 0.01
    """Additive smoothing of the foreground and background color likelihoods."""
    min_affinity: float = 0.03
    """The affinity of adjacent pixels across an edge."""
    smoothing_iterations: int = 3
    peak_fraction: float = 0.9
    """The mask threshold is this fraction of the frame's highest probability, if that is below 0.5."""
    vote_weight: float = 1.0
    """Probability per unit of the warped keyframe masks' vote. Above 0.5, a certain vote keeps a thin part."""


REFINEMENT_CONFIG = RefinementConfig()
_LAB_SCALE_AND_OFFSET = np.array([[100 / 255, 1, 1], [0, 128, 128]], np.float32)
"""From OpenCV's uint8 CIELAB to CIELAB."""
_BYTES_PER_PIXEL = 40
_SURROUND_OFFSETS = [(x * CELL_SIZE, y * CELL_SIZE) for x in range(-2, 3) for y in range(-2, 3) if abs(x) + abs(y) < 4]
_NEIGHBOR_OFFSETS = [(x, y) for x in (-1, 0, 1) for y in (-1, 0, 1) if x or y]


def align_logits_with_mask(logits: Tensor, mask: Tensor) -> Tensor:
    """Clamp the data terms' `logits`, float32 [T, S], so that they are positive exactly on `mask`, bool [T, S]."""
    margin = REFINEMENT_CONFIG.min_logit_magnitude
    return torch.where(mask, logits.clamp(min=margin), logits.clamp(max=-margin))


def _compute_color_logits(superpixels: Superpixels, logits: Tensor, nodes: Tensor, colors: Tensor) -> Tensor:
    """Compute the log-likelihood ratio [n] of pixel `colors` [3, n] among the superpixels around their `nodes` [n]."""
    config, smoothing = REFINEMENT_CONFIG, REFINEMENT_CONFIG.color_smoothing
    offsets = upload_array(np.array(_SURROUND_OFFSETS, np.float32), logits.device)[:, None]
    frame_starts = torch.arange(len(logits), device=logits.device)[:, None, None] * logits.shape[1]
    surround = superpixels.get_labels_at(superpixels.centroid[:, None] + offsets) + frame_starts
    surround = surround.transpose(0, 1).flatten(1).index_select(1, nodes)
    channels = superpixels.color.flatten(0, 1).T.contiguous()
    differences = [channel.take(surround).sub_(value) for channel, value in zip(channels, colors, strict=True)]
    affinity = compute_color_affinity(differences, config.color_bandwidth)
    probability = logits.sigmoid().take(surround)
    foreground, foreground_count = (affinity * probability).sum(0), probability.sum(0)
    background = (affinity.sum(0) - foreground).clamp(min=0) / (len(_SURROUND_OFFSETS) - foreground_count + smoothing)
    return ((foreground / (foreground_count + smoothing) + smoothing) / (background + smoothing)).log()


def _upsample_probabilities(superpixels: Superpixels, logits: Tensor, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Blur the superpixels' probabilities to `size` (height, width), and find the uncertain band. Each is [B, H, W]."""
    config, labels = REFINEMENT_CONFIG, superpixels.labels.long()[:, None]
    coarse = gather_per_frame((logits / config.temperature).sigmoid(), labels)
    coarse = F.avg_pool2d(coarse, 4, 2, 1, count_include_pad=False)
    dilated = box_filter(F.avg_pool2d(gather_per_frame((logits > 0).float(), labels), 2), config.max_growth_radius)
    coarse = coarse * (dilated > 0)
    is_uncertain = (coarse > config.band_margin) & (coarse < 1 - config.band_margin)
    band = F.interpolate(is_uncertain.byte(), size, mode="nearest-exact")
    return F.interpolate(coarse, size, mode="bilinear")[:, 0], band[:, 0]


def _convert_to_lab(images: Sequence[np.ndarray], device: torch.device) -> Tensor:
    """Convert RGB `images` to OpenCV's uint8 CIELAB, as [3, B·H·W]."""
    planes = np.empty((3, len(images), *images[0].shape[:2]), np.uint8)

    def convert_image(index: int) -> None:
        cv2.split(cv2.cvtColor(images[index], cv2.COLOR_RGB2Lab), list(planes[:, index]))

    list(parallel_map(convert_image, range(len(images))))
    return upload_array(planes, device).flatten(1)


def _compute_pixel_probabilities(images: Sequence[np.ndarray], superpixels: Superpixels, logits: Tensor) -> Tensor:
    """Compute probabilities [B, H, W]: blurred logits, corrected by local color, then smoothed within edges."""
    config, device = REFINEMENT_CONFIG, logits.device
    (height, width, _), (_, label_height, label_width) = images[0].shape, superpixels.labels.shape
    probability, band = _upsample_probabilities(superpixels, logits, (height, width))
    frame, y, x = band.nonzero().unbind(1)
    pixel_indices = (frame * height + y) * width + x

    label_y, label_x = (2 * y + 1) * label_height // (2 * height), (2 * x + 1) * label_width // (2 * width)
    nodes = frame * logits.shape[1] + superpixels.labels[frame, label_y, label_x]
    lab = _convert_to_lab(images, device)
    lab_scale, lab_offset = upload_array(_LAB_SCALE_AND_OFFSET, device)[..., None]
    colors = lab.index_select(1, pixel_indices)
    color_logits = _compute_color_logits(superpixels, logits, nodes, colors * lab_scale - lab_offset)
    band_logits = probability.take(pixel_indices).logit(1e-3) * config.temperature + config.logit_bias
    probability.put_(pixel_indices, (band_logits + config.color_weight * color_logits).sigmoid())

    stride = max(1, round(width / label_width))
    offset_x, offset_y = upload_array(np.array(_NEIGHBOR_OFFSETS) * stride, device).T[..., None]
    neighbor_rows = (y + offset_y).clamp_(0, height - 1).add_(frame * height)
    neighbors = neighbor_rows.mul_(width).add_((x + offset_x).clamp_(0, width - 1))
    differences = [
        plane.take(neighbors).float().sub_(value).mul_(scale)
        for plane, value, scale in zip(lab, colors, lab_scale, strict=True)
    ]
    affinity = compute_color_affinity(differences, config.edge_bandwidth).add_(config.min_affinity)
    affinity /= affinity.sum(0)
    for _ in range(config.smoothing_iterations):
        probability.put_(pixel_indices, probability.take(neighbors).mul_(affinity).sum(0))
    return probability


def refine_masks(
    images: Sequence[np.ndarray],
    superpixels: Superpixels,
    logits: Tensor,
    size: tuple[int, int],
    votes: Tensor | None = None,
) -> list[np.ndarray]:
    """Turn superpixel logits into pixel masks that follow the images' edges.

    Args:
        images: B RGB images, uint8 [H, W, 3], of one shape.
        superpixels: Their superpixels, S to an image.
        logits: Foreground logits, float32 [B, S].
        size: The masks' width and height.
        votes: `WarpedMasks.compute_votes` for these images, float32 [B, h, w].

    Returns:
        B masks, bool [height, width]. A mask is empty exactly when none of its logits is positive.
    """

    def refine_batch(batch: slice) -> tuple[Tensor]:
        probability = _compute_pixel_probabilities(images[batch], index_fields(superpixels, batch), logits[batch])
        if votes is not None:
            upsampled = F.interpolate(votes[batch, None], probability.shape[1:], mode="bilinear")[:, 0]
            floor = 1e-3 * probability  # keeps the peak of a frame that the cut filled against all votes
            probability = probability.add_(upsampled, alpha=REFINEMENT_CONFIG.vote_weight).clamp_(max=1).maximum(floor)
        if probability.shape[1:] != size[::-1]:
            probability = F.interpolate(probability[:, None], size[::-1], mode="bilinear")[:, 0]
        threshold = (REFINEMENT_CONFIG.peak_fraction * probability.amax((1, 2), keepdim=True)).clamp(max=0.5)
        is_empty = (logits[batch] <= 0).all(1)[:, None, None]
        return (probability >= threshold.clamp(min=1e-6).masked_fill(is_empty, torch.inf),)

    masks = run_in_batches(refine_batch, len(images), _BYTES_PER_PIXEL * size[0] * size[1], logits.device)[0]
    return list(parallel_map(remove_small_components, masks.cpu().numpy()))
