import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from coseg_torch.annotations.mask_reader import DAVIS_PALETTE
from coseg_torch.results.edited_masks import decode_edited_mask
from coseg_torch.results.records import MaskLegend, measure_objects


def test_random_edits_preserve_foreground_and_known_colors_or_raise(builder):
    rng, decoded_count = np.random.default_rng(0), 0
    for trial in range(200):
        categories, instances = ["cat", "bird"][: 1 + trial % 2], trial % 4 < 2
        before = builder.make_values(int(rng.integers(4)))
        known = [(value, categories[(value - 1) % len(categories)], value) for value in (1, 2)]
        written = [(value, box) for value, (_, box) in measure_objects(before)[0].items()]
        image = Image.fromarray(DAVIS_PALETTE[before])
        for _ in range(3):
            color = rng.integers(256, size=3) if rng.random() < 0.5 else DAVIS_PALETTE[rng.integers(5)]
            line = rng.integers(48, size=4).tolist()
            ImageDraw.Draw(image).line(line, tuple(color.tolist()), int(rng.integers(1, 9)))
        image = image.filter(ImageFilter.GaussianBlur(trial % 5 == 0))
        try:
            values, objects_by_value = decode_edited_mask(image, MaskLegend(categories, instances, known, written))
        except ValueError as error:
            assert len(categories) > 1 and "could be any category" in str(error)
            continue
        decoded_count, pixels = decoded_count + 1, np.asarray(image)
        assert (
            np.array_equal(values > 0, pixels.any(2)) and measure_objects(values)[0].keys() <= objects_by_value.keys()
        )
        assert all((values[(pixels == DAVIS_PALETTE[value]).all(2)] == value).all() for value in (1, 2))
    assert decoded_count > 150
