"""Inference on photos. Groups of similar photos are segmented jointly, and then every photo is a keyframe for SAM."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
import torch

from coseg_torch.annotations import Label
from coseg_torch.classification.category_model import CategoryModel
from coseg_torch.classification.presence import logits_to_probabilities
from coseg_torch.features.patch_features import box_to_slices, crop_image
from coseg_torch.media import Frame
from coseg_torch.media.source import limit_size
from coseg_torch.photos.grouping import MAX_GROUP_SIZE, group_by_similarity
from coseg_torch.photos.potentials import TargetCategory
from coseg_torch.photos.propagation import RegionProposal
from coseg_torch.pipeline.context import RunContext
from coseg_torch.pipeline.frame_labels import group_labels_by_frame
from coseg_torch.pipeline.object_masks import create_proposal_generator, segment_labels
from coseg_torch.pipeline.photo_features import PhotoCollection
from coseg_torch.pipeline.progress import ProgressIncrement
from coseg_torch.pipeline.video import VideoInput
from coseg_torch.pipeline.video_index import VideoIndex
from coseg_torch.segmentation.boundary_refinement import refine_masks
from coseg_torch.segmentation.compositing import CategoryLayer, FrameSegmentation
from coseg_torch.segmentation.keyframe_masks import normalize_patch_scores
from coseg_torch.segmentation.keyframe_supervision import segment_labeled_keyframe
from coseg_torch.segmentation.mask_ops import resize_object_ids
from coseg_torch.segmentation.mask_proposals import ProposalGenerator
from coseg_torch.segmentation.mask_quality import QualityEvidence, compute_cut_stability, estimate_track_ious
from coseg_torch.segmentation.prompt_masks import PromptSegmenter
from coseg_torch.tracking.track_assignment import TrackAssigner
from coseg_torch.utils.parallel import parallel_map
from coseg_torch.utils.timing import time_stage

_SCORE_MAP_PIXELS = 320 * 240
_JOINT_WEIGHT = {False: 0.5, True: 1.0}
"""The weight of the joint inference against the class scores in SAM's prompt, by whether a template seeded it."""


@dataclass(frozen=True)
class _Detection:
    """One category that is present in one photo."""

    category_index: int
    probability: float
    proposal: RegionProposal | None
    """None if the joint inference found no region."""
    joint_weight: float


@dataclass(frozen=True)
class _CompressedLayer:
    """Groups are not in the order in which photos are written, so their masks wait in memory."""

    category: str
    object_ids: bytes
    """int32 [H, W] of the full photo, compressed by zlib."""
    scores: dict[int, float]


