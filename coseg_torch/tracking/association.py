"""Online association of each frame's superpixels with tracks, through births, splits, occlusions and reappearances."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from coseg_torch.tracking.foreground import ForegroundSuperpixels, are_separated, compute_gap, have_similar_area
from coseg_torch.tracking.instance_prompts import InstancePrompt, enforce_instance_prompts
from coseg_torch.tracking.merging import PairConstraints
from coseg_torch.tracking.track import MAX_PREDICTION_AGE, MAX_REID_AGE, Track, compute_assignment_costs

_MIN_CANDIDATE_OVERLAP = 0.25
"""A track is a candidate for a component if its prediction covers this fraction of the smaller of the two."""
_MIN_VISIBLE_FRACTION = 0.1
"""A track that is assigned less than this fraction of both its template and the component is occluded."""
_MIN_CANDIDATE_AREA_RATIO = 0.15
"""A track with less than this fraction of another's area is not followed into it, where it would absorb limbs."""
_SPLIT_DELAY = 3
"""The number of consecutive frames for which a track must lie in separate components before it is split."""


class OnlineTracker:
    """The tracks of one category in one video, updated frame by frame.

    `track_ids` is always an int array [n] with the track of each foreground superpixel, where 0 means unassigned.
    """

    def __init__(self) -> None:
        self.tracks: dict[int, Track] = {}
        self.max_track_id = 0
        self.last_cut_time = -np.inf
        """Positions from before this shot boundary are invalid."""
        self.constraints = PairConstraints()
        self._split_frame_counts = Counter[int]()

    def allocate_track_id(self) -> int:
        self.max_track_id += 1
        return self.max_track_id

    def process_frame(
        self, foreground: ForegroundSuperpixels, time: float, prompts: Sequence[InstancePrompt]
    ) -> tuple[np.ndarray, dict[int, int]]:
        """Return the next frame's track IDs [n], and the parent ID of each track that split off in this frame."""
        self.tracks = {track_id: track for track_id, track in self.tracks.items() if time - track.time <= MAX_REID_AGE}
        parents: dict[int, int] = {}
        if not len(foreground):
            return np.zeros(0, int), parents

        def allocate_child_id(parent_id: int) -> int:
            parents[self.allocate_track_id()] = parent_id
            return self.max_track_id

        track_ids, competing_ids = self._assign_by_prediction(foreground, time)
        self._assign_remaining_components(foreground, time, track_ids)
        parents.update(self._split_tracks(foreground, time, track_ids))
        unprompted_ids = track_ids.copy()
        enforce_instance_prompts(prompts, foreground, track_ids, self.constraints, allocate_child_id)
        changed = track_ids != unprompted_ids
        reset_ids = {*track_ids[changed].tolist(), *unprompted_ids[changed].tolist(), *parents.values()}
        for track_id in np.unique(track_ids).tolist():
            region, track = foreground[track_ids == track_id], self.tracks.get(track_id)
            if track is None or track_id in reset_ids or track.time < self.last_cut_time:
                self.tracks[track_id] = Track.from_observation(region, time)
            else:
                self.tracks[track_id] = track.update_state(region, time, track_id not in competing_ids)
        return track_ids, parents

    def _assign_by_prediction(self, foreground: ForegroundSuperpixels, time: float) -> tuple[np.ndarray, set[int]]:
        """Assign the components at predicted track positions. Also return the tracks that share a component."""
        components = foreground.components
        component_areas, candidates = np.bincount(components), dict[int, list[int]]()
        template_areas = {track_id: len(track.template) for track_id, track in self.tracks.items()}
        for track_id, track in self.tracks.items():
            if track.time >= self.last_cut_time and time - track.time <= MAX_PREDICTION_AGE:
                overlaps = np.bincount(components, track.find_overlap(foreground, time))
                min_overlaps = _MIN_CANDIDATE_OVERLAP * np.minimum(component_areas, template_areas[track_id])
                for component in np.flatnonzero(overlaps >= min_overlaps).tolist():
                    candidates.setdefault(component, []).append(track_id)

        track_ids, costs = np.zeros(len(foreground), int), {}
        for component, candidate_ids in candidates.items():
            selected, largest_area = components == component, max(map(template_areas.__getitem__, candidate_ids))
            min_area = _MIN_CANDIDATE_AREA_RATIO * min(largest_area, component_areas[component])
            candidate_ids[:] = [track_id for track_id in candidate_ids if template_areas[track_id] >= min_area]
            if len(candidate_ids) > 1:
                tracks = [self.tracks[track_id] for track_id in candidate_ids]
                costs[component] = compute_assignment_costs(foreground[selected], tracks, time)
            track_ids[selected] = np.take(candidate_ids, costs[component].argmin(1) if component in costs else 0)

        # A component that is the main component of some tracks is divided among those tracks only.
        main_components = {
            track_id: np.bincount(components[track_ids == track_id]).argmax() for track_id in set(track_ids.tolist())
        }
        competing_ids = set[int]()
        for component, cost in costs.items():
            selected, ids = components == component, np.array(candidates[component])
            assigned_areas = (track_ids[selected] == ids[:, None]).sum(1)
            full_areas = np.minimum(component_areas[component], [template_areas[track_id] for track_id in ids])
            is_main = np.array([main_components.get(track_id, component) == component for track_id in ids])
            keep = is_main & (assigned_areas >= _MIN_VISIBLE_FRACTION * full_areas)
            keep = keep if keep.any() else assigned_areas == assigned_areas.max()
            track_ids[selected] = ids[keep][cost[:, keep].argmin(1)]
            competing_ids.update(ids[is_main].tolist() if is_main.sum() > 1 else ())
        return track_ids, competing_ids

    def _assign_remaining_components(
        self, foreground: ForegroundSuperpixels, time: float, track_ids: np.ndarray
    ) -> None:
        """Give each unassigned component, largest first, to an occluded track, a larger neighbor or a new track."""
        areas = np.bincount(foreground.components, track_ids == 0)
        order = np.argsort(-areas, kind="stable")[: np.count_nonzero(areas)]
        selections = [foreground.components == component for component in order]
        regions = [foreground[selected] for selected in selections]
        known_ids = self._reidentify_regions(regions, time, track_ids)
        for selected, region, known_id in zip(selections, regions, known_ids, strict=True):
            gaps = {}
            for track_id in np.unique(track_ids[track_ids > 0]).tolist():
                other = foreground[track_ids == track_id]
                if len(other) > len(region) and not _are_distinct_objects(region, other):
                    gaps[track_id] = compute_gap(region, other)
            neighbor_id = min(gaps, key=gaps.__getitem__, default=0)
            track_ids[selected] = known_id or neighbor_id or self.allocate_track_id()

    def _split_tracks(self, foreground: ForegroundSuperpixels, time: float, track_ids: np.ndarray) -> dict[int, int]:
        """Reassign components that stay apart from the rest of their track. Return each new track's parent ID."""
        parents, frame_counts = {}, Counter[int]()
        for track_id in set(track_ids.tolist()) & set(self.tracks):
            areas = np.bincount(foreground.components[track_ids == track_id])
            order = np.argsort(-areas, kind="stable")[: np.count_nonzero(areas)]
            parts = [(track_ids == track_id) & (foreground.components == component) for component in order]
            objects = parts[:1]
            for part in parts[1:]:
                if all(_are_distinct_objects(foreground[part], foreground[other]) for other in objects):
                    objects.append(part)
            frame_counts[track_id] = self._split_frame_counts[track_id] + 1 if len(objects) > 1 else 0
            if len(objects) > 1:
                track, may_split = self.tracks[track_id], frame_counts[track_id] >= _SPLIT_DELAY
                large = [part for part in objects if have_similar_area(foreground[part], foreground[objects[0]])]
                retained = min(large, key=lambda part: track.compute_appearance_distance(foreground[part]))
                detached = [foreground[part] for part in objects if part is not retained]
                known_ids, object_ids = iter(self._reidentify_regions(detached, time, track_ids)), []
                for part in objects:
                    known_id = track_id if part is retained else next(known_ids)
                    object_ids.append(known_id or (self.allocate_track_id() if may_split else track_id))
                    track_ids[part] = object_ids[-1]
                for part in parts:
                    gaps = [compute_gap(foreground[part], foreground[other]) for other in objects]
                    track_ids[part] = object_ids[np.argmin(gaps)]
                parents.update({object_id: track_id for object_id in object_ids if object_id != track_id})
        self._split_frame_counts = frame_counts
        return parents

    def _reidentify_regions(
        self, regions: Sequence[ForegroundSuperpixels], time: float, track_ids: np.ndarray
    ) -> list[int]:
        """Match `regions` one-to-one with the tracks absent from `track_ids`. Return each region's track ID, or 0.

        The matching has the least total re-identification cost, where an unmatched region costs 1.
        """
        lost_ids = [track_id for track_id in self.tracks if track_id not in track_ids]
        costs, matched_ids = np.ones((len(regions), len(lost_ids))), [0] * len(regions)
        for row, column in np.ndindex(costs.shape):
            region, track = regions[row], self.tracks[lost_ids[column]]
            distance = track.compute_spatial_distance(region, time) if track.time >= self.last_cut_time else np.inf
            costs[row, column] = min(1.0, track.compute_reid_cost(region, distance))
        if (costs < 1).any():
            from scipy.optimize import linear_sum_assignment  # deferred: only runs with instances need SciPy

            for row, column in zip(*linear_sum_assignment(costs), strict=True):
                if costs[row, column] < 1:
                    matched_ids[row] = lost_ids[column]
        return matched_ids


