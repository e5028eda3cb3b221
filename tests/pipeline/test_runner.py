import socket

import numpy as np
import pytest

import coseg_torch
from coseg_torch import InputError, evaluate
from coseg_torch.pipeline import windows
from coseg_torch.results import jaccard
from tests.fakes import NETWORKS


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_demo_fish_is_found(preset, demo_directory, require_weights, device):
    require_weights(*NETWORKS * (preset != "paper"))
    result = coseg_torch.discover(
        demo_directory / "videos", demo_directory / "labels.csv", preset=preset, flow="dis", device=device
    )
    score = evaluate(result, demo_directory / "truth").overall
    assert score.j > 0.8 and score.missed + score.false <= 3
    assert all(record.present == record.mask.any() == (record.probability >= 0.5) for record in result)


def test_best_preset_segments_the_fish(fish_video, require_weights):
    require_weights(*NETWORKS)
    result = coseg_torch.discover({"v": fish_video.pixels[:4]}, {"v": {1: True}}, preset="best", flow="dis")
    assert min(map(jaccard, (record.mask for record in result), fish_video.get_masks("fish"))) > 0.8


def test_same_seed_gives_the_same_result(run_discover, baseline, serialize_result):
    assert serialize_result(run_discover()) == serialize_result(baseline)


def test_labels_are_never_overruled(run_discover):
    result = run_discover(labels={"reef": {7: True, 9: False}, "open-water": {17: True}})
    assert result["reef"].at(7).present and not result["reef"].at(9).present and result["open-water"].at(17).present


def test_only_labeled_frames_have_probability_0_or_1(baseline):
    for record in baseline:
        labelled = record.frame in baseline.info.labels.get(record.video, {})
        assert record.probability in (0, 1) if labelled else 0.01 <= record.probability <= 0.99


def test_one_label_or_none_is_enough(run_discover, fish_video, require_weights):
    require_weights(*NETWORKS)
    result = run_discover(labels={"reef": {7: True, 16: False}}, preset="fast", training_masks=2)
    assert result["kelp"].present_frames >= 12 and result["open-water"].present_frames == 0
    assert "in common" in run_discover(labels=None, superpixel_count=150, context=False).info.summary
    alone = run_discover(fish_video.pixels, None, preset="fast", training_masks=1)
    assert "main object" in alone.info.summary
    assert np.mean([jaccard(r.mask, mask) for r, mask in zip(alone, fish_video.get_masks("fish"), strict=True)]) > 0.7


def test_every_keeps_source_frame_indices_and_labeled_frames(run_discover):
    result = run_discover(labels={"reef": {7: True}}, every=4)
    assert [record.frame for record in result["reef"]] == [0, 4, 7, 8, 12, 16]
    assert result["reef"].at(7).mask_path.name == "00007.png"


@pytest.mark.parametrize("every", [1, 2])
def test_windows_leave_no_seam(every, run_discover, fish_video, monkeypatch):
    order = [*range(12), *range(10, -1, -1), *range(1, 12)]

    def compute_jaccards():
        result = run_discover(fish_video.pixels[order], None, all_present=True, every=every)
        assert [record.frame for record in result] == list(range(0, len(order), every))
        return [jaccard(r.mask, fish_video.get_masks("fish")[order[r.frame]]) for r in result]

    whole = compute_jaccards()
    monkeypatch.setattr(windows, "MAX_WINDOW_FRAMES", 12)
    monkeypatch.setattr(windows, "WINDOW_OVERLAP", 4)
    windowed = compute_jaccards()
    assert np.mean(whole) > 0.8 and np.mean(windowed) > np.mean(whole) - 0.03 and min(windowed) > min(whole) - 0.1


def test_unreadable_file_is_skipped_and_named(run_discover, demo_directory, baseline, serialize_result, tmp_path):
    (tmp_path / "broken.mp4").write_bytes(b"not a video")
    result = run_discover([demo_directory / "videos", tmp_path / "broken.mp4"])
    assert [problem.path for problem in result.info.skipped] == [str(tmp_path / "broken.mp4")]
    assert serialize_result(result) == serialize_result(baseline)


def test_cached_weights_need_no_network(run_discover, fish_video, require_weights, monkeypatch):
    require_weights(*NETWORKS)
    attempts = []
    monkeypatch.setattr(socket.socket, "connect", lambda _, address: attempts.append(address))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address, **_: attempts.append(address))
    assert len(run_discover({"v": fish_video.pixels[:2]}, {"v": {0: True}}, preset="fast")) == 2 and not attempts


def test_missing_weights_raise_an_error_with_advice(run_discover, tmp_path):
    with pytest.raises(InputError, match=r"--weights DIR.*--preset paper --flow dis"):
        run_discover(preset="default", weights=tmp_path, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
