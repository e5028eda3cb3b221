"""Segmentation of a video, one window of frames at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from coseg_torch.classification.category_model import CategoryModel
from coseg_torch.features.clip import index_fields
from coseg_torch.features.patch_features import PatchFeatureMap
from coseg_torch.features.saliency import find_blank_frames
from coseg_torch.media import Frame
from coseg_torch.media.arrays import get_image_size
from coseg_torch.pipeline.context import RunContext
from coseg_torch.pipeline.corrections import VideoCorrections
from coseg_torch.pipeline.frame_labels import group_labels_by_frame
from coseg_torch.pipeline.object_masks import create_proposal_generator
from coseg_torch.pipeline.retrieval import VideoPresence
from coseg_torch.pipeline.video import VideoInput
from coseg_torch.pipeline.video_index import VideoIndex
from coseg_torch.pipeline.window_features import (
    WindowFeatures,
    encode_requested_crops,
    extract_window_features,
    transfer_window_labels,
)
from coseg_torch.pipeline.window_tracking import SegmentedCategory, SegmentedWindow
from coseg_torch.pipeline.windows import Window, decode_window, number_spans
from coseg_torch.segmentation.clip_segmentation import segment_between_keyframes, segment_without_keyframes
from coseg_torch.segmentation.energy import Energy
from coseg_torch.segmentation.initial_maps import CategoryTask, build_energy, plan_category
from coseg_torch.segmentation.keyframe_supervision import (
    KeyframeInputs,
    KeyframeSupervision,
    compute_prompt_scores,
    compute_supervision,
)
from coseg_torch.segmentation.label_constraints import rasterize_label
from coseg_torch.segmentation.mask_proposals import ProposalGenerator
from coseg_torch.segmentation.mask_quality import QualityEvidence
from coseg_torch.utils.tensor_ops import gather_per_frame, upload_array
from coseg_torch.utils.timing import time_stage


@dataclass(frozen=True)
class InferenceConfig:
    """What inference needs for all videos."""

    model: CategoryModel
    category_names: Sequence[str]
    """Of the model's categories."""
    category_ids: Sequence[int]
    """The numbers of the model's categories in the result, from 1."""
    all_present: bool
    instances: bool


@dataclass(frozen=True)
class PreparedCategory:
    """One category in the frames of a window that show it, ready for the cut."""

    category_index: int
    offsets: list[int]
    """Of those frames in the window."""
    energy: Energy
    supervision: KeyframeSupervision | None
    """None without SAM."""


