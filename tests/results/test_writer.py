import csv
import errno
import itertools
import json
import os
import pickle
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from coseg_torch.errors import InputError
from coseg_torch.media import Frame, SkippedFile, find_sources
from coseg_torch.results import Result, ResultWriter, RunInfo, VideoResult, files

OLD, NEW = {"a": "110", "gone/b": "1"}, {"a": "01", "a/c": "1"}


def read_visible_files(directory):
    """Map every file outside .coseg to its content."""
    paths = (path for path in directory.rglob("*") if path.is_file() and ".coseg" not in path.parts)
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def test_files_match_documented_format(tmp_path, builder):
    builder.write_clips(tmp_path, {"clip": "10"})
    assert (tmp_path / "frames.csv").read_text().splitlines() == [
        "video,frame,time,present,probability,area,x,y,width,height,mask",
        "clip,0,,1,0.9000,128,0,8,16,8,masks/clip/00000.png",
        "clip,1,,0,0.1000,0,0,0,0,0,empty-masks/48x32.png",
    ]
    for name, mask in zip(["masks/clip/00000.png", "empty-masks/48x32.png"], builder.make_clip("10")[1], strict=True):
        path = tmp_path / name
        assert path.read_bytes()[24:26] == bytes([8, 3])  # 8 bits, palette
        assert np.array_equal(np.array(Image.open(path)), mask)


def test_result_reloads_and_copies(tmp_path, builder):
    info = RunInfo("run", "Why.", {"seed": 1}, {"a": {2: False}}, {"flow": 0.5}, [SkippedFile("x.mp4", "empty")])
    builder.write_clips(tmp_path / "out", OLD, info=info, cuts=[2])
    result = Result.load(tmp_path / "out")
    assert result.info == info
    assert [(r.video, r.frame, r.present) for r in result] == [("a", 0, 1), ("a", 1, 1), ("a", 2, 0), ("gone/b", 0, 1)]
    assert (len(result), len(result["a"]), result["a"].cuts, result["a"].size) == (4, 3, (2,), (48, 32))
    assert result[-1] == result["gone/b"][0]
    assert np.array_equal(result[1].mask, builder.make_clip("110")[1][1])
    assert list(result.save(tmp_path / "copy")) == list(result)
    assert read_visible_files(tmp_path / "copy") == read_visible_files(tmp_path / "out")


def test_replaced_result_raises_on_mask_access(tmp_path, builder):
    record = builder.write_clips(tmp_path, OLD)[0]
    builder.write_clips(tmp_path, NEW, "other")
    with pytest.raises(InputError, match="replaced"):
        _ = record.mask


def test_rerun_removes_only_stale_masks(tmp_path, builder):
    out = tmp_path / "out"
    builder.write_clips(out, OLD | {"empty/d": "1"})
    user_files = {"notes.txt": b"1", "masks/a/00009.png": b"2", "masks/gone/b/00000.png": b"a mask that I corrected"}
    user_files["masks/a/keep.png"] = (out / "masks/a/00000.png").read_bytes()
    for name, data in user_files.items():
        (out / name).write_bytes(data)
    builder.write_clips(out, NEW, "other")
    builder.write_clips(tmp_path / "clean", NEW, "other")
    assert read_visible_files(out) | {"run.json": b""} == read_visible_files(tmp_path / "clean") | user_files | {
        "run.json": b""
    }
    assert not (out / "masks/empty").exists()


@pytest.mark.parametrize("name", ["frames.csv", "report.html", "run.json", "model.safetensors", "masks"])
def test_untracked_file_raises_before_writing(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match=f"{name}: not written by coseg"), ResultWriter(tmp_path, "s"):
        pytest.fail("entered")
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_edited_table_is_backed_up(tmp_path, builder):
    builder.write_clips(tmp_path, OLD)
    (tmp_path / "frames.csv").write_text(edited := "video;frame;my notes\na;0;blurred\n")
    for _ in range(2):
        assert len(builder.write_clips(tmp_path, NEW, "other")) == 3
    assert {path.name: path.read_text() for path in tmp_path.glob("*backup*")} == {"frames-backup-1.csv": edited}


def test_untracked_mask_raises_when_frame_is_added(tmp_path):
    (tmp_path / "masks/a").mkdir(parents=True)
    Image.new("L", (2, 2)).save(tmp_path / "masks/a/7.png")
    with ResultWriter(tmp_path, "s") as writer, pytest.raises(InputError, match=r"7\.png: not written by coseg"):
        writer.create_video_writer("a").add_absent_frame(7, None, "7", (2, 2), 0)


