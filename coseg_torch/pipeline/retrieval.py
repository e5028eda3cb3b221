"""Retrieval: the presence of each category in every frame, from the index and as few further frames as possible."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from coseg_torch.classification.category_model import CategoryModel
from coseg_torch.classification.presence import (
    calibrate_presence,
    compute_track_similarity,
    pool_candidate_margin,
    pool_top_patches,
    propagate_margins,
    select_track_frames,
    smooth_presence,
    smooth_scores,
)
from coseg_torch.pipeline.context import RunContext
from coseg_torch.pipeline.region_index import get_region_embeddings, list_representative_positions
from coseg_torch.pipeline.video import SAMPLE_BATCH_SIZE, VideoInput
from coseg_torch.pipeline.video_index import VideoIndex
from coseg_torch.utils.timing import time_stage

_SEGMENT_SAMPLE_COUNT = 256
"""The number of sampled frames that are compared with each other. It keeps time linear and memory bounded."""


@dataclass(frozen=True)
class RefinementConfig:
    """Which frames besides the sampled ones are scored, and how labels count for the frames between them."""

    min_logit_step: float = 3.0
    """Between two frames whose logits differ by less, the boundary is too uncertain to be worth locating."""
    min_static_overlap: float = 0.7
    """An object has not moved if its score maps, above the category's threshold, have this cosine."""
    nearby_shot_count: int = 2
    """On either side of a shot with an object, the number of shots whose first frame is scored."""
    max_edge_seconds: float = 0.25
    max_edge_travel: float = 0.1
    """A shot's end frame is not scored if a scored frame is within both limits. See `VideoIndex.camera_travel`."""
    bracket_logit: float = 3.0
    max_bracket_length: int = 48
    """The logit that is added between two present labels of a shot, if they are at most this many frames apart."""


REFINEMENT_CONFIG = RefinementConfig()


@dataclass(frozen=True)
class VideoPresence:
    """The presence of a model's categories in the N rows of a `VideoIndex`."""

    probability: np.ndarray
    """float32 [num_categories, N]: above 0.5 where present. It is exactly 0 or 1 only where a label says so."""
    examined: np.ndarray
    """bool [N]: the frames whose own patches were scored. The others follow the nearest one of their shot."""


@dataclass(frozen=True)
class _ScoredFrame:
    patch_scores: Tensor
    """[num_categories, P]."""
    descriptors: Tensor
    """[num_categories, C]: of each category's candidate."""
    scores: Tensor
    """[num_categories]."""


class _SegmentRetriever:
    """Scores frames of one segment of a video, and confirms each track of candidates by the category's name."""

    def __init__(self, context: RunContext, video: VideoInput, index: VideoIndex, model: CategoryModel) -> None:
        self.context, self.video, self.index, self.model = context, video, index, model
        self.frames: dict[int, _ScoredFrame] = {}
        self.margins: list[dict[int, Tensor]] = [{} for _ in model.categories]
        """For each category, the margins of its confirmed frames by position."""

    def score_frames(self, positions: Sequence[int]) -> None:
        """Run the classifiers on the frames at the ascending `positions`."""
        for start in range(0, len(positions), SAMPLE_BATCH_SIZE):
            batch = list(positions[start : start + SAMPLE_BATCH_SIZE])
            maps = self.video.get_feature_maps(self.context, self.index, self.index.frame_indices[batch].tolist())
            with time_stage("searching"):
                descriptors = [feature_map.get_descriptors() for feature_map in maps]
                scores = self.model.compute_class_scores(torch.cat(descriptors)).split(list(map(len, descriptors)), 1)
                for position, patches, patch_scores in zip(batch, descriptors, scores, strict=True):
                    candidates = pool_top_patches(patches, patch_scores, self.model.presence_config)
                    self.frames[position] = _ScoredFrame(patch_scores, *candidates)

    def compute_overlap(self, category_index: int, first: int, second: int) -> float:
        """Return the cosine between a category's thresholded score maps at two scored positions of one shot."""
        threshold = self.model.categories[category_index].threshold
        maps = [(self.frames[position].patch_scores[category_index] - threshold).relu() for position in (first, second)]
        return float(torch.cosine_similarity(maps[0], maps[1], 0))

    def compute_logits(self, category_index: int, confirmable: set[int], representatives: set[int]) -> Tensor:
        """Return one category's presence logits [K] in the scored frames, in ascending order.

        A track is confirmed in one of the `confirmable` frames, preferably one of the `representatives`, whose
        embeddings training and search share.
        """
        config, category = self.model.presence_config, self.model.categories[category_index]
        positions = sorted(self.frames)
        descriptors = torch.stack([self.frames[position].descriptors[category_index] for position in positions])
        scores = torch.stack([self.frames[position].scores[category_index] for position in positions])
        source_ids = [self.video.get_source_id(frame) for frame in self.index.frame_indices[positions].tolist()]
        similarity = compute_track_similarity(
            category.center_descriptors(descriptors), scores.new_tensor(source_ids, dtype=torch.long)
        )
        smoothed, margins = smooth_scores(scores, similarity, config), None
        if category.name is not None and self.context.settings.naming:
            confirmed, values = self.margins[category_index], scores.tolist()
            rows = [row for row, position in enumerate(positions) if position in confirmable]
            rows = [row for row in rows if values[row] > config.min_candidate_score]
            rows.sort(key=lambda row: (positions[row] not in representatives, -round(values[row], 2)))
            confirmed_rows = np.searchsorted(positions, list(confirmed)).tolist()
            new_rows = sorted(select_track_frames(similarity, rows, confirmed_rows, config))
            regions = get_region_embeddings(self.context, self.video, self.index, [positions[row] for row in new_rows])
            for row, frame_regions in zip(new_rows, regions, strict=True):
                patch_margins = frame_regions.to_patches(category.name.classifier.compute_margins(frame_regions))
                patch_scores = self.frames[positions[row]].patch_scores[category_index]
                confirmed[positions[row]] = pool_candidate_margin(patch_margins, patch_scores, config)
            if confirmed:
                known = torch.stack(list(confirmed.values()))
                margins = propagate_margins(known, similarity[:, confirmed_rows + new_rows], config)
        return category.compute_presence_logits(descriptors, smoothed, margins, config)


