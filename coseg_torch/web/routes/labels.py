"""The routes that change a frame's labels. Each names what the page displayed, and is refused if that has changed."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Body
from pydantic import Field, StrictBool

from coseg_torch.annotations import Label, resolve_labels
from coseg_torch.errors import InputError
from coseg_torch.web import mask_editing
from coseg_torch.web.routes.common import DisplayedFrame, Flag, Text, describe_removal, get_displayed_masks, save_labels
from coseg_torch.web.state.inputs import VersionedSource
from coseg_torch.web.state.label_editing import LabelEditor
from coseg_torch.web.state.label_operations import (
    are_contradictory,
    compute_label_id,
    format_label_counts,
    list_removed_labels,
    set_presence,
)
from coseg_torch.web.state.session import Session

Pixels = Annotated[float, Field(ge=-1e6, le=1e6)]
Scope = Literal["frame", "shot", "video"]


def create_label_routes(session: Session) -> APIRouter:
    routes, store = APIRouter(), session.label_store

    def edit_frame(
        title: str, displayed: DisplayedFrame, apply_edit: Callable[[LabelEditor], Sequence[Label]]
    ) -> dict[str, Any]:
        with session.lock_labels():
            editor = LabelEditor(get_displayed_masks(session, displayed), displayed.category, store.save_mask)
            labels = apply_edit(editor)
            save_labels(session, title, displayed.video, displayed.frame, displayed.category, labels)
        removed = list_removed_labels(editor.labels, labels)
        return describe_removal([one for one in removed if one.category != displayed.category and one.mask is None])

    @routes.post("/prompt")
    def add_prompt(
        displayed: DisplayedFrame,
        present: Flag,
        click: Annotated[tuple[Pixels, Pixels] | None, Body()] = None,
        box: Annotated[tuple[Pixels, Pixels, Pixels, Pixels] | None, Body()] = None,
    ) -> dict[str, Any]:
        def apply_edit(editor: LabelEditor) -> Sequence[Label]:
            rounded = box and (round(box[0]), round(box[1]), max(1, round(box[2])), max(1, round(box[3])))
            label = editor.create_label(
                present, click=click and tuple(map(int, click)), box=rounded, origin="the frame"
            )
            [prompt] = resolve_labels([editor.frame_masks.video.source], [], label)
            if not prompt.has_prompt:
                raise InputError("give a click or a box")
            return editor.add_prompt(prompt)

        return edit_frame("the box" if box else "the click", displayed, apply_edit)

    @routes.post("/stroke")
    def add_stroke(
        displayed: DisplayedFrame,
        present: Flag,
        radius: Annotated[float, Body(gt=0, le=10_000)],
        points: Annotated[list[tuple[Pixels, Pixels]], Body(min_length=1)],
    ) -> dict[str, Any]:
        def apply_edit(editor: LabelEditor) -> Sequence[Label]:
            region = mask_editing.rasterize_stroke(editor.frame_masks.size[::-1], points, radius)
            return editor.apply_stroke(region, present, session.snapshot.instances)

        return edit_frame("the stroke", displayed, apply_edit)

    @routes.post("/keep")
    def keep_mask(displayed: Annotated[DisplayedFrame, Body(embed=True)]) -> dict[str, Any]:
        return edit_frame("keeping the mask", displayed, LabelEditor.keep_mask)

    @routes.post("/presence")
    def label_presence(
        displayed: DisplayedFrame,
        present: Flag,
        scope: Annotated[Scope, Body()],
        toggle: Annotated[StrictBool, Body()] = True,
        confirmed: Annotated[StrictBool, Body()] = False,
    ) -> dict[str, Any]:
        """Overriding clicks, boxes or masks on other frames needs `confirmed`; without it the response asks."""
        with session.lock_labels():
            editor = LabelEditor(get_displayed_masks(session, displayed), displayed.category, store.save_mask)
            frames = _get_scope_frames(session, editor.frame_masks.video, displayed.frame, scope)
            new = Label(displayed.video, frames, present, displayed.category)
            labels = set_presence(editor.labels, new, toggle)
            removed = [label for label in list_removed_labels(editor.labels, labels) if are_contradictory(label, new)]
            if not confirmed and any(label.has_prompt and displayed.frame not in label.frames for label in removed):
                counts = format_label_counts(removed)
                return {"question": f"Labelling the whole {scope} absent deletes {counts} of {displayed.category}."}
            save_labels(session, f"labelling the {scope}", displayed.video, displayed.frame, displayed.category, labels)
        return describe_removal([label for label in removed if label.has_prompt or scope != "frame"])

    @routes.post("/remove-label")
    def remove_label(id: Text) -> None:
        with session.lock_labels():
            if label := next((label for label in store.state.labels if compute_label_id(label) == id), None):
                labels = [other for other in store.state.labels if other is not label]
                save_labels(session, "removing the label", label.video, label.frames.start, label.category, labels)

    @routes.post("/reattach")
    def reattach_rows(missing: Text, target: Text) -> dict[str, Any]:
        with session.lock_labels():
            dropped = store.reattach_rows(missing, target)
        return {"notice": f"The labels of {target} overrode {format_label_counts(dropped)}."} if dropped else {}

    @routes.post("/undo")
    def undo_step() -> dict[str, Any]:
        with session.lock_labels():
            return store.step_history(backward=True)

    @routes.post("/redo")
    def redo_step() -> dict[str, Any]:
        with session.lock_labels():
            return store.step_history(backward=False)

    return routes


def _get_scope_frames(session: Session, video: VersionedSource, frame_index: int, scope: Scope) -> range:
    if scope == "frame":
        return range(frame_index, frame_index + 1)
    cuts = session.poll_cuts(video)[0] if scope == "shot" else []
    if cuts is None:
        raise InputError("the shots of this video are still being detected; try again in a moment")
    start = max((cut for cut in cuts if cut <= frame_index), default=0)
    return range(start, min((cut for cut in cuts if cut > frame_index), default=video.source.count_frames()))
