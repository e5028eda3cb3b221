import numpy as np

from coseg_torch.features.shot_detection import find_cuts


def test_cuts_are_detected_but_pans_and_fades_are_not(make_texture):
    first, second = make_texture(0, max_color=(255, 120, 90)), make_texture(1, max_color=(60, 160, 255))
    pan = [np.roll(first, 9 * step, 1) for step in range(5)]
    fade = [(second * gain).astype(np.uint8) for gain in np.linspace(1, 0.2, 9)]
    assert find_cuts(pan + fade) == [5]
