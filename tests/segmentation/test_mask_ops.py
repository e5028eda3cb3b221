import numpy as np
import pytest
from scipy import ndimage

from coseg_torch.segmentation import mask_ops
from coseg_torch.segmentation.mask_ops import Region
from tests.fakes import make_disc, make_rectangle

EIGHT_CONNECTED = np.ones((3, 3))


@pytest.fixture(params=range(5))
def rng(request):
    return np.random.default_rng(request.param)


@pytest.fixture
def mask(rng):
    return (rng.random((10, 14)) < 0.25).repeat(3, 0).repeat(3, 1)


def test_bounding_box_is_tight(mask):
    padded = np.pad(mask, ((2, 5), (7, 1)))[:, ::-1]
    assert Region.from_mask(padded).slices == ndimage.find_objects(padded.astype(int))[0]
    assert Region.from_mask(np.zeros_like(mask)).area == 0


def test_union_of_regions_is_the_box_of_both():
    assert Region(1, 5, 4, 9) | Region(3, 2, 8, 6) == Region(1, 2, 8, 9)


def test_rescaled_region_covers_the_original(rng):
    left, top, width, height = rng.integers(1, 20, 4).tolist()
    region, size = Region(left, top, left + width, top + height), tuple(rng.integers(3, 300, 2).tolist())
    rescaled = region.rescale_from((40, 40), size)
    restored = rescaled.rescale_from(size, (40, 40))
    assert rescaled.area > 0 and restored | region == restored


def test_enlarged_region_contains_the_original_and_fits_the_image(rng):
    left, top, width, height = rng.integers(1, 20, 4).tolist()
    region, image = Region(left, top, left + width, top + height), Region(0, 0, 40, 50)
    size = np.add(region.size, rng.integers(1, 45, 2))
    enlarged = region.resize_within(size, image.size)
    assert enlarged | region == enlarged and enlarged | image == image
    assert enlarged.size == tuple(np.minimum(size, image.size))


def test_overlap_measures():
    first, second, empty = make_rectangle(0, 0, 4, 1), make_rectangle(3, 0, 5, 1), make_rectangle(0, 0, 0, 0)
    assert mask_ops.compute_iou(first, second) == 1 / 5
    assert mask_ops.compute_containment(first, second) == 1 / 4
    assert mask_ops.compute_iou(empty, empty) == mask_ops.compute_containment(empty, first) == 0


@pytest.mark.parametrize("size", [(11, 7), (126, 90)])
def test_resizing_preserves_the_covered_fraction(mask, size):
    coverage = mask_ops.resize_mask(mask, size)
    assert coverage.shape == size[::-1] and coverage.mean() == pytest.approx(mask.mean(), abs=0.005)


def test_morphology_matches_scipy(mask):
    mask, square = np.pad(mask, 6), np.ones((5, 5))
    assert np.array_equal(mask_ops.dilate_mask(mask, 2), ndimage.binary_dilation(mask, square))
    assert np.array_equal(mask_ops.open_mask(mask, 2), ndimage.binary_opening(mask, square))


def test_components_partition_the_mask_by_descending_area(mask):
    components = mask_ops.find_components(mask, 1000)
    areas = [component.sum() for component in components]
    assert len(components) == ndimage.label(mask, EIGHT_CONNECTED)[1] and areas == sorted(areas, reverse=True)
    assert np.array_equal(np.sum(components, 0), mask)
    assert np.array_equal(mask_ops.find_components(mask, 2), components[:2])


def test_selected_components_are_those_that_a_marker_reaches(mask, rng):
    markers = rng.random(mask.shape) < 0.02
    expected = ndimage.binary_propagation(mask & markers, EIGHT_CONNECTED, mask)
    assert np.array_equal(mask_ops.select_components(mask, markers), expected)


def test_small_components_are_relative_to_the_largest():
    objects, pixel = make_disc(80, 80, 60) | make_disc(250, 80, 20), make_rectangle(300, 200, 301, 201)
    assert np.array_equal(mask_ops.remove_small_components(objects | pixel), objects)
    assert mask_ops.remove_small_components(pixel).sum() == 1
    assert not mask_ops.remove_small_components(np.zeros_like(pixel)).any()


def test_interior_points_are_distinct_and_inside(mask):
    x, y = (mask_ops.find_interior_points(mask, 4) * mask.shape[::-1]).astype(int).T
    assert mask[y, x].all() and len(set(zip(x, y, strict=True))) == 4


def test_first_interior_point_is_the_deepest():
    point = mask_ops.find_interior_points(make_disc(200, 70, 40) | make_rectangle(0, 65, 200, 75), 1)[0]
    assert point * (320, 240) == pytest.approx((200, 70), abs=3)


def test_filled_ids_come_from_a_nearest_pixel(rng):
    ids = np.zeros((30, 40), np.int32)
    ids.flat[rng.choice(ids.size, 6, replace=False)] = rng.permutation(6) + 1
    distances = np.stack([ndimage.distance_transform_edt(ids != value) for value in range(1, 7)])
    chosen = np.take_along_axis(distances, mask_ops.fill_nearest_ids(ids)[None] - 1, 0)[0]
    assert (chosen <= 1.1 * distances.min(0)).all()  # OpenCV approximates the Euclidean distance


def test_resized_objects_keep_their_ids_without_a_gap():
    ids = 2 * make_rectangle(40, 40, 100, 100) + 7 * make_rectangle(100, 40, 160, 100)
    resized, expected = mask_ops.resize_object_ids(ids, (960, 720)), ids.repeat(3, 0).repeat(3, 1)
    assert np.unique(resized).tolist() == [0, 2, 7] and (resized != expected).sum() <= 8  # the corners are rounded