def test_objects_table_lists_areas_and_boxes(tmp_path, builder):
    result = builder.write_shapes(tmp_path, ["cat", "=bird"])
    assert (tmp_path / "objects.csv").read_text().splitlines()[:3] == [
        "video,frame,value,category,track,score,area,x,y,width,height",
        "a,0,1,cat,1,0.9000,192,2,2,16,12",
        "a,0,2,'=bird,2,0.8000,160,30,20,16,10",
    ]
    record = result[0]
    assert (record.area, record.box, record.score, record.mask.dtype) == (352, (2, 2, 44, 28), 0.8, bool)
    assert np.array_equal(np.array(Image.open(record.mask_path)), record.values)
    assert record.mask_of("=bird").sum() == record.mask_of(record.objects[1]).sum() == 160
    assert [(a.frame, b.frame) for a, b in result["a"].spans("cat")] == [(0, 2)]


def test_absent_frames_have_no_files(tmp_path):
    sources, _ = find_sources({"v": np.zeros((1, 16, 16, 3), np.uint8)})

    def write_result(present):
        with ResultWriter(tmp_path, str(present)) as writer:
            video = writer.create_video_writer("v")
            for index in range(300):
                frame = Frame(index, index / 25, f"{index:05}", (8, 6), np.zeros((6, 8, 3), np.uint8))
                if index == present:
                    video.add_frame(frame, np.ones((6, 8), bool), 0.9)
                else:
                    video.add_absent_frame(index, frame.time, frame.stem, frame.size, 0.1, examined=index == 7)
                    if index == 7:
                        video.add_thumbnail(frame)
            video.finish_video()
            result = writer.commit(sources, RunInfo("run", ""))
        assert [record.mask.sum() for record in result] == [48 * (index == present) for index in range(300)]
        assert [record.frame for record in result if record.examined] == sorted([7, present])
        return sorted(path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.png"))

    assert write_result(3) == ["empty-masks/8x6.png", "masks/v/00003.png"]
    assert write_result(280) == ["empty-masks/8x6.png", "masks/v/00280.png"]
    assert (tmp_path / "report.html").read_text().count("<img") == 2


@pytest.mark.parametrize("is_tracked", [True, False])
def test_run_without_model_keeps_existing_model(tmp_path, builder, is_tracked):
    builder.write_clips(tmp_path, OLD) if is_tracked else (tmp_path / "model.safetensors").write_text("s")
    pixels, masks = builder.make_clip("1")
    sources, _ = find_sources({"new": pixels})
    with ResultWriter(tmp_path, "other", saves_model=False) as writer:
        builder.stage_video(writer, sources[0], masks)
        result = writer.commit(sources, RunInfo("apply", ""))
    assert (tmp_path / "model.safetensors").read_text() == "s"
    assert (result.model_path is not None) == is_tracked


@pytest.mark.parametrize(("video", "stem"), [("../up", "0"), ("/abs", "0"), ("", "0"), ("a/.", "0"), ("a", "../../0")])
def test_names_cannot_escape_output_directory(tmp_path, video, stem):
    frame = Frame(0, None, stem, (2, 2), np.zeros((2, 2, 3), np.uint8))
    with ResultWriter(tmp_path, "s") as writer, pytest.raises(InputError, match="below masks"):
        writer.create_video_writer(video).add_frame(frame, np.ones((2, 2), bool), 1)


def test_symlinked_mask_directory_raises(tmp_path, builder):
    (tmp_path / "out/masks").mkdir(parents=True)
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "out/masks/a").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(InputError, match="not written by coseg"):
        builder.write_clips(tmp_path / "out", OLD)
    assert not list((tmp_path / "elsewhere").iterdir())


