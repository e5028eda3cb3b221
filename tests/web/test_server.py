import socket
import stat
import threading
import webbrowser
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from coseg_torch.annotations import Label
from coseg_torch.errors import InputError
from coseg_torch.results import Result
from coseg_torch.web import serve
from coseg_torch.web.authentication import open_in_browser
from tests.web.fakes import LAMP, get_ball_center, write_test_video


def test_nothing_is_served_without_the_secret(server):
    secret, displayed = urlsplit(server.url).path.strip("/"), server.open_frame(0).displayed
    assert server.send_request("")[0] == 200 and not server.response.getheader("Set-Cookie")
    for start in ("/", f"/{secret[:-1]}/", f"/{secret}0/", "/%C3%A9/"):
        for path in ("", "app.js", "style.css", "report.html", "api/overview", "favicon.ico"):
            status, content = server.send_request(start + path)
            assert status == 403 and secret.encode() not in content
        assert (
            server.send_request(f"{start}api/presence", {"displayed": displayed, "present": True, "scope": "frame"})[0]
            == 403
        )
    assert not (server.output_directory / "labels.csv").exists()


def test_other_hosts_and_origins_are_refused_but_a_tunnel_or_link_is_not(server):
    for headers in (
        {"Host": "localhost.other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec_Fetch_Site": "cross-site"},
        {"Sec_Fetch_Site": "same-site"},
    ):
        assert (
            server.send_request("api/overview", **headers)[0] == server.send_request("api/run", {}, **headers)[0] == 403
        )
    assert server.send_request("api/overview", Host="localhost:9000", Origin="http://localhost:9000")[0] == 200
    assert server.send_request("", Sec_Fetch_Site="cross-site", Sec_Fetch_Dest="document")[0] == 200


def test_the_browser_gets_the_secret_through_a_private_file(monkeypatch):
    given, called = [], threading.Event()
    monkeypatch.setattr(webbrowser, "open", lambda address: given.append(address) or called.set())
    with open_in_browser("http://127.0.0.1:1/s3cret/"):
        assert called.wait(30) and "s3cret" not in given[0]
        file = Path(urlsplit(given[0]).path)
        assert "s3cret" in file.read_text() and stat.S_IMODE(file.stat().st_mode) == 0o600
    assert not file.exists()


def test_only_inputs_and_results_are_served(server):
    server.output_directory.mkdir()
    for name in ("notes.txt", "report.html"):
        (server.output_directory / name).write_text("private")
    for path in ("notes.txt", "report.html", "../server.py", "%2e%2e/server.py", "docs", "openapi.json"):
        assert server.send_request(path)[0] == 404
    assert server.send_request(f"api/frame?frame=0&version=0&video={server.output_directory}/notes.txt")[0] == 409


def test_bad_requests_save_nothing(server):
    displayed = server.open_frame(1).displayed
    for route, body, status in (
        ("presence", {"displayed": displayed | {"frame": 16}, "present": True, "scope": "frame"}, 409),
        ("presence", {"displayed": displayed | {"frame": -1}, "present": True, "scope": "frame"}, 422),
        ("presence", {"displayed": displayed, "present": "maybe", "scope": "frame"}, 422),
        ("prompt", {"displayed": displayed, "present": True, "click": [500, 5]}, 409),
        ("prompt", {"displayed": displayed, "present": True, "click": [float("nan"), 5]}, 422),
        ("prompt", {"displayed": displayed, "present": True}, 409),
        ("prompt", {"displayed": displayed | {"result": "earlier"}, "present": True, "click": [5, 5]}, 409),
        ("category", {"name": "  "}, 409),
        ("export", {"format": "coco", "path": "x"}, 409),
    ):
        assert server.send_request(f"api/{route}", body)[0] == status, (route, body)
    assert not (server.output_directory / "labels.csv").exists()


def test_run_without_a_target_says_that_it_guessed(server):
    assert not server.get_overview()["hasTarget"]
    server.run_in_process()
    assert "guessed" in server.get_overview()["result"]["summary"]
    server.add_categories("ball")
    server.run_in_process()
    assert "guessed" not in server.get_overview()["result"]["summary"]


