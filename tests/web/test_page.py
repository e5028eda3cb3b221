"""The page in a real browser."""

import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from coseg_torch.results import Result
from tests.web.fakes import BLOCK, LAMP, UNSAFE_NAME, get_ball_center, make_frames

expect = pytest.importorskip("playwright.sync_api", reason="needs the dev extra").expect
expect.set_options(timeout=30_000)


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def expect_viewport(page, **attributes):
    for name, value in attributes.items():
        expect(page.locator("#viewport")).to_have_attribute(f"data-{name}", str(value))


def to_screen_point(page, point):
    box = page.locator("#viewport").bounding_box()
    return box["x"] + (point[0] + 0.5) * box["width"] / 128, box["y"] + (point[1] + 0.5) * box["height"] / 96


def drag_pointer(page, start, end):
    page.mouse.move(*to_screen_point(page, start))
    page.mouse.down()
    page.mouse.move(*to_screen_point(page, end), steps=2)
    page.mouse.up()


def expect_labels(page, *texts):
    expect(page.locator("#labels .frame-link")).to_have_text(list(texts))


def name_category(page, button, name):
    page.click(button)
    page.fill("[name=category]", name)
    press_keys(page, "Enter")
    expect_category(page, name)
    expect(page.locator("#category-dialog")).to_be_hidden()


def expect_category(page, name):
    expect(page.locator("#categories [aria-pressed=true]")).to_have_text(name)


def search_text(page, text):
    press_keys(page, "/")
    page.keyboard.type(text)
    press_keys(page, "Enter")


def read_overlay_colors(page, *points):
    """The color of the overlay itself at some points of the frame."""
    script = """(points) => {
        const context = new OffscreenCanvas(128, 96).getContext("2d");
        context.drawImage(document.getElementById("overlay"), 0, 0, 128, 96);
        return points.map(([x, y]) => [...context.getImageData(x, y, 1, 1).data]);
    }"""
    return [tuple(color) for color in page.evaluate(script, [list(point) for point in points])]


