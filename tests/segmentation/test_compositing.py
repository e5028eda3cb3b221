import numpy as np
import pytest

from coseg_torch import InputError, Label
from coseg_torch.media import Frame
from coseg_torch.segmentation.compositing import (
    CategoryLayer,
    FrameSegmentation,
    SegmentedObject,
    assign_mask_values,
    composite_layers,
)
from tests.fakes import SCENE_SIZE, make_disc

LARGE, SMALL = make_disc(150, 120, 80), make_disc(150, 120, 30)


def make_layer(category, track_id, mask, score=0.8):
    return CategoryLayer(category, mask * np.int32(track_id), (0, 0, *SCENE_SIZE), {track_id: score})


def composite_tracks(layers, *labels):
    frame = Frame(0, None, "0", SCENE_SIZE, np.zeros((24, 32, 3), np.uint8))
    return composite_layers(FrameSegmentation(0, frame, layers, 0.9, labels))[0]


def test_layer_is_placed_at_its_box():
    layer = CategoryLayer("cat", np.full((4, 6), 2, np.int32), (10, 20, 6, 4), {2: 0.5})
    track_map = composite_tracks([layer])
    assert track_map.shape == SCENE_SIZE[::-1] and track_map[20:24, 10:16].sum() == track_map.sum() == 48
    assert not composite_tracks([]).any()


@pytest.mark.parametrize("order", [1, -1])
def test_smaller_category_wins_an_overlap(order):
    track_map = composite_tracks([make_layer("horse", 1, LARGE), make_layer("rider", 2, SMALL)][::order])
    assert np.array_equal(track_map, LARGE.astype(int) + SMALL)


def test_clicked_category_wins_an_overlap():
    layers = [make_layer("horse", 1, LARGE), make_layer("rider", 2, SMALL)]
    assert np.array_equal(composite_tracks(layers, Label("v", 0, category="horse", click=(150, 120))), LARGE)


def test_duplicate_goes_to_the_labeled_category_or_else_to_the_higher_score():
    layers = [make_layer("cat", 1, LARGE, 0.4), make_layer("dog", 2, make_disc(155, 120, 78), 0.9)]
    assert np.unique(composite_tracks(layers)).tolist() == [0, 2]
    assert np.unique(composite_tracks(layers, Label("v", 0, category="cat"))).tolist() == [0, 1]


def test_every_labeled_category_keeps_a_region():
    layers = [make_layer(name, track_id, LARGE) for track_id, name in enumerate("abc", 1)]
    track_map = composite_tracks(layers, *(Label("v", 0, category=name) for name in "abc"))
    assert np.unique(track_map).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("seed", range(3))
def test_mask_values_are_distinct_and_keep_the_ids_that_fit(seed):
    track_ids = (np.random.default_rng(seed).choice(600, 255, replace=False) + 1).tolist()
    objects = dict.fromkeys(track_ids, SegmentedObject("cat", 0.5))
    mask, values = assign_mask_values(np.array([[0, *track_ids]]), objects, "clip, frame 3")
    assert sorted(values.values()) == list(range(1, 256)) and mask[0].tolist() == [0, *map(values.get, track_ids)]
    assert all(values[track_id] == track_id for track_id in track_ids if track_id < 256)


def test_more_than_255_instances_are_rejected():
    objects = dict.fromkeys(range(1, 257), SegmentedObject("cat", 0.5))
    with pytest.raises(InputError, match=r"clip, frame 3: 256 instances.*255"):
        assign_mask_values(np.arange(257)[None], objects, "clip, frame 3")
