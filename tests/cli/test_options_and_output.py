"""The requests that the commands build and the summaries that they print, with a stub pipeline."""

import errno
import shlex

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import SafetensorError

from coseg_torch.media import write_video
from coseg_torch.results import Detection, Question, ResultWriter, RunInfo


@pytest.fixture
def make_videos(tmp_path):
    def write_videos(count):
        (tmp_path / "in").mkdir()
        for video_index in range(count):
            write_video(tmp_path / f"in/my clip {video_index}.mp4", np.zeros((4, 32, 48, 3), np.uint8), 10)
        return tmp_path / "in"

    return write_videos


@pytest.fixture
def requests(monkeypatch):
    """Stub the pipeline: video N has category 1 in its first N frames, and any second category in frame 0."""
    received = []

    def run_stub_pipeline(request, out, context, progress):
        received.append(request)
        names = request.categories
        with ResultWriter(out, str(len(received)), saves_model=False) as writer:
            for video_index, source in enumerate(request.sources):
                video = writer.create_video_writer(source.name)
                for frame in source.iter_frames():
                    values = np.zeros(frame.size[::-1], np.uint8)
                    values[:8, :8], values[16:24, 16:24] = (
                        frame.index < video_index,
                        2 * (len(names) > 1 and not frame.index),
                    )
                    detections = [
                        Detection(int(value), names[value - 1], int(value), 0.9) for value in np.unique(values)[1:]
                    ]
                    video.add_frame(frame, values, 0.9 if detections else 0.1, detections)
                video.finish_video()
            question = Question(names[0], request.sources[0].name, 1, "Two things fit.")
            info = RunInfo(
                request.command, "Summary.", categories=names, instances=request.instances, questions=[question]
            )
            info.settings["find"] = request.queries
            info.record_labels(request.labels)
            return writer.commit(request.sources, info)

    monkeypatch.setattr("coseg_torch.pipeline.runner.run_pipeline", run_stub_pipeline)
    return received


def test_summary_lists_videos_and_a_valid_click_option(run_cli, requests, make_videos, tmp_path):
    command = ["run", make_videos(3), "--out", tmp_path / "out", "--present", "cat=my clip 1:0", "--instances"]
    command += ["--not-box", "big dog=my clip 2:1-2:1,2,3,4"]
    status, output, _ = run_cli(*command)
    assert status == 0 and requests[0].instances
    assert "Found cat in 3 of 12 frames.\n  my clip 0  0 of 4\n  my clip 1  1 of 4\n  my clip 2  2 of 4\n" in output
    assert "Found big dog in 3 of 12 frames." in output and "Two things fit." in output

    hint = shlex.split(output[output.index("coseg run") :].splitlines()[0])
    assert hint[-2:] == ["--click", "cat=my clip 0:1:0,0"] and run_cli(*hint[1:])[0] == 0 and requests[1].instances
    assert [
        (label.category, label.video, label.frames, label.present, label.click or label.box)
        for label in requests[1].labels
    ] == [
        ("cat", "my clip 1", range(1), True, None),
        ("cat", "my clip 0", range(1, 2), True, (0, 0)),
        ("big dog", "my clip 2", range(1, 3), False, (1, 2, 3, 4)),
    ]


def test_add_extends_labels_and_queries_and_new_labels_win(run_cli, requests, make_videos, tmp_path):
    command = "run", make_videos(2), "--out", tmp_path / "out"
    run_cli(*command, "--find", "Cat=a black cat", "--absent", "my clip 1:all", "--present", "my clip 0:0")
    assert run_cli(*command, "--add", "--present", "cat=my clip 1:1")[0] == 0
    assert requests[1].queries == {"Cat": "a black cat"}
    assert {(label.category, label.video[-1], label.frames, label.present) for label in requests[1].labels} == {
        ("Cat", "0", range(1), True),
        ("Cat", "1", range(1), False),
        ("Cat", "1", range(1, 2), True),
        ("Cat", "1", range(2, 4), False),
    }
    (tmp_path / "out/labels.csv").write_text("video,frame,present,category\nmy clip 0,3,0,Cat\n")
    run_cli(*command, "--add")
    assert len(requests[2].labels) == 5 and not requests[2].dropped_labels


