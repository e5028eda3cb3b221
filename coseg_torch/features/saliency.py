"""Category-independent saliency from motion, objectness and boundaries: the paper's initial probability maps."""

import torch
from torch import Tensor

from coseg_torch.features.boundary_saliency import BoundaryCues
from coseg_torch.features.clip import ClipFeatures
from coseg_torch.features.motion import normalize_speed
from coseg_torch.features.patch_features import SuperpixelDescriptors
from coseg_torch.features.superpixel_statistics import Superpixels
from coseg_torch.utils.tensor_ops import topk_mean

_PEAK_FRACTION = 0.01
"""A cue's peak in a frame is the mean of this fraction of its highest values."""
_MIN_SPEED = 0.15
"""The `min_speed` of `normalize_speed`, in pixels per frame."""
_OBJECTNESS_SATURATION = 0.4
"""Objectness saturates at this fraction of its peak, so that an object's less attended parts count too."""
_LANDMARK_COUNT = 1200
"""Kernel regression uses about this many patches."""
_KERNEL_GAMMA = 10.0
"""Its kernel is exp(_KERNEL_GAMMA · (cosine − 1))."""
_BORDER_START = 0.9
"""The frame border starts at this fraction of the distance from the center to the edge."""
_BORDER_PENALTY = 20.0
"""The decay rate of the interior score with the fraction of similar superpixels that lie on the border."""
_STATIC_WEIGHT = 0.05
"""The weight of a static region, relative to a moving one."""
_ATTENTION_CENTER_BIAS = 0.7
"""The decay rate of the center prior in `compute_attention_saliency`."""
_SIMILAR_REGION_EXPONENT = 0.7
"""The weight of similar superpixels, against a superpixel's own cue, in their geometric mean."""
_MAX_BLANK_CONTRAST = 2.0
"""A frame is blank if all its superpixels are within this CIELAB distance of its median color."""
_COLOR_DISTANCE_SATURATION = 0.5
"""The color enclosure saturates at this fraction of the frame's peak distance to the border."""
_COLOR_EXPONENT = 0.3
"""The exponent of the color enclosure in `compute_boundary_saliency`. That of motion is 1."""
_OBJECTNESS_EXPONENT = 0.3
"""The exponent of the objectness there."""
_BOUNDARY_CENTER_BIAS = 0.4
"""The decay rate of the center prior there."""
_CUE_FLOOR = 0.02
"""Added to each cue there, so that the other cues decide where one is 0."""


def _compute_peak(values: Tensor, fraction: float = _PEAK_FRACTION) -> Tensor:
    return topk_mean(values, round(fraction * values.shape[1])) + 1e-6


def _compute_center_prior(superpixels: Superpixels, decay_rate: float) -> Tensor:
    return torch.exp(-decay_rate * (superpixels.get_normalized_centroid() * 2 - 1).square().sum(2))


def _compute_objectness(clip: ClipFeatures, descriptors: SuperpixelDescriptors) -> Tensor:
    """Return the encoder's objectness per superpixel, [T, S] in [0, 1]."""
    patch_objectness = torch.cat([feature_map.objectness.flatten() for feature_map in clip.feature_maps])
    objectness = descriptors.interpolate_patches(patch_objectness[:, None])[..., 0]
    return (objectness / (_OBJECTNESS_SATURATION * _compute_peak(objectness))).clamp(max=1)


def _average_over_similar(values: Tensor, area: Tensor, descriptors: SuperpixelDescriptors) -> Tensor:
    """Kernel regression: average `values` [T, S] over the whole clip, weighted by `area` and descriptor similarity."""
    patches = descriptors.patches
    stride = len(patches) // _LANDMARK_COUNT | 1
    sums = torch.stack([descriptors.accumulate_to_patches(values * area), descriptors.accumulate_to_patches(area)], 1)
    kernels = ((chunk @ patches[::stride].T).sub_(1).mul_(_KERNEL_GAMMA).exp_() for chunk in patches.split(4096))
    totals = torch.cat([kernel @ sums[::stride] for kernel in kernels])
    return descriptors.interpolate_patches(totals[:, :1] / totals[:, 1:].clamp(min=1e-20))[..., 0]


def compute_motion_saliency(clip: ClipFeatures) -> Tensor:
    """Return each superpixel's normalized speed relative to the camera, float32 [T, S] in [0, 1]."""
    return normalize_speed(clip.residual_speed, _MIN_SPEED)


