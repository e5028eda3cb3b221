"""Converts one category's masks to instance IDs, window by window."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import count, groupby

import numpy as np
from torch import Tensor

from coseg_torch.features.clip import ClipFeatures
from coseg_torch.features.patch_features import SuperpixelDescriptors
from coseg_torch.tracking.association import OnlineTracker, propagate_splits_backward
from coseg_torch.tracking.foreground import ForegroundSuperpixels, extract_foreground
from coseg_torch.tracking.instance_prompts import InstancePrompt
from coseg_torch.tracking.merging import PairConstraints, find_track_merges
from coseg_torch.tracking.track import Track
from coseg_torch.utils.tensor_ops import upload_array

_MAX_WINDOW_OVERLAP = 16
"""The maximum number of frames that a window may share with the previous one."""


class InstanceTracker:
    """Tracks the objects of one category in one video. Call it on the windows in order. A photo needs its own tracker.

    Args:
        every: The nominal stride between the indices of analyzed frames.
    """

    def __init__(self, every: int = 1) -> None:
        self._tracker = OnlineTracker()
        self._instance_ids = defaultdict[int, int](count(1).__next__)
        """The reported ID of each internal track ID. Reported IDs are consecutive."""
        self._previous_frames: dict[int, tuple[ForegroundSuperpixels, np.ndarray]] = {}
        """The foreground and track IDs of the previous window's last frames, by frame index."""
        self._stride = every

    def __call__(
        self,
        clip: ClipFeatures,
        descriptors: SuperpixelDescriptors,
        frame_indices: Sequence[int],
        mask: Tensor,
        prompts: Sequence[InstancePrompt] = (),
    ) -> Tensor:
        """Assign an instance ID to each foreground superpixel of the next window.

        Args:
            clip: The window's features, with T frames of S superpixels.
            descriptors: The patch descriptors of `clip`.
            frame_indices: The ascending indices of the T frames in the video.
            mask: The category's superpixels, bool [T, S].
            prompts: The user's instance prompts in this window.

        Returns:
            Instance IDs from 1, and 0 outside `mask`: int64 [T, S] on the device of `mask`.
        """
        foregrounds, tracker = extract_foreground(clip, descriptors, mask), self._tracker
        max_reported_id, shot_ids = tracker.max_track_id, clip.shot_ids.tolist()
        times, frame_track_ids = [frame_index / self._stride for frame_index in frame_indices], list[np.ndarray]()
        tracker.constraints = PairConstraints()
        if frame_indices[0] in self._previous_frames:
            self._rewind_tracks(*self._previous_frames[frame_indices[0]], times[0])
        for _, group in groupby(range(len(frame_indices)), shot_ids.__getitem__):
            positions = list(group)
            shot = slice(positions[0], positions[-1] + 1)
            if shot.start and times[shot.start] - times[shot.start - 1] < 2:  # a shot may continue past skipped frames
                tracker.last_cut_time = times[shot.start]
            frame_parents = []
            for position in positions:
                frame_prompts = [prompt for prompt in prompts if prompt.position == position]
                track_ids, parents = tracker.process_frame(foregrounds[position], times[position], frame_prompts)
                frame_track_ids.append(track_ids)
                frame_parents.append(parents)
            propagate_splits_backward(foregrounds[shot], times[shot], frame_track_ids[shot], frame_parents)
        self._merge_tracks(foregrounds, times, frame_track_ids, shot_ids, max_reported_id)
        self._match_previous_window(frame_indices, foregrounds, frame_track_ids)
        frames = list(zip(foregrounds, frame_track_ids, strict=True))
        self._previous_frames = dict(list(zip(frame_indices, frames, strict=True))[-_MAX_WINDOW_OVERLAP:])
        instance_ids = np.zeros(mask.shape, np.int64)
        for row, (foreground, track_ids) in zip(instance_ids, frames, strict=True):
            row[foreground.indices] = [self._instance_ids[track_id] for track_id in track_ids.tolist()]
        return upload_array(instance_ids, mask.device)

    def _rewind_tracks(self, foreground: ForegroundSuperpixels, track_ids: np.ndarray, time: float) -> None:
        """Reset the tracks to the previous window's positions in the first frame of this window."""
        tracks = self._tracker.tracks
        self._tracker.last_cut_time = min(self._tracker.last_cut_time, time)
        for track_id in set(track_ids.tolist()) & set(tracks):
            track = tracks[track_id].update_state(foreground[track_ids == track_id], time, is_isolated=False)
            tracks[track_id] = replace(track, template_time=time)

    def _match_previous_window(
        self,
        frame_indices: Sequence[int],
        foregrounds: list[ForegroundSuperpixels],
        frame_track_ids: list[np.ndarray],
    ) -> None:
        """Give a track the ID of the previous window's instance if they mostly coincide in the shared frames."""
        instance_areas, track_areas, intersections = Counter[int](), Counter[int](), Counter[tuple[int, int]]()
        for frame_index, foreground, track_ids in zip(frame_indices, foregrounds, frame_track_ids, strict=True):
            if frame_index in self._previous_frames:
                previous, previous_ids = self._previous_frames[frame_index]
                _, previous_rows, rows = np.intersect1d(previous.indices, foreground.indices, return_indices=True)
                instance_ids = [self._instance_ids[track_id] for track_id in previous_ids[previous_rows].tolist()]
                current_ids = track_ids[rows].tolist()
                instance_areas.update(instance_ids)
                track_areas.update(current_ids)
                intersections.update(zip(instance_ids, current_ids, strict=True))
        for (instance_id, track_id), intersection in intersections.items():
            is_match = 2 * intersection > max(instance_areas[instance_id], track_areas[track_id])
            if is_match and self._instance_ids.get(track_id) != instance_id:
                displaced_id = next(key for key, value in self._instance_ids.items() if value == instance_id)
                del self._instance_ids[displaced_id]
                if track_id in self._instance_ids:
                    self._instance_ids[displaced_id] = self._instance_ids[track_id]
                self._instance_ids[track_id] = instance_id

    def _merge_tracks(
        self,
        foregrounds: list[ForegroundSuperpixels],
        times: list[float],
        frame_track_ids: list[np.ndarray],
        shot_ids: list[int],
        max_reported_id: int,
    ) -> None:
        tracks, constraints = self._tracker.tracks, self._tracker.constraints
        merges = find_track_merges(foregrounds, times, frame_track_ids, shot_ids, constraints, max_reported_id)
        for track_id in merges:
            tracks.pop(track_id, None)
        for foreground, time, track_ids in zip(foregrounds, times, frame_track_ids, strict=True):
            track_ids[:] = [merges.get(track_id, track_id) for track_id in track_ids.tolist()]
            for track_id in set(merges.values()) & set(track_ids.tolist()):
                tracks[track_id] = Track.from_observation(foreground[track_ids == track_id], time)