def test_from_clicks_to_a_training_set(page, server):
    page.goto(server.url)
    expect(page.locator("#shots-title")).to_have_text("2 shots")
    expect(page.locator("#skipped")).to_contain_text("empty.mp4: the file is empty")
    name_category(page, "#categories .edit", "ball")
    press_keys(page, "ArrowRight", "ArrowRight", "m")
    expect_viewport(page, frame=2, masks="undefined")
    page.mouse.dblclick(*to_screen_point(page, get_ball_center(2)))  # with the masks hidden
    expect_viewport(page, masks="preview")
    expect_labels(page, "✓ click at 2")
    for button, labels in (("right", ["✕ not this at 2"]), ("left", []), ("right", ["✕ not this at 2"])):
        page.mouse.click(*to_screen_point(page, BLOCK), button=button)  # the left click is on the marker
        expect_labels(page, "✓ click at 2", *labels)
        page.wait_for_timeout(400)  # or the next would be a double click
    press_keys(page, "k")
    expect_viewport(page, masks="user")
    assert [color[3] > 0 for color in read_overlay_colors(page, get_ball_center(2), BLOCK)] == [True, False]
    press_keys(page, "z")
    expect_viewport(page, masks="preview")
    press_keys(page, "Control+Shift+Z")
    expect_viewport(page, masks="user")
    press_keys(page, "b")
    drag_pointer(page, (10, 10), (40, 10))
    name_category(page, "#add-category", "lamp")
    press_keys(page, "s")
    drag_pointer(page, (130, 4), (92, 28))  # from the margin
    expect_viewport(page, masks="preview")
    press_keys(page, "1", "]", "Shift+A")
    expect_labels(page, "✕ ball: not this at 2", "✓ ball: mask at 2", "✓ lamp: box at 2", "✕ ball: absent at 10–15")

    page.check("#instances")
    page.click("#run")
    expect(page.locator("#message")).to_contain_text("Found ball in 20 of 32 frames (2 of 2 videos), lamp in 20")
    expect(page.locator("#match")).to_have_text("Up to date")
    kept = Result.load(server.output_directory)["one"][2].mask_of("ball")
    assert kept[10, 25] and kept[48, 40] and not kept[BLOCK[::-1]]

    press_keys(page, "n")
    expect_viewport(page, video="one", frame=6, masks="result")
    expect(page.locator("#hint")).to_contain_text("Click the one that you mean")
    assert len(set(read_overlay_colors(page, get_ball_center(6), BLOCK, LAMP))) == 3
    page.mouse.click(*to_screen_point(page, BLOCK), button="right")
    expect_viewport(page, masks="preview")
    press_keys(page, "ArrowRight")
    expect_viewport(page, frame=7, masks="propagated")
    assert not read_overlay_colors(page, BLOCK)[0][3]

    page.click("#tab-check")
    expect(page.locator("#tiles .tile")).to_have_count(4)
    page.locator("#tiles .frames").first.click()
    expect(page.locator("#check-hint")).to_contain_text("frames of this track")
    page.locator("#tiles .pick").nth(0).click()
    page.locator("#tiles .pick").nth(2).click(modifiers=["Shift"])
    page.click("#reject")
    expect(page.locator("[data-decision=rejected]")).to_have_count(3)
    press_keys(page, "Escape")
    expect(page.locator("#tiles .tag").first).to_contain_text("rejected")
    page.click("#select-all")
    page.click("#accept")
    expect(page.locator("[data-decision=accepted]")).to_have_count(4)
    expect(page.locator("#match")).to_have_text("Out of date")

    page.click("#export")
    expect(page.locator("#export-counts")).to_contain_text(re.compile("ball objects.*no longer matches the labels"))
    page.select_option("[name=format]", "coco")
    page.check("[name=polygons]")
    proposed_path = page.input_value("[name=path]")
    page.fill("[name=path]", str(server.output_directory))
    page.click("#export-dialog .primary")
    expect(page.locator("#export-dialog .error")).to_contain_text("already exists")
    page.fill("[name=path]", proposed_path)
    page.click("#export-dialog .primary")
    expect(page.locator("#message")).to_contain_text("Wrote")
    page.click("#dismiss")
    expect(page.locator("#message")).not_to_contain_text("Wrote")
    coco = json.loads(next((server.output_directory / "exports/coco").rglob("*annotations*.json")).read_text())
    assert [item["name"] for item in coco["categories"]][-2:] == ["ball", "lamp"]
    assert isinstance(coco["annotations"][0]["segmentation"], list)
    with page.expect_popup() as report:
        page.click("#report")
    expect(report.value.locator("#outdated")).to_be_visible()
    expect(report.value.locator("body")).to_contain_text(UNSAFE_NAME)


def test_from_words_to_categories(page, start_server, videos, tmp_path):
    (tmp_path / "hold").touch()
    server, tags = start_server(videos, queries={"ball": "ball"}), page.locator("#hits .tag")
    page.goto(server.url)
    expect(page.locator("#search-hint")).to_contain_text("50% indexed")
    page.locator("#hits .tick").first.click()
    expect(page.locator("#hits [data-decision=accepted]")).to_have_count(1)
    (tmp_path / "hold").unlink()
    expect(tags).to_have_text(
        [re.compile(score) for score in ("0.70", "0.55", "0.80", "0.55")]
    )  # none moved under the pointer
    page.mouse.move(0, 0)
    expect(tags.first).to_have_text("0.80 · frame 4")

    search_text(page, "lamp")
    expect(page.locator("#save-word")).to_be_visible()
    page.locator("#hits .cross").nth(2).click()
    expect_category(page, "lamp")
    search_text(page, "cat")
    expect(page.locator("#save-word")).to_have_text("Add cat as a category")
    page.click("#run")
    expect(page.locator("#match")).to_have_text("Up to date")
    assert Result.load(server.output_directory).info.settings["find"] == {
        name: name for name in ("ball", "lamp", "cat")
    }
    assert server.get_label_summaries() == {("one", 4, 4, True, None), ("one", 12, 12, False, None)}

    page.click("#tab-label")
    expect(page.locator("#presence-badge")).to_have_text("Run: no cat")
    press_keys(page, "2", "l")
    expect(tags).to_have_text(["1.00 · frame 3"])  # the fake's answer to the lamp's mask

    page.click("#categories .edit")
    page.select_option("[name=target]", "cat")
    page.click("#merge-categories")
    expect_category(page, "cat")
    page.click("#categories .edit")
    page.click("#remove-category")
    expect(page.locator("#toast")).to_contain_text("Removed cat")
    page.click("#toast-undo")
    press_keys(page, "z")
    expect(page.locator("#categories .joined > :first-child")).to_have_text(["ball", "lamp", "cat"])


