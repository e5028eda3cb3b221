"""Output of one video's masks, and of the rows of its absent frames."""

import math
from collections.abc import Iterator
from itertools import islice

from coseg_torch.pipeline.progress import ProgressIncrement
from coseg_torch.pipeline.retrieval import VideoPresence
from coseg_torch.pipeline.video_index import VideoIndex
from coseg_torch.results import Detection, VideoWriter
from coseg_torch.segmentation.compositing import FrameSegmentation, assign_mask_values, composite_layers
from coseg_torch.segmentation.label_constraints import enforce_mask_labels
from coseg_torch.tracking.track_assignment import TrackAssigner
from coseg_torch.utils.timing import time_stage


def write_video_masks(
    advance: ProgressIncrement,
    video_name: str,
    index: VideoIndex,
    presence: VideoPresence,
    segmentations: Iterator[FrameSegmentation],
    tracks: TrackAssigner,
    writer: VideoWriter,
) -> None:
    """Write every frame of `index` in order, and finish the video.

    Args:
        presence: Describes the frames that `segmentations` does not yield.
        segmentations: The segmented frames, in ascending order of position.
    """
    written_count = 0
    rows = zip(
        index.frame_indices.tolist(),
        index.timestamps.tolist(),
        index.stems,
        index.frame_sizes.tolist(),
        presence.probability.max(0, initial=0).tolist(),
        presence.examined.tolist(),
        strict=True,
    )

    def write_absent_frames(count: int) -> None:
        for frame_index, time, stem, size, probability, examined in islice(rows, count):
            writer.add_absent_frame(
                frame_index, None if math.isnan(time) else time, stem, size, probability, examined=examined
            )
        advance(count)

    for segmentation in segmentations:
        with time_stage("writing"):
            write_absent_frames(segmentation.position - written_count)
            full_map, objects = enforce_mask_labels(
                *composite_layers(segmentation),
                segmentation.labels,
                tracks.category_names,
                tracks.instances,
                tracks.allocate_track,
            )
            mask, values = assign_mask_values(full_map, objects, f"{video_name}, frame {segmentation.frame.index}")
            detections = [
                Detection(value, objects[track_id].category, track_id, objects[track_id].score)
                for track_id, value in values.items()
            ]
            is_present = bool(detections) and mask.any()
            probability = segmentation.probability if is_present else min(segmentation.probability, 0.49)
            writer.add_frame(segmentation.frame, mask, probability, detections)
        next(rows)
        written_count = segmentation.position + 1
        advance(1)
    with time_stage("writing"):
        write_absent_frames(index.frame_count - written_count)
        writer.finish_video(index.get_cuts())
