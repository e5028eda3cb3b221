import random

import pytest

from coseg_torch import Label
from coseg_torch.label_history import LabelHistory, merge_labels


def make_labels(rng):
    """Disjoint frame ranges with random presence."""
    edges = sorted(rng.sample(range(40), 8))
    return [Label("clip", range(*edges[index : index + 2]), rng.random() < 0.5) for index in range(0, 8, 2)]


def list_claims(labels):
    return {(frame, label.present) for label in labels for frame in label.frames}


@pytest.mark.parametrize("seed", range(20))
def test_merge_keeps_every_frame_and_the_later_label_wins(seed):
    rng = random.Random(seed)
    earlier, later = make_labels(rng), make_labels(rng)
    merged = merge_labels(earlier, later)
    assert list_claims(merged) == set((dict(list_claims(earlier)) | dict(list_claims(later))).items())
    dropped = LabelHistory(earlier).list_dropped_labels(merged)
    assert list_claims(earlier) - list_claims(merged) <= list_claims(dropped)


def test_prompts_accumulate_unless_they_conflict():
    earlier = [Label("clip", 1, click=(5, 5)), Label("clip", 1, click=(9, 9)), Label("clip", 2, click=(5, 5))]
    later = [Label("clip", 1, False, click=(9, 9)), Label("clip", 1), Label("clip", 2, False)]
    assert merge_labels(earlier, later) == [earlier[0], *later]
