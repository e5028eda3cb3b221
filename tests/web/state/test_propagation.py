from tests.web.fakes import BLOCK, LAMP, UNSAFE_NAME


def test_edits_accumulate_through_their_shot_and_follow_undo(server):
    server.run_in_process()
    server.open_frame(2).add_click(BLOCK, present=False)
    assert server.open_frame(8).get_objects() == ("propagated", "ball")
    assert server.open_frame(8, UNSAFE_NAME).get_objects() == ("result", "ball", "block")
    server.open_frame(8).add_click(LAMP)
    assert server.open_frame(8).get_objects() == ("preview", "ball", "lamp")
    assert server.open_frame(5).get_objects() == ("propagated", "ball", "lamp")
    assert server.open_frame(12).get_objects() == ("none",)
    server.post_json("undo")
    assert server.open_frame(5).get_objects() == ("propagated", "ball")
    server.post_json("undo")
    assert server.open_frame(5).get_objects() == ("result", "ball", "block")
    assert server.session.previews.previewer.propagated_frames == [2, 8]


def test_labels_that_the_result_reflects_are_not_propagated(server):
    server.open_frame(2).add_stroke(LAMP, radius=12)
    server.run_in_process()
    server.open_frame(3).post_edit("keep")
    assert server.open_frame(5).get_objects() == ("result", "ball", "block")
    assert not server.session.previews.previewer.propagated_frames
