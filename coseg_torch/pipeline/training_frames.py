"""Selection and loading of training frames: the labeled ones, and a bounded sample of the rest."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import groupby, islice

import numpy as np
import torch
import torch.nn.functional as F

from coseg_torch.annotations import Label
from coseg_torch.classification.frame_labels import FrameLabel
from coseg_torch.classification.pseudo_labels import LabeledFrame
from coseg_torch.classification.training import UnlabeledFrames
from coseg_torch.features.clip import ClipFeatures, concatenate_fields
from coseg_torch.features.patch_features import PatchFeatureMap, SuperpixelDescriptors
from coseg_torch.features.saliency import compute_motion_saliency
from coseg_torch.pipeline.context import RunContext
from coseg_torch.pipeline.frame_pool import FrameKey, FramePool
from coseg_torch.pipeline.progress import ProgressIncrement
from coseg_torch.pipeline.video import IndexedVideo, VideoInput
from coseg_torch.pipeline.video_index import VideoIndex
from coseg_torch.segmentation.energy import Energy
from coseg_torch.segmentation.label_constraints import rasterize_label
from coseg_torch.segmentation.superpixel_graph import SuperpixelGraph
from coseg_torch.segmentation.unary_terms import build_saliency_terms
from coseg_torch.utils.iteration import interleave_round_robin
from coseg_torch.utils.parallel import concurrent_map
from coseg_torch.utils.serialization import move_to_device

_MAX_FRAMES_PER_RANGE = 4
"""The most training frames for one label on a frame range."""
_MAX_PHOTOS_PER_RANGE = 64
_MAX_MOTION_FRAMES = 16
"""The most present frames per category whose motion is measured. These determine which object is the category."""
_MAX_SALIENCY_FRAMES = 24
"""Without a present label: the number of frames that saliency pseudo-labels."""
_SALIENCY_FRAMES_PER_SHOT = 3
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class TrainingFrameRequest:
    position: int
    """In the `VideoIndex`."""
    label: Label | None
    """None requests a pseudo-label from saliency."""
    needs_motion: bool = False


@dataclass(frozen=True)
class TrainingExample:
    key: FrameKey
    label: Label | None
    """None if saliency supplied the frame's mask."""
    labeled_frame: LabeledFrame


def _sample_evenly(positions: np.ndarray, count: int) -> list[int]:
    count = min(count, len(positions))
    return positions[((np.arange(count) + 0.5) * len(positions) / count).astype(int)].tolist() if count else []


