"""The routes that describe the inputs, the labels and the result to the page. None of them changes anything."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from fastapi import APIRouter, Response

from coseg_torch.results import FrameResult, Suggestion
from coseg_torch.results.stale_notice import STALE_CAUSES, format_stale_message
from coseg_torch.web.overlay import get_css_color
from coseg_torch.web.routes.common import create_json_response
from coseg_torch.web.state.inputs import VersionedSource
from coseg_torch.web.state.label_operations import compute_label_id, get_label_kind
from coseg_torch.web.state.session import Session, SessionSnapshot

_MAX_POSTER_FRAME = 25  # past a fade-in, yet quick to decode


def create_overview_routes(session: Session) -> APIRouter:
    routes = APIRouter()

    @routes.get("/status")
    def get_status() -> Response:
        return create_json_response(session.get_status())

    @routes.get("/overview")
    def get_overview() -> Response:
        return create_json_response({"revision": session.revision} | _build_overview(session, session.snapshot))

    @routes.get("/video")
    def get_details(video: str, category: str) -> Response:
        return create_json_response(_build_details(session.snapshot, session.get_video(video), category))

    @routes.get("/shots")
    def get_shots(video: str) -> Response:
        cuts, scanned_count = session.poll_cuts(session.get_video(video))
        return create_json_response({"cuts": cuts, "scanned": scanned_count})

    return routes


def _build_overview(session: Session, snapshot: SessionSnapshot) -> dict[str, Any]:
    view, store, table, state = snapshot.result_view, session.label_store, snapshot.categories, snapshot.label_state
    listing, result = view.listing, view.result
    errors = [{"text": text} for text in (snapshot.label_error, listing.error, view.error) if text]
    skipped = [*listing.skipped, *(result.info.skipped if result and "videos" not in snapshot.stale_causes else ())]
    causes = [cause for cause in STALE_CAUSES if cause in snapshot.stale_causes]
    outdated = format_stale_message(causes) if causes else None
    return {
        "photos": session.inputs.photos,
        "videos": [
            {"name": video.name, "version": video.version, "frames": video.source.estimated_frame_count}
            for video in listing.videos.values()
        ],
        "rows": [row for video in listing.videos.values() for row in _iter_rows(snapshot, video)],
        "skipped": list(dict.fromkeys(map(str, skipped))),
        "notices": errors + store.targets.build_notices(state.rejected_rows, state.signatures),
        "categories": [
            {
                "name": name,
                "color": get_css_color(number),
                "query": table.queries.get(name, ""),
                "resultCategories": table.get_result_categories(name),
            }
            for name, number in table.numbers.items()
        ],
        "hasCategories": bool(table.names),
        "successors": list(store.successors.copy().items()),
        "canSearch": session.can_search,
        "initialSearch": session.initial_search,
        "instances": snapshot.instances,
        "labelCount": len(state.labels),
        "hasTarget": bool(table.queries) or any(label.present for label in state.labels),
        "labelsPath": str(store.path),
        "undo": store.undo_stack[-1].title if store.undo_stack else None,
        "redo": store.redo_stack[-1].title if store.redo_stack else None,
        "result": {"id": view.id, "summary": view.summary, "explanation": result.info.summary, "outdated": outdated}
        if result
        else None,
        "suggestions": [
            _describe_suggestion(snapshot, item) for item in view.suggestions if table.current_names.get(item.category)
        ],
    }


def _iter_rows(snapshot: SessionSnapshot, video: VersionedSource) -> Iterator[dict[str, Any]]:
    """Yield the entries of the source list: one for a video, or one for each photo of a collection."""
    labels = [label for label in snapshot.label_state.labels if label.video == video.name]
    presence: dict[str, list[float]] = {}
    for original, bins in snapshot.result_view.presence.get(video.name, {}).items():
        if name := snapshot.categories.current_names[original]:
            presence[name] = list(map(max, bins, presence.get(name, bins)))
    if not video.photos:
        counts, path = Counter(label.present for label in labels), video.source.path
        yield {
            "name": video.name,
            "fileName": video.name + (path.suffix if path and path.is_file() else ""),
            "fileId": video.file_ids[0],
            "video": video.name,
            "frame": None,
            "poster": min(video.source.estimated_frame_count // 4, _MAX_POSTER_FRAME),
            "labelCounts": [counts[True], counts[False]],
            "presence": presence,
        }
        return
    photo_counts = Counter((index, label.present) for label in labels for index in label.frames)
    positions = {record.frame: position for position, record in enumerate(snapshot.result_view.get_video(video) or ())}
    for index, (photo_name, _) in enumerate(video.photos):
        yield {
            "name": photo_name,
            "fileName": photo_name,
            "fileId": video.file_ids[index],
            "video": video.name,
            "frame": index,
            "poster": index,
            "labelCounts": [photo_counts[index, True], photo_counts[index, False]],
            "presence": {name: [bins[positions[index]]] for name, bins in presence.items() if index in positions},
        }


def _describe_suggestion(snapshot: SessionSnapshot, item: Suggestion) -> dict[str, Any]:
    category = snapshot.categories.current_names[item.category]
    is_answered = any(
        label.has_prompt or not label.present or not item.question
        for label in snapshot.label_state.labels
        if (label.video, label.category) == (item.video, category) and item.frame in label.frames
    )
    location = {"video": item.video, "frame": item.frame, "category": category}
    return location | {"present": item.present, "question": item.question, "answered": is_answered}


def _build_details(snapshot: SessionSnapshot, video: VersionedSource, category: str) -> dict[str, Any]:
    categories = snapshot.categories.get_result_categories(category)
    records = (snapshot.result_view.get_video(video) or ()) if categories else ()
    labels = [
        {
            "id": compute_label_id(label),
            "kind": get_label_kind(label),
            "category": label.category,
            "present": label.present,
            "first": label.frames[0],
            "last": label.frames[-1],
            "click": label.click,
            "box": label.box,
        }
        for label in sorted(snapshot.label_state.labels, key=lambda label: label.frames.start)
        if label.video == video.name
    ]
    presence = [_describe_presence(record, categories) for record in records]
    return {"frames": video.source.count_frames(), "fps": video.source.fps, "presence": presence, "labels": labels}


def _describe_presence(record: FrameResult, categories: tuple[str, ...]) -> tuple[int, bool, float]:
    """Return the frame index, whether the run found `categories` there, and the lowest score of those objects.

    The frame's probability is that of any category, so it would misstate a single one.
    """
    scores = [item.score for item in record.objects if item.category in categories]
    return record.frame, bool(scores), min(scores, default=0.0)