def test_names_are_escaped_for_spreadsheets(tmp_path, builder):
    names = ["=1+1", "-x", 'a,"b"', "видео 100%", "'=quoted"]
    result = builder.write_clips(tmp_path, dict.fromkeys(names, "1"))
    assert (tmp_path / "frames.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    with (tmp_path / "frames.csv").open(newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [row["video"] for row in rows] == ["'=1+1", "'-x", *names[2:]]
    assert [row["mask"] for row in rows] == [f"masks/{name}/00000.png" for name in names]
    assert [record.video for record in result] == names


def test_newer_or_damaged_result_raises(tmp_path, builder):
    builder.write_clips(tmp_path, OLD)
    table, run = tmp_path / "coseg-index.jsonl", tmp_path / "run.json"
    table.write_text("".join(table.read_text().splitlines(keepends=True)[:-1]))
    with pytest.raises(InputError, match=r"index\.jsonl: cannot be read"):
        list(Result.load(tmp_path))
    assert len(list(builder.write_clips(tmp_path, OLD))) == 4
    run.write_text(json.dumps(json.loads(run.read_text()) | {"version": 4}))
    for action in (lambda: Result.load(tmp_path), lambda: builder.write_clips(tmp_path, NEW)):
        with pytest.raises(InputError, match="version 4 is newer"):
            action()


def test_locked_directory_raises(tmp_path, builder):
    with ResultWriter(tmp_path, "s"), pytest.raises(InputError, match="another coseg run"):
        builder.write_clips(tmp_path, OLD)
    assert len(builder.write_clips(tmp_path, OLD)) == 4


def test_finished_videos_resume_only_with_same_signature(tmp_path, builder):
    pixels, masks = builder.make_clip("101")
    sources, _ = find_sources({"done": pixels, "half": pixels})
    with ResultWriter(tmp_path, "s") as writer:
        builder.stage_video(writer, sources[0], masks)
        pickle.loads(pickle.dumps(writer.create_video_writer("half"))).add_frame(
            next(sources[1].iter_frames()), masks[0], 0.5
        )
    with ResultWriter(tmp_path, "s") as writer:
        assert [writer.create_video_writer(name).finished for name in ("done", "half")] == [True, False]
    with ResultWriter(tmp_path, "changed") as writer:
        assert not writer.create_video_writer("done").finished
        builder.stage_video(writer, sources[1], masks)
        assert list(writer.commit(sources, RunInfo("run", "")).videos) == ["half"]


def test_full_disk_keeps_previous_result(tmp_path, builder, monkeypatch):
    builder.write_clips(tmp_path, OLD)
    before = read_visible_files(tmp_path)

    def raise_disk_full(mask):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(files, "encode_mask", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        builder.write_clips(tmp_path, NEW, "other")
    assert read_visible_files(tmp_path) == before


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_crash_at_any_file_operation_leaves_complete_result(tmp_path, builder):
    old = builder.write_clips(tmp_path / "old", OLD)
    complete_states = [
        read_visible_files(old.directory),
        read_visible_files(builder.write_clips(tmp_path / "new", NEW, "other").directory),
    ]
    outcomes = []
    for step in itertools.count():
        out = old.save(tmp_path / str(step)).directory
        if not (child := os.fork()):
            countdown = itertools.count(step, -1)

            def exit_at_step(event, arguments, countdown=countdown):
                writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
                if (writes or event in {"os.rename", "os.remove", "os.rmdir", "os.mkdir"}) and not next(countdown):
                    os._exit(9)

            try:
                sys.addaudithook(exit_at_step)
                builder.write_clips(out, NEW, "other")
                os._exit(0)
            finally:
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, 9)
        assert read_visible_files(out) in complete_states or not (out / "run.json").exists()
        if step % 2:  # readers and writers both recover
            Result.load(out)
        else:
            with ResultWriter(out, "other"):
                pass
        outcomes.append([read_visible_files(out) == files for files in complete_states].index(True))
        assert read_visible_files(builder.write_clips(out, NEW, "other").directory) == complete_states[1]
        if status == 0:
            break
    assert outcomes == sorted(outcomes) and outcomes.count(0) > 10 and outcomes.count(1) > 10


def test_keyboard_interrupt_during_publication_still_publishes(tmp_path, builder, monkeypatch):
    builder.write_clips(tmp_path, OLD)
    replace, calls = Path.replace, itertools.count()

    def interrupt_replace(path, target):
        if next(calls) == 2:
            raise KeyboardInterrupt
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", interrupt_replace)
    with pytest.raises(KeyboardInterrupt):
        builder.write_clips(tmp_path, NEW, "other")
    assert [video["name"] for video in files.read_run_file(tmp_path)["videos"]] == list(NEW)


def test_memory_is_independent_of_frame_count(tmp_path, monkeypatch):
    monkeypatch.setattr(VideoResult, "_rows", property(lambda _: pytest.fail("every row was loaded")))
    pixels, mask, held = np.zeros((8, 8, 3), np.uint8), np.zeros((8, 8), bool), []
    sources, _ = find_sources({"v": np.zeros((1, 16, 16, 3), np.uint8)})
    with ResultWriter(tmp_path, "s") as writer:
        video = writer.create_video_writer("v")
        tracemalloc.start()
        for index in range(1024):
            video.add_frame(Frame(index, None, str(index), (8, 8), pixels), mask, index / 1024)
            if index in (127, 1023):
                held.append(len(tracemalloc.take_snapshot().traces))
        tracemalloc.stop()
        video.finish_video()
        assert sum(1 for _ in writer.commit(sources, RunInfo("run", ""))) == 1024
    assert held[1] < held[0] + 700  # less than one allocation a frame


def test_more_than_255_objects_raise(tmp_path):
    frame = Frame(4, None, "4", (16, 16), np.zeros((16, 16, 3), np.uint8))
    with ResultWriter(tmp_path, "s") as writer, pytest.raises(InputError, match="a, frame 4: has more than 255"):
        writer.create_video_writer("a").add_frame(frame, np.arange(1, 257).reshape(16, 16), 0.9)


def test_rerun_over_damaged_index_removes_masks_of_absent_frames(tmp_path, builder):
    builder.write_clips(tmp_path, {"a": "11"})
    (tmp_path / "coseg-index.jsonl").write_text("")
    result = builder.write_clips(tmp_path, {"a": "10"}, "other")
    assert [record.present for record in result] == [True, False] and not result[1].correction_path.exists()


def test_torch_is_not_imported():
    code = "import sys, coseg_torch.results; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
