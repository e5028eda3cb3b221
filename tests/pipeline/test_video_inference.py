"""The keyframe path on unusual inputs and options, with a fake predictor and no weights."""

import cv2
import numpy as np
import pytest

from coseg_torch import Label, cosegment_photos, discover
from coseg_torch.pipeline import windows
from coseg_torch.results import jaccard
from tests.fakes import BLUE, RED, install_fake_predictor, make_disc, render_shapes

OPTIONS = {"preset": "paper", "mask_interval": 0.3, "superpixel_count": 300, "device": "cpu", "progress": False}
VIDEO_OPTIONS = OPTIONS | {"descriptors": "colour", "context": False}
DISCS = np.stack([make_disc(80 + 3 * t, 70, 30) for t in range(10)])
OTHERS = np.stack([make_disc(240 - 3 * t, 170, 36) for t in range(10)])
FRAMES = np.stack([render_shapes((disc, RED), (other, BLUE)) for disc, other in zip(DISCS, OTHERS, strict=True)])


@pytest.fixture(autouse=True)
def use_fake_predictor(monkeypatch):
    install_fake_predictor(monkeypatch)


def run_video(frames, *labels, **options):
    return discover({"v": frames}, list(labels), **VIDEO_OPTIONS | options)


@pytest.mark.parametrize("every", [1, 3])
def test_click_selects_its_object_in_every_analyzed_frame(every):
    result = run_video(FRAMES, Label("v", 4, click=(92, 70)), every=every)
    assert [record.frame for record in result] == sorted({*range(0, 10, every), 4})
    assert min(jaccard(record.mask, DISCS[record.frame]) for record in result) > 0.85


def test_prompts_and_masks_are_in_pixels_of_the_letterboxed_frame():
    padding = (0, 0), (60, 60), (0, 0)
    result = run_video(np.pad(FRAMES, (*padding, (0, 0))), Label("v", 0, box=(48, 30, 66, 134)))
    assert min(map(jaccard, (record.mask for record in result), np.pad(DISCS, padding))) > 0.85


def test_masks_of_frames_above_the_working_size_have_the_full_size():
    frames = np.stack([cv2.resize(frame, (2880, 2160), interpolation=cv2.INTER_NEAREST) for frame in FRAMES[:3]])
    result = run_video(frames, Label("v", 0, click=(720, 630)))
    assert min(jaccard(record.mask[4::9, 4::9], DISCS[record.frame]) for record in result) > 0.85


def test_categories_are_segmented_in_their_own_frames():
    frames = np.concatenate([FRAMES[:6], [render_shapes((other, BLUE)) for other in OTHERS[6:]]])
    labels = [Label("v", 0, category="red", click=(80, 70)), Label("v", "6-9", False, category="red")]
    for record in run_video(frames, *labels, Label("v", 8, category="blue", click=(216, 170))):
        assert jaccard(record.mask_of("red"), DISCS[record.frame] & (record.frame < 6)) > 0.85
        assert jaccard(record.mask_of("blue"), OTHERS[record.frame]) > 0.85


def test_tiny_clicked_object_far_from_a_large_one_is_kept():
    tiny = make_disc(300, 220, 3)
    frames = np.stack([render_shapes((disc, RED), (tiny, BLUE)) for disc in DISCS[:4]])
    assert run_video(frames, Label("v", 1, click=(83, 70)), Label("v", 1, click=(300, 220)))[1].mask[220, 300]


@pytest.mark.parametrize("label", [Label("v", 0), Label("v", 0, click=(5, 5)), Label("v", 0, box=(2, 2, 6, 6))])
@pytest.mark.parametrize("shape", [(1, 48, 64), (4, 16, 16), (4, 12, 200)], ids=str)
def test_label_on_a_degenerate_video_gets_a_mask(shape, label):
    result = run_video(np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8), label, instances=True)
    assert result[0].present and [record.mask.shape for record in result] == [shape[1:]] * shape[0]


def test_frame_labeled_present_gets_a_mask_without_any_object():
    empty = np.stack([render_shapes((other, BLUE)) for other in OTHERS])
    labels = [Label("v", 0, mask=DISCS[0]), Label("empty", range(10))]
    assert discover({"v": FRAMES, "empty": empty}, labels, **VIDEO_OPTIONS)["empty"].present_frames == 10


def test_photo_labeled_present_gets_a_mask_without_any_object():
    photos = [*FRAMES[::5], render_shapes((OTHERS[0], BLUE)), np.zeros_like(FRAMES[0])]
    labels = [Label("photos", 0, mask=DISCS[0]), Label("photos", 2), Label("photos", 3)]
    assert all(record.present for record in cosegment_photos(photos, labels=labels, **OPTIONS))


def test_tracks_persist_across_windows_with_different_regions_of_interest(monkeypatch):
    monkeypatch.setattr(windows, "MAX_WINDOW_FRAMES", 12)
    monkeypatch.setattr(windows, "WINDOW_OVERLAP", 4)
    discs = np.array([[make_disc(x + 6 * t, 120, 20) for x in (40, 95)] for t in range(24)])
    frames = np.stack([render_shapes((pair.any(0), RED)) for pair in discs])
    result = run_video(frames, Label("v", 0, mask=discs[0, 0] + 2 * discs[0, 1].astype(np.uint8)), instances=True)
    values = [[int(np.median(record.values[disc])) for disc in discs[record.frame]] for record in result]
    assert sorted(values[0]) == [1, 2] and values == [values[0]] * 24
