"""Mining of the representative frames of a collection for training examples."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from coseg_torch.classification.category_model import PatchClassifier
from coseg_torch.classification.name_labels import EmbeddedFrame, compute_match_margin
from coseg_torch.classification.presence import PRESENCE_CONFIG
from coseg_torch.classification.vocabulary import ZeroShotClassifier
from coseg_torch.pipeline.context import RunContext
from coseg_torch.pipeline.executor import Executor
from coseg_torch.pipeline.progress import ProgressCallback, ProgressIncrement
from coseg_torch.pipeline.region_index import get_region_embeddings, list_representative_positions
from coseg_torch.pipeline.video import SAMPLE_BATCH_SIZE, IndexedVideo, VideoInput
from coseg_torch.pipeline.video_index import VideoIndex
from coseg_torch.utils.iteration import interleave_round_robin
from coseg_torch.utils.parallel import concurrent_map
from coseg_torch.utils.serialization import move_to_device
from coseg_torch.utils.tensor_ops import topk_mean

FrameKey = tuple[int, int]
"""A video's number in the collection, and a position in its index."""
FrameFunction = Callable[..., Sequence[Any]]
"""Called as `function(context, video, index, items, *shared)`. Returns one result for each of `items`."""
_FIRST_WAVE_SIZE = 256
"""The number of frames that are searched for a name before the first check whether enough were found."""
_MAX_FRAMES_PER_VIDEO = 3
_MIN_FRAME_COUNT = 12
"""More frames of one video add little to a selection, unless there are too few videos to reach this count."""
_CPU = torch.device("cpu")


@torch.inference_mode()
def _run_frame_function(
    context: RunContext,
    advance: ProgressIncrement,
    tasks: Sequence[tuple[VideoInput, VideoIndex, list[Any]]],
    function: FrameFunction,
    shared: tuple[Any, ...],
) -> list[list[Any]]:
    shared, results = move_to_device(shared, context.device), list[list[Any]]([] for _ in tasks)

    def run_batch(batch: tuple[int, int]) -> tuple[int, list[Any]]:
        number, start = batch
        video, index, items = tasks[number]
        inputs = move_to_device(items[start : start + SAMPLE_BATCH_SIZE], context.device)
        return number, move_to_device(list(function(context, video, index, inputs, *shared)), _CPU)

    batches = [(n, start) for n, (_, _, items) in enumerate(tasks) for start in range(0, len(items), SAMPLE_BATCH_SIZE)]
    with closing(concurrent_map(run_batch, batches)) as batch_outputs:
        for number, outputs in batch_outputs:
            results[number] += outputs
            advance(len(outputs))
    return results


@torch.inference_mode()
def _list_representatives(context: RunContext, _: ProgressIncrement, videos: Sequence[IndexedVideo]) -> list[list[int]]:
    return list(concurrent_map(lambda video: list_representative_positions(context, *video), videos))


def _compute_peak_margins(
    context: RunContext, video: VideoInput, index: VideoIndex, positions: list[int], *classifiers: ZeroShotClassifier
) -> list[Tensor]:
    frames = get_region_embeddings(context, video, index, positions)
    return [
        torch.stack([classifier.compute_margins(regions).max() for classifier in classifiers]) for regions in frames
    ]


def _compute_peak_scores(
    context: RunContext, video: VideoInput, index: VideoIndex, positions: list[int], *classifiers: PatchClassifier
) -> list[Tensor]:
    feature_maps = video.get_feature_maps(context, index, index.frame_indices[positions].tolist())
    scores = (
        torch.stack([one.compute_scores(frame.get_descriptors()) for one in classifiers]) for frame in feature_maps
    )
    return [topk_mean(frame_scores, PRESENCE_CONFIG.top_patch_count)[:, 0] for frame_scores in scores]


def _load_embedded_frames(
    context: RunContext, video: VideoInput, index: VideoIndex, positions: list[int]
) -> list[EmbeddedFrame]:
    frame_indices = index.frame_indices[positions].tolist()
    feature_maps = video.get_feature_maps(context, index, frame_indices)
    regions = get_region_embeddings(context, video, index, positions)
    return list(map(EmbeddedFrame, feature_maps, regions, map(video.get_source_id, frame_indices)))