def _are_distinct_objects(first: ForegroundSuperpixels, second: ForegroundSuperpixels) -> bool:
    return have_similar_area(first, second) or are_separated(first, second)


def propagate_splits_backward(
    foregrounds: Sequence[ForegroundSuperpixels],
    times: Sequence[float],
    frame_track_ids: Sequence[np.ndarray],
    frame_parents: Sequence[dict[int, int]],
) -> None:
    """Track each split-off track backward through one shot, and give it its part of its parent's superpixels.

    The arguments hold one entry per frame. `frame_track_ids` is modified in place.
    """
    tracks, parents = dict[int, Track](), dict[int, int]()
    frames = list(zip(foregrounds, times, frame_track_ids, frame_parents, strict=True))
    for foreground, time, track_ids, new_parents in reversed(frames):
        present_ids, competing_ids = set(track_ids.tolist()), set[int]()
        parents = {child: parent for child, parent in parents.items() if child not in present_ids and child in tracks}
        for parent in present_ids & set(parents.values()):
            children = [child for child in parents if parents[child] == parent]
            candidate_ids = [track_id for track_id in (parent, *children) if track_id in tracks]
            selected = track_ids == parent
            costs = compute_assignment_costs(foreground[selected], [tracks[key] for key in candidate_ids], time)
            track_ids[selected] = np.take(candidate_ids, costs.argmin(1))
            competing_ids.update(candidate_ids)
        parents = {child: new_parents.get(parent, parent) for child, parent in parents.items()} | new_parents
        active_ids = {*parents, *parents.values()}
        tracks = {
            track_id: track
            for track_id, track in tracks.items()
            if track_id in active_ids and track.time - time <= MAX_PREDICTION_AGE
        }
        for track_id in active_ids & set(track_ids.tolist()):
            region = foreground[track_ids == track_id]
            if track_id in tracks:
                other_components = foreground.components[track_ids != track_id]
                is_isolated = track_id not in competing_ids or not np.isin(other_components, region.components).any()
                tracks[track_id] = tracks[track_id].update_state(region, time, is_isolated)
            else:
                tracks[track_id] = Track.from_observation(region, time)
