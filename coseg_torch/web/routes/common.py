"""Request types and helpers that several groups of routes share."""

import json
from collections.abc import Sequence
from typing import Annotated, Any

from fastapi import Body, Response
from pydantic import BaseModel, NonNegativeInt, StrictBool

from coseg_torch.annotations import Label
from coseg_torch.errors import InputError
from coseg_torch.web.frame_masks import FrameMasks
from coseg_torch.web.state.label_operations import format_label_counts
from coseg_torch.web.state.session import Session

Flag = Annotated[StrictBool, Body(embed=True)]
Text = Annotated[str, Body(embed=True)]


class DisplayedFrame(BaseModel):
    """What the page displayed when the user acted."""

    video: str
    version: str
    frame: NonNegativeInt
    category: str
    result: str | None = None  # the id of the result whose masks were displayed


def create_json_response(content: object, status: int = 200) -> Response:
    """Escaped to ASCII, since a skipped file's path need not be valid Unicode."""
    return Response(json.dumps(content), status, media_type="application/json")


def get_displayed_masks(session: Session, displayed: DisplayedFrame) -> FrameMasks:
    """Raise InputError if the video, the result or the category is no longer the displayed one."""
    video, snapshot = session.get_video(displayed.video, displayed.version), session.snapshot
    if displayed.result != snapshot.result_view.id:
        raise InputError("a new result has just arrived; check its mask first")
    if displayed.category not in snapshot.categories.numbers:
        raise InputError(f"there is no category {displayed.category} any more")
    return session.get_frame_masks(video, displayed.frame)


def save_labels(
    session: Session, title: str, video: str, frame_index: int, category: str, labels: Sequence[Label]
) -> None:
    """Save `labels` as one undo step, which returns to that frame and category."""
    if list(labels) != list(session.label_store.state.labels):
        focus = {"location": {"video": video, "frame": frame_index}, "category": category}
        categories = session.snapshot.categories.names or [category]
        session.label_store.apply_change(title, focus, labels=labels, categories=categories)


def describe_removal(labels: Sequence[Label]) -> dict[str, Any]:
    """Return the response that tells the user which other labels an action has overridden."""
    return {"notice": f"That overrode {format_label_counts(labels)}."} if labels else {}
