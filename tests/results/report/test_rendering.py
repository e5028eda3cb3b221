import html
import re

import numpy as np

from coseg_torch.annotations import Label
from coseg_torch.media import Frame, SkippedFile, find_sources
from coseg_torch.results import Detection, Question, ResultWriter, RunInfo, mark_outdated


def test_report_shows_extreme_frames_and_escapes_names(tmp_path, builder):
    name = '<img src=x onerror="alert(1)">{{7*7}}'
    probabilities = [0.9] * 100
    probabilities[37], probabilities[71] = 0.99, 0.51
    info = RunInfo("run", "<script>", skipped=[SkippedFile("<b>.mp4", "the file is empty")])
    result = builder.write_clips(tmp_path, {name: "1" * 100}, info=info, probabilities=probabilities)
    page = (tmp_path / "report.html").read_text()
    assert not re.search("<script|<img src=x|<b>.mp4|https?:", page)
    assert all(text in html.unescape(page) for text in (name, "<b>.mp4", "the file is empty", "100 of 100 frames"))
    assert re.findall(r"(Most|Least) certain.*?<figcaption>(\d+)", page, re.S) == [
        ("Most", "00037"),
        ("Least", "00071"),
    ]
    assert html.unescape(re.search('srcdoc="([^"]*)"', result._repr_html_())[1]).replace("about:srcdoc", "") == page


def test_report_of_100_noise_videos_is_under_10_mb(tmp_path):
    noise = np.random.default_rng(0).integers(0, 2, (320, 320, 3), np.uint8) * 255
    sources, _ = find_sources({str(number): noise[None, :16, :16] for number in range(100)})
    with ResultWriter(tmp_path, "s") as writer:
        for source in sources:
            video = writer.create_video_writer(source.name)
            for index in range(2):
                video.add_frame(Frame(index, None, str(index), (320, 320), noise), np.eye(320, dtype=bool), 0.9)
            video.finish_video()
        writer.commit(sources, RunInfo("run", ""))
    page = (tmp_path / "report.html").read_bytes()
    assert page.count(b"data:image/jpeg") == 200 and len(page) < 10**7


def test_report_lists_matched_videos_and_spans_first(tmp_path):
    pixels = np.zeros((16, 16, 3), np.uint8)
    sources, _ = find_sources({"none": pixels[None], "zoo": pixels[None] + 1})
    with ResultWriter(tmp_path, "s") as writer:
        for source in sources:
            video = writer.create_video_writer(source.name)
            for index in range(0, 200, 10):
                shown = source.name == "zoo" and (20 <= index <= 50 or index == 190)
                frame, objects = (
                    Frame(index, index * 20.0, str(index), (16, 16), pixels),
                    [Detection(2, "<cat>", 2, index / 200)],
                )
                video.add_frame(frame, np.full((16, 16), 2 * shown, np.uint8), 0.99 if shown else 0.01, objects)
            video.finish_video()
        info = RunInfo("run", "", categories=["dog", "<cat>"], questions=[Question("dog", "zoo", 7, "Which <b>?")])
        writer.commit(sources, info.record_labels([Label("none", range(200), False, "dog")]))
    page = (tmp_path / "report.html").read_text()
    text = " ".join(html.unescape(re.sub("<[^>]*>", " ", page.partition("<body>")[2])).split())
    assert text.startswith("Found in 1 of 2 videos, 5 of 40 frames dog in 0 frames, <cat> in 5 frames")
    assert "Which <b>? Click on the dog in zoo, frame 7." in text
    assert "zoo 5 of 20 frames <cat> 6:40.0–16:40.0 frames 20–50 1:03:20.0 frame 190 In a" in text
    assert re.findall(r"(?:Most|Least) certain (\d+)", text)[:2] == ["190", "20"]


def read_thumbnail_groups(directory):
    page = (directory / "report.html").read_text()
    groups = re.findall(r"<h3>(Most|Least) certain(.*?)</div>", page, re.S)
    return {title: [int(stem) for stem in re.findall(r"<figcaption>(\d+)", body)] for title, body in groups}


def test_only_confident_detections_are_most_certain(tmp_path, builder):
    builder.write_clips(tmp_path, {"a": "111100"}, probabilities=[0.55, 0.95, 0.6, 0.52, 0.01, 0.02])
    assert read_thumbnail_groups(tmp_path) == {"Most": [1], "Least": [3, 0, 2, 5, 4]}


def test_report_omits_rejected_masks_before_and_after_rerun(tmp_path, builder):
    labels = [Label("a", 1, False, mask=builder.make_values(1))]
    mark_outdated(builder.write_shapes(tmp_path), ["labels"], labels, {"object": "<cat>"})
    page = (tmp_path / "report.html").read_text()
    [hidden_id] = re.findall(r"<style>#([\w-]+)\{display:none", page)
    assert re.search(f'<figure id="{hidden_id}">\\s*<img alt="00001 ', page)
    assert "Masks rejected since the run: 1" in page and "object is now &lt;cat&gt;" in page
    builder.write_shapes(tmp_path, labels=labels)
    assert sorted(frame for frames in read_thumbnail_groups(tmp_path).values() for frame in frames) == [0, 2, 3]
    assert "4 frames, 1 rejected" in (tmp_path / "report.html").read_text() and not list(tmp_path.glob("*backup*"))