def build_presence_labels(video: VideoInput, index: VideoIndex, category_names: Sequence[str]) -> np.ndarray:
    """Return int8 [num_categories, N]: 1 present, 0 absent, -1 unlabeled. A negative prompt labels no frame."""
    labels = np.full((len(category_names), index.frame_count), -1, np.int8)
    for label in sorted(video.labels, key=lambda label: label.present):
        if label.category in category_names and (label.present or not label.has_prompt):
            positions = index.find_positions(label.frames)
            labels[category_names.index(label.category), positions.start : positions.stop] = label.present
    return labels


def find_bracketed_frames(labels: np.ndarray, shot_ids: np.ndarray, max_length: int) -> np.ndarray:
    """Return bool [N]: the frames between two successive `labels` [N] of a shot that are present and close."""
    is_bracketed = np.zeros(len(labels), bool)
    for start, stop in pairwise(np.flatnonzero(labels >= 0).tolist()):
        if 1 < stop - start <= max_length and labels[start] == labels[stop] == 1 and shot_ids[start] == shot_ids[stop]:
            is_bracketed[start:stop] = True
    return is_bracketed


def find_nearest_frames(shot_ids: np.ndarray, positions: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return, for each of `rows`, the index into the ascending `positions` of the nearest one in its shot."""
    before = (np.searchsorted(positions, rows, "right") - 1).clip(min=0)
    after = np.searchsorted(positions, rows).clip(max=len(positions) - 1)
    before_distance, after_distance = (
        np.where(shot_ids[positions[side]] == shot_ids[rows], np.abs(positions[side] - rows), len(shot_ids))
        for side in (before, after)
    )
    return np.where(before_distance <= after_distance, before, after)


def _select_refinement_frames(
    retriever: _SegmentRetriever, rows: np.ndarray, positions: np.ndarray, is_present: np.ndarray, logits: np.ndarray
) -> np.ndarray:
    """Return the `rows` to score next, given `is_present` and `logits` [num_categories, K] at scored `positions`.

    Those are the midpoints of gaps in which presence changes or might, and both ends of shots with an object.
    """
    config, shot_ids, gaps = REFINEMENT_CONFIG, retriever.index.shot_ids, np.diff(positions)
    is_within_shot = np.diff(shot_ids[positions]) == 0
    is_open = ((is_present[:, 1:] != is_present[:, :-1]) & (np.abs(np.diff(logits)) > config.min_logit_step)).any(0)
    # A moving object might leave the view between two frames that show it.
    is_long = (
        is_present[:, 1:] & is_present[:, :-1] & is_within_shot & (gaps > retriever.context.settings.features.key_gap)
    )
    for category_index, gap in np.argwhere(is_long).tolist():
        is_open[gap] |= retriever.compute_overlap(category_index, *positions[gap : gap + 2]) < config.min_static_overlap
    midpoints = (positions[:-1] + positions[1:])[is_open & is_within_shot & (gaps > 1)] // 2
    shots = shot_ids[positions[is_present.any(0)]]
    # A shot's first sample comes a few frames late, and an object of the neighboring shots may have left by then.
    starts = np.searchsorted(
        shot_ids, shots[:, None] + np.arange(-config.nearby_shot_count, config.nearby_shot_count + 1)
    )
    edges = np.intersect1d(np.union1d(starts, np.searchsorted(shot_ids, shots, "right") - 1), rows)
    index, nearest = retriever.index, positions[find_nearest_frames(shot_ids, positions, edges)]
    is_late = np.abs(index.get_times(edges) - index.get_times(nearest)) > config.max_edge_seconds
    has_moved = np.abs(index.camera_travel[edges] - index.camera_travel[nearest]) > config.max_edge_travel
    return np.union1d(midpoints, edges[is_late | has_moved])


def _retrieve_segment(
    retriever: _SegmentRetriever, samples: list[int], rows: np.ndarray, labels: np.ndarray, representatives: set[int]
) -> np.ndarray:
    """Return the probabilities [num_categories, len(rows)], scoring frames until every boundary is located."""
    shot_ids, config, pending = retriever.index.shot_ids, retriever.model.presence_config, samples
    window = slice(rows[0], rows[-1] + 2)  # with the sample that starts the next segment
    is_bracketed = np.stack(
        [find_bracketed_frames(one[window], shot_ids[window], REFINEMENT_CONFIG.max_bracket_length) for one in labels]
    )
    while True:
        retriever.score_frames(pending)
        positions = np.array(sorted(retriever.frames))
        logits = torch.stack(
            [retriever.compute_logits(n, set(samples), representatives) for n in range(len(labels))]
        ).cpu()
        known, shots = torch.from_numpy(labels[:, positions]), torch.from_numpy(shot_ids[positions])
        logits = logits + REFINEMENT_CONFIG.bracket_logit * torch.from_numpy(is_bracketed[:, positions - rows[0]])
        pairs = zip(logits, known, strict=True)
        marginals = torch.stack([smooth_presence(one, shots, frame_labels, config) for one, frame_labels in pairs])
        probability = calibrate_presence(marginals, logits, known, config).numpy()
        nearest = find_nearest_frames(shot_ids, positions, rows)
        # A labeled frame is scored only if it contradicts its neighbors, one at a time around each of them.
        is_contradicted = (labels[:, rows] == (probability[:, nearest] <= 0.5)).any(0)
        labeled = rows[is_contradicted][np.unique(nearest[is_contradicted], return_index=True)[1]]
        pinned = torch.where(known < 0, logits, config.label_logit * (2 * known - 1)).numpy()
        pending = np.union1d(
            labeled, _select_refinement_frames(retriever, rows, positions, probability > 0.5, pinned)
        ).tolist()
        if not pending:
            return probability[:, nearest]


@torch.inference_mode()
def retrieve_presence(
    context: RunContext,
    video: VideoInput,
    index: VideoIndex,
    model: CategoryModel,
    category_names: Sequence[str],
    all_present: bool,
) -> VideoPresence:
    """Decide which frames of a video or photo collection show each category.

    Args:
        context: The run. Without `settings.naming`, the classifiers decide alone.
        video: The source, with its labels, which are never overruled.
        index: Its index. The result does not depend on which rows `--every` selected.
        model: On `context.device`.
        category_names: Of the model's categories.
        all_present: Take every frame that is not labeled absent to be present.
    """
    selected, index = index.full_positions, index.full
    labels = build_presence_labels(video, index, category_names)
    probability, examined = np.ones(labels.shape, np.float32), np.zeros(index.frame_count, bool)
    if category_names and not all_present:
        uses_names = context.settings.naming and any(category.name for category in model.categories)
        representatives = set(list_representative_positions(context, video, index) if uses_names else ())
        sampled = index.sampled_positions.tolist()
        for start in range(0, max(1, len(sampled) - 1), _SEGMENT_SAMPLE_COUNT):
            samples = sampled[start : start + _SEGMENT_SAMPLE_COUNT + 1]  # the last one also starts the next segment
            rows = np.arange(
                samples[0] if start else 0, index.frame_count if samples[-1] == sampled[-1] else samples[-1]
            )
            retriever = _SegmentRetriever(context, video, index, model)
            probability[:, rows] = _retrieve_segment(retriever, samples, rows, labels, representatives)
            examined[list(retriever.frames)] = True
    error = model.presence_config.min_error_probability * (not all_present)
    return VideoPresence(
        np.where(labels < 0, probability.clip(error, 1 - error), labels)[:, selected], examined[selected]
    )
