import cv2
import numpy as np
import pytest

from coseg_torch.results import jaccard
from tests.fakes import NETWORKS

NOISE = np.random.default_rng(0).integers(0, 256, (6, 200, 200, 3), np.uint8)
DEGENERATE_VIDEOS = {
    "one frame": NOISE[:1, :48, :64],
    "16×16": NOISE[:, :16, :16],
    "12×200": NOISE[:, :, :12],
    "200×12": NOISE[:, :12],
    "black": 0 * NOISE,
    "noise": NOISE,
    "frozen": NOISE[:1].repeat(6, 0),
}


@pytest.fixture(params=["paper", "fast"])
def preset(request, require_weights):
    require_weights(*NETWORKS * (request.param == "fast"))
    return request.param


@pytest.fixture(scope="module")
def fish(fish_video):
    return fish_video.pixels, fish_video.get_masks("fish")


@pytest.mark.parametrize("mode", [{}, {"all_present": True}, {"labels": {"odd": {0: True}}}], ids=str)
@pytest.mark.parametrize("name", DEGENERATE_VIDEOS)
def test_video_without_an_object_runs(name, mode, run_discover):
    result = run_discover({"odd": DEGENERATE_VIDEOS[name]}, **{"labels": None} | mode, superpixel_count=200)
    assert [record.mask.shape for record in result] == [frame.shape[:2] for frame in DEGENERATE_VIDEOS[name]]
    assert all(record.present == record.mask.any() for record in result)
    assert result[0].present or "labels" not in mode


def test_blank_frames_are_absent(run_discover, preset):
    assert not any(record.present for record in run_discover(DEGENERATE_VIDEOS["black"], None, preset=preset))


def test_degenerate_videos_stay_empty_beside_a_valid_one(run_discover, fish, require_weights):
    require_weights(*NETWORKS)
    result = run_discover({"fish": fish[0]} | DEGENERATE_VIDEOS, {"fish": {3: True}}, preset="fast")
    assert {name: video.present_frames for name, video in result.videos.items() if video.present_frames} == {"fish": 12}


def add_letterbox(frames, masks):
    return np.pad(frames, ((0, 0), (40, 40), (0, 0), (0, 0))), np.pad(masks, ((0, 0), (40, 40), (0, 0)))


def add_watermark(frames, masks):
    return np.stack([cv2.putText(f.copy(), "TV5", (8, 28), 0, 0.9, (255, 255, 255), 3) for f in frames]), masks


def add_subtitles(frames, masks):
    lines = ["Look at this one", "It is quite rare", "and very shy"]
    written = [cv2.putText(f.copy(), lines[t // 4], (50, 136), 0, 0.6, (255, 255, 0), 2) for t, f in enumerate(frames)]
    return np.stack(written), masks


def add_fade(frames, masks):
    return (frames * np.linspace(0.4, 1.4, len(frames)).clip(max=1)[:, None, None, None]).astype(np.uint8), masks


def repeat_first_frame(frames, masks):
    return frames[:1].repeat(6, 0), masks[:1].repeat(6, 0)


def keep_first_frame(frames, masks):
    return frames[:1], masks[:1]


@pytest.mark.parametrize(
    "edit", [add_letterbox, add_watermark, add_subtitles, add_fade, repeat_first_frame, keep_first_frame]
)
def test_overlay_or_edit_does_not_become_the_object(edit, fish, run_discover, preset):
    frames, masks = edit(*fish)
    result = run_discover(frames, None, preset=preset)
    assert np.mean([jaccard(record.mask, mask) for record, mask in zip(result, masks, strict=True)]) > 0.8


@pytest.mark.parametrize("pad", [((150, 150), (0, 0)), ((0, 0), (60, 60)), ((20, 20), (30, 30))], ids=str)
def test_letterbox_does_not_change_masks(pad, fish, run_discover):
    plain, padded = (
        run_discover({"fish": np.pad(fish[0], ((0, 0), *p, (0, 0)))}, {"fish": {3: True}}) for p in (((0, 0),) * 2, pad)
    )
    assert min(jaccard(np.pad(a.mask, pad), b.mask) for a, b in zip(plain, padded, strict=True)) > 0.9
