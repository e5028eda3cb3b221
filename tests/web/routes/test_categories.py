from tests.web.fakes import BLOCK, LAMP


def test_rename_covers_labels_set_aside_and_the_result(start_server, videos, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/labels.csv").write_text(
        "video,frame,present,category\none,1,1,ball\ngone,2,1,Ball\none,1,1,lamp\n"
    )
    server = start_server(videos)
    server.run_in_process()
    assert "already" in server.get_error("category", name=" LAMP", old="ball")
    server.post_json("category", name="=toy", old="ball")
    assert server.open_frame(3, category="=toy").get_objects()[:3] == ("result", "ball", "block")
    server.post_json("reattach", missing="gone", target="one")
    assert [label.category for label in server.read_saved_labels()] == ["=toy", "=toy", "lamp"]
    assert start_server(videos).get_categories() == ["=toy", "lamp"]


def test_categories_without_labels_survive_a_restart(start_server, videos):
    server = start_server(videos, queries={"boat": "a red kayak"})
    server.post_json("category", name="lamp")
    categories = start_server(videos).get_overview()["categories"]
    assert [(item["name"], item["query"]) for item in categories] == [("boat", "a red kayak"), ("lamp", "")]


def test_search_texts_of_an_external_run_are_adopted(server):
    server.backend.run_pipeline([], {"boat": "a red kayak"})
    overview = server.get_overview()
    assert overview["categories"][0]["query"] == "a red kayak" and overview["result"]["outdated"] is None
    server.post_json("category", name="boat", old="boat", query="")
    assert not server.get_overview()["hasTarget"]


def test_removal_drops_labels_and_masks_until_undo(start_server, videos):
    server = start_server(videos)
    server.add_categories("ball", "lamp")
    server.open_frame(2, category="lamp").add_click(LAMP)
    server.run_in_process()
    assert server.post_json("remove-category", name="lamp") == {"notice": "Removed lamp, with 1 click."}
    assert not server.get_label_summaries() and "lamp" not in server.open_frame(4).get_objects()
    server.post_json("undo")
    assert server.get_overview()["result"]["outdated"] is None and "lamp" in server.open_frame(4).get_objects()
    server.post_json("redo")
    assert start_server(videos).get_categories() == ["ball"]


def test_merge_takes_the_union_and_drops_contradicted_labels(server):
    server.add_categories("ball", "lamp")
    server.run_in_process()
    server.open_frame(2, category="ball").post_edit("keep")
    server.open_frame(3, category="lamp").add_click(BLOCK, present=False)
    server.open_frame(4, category="lamp").set_presence(False, "video")
    server.open_frame(12, category="ball").set_presence(False)
    expected = server.get_label_summaries()
    assert "overrode" in server.post_json("merge-categories", source="lamp", target="ball")["notice"]
    assert server.get_categories() == ["ball"] and len(server.get_tracks("ball")) == 2
    assert server.open_frame(2).get_objects() == ("user", "ball", "block")  # the lamp was labeled absent there
    assert server.open_frame(4).get_objects()[1:3] == ("ball", "block")
    labels = server.read_saved_labels()
    assert sorted(index for label in labels if not label.present for index in label.frames) == list(range(10, 16))
    server.post_json("undo")
    assert server.get_categories() == ["ball", "lamp"] and server.get_label_summaries() == expected


def test_merged_mask_label_includes_the_other_category(server):
    server.add_categories("ball", "lamp")
    server.run_in_process()
    server.open_frame(2, category="lamp").post_edit("keep")
    server.post_json("merge-categories", source="lamp", target="ball")
    assert server.open_frame(2).get_objects() == ("user", "ball", "block", "lamp")


def test_presence_and_suggestions_refer_to_one_category(server):
    server.add_categories("ball", "lamp", "cat")
    server.run_in_process()
    assert server.get_json("video", video="one", category="cat")["presence"][0] == [0, False, 0]
    for category, expected in (("lamp", False), ("ball", True)):
        server.open_frame(6, category=category).add_click(LAMP)
        assert server.get_overview()["suggestions"][0]["answered"] == expected