class FramePool:
    """Runs per-frame work on the frames of `videos`, wherever `executor` places each video."""

    def __init__(self, executor: Executor, videos: Sequence[IndexedVideo], progress: ProgressCallback) -> None:
        self.executor, self.videos, self.progress = executor, videos, progress

    @cached_property
    def representatives(self) -> list[FrameKey]:
        """The representative frames, round-robin over the videos."""
        positions = self.executor.map_tasks(_list_representatives, self.videos, lambda _: None)
        return interleave_round_robin([(number, one) for one in items] for number, items in enumerate(positions))

    def get_source_id(self, key: FrameKey) -> int:
        video, index = self.videos[key[0]]
        return video.get_source_id(int(index.frame_indices[key[1]]))

    def map_frames(
        self, function: FrameFunction, items: Mapping[FrameKey, Any], stage_name: str, *shared: Any
    ) -> dict[FrameKey, Any]:
        """Apply `function` to the item of each frame, and return the results on this process's device."""
        keys_by_video: dict[int, list[FrameKey]] = {}
        for key in sorted(items):
            keys_by_video.setdefault(key[0], []).append(key)
        tasks = [
            (*self.videos[number], move_to_device([items[key] for key in keys], _CPU))
            for number, keys in keys_by_video.items()
        ]
        if not tasks:
            return {}
        results = self.executor.map_tasks(
            _run_frame_function,
            tasks,
            lambda done: self.progress(stage_name, done, len(items)),
            function,
            move_to_device(shared, _CPU),
        )
        outputs = move_to_device([output for outputs in results for output in outputs], self.executor.context.device)
        return dict(zip(sorted(items), outputs, strict=True))

    def load_frames(self, keys: Iterable[FrameKey]) -> dict[FrameKey, EmbeddedFrame]:
        """Return the features of both encoders for each of `keys`, in their order."""
        positions = {key: key[1] for key in keys}
        frames = self.map_frames(_load_embedded_frames, positions, "Learning")
        return {key: frames[key] for key in positions}

    def search_names(self, classifiers: Sequence[ZeroShotClassifier], enough_count: int) -> list[dict[FrameKey, float]]:
        """Return each classifier's peak margin in the representative frames.

        The search proceeds in waves of doubling size, and stops once each has `enough_count` clear matches.
        """
        margins: dict[FrameKey, Tensor] = {}
        while wave := self.representatives[len(margins) : max(_FIRST_WAVE_SIZE, 2 * len(margins))]:
            margins |= self.map_frames(
                _compute_peak_margins, {key: key[1] for key in wave}, "Matching names", *classifiers
            )
            table = torch.stack(list(margins.values()))
            if (table > compute_match_margin(len(margins))).sum(0).min() >= enough_count:
                break
        return [dict(zip(margins, column, strict=True)) for column in table.T.tolist()]

    def score_frames(self, classifiers: Sequence[PatchClassifier]) -> list[dict[FrameKey, float]]:
        """Return each classifier's peak class score in every representative frame."""
        scores = self.map_frames(
            _compute_peak_scores, {key: key[1] for key in self.representatives}, "Learning", *classifiers
        )
        return [dict(zip(scores, column, strict=True)) for column in torch.stack(list(scores.values())).T.tolist()]

    def select_best(self, scores: Mapping[FrameKey, float], min_score: float, count: int) -> list[FrameKey]:
        """Return up to `count` frames above `min_score`: every video's best, then its second best, and so on."""
        counts, ranks = Counter[int](), {}
        for key in sorted((key for key, score in scores.items() if score > min_score), key=lambda key: -scores[key]):
            ranks[key] = counts[source_id := self.get_source_id(key)]
            counts[source_id] += 1
        max_rank = max(_MAX_FRAMES_PER_VIDEO, _MIN_FRAME_COUNT // max(1, len(counts)))
        return sorted((key for key, rank in ranks.items() if rank < max_rank), key=ranks.__getitem__)[:count]

    def measure_durations(self) -> dict[FrameKey, float]:
        """Return the number of frames of its shot that each representative frame stands for."""
        shots = {
            (number, position): (number, self.videos[number][1].shot_ids[position])
            for number, position in self.representatives
        }
        counts, lengths = Counter(shots.values()), [np.bincount(index.shot_ids) for _, index in self.videos]
        return {key: float(lengths[shot[0]][shot[1]] / counts[shot]) for key, shot in shots.items()}
