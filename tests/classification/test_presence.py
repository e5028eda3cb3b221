from itertools import product

import numpy as np
import pytest
import torch

from coseg_torch.classification.presence import (
    PRESENCE_CONFIG,
    calibrate_presence,
    compute_frame_logits,
    smooth_presence,
)


@pytest.mark.parametrize("seed", range(5))
def test_smoothing_matches_brute_force_marginals(seed):
    rng, switch = np.random.default_rng(seed), PRESENCE_CONFIG.transition_probability
    logits, shot_ids = 3 * rng.normal(size=7), np.sort(rng.integers(0, 3, 7))
    labels = rng.choice([-1, -1, -1, 0, 1], 7)
    paths = np.array([path for path in product((0, 1), repeat=7) if ((labels < 0) | (labels == path)).all()])
    transitions = np.where(np.diff(shot_ids) != 0, 1, np.where(np.diff(paths) != 0, switch, 1 - switch))
    weight = np.exp(paths @ logits) * transitions.prod(1)
    actual = smooth_presence(*map(torch.from_numpy, (logits, shot_ids, labels)))
    np.testing.assert_allclose(actual, weight @ paths / weight.sum(), atol=1e-6)


@pytest.mark.parametrize("margin", [-9.0, -1.0, 0.0, 2.5, 20.0])
def test_frame_logit_equals_the_margin_of_equal_top_instances(margin):
    margins = torch.tensor([margin] * 4 + [margin - 5] * 1000)
    assert float(compute_frame_logits(margins, 4)) == pytest.approx(margin, abs=1e-3)


def test_calibration_ranks_frames_and_preserves_presence():
    logits, labels = torch.tensor([-9.0, -1, -1, 1, 3, 3]), torch.tensor([-1, -1, -1, -1, -1, 0])
    actual = calibrate_presence(torch.tensor([0, 0.1, 0.9, 1, 1, 0]), logits, labels)
    assert (actual[:5].diff() > 0).all() and (actual > 0.5).tolist() == [False, False, True, True, True, False]
