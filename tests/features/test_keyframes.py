import numpy as np
import pytest

from coseg_torch.features.keyframes import select_keyframes


@pytest.mark.parametrize("seed", range(20))
def test_keyframes_include_the_required_frames_and_cover_every_shot(seed):
    rng = np.random.default_rng(seed)
    rate, shot_ids = rng.uniform(0.1, 0.6, 60), np.sort(rng.integers(0, 6, 60))
    required = rng.choice(60, rng.integers(0, 6), replace=False).tolist()
    keyframes, cumulative = select_keyframes(rate, shot_ids.tolist(), required), rate.cumsum()
    assert set(required) <= set(keyframes) and len(keyframes) <= rate.sum() + 6 + len(required)
    for t in range(60):
        assert min(abs(cumulative[t] - cumulative[k]) for k in keyframes if shot_ids[k] == shot_ids[t]) < 1.5
