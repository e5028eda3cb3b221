import numpy as np
import pytest
import torch

from coseg_torch.segmentation.instance_separation import add_instance, find_split_logits
from coseg_torch.segmentation.mask_proposals import MaskProposals
from tests.fakes import make_disc, make_rectangle

LEFT, RIGHT = make_rectangle(60, 70, 160, 170), make_rectangle(160, 70, 250, 170)
HELMET = make_rectangle(90, 50, 120, 70)


def find_split(mask, *single_point_masks, quality=0.9):
    """Split `mask`, which a box proposed."""
    masks = torch.from_numpy(np.stack([mask, *single_point_masks])).flatten(1).float()
    proposals = MaskProposals(12 * masks - 6, masks, torch.full((len(masks),), quality), torch.eye(len(masks)))
    logits = find_split_logits(proposals, 1, proposals.logits[0])
    return None if logits is None else logits.view(mask.shape).numpy()


def test_mask_of_two_objects_is_split_at_their_boundary():
    signs = np.sign(find_split(LEFT | RIGHT, LEFT, RIGHT))
    assert abs(signs[LEFT].mean() - signs[RIGHT].mean()) == 2


def test_mask_that_one_point_proposes_is_not_split_into_its_parts():
    assert find_split(LEFT | RIGHT, LEFT, RIGHT, LEFT | RIGHT) is None


def test_unreliable_or_small_proposals_do_not_split_a_mask():
    assert find_split(LEFT | RIGHT, LEFT, RIGHT, quality=0.1) is None
    assert find_split(LEFT | HELMET, HELMET, make_rectangle(60, 70, 160, 145)) is None


@pytest.mark.parametrize(("mask", "expected_id"), [(HELMET, 1), (RIGHT, 2), (make_disc(290, 30, 4), 2)])
def test_only_a_small_touching_mask_joins_an_object(mask, expected_id):
    object_ids = LEFT.astype(np.int32)
    add_instance(object_ids, mask)
    assert np.array_equal(object_ids, LEFT + expected_id * mask)
