import numpy as np
import pytest
import torch

from coseg_torch.features.motion import DenseFlow
from coseg_torch.segmentation.mask_propagation import compute_batch_iou, find_adjacent_keyframes, warp_keyframe_masks
from tests.fakes import RED, make_disc, render_shapes

FRAME_COUNT = 7


def make_translation(velocity, device="cpu"):
    """Return the exact flow of a disc that moves by `velocity` pixels per frame, and its masks [T, h, w]."""
    masks = np.stack([make_disc(*(32 + np.multiply(velocity, t)), 9, (72, 64)) for t in range(FRAME_COUNT)])
    images = torch.from_numpy(np.stack([render_shapes((mask, RED)) for mask in masks])).to(device)
    forward = torch.tensor(velocity, dtype=torch.float32, device=device).repeat(*masks.shape, 1)
    return DenseFlow(images, -forward, forward), torch.from_numpy(masks).float().to(device)


@pytest.mark.parametrize("seed", range(5))
def test_adjacent_keyframes_match_a_linear_search(seed):
    rng = np.random.default_rng(seed)
    shot_ids, keyframes = (rng.random(40) < 0.15).cumsum(), np.sort(rng.choice(40, 6, replace=False))
    for frame, adjacent in enumerate(find_adjacent_keyframes(shot_ids, keyframes).T.tolist()):
        in_shot = keyframes[shot_ids[keyframes] == shot_ids[frame]]
        assert adjacent == [max(in_shot[in_shot <= frame], default=-1), min(in_shot[in_shot >= frame], default=-1)]


@pytest.mark.parametrize("keyframes", [[0], [6], [3], [0, 6], [1, 2, 5]], ids=str)
def test_exact_flow_reproduces_every_mask(keyframes, device):
    flow, masks = make_translation((3, -2), device)
    warped = warp_keyframe_masks(flow, np.zeros(FRAME_COUNT, int), {t: masks[t] for t in keyframes})
    assert torch.equal(warped.compute_votes() > 0, masks > 0)
    assert warped.weight.sum(0).tolist() == pytest.approx([1] * FRAME_COUNT)
    expected_agreement = [keyframes[0] <= t <= keyframes[-1] for t in range(FRAME_COUNT)]
    assert warped.compute_agreement().tolist() == pytest.approx(list(map(float, expected_agreement)))


def test_nearer_keyframe_decides_a_disagreement():
    flow, masks = make_translation((1, 0))
    warped = warp_keyframe_masks(flow, np.zeros(FRAME_COUNT, int), {0: masks[0], 5: 0 * masks[5]})
    assert (warped.compute_votes() > 0).flatten(1).any(1).tolist() == [True] * 3 + [False] * 4
    assert warped.compute_agreement()[1:5].max() < 0.01


def test_masks_do_not_cross_a_cut():
    flow, masks = make_translation((1, 0))
    warped = warp_keyframe_masks(flow, np.array([0, 0, 0, 1, 1, 1, 1]), {2: masks[2], 6: 0 * masks[6]})
    assert (warped.compute_votes() > 0).flatten(1).any(1).tolist() == [True] * 3 + [False] * 4


def test_wrong_flow_lowers_the_confidence():
    flow, masks = make_translation((4, 0))
    static = DenseFlow(flow.images, 0 * flow.backward, 0 * flow.forward)
    votes = warp_keyframe_masks(static, np.zeros(FRAME_COUNT, int), {0: masks[0]}).compute_votes()
    assert votes[0, 32, 32] == pytest.approx(1) and 0 < votes[6, 32, 32] < 0.5


def test_batch_iou_is_1_for_two_empty_masks():
    first = torch.tensor([[[1, 1, 0]], [[0, 0, 0]], [[1, 0, 0]]]).bool()
    second = torch.tensor([[[0, 1, 1]], [[0, 0, 0]], [[0, 0, 0]]]).bool()
    assert compute_batch_iou(first, second).tolist() == pytest.approx([1 / 3, 1, 0], abs=0.01)
