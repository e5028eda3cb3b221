import numpy as np
import pytest
import torch

from coseg_torch.features.motion import DenseFlow
from coseg_torch.segmentation.keyframe_selection import select_additional_keyframes, select_initial_keyframes
from coseg_torch.segmentation.mask_propagation import warp_keyframe_masks

FRAME_COUNT = 21
FRAMES, TIMES, ONE_SHOT = np.arange(FRAME_COUNT), np.arange(FRAME_COUNT) / 20, np.zeros(FRAME_COUNT, int)


@pytest.mark.parametrize("seed", range(10))
def test_initial_keyframes_cover_every_shot_and_label(seed):
    rng = np.random.default_rng(seed)
    times, shot_ids = rng.uniform(0.02, 0.06, 300).cumsum(), (rng.random(300) < 0.02).cumsum()
    candidates = np.flatnonzero((np.arange(300) % 3 == 0) | (np.diff(shot_ids, prepend=-1) > 0))
    required, interval, tolerance = rng.choice(candidates, 3).tolist(), rng.uniform(0.5, 2), 3 * 0.06
    keyframes = np.array(select_initial_keyframes(times, shot_ids, candidates, required, interval))
    assert set(required) <= set(keyframes) <= set(candidates) and (np.diff(keyframes) > 0).all()
    for shot_id in np.unique(shot_ids):
        shot_times, keyframe_times = times[shot_ids == shot_id], times[keyframes[shot_ids[keyframes] == shot_id]]
        assert 1 <= len(keyframe_times) <= np.ptp(shot_times) / interval + 2 + len(required)
        assert np.diff([shot_times[0], *keyframe_times, shot_times[-1]]).max() <= interval + tolerance


@pytest.mark.parametrize("frame_count", [1, 5])
def test_shot_without_duration_has_one_keyframe(frame_count):
    frames = np.arange(frame_count)
    assert len(select_initial_keyframes(0.0 * frames, 0 * frames, frames, (), 1.0)) == 1


def select_between(masks, keyframes, candidates=FRAMES):
    """Select keyframes in a static shot whose true masks, which the scores equal, are the bool `masks` [T, 8, 8]."""
    field = torch.zeros(FRAME_COUNT, 8, 8, 2)
    flow = DenseFlow(torch.zeros(FRAME_COUNT, 8, 8, 3, dtype=torch.uint8), field, field)
    warped = warp_keyframe_masks(flow, ONE_SHOT, {t: masks[t].float() for t in keyframes})
    return select_additional_keyframes(TIMES, ONE_SHOT, candidates, np.array(keyframes), 1.0, warped, masks)


def make_masks(second_object_frames):
    masks = torch.zeros(FRAME_COUNT, 8, 8, dtype=torch.bool)
    masks[:, :2], masks[second_object_frames, 4:] = True, True
    return masks


def test_successful_propagation_adds_no_keyframe():
    assert select_between(make_masks(slice(0)), [0, 20]) == []


def test_disagreement_bisects_its_gap_over_the_candidates():
    masks = make_masks(slice(15, None))
    assert select_between(masks, [0, 20]) == [10]
    assert select_between(masks, [0, 10, 20]) == [15]
    assert select_between(masks, [0, 20], np.array([0, 3, 12, 20])) == [12]


def test_object_that_both_keyframes_miss_gets_a_keyframe():
    (keyframe,) = select_between(make_masks(slice(5, 8)), [0, 20])
    assert 5 <= keyframe < 8


@pytest.mark.parametrize("seed", range(3))
def test_selection_terminates_where_propagation_always_fails(seed):
    masks, keyframes = torch.from_numpy(np.random.default_rng(seed).random((FRAME_COUNT, 8, 8)) < 0.3), [0, 20]
    while added := select_between(masks, keyframes):
        assert not set(added) & set(keyframes)
        keyframes = sorted(keyframes + added)
    assert len(keyframes) > 2