def test_the_command_opens_the_page_and_ends_on_ctrl_c(page, videos, tmp_path):
    (opener := tmp_path / "browser").write_text('#!/bin/sh\necho "$1"\n')
    opener.chmod(0o700)
    command = [sys.executable, "-m", "coseg_torch", "review", videos, "--out", tmp_path / "out", "--preset", "paper"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | {"BROWSER": str(opener)}) as run:
        try:
            printed, opened = run.stdout.readline().split()[2], run.stdout.readline().strip()
            page.route(re.compile("api/(prepare|shots)"), lambda route: route.fulfill(json={}))  # spares loading torch
            page.goto(opened)
            expect_viewport(page, video="one")
            assert opened.startswith("file:") and page.url.startswith(printed)
        finally:
            run.send_signal(signal.SIGINT)
    assert run.returncode == 0


def test_keys_wait_for_a_delayed_frame(page, server):
    server.open_frame(2).set_presence(False)
    delayed = []
    page.route(re.compile(r"api/frame.*frame=1$"), lambda route: delayed.append(route))
    page.goto(server.url)
    expect_viewport(page, frame=0)
    with page.expect_request(re.compile(r"api/frame.*frame=1$")):
        press_keys(page, "p", "ArrowRight", "p", "ArrowRight", "a")
    expect_labels(page, "✓ present at 0", "✕ absent at 2")
    delayed[0].continue_()
    expect_viewport(page, frame=2)
    expect_labels(page, "✓ present at 0", "✓ present at 1", "✕ absent at 2")
    expected = server.get_label_summaries()
    page.unroute_all()

    page.locator("#rows button").nth(1).focus()
    press_keys(page, " ")
    expect_viewport(page, video="one", frame=15)
    expect(page.locator("#play")).to_have_text("Play")
    press_keys(page, "Control+Shift+Z", "Control+a", "Alt+p")
    page.fill("#filter", "no such video")
    expect(page.locator("#empty-message")).to_be_visible()
    press_keys(page, "Enter", "p")
    page.fill("#filter", "")
    page.keyboard.type("&E TWO")
    expect_viewport(page, video=UNSAFE_NAME)
    press_keys(page, "Enter", "ArrowUp", "p")
    expect_labels(page, "✓ present at 0")
    assert server.get_label_summaries() == {*expected, (UNSAFE_NAME, 0, 0, True, None)}
    page.fill("#filter", "two é.mp4")
    expect(page.locator("#rows button:visible")).to_have_count(1)


def test_focus_and_selected_category_stay_where_the_user_expects(page, server):
    server.add_categories("ball", "lamp")
    server.open_frame(3, category="lamp").add_click(LAMP)
    page.goto(server.url)
    expect_viewport(page, frame=0)
    press_keys(page, "2")
    name_category(page, "#categories .edit", "light")
    press_keys(page, "z")
    expect_category(page, "lamp")
    server.post_json("category", name="sun", old="lamp")  # as from another tab
    expect_category(page, "sun")

    page.focus("#scope")
    press_keys(page, "ArrowDown", "ArrowDown", "a")
    expect(page.locator("#confirm-text")).to_have_text("Labelling the whole video absent deletes 1 click of sun.")
    page.click("#confirm-dialog .primary")
    expect_labels(page, "✕ sun: absent at 0–15")
    expect_viewport(page, video="one")

    page.click("#add-category")
    press_keys(page, "Escape", " ")
    expect_viewport(page, frame=15)
    expect(page.locator("#category-dialog")).to_be_hidden()


