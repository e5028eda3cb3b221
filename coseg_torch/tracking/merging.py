"""Merges tracks that are fragments of one object, such as its parts on both sides of a pole."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations, pairwise

import numpy as np

from coseg_torch.tracking.foreground import ForegroundSuperpixels, are_separated, compute_gap, have_similar_area
from coseg_torch.tracking.track import MAX_REID_AGE, Track

_MIN_SEPARATED_FRAMES = 10
"""Two tracks that are separated in this many frames are distinct objects."""
_MIN_SEPARATED_FRACTION = 0.2
"""So are two that are separated in this fraction of their shared frames."""
_MAX_RELATIVE_MOTION = 2.5
"""So are two whose offset changes by more than this, in sizes of the larger one."""
_MAX_HANDOVER_AREA = 1.2
"""The maximum total area of two tracks while one replaces the other, relative to the object's largest area."""
_MAX_HANDOVER_GAP = 1.5
"""The maximum gap between them at that time, in object sizes."""
_MIN_VETO_AREA_RATIO = 0.25
"""In a group of merged tracks, only those with this fraction of the largest one's area can veto a merge."""

TrackPair = frozenset[int]
Tracklet = dict[int, ForegroundSuperpixels]
"""One track's superpixels, by the frame's offset in the window."""


@dataclass
class PairConstraints:
    """The constraints on pairs of tracks that prompts imply."""

    distinct: set[TrackPair] = field(default_factory=set)
    same_box: set[TrackPair] = field(default_factory=set)


def find_track_merges(
    foregrounds: Sequence[ForegroundSuperpixels],
    times: Sequence[float],
    frame_track_ids: Sequence[np.ndarray],
    shot_ids: Sequence[int],
    constraints: PairConstraints,
    max_reported_id: int,
) -> dict[int, int]:
    """Map the ID of each merged track to the ID that replaces it. IDs up to `max_reported_id` are never replaced.

    Concurrent tracks are merged unless there is evidence that they are distinct, in descending order of the frames in
    which they touch. Then each track is merged with the track that it continues.
    """
    tracklets: dict[int, Tracklet] = {}
    for position, (foreground, track_ids) in enumerate(zip(foregrounds, frame_track_ids, strict=True)):
        for track_id in np.unique(track_ids).tolist():
            tracklets.setdefault(track_id, {})[position] = foreground[track_ids == track_id]
    groups = {track_id: {track_id} for track_id in tracklets}
    fragment_pairs, distinct_pairs = _classify_concurrent_pairs(tracklets, constraints)
    areas = {track_id: sum(map(len, tracklet.values())) for track_id, tracklet in tracklets.items()}

    def make_pairs(first: set[int], second: set[int]) -> set[TrackPair]:
        return {TrackPair((first_id, second_id)) for first_id in first for second_id in second}

    def select_large_tracks(group: set[int]) -> set[int]:
        min_area = _MIN_VETO_AREA_RATIO * max(areas[track_id] for track_id in group)
        return {track_id for track_id in group if areas[track_id] >= min_area}

    handovers = sorted(_find_handovers(tracklets, times, shot_ids), key=lambda item: item[0])
    for pair in fragment_pairs + [pair for _, pair in handovers]:
        first, second = (groups[track_id] for track_id in pair)
        large_pairs = make_pairs(select_large_tracks(first), select_large_tracks(second))
        vetoes = make_pairs(first, second) & constraints.distinct or large_pairs & distinct_pairs - {pair}
        if max(min(first), min(second)) > max_reported_id and not vetoes:
            groups.update(dict.fromkeys(first | second, first | second))
    return {track_id: min(group) for track_id, group in groups.items() if track_id != min(group)}


def _classify_concurrent_pairs(
    tracklets: dict[int, Tracklet], constraints: PairConstraints
) -> tuple[list[TrackPair], set[TrackPair]]:
    """Divide the pairs of tracks that share frames into fragments of one object and distinct objects.

    Distinct objects are separated for some time, pass each other, or have similar areas and mostly do not touch.
    """
    contact_counts, distinct_pairs = Counter[TrackPair](), set()
    for (first_id, first), (second_id, second) in combinations(tracklets.items(), 2):
        pair = TrackPair((first_id, second_id))
        shared = [(first[position], second[position]) for position in first.keys() & second.keys()]
        if not shared:
            continue
        disjoint = [(a, b) for a, b in shared if set(a.components.tolist()).isdisjoint(b.components.tolist())]
        similar_count = sum(have_similar_area(*regions) for regions in disjoint)
        separated_count = sum(are_separated(*regions) for regions in disjoint)
        if (
            (2 * similar_count > len(shared) and pair not in constraints.same_box)
            or separated_count >= min(_MIN_SEPARATED_FRAMES, _MIN_SEPARATED_FRACTION * len(shared))
            or _move_independently(disjoint)
        ):
            distinct_pairs.add(pair)
        else:
            contact_counts[pair] = len(shared) - len(disjoint)
    return [pair for pair, _ in contact_counts.most_common()], distinct_pairs


def _move_independently(region_pairs: Sequence[tuple[ForegroundSuperpixels, ForegroundSuperpixels]]) -> bool:
    """Return whether one region moves further relative to the other than a limb could."""
    if not region_pairs:
        return False
    offsets = [first.centers.mean(0) - second.centers.mean(0) for first, second in region_pairs]
    return np.ptp(offsets, 0).max() > _MAX_RELATIVE_MOTION * max(r.size for pair in region_pairs for r in pair)


def _find_handovers(
    tracklets: dict[int, Tracklet], times: Sequence[float], shot_ids: Sequence[int]
) -> Iterator[tuple[float, TrackPair]]:
    """Yield the re-identification cost of each pair of similar tracks where one shrinks as the other grows nearby.

    An object that passes behind an occluder disappears and reappears as fragments, sometimes both at once, which are
    too small for `OnlineTracker` to re-identify.
    """
    largest = {track_id: max(tracklet.values(), key=len) for track_id, tracklet in tracklets.items()}
    for (first_id, first), (second_id, second) in combinations(tracklets.items(), 2):
        larger, shared = max(largest[first_id], largest[second_id], key=len), first.keys() & second.keys()
        if not have_similar_area(largest[first_id], largest[second_id]) or any(
            len(first[t]) + len(second[t]) > _MAX_HANDOVER_AREA * len(larger) for t in shared
        ):
            continue
        positions = sorted(first.keys() | second.keys())
        switches = [(t, u) if t in first else (u, t) for t, u in pairwise(positions) if (t in first) != (u in first)]
        transitions = [(t, t) for t in shared] or switches
        if all(shot_ids[t] == shot_ids[u] and abs(times[t] - times[u]) <= MAX_REID_AGE for t, u in transitions):
            gap = max(compute_gap(first[t], second[u]) for t, u in transitions) / larger.size
            if gap <= _MAX_HANDOVER_GAP:
                cost = Track.from_observation(largest[first_id], 0).compute_reid_cost(largest[second_id], gap)
                if cost < 1:
                    yield cost, TrackPair((first_id, second_id))
