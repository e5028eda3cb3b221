"""The label file while the directory changes under it."""

import json
import shutil

import pytest
from PIL import Image

from coseg_torch.annotations import resolve_labels
from coseg_torch.errors import InputError
from coseg_torch.media import find_photos, find_sources
from tests.web.fakes import classify_pixels, get_ball_center, make_frames, write_test_video

CLICK = ("one", 2, 2, True, get_ball_center(2))


def add_click(server):
    server.open_frame(2).add_click(get_ball_center(2))


def write_label_file(tmp_path, content):
    (tmp_path / "out").mkdir(exist_ok=True)
    (tmp_path / "out/labels.csv").write_bytes(content)


def test_labels_saved_by_the_first_release_open_whole(start_server, videos, tmp_path):
    write_test_video(videos / "7 up.mp4", seed=3)
    write_label_file(tmp_path, b"video,frame,present\n./7 up,0,1\none,2,1\none,11,0\n")
    server = start_server(videos)
    assert server.get_label_summaries() == {
        ("7 up", 0, 0, True, None),
        ("one", 2, 2, True, None),
        ("one", 11, 11, False, None),
    }
    assert not server.get_overview()["notices"]


def test_external_file_is_read_and_backed_up_once(start_server, videos, tmp_path):
    write_label_file(tmp_path, original := b"Video;Time;Present;Note\r\none.mp4;0,5;yes;the clearest one\r\n")
    add_click(start_server(videos))
    server = start_server(videos)
    server.open_frame(12).set_presence(False)
    assert server.get_label_summaries() == {CLICK, ("one", 4, 4, True, None), ("one", 12, 12, False, None)}
    assert [path.read_bytes() for path in server.output_directory.glob("labels-backup*")] == [original]


def test_mistyped_rows_are_set_aside_and_kept(start_server, videos, tmp_path):
    write_label_file(tmp_path, b"video,frame,present\nonee,1,1\none,x,1\none,5,1\n")
    server = start_server(videos)
    add_click(server)
    missing, faulty = start_server(videos).get_overview()["notices"]
    assert "onee is not among the inputs" in missing["text"] and "not 'x'" in faulty["text"]
    assert {"onee,1,1", "one,x,1"} <= {
        line.rstrip(",") for line in (server.output_directory / "labels.csv").read_text().split()
    }


def test_external_edits_are_reloaded_and_an_invalid_file_is_never_overwritten(server, tmp_path):
    add_click(server)
    displayed = server.open_frame(7).displayed
    write_label_file(tmp_path, b"video,frame,present\none,5,0\n")
    server.post_json("presence", displayed=displayed, present=True, scope="frame")
    assert server.get_label_summaries() == {("one", 5, 5, False, None), ("one", 7, 7, True, None)}
    write_label_file(tmp_path, b"my notes")
    assert "no header row" in server.get_overview()["notices"][0]["text"]
    assert (
        server.send_request("api/presence", {"displayed": displayed, "present": True, "scope": "frame"})[0]
        == server.send_request("api/run", {})[0]
        == 409
    )
    assert (server.output_directory / "labels.csv").read_bytes() == b"my notes"
    write_label_file(tmp_path, b"")
    assert not server.get_overview()["notices"]


def test_labels_of_a_removed_video_never_move_to_its_namesake(server, videos, tmp_path):
    write_test_video(videos / "day2/one.mp4", seed=5)
    add_click(server)
    shutil.move(videos / "one.mp4", tmp_path)
    [notice] = server.get_overview()["notices"]
    assert not server.get_label_summaries() and notice["target"] == "" and "set aside" in notice["text"]
    server.open_frame(0, "day2/one").set_presence(True)
    shutil.move(tmp_path / "one.mp4", videos)
    assert not server.get_overview()["notices"] and server.get_label_summaries() == {
        CLICK,
        ("day2/one", 0, 0, True, None),
    }


def test_a_renamed_video_is_offered_its_labels(server, videos):
    add_click(server)
    (videos / "one.mp4").rename(videos / "uno.mp4")
    [notice] = server.get_overview()["notices"]
    server.post_json("reattach", missing=notice["missing"], target=notice["target"])
    assert server.get_label_summaries() == {("uno", *CLICK[1:])} and not server.get_overview()["notices"]
    server.post_json("undo")
    assert server.get_overview()["notices"] == [notice]


