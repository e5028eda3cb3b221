"""The routes that return images: frames, mask overlays and thumbnails."""

import json
from typing import Any

import numpy as np
from fastapi import APIRouter, Response
from pydantic import NonNegativeInt

from coseg_torch.errors import CosegError, InputError
from coseg_torch.results import thumbnails
from coseg_torch.web.frame_masks import FrameMasks
from coseg_torch.web.mask_editing import find_overlapping_instance
from coseg_torch.web.overlay import OverlayLayer, render_overlay
from coseg_torch.web.state.session import Session
from coseg_torch.web.state.tracks import Track

_PREVIEW_TIMEOUT = 0.4  # seconds that an overlay waits for the preview of its prompts; the page then asks again
_FRAME_QUALITY = 85


def create_image_routes(session: Session) -> APIRouter:
    routes = APIRouter()

    @routes.get("/frame")
    def get_frame(video: str, version: str, frame: NonNegativeInt) -> Response:
        decoded = session.read_frame(session.get_video(video, version), frame)
        metadata = {"time": decoded.time, "stem": decoded.stem, "size": decoded.size}
        return _create_image_response(thumbnails.encode_jpeg(decoded.pixels, quality=_FRAME_QUALITY), "jpeg", metadata)

    @routes.get("/overlay")
    def get_overlay(video: str, version: str, frame: NonNegativeInt, category: str) -> Response:
        frame_masks = session.get_frame_masks(session.get_video(video, version), frame)
        propagation = frame_masks.schedule_propagation(category)
        is_propagating = not all(layer.is_complete for layer in propagation)  # read first: the masks may only be newer
        layers, metadata = _build_layers(frame_masks, category, session.snapshot.instances)
        metadata["propagating"] = is_propagating
        metadata["propagationError"] = next(filter(None, (layer.error for layer in propagation)), None)
        return _create_image_response(render_overlay(layers, frame_masks.size), "png", metadata)

    @routes.get("/thumbnail")
    def get_thumbnail(
        video: str, version: str, frame: NonNegativeInt, category: str | None = None, track: str | None = None
    ) -> Response:
        """With `category` and `track`, it shows that object with the user's edits; if those removed it, as it was."""
        source, snapshot = session.get_video(video, version), session.snapshot
        pixels = session.read_frame(source, frame, thumbnail=True).pixels
        if category and track:
            mask = _compose_track_mask(
                session.get_frame_masks(source, frame), snapshot.get_track(category, video, track), category
            )
            pixels = thumbnails.draw_overlay(pixels, mask.view(np.uint8) * snapshot.categories.numbers[category])
        return _create_image_response(thumbnails.encode_jpeg(pixels), "jpeg", {})

    return routes


def _compose_track_mask(frame_masks: FrameMasks, track: Track, category: str) -> np.ndarray:
    """Return the displayed mask without the instances that are other tracks, bool [H, W]."""
    record, found = frame_masks.record, track.objects.get(frame_masks.frame_index)
    if record is None or found is None:
        raise InputError(f"frame {frame_masks.frame_index} is not part of that track")
    region, values = record.mask_of(found), frame_masks.compose_mask(category).values
    if np.any(frame_masks.read_result_mask(category)[~region]):
        return values == value if (value := find_overlapping_instance(values, region, 0)) else region
    return values != 0 if values.any() else region


def _create_image_response(data: bytes, kind: str, metadata: dict[str, Any]) -> Response:
    return Response(data, media_type=f"image/{kind}", headers={"Coseg-Metadata": json.dumps(metadata)})


def _build_layers(frame_masks: FrameMasks, selected: str, instances: bool) -> tuple[list[OverlayLayer], dict[str, Any]]:
    """The `selected` category lies on top. If a mask cannot be computed, the metadata says why."""
    layers, metadata = [], dict[str, Any](result=frame_masks.result_view.id, origin="none")
    for category, number in sorted(frame_masks.categories.numbers.items(), key=lambda item: item[0] == selected):
        try:
            mask = frame_masks.compose_mask(category, _PREVIEW_TIMEOUT)
        except TimeoutError:
            metadata["pending"] = True
        except CosegError as error:
            metadata["error"] = str(error)
        else:
            is_selected = category == selected
            if mask.origin != "none":
                layers.append(OverlayLayer(mask.values, None if instances and is_selected else number, is_selected))
            if is_selected and mask.values.any():
                metadata["origin"] = mask.origin
    return layers, metadata
