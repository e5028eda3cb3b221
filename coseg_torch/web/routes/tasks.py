"""The routes that start and stop work: previews, runs and exports."""

import itertools
import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Body, Response
from pydantic import BaseModel, NonNegativeInt

from coseg_torch.errors import InputError
from coseg_torch.results import EXPORT_OPTIONS, preview_export
from coseg_torch.web.routes.common import Flag, create_json_response
from coseg_torch.web.state.session import Session

_SUFFIXES = {"cvat": ".zip"}  # of the proposed path; the other formats get a directory


class ExportOptions(BaseModel):
    """None is the format's default."""

    val: float | None = None
    min_score: float | None = None
    background: float | None = None
    max_per_video: int | None = None
    distinct: bool | None = None
    all_frames: bool | None = None
    polygons: bool | None = None


class ExportRequest(BaseModel):
    format: str
    path: str
    options: ExportOptions = ExportOptions()

    def resolve_arguments(self) -> tuple[str, Path, dict[str, Any]]:
        if not self.path.strip() or "\0" in self.path:
            raise InputError("give a path to save to")
        path = Path(os.path.expanduser(self.path.strip())).absolute()  # noqa: PTH111 (Path's raises on ~draft)
        return self.format, path, self.options.model_dump(exclude_none=True)


def create_task_routes(session: Session) -> APIRouter:
    routes = APIRouter()

    @routes.post("/prepare")
    def prepare_frame(video: Annotated[str, Body()], frame: Annotated[NonNegativeInt, Body()]) -> None:
        if (found := session.snapshot.result_view.listing.videos.get(video)) and frame < found.source.count_frames():
            session.prepare_frame(found, frame)

    @routes.post("/instances")
    def set_instances(instances: Flag) -> None:
        session.set_instances(instances)

    @routes.get("/formats")
    def list_formats() -> Response:
        directory, formats = session.output_directory / "exports", {}
        for name, defaults in EXPORT_OPTIONS.items():
            options = {option: value for option, value in defaults.items() if option in ExportOptions.model_fields}
            if options.get("polygons"):  # the format has no other kind of annotation
                del options["polygons"]
            formats[name] = {"options": options, "path": str(_find_unused_path(directory, name))}
        return create_json_response(formats)

    @routes.post("/preview-export")
    def count_export(request: ExportRequest) -> Response:
        format, path, options = request.resolve_arguments()
        return create_json_response(asdict(preview_export(session.load_result(), format, path, **options)))

    @routes.post("/export")
    def start_export(request: ExportRequest) -> None:
        session.start_export(*request.resolve_arguments())

    routes.post("/run")(session.start_run)
    routes.post("/cancel")(session.tasks.cancel_task)
    routes.post("/dismiss")(session.tasks.clear_status)
    return routes


def _find_unused_path(directory: Path, format: str) -> Path:
    names = (f"{format}{f'-{number}' * (number > 1)}{_SUFFIXES.get(format, '')}" for number in itertools.count(1))
    return next(directory / name for name in names if not os.path.lexists(directory / name))
