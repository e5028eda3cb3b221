import cv2
import numpy as np
import pytest


@pytest.fixture
def make_texture():
    """A factory of smooth random RGB images. `max_color` sets the upper bound of each channel."""

    def make_image(seed, size=(192, 128), max_color=(255, 255, 255)):
        return cv2.resize(np.random.default_rng(seed).integers(0, max_color, (24, 32, 3), np.uint8), size)

    return make_image
