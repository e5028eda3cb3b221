import cv2
import numpy as np
import pytest
import torch

from coseg_torch.results import jaccard
from coseg_torch.segmentation.keyframe_masks import normalize_patch_scores, segment_keyframe
from coseg_torch.segmentation.keyframe_supervision import segment_labeled_keyframe
from coseg_torch.segmentation.mask_ops import resize_mask
from coseg_torch.segmentation.mask_proposals import ProposalGenerator, make_point_prompt
from coseg_torch.segmentation.prompt_masks import PromptedObjects
from tests.fakes import (
    BLUE,
    CPU,
    RED,
    FakeMaskPredictor,
    create_fake_generator,
    make_disc,
    make_rectangle,
    render_shapes,
)

LEFT, RIGHT = make_rectangle(60, 70, 160, 170), make_rectangle(160, 70, 250, 170)
EMPTY = np.zeros_like(LEFT)


def make_scores(mask):
    return cv2.GaussianBlur(resize_mask(mask, (80, 60)), (0, 0), 0.7)


@pytest.fixture
def touching():
    return create_fake_generator(render_shapes((LEFT, RED), (RIGHT, BLUE)))


def test_normalized_scores_do_not_depend_on_the_peak():
    scores = torch.rand(2, 300, generator=torch.Generator().manual_seed(0))
    assert torch.allclose(normalize_patch_scores(0.4 * scores), normalize_patch_scores(scores))
    assert normalize_patch_scores(scores).amax(1).tolist() == [1, 1]
    assert normalize_patch_scores(1e-3 * scores).max() < 0.5


def test_scores_on_most_of_an_object_give_all_of_it():
    body = make_disc(140, 120, 45)
    whole = body | make_rectangle(140, 112, 225, 128)
    keyframe = segment_keyframe(create_fake_generator(render_shapes((whole, RED))), make_scores(body))
    assert jaccard(keyframe.mask, whole) > 0.93 and keyframe.mask[120, 220] and keyframe.quality > 0.5


def test_scores_that_spill_onto_a_neighbor_do_not_add_it(touching):
    assert jaccard(segment_keyframe(touching, make_scores(make_rectangle(60, 70, 175, 170))).mask, LEFT) > 0.93


def test_touching_objects_get_separate_ids(touching):
    object_ids = segment_keyframe(touching, make_scores(LEFT | RIGHT)).object_ids
    assert jaccard(object_ids == object_ids[120, 110], LEFT) > 0.9
    assert jaccard(object_ids == object_ids[120, 205], RIGHT) > 0.9


def test_distant_small_objects_are_segmented_at_a_higher_resolution():
    discs = [make_disc(x, y, 14, (1280, 960)) for x, y in ((100, 100), (1150, 850))]
    generator = create_fake_generator(render_shapes((discs[0] | discs[1], RED)))
    object_ids = segment_keyframe(generator, resize_mask(discs[0] | discs[1], (160, 120))).object_ids
    assert all(jaccard(object_ids == object_ids[disc].max(), disc) > 0.85 for disc in discs)


def test_no_object_of_a_crowd_is_dropped():
    discs = [make_disc(x, y, 14) for x in range(30, 320, 52) for y in range(30, 240, 45)]
    crowd = np.any(discs, 0)
    mask = segment_keyframe(create_fake_generator(render_shapes((crowd, RED))), make_scores(crowd)).mask
    assert sum(mask[disc].mean() > 0.7 for disc in discs) == len(discs)


def test_low_scores_give_no_object_without_running_sam():
    predictor = FakeMaskPredictor()
    keyframe = segment_keyframe(ProposalGenerator(predictor, render_shapes((LEFT, RED)), CPU), 0.2 * make_scores(LEFT))
    assert not keyframe.mask.any() and predictor.encode_count == 0


def test_scores_are_thresholded_where_no_proposal_fits():
    disc = make_disc(160, 120, 20)
    keyframe = segment_keyframe(create_fake_generator(render_shapes((EMPTY, RED))), make_scores(disc))
    assert jaccard(keyframe.mask, disc) > 0.85 and keyframe.quality == 0


def test_excluded_part_is_cut_from_a_proposal_that_includes_it():
    part = make_rectangle(160, 90, 210, 150)
    generator = create_fake_generator(render_shapes((LEFT | part, RED)))
    mask = segment_keyframe(generator, make_scores(LEFT), make_scores(part)).mask
    assert mask[LEFT].mean() > 0.95 and mask[part].mean() < 0.1


def test_prompted_object_is_kept_and_another_is_found_beside_it(touching):
    prompted = PromptedObjects(LEFT.astype(np.int32), EMPTY)
    object_ids = segment_labeled_keyframe(touching, make_scores(LEFT | RIGHT), None, prompted).object_ids
    assert np.array_equal(object_ids == 1, LEFT) and jaccard(object_ids > 1, RIGHT) > 0.93


@pytest.mark.parametrize("scored", [RIGHT, LEFT | RIGHT])
def test_rejected_object_leaves_no_remainder(touching, scored):
    prompted = PromptedObjects(EMPTY.astype(np.int32), RIGHT)
    mask = segment_labeled_keyframe(touching, make_scores(scored), None, prompted).mask
    assert not mask[RIGHT].any() and jaccard(mask, scored & ~RIGHT) > 0.93


def test_mask_label_is_the_whole_keyframe(touching):
    prompted = PromptedObjects(3 * make_disc(100, 100, 20).astype(np.int32), EMPTY, is_complete=True)
    keyframe = segment_labeled_keyframe(touching, make_scores(LEFT | RIGHT), None, prompted)
    assert np.array_equal(keyframe.object_ids, prompted.object_ids) and keyframe.quality == 1


def test_region_is_encoded_once_for_all_prompts():
    predictor = FakeMaskPredictor()
    generator = ProposalGenerator(predictor, render_shapes((LEFT, RED), (RIGHT, BLUE)), CPU)
    for x, expected in ((0.3, LEFT), (0.7, RIGHT)):
        proposals = generator.propose_masks(generator.full_region, [make_point_prompt([(x, 0.5)])])
        assert jaccard(generator.render_mask(proposals.logits[0], generator.full_region), expected) > 0.93
    assert predictor.encode_count == 1
