"""What each action on a frame saves, and that a run gets what the page shows."""

import numpy as np
import pytest
from PIL import Image

from coseg_torch.results import Result
from coseg_torch.web.backend import PipelineBackend
from tests.web.fakes import BLOCK, LAMP, make_frames


def get_prompts(server):
    return {summary[3:] for summary in server.get_label_summaries()}


def test_clicks_and_boxes_stay_prompts_and_are_removed_one_by_one(server):
    frame = server.open_frame(2)
    frame.add_click(frame.ball)
    assert frame.get_objects() == ("preview", "ball", "block")
    frame.add_click(BLOCK, present=False)
    frame.post_edit("prompt", present=True, box=[96.2, 4, 50, 24])
    assert frame.get_objects() == ("preview", "ball", "lamp")
    saved = [(label.present, label.click or label.box, label.mask) for label in server.read_saved_labels()]
    assert saved == [(True, frame.ball, None), (False, BLOCK, None), (True, (96, 4, 32, 24), None)]
    server.post_json("remove-label", id=server.get_json("video", video="one", category="object")["labels"][1]["id"])
    assert frame.get_objects() == ("preview", "ball", "block", "lamp")


def test_painting_saves_a_mask_that_clicks_edit_and_a_run_keeps(server):
    frame = server.open_frame(2)
    frame.add_click(frame.ball)
    frame.add_stroke((5, 5), (60, 5))
    frame.add_click(BLOCK, present=False)
    frame.add_stroke(frame.ball, radius=4, present=False)
    frame.add_click(LAMP)
    mask, _ = frame.get_overlay()
    assert frame.get_objects() == ("user", "lamp") and mask[38, 40] and mask[5, 30]
    assert get_prompts(server) == {(True, "mask"), (False, BLOCK)}
    server.backend.run_pipeline(server.read_saved_labels(), {})
    assert np.array_equal(Result.load(server.output_directory)["one"][2].mask, mask)


@pytest.mark.parametrize(("has_other_object", "offset"), [(True, 8), (False, 2)])
def test_negative_click_revokes_a_mistaken_click(server, has_other_object, offset):
    frame, negative = server.open_frame(2), (LAMP[0] + offset, LAMP[1])
    other_points = [BLOCK] * has_other_object
    for point in [*other_points, LAMP]:
        frame.add_click(point)
    frame.add_click(negative, present=False)
    assert "lamp" not in frame.get_objects()
    assert get_prompts(server) == {(False, negative), *((True, point) for point in other_points)}


def test_prompts_apply_to_a_result_mask_without_saving_it(server):
    server.run_in_process()
    frame = server.open_frame(4)
    frame.add_click(LAMP, present=False)
    assert frame.get_objects() == ("result", "ball", "block")
    frame.add_click(BLOCK, present=False)
    frame.add_click(LAMP)
    assert frame.get_objects() == ("preview", "ball", "lamp")
    assert get_prompts(server) == {(False, BLOCK), (True, LAMP)}
    frame.post_edit("keep")
    assert frame.get_objects() == ("user", "ball", "lamp") and get_prompts(server) == {(False, BLOCK), (True, "mask")}


@pytest.mark.parametrize("photos", [False, True])
def test_real_pipeline_previews_a_click_and_keeps_an_edited_mask(start_server, tmp_path, photos):
    (directory := tmp_path / "one").mkdir()
    for index, pixels in enumerate(make_frames(0)[:4]):
        Image.fromarray(pixels).save(directory / f"{index}.png")
    server = start_server(directory, backend=PipelineBackend, photos=photos, preset="paper", flow="dis")
    frame = server.open_frame(2)
    frame.add_click(frame.ball)
    assert {"ball", "lamp"} & set(frame.get_objects()) == {"ball"}
    frame.add_stroke(frame.ball, (60, 20))
    mask, _ = frame.get_overlay()
    server.run_in_process()
    assert server.get_overview()["result"]["outdated"] is None
    assert np.array_equal(Result.load(server.output_directory)["one"][2].mask, mask)
    if not photos:
        server.open_frame(1).add_stroke(LAMP, radius=10)
        assert {"propagated", "lamp"} <= set(server.open_frame(0).get_objects())


