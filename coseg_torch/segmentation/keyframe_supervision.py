"""SAM's masks on sparse keyframes of a clip, as the supervision of Eq. 1 on the frames between them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor

from coseg_torch.features.motion import DenseFlow
from coseg_torch.features.patch_features import SuperpixelDescriptors
from coseg_torch.features.superpixel_statistics import sum_per_superpixel
from coseg_torch.features.superpixels import CELL_SIZE
from coseg_torch.segmentation.energy import CutResult, Energy
from coseg_torch.segmentation.keyframe_masks import KEYFRAME_CONFIG, KeyframeMask, segment_keyframe
from coseg_torch.segmentation.keyframe_selection import (
    list_candidates,
    select_additional_keyframes,
    select_initial_keyframes,
)
from coseg_torch.segmentation.label_transfer import correct_scores
from coseg_torch.segmentation.mask_ops import open_mask, resize_mask, select_components
from coseg_torch.segmentation.mask_propagation import WarpedMasks, warp_keyframe_masks
from coseg_torch.segmentation.mask_proposals import ProposalGenerator
from coseg_torch.segmentation.prompt_masks import PromptedObjects
from coseg_torch.segmentation.superpixel_graph import SuperpixelGraph
from coseg_torch.segmentation.unary_terms import build_keyframe_terms
from coseg_torch.utils.parallel import parallel_map
from coseg_torch.utils.tensor_ops import gather_per_frame, upload_array
from coseg_torch.utils.timing import time_stage

_CHECK_STRIDE = 4
"""Propagation is checked on every this many pixels, since each new keyframe repeats the check."""
_MIN_CUT_MARGIN = 0.1
"""The least distance from 0.5 of a score that comes from a cut."""
_SCORE_BLUR_SIGMA = 2.0
"""In pixels of the superpixel labels."""


@dataclass(frozen=True)
class KeyframeInputs:
    """What SAM needs of the T frames of a clip, beyond its features."""

    generators: Sequence[ProposalGenerator]
    times: np.ndarray
    """[T], in seconds."""
    flow: DenseFlow
    prompted: Mapping[int, PromptedObjects]
    """By offset in [0, T)."""
    transferred_labels: Tensor | None
    """float32 [T, S, 2]: see `label_transfer`. None if no shot of the clip has a click, box or mask."""


@dataclass(frozen=True)
class KeyframeSupervision:
    keyframes: dict[int, KeyframeMask]
    """By offset in [0, T)."""
    warped: WarpedMasks
    scores: Tensor
    """float32 [T, S]: the normalized scores that prompted SAM."""


def segment_labeled_keyframe(
    generator: ProposalGenerator, scores: np.ndarray, excluded: np.ndarray | None, prompted: PromptedObjects | None
) -> KeyframeMask:
    """Return the `prompted` objects, if any, and those that `segment_keyframe` finds beside them."""
    if prompted is None:
        return segment_keyframe(generator, scores, excluded)
    if prompted.is_complete:
        return KeyframeMask(prompted.object_ids, 1.0)
    is_prompted = prompted.object_ids > 0
    others = segment_keyframe(generator, scores, excluded, is_prompted | prompted.excluded)
    object_ids = np.where(others.mask, others.object_ids + prompted.object_ids.max(), prompted.object_ids)
    return KeyframeMask(object_ids, KEYFRAME_CONFIG.prompted_quality if is_prompted.any() else others.quality)


def _warp_keyframes(flow: DenseFlow, shot_ids: np.ndarray, keyframes: Mapping[int, KeyframeMask]) -> WarpedMasks:
    size, device = (flow.images.shape[2], flow.images.shape[1]), flow.images.device
    masks = {offset: upload_array(resize_mask(one.mask, size), device) for offset, one in keyframes.items()}
    return warp_keyframe_masks(flow, shot_ids, masks)


def build_supervised_energy(energy: Energy, scores: Tensor, votes: Tensor, offsets: list[int]) -> Energy:
    """Return `energy` on the frames at `offsets`, with unary terms from `scores` [T, S] and `votes` [T, h, w]."""
    graph, descriptors = energy.graph, energy.descriptors
    if len(offsets) < len(graph.clip):
        graph = SuperpixelGraph(graph.clip.select_frames(offsets))
        descriptors = SuperpixelDescriptors(graph.clip.feature_maps, graph.clip.anchors)
    vote_sums = sum_per_superpixel(graph.superpixels.labels, votes[offsets][..., None])[..., 0]
    terms = build_keyframe_terms(vote_sums / graph.superpixels.area.clamp(min=1), scores[offsets])
    return Energy(graph, descriptors, terms, energy.requires_mask[offsets], energy.settings, energy.seed)


def _convert_to_scores(result: CutResult) -> Tensor:
    """Return scores [T, S] in [0, 1] that are clearly above 0.5 on the cut's mask and clearly below elsewhere."""
    probability, margin = (result.logits / 2).sigmoid(), _MIN_CUT_MARGIN
    return torch.where(result.mask, probability.clamp(min=0.5 + margin), probability.clamp(max=0.5 - margin))


