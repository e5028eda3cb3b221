"""Inference: schedules retrieval, decoding, segmentation and writing for a list of videos."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from operator import call

import torch

from coseg_torch.pipeline.context import RunContext
from coseg_torch.pipeline.mask_writing import write_video_masks
from coseg_torch.pipeline.photo_inference import segment_photos
from coseg_torch.pipeline.progress import ProgressIncrement
from coseg_torch.pipeline.retrieval import VideoPresence, retrieve_presence
from coseg_torch.pipeline.video import VideoInput
from coseg_torch.pipeline.video_index import VideoIndex
from coseg_torch.pipeline.video_inference import InferenceConfig, VideoSegmenter
from coseg_torch.pipeline.window_tracking import SegmentedWindow, track_window
from coseg_torch.pipeline.windows import split_into_windows
from coseg_torch.results import VideoWriter
from coseg_torch.segmentation.compositing import FrameSegmentation
from coseg_torch.tracking.track_assignment import TrackAssigner
from coseg_torch.utils.parallel import concurrent_map
from coseg_torch.utils.serialization import move_to_device


@torch.inference_mode()
def run_inference(
    context: RunContext,
    advance: ProgressIncrement,
    tasks: Sequence[tuple[VideoInput, VideoIndex, VideoWriter]],
    config: InferenceConfig,
) -> list[None]:
    """Write the masks of each video that an interrupted run has not already finished."""
    config = replace(config, model=move_to_device(config.model, context.device))
    pending = [(video, index, writer) for video, index, writer in tasks if not writer.finished]
    advance(sum(index.frame_count for _, index, _ in tasks) - sum(index.frame_count for _, index, _ in pending))

    def retrieve_video(task: tuple[VideoInput, VideoIndex, VideoWriter]) -> VideoPresence:
        video, index, _ = task
        return retrieve_presence(context, video, index, config.model, config.category_names, config.all_present)

    presences = list(concurrent_map(retrieve_video, pending))
    windows_by_video = [
        [] if video.source.is_photo_collection else split_into_windows(video, index, one.probability)
        for (video, index, _), one in zip(pending, presences, strict=True)
    ]

    def iter_window_tasks() -> Iterator[Callable[[], SegmentedWindow]]:
        for (video, index, _), presence, windows in zip(pending, presences, windows_by_video, strict=True):
            segmenter = VideoSegmenter(context, video, index, config, presence)
            yield from (partial(segmenter.segment_window, window) for window in windows)

    # Windows of any videos are segmented concurrently. Only tracking and writing need them in order.
    with closing(concurrent_map(call, iter_window_tasks(), items_per_thread=1)) as segmented_windows:
        for (video, index, writer), presence, windows in zip(pending, presences, windows_by_video, strict=True):
            tracks = TrackAssigner(config.category_names, config.category_ids, config.instances, video.frame_stride)
            segmentations: Iterator[FrameSegmentation] = chain.from_iterable(
                map(partial(track_window, tracks), islice(segmented_windows, len(windows)))
            )
            on_written = advance
            if video.source.is_photo_collection:  # these report progress as they are segmented
                segmentations = segment_photos(
                    context, video, index, config.model, presence.probability, tracks, advance
                )
                on_written = lambda _: None  # noqa: E731
            write_video_masks(on_written, video.source.name, index, presence, segmentations, tracks, writer)
    return [None] * len(tasks)
