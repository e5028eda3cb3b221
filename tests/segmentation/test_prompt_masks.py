"""Each test runs with a fake predictor, which isolates the logic, and with SAM and DINOv2."""

from functools import cache

import numpy as np
import pytest
import torch

from coseg_torch.features.patch_features import FULL_FRAME_BOX, encode_boxes
from coseg_torch.models.registry import load_image_encoder, load_mask_predictor
from coseg_torch.results import jaccard
from coseg_torch.segmentation.mask_ops import Region, dilate_mask
from coseg_torch.segmentation.mask_proposals import ProposalGenerator
from coseg_torch.segmentation.prompt_masks import PromptSegmenter, UserPrompt
from tests.fakes import (
    BLUE,
    CPU,
    RED,
    YELLOW,
    create_fake_generator,
    encode_color_patches,
    make_disc,
    make_rectangle,
    render_shapes,
)

TARGET, TWIN, TINY = make_disc(90, 130, 50), make_disc(255, 70, 32), make_disc(270, 200, 5)
NEIGHBOR = make_rectangle(130, 105, 215, 200) & ~TARGET
PART = make_rectangle(78, 52, 102, 90) & ~TARGET
"""Attached to the target, and of another color."""
IMAGE = render_shapes((TARGET | TWIN | TINY, RED), (NEIGHBOR, BLUE), (PART, YELLOW))


def make_click(x, y, present=True):
    return UserPrompt(present, Region(x, y, x + 1, y + 1), False)


def make_box(mask, present=True):
    return UserPrompt(present, Region.from_mask(mask), True)


@pytest.fixture(scope="module", params=["fake", "sam2"])
def segment(request, require_weights):
    if request.param == "fake":
        segmenter = PromptSegmenter(create_fake_generator(IMAGE), encode_color_patches(IMAGE))
    else:
        require_weights("dinov2", "sam2")
        with torch.inference_mode():
            features = encode_boxes([IMAGE], [FULL_FRAME_BOX], (15, 20), load_image_encoder("dinov2", CPU, None), CPU)
            segmenter = PromptSegmenter(ProposalGenerator(load_mask_predictor(CPU, None), IMAGE, CPU), features)
    return cache(torch.inference_mode()(lambda *prompts: segmenter.segment_prompts(prompts)))


@pytest.mark.parametrize(
    ("point", "expected"),
    [((255, 70), TWIN), ((280, 80), TWIN), ((175, 160), NEIGHBOR), ((270, 200), TINY)],
    ids=["center", "border", "touching", "tiny"],
)
def test_click_gives_the_whole_object_and_no_other(segment, point, expected):
    objects = segment(make_click(*point))
    assert jaccard(objects.object_ids > 0, expected) > 0.75 and not objects.excluded.any()


def test_click_on_the_background_is_still_obeyed(segment):
    assert segment(make_click(0, 239)).object_ids[239, 0]


def test_box_gives_its_object(segment):
    assert jaccard(segment(make_box(NEIGHBOR)).object_ids > 0, NEIGHBOR) > 0.9


def test_box_bounds_an_object_that_extends_beyond_it(segment):
    inside = make_rectangle(223, 38, 268, 103)
    mask = segment(make_box(inside)).object_ids > 0
    assert not mask[~inside].any() and jaccard(mask, TWIN & inside) > 0.8


@pytest.mark.parametrize(
    "prompts",
    [
        (make_click(175, 160), make_click(80, 140)),
        (make_click(80, 140), make_click(175, 160)),
        (make_box(TARGET), make_box(NEIGHBOR)),
    ],
    ids=["clicks", "reversed clicks", "boxes"],
)
def test_touching_objects_are_separate_instances(segment, prompts):
    object_ids = segment(*prompts).object_ids
    assert jaccard(object_ids == object_ids[140, 80], TARGET) > 0.8
    assert jaccard(object_ids == object_ids[160, 175], NEIGHBOR) > 0.8


@pytest.mark.parametrize("negative", [make_click(175, 160, False), make_box(NEIGHBOR, False)], ids=["click", "box"])
@pytest.mark.parametrize("order", [1, -1])
def test_negative_prompt_removes_its_whole_object_and_nothing_of_a_touching_target(segment, negative, order):
    objects = segment(*(make_click(80, 140), negative)[::order])
    assert objects.excluded[NEIGHBOR].mean() > 0.9 and objects.object_ids[NEIGHBOR].mean() < 0.02
    assert (objects.object_ids[TARGET] > 0).mean() > 0.95


def test_click_inside_the_mask_changes_nothing(segment):
    first = make_click(255, 70)
    assert np.array_equal(segment(first, make_click(245, 60)).object_ids, segment(first).object_ids)


def test_further_click_adds_only_its_part(segment):
    before, after = (segment(make_box(TARGET), *more).object_ids for more in ((), [make_click(90, 62)]))
    assert (after[PART] == before[140, 80]).mean() > 0.7
    assert not (before != after)[~dilate_mask(PART, 6)].any()


def test_further_negative_click_removes_only_its_part(segment):
    prompts = make_box(TARGET), make_click(90, 62)
    before, after = (segment(*prompts, *more).object_ids for more in ((), [make_click(90, 66, False)]))
    assert (after[PART] > 0).mean() < 0.25 and not after[66, 90]
    assert not (before != after)[~dilate_mask(PART, 6)].any()


@pytest.mark.parametrize("present", [False, True])
def test_last_of_two_contradicting_clicks_wins(segment, present):
    objects = segment(make_click(255, 70, not present), make_click(255, 70, present))
    assert bool(objects.object_ids[70, 255]) == present != objects.excluded[70, 255]
