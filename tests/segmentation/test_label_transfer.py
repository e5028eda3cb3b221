import numpy as np
import pytest
import torch

from coseg_torch.segmentation.label_transfer import compute_patch_labels, correct_scores, propagate_labels
from coseg_torch.segmentation.mask_ops import resize_mask
from coseg_torch.segmentation.prompt_masks import PromptedObjects
from tests.fakes import BLUE, CPU, RED, YELLOW, encode_color_patches, make_disc, render_shapes

GRID = 15, 20
EMPTY = make_disc(0, 0, -1)


def make_labels(positive=EMPTY, negative=EMPTY, is_complete=False):
    return compute_patch_labels(PromptedObjects(positive.astype(np.int32), negative, is_complete), GRID, CPU)


def get_mean_values(values, mask):
    """Return the mean positive and negative value of the patches inside `mask`."""
    return values[torch.from_numpy(resize_mask(mask, GRID[::-1]).ravel() > 0.99)].mean(0).tolist()


@pytest.mark.parametrize("is_complete", [False, True])
def test_only_a_mask_label_marks_the_background(is_complete):
    disc = make_disc(80, 80, 40)
    values = make_labels(disc, is_complete=is_complete)
    assert get_mean_values(values, disc) == pytest.approx([1, 0], abs=0.01)
    assert get_mean_values(values, ~disc) == pytest.approx([0, int(is_complete)], abs=0.01)


@pytest.mark.parametrize("has_large_object", [False, True])
def test_object_smaller_than_a_patch_labels_its_patch(has_large_object):
    object_ids = make_disc(264, 200, 3) + 2 * has_large_object * make_disc(80, 80, 40)
    assert make_labels(object_ids).view(*GRID, 2)[12, 16, 0] > 0.5


def test_labels_follow_their_objects_and_leave_new_ones_unknown():
    scenes = [(make_disc(60 + 30 * t, 60, 32), make_disc(260 - 30 * t, 170, 32)) for t in range(5)]
    new_object = make_disc(40, 190, 30)
    images = [render_shapes((a, RED), (b, BLUE), (new_object & (t > 2), YELLOW)) for t, (a, b) in enumerate(scenes)]
    labels = [None, make_labels(*scenes[1]), None, None, None]
    results = propagate_labels(zip(map(encode_color_patches, images), labels, strict=True))
    assert results[0] is None
    for values, (positive, negative) in zip(results[1:], scenes[1:], strict=True):
        assert get_mean_values(values, positive) == pytest.approx([1, 0], abs=0.2)
        assert get_mean_values(values, negative) == pytest.approx([0, 1], abs=0.2)
        assert get_mean_values(values, new_object) == pytest.approx([0, 0], abs=0.1)


def test_position_distinguishes_identical_objects():
    scenes = [(make_disc(60 + 8 * t, 120, 32), make_disc(240 + 8 * t, 120, 32)) for t in range(3)]
    feature_maps = [encode_color_patches(render_shapes((left | right, RED))) for left, right in scenes]
    values = propagate_labels(zip(feature_maps, [make_labels(*scenes[0]), None, None], strict=True))[-1]
    assert get_mean_values(values, scenes[-1][0])[0] > 0.7 and get_mean_values(values, scenes[-1][1])[1] > 0.7


def test_later_label_overrides_only_its_own_object():
    first, second = make_disc(60, 60, 32), make_disc(240, 170, 32)
    feature_map = encode_color_patches(render_shapes((first, RED), (second, BLUE)))
    labels = [make_labels(first | second), make_labels(negative=second), None]
    values = propagate_labels((feature_map, one) for one in labels)[-1]
    assert get_mean_values(values, first) == pytest.approx([1, 0], abs=0.2)
    assert get_mean_values(values, second) == pytest.approx([0, 1], abs=0.2)


def test_certain_labels_outweigh_any_score_and_unknown_ones_change_nothing():
    scores = torch.linspace(0, 1, 11)
    assert (correct_scores(scores, torch.tensor([1.0, 0])) > 0.5).all()
    assert (correct_scores(scores, torch.tensor([0.0, 1])) < 0.5).all()
    assert torch.equal(correct_scores(scores, torch.zeros(2)), scores)
