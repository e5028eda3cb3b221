import time

from tests.web.fakes import LAMP


def wait_for_search(server, search):
    while (status := server.get_json("search", id=search["id"], category=search["category"]))["state"] == "running":
        time.sleep(0.02)
    return status


def test_labeling_a_hit_adds_its_category_in_one_undo_step(server):
    search = server.post_json("search-text", text=" boat=a red kayak")
    assert len(wait_for_search(server, search)["hits"]) == 4 and server.get_categories() == ["object"]
    hits = [{"video": "one", "version": server.get_version(), "frame": 4}]
    server.post_json("label-hits", hits=hits, present=True, category=search["category"], query=search["query"])
    assert [hit["present"] for hit in wait_for_search(server, search)["hits"]] == [None, True, None, None]
    assert server.session.snapshot.categories.queries == {"boat": "a red kayak"}
    assert server.post_json("search-text", text="Boat")["query"] == "a red kayak"
    server.post_json("save-query", category="boat", query="a red kayak")  # as from a page that has not seen the tick
    server.post_json("undo")
    assert server.get_categories() == ["object"] and not server.get_label_summaries()


def test_search_by_example_needs_a_mask(server):
    frame = server.open_frame(2)
    assert "click the object first" in server.get_error("search-mask", displayed=frame.displayed)
    frame.add_click(LAMP)
    assert [hit["frame"] for hit in wait_for_search(server, frame.post_edit("search-mask"))["hits"]] == [3]


def test_new_search_stops_the_previous_one_and_errors_are_reported(server, tmp_path):
    (tmp_path / "hold").touch()
    first, second = (server.post_json("search-text", text=text) for text in ("ball", "crash"))
    (tmp_path / "hold").unlink()
    assert wait_for_search(server, first)["state"] == "stopped"
    assert wait_for_search(server, second)["error"] == "the weights are missing"