def test_bad_arguments_are_named_before_serving(videos, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="already in use"):
        serve(videos, tmp_path / "out", taken.getsockname()[1], open_browser=False)
    with pytest.raises(InputError, match="a file is in the way"):
        serve(videos, videos / "one.mp4/out", open_browser=False)
    with pytest.raises(InputError, match="preset"):
        serve(videos, tmp_path / "out", open_browser=False, preset="quick")
    with pytest.raises(InputError, match="needs SigLIP"):
        serve(videos, tmp_path / "out", open_browser=False, preset="paper", find="dog")


def test_a_refused_run_gives_its_cause_until_the_labels_change(server):
    server.output_directory.mkdir()
    (server.output_directory / "report.html").write_text("the user's own")
    server.post_json("run")
    assert server.send_request("api/run", {}) == (409, {"detail": "a run or an export is already in progress"})
    task = server.wait_for_task()
    assert task["state"] == "failed" and "report.html: not written by coseg" in task["message"]
    server.open_frame(0).set_presence(True)
    assert server.wait_for_task()["state"] == "idle"


def test_the_page_and_the_result_say_what_no_longer_matches(start_server, videos):
    def get_stale_message():
        text = server.get_overview()["result"]["outdated"]
        assert bool(text) == (b'id="outdated"' in server.send_request("report.html")[1])
        return text

    server = start_server(videos)
    server.open_frame(2).add_click(get_ball_center(2))
    server.run_in_process()
    assert get_stale_message() is None
    assert server.get_overview()["result"]["summary"] == "Found object in 20 of 32 frames (2 of 2 videos)."
    server.open_frame(12).set_presence(False)
    assert "labels" in server.get_json("overview")["result"]["outdated"] and "labels" in get_stale_message()
    server.post_json("undo")
    assert get_stale_message() is None
    write_test_video(videos / "three.mp4")
    assert "videos" in get_stale_message()
    (videos / "three.mp4").unlink()
    assert get_stale_message() is None
    server.post_json("instances", instances=True)
    assert "instances" in get_stale_message() and Result.load(server.output_directory).outdated == ["instances"]
    server.post_json("instances", instances=False)
    server.add_categories("lamp")
    assert "categories" in get_stale_message()
    server.post_json("undo")
    server = start_server(videos, preset="fast")
    assert "preset" in get_stale_message() and Result.load(server.output_directory).outdated == ["preset"]


def test_labels_of_a_newer_external_run_are_added_once(start_server, videos):
    server = start_server(videos)
    server.open_frame(2).set_presence(True)
    server.backend.run_pipeline([Label("one", range(4), False), Label("one", 7, click=LAMP)], {})
    expected = {("one", 0, 1, False, None), ("one", 2, 2, True, None), ("one", 3, 3, False, None)}
    assert server.get_overview()["labelCount"] == 4
    assert server.get_label_summaries() == {*expected, ("one", 7, 7, True, LAMP)}
    server.post_json("remove-label", id=server.get_json("video", video="one", category="object")["labels"][-1]["id"])
    server = start_server(videos)
    assert server.get_overview()["labelCount"] == 3


def test_external_result_supplies_labels_but_no_masks_for_replaced_videos(start_server, videos):
    server = start_server(videos)
    server.open_frame(2).add_click(get_ball_center(2))
    server.post_json(
        "stroke", displayed=server.open_frame(3).displayed, present=True, radius=9, points=[get_ball_center(3)]
    )
    server.open_frame(12).set_presence(False)
    server.run_in_process()
    server.review_track(False, frame=7)
    server.run_in_process()
    expected = server.get_label_summaries()
    assert ("one", 7, 7, False, "mask") in expected
    server.close()
    for name in ("labels.csv", ".coseg/review.json"):
        (server.output_directory / name).unlink()
    server = start_server(videos)
    assert server.get_overview()["result"]["outdated"] is None and server.get_label_summaries() == expected
    assert server.open_frame(5).get_overlay()[1] == "result"
    write_test_video(videos / "one.mp4", seed=7)
    assert server.open_frame(5).get_overlay()[1] == "none"