def test_summary_tallies_many_videos_by_presence(run_cli, requests, make_videos, tmp_path):
    output = run_cli("run", make_videos(9), "--out", tmp_path / "out")[1]
    assert "Found it in 26 of 36 frames.\n  Of 9 videos, 5 show it throughout, 3 in part and 1 not at all." in output


def test_photos_accepts_labels_and_external_templates(run_cli, requests, tmp_path):
    (tmp_path / "party").mkdir()
    for name in ("party/a.jpg", "party/b.jpg", "other.jpg", "mask.png"):
        Image.fromarray(np.tri(32, dtype=np.uint8) * 255).save(tmp_path / name)
    labels = "--absent", "cat=a.jpg", "--template", tmp_path / "other.jpg", tmp_path / "mask.png"
    status, output, _ = run_cli("photos", tmp_path / "party", *labels, "--out", tmp_path / "out")
    assert status == 0 and "0 of 2 photos" in output and "--click cat=party:b.jpg:0,0" in output
    (request,) = requests
    assert [(label.video, label.category, label.present) for label in request.labels] == [
        ("party", "cat", False),
        (request.template_sources[0].name, "cat", True),
    ]


def test_edited_mask_is_a_label_of_the_next_run(run_cli, requests, make_videos, tmp_path):
    command = "run", make_videos(2), "--absent", "cat=my clip 0:all", "--out", tmp_path / "out"
    run_cli(*command)
    (tmp_path / "out/masks/my clip 0").mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.tri(32, 48, dtype=np.uint8) * 255).save(tmp_path / "out/masks/my clip 0/00002.png")
    assert run_cli(*command)[0] == 0
    first, last, correction = requests[1].labels
    assert (first.frames, last.frames, correction.frames, correction.category) == (
        range(2),
        range(3, 4),
        range(2, 3),
        "cat",
    )
    assert np.array_equal(correction.read_mask() > 0, np.tri(32, 48))


@pytest.mark.parametrize(
    ("export_arguments", "instances"),
    [
        (["coco", "--all-frames"], []),
        (["coco", "--polygons", "--all-frames"], []),
        (["cvat"], []),
        ([], []),
        ([], ["--instances"]),
    ],
)
def test_exports_and_output_directories_load_as_labels(
    run_cli, requests, make_videos, tmp_path, export_arguments, instances
):
    inputs, label_path = make_videos(2), tmp_path / ("set" if export_arguments else "out")
    run_cli(
        "run",
        inputs,
        "--present",
        "cat=my clip 1:0",
        "--present",
        "dog=my clip 1:0",
        "--out",
        tmp_path / "out",
        *instances,
    )
    assert (
        not export_arguments
        or run_cli("export", tmp_path / "out", "--format", *export_arguments, "--out", label_path)[0] == 0
    )
    assert run_cli("run", inputs, "--labels", label_path, "--out", tmp_path / "again")[0] == 0
    labels = requests[1].labels
    areas = {
        (label.video, label.frames[0], label.category): (label.read_mask() > 0).sum()
        for label in labels
        if label.present
    }
    assert areas == {("my clip 0", 0, "dog"): 64, ("my clip 1", 0, "dog"): 64, ("my clip 1", 0, "cat"): 64}
    assert len(labels) == 16


@pytest.mark.parametrize(
    ("error", "expected_message"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), "{}: no space left on device; free disk space"),
        (SafetensorError("I/O error: No space left on device (os error 28)"), "{}: no space left on device"),
        (OSError(errno.EROFS, "Read-only file system", "/disk/cache"), "/disk/cache: read-only file system"),
        (torch.OutOfMemoryError("CUDA out of memory.\nTried to allocate 2 GiB"), "the GPU is out of memory"),
        (MemoryError(), "out of memory"),
    ],
)
def test_system_error_prints_one_line(run_cli, make_videos, monkeypatch, tmp_path, error, expected_message):
    def raise_error(*_):
        raise error

    monkeypatch.setattr("coseg_torch.pipeline.runner.run_pipeline", raise_error)
    status, _, text = run_cli("run", make_videos(1), "--out", tmp_path / "out")
    assert status == 1 and text.count("\n") == 1
    assert expected_message.format(tmp_path / "out") in text and "the same command resumes" in text