def compute_interior_score(superpixels: Superpixels, descriptors: SuperpixelDescriptors) -> Tensor:
    """Return float32 [T, S] in [0, 1]: near 1 where no similar superpixel of the clip lies on the frame border."""
    on_border = (superpixels.get_normalized_centroid() * 2 - 1).abs().amax(2) > _BORDER_START
    return torch.exp(-_BORDER_PENALTY * _average_over_similar(on_border.float(), superpixels.area, descriptors))


def find_blank_frames(superpixels: Superpixels) -> Tensor:
    """Return bool [T]: whether each frame has one uniform color."""
    contrast = (superpixels.color - superpixels.color.median(1, keepdim=True).values).norm(dim=2)
    return (contrast * (superpixels.area > 0)).amax(1) < _MAX_BLANK_CONTRAST


def compute_attention_saliency(
    clip: ClipFeatures, descriptors: SuperpixelDescriptors, interior_score: Tensor, allowed: Tensor | float = 1.0
) -> Tensor:
    """Sec. 3.1: map each frame's most object-like region, from the encoder's objectness and motion.

    Args:
        clip: The features of T frames.
        descriptors: The descriptors of `clip`.
        interior_score: The result of `compute_interior_score`, float32 [T, S] in [0, 1].
        allowed: A factor in [0, 1] that restricts where the region may lie, broadcastable to [T, S].

    Returns:
        Saliency, float32 [T, S] in [0, 1]. It is 0 in blank frames and empty superpixels.
    """
    superpixels, motion = clip.superpixels, compute_motion_saliency(clip)
    is_nonempty = superpixels.area > 0
    # In a frame with motion, a large object may touch the border. Without, only the border identifies the background.
    static_score = torch.maximum(interior_score, _compute_peak(motion))
    cue = (
        _compute_objectness(clip, descriptors)
        * (motion + _STATIC_WEIGHT * static_score)
        * _compute_center_prior(superpixels, _ATTENTION_CENTER_BIAS)
        * allowed
        * is_nonempty
    )
    cue = cue / _compute_peak(cue, _PEAK_FRACTION / 2)
    local_cue = cue + superpixels.average_neighbors(cue)
    similar_cue = _average_over_similar(cue, superpixels.area, descriptors)
    saliency = local_cue.pow(1 - _SIMILAR_REGION_EXPONENT) * similar_cue.pow(_SIMILAR_REGION_EXPONENT) * is_nonempty
    saliency = (saliency / _compute_peak(saliency, _PEAK_FRACTION / 2)).clamp(max=1)
    return saliency * ~find_blank_frames(superpixels)[:, None]


def compute_boundary_saliency(
    clip: ClipFeatures, boundaries: BoundaryCues, descriptors: SuperpixelDescriptors, interior_score: Tensor
) -> Tensor:
    """Sec. 3.1 without a network: map the regions that move and that boundaries separate from the frame border.

    A textureless interior has no measurable flow. It inherits its contour's if it also contrasts with the background.

    Args:
        clip: The features of T frames.
        boundaries: The boundary cues of `clip`.
        descriptors: The descriptors of `clip`.
        interior_score: The result of `compute_interior_score`, float32 [T, S] in [0, 1].

    Returns:
        Non-negative, unnormalized saliency, float32 [T, S]. It is 0 in blank frames and empty superpixels.
    """
    superpixels, objectness = clip.superpixels, _compute_objectness(clip, descriptors)
    saturation_distance = _COLOR_DISTANCE_SATURATION * _compute_peak(boundaries.color_distance)
    color_enclosure = (boundaries.color_distance / saturation_distance).clamp(max=1)
    contrast = objectness * interior_score * color_enclosure
    motion_enclosure = boundaries.motion_enclosure / _compute_peak(boundaries.motion_enclosure)
    interior_motion = motion_enclosure * (contrast / _compute_peak(contrast)).clamp(max=1)
    motion = torch.maximum(boundaries.motion_saliency / _compute_peak(boundaries.motion_saliency), interior_motion)
    return (
        (motion + _CUE_FLOOR)
        * (color_enclosure + _CUE_FLOOR) ** _COLOR_EXPONENT
        * (objectness + _CUE_FLOOR) ** _OBJECTNESS_EXPONENT
        * _compute_center_prior(superpixels, _BOUNDARY_CENTER_BIAS)
        * (superpixels.area > 0)
        * ~find_blank_frames(superpixels)[:, None]
    )
