import io
import json
import re
import shutil
import threading
import time
from http.client import HTTPConnection
from urllib.parse import urlencode, urlsplit

import numpy as np
import pytest
from PIL import Image

from coseg_torch.annotations import resolve_labels
from coseg_torch.media import find_sources
from coseg_torch.web.server import create_server, open_listener
from coseg_torch.web.state.session import Session
from tests.web.fakes import BLOCK, LAMP, UNSAFE_NAME, FakeBackend, get_ball_center, write_test_video

DISABLED_FEATURES = ["gpu", "quic", "background-networking", "component-update", "sync"]


@pytest.fixture(scope="session")
def clips(tmp_path_factory):
    directory = tmp_path_factory.mktemp("clips")
    for seed, name in enumerate(["one", UNSAFE_NAME]):
        write_test_video(directory / f"{name}.mp4", seed)
    (directory / "empty.mp4").touch()
    return directory


@pytest.fixture
def videos(clips, tmp_path):
    """Two clips and an empty file, for this test to change."""
    return shutil.copytree(clips, tmp_path / "videos")


class FrameClient:
    """The page's requests about one displayed frame and category."""

    def __init__(self, server, displayed):
        self.server, self.displayed = server, displayed
        self.ball = get_ball_center(displayed["frame"])

    def post_edit(self, route, **body):
        return self.server.post_json(route, displayed=self.displayed, **body)

    def add_click(self, point, present=True):
        return self.post_edit("prompt", present=present, click=point)

    def add_stroke(self, *points, radius=3, present=True):
        return self.post_edit("stroke", present=present, radius=radius, points=points)

    def set_presence(self, present, scope="frame", **options):
        return self.post_edit("presence", present=present, scope=scope, **options)

    def get_overlay(self):
        """Return the bool [H, W] mask that the page finally shows, and its origin."""
        while True:
            data = self.server.get_json("overlay", **self.displayed)
            metadata = json.loads(self.server.response.getheader("Coseg-Metadata"))
            if not metadata.get("pending") and not metadata["propagating"]:
                assert "error" not in metadata and not metadata["propagationError"], metadata
                image = Image.open(io.BytesIO(data)).resize((128, 96), Image.Resampling.NEAREST)
                return np.asarray(image) > 0, metadata["origin"]
            time.sleep(0.05)

    def get_objects(self):
        """Return the overlay's origin, and the names of the objects that it covers."""
        mask, origin = self.get_overlay()
        points = {"ball": self.ball, "block": BLOCK, "lamp": LAMP}
        return origin, *(name for name, (x, y) in points.items() if mask[y, x])


class PageServer:
    """The real server on a fake backend, and a client that sends the page's requests."""

    def __init__(self, inputs, out, photos=False, backend=FakeBackend, queries=None, **options):
        self.backend, self.output_directory = backend(inputs, out, photos, options), out
        self.session, self._listener = Session(self.backend, queries=queries), open_listener(0)
        self._server, self.url = create_server(self.session, self._listener)
        self._thread = threading.Thread(target=self._server.run, args=([self._listener],))
        self._thread.start()

    def close(self):
        if self._thread.is_alive():
            self._server.should_exit = self._server.force_exit = True
            self._thread.join()
            self.session.close()

    def send_request(self, path, body=None, **headers):
        """Return the status and the content. A path that starts with a slash lacks the secret."""
        address = urlsplit(self.url)
        connection = HTTPConnection("127.0.0.1", address.port, timeout=60)
        headers = {"Content-Type": "application/json"} | {name.replace("_", "-"): v for name, v in headers.items()}
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
        connection.request(method, path if path.startswith("/") else address.path + path, data, headers)
        self.response = connection.getresponse()
        data = self.response.read()
        connection.close()
        return self.response.status, json.loads(data) if "json" in self.response.getheader("Content-Type", "") else data

    def get_json(self, route, **query):
        status, content = self.send_request(f"api/{route}?{urlencode(query)}")
        assert status == 200, content
        return content

    def post_json(self, route, **body):
        status, content = self.send_request(f"api/{route}", body)
        assert status == 200, content
        return content

    def get_overview(self):
        self.session.sync_with_disk()
        return self.get_json("overview")

    def get_error(self, route, **body):
        status, content = self.send_request(f"api/{route}", body)
        assert status == 409, content
        return content["detail"]

    def get_categories(self):
        return [category["name"] for category in self.get_overview()["categories"]]

    def add_categories(self, *names):
        for name in names:
            self.post_json("category", name=name, query=name)

    def get_version(self, video="one"):
        return next(item["version"] for item in self.get_overview()["videos"] if item["name"] == video)

    def open_frame(self, frame, video="one", category=None):
        result = (self.get_overview()["result"] or {}).get("id")
        displayed = {"video": video, "version": self.get_version(video), "frame": frame, "result": result}
        return FrameClient(self, displayed | {"category": category or self.get_categories()[0]})

    def get_tracks(self, category="object", video="one"):
        return [
            item for item in self.get_json("tracks", category=category, limit=99)["items"] if item["video"] == video
        ]

    def review_track(self, accept, track=0, frame=None, category="object"):
        """Accept or reject the `track`-th track of video "one", or one of its frames."""
        track_id = sorted(item["track"] for item in self.get_tracks(category))[track]
        item = {"video": "one", "version": self.get_version(), "track": track_id, "frame": frame}
        result = self.get_overview()["result"]["id"]
        return self.post_json("review", items=[item], accept=accept, category=category, result=result)

    def run_in_process(self, instances=False):
        """Run as a terminal would, without the start-up time of a child process."""
        snapshot = self.session.snapshot
        self.backend.run_pipeline(snapshot.label_state.labels, snapshot.categories.queries, instances, lambda *_: None)
        self.session.sync_with_disk()

    def wait_for_task(self):
        while (task := self.get_json("status")["task"])["state"] == "running":
            time.sleep(0.05)
        return task

    def read_saved_labels(self):
        """Return the labels as `coseg run --labels` reads them."""
        return resolve_labels(*find_sources(self.backend.inputs), self.output_directory / "labels.csv")

    def get_label_summaries(self):
        """Return (video, first frame, last frame, present, prompt) for each valid label."""
        return {
            (one.video, one.frames[0], one.frames[-1], one.present, one.click or one.box or (one.mask and "mask"))
            for one in self.session.snapshot.label_state.labels
        }


@pytest.fixture
def start_server(tmp_path):
    servers = []

    def create_server_for(inputs, **options):
        for previous in servers:
            previous.close()
        servers.append(PageServer(inputs, tmp_path / "out", **options))
        return servers[-1]

    yield create_server_for
    for server in servers:
        server.close()


@pytest.fixture
def server(start_server, videos):
    return start_server(videos)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    playwright = pytest.importorskip("playwright.sync_api", reason="needs the dev extra")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=[f"--disable-{flag}" for flag in DISABLED_FEATURES])


@pytest.fixture
def page(browser):
    """A tab that fails the test on a script error, a dialog or a request to anywhere else."""
    page, errors = browser.new_page(viewport={"width": 1280, "height": 800}), []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("dialog", lambda dialog: errors.append(dialog.message))
    page.on("request", lambda r: re.match(r"(blob:)?http://127\.0\.0\.1:|file:", r.url) or errors.append(r.url))
    yield page
    page.close()
    assert not errors
