import numpy as np

from coseg_torch.segmentation.mask_merging import merge_prompted_objects
from coseg_torch.segmentation.mask_ops import dilate_mask
from coseg_torch.segmentation.prompt_masks import PromptedObjects
from tests.fakes import make_disc, make_rectangle

TARGET, NEIGHBOR, DISTANT = make_rectangle(40, 60, 120, 160), make_rectangle(120, 80, 180, 140), make_disc(270, 60, 25)
EMPTY = np.zeros_like(TARGET)


def merge_masks(current, added=EMPTY, excluded=EMPTY, boxes=EMPTY):
    return merge_prompted_objects(current.astype(np.uint8), PromptedObjects(added.astype(np.int32), excluded), boxes)


def test_distant_object_gets_an_unused_id():
    merged = merge_masks(3 * TARGET, DISTANT)
    assert np.array_equal(merged == 3, TARGET) and np.array_equal(merged == merged[60, 270], DISTANT)


def test_new_id_fits_a_mask_value():
    merged = merge_masks(255 * TARGET, DISTANT)
    assert np.array_equal(merged == 255, TARGET) and 0 < merged[60, 270] < 255


def test_clicked_part_extends_the_adjacent_object():
    assert np.array_equal(merge_masks(3 * TARGET + DISTANT, NEIGHBOR), 3 * (TARGET | NEIGHBOR) + DISTANT)


def test_boxed_object_replaces_a_looser_mask():
    merged = merge_masks(3 * dilate_mask(TARGET, 3) + DISTANT, TARGET, boxes=TARGET)
    assert np.array_equal(merged, 3 * TARGET + DISTANT)


def test_two_prompted_objects_split_one_current_object():
    merged = merge_masks(TARGET | NEIGHBOR, TARGET + 2 * NEIGHBOR)
    assert np.array_equal(merged == merged[100, 80], TARGET) and np.array_equal(merged == merged[100, 150], NEIGHBOR)


def test_rejected_object_leaves_no_sliver():
    assert np.array_equal(merge_masks(TARGET + 2 * dilate_mask(DISTANT, 2), excluded=DISTANT), TARGET)


def test_rejection_keeps_a_touching_object_and_its_thin_parts():
    target = TARGET | make_rectangle(5, 100, 40, 102)
    merged = merge_masks(target | dilate_mask(NEIGHBOR, 2), excluded=NEIGHBOR) > 0
    assert merged[target].all() and not merged[~dilate_mask(target, 6)].any()