class _PhotoSegmenter:
    def __init__(self, photos: PhotoCollection, model: CategoryModel, tracks: TrackAssigner) -> None:
        self._photos, self._context, self._model, self._tracks = photos, photos.context, model, tracks

    def detect_category(self, group: list[int], category_index: int, presence: np.ndarray) -> dict[int, _Detection]:
        """Run the joint inference on `group`, and return the photos that show the category, by position.

        `presence` [N] is as retrieved. It is overwritten where the joint inference decides instead: without SigLIP, and
        where all present labels are masks, which indicate one subject and not every object of its name.
        """
        settings, name = self._context.settings, self._tracks.category_names[category_index]
        target = TargetCategory.from_model(self._model, category_index, settings)
        has_template = {bool(one.is_exact) for one in target.category.exemplars if one.coverage.any()} == {True}
        decides_presence = has_template or not settings.naming
        positions = [position for position in group if decides_presence or presence[position] > 0.5]
        if not positions:
            return {}
        propagation = self._photos.create_propagation(self._photos.load_full_features(positions), target, name)
        proposals = propagation.run(settings.loop.rounds)
        for position, logit in propagation.model_logits.items() if decides_presence else ():
            if 0 < presence[position] < 1:
                logit = proposals[position].presence_logit if position in proposals else min(logit, 0)
                presence[position] = logits_to_probabilities(torch.tensor(float(logit))).item()
        regions = {position: one for position, one in proposals.items() if (one.score > 0).any()}
        return {
            position: _Detection(category_index, presence[position], regions.get(position), _JOINT_WEIGHT[has_template])
            for position in positions
            if presence[position] > 0.5 and (position in regions or settings.uses_sam)
        }

    def _compute_score_maps(self, position: int, frame: Frame, detection: _Detection) -> tuple[np.ndarray, np.ndarray]:
        """Return the class scores and the normalized scores, each float32 [h, w] over the photo."""
        feature_map, size = self._photos.get_feature_map(position), limit_size(frame.size, _SCORE_MAP_PIXELS)
        patch_scores = self._model.compute_class_scores(feature_map.get_descriptors())[detection.category_index]
        class_scores, scores = (
            cv2.resize(values.view(feature_map.grid).cpu().numpy(), size)
            for values in (patch_scores, normalize_patch_scores(patch_scores))
        )
        if detection.proposal:
            photo, joint = detection.proposal.photo, np.zeros_like(scores)
            probability = (detection.proposal.score / 2).sigmoid()[photo.superpixels.labels[0].long()].cpu().numpy()
            crop = joint[box_to_slices(photo.box, *size)]
            crop[:] = cv2.resize(probability, crop.shape[::-1], interpolation=cv2.INTER_AREA)
            scores += detection.joint_weight * (joint - scores)
        scores += 1 - scores.max() if scores.max() < 1e-3 else 0  # a present photo always gets a region
        return class_scores, scores / np.clip(scores.max(), 1e-3, 1)

    def _segment_with_sam(
        self, generator: ProposalGenerator, position: int, frame: Frame, labels: Sequence[Label], scores: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """Return the object ids [H, W] of the full photo, and the outline's confidence."""
        prompted = segment_labels(PromptSegmenter(generator, self._photos.get_feature_map(position)), frame, labels)
        keyframe = segment_labeled_keyframe(generator, scores, None, prompted)
        object_ids = keyframe.object_ids if self._tracks.instances else keyframe.mask.astype(np.int32)
        return resize_object_ids(object_ids, frame.size), keyframe.quality

    def _refine_proposal(
        self, frame: Frame, name: str, labels: Sequence[Label], proposal: RegionProposal
    ) -> tuple[np.ndarray, float]:
        """As `_segment_with_sam`, from the joint inference alone."""
        photo, logits, object_ids = proposal.photo, proposal.score[None], np.zeros(frame.size[::-1], np.int32)
        rows, columns = box_to_slices(photo.box, *frame.size)
        size = columns.stop - columns.start, rows.stop - rows.start
        masks = refine_masks([crop_image(frame.pixels, photo.box)], photo.superpixels, logits, size)
        tracks, cropped = (
            TrackAssigner([name], [1], self._tracks.instances, 1),
            replace(frame, content_box=(columns.start, rows.start, *size)),
        )
        (object_ids[rows, columns],) = tracks.assign_tracks(name, photo.crop, [cropped], masks, {0: labels}, {})
        return object_ids, float(compute_cut_stability(logits, photo.superpixels.area))

    def segment_photo(
        self, position: int, detections: Sequence[_Detection], labels: Sequence[Label]
    ) -> list[_CompressedLayer]:
        if not detections:
            return []
        frame, layers = self._photos.read_frame(position), []
        generator = create_proposal_generator(self._context, frame) if self._context.settings.uses_sam else None
        for detection in detections:
            name = self._tracks.category_names[detection.category_index]
            category_labels = [label for label in labels if label.category == name]
            class_scores, scores = self._compute_score_maps(position, frame, detection)
            if generator:
                object_ids, confidence = self._segment_with_sam(generator, position, frame, category_labels, scores)
            else:
                assert detection.proposal is not None
                object_ids, confidence = self._refine_proposal(frame, name, category_labels, detection.proposal)
            ious = estimate_track_ious(
                object_ids, QualityEvidence(detection.probability, confidence, class_scores, scores)
            )
            layers.append(_CompressedLayer(name, zlib.compress(object_ids.tobytes(), 1), ious))
        return layers


def _decompress_layer(layer: _CompressedLayer, frame: Frame, tracks: TrackAssigner) -> CategoryLayer:
    """No object continues from one photo to the next, so each gets a new track."""
    track_ids = np.zeros(max(layer.scores, default=0) + 1, np.int32)
    track_ids[list(layer.scores)] = [tracks.allocate_track(layer.category) for _ in layer.scores]
    object_ids = np.frombuffer(zlib.decompress(layer.object_ids), np.int32).reshape(frame.size[::-1])
    scores = {int(track_ids[object_id]): score for object_id, score in layer.scores.items()}
    return CategoryLayer(layer.category, track_ids[object_ids], (0, 0, *frame.size), scores)


def segment_photos(
    context: RunContext,
    video: VideoInput,
    index: VideoIndex,
    model: CategoryModel,
    presence: np.ndarray,
    tracks: TrackAssigner,
    advance: ProgressIncrement,
) -> Iterator[FrameSegmentation]:
    """Yield the segmentation of every photo, in order. `presence` is float32 [categories, N], as retrieved."""
    photos, positions, presence = (
        PhotoCollection(context, video, index),
        list(range(index.frame_count)),
        presence.copy(),
    )
    segmenter, groups = _PhotoSegmenter(photos, model, tracks), [positions]
    if len(positions) > MAX_GROUP_SIZE:
        means = [photos.get_feature_map(position).get_descriptors().mean(0).half() for position in positions]
        groups = group_by_similarity(torch.stack(means), MAX_GROUP_SIZE)
    labels, layers = group_labels_by_frame(video, index.frame_indices.tolist()), {}
    for group in groups:
        found = [segmenter.detect_category(group, row, probabilities) for row, probabilities in enumerate(presence)]
        tasks = [(p, [detections[p] for detections in found if p in detections], labels.get(p, ())) for p in group]
        with time_stage("sam" if context.settings.uses_sam else "boundaries"):
            for position, result in zip(
                group, parallel_map(lambda task: segmenter.segment_photo(*task), tasks), strict=True
            ):
                layers[position] = result
                advance(1)
    for position in positions:
        frame, probability = photos.read_frame(position), float(presence[:, position].max(initial=0))
        decompressed = [_decompress_layer(layer, frame, tracks) for layer in layers.pop(position)]
        yield FrameSegmentation(position, frame, decompressed, probability, labels.get(position, ()))