@pytest.mark.parametrize("while_open", [True, False])
def test_labels_of_a_replaced_video_return_with_its_content(start_server, videos, clips, while_open):
    server = start_server(videos)
    add_click(server)
    displayed = server.open_frame(3).displayed
    write_test_video(videos / "one.mp4", seed=9)
    assert server.send_request("api/presence", {"displayed": displayed, "present": True, "scope": "frame"})[0] == 409
    server = server if while_open else start_server(videos)
    assert "one was replaced" in server.get_overview()["notices"][0]["text"] and not server.get_label_summaries()
    with pytest.raises(InputError, match="replaced"):
        resolve_labels(*find_sources(videos), server.output_directory / "labels.csv")
    server.open_frame(8).set_presence(False)
    shutil.copy(clips / "one.mp4", videos)
    assert len(server.get_overview()["notices"]) == 1 and server.get_label_summaries() == {CLICK}


def test_emptied_input_directory_keeps_the_server_running(server, videos, clips):
    add_click(server)
    shutil.rmtree(videos)
    assert server.get_overview()["rows"] == [] and server.send_request("api/run", {})[0] == 409
    shutil.copytree(clips, videos)
    assert not server.get_overview()["notices"] and server.get_label_summaries() == {CLICK}


def test_labels_stay_on_their_photos(start_server, tmp_path):
    (album := tmp_path / "album").mkdir()
    for name, frame in (("2", 2), ("=b", 3), ("c", 12)):
        Image.fromarray(make_frames(0)[frame]).save(album / f"{name}.png")
    write_label_file(tmp_path, b"video,frame,present\nalbum,2,0\n")
    server = start_server(album, photos=True)
    Image.fromarray(make_frames(0)[0]).save(album / "1.png")
    for frame in (1, 2):
        server.open_frame(frame, "album").add_click(get_ball_center(frame + 1))
    (album / "1.png").unlink()
    source, _ = find_photos(album)
    assert [one.frames[0] for one in resolve_labels([source], [], server.output_directory / "labels.csv")] == [0, 1, 2]
    Image.fromarray(make_frames(1)[9]).save(album / "2.png")
    assert "2.png was replaced" in server.get_overview()["notices"][0]["text"]
    assert server.get_label_summaries() == {("album", 1, 1, True, get_ball_center(3)), ("album", 2, 2, False, None)}


def test_a_labels_mask_among_the_photos_is_no_photo(start_server, tmp_path):
    (album := tmp_path / "album").mkdir()
    Image.fromarray(make_frames(0)[0]).save(album / "b.png")
    Image.fromarray(classify_pixels(make_frames(0)[0]) == 1).save(album / "a.png")
    write_label_file(tmp_path, b"video,frame,present,mask\nalbum,b.png,1,../album/a.png\n")
    server = start_server(album, photos=True)
    assert [row["name"] for row in server.get_overview()["rows"]] == ["b.png"]
    assert server.get_label_summaries() == {("album", 0, 0, True, "mask")}


def test_reattached_labels_yield_to_contradicting_ones_and_never_return(start_server, videos, tmp_path):
    write_label_file(tmp_path, b"video,frame,present\nold,0-5,0\nold,9,1\none,3,1\n")
    server = start_server(videos)
    assert "1 frame label" in server.post_json("reattach", missing="old", target="one")["notice"]
    moved = {("one", 0, 2, False, None), ("one", 4, 5, False, None), ("one", 9, 9, True, None)}
    assert server.get_label_summaries() == {*moved, ("one", 3, 3, True, None)}
    server.open_frame(3).set_presence(True)
    server = start_server(videos)
    assert not server.get_overview()["notices"] and server.get_label_summaries() == moved


def test_contradicted_row_returns_as_soon_as_the_contradiction_is_removed(start_server, videos, tmp_path):
    write_label_file(tmp_path, b"video,frame,present\none,3,1\none,0-5,0\n")
    server = start_server(videos)
    assert len(server.get_overview()["notices"]) == 1
    server.open_frame(3).set_presence(True)
    assert not server.get_overview()["notices"] and server.get_label_summaries() == {("one", 0, 5, False, None)}


def test_metadata_of_the_second_release_loads(start_server, videos, tmp_path):
    add_click(server := start_server(videos))
    path = server.output_directory / ".coseg/review.json"
    path.write_text(json.dumps({key: json.loads(path.read_text())[key] for key in ("written", "seen", "renamed")}))
    write_test_video(videos / "one.mp4", seed=9)
    assert "one was replaced" in start_server(videos).get_overview()["notices"][0]["text"]