def test_page_recovers_from_reloads_errors_and_cancellation(page, server, videos, tmp_path):
    server.run_in_process()
    page.goto(server.url)
    expect_viewport(page, frame=0)
    page.locator("#scrubber").fill("12")
    expect_viewport(page, frame=12)
    page.wait_for_url(re.compile("frame=12"))
    page.reload()
    expect_viewport(page, frame=12)

    (tmp_path / "no-weights").touch()
    page.mouse.click(*to_screen_point(page, LAMP))
    expect(page.locator("#errors")).to_contain_text("the weights are missing")
    press_keys(page, "ArrowLeft")
    expect(page.locator("#errors")).to_be_empty()
    expect(page.locator("#propagation-badge")).to_contain_text("the weights are missing")
    page.route("**/api/status*", lambda route: route.abort())
    expect(page.locator("#errors")).to_contain_text("does not answer")
    page.unroute_all()
    expect(page.locator("#errors")).to_be_empty()

    (tmp_path / "hold").touch()
    page.dblclick("#run", delay=60)
    expect(page.locator("#message")).to_contain_text(re.compile("Looking · about .* left"))
    page.click("#cancel")
    expect(page.locator("#message")).to_contain_text("Cancelled")
    expect(page.locator("#match")).to_have_text("Out of date")

    (videos / "one.mp4").rename(videos / "zed.mp4")
    expect(page.locator("#notices")).to_contain_text("one is now called zed")
    expect_viewport(page, video="zed", frame=11)
    page.click("text=Use them there")
    expect(page.locator("#notices")).to_be_empty()
    assert server.get_label_summaries() == {("zed", 12, 12, True, LAMP)}


def test_many_videos_in_small_windows(page, start_server, clips, tmp_path):
    (directory := tmp_path / "many").mkdir()
    for number in range(60):
        shutil.copy(clips / "one.mp4", directory / f"Überwachung_{'north-gate_' * 4}camera-{number}.mp4")
    requested_numbers = set()
    page.on("request", lambda request: requested_numbers.update(re.findall(r"camera-(\d+)", request.url)))
    page.goto(start_server(directory).url)
    for width, number in ((960, 58), (375, 59)):
        page.set_viewport_size({"width": width, "height": 720})
        page.fill("#filter", f"{number} uberwachung")
        press_keys(page, "Enter")
        expect(page.locator("#name")).to_contain_text(f"camera-{number}")
        page.fill("#filter", "")
        press_keys(page, "Enter", "ArrowUp")
        expect(page.locator("#name")).to_contain_text(f"camera-{number - 1}")
        expect(page.locator("#viewport")).to_be_in_viewport(ratio=0.99)
        row = page.locator("#rows [aria-current] span")
        expect(row).to_be_in_viewport(ratio=0.99)
        assert row.evaluate("(name) => name.scrollWidth <= name.clientWidth")
        assert page.evaluate("scrollY == 0 && document.documentElement.scrollWidth <= innerWidth")
    assert "57" in requested_numbers and "30" not in requested_numbers


def test_photos(page, start_server, tmp_path):
    (album := tmp_path / "album").mkdir()
    for name, frame in (("beach", 0), ("park", 5), ("shed", 12)):
        Image.fromarray(make_frames(0)[frame]).save(album / f"{name}.png")
    server = start_server(album, photos=True)
    page.goto(server.url)
    page.click("#rows >> text=park.png")
    expect(page.locator("#position")).to_have_text("2 of 3")
    before = np.asarray(Image.open(io.BytesIO(page.locator("#stage").screenshot())), int)
    page.mouse.move(*to_screen_point(page, get_ball_center(5)))
    page.mouse.wheel(0, -300)
    expect(page.locator("#viewport")).to_have_css("--zoom", re.compile(r"^2\."))
    assert np.abs(np.asarray(Image.open(io.BytesIO(page.locator("#stage").screenshot())), int) - before).mean() > 5
    page.mouse.click(*to_screen_point(page, get_ball_center(5)))
    expect_viewport(page, masks="preview")
    assert (
        server.get_label_summaries() == {("album", 1, 1, True, get_ball_center(5))}
        and "park.png" in (server.output_directory / "labels.csv").read_text()
    )
    server.run_in_process()
    expect(page.locator("#message")).to_have_text("Found object in 2 of 3 photos.")
    page.click("#tab-check")
    page.locator("#tiles .edit").last.click()
    expect_viewport(page, frame=0, masks="result")
    (album / "beach.png").rename(album / "shore.png")
    expect_viewport(page, frame=2)
    expect(page.locator("#name")).to_have_text("shore")
    search_text(page, "ball")
    page.locator("#hits .open").first.click()
    expect_viewport(page, frame=0)
    expect_category(page, "ball")
