from itertools import count

import numpy as np
import pytest

from coseg_torch import Label
from coseg_torch.segmentation.compositing import SegmentedObject
from coseg_torch.segmentation.label_constraints import enforce_mask_labels, get_prompt_slices, resize_label_mask

CONTENT_BOX = 0, 40, 400, 200


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ({"click": (101, 91)}, (12, 13, 25, 26)),
        ({"click": (399, 5)}, (0, 1, 99, 100)),
        ({"box": (40, 80, 80, 40)}, (10, 20, 10, 30)),
        ({"box": (40, 0, 80, 280)}, (0, 50, 10, 30)),
    ],
    ids=["click", "click in the letterbox", "box", "box into the letterbox"],
)
def test_prompt_is_mapped_into_the_content_box(prompt, expected):
    rows, columns = get_prompt_slices(Label("v", 0, **prompt), CONTENT_BOX, (100, 50))
    assert (rows.start, rows.stop, columns.start, columns.stop) == expected


def test_single_pixel_of_a_mask_survives_downscaling():
    mask = np.zeros((280, 400), bool)
    mask[90, 101] = True
    assert np.argwhere(resize_label_mask(mask, CONTENT_BOX, (100, 50))).tolist() == [[12, 25]]


@pytest.mark.parametrize(
    ("present", "values", "expected"),
    [(True, [0, 9, 0, 4, 4, 0], [0, 1, 0, 7, 7, 2]), (False, [1, 0, 0, 0, 1, 1], [0, 1, 1, 0, 2, 2])],
)
def test_mask_label_changes_only_its_category(present, values, expected):
    objects = {1: SegmentedObject("cat", 0.5), 2: SegmentedObject("dog", 0.5)}
    labels, new_ids = [Label("v", 0, present, "cat", mask=np.array([values], np.uint8))], count(7)
    track_map, _ = enforce_mask_labels(
        np.array([[1, 1, 1, 0, 2, 2]]), objects, labels, ["cat", "dog"], True, lambda _: next(new_ids)
    )
    assert track_map[0].tolist() == expected