def compute_prompt_scores(energy: Energy, uses_saliency: bool) -> Tensor:
    """Return the first estimate as normalized scores [T, S]. Saliency is too sparse for that before the cut."""
    return _convert_to_scores(energy.run_rounds()[-1]) if uses_saliency else energy.unary_terms.normalized_scores


class _KeyframeSegmenter:
    """Adds keyframes to a clip. Each is prompted by the best estimate that the earlier ones give."""

    def __init__(self, energy: Energy, scores: Tensor, inputs: KeyframeInputs) -> None:
        self._energy, self._scores, self._inputs = energy, scores, inputs
        self.shot_ids, self.keyframes = energy.graph.clip.shot_ids.cpu().numpy(), dict[int, KeyframeMask]()
        self._coarse_flow = inputs.flow.subsample_pixels(_CHECK_STRIDE)

    def warp_coarsely(self) -> WarpedMasks:
        return _warp_keyframes(self._coarse_flow, self.shot_ids, self.keyframes)

    def _rasterize_values(self, values: Tensor, offset: int) -> np.ndarray:
        image = values[self._energy.graph.superpixels.labels[offset].long()].cpu().numpy()
        return cv2.GaussianBlur(image, (0, 0), _SCORE_BLUR_SIGMA)

    def _estimate_score_maps(self, offsets: list[int]) -> dict[int, np.ndarray]:
        """Return the scores [h, w] of the frames at `offsets`.

        They come from Eq. 1 in a shot with a user's mask. SAM's own keyframes would only pass on their errors.
        """
        scores, shot_ids, prompted = {t: self._scores[t] for t in offsets}, self.shot_ids, self._inputs.prompted
        if not self.keyframes or not np.isin(shot_ids[offsets], shot_ids[list(prompted)]).any():
            return {t: self._rasterize_values(scores[t], t) for t in offsets}
        votes = _warp_keyframes(self._inputs.flow, shot_ids, self.keyframes).compute_votes()
        exact_shots = {shot_ids[t] for t, objects in prompted.items() if objects.is_complete}
        if supervised := [t for t in offsets if shot_ids[t] in exact_shots]:
            frames = sorted({*supervised, *self.keyframes})
            result = build_supervised_energy(self._energy, self._scores, votes, frames).run_round(None)
            scores |= {t: row for t, row in zip(frames, _convert_to_scores(result), strict=True) if t in supervised}
        maps = {t: self._rasterize_values(scores[t], t) for t in offsets}
        for t, score_map in maps.items():  # superpixels miss a prompted object of about their own size
            warped = votes[t].cpu().numpy() > 0.5
            score_map[warped & ~select_components(warped, open_mask(warped, CELL_SIZE // 2))] = 1
        return maps

    def add_keyframes(self, offsets: list[int]) -> None:
        inputs, labels, maps = self._inputs, self._inputs.transferred_labels, self._estimate_score_maps(offsets)

        def segment_frame(t: int) -> KeyframeMask:
            excluded = None if labels is None else self._rasterize_values(labels[t, :, 1], t)
            return segment_labeled_keyframe(inputs.generators[t], maps[t], excluded, inputs.prompted.get(t))

        with time_stage("sam"):
            self.keyframes |= dict(zip(offsets, parallel_map(segment_frame, offsets), strict=True))


def compute_supervision(energy: Energy, scores: Tensor, inputs: KeyframeInputs, interval: float) -> KeyframeSupervision:
    """Segment keyframes with SAM until their masks can be propagated to all frames.

    Args:
        energy: Supplies the clip.
        scores: From `compute_prompt_scores`.
        inputs: The frames and labels.
        interval: The longest time between two keyframes, in seconds.
    """
    clip, sampling = energy.graph.clip, slice(_CHECK_STRIDE // 2, None, _CHECK_STRIDE)
    scores = scores if inputs.transferred_labels is None else correct_scores(scores, inputs.transferred_labels)
    score_masks = gather_per_frame(scores > 0.5, clip.superpixels.labels[:, sampling, sampling])
    segmenter = _KeyframeSegmenter(energy, scores, inputs)
    segmenter.add_keyframes(sorted(inputs.prompted))
    times, shot_ids, keyframes = inputs.times, segmenter.shot_ids, segmenter.keyframes
    exact = [offset for offset, objects in inputs.prompted.items() if objects.is_complete]
    candidates = list_candidates(times, shot_ids, [*clip.keyframe_indices.tolist(), *keyframes], exact, interval)
    pending = select_initial_keyframes(times, shot_ids, candidates, inputs.prompted, interval)
    while True:
        segmenter.add_keyframes([offset for offset in pending if offset not in keyframes])
        offsets, warped = np.array(sorted(keyframes)), segmenter.warp_coarsely()
        pending = select_additional_keyframes(times, shot_ids, candidates, offsets, interval, warped, score_masks)
        if not pending:
            return KeyframeSupervision(keyframes, _warp_keyframes(inputs.flow, shot_ids, keyframes), scores)