class VideoSegmenter:
    """Segments the windows of one video. Several threads may do so at once."""

    def __init__(
        self,
        context: RunContext,
        video: VideoInput,
        index: VideoIndex,
        config: InferenceConfig,
        presence: VideoPresence,
    ) -> None:
        self._context, self._video, self._index, self._config = context, video, index, config
        self._presence, self._examined = presence.probability, presence.examined.copy()
        self._examined[index.sampled_positions] = True
        self._corrections = [VideoCorrections(context, video, index, name) for name in config.category_names]

    def _load_feature_maps(self, positions: list[int]) -> dict[int, PatchFeatureMap]:
        """Return, by offset, the features of the frames that retrieval examined or that have a click, box or mask."""
        frame_indices = self._index.frame_indices[positions]
        is_prompted = np.isin(frame_indices, np.concatenate([one.frame_indices for one in self._corrections]))
        offsets = np.flatnonzero(self._examined[positions] | is_prompted)
        feature_maps = self._video.get_feature_maps(self._context, self._index, frame_indices[offsets].tolist())
        return dict(zip(offsets.tolist(), feature_maps, strict=True))

    def _build_energy(self, features: WindowFeatures, category_index: int, offsets: list[int]) -> tuple[Energy, bool]:
        """Return the energy of the first estimate, and whether it rests on saliency."""
        context, config, frames = self._context, self._config, [features.frames[t] for t in offsets]
        name, frame_labels = config.category_names[category_index], {}
        for row, labels in group_labels_by_frame(self._video, [frame.index for frame in frames]).items():
            box = frames[row].content_box
            frame_labels[row] = [rasterize_label(one, box, context.device) for one in labels if one.category == name]
        clip = features.clip if len(offsets) == len(features.clip) else features.clip.select_frames(offsets)
        plan = plan_category(
            clip, CategoryTask(config.model, category_index, frame_labels, config.all_present, context.settings)
        )
        keyframe_images = [frames[row].pixels for row in clip.keyframe_indices.tolist()]
        crops = encode_requested_crops(context, keyframe_images, plan.crop_request)
        return build_energy(plan, crops), plan.task.uses_saliency

    def _collect_keyframe_inputs(
        self,
        frames: Sequence[Frame],
        features: WindowFeatures,
        generators: Sequence[ProposalGenerator],
        corrections: VideoCorrections,
        offsets: list[int],
    ) -> KeyframeInputs:
        flow, labels, prompted = features.clip.dense_flow, transfer_window_labels(features, corrections), {}
        assert flow is not None
        if len(offsets) < len(frames):
            rows = upload_array(np.array(offsets), self._context.device)
            flow, labels = index_fields(flow, rows), None if labels is None else labels[rows]
        for row, offset in enumerate(offsets):
            if objects := corrections.segment_frame(frames[offset]):
                crop = features.regions[offset].slices
                prompted[row] = replace(objects, object_ids=objects.object_ids[crop], excluded=objects.excluded[crop])
        times = self._index.get_times(np.searchsorted(self._index.frame_indices, [frames[t].index for t in offsets]))
        return KeyframeInputs([generators[t] for t in offsets], times, flow, prompted, labels)

    def prepare_window(self, window: Window, frames: Sequence[Frame]) -> tuple[WindowFeatures, list[PreparedCategory]]:
        """Extract the features of the window's `frames`, and segment each present category's keyframes."""
        context, is_present, prepared = self._context, self._presence[:, window.positions] > 0.5, []
        corrections = [{c: self._corrections[c] for c in np.flatnonzero(column).tolist()} for column in is_present.T]
        # Tracks pass to the next window through the superpixels of the frames that both hold, which must be equal.
        can_crop = not self._config.instances or all(position in window.output_range for position in window.positions)
        feature_maps = self._load_feature_maps(window.positions)
        features = extract_window_features(
            context,
            frames,
            number_spans(self._index, window.positions),
            feature_maps,
            self._config.model,
            corrections,
            can_crop,
        )
        is_labeled = (self._presence[:, window.positions] == 1) & (not self._config.all_present)
        is_present &= is_labeled | ~find_blank_frames(features.clip.superpixels).cpu().numpy()
        with time_stage("sam"):
            generators = [create_proposal_generator(context, f) for f in features.frames if context.settings.uses_sam]
        for category_index in np.flatnonzero(is_present.any(1)).tolist():
            offsets, supervision = np.flatnonzero(is_present[category_index]).tolist(), None
            with time_stage("cutting"):
                energy, uses_saliency = self._build_energy(features, category_index, offsets)
                if generators:
                    inputs = self._collect_keyframe_inputs(
                        frames, features, generators, self._corrections[category_index], offsets
                    )
                    scores = compute_prompt_scores(energy, uses_saliency)
                    supervision = compute_supervision(energy, scores, inputs, context.settings.mask_interval)
            prepared.append(PreparedCategory(category_index, offsets, energy, supervision))
        return features, prepared

    def _segment_category(
        self, window: Window, features: WindowFeatures, category: PreparedCategory
    ) -> SegmentedCategory:
        energy, supervision, category_index = category.energy, category.supervision, category.category_index
        frames, name = [features.frames[t] for t in category.offsets], self._config.category_names[category_index]
        layers = self._config.model.categories[category_index].context_layers
        layers = layers if self._context.settings.loop.context else ()
        images, size = [frame.pixels for frame in frames], get_image_size(frames[0].pixels)
        with time_stage("cutting"):
            if supervision:
                result = segment_between_keyframes(energy, supervision, layers, images, size)
            else:
                result = segment_without_keyframes(energy, layers, images, size)

        def rasterize_scores(scores: Tensor | None) -> np.ndarray:
            assert scores is not None
            return gather_per_frame(scores, energy.graph.superpixels.labels[:, 1::2, 1::2]).cpu().numpy()

        evidence = map(
            QualityEvidence,
            self._presence[category_index, window.positions][category.offsets].tolist(),
            result.outline_confidence,
            rasterize_scores(energy.unary_terms.class_scores),
            rasterize_scores(supervision.scores if supervision else energy.unary_terms.normalized_scores),
        )
        object_ids = {t: one.object_ids for t, one in supervision.keyframes.items()} if supervision else {}
        labels = group_labels_by_frame(self._video, [frame.index for frame in frames])
        clip = replace(energy.graph.clip, dense_flow=None)
        return SegmentedCategory(name, category.offsets, clip, frames, result.masks, labels, object_ids, list(evidence))

    def segment_window(self, window: Window) -> SegmentedWindow:
        """Decode the frames of `window`, and segment each category in them."""
        with time_stage("decoding"):
            frames = decode_window(self._context, self._video, self._index, window)
        features, categories = self.prepare_window(window, frames)
        return SegmentedWindow(
            window,
            frames,
            self._presence[:, window.positions].max(0).tolist(),
            group_labels_by_frame(self._video, [frame.index for frame in frames]),
            [self._segment_category(window, features, category) for category in categories],
        )
