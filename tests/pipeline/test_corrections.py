"""What clicks, boxes and masks do to the other frames of their shot, with SAM and DINOv2."""

import numpy as np
import pytest

from coseg_torch import Label, discover
from coseg_torch.results import jaccard
from coseg_torch.segmentation.mask_ops import dilate_mask
from tests.fakes import BLUE, RED, YELLOW, make_disc, make_rectangle, render_shapes

FRAME_COUNT = 12
LABELED_FRAME = 4
OPTIONS = {"naming": False, "mask_interval": 0.3, "training_masks": 2, "superpixel_count": 600, "progress": False}


def translate_mask(mask):
    """Return `mask` in each frame, moving to the right."""
    return np.stack([np.roll(mask, 3 * t, 1) for t in range(FRAME_COUNT)])


TARGET, TINY = translate_mask(make_disc(80, 130, 48)), translate_mask(make_disc(262, 30, 5))
NEIGHBOR = translate_mask(make_rectangle(118, 110, 190, 195)) & ~TARGET
PART = translate_mask(make_rectangle(62, 40, 98, 90)) & ~TARGET
FRAMES = np.stack(
    [render_shapes((TARGET[t] | TINY[t], RED), (NEIGHBOR[t], BLUE), (PART[t], YELLOW)) for t in range(FRAME_COUNT)]
)


@pytest.fixture(scope="module")
def run_with_labels(require_weights, tmp_path_factory):
    require_weights("dinov2", "sam2")
    options = OPTIONS | {"device": "cpu", "cache_dir": tmp_path_factory.mktemp("cache")}
    return lambda *labels, **more: discover({"v": FRAMES}, list(labels), **options | more)


def compute_coverage(result, masks):
    """Return the fraction of each frame's mask that the result covers."""
    return np.array([record.mask[mask].mean() for record, mask in zip(result, masks, strict=True)])


def test_negative_click_removes_its_object_through_the_shot_and_nothing_of_the_target(run_with_labels):
    result = run_with_labels(Label("v", 0, box=(32, 82, 97, 97)), Label("v", 7, False, click=(177, 160)))
    assert compute_coverage(result, TARGET).min() > 0.95 and compute_coverage(result, NEIGHBOR).max() < 0.05


def test_mask_label_erases_and_paints_in_the_other_frames(run_with_labels):
    """The mask joins two objects that SAM separates, and omits a third that touches them."""
    result = run_with_labels(Label("v", LABELED_FRAME, mask=(TARGET | PART)[LABELED_FRAME]))
    assert np.array_equal(result[LABELED_FRAME].mask, (TARGET | PART)[LABELED_FRAME])
    assert compute_coverage(result, TARGET).min() > 0.95 and compute_coverage(result, PART).min() > 0.85
    assert compute_coverage(result, NEIGHBOR).max() < 0.05


def test_rejected_mask_leaves_no_remainder(run_with_labels):
    boxes = [Label("v", 0, box=box) for box in ((32, 82, 97, 97), (118, 110, 72, 85))]
    result = run_with_labels(*boxes, Label("v", 8, False, mask=NEIGHBOR[8]))
    for t in range(8, FRAME_COUNT):
        assert not result[t].mask[dilate_mask(NEIGHBOR[t], 4) & ~dilate_mask(TARGET[t], 6)].any()
    assert compute_coverage(result, TARGET).min() > 0.95 and compute_coverage(result, NEIGHBOR)[0] > 0.9


def test_clicks_separate_touching_instances_and_give_a_tiny_one_whole(run_with_labels):
    clicks = [(103, 135), (198, 160), (295, 30)]
    result = run_with_labels(*(Label("v", 11, click=click) for click in clicks), instances=True)
    values = [result[11].values[y, x] for x, y in clicks]
    assert len(set(values) - {0}) == 3 and jaccard(result[11].values == values[2], TINY[11]) > 0.6
    for value, masks in zip(values, (TARGET, NEIGHBOR), strict=False):
        assert min(jaccard(record.values == value, mask) for record, mask in zip(result, masks, strict=True)) > 0.7
