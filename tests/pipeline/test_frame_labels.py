"""Labels that conflict with each other, or that later stages could override."""

from functools import partial

import cv2
import numpy as np
import pytest

from coseg_torch import Label
from coseg_torch.demo import GREEN, Actor, Shot, make_linear_trajectory, render_video
from coseg_torch.errors import InputError


@pytest.fixture(scope="module")
def run(run_discover):
    return partial(run_discover, superpixel_count=150, context=False)


@pytest.fixture(scope="module")
def fish(fish_video):
    return fish_video.pixels[:4], fish_video.get_masks("fish")[:4]


@pytest.mark.parametrize("blank", [False, True])
def test_categories_with_identical_labels_each_get_a_region(blank, run, fish):
    result = run({"v": fish[0] * (not blank)}, [Label("v", 2, category=name) for name in "abc"])
    assert [one.category for one in result[2].objects] == ["a", "b", "c"]


def test_mask_label_leaves_a_region_for_another_present_category(run, fish):
    mask = cv2.dilate(fish[1][2].astype(np.uint8), np.ones((9, 9)))
    record = run({"v": fish[0]}, [Label("v", 2, category="a", mask=mask), Label("v", 2, category="b")])[2]
    assert [one.category for one in record.objects] == ["a", "b"] and record.objects[0].area == mask.sum()


def test_mask_label_on_frames_of_two_sizes_is_rejected(run, fish, tmp_path):
    for number, frame in enumerate(fish[0]):
        cv2.imwrite(str(tmp_path / f"{number}.png"), frame if number < 3 else cv2.resize(frame, (200, 180)))
    with pytest.raises(InputError, match=r"the mask is 256×144 but frame 3 of \S+ is 200×180"):
        run(tmp_path, [Label(tmp_path.name, "2-3", mask=fish[1][2])])


def test_negative_mask_excludes_the_common_object(run, fish):
    other = render_video(
        [Shot([Actor("jellyfish", make_linear_trajectory(0.4, 0.5, 0.6, 0.45), 0.4)], GREEN, pan=1)]
    ).pixels[:4]
    videos = {"v": fish[0], "w": fish[0][:, :, ::-1], "other": other}
    result = run(videos, [Label("v", 2, False, mask=fish[1][2])])
    assert {name for name, video in result.videos.items() if video.present_frames} == {"other"}


def test_summary_counts_frames_not_labels(run, fish):
    labels = [Label("v", 2, click=(143, 68)), Label("v", 2, click=(150, 70)), Label("v", 1, False, click=(9, 9))]
    assert "1 frame labelled present and 0 labelled absent" in run({"v": fish[0]}, labels).info.summary