def test_mask_takes_its_pixels_from_other_categories_and_says_so(server):
    server.add_categories("ball", "lamp")
    server.open_frame(0, category="ball").add_stroke((10, 10), (90, 10), radius=5)
    server.open_frame(0, category="lamp").add_stroke((90, 10), radius=5)
    first, second = (label.read_mask() > 0 for label in server.read_saved_labels())
    assert first.any() and second.any() and not (first & second).any()
    server.open_frame(1, category="ball").add_click(LAMP)
    assert server.open_frame(1, category="lamp").add_stroke(LAMP) == {"notice": "That overrode 1 click."}


def test_absent_range_asks_before_it_deletes_prompts_on_other_frames(server):
    server.open_frame(2).add_click(LAMP)
    server.open_frame(3).add_stroke(LAMP)
    expected, frame = server.get_label_summaries(), server.open_frame(12)
    assert "deletes 1 click and 1 mask" in frame.set_presence(False, "video")["question"]
    assert server.get_label_summaries() == expected
    assert "1 click and 1 mask" in frame.set_presence(False, "video", confirmed=True)["notice"]
    assert server.get_label_summaries() == {("one", 0, 15, False, None)}


def test_mask_corrected_on_disk_is_shown_and_read_only(server):
    server.run_in_process()
    Image.new("L", (128, 96), 255).save(Result.load(server.output_directory)["one"][3].correction_path)
    frame = server.open_frame(3)
    mask, origin = frame.get_overlay()
    assert mask.all() and origin == "user" and "corrected" in server.get_overview()["result"]["outdated"]
    assert "00003.png" in server.get_error(
        "stroke", displayed=frame.displayed, present=False, radius=5, points=[[9, 9]]
    )
    assert server.get_tracks()[0]["counts"] == {"accepted": 1}


def test_random_actions_leave_a_valid_file_and_undo_and_redo_retrace_them(server):
    rng, states, store = np.random.default_rng(0), [], server.session.label_store
    server.add_categories("ball", "lamp")
    server.run_in_process()
    frames = [server.open_frame(index, category=name) for index in (2, 5) for name in ("ball", "lamp")]
    frames[0].set_presence(True)
    for _ in range(90):
        frame, present = frames[rng.integers(4)], bool(rng.integers(2))
        x, y = point = [frame.ball, BLOCK, LAMP][rng.integers(3)]
        route, body = [
            ("prompt", {"click": point}),
            ("prompt", {"box": [x - 8, y - 8, 16, 16]}),
            ("stroke", {"radius": 20, "points": [point]}),
            ("presence", {"scope": ["frame", "shot", "video"][rng.integers(3)], "confirmed": True}),
            ("review", {"frame": [None, frame.displayed["frame"]][rng.integers(2)]}),
            ("keep", {}),
        ][rng.integers(6)]
        before, step_count = store.path.read_bytes(), len(store.undo_stack)
        if route == "review":
            server.review_track(present, category=frame.displayed["category"], **body)
        else:
            frame.post_edit(route, present=present, **body)
        assert len(server.read_saved_labels()) == len(store.state.labels)
        if len(store.undo_stack) > step_count:
            states.append((before, store.path.read_bytes()))
    assert len(states) > 45
    for route, contents in (("undo", [pair[0] for pair in states[::-1]]), ("redo", [pair[1] for pair in states])):
        for expected in contents:
            server.post_json(route)
            assert store.path.read_bytes() == expected
    server.close()
    mask_files = set((server.output_directory / "labels-masks").iterdir())
    assert {label.mask for label in server.read_saved_labels()} - {None} == mask_files
