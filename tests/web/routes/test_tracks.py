import numpy as np

from coseg_torch.results import Result
from tests.web.fakes import BLOCK


def get_decisions(server):
    return [item["decision"] for item in sorted(server.get_tracks(), key=lambda item: item["track"])]


def test_track_is_accepted_or_rejected_whole_or_by_frame(server):
    server.run_in_process()
    [track] = server.get_tracks()
    assert (track["first"], track["last"], track["decision"]) == (0, 9, None)
    server.review_track(False)
    assert server.get_label_summaries() == {("one", index, index, False, "mask") for index in (0, 8, 9)}
    assert get_decisions(server) == ["rejected"] and server.open_frame(4).get_objects() == ("none",)
    server.review_track(True)
    [label] = server.read_saved_labels()
    assert get_decisions(server) == ["accepted"] and label.present
    assert np.array_equal(label.read_mask() > 0, Result.load(server.output_directory)["one"][label.frames[0]].mask)
    server.review_track(False, frame=1)
    frames = server.get_json("track-frames", category="object", video="one", track=track["track"], limit=99)["items"]
    assert {item["frame"]: item["decision"] for item in frames if item["decision"]} == {1: "rejected", 5: "accepted"}
    assert get_decisions(server) == [None]


def test_instances_are_reviewed_independently(server):
    server.run_in_process(instances=True)
    server.review_track(True, track=0)
    assert get_decisions(server) == ["accepted", None]
    assert server.open_frame(5).get_objects() == ("result", "ball", "block")
    server.open_frame(2).post_edit("keep")
    assert "1 mask" in server.review_track(False, track=1)["notice"]
    assert get_decisions(server) == ["accepted", "rejected"] and server.open_frame(2).get_objects() == ("user", "ball")


def test_rejection_does_not_describe_a_later_mask(server):
    server.run_in_process(instances=True)
    server.review_track(False, track=0)
    server.run_in_process()  # its one object is mostly the block, which was not rejected
    assert get_decisions(server) == [None]


def test_thumbnail_shows_the_edited_mask(server):
    def get_tile():
        [track] = server.get_tracks()
        query = {"video": "one", "version": server.get_version(), "frame": track["frame"], "track": track["track"]}
        return track["maskVersion"], server.get_json("thumbnail", category="object", **query)

    server.run_in_process()
    before = get_tile()
    server.open_frame(5).add_stroke(BLOCK, radius=15, present=False)
    assert all(old != new for old, new in zip(before, get_tile(), strict=True))
    server.post_json("undo")
    assert get_tile() == before
