"""The routes of the Check tab: the result's tracks and their frames, to accept or reject."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import APIRouter, Body, Response
from pydantic import BaseModel, NonNegativeInt

from coseg_torch.annotations import Label
from coseg_torch.errors import InputError
from coseg_torch.results import FrameResult
from coseg_torch.web.routes.common import Flag, Text, create_json_response, describe_removal, save_labels
from coseg_torch.web.state.label_editing import LabelEditor
from coseg_torch.web.state.label_operations import is_absence, is_rejection, is_user_mask, list_removed_labels
from coseg_torch.web.state.session import Session, SessionSnapshot
from coseg_torch.web.state.tracks import Track

Decision = Literal["accepted", "rejected"]
_CACHED_DECISION_COUNT = 4096
_MIN_COVERAGE = 0.5  # the fraction of an object that a mask label must cover to be about that object


class TrackReference(BaseModel):
    video: str
    version: str
    track: str
    frame: NonNegativeInt | None = None  # None is the whole track


def create_track_routes(session: Session) -> APIRouter:
    routes, store = APIRouter(), session.label_store

    def describe_tile(track: Track, frame_index: int, category: str, decision: Decision | None) -> dict[str, Any]:
        mask_version = session.get_frame_masks(track.video, frame_index).get_mask_version(category)
        identity = {"video": track.video.name, "track": track.id, "frame": frame_index}
        return identity | {"decision": decision, "maskVersion": mask_version}

    @routes.get("/tracks")
    def list_tracks(category: str, limit: NonNegativeInt) -> Response:
        snapshot, items = session.snapshot, []
        tracks = snapshot.list_tracks(category)
        for track in tracks[:limit]:
            decisions = _find_decisions(snapshot, track, category)
            counts, decision = Counter(decisions.values()), _summarize_decisions(track, decisions)
            extent = {"first": track.frames[0], "last": track.frames[-1], "frameCount": len(track.frames)}
            tile = describe_tile(track, track.cover_frame, category, decision)
            items.append(tile | extent | {"score": track.score, "counts": counts})
        return create_json_response({"result": snapshot.result_view.id, "total": len(tracks), "items": items})

    @routes.get("/track-frames")
    def list_track_frames(category: str, video: str, track: str, limit: NonNegativeInt) -> Response:
        snapshot = session.snapshot
        found = snapshot.get_track(category, video, track)
        decisions = _find_decisions(snapshot, found, category)
        default: Decision | None = "rejected" if _summarize_decisions(found, decisions) == "rejected" else None
        items = [
            describe_tile(found, index, category, decisions.get(index, default)) | {"score": found.objects[index].score}
            for index in found.frames[:limit]
        ]
        return create_json_response({"result": snapshot.result_view.id, "total": len(found.frames), "items": items})

    @routes.post("/review")
    def review_tracks(
        items: Annotated[list[TrackReference], Body(min_length=1)], accept: Flag, category: Text, result: Text
    ) -> dict[str, Any]:
        with session.lock_labels():
            snapshot, before = session.snapshot, store.state.labels
            if result != snapshot.result_view.id:
                raise InputError("a new result has just arrived; check its masks first")
            labels, first_frames = list(before), []
            for item in items:
                video = session.get_video(item.video, item.version)
                track = snapshot.get_track(category, video.name, item.track)
                frames = _select_frames(snapshot, track, category, accept) if item.frame is None else [item.frame]
                first_frames += frames[:1]
                for frame_index in frames:
                    frame_masks = session.get_frame_masks(video, frame_index).with_labels(labels)
                    if frame_index not in track.objects or frame_masks.record is None:
                        raise InputError(f"frame {frame_index} of {video.name} is not part of that track")
                    editor, found = LabelEditor(frame_masks, category, store.save_mask), track.objects[frame_index]
                    region = frame_masks.record.mask_of(found)
                    if not accept:
                        labels = editor.reject_object(region)
                    elif item.frame is not None or frame_index in track.sample_frames:
                        labels = editor.accept_object(region, found.box)
                    else:
                        labels = editor.revoke_rejection(region)
            title = f"{'accepting' if accept else 'rejecting'} {len(items)}"
            save_labels(session, title, items[0].video, next(iter(first_frames), 0), category, labels)
        removed = list_removed_labels(before, labels)
        return describe_removal([label for label in removed if not accept and label.present])

    return routes


def _select_frames(snapshot: SessionSnapshot, track: Track, category: str, accept: bool) -> list[int]:
    """Return the frames whose labels change when a whole track is reviewed. Files corrected on disk stay."""
    labeled = _group_labels(snapshot.label_state.labels, track, category)
    candidates = {
        *(track.sample_frames if accept else track.rejection_frames),
        *(index for index, labels in labeled.items() if any(label.has_prompt for label in labels)),
    }
    records = (snapshot.result_view.get_record(track.video, index) for index in sorted(candidates))
    return [record.frame for record in records if record and not record.corrected]


def _group_labels(labels: Iterable[Label], track: Track, category: str) -> dict[int, list[Label]]:
    """Map each frame of `track` that has labels of `category` to them."""
    by_frame = defaultdict[int, list[Label]](list)
    for label in labels:
        if (label.video, label.category) == (track.video.name, category):
            overlap = range(max(label.frames.start, track.frames[0]), min(label.frames.stop, track.frames[-1] + 1))
            for frame_index in filter(track.objects.__contains__, overlap):
                by_frame[frame_index].append(label)
    return by_frame


def _find_decisions(snapshot: SessionSnapshot, track: Track, category: str) -> dict[int, Decision]:
    """Map the frames of `track` on which the user has decided about its object to that decision."""
    decisions: dict[int, Decision] = dict.fromkeys(track.corrected_frames, "accepted")
    for frame_index, labels in _group_labels(snapshot.label_state.labels, track, category).items():
        record = snapshot.result_view.get_record(track.video, frame_index)
        if record and (decision := _find_decision(record, track.objects[frame_index].value, tuple(labels))):
            decisions.setdefault(frame_index, decision)
    return decisions


@lru_cache(_CACHED_DECISION_COUNT)
def _find_decision(record: FrameResult, value: int, labels: Sequence[Label]) -> Decision | None:
    """A label counts only for the object that it covers, so an old rejection says nothing of a new run's mask."""
    if any(map(is_absence, labels)):
        return "rejected"
    box = next(item.box for item in record.objects if item.value == value)
    if any(label.present and label.box == box for label in labels):
        return "accepted"
    if not (masks := [label for label in labels if label.mask is not None]):
        return None
    region = record.values == value
    if user_mask := next(filter(is_user_mask, masks), None):
        return "accepted" if user_mask.read_mask()[region].any() else "rejected"
    covered = np.any([label.read_mask()[region] != 0 for label in masks if is_rejection(label)], axis=0)
    return "rejected" if covered.mean() > _MIN_COVERAGE else None


def _summarize_decisions(track: Track, decisions: dict[int, Decision]) -> Decision | None:
    """A later run may move a track's ends, so half of its sample count suffices for an accepted track."""
    counts = Counter(decisions.values())
    if all(decisions.get(index) == "rejected" for index in track.rejection_frames):
        return "rejected"
    return "accepted" if not counts["rejected"] and 2 * counts["accepted"] >= len(track.sample_frames) else None
