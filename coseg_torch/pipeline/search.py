"""Search of the index for a text or for an object, without training or masks."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Unpack

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from coseg_torch.classification.name_labels import NAME_LABEL_CONFIG, compute_match_margin
from coseg_torch.classification.presence import PRESENCE_CONFIG
from coseg_torch.classification.vocabulary import ZeroShotClassifier
from coseg_torch.errors import InputError
from coseg_torch.media import SkippedFile, Source
from coseg_torch.models.registry import PRETRAINED_WEIGHTS, locate_weights
from coseg_torch.options import Options
from coseg_torch.pipeline.context import RunContext
from coseg_torch.pipeline.executor import start_executor
from coseg_torch.pipeline.indexing import index_videos
from coseg_torch.pipeline.progress import ProgressCallback, ProgressIncrement
from coseg_torch.pipeline.region_index import (
    build_text_classifier,
    get_region_embeddings,
    list_representative_positions,
)
from coseg_torch.pipeline.runner import run_indexing
from coseg_torch.pipeline.video import SAMPLE_BATCH_SIZE, IndexedVideo, VideoInput, create_video_inputs
from coseg_torch.pipeline.video_index import VideoIndex
from coseg_torch.queries import check_naming_enabled, parse_queries
from coseg_torch.results.search_results import SearchHit, render_thumbnail
from coseg_torch.settings import Resources, Settings
from coseg_torch.utils.devices import use_device
from coseg_torch.utils.parallel import concurrent_map
from coseg_torch.utils.serialization import move_to_device
from coseg_torch.utils.tensor_ops import topk_mean

_MARGIN_SCALE = 0.5
"""Logits of a hit's score per logit of the name's margin."""
_MIN_OBJECT_SIMILARITY = 0.45
_SIMILARITY_SCALE = 10.0
"""A frame matches an object from that cosine between their descriptors, with these logits per unit of cosine."""
_MAX_THUMBNAILS = 600


@dataclass(frozen=True)
class SearchProgress:
    hits: list[SearchHit]
    """The best so far, one per shot."""
    done: int
    total: int
    """In videos."""


def _locate_peak(logits: Tensor) -> tuple[float, float, float, float]:
    """Return (left, top, right, bottom), as fractions, of the component above half the peak of `logits` [h, w]."""
    values = logits.cpu().numpy()
    _, labels, statistics, _ = cv2.connectedComponentsWithStats((values >= values.max() / 2).astype(np.uint8))
    (left, top, width, height, _), (rows, columns) = statistics[labels.flat[values.argmax()]], values.shape
    return left / columns, top / rows, (left + width) / columns, (top + height) / rows


def _collect_shot_hits(video: VideoInput, index: VideoIndex, frames: Iterable[tuple[int, Tensor]]) -> list[SearchHit]:
    """Return an unranked hit for each shot with a positive logit, from `frames` as (position, logits [h, w])."""
    best: dict[int, SearchHit] = {}
    for position, logits in frames:
        shot, score = int(index.shot_ids[position]), float(logits.max().double().sigmoid())
        if score > (best[shot].score if shot in best else 0.5):
            (x, y, width, height), (left, top, right, bottom) = (
                video.get_content_box(index, position),
                _locate_peak(logits),
            )
            left, right, top, bottom = (
                int(left * width),
                math.ceil(right * width),
                int(top * height),
                math.ceil(bottom * height),
            )
            frame, time = int(index.frame_indices[position]), float(index.timestamps[position])
            box = x + left, y + top, right - left, bottom - top
            best[shot] = SearchHit("", 0, video.source.name, frame, None if math.isnan(time) else time, score, box)
    return list(best.values())


@torch.inference_mode()
def _match_texts(
    context: RunContext,
    advance: ProgressIncrement,
    videos: Sequence[IndexedVideo],
    classifiers: Sequence[ZeroShotClassifier],
) -> list[list[list[SearchHit]]]:
    """Return the hits in each video for each classifier."""
    classifiers, results = move_to_device(list(classifiers), context.device), []

    def match_video(indexed: IndexedVideo) -> list[list[SearchHit]]:
        video, index = indexed
        positions, hits = list_representative_positions(context, video, index), []
        regions = get_region_embeddings(context, video, index, positions)
        for classifier in classifiers:
            margins = (one.to_patches(classifier.compute_margins(one)).view(one.assignment.shape) for one in regions)
            logits = (_MARGIN_SCALE * (one - NAME_LABEL_CONFIG.min_positive_margin) for one in margins)
            hits.append(_collect_shot_hits(video, index, zip(positions, logits, strict=True)))
        return hits

    with closing(concurrent_map(match_video, videos)) as matches:
        for video_hits in matches:
            results.append(video_hits)
            advance(1)
    return results


def _rank_hits(query: str, hits: Iterable[SearchHit], top: int) -> list[SearchHit]:
    best = sorted(hits, key=lambda hit: -hit.score)[:top]
    return [replace(hit, query=query, rank=rank) for rank, hit in enumerate(best, 1)]


def _is_clear_match(hits: Iterable[SearchHit], videos: Iterable[IndexedVideo]) -> bool:
    """Whether the text matches anything in `videos`, so that a search never lists only the next best thing."""
    shot_count = sum(int(index.shot_ids[-1]) + 1 for _, index in videos if index.frame_count)
    margin = compute_match_margin(shot_count) - NAME_LABEL_CONFIG.min_positive_margin
    return any(hit.score > 1 / (1 + math.exp(-_MARGIN_SCALE * margin)) for hit in hits)


def _check_search_weights(context: RunContext) -> None:
    for name in (context.settings.features.descriptors, "siglip2"):
        if name in PRETRAINED_WEIGHTS:
            locate_weights(name, context.weights_directory)


@torch.inference_mode()
def run_search(
    context: RunContext,
    resources: Resources,
    sources: Sequence[Source],
    skipped: list[SkippedFile],
    queries: Mapping[str, str],
    top: int,
    progress: ProgressCallback,
) -> tuple[dict[str, list[SearchHit]], dict[SearchHit, bytes]]:
    """Find the `top` best shots for each of `queries`. Read errors are appended to `skipped`.

    Returns:
        The hits by query name, and JPEG thumbnails of the best of them.
    """
    _check_search_weights(context)
    with start_executor(context, resources) as executor:
        classifiers = move_to_device(
            [build_text_classifier(context, text) for text in queries.values()], torch.device("cpu")
        )
        videos = run_indexing(executor, create_video_inputs(context, sources, [], 1), skipped, progress)
        results = executor.map_tasks(
            _match_texts, videos, lambda done: progress("Searching", done, len(videos)), classifiers
        )
    hits = {}
    for number, query in enumerate(queries):
        ranked = _rank_hits(query, (hit for video_hits in results for hit in video_hits[number]), top)
        hits[query] = ranked if _is_clear_match(ranked, videos) else []
    shown: dict[str, dict[int, list[SearchHit]]] = {}
    for hit in (hit for ranked in hits.values() for hit in ranked[: _MAX_THUMBNAILS // len(hits)]):
        shown.setdefault(hit.video, {}).setdefault(hit.frame, []).append(hit)
    thumbnails = {
        hit: render_thumbnail(frame, hit.box)
        for video, index in videos
        if video.source.name in shown
        for frame in video.iter_small_frames(context, index, sorted(shown[video.source.name]))
        for hit in shown[video.source.name][frame.index]
    }
    return hits, thumbnails


class Searcher:
    """Repeated searches of one collection, with partial results while its index is built.

    Each search is a generator that yields after every video. Work is cached as it is done, so it may be abandoned.
    The arguments are as for `coseg_torch.discover`. The output directory only holds the cache, and is not locked.
    """

    def __init__(
        self, sources: Sequence[Source], output_directory: Path, preset: str = "default", **options: Unpack[Options]
    ) -> None:
        resources, overrides = Resources.split_options(dict(options))
        settings = Settings.from_preset(preset, any(source.is_photo_collection for source in sources), **overrides)
        self._sources, self._context = sources, RunContext.create(settings, resources, output_directory)
        self._videos: dict[str, IndexedVideo] = {}

    def search_text(self, text: str, top: int) -> Iterator[SearchProgress]:
        """Find the `top` shots that best match `text`."""
        check_naming_enabled(parse_queries({"query": text}), self._context.settings)
        _check_search_weights(self._context)
        classifiers = [build_text_classifier(self._context, text)]
        for progress in self._search_videos(
            text, top, lambda video: _match_texts(self._context, lambda _: None, [video], classifiers)[0][0]
        ):
            yield progress if _is_clear_match(progress.hits, self._videos.values()) else replace(progress, hits=[])

    def search_mask(self, source: Source, frame_index: int, mask: np.ndarray, top: int) -> Iterator[SearchProgress]:
        """Find the `top` shots with an object like the one under `mask`, bool [H, W] over a whole frame of `source`."""
        context, (video, index) = self._context, self._get_video(source)
        positions = index.find_positions(range(frame_index, frame_index + 1))
        if not positions:
            raise InputError(f"{source.name} has no frame {frame_index}")
        x, y, width, height = video.get_content_box(index, positions[0])
        if not (content := mask[y : y + height, x : x + width]).any():
            raise InputError("the mask to search for is empty")
        with use_device(context.device):
            (feature_map,) = video.get_feature_maps(context, index, [frame_index])
            coverage = F.adaptive_avg_pool2d(
                torch.tensor(content, device=context.device)[None].float(), feature_map.grid
            )
            query = F.normalize(coverage.flatten().square() @ feature_map.get_descriptors(), dim=0)
        yield from self._search_videos(
            f"{source.name}:{frame_index}",
            top,
            lambda one: _collect_shot_hits(*one, self._iter_similarities(one, query)),
        )

    def _iter_similarities(self, indexed: IndexedVideo, query: Tensor) -> Iterator[tuple[int, Tensor]]:
        video, index = indexed
        for start in range(0, len(index.sampled_positions), SAMPLE_BATCH_SIZE):
            positions = index.sampled_positions[start : start + SAMPLE_BATCH_SIZE].tolist()
            feature_maps = video.get_feature_maps(self._context, index, index.frame_indices[positions].tolist())
            for position, feature_map in zip(positions, feature_maps, strict=True):
                similarity = feature_map.get_descriptors() @ query
                similarity = similarity.minimum(topk_mean(similarity, PRESENCE_CONFIG.top_patch_count))
                yield position, _SIMILARITY_SCALE * (similarity - _MIN_OBJECT_SIMILARITY).view(feature_map.grid)

    def _get_video(self, source: Source) -> IndexedVideo:
        if source.name not in self._videos:
            (video,) = create_video_inputs(self._context, [source], [], 1)
            with use_device(self._context.device):
                self._videos[source.name] = video, index_videos(self._context, lambda _: None, [video])[0][0]
        return self._videos[source.name]

    def _search_videos(
        self, query: str, top: int, match_video: Callable[[IndexedVideo], list[SearchHit]]
    ) -> Iterator[SearchProgress]:
        hits: list[SearchHit] = []
        for done, source in enumerate(self._sources, 1):
            video = self._get_video(source)
            with use_device(self._context.device):
                hits = _rank_hits(query, hits + (match_video(video) if video[1].frame_count else []), top)
            yield SearchProgress(hits, done, len(self._sources))
