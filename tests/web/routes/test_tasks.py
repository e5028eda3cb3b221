from pathlib import Path


def test_export_is_checked_and_counted_before_it_writes(server, tmp_path):
    server.add_categories("ball", "lamp")
    server.run_in_process()
    server.review_track(False, category="ball")
    server.post_json("category", name="toy", old="ball")
    request = {"format": "yolo", "path": str(tmp_path / "set"), "options": {"val": 0}}
    summary = server.post_json("preview-export", **request)
    assert not (tmp_path / "set").exists() and any("no longer matches" in note for note in summary["notes"])
    assert "val" in server.get_error("export", **request | {"options": {"val": 2}})
    server.post_json("export", **request)
    message, images = server.wait_for_task()["message"], list((tmp_path / "set/images").rglob("*.*"))
    assert len(images) == sum(split["images"] for split in summary["splits"].values()) > 0
    assert message.startswith(f"Wrote {len(images)} frame") and "toy" in (tmp_path / "set/data.yaml").read_text()
    assert not [path for path in images if path.name.startswith("one") and int(path.stem[-5:]) < 10]
    assert "already exists" in server.get_error("export", **request)
    server.post_json("dismiss")
    assert not server.wait_for_task()["message"]


def test_every_format_takes_the_options_that_the_page_offers(server):
    server.run_in_process()
    values = {"val": 0.5, "min_score": 0.1, "background": 0.2, "max_per_video": 5, "distinct": False, "polygons": True}
    for name, offer in server.get_json("formats").items():
        options = {option: values.get(option, False) for option in offer["options"]}
        server.post_json("export", format=name, path=offer["path"], options=options)
        assert server.wait_for_task()["state"] == "done", server.wait_for_task()
        assert Path(offer["path"]).exists() and server.get_json("formats")[name]["path"] != offer["path"]
