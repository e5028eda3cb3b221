import numpy as np

from coseg_torch.annotations import Label
from coseg_torch.web.state.label_operations import set_presence

FRAME_COUNT = 16


def test_set_presence_matches_a_per_frame_reference():
    rng, labels, table = np.random.default_rng(0), [], np.full(FRAME_COUNT, None)
    for _ in range(300):
        first, present, toggle = int(rng.integers(FRAME_COUNT)), bool(rng.integers(2)), bool(rng.integers(4))
        frames = range(first, int(rng.integers(first, min(first + 5, FRAME_COUNT))) + 1)
        labels = set_presence(labels, Label("one", frames, present), toggle)
        table[frames] = None if toggle and (table[frames] == present).all() else present
        actual = sorted((frame, label.present) for label in labels for frame in label.frames)
        assert actual == [(frame, value) for frame, value in enumerate(table) if value is not None]