def _request_labeled_frames(video: VideoInput, index: VideoIndex) -> list[TrainingFrameRequest]:
    """A range is represented by its sampled frames. A frame label is dropped if a prompt covers the same frames."""
    requests, sampled_positions = [], index.sampled_positions
    max_count = _MAX_PHOTOS_PER_RANGE if video.source.is_photo_collection else _MAX_FRAMES_PER_RANGE
    prompted = {(label.category, label.frames) for label in video.labels if label.has_prompt and label.present}
    for label in video.labels:
        positions = index.find_positions(label.frames)
        if positions and (label.has_prompt or (label.category, label.frames) not in prompted):
            in_range = sampled_positions[slice(*np.searchsorted(sampled_positions, [positions.start, positions.stop]))]
            selected = _sample_evenly(in_range, max_count) or [positions[len(positions) // 2]]
            requests += [TrainingFrameRequest(position, label) for position in selected]
    return requests


def _interleave_with_indices(lists: Sequence[Sequence[int]]) -> list[tuple[int, int]]:
    """Return (list index, item) for all items, in round-robin order."""
    return interleave_round_robin([(list_index, item) for item in items] for list_index, items in enumerate(lists))


def _rank_saliency_frames(video: VideoInput, index: VideoIndex) -> list[int]:
    """Order the sampled frames that are not labeled absent: one per shot, longest shot first, and then more."""
    is_absent = np.zeros(index.frame_count, bool)
    for label in video.labels:
        if not label.present and not label.has_prompt:
            positions = index.find_positions(label.frames)
            is_absent[positions.start : positions.stop] = True
    candidates = [position for position in index.sampled_positions.tolist() if not is_absent[position]]
    shots = sorted((list(shot) for _, shot in groupby(candidates, index.shot_ids.__getitem__)), key=len, reverse=True)
    samples = []
    for shot in shots:
        shot_positions = np.array(shot)
        if len(shot) < _SALIENCY_FRAMES_PER_SHOT:  # one sampled frame does not represent a shot that fades or turns
            start, stop = np.searchsorted(index.shot_ids, index.shot_ids[shot[0]] + np.arange(2))
            shot_positions = start + np.flatnonzero(~is_absent[start:stop])
        samples.append(_sample_evenly(shot_positions, _SALIENCY_FRAMES_PER_SHOT))
    return interleave_round_robin(sorted(sample, key=lambda p: p != sample[len(sample) // 2]) for sample in samples)


def select_labeled_frames(videos: Sequence[IndexedVideo]) -> list[list[TrainingFrameRequest]]:
    """Request each video's labeled frames."""
    requests = [_request_labeled_frames(video, index) for video, index in videos]
    motion_counts: dict[str, int] = {}
    for video_number, offset in _interleave_with_indices([range(len(items)) for items in requests]):
        request, is_photos = requests[video_number][offset], videos[video_number][0].source.is_photo_collection
        label = request.label
        if label and label.present and not label.box and label.mask is None and not is_photos:
            motion_counts[label.category] = motion_counts.get(label.category, 0) + 1
            needs_motion = motion_counts[label.category] <= _MAX_MOTION_FRAMES
            requests[video_number][offset] = replace(request, needs_motion=needs_motion)
    return requests


def select_saliency_frames(videos: Sequence[IndexedVideo]) -> list[list[TrainingFrameRequest]]:
    """Request each video's frames in which saliency is to locate the object."""
    requests: list[list[TrainingFrameRequest]] = [[] for _ in videos]
    ranked = _interleave_with_indices([_rank_saliency_frames(video, index) for video, index in videos])
    for video_number, position in islice(ranked, _MAX_SALIENCY_FRAMES):
        requests[video_number].append(TrainingFrameRequest(position, None))
    return requests


def select_unlabeled_frames(videos: Sequence[IndexedVideo], total_count: int) -> list[list[int]]:
    """Return the positions of about `total_count` sampled frames, divided by the square root of each video's count."""
    weights = np.sqrt([len(index.sampled_positions) for _, index in videos])
    counts = np.diff(np.ceil(np.cumsum([0, *weights]) * total_count / weights.sum())).astype(int)
    return [_sample_evenly(index.sampled_positions, count) for (_, index), count in zip(videos, counts, strict=True)]


def _extract_short_clip(
    context: RunContext, video: VideoInput, index: VideoIndex, position: int
) -> tuple[ClipFeatures, int]:
    """Return the clip of a frame and its neighbors in the shot, which give its motion, and the frame's offset in it."""
    neighborhood = range(max(0, position - 1), min(index.frame_count, position + 2))
    positions = [other for other in neighborhood if index.shot_ids[other] == index.shot_ids[position]]
    frames = video.iter_frames(context, index, index.frame_indices[positions].tolist())
    return video.get_clip_features(context, index, positions, frames, position), positions.index(position)


def _segment_by_saliency(context: RunContext, clip: ClipFeatures, offset: int) -> FrameLabel | None:
    """Return the mask that saliency alone gives the frame at `offset`, or None if the frame is blank."""
    graph, descriptors = SuperpixelGraph(clip), SuperpixelDescriptors(clip.feature_maps, clip.anchors)
    settings = context.settings
    unary_terms = build_saliency_terms(graph, descriptors, None, False, {}, settings.seed)
    if not unary_terms.foreground[offset].any():
        return None
    requires_mask = torch.ones_like(clip.shot_ids).bool()
    energy = Energy(graph, descriptors, unary_terms, requires_mask, settings.loop, settings.seed)
    return FrameLabel(True, "mask", energy.run_round(None).mask[offset][clip.superpixels.labels[offset].long()])


def _build_labeled_frame(
    context: RunContext,
    video: VideoInput,
    index: VideoIndex,
    request: TrainingFrameRequest,
    feature_map: PatchFeatureMap,
) -> LabeledFrame | None:
    position, motion = request.position, None
    if request.label is None:
        label = _segment_by_saliency(context, *_extract_short_clip(context, video, index, position))
    else:
        label = rasterize_label(request.label, video.get_content_box(index, position), context.device)
    if request.needs_motion:
        clip, offset = _extract_short_clip(context, video, index, position)
        pixel_motion = compute_motion_saliency(clip)[offset][clip.superpixels.labels[offset].long()]
        motion = F.adaptive_avg_pool2d(pixel_motion[None], feature_map.grid).flatten()
    source_id = video.get_source_id(int(index.frame_indices[position]))
    return LabeledFrame(feature_map, label, source_id, int(index.shot_ids[position]), motion) if label else None


_VideoTask = tuple[VideoInput, VideoIndex, int, list[TrainingFrameRequest], list[int]]
"""The video, its index, its number, its requests and the positions of its unlabeled frames."""
_VideoData = tuple[list[TrainingExample], list[UnlabeledFrames]]


@torch.inference_mode()
def _load_video_data(context: RunContext, advance: ProgressIncrement, tasks: Sequence[_VideoTask]) -> list[_VideoData]:
    """Load each video's examples and unlabeled frames onto the CPU, so that a worker can return them."""

    def load_video(task: _VideoTask) -> _VideoData:
        video, index, video_number, requests, unlabeled_positions = task
        positions = sorted({*unlabeled_positions, *(request.position for request in requests)})
        frame_indices = dict(zip(positions, index.frame_indices[positions].tolist(), strict=True))
        loaded = video.get_feature_maps(context, index, list(frame_indices.values()))
        feature_maps = dict(zip(positions, loaded, strict=True))
        examples = []
        for request in requests:
            if frame := _build_labeled_frame(context, video, index, request, feature_maps[request.position]):
                examples.append(
                    TrainingExample((video_number, request.position), request.label, move_to_device(frame, _CPU))
                )
        group_keys = {p: (video.get_source_id(frame_indices[p]), feature_maps[p].grid) for p in unlabeled_positions}
        unlabeled = [
            UnlabeledFrames(move_to_device(concatenate_fields([feature_maps[p] for p in group]), _CPU), source_id)
            for (source_id, _), group in groupby(unlabeled_positions, group_keys.__getitem__)
        ]
        return examples, unlabeled

    results = []
    with closing(concurrent_map(load_video, tasks)) as loaded_videos:
        for (_, _, _, requests, _), data in zip(tasks, loaded_videos, strict=True):
            results.append(data)
            advance(len(requests))
    return results


def load_training_data(
    pool: FramePool, requests: Sequence[list[TrainingFrameRequest]], with_unlabeled: bool = True
) -> tuple[list[TrainingExample], list[UnlabeledFrames]]:
    """Load the examples of each video's `requests`, and a sample of the collection, onto this process's device."""
    context, total = pool.executor.context, sum(map(len, requests))
    unlabeled_positions = select_unlabeled_frames(pool.videos, context.settings.loop.training_frames * with_unlabeled)
    tasks = [
        (*video, number, requests[number], unlabeled_positions[number]) for number, video in enumerate(pool.videos)
    ]
    loaded = pool.executor.map_tasks(
        _load_video_data, tasks, lambda done: pool.progress("Learning", done + 1, total + 1)
    )
    loaded = move_to_device(loaded, context.device)
    return [one for examples, _ in loaded for one in examples], [one for _, frames in loaded for one in frames]
