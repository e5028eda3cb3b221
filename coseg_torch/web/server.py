"""The review page's server."""

import os
import socket
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI, HTTPException, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

from coseg_torch.errors import CosegError, InputError
from coseg_torch.queries import parse_queries
from coseg_torch.results.files import REPORT_FILE
from coseg_torch.results.output_directory import OutputDirectory
from coseg_torch.web.authentication import AccessGuard, generate_secret, open_in_browser
from coseg_torch.web.backend import PipelineBackend
from coseg_torch.web.routes.categories import create_category_routes
from coseg_torch.web.routes.common import create_json_response
from coseg_torch.web.routes.images import create_image_routes
from coseg_torch.web.routes.labels import create_label_routes
from coseg_torch.web.routes.overview import create_overview_routes
from coseg_torch.web.routes.search import create_search_routes
from coseg_torch.web.routes.tasks import create_task_routes
from coseg_torch.web.routes.tracks import create_track_routes
from coseg_torch.web.state.session import Session

_ROUTE_FACTORIES = (
    create_overview_routes,
    create_image_routes,
    create_label_routes,
    create_category_routes,
    create_search_routes,
    create_track_routes,
    create_task_routes,
)


def serve(
    inputs: Any,
    out: str | Path,
    port: int = 0,
    open_browser: bool = True,
    *,
    find: str | Sequence[str] | Mapping[str, str] | None = None,
    photos: bool = False,
    instances: bool = False,
    **options: Any,
) -> None:
    """Serve the review page on 127.0.0.1 until Ctrl-C, at a printed URL that contains a secret.

    The networks run in spawned processes, so a script must call this under `if __name__ == "__main__":`.

    Args:
        inputs: Videos as in `discover`, or with `photos` one collection as in `cosegment_photos`.
        out: The output directory, which also holds the page's labels.
        port: The TCP port; 0 selects any free one.
        open_browser: Whether to open the page in the default browser.
        find: Categories to add, as in `discover`. The page opens on the search for the first.
        photos: Whether `inputs` is a photo collection.
        instances: Whether runs separate instances. The page can change it.
        **options: Further keywords of `discover`.
    """
    with ExitStack() as stack:
        backend = PipelineBackend(inputs, Path(out).absolute(), photos, options)
        session = stack.enter_context(closing(Session(backend, instances, parse_queries(find))))
        listener = stack.enter_context(open_listener(port))
        server, url = create_server(session, listener)
        print(f"Review at {url} (Ctrl-C to stop)", flush=True)
        if open_browser:
            stack.enter_context(open_in_browser(url))
        with suppress(KeyboardInterrupt):
            server.run([listener])


def create_server(session: Session, listener: socket.socket) -> tuple[uvicorn.Server, str]:
    """Return a server to run on `listener`, and its URL."""
    secret, app = generate_secret(), FastAPI(openapi_url=None)
    app.add_exception_handler(CosegError, lambda _, error: create_json_response({"detail": str(error)}, 409))
    app.add_exception_handler(OSError, lambda _, error: create_json_response({"detail": str(error)}, 500))
    app.add_exception_handler(
        RequestValidationError, lambda *_: create_json_response({"detail": "the request is malformed"}, 422)
    )
    for create_routes in _ROUTE_FACTORIES:
        app.include_router(create_routes(session), prefix=f"/{secret}/api")

    @app.get(f"/{secret}/{REPORT_FILE}")
    def get_report() -> Response:
        session.sync_with_disk()
        path = session.output_directory / REPORT_FILE
        if (
            REPORT_FILE not in OutputDirectory(session.output_directory).get_tracked_files()
            or path.is_symlink()
            or not path.is_file()
        ):
            raise HTTPException(404, "there is no report yet")
        return FileResponse(path, headers={"Content-Security-Policy": "sandbox; frame-ancestors 'none'"})

    app.mount(f"/{secret}", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    config = uvicorn.Config(
        AccessGuard(app, secret), log_level="warning", lifespan="off", ws="none", timeout_graceful_shutdown=2
    )
    return uvicorn.Server(config), f"http://127.0.0.1:{listener.getsockname()[1]}/{secret}/"


def open_listener(port: int) -> socket.socket:
    if not 0 <= port < 65536:
        raise InputError(f"port {port}: must be from 0 to 65535")
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise InputError(f"port {port}: {os.strerror(error.errno or 0).lower()}; choose another") from error
    listener.setsockopt(
        socket.IPPROTO_TCP, socket.TCP_NODELAY, 1
    )  # otherwise each small response waits 40 ms for an ACK
    return listener
