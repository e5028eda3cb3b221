import numpy as np

from coseg_torch.web import mask_editing


def test_stroke_covers_the_pixels_within_its_radius():
    rng = np.random.default_rng(0)
    rows, columns = np.mgrid[:60, :80] + 0.5
    for _ in range(30):
        start, end, radius = rng.uniform(-10, 90, 2), rng.uniform(0, 60, 2), rng.uniform(1, 15)
        along = start + np.linspace(0, 1, 200)[:, None] * (end - start)
        distance = np.min([np.hypot(columns - x, rows - y) for x, y in along], axis=0)
        region = mask_editing.rasterize_stroke((60, 80), [start, end], radius)
        assert region[distance < radius - 1.5].all() and not region[distance > radius + 2].any()


def test_remove_instances_takes_the_remainder_of_a_covered_instance_only():
    values, region = np.zeros((20, 30), np.uint8), np.zeros((20, 30), bool)
    values[:, :10], values[:, 10:20] = 1, 2
    region[2:, 9:19] = True
    assert np.array_equal(mask_editing.remove_instances(values, region), (values == 1) & ~region)


def test_regions_extend_an_overlapped_instance_or_start_a_new_one():
    values = np.zeros((20, 60), np.uint8)
    values[:, :20] = 7
    on, beside, away = (np.broadcast_to(np.arange(60) >= first, values.shape) for first in (10, 19, 30))
    assert [mask_editing.add_object(values, region)[0, 59] for region in (on, beside)] == [7, 1]
    assert mask_editing.add_object(values, on, separate=True)[0, 9:11].tolist() == [7, 1]
    cases = (beside, True), (away, True), (away, False)
    assert [mask_editing.add_stroke(values, *case)[0, 59] for case in cases] == [7, 1, 7]
