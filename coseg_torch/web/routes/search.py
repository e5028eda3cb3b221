"""The routes of the Search tab: searching by text or by example, and labeling the hits."""

from typing import Annotated, Any

from fastapi import APIRouter, Body, Response
from pydantic import BaseModel, NonNegativeInt, StrictBool

from coseg_torch.annotations import Label
from coseg_torch.errors import InputError
from coseg_torch.queries import parse_queries
from coseg_torch.web.routes.categories import normalize_category_name
from coseg_torch.web.routes.common import (
    DisplayedFrame,
    Flag,
    Text,
    create_json_response,
    describe_removal,
    get_displayed_masks,
)
from coseg_torch.web.state.label_operations import is_absence, list_removed_labels, set_presence
from coseg_torch.web.state.search import HIT_COUNT
from coseg_torch.web.state.session import Session


class HitReference(BaseModel):
    video: str
    version: str
    frame: NonNegativeInt


def create_search_routes(session: Session) -> APIRouter:
    routes, store = APIRouter(), session.label_store

    @routes.post("/search-text")
    def search_text(text: Text) -> dict[str, str]:
        """`text` is as for `--find`. The name of a category with a search text stands for that text."""
        session.require_search()
        [(name, query)] = parse_queries(text).items()
        table, name = session.snapshot.categories, normalize_category_name(session, name)
        name = table.find_name(name) or name
        query = query if "=" in text else table.queries.get(name, query)
        search = session.start_search(lambda searcher: searcher.search_text(query, HIT_COUNT))
        return {"id": search.id, "category": name, "query": query}

    @routes.post("/search-mask")
    def search_mask(displayed: Annotated[DisplayedFrame, Body(embed=True)]) -> dict[str, str]:
        session.require_search()
        frame_masks = get_displayed_masks(session, displayed)
        mask, source = frame_masks.compose_mask(displayed.category).values != 0, frame_masks.video.source
        if not mask.any():
            raise InputError(f"click the {displayed.category} first; the search starts from its mask")
        search = session.start_search(lambda searcher: searcher.search_mask(source, displayed.frame, mask, HIT_COUNT))
        return {"id": search.id, "category": displayed.category, "query": ""}

    @routes.get("/search")
    def get_search(id: str, category: str) -> Response:
        search, snapshot = session.searches.get_search(id), session.snapshot
        labels = [label for label in snapshot.label_state.labels if label.category == category]
        hits = []
        for hit in search.progress.hits if search.progress else ():
            video = search.listing.videos[hit.video]
            if video is snapshot.result_view.listing.videos.get(hit.video):  # not removed or replaced since
                on_frame = [label for label in labels if label.video == hit.video and hit.frame in label.frames]
                present = (
                    True if any(one.present for one in on_frame) else False if any(map(is_absence, on_frame)) else None
                )
                hits.append({"video": hit.video, "frame": hit.frame, "score": hit.score, "present": present})
        done, total = (search.progress.done, search.progress.total) if search.progress else (0, 0)
        status = {"state": search.state, "error": search.error, "done": done, "total": total}
        return create_json_response(status | {"hits": hits})

    @routes.post("/save-query")
    def save_query(category: Text, query: Text) -> dict[str, str]:
        """Give `category` the search text `query`, and add it if it is new. Repeating this changes nothing."""
        with session.lock_labels():
            table, category = session.snapshot.categories, normalize_category_name(session, category)
            category, query = table.find_name(category) or category, session.validate_query(query)
            if table.queries.get(category) != query:
                store.apply_change(
                    f"adding {category}", {"category": category}, **table.plan_addition({category: query})
                )
        return {"category": category}

    @routes.post("/label-hits")
    def label_hits(
        hits: Annotated[list[HitReference], Body(min_length=1)],
        present: Flag,
        category: Text,
        query: Text,
        toggle: Annotated[StrictBool, Body()] = True,
    ) -> dict[str, Any]:
        """Label frames present or absent, and add `category` with the search text `query` if it is new."""
        with session.lock_labels():
            table, category = session.snapshot.categories, normalize_category_name(session, category)
            category, before = table.find_name(category) or category, store.state.labels
            labels = list(before)
            for hit in hits:
                session.read_frame(session.get_video(hit.video, hit.version), hit.frame, thumbnail=True)
                labels = set_presence(labels, Label(hit.video, hit.frame, present, category), toggle)
            changes = table.plan_addition({category: session.validate_query(query) or table.queries.get(category, "")})
            title = f"{'ticking' if present else 'crossing'} {len(hits)}"
            store.apply_change(title, {"category": category}, labels=labels, **changes)
        removed = [label for label in list_removed_labels(before, labels) if label.has_prompt]
        return {"category": category} | describe_removal(removed)

    return routes
