import numpy as np
import pytest

from coseg_torch.media import Frame
from coseg_torch.segmentation.mask_ops import Region
from coseg_torch.segmentation.region_of_interest import crop_frame, has_many_small_objects, select_regions

SIZE = 640, 480
PATCH_SIZE = 32


def make_scores(*boxes):
    scores = np.zeros((15, 20), np.float32)
    for box in boxes:
        scores[Region(*box).slices] = 1
    return scores


@pytest.mark.parametrize("seed", range(10))
def test_regions_are_of_equal_size_and_contain_each_spans_objects(seed):
    rng, whole = np.random.default_rng(seed), Region(0, 0, *SIZE)
    corners = rng.integers(0, (16, 11), (3, 1, 2)) + rng.integers(0, 3, (3, 2, 2))
    boxes = np.concatenate([corners, corners + rng.integers(1, 4, corners.shape)], 2)
    regions = select_regions([[make_scores(box) for box in span] for span in boxes], SIZE)
    assert len({region.size for region in regions}) == 1 and regions[0].area < whole.area
    for region, span in zip(regions, boxes * PATCH_SIZE, strict=True):
        assert region | whole == whole and all(region | Region(*box) == region for box in span)


@pytest.mark.parametrize("maps", [[], [make_scores()], [make_scores((0, 0, 2, 2)), make_scores((18, 13, 20, 15))]])
def test_span_without_a_compact_object_gets_the_whole_frame(maps):
    assert select_regions([maps], SIZE) == [Region(0, 0, *SIZE)]


def test_only_many_small_objects_need_finer_patches():
    assert has_many_small_objects([make_scores(*((x, 3, x + 1, 4) for x in range(0, 20, 2)))])
    assert not has_many_small_objects([make_scores((3, 3, 4, 4))])
    assert not has_many_small_objects([make_scores(*((x, 0, x + 3, 15) for x in range(0, 20, 4)))])
    assert not has_many_small_objects([])


@pytest.mark.parametrize("scale", [1, 4.5])
@pytest.mark.parametrize("corner", [(0, 0), (13, 7), (49, 29)])
def test_cropped_content_box_locates_the_pixels_in_the_letterboxed_frame(scale, corner):
    pixels, (left, top) = np.random.default_rng(0).integers(0, 256, (50, 80, 3), np.uint8), corner
    width, height = int(80 * scale), int(50 * scale)
    frame = Frame(0, None, "0", (width + 20, height + 60), pixels, (10, 30, width, height))
    cropped = crop_frame(frame, Region(left, top, left + 31, top + 21))
    assert np.array_equal(cropped.pixels, pixels[top : top + 21, left : left + 31]) and cropped.size == frame.size
    x, y, box_width, box_height = cropped.content_box
    assert cropped.content_box == pytest.approx((10 + left * scale, 30 + top * scale, 31 * scale, 21 * scale), abs=1)
    assert x + box_width <= 10 + width and y + box_height <= 30 + height
    assert cropped.content_box[2:] == crop_frame(frame, Region(0, 0, 31, 21)).content_box[2:]
