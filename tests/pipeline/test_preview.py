import numpy as np
import pytest

from coseg_torch import Label
from coseg_torch.media import find_sources
from coseg_torch.pipeline.preview import MaskPreviewer
from coseg_torch.results import jaccard
from tests.fakes import BLUE, RED, install_fake_predictor, make_disc, render_shapes

FRAME_COUNT = 8
DISCS = np.stack([make_disc(80 + 3 * t, 70, 36) for t in range(FRAME_COUNT)])
OTHERS = np.stack([make_disc(240 - 3 * t, 170, 36) for t in range(FRAME_COUNT)])
FRAMES = np.stack([render_shapes((disc, RED), (other, BLUE)) for disc, other in zip(DISCS, OTHERS, strict=True)])
CURRENT = (3 * DISCS + 5 * OTHERS).astype(np.uint8)


@pytest.fixture(scope="module")
def source():
    return find_sources({"v": FRAMES})[0][0]


@pytest.fixture(params=[0.0, 1.0], ids=["graph cut", "keyframes"])
def previewer(request, monkeypatch, tmp_path):
    install_fake_predictor(monkeypatch)
    options = {"descriptors": "colour", "superpixel_count": 400, "working_pixels": 240 * 180, "device": "cpu"}
    return MaskPreviewer(tmp_path, "paper", mask_interval=request.param, **options)


@pytest.mark.parametrize("prompt", [{"click": (80, 70)}, {"box": (42, 32, 77, 77)}], ids=["click", "box"])
def test_prompt_adds_an_instance_and_keeps_the_others(previewer, source, prompt):
    values = previewer.predict_mask(source, 0, [Label("v", 0, **prompt)], 5 * OTHERS[0].astype(np.uint8))
    assert values.dtype == np.uint8 and np.array_equal(values == 5, OTHERS[0])
    assert jaccard((values > 0) & (values != 5), DISCS[0]) > 0.85


def test_new_instance_is_distinct_from_a_current_value_of_255(previewer, source):
    values = previewer.predict_mask(source, 0, [Label("v", 0, click=(80, 70))], 255 * OTHERS[0].astype(np.uint8))
    assert 0 < values[70, 80] != values[170, 240]


def test_negative_click_removes_its_whole_object(previewer, source):
    values = previewer.predict_mask(source, 0, [Label("v", 0, False, click=(240, 170))], CURRENT[0])
    assert np.array_equal(values, 3 * DISCS[0])


def test_no_prompt_changes_nothing(previewer, source):
    assert np.array_equal(previewer.predict_mask(source, 0, [], CURRENT[0]), CURRENT[0])


def test_edit_reaches_both_directions_and_stops_before_another_mask_label(previewer, source):
    edited, labels = 3 * DISCS[3].astype(np.uint8), [Label("v", 6, mask=CURRENT[6])]
    masks = dict(previewer.propagate_labels(source, 3, edited, labels, range(FRAME_COUNT), CURRENT.__getitem__))
    assert sorted(masks) == [0, 1, 2, 4, 5]
    for frame_index, values in masks.items():
        assert np.unique(values).tolist() == [0, 3] and jaccard(values > 0, DISCS[frame_index]) > 0.85


def test_erasing_everything_empties_the_other_frames(previewer, source):
    masks = dict(previewer.propagate_labels(source, 0, 0 * CURRENT[0], [], range(3), CURRENT.__getitem__))
    assert sorted(masks) == [1, 2] and not np.any(list(masks.values()))
