import cv2
import numpy as np
import pytest
from PIL import Image

from coseg_torch import InputError, Label
from coseg_torch.annotations import DAVIS_PALETTE
from coseg_torch.annotations.mask_reader import encode_mask_png, load_mask


@pytest.mark.parametrize(
    "colorize",
    [
        lambda values: DAVIS_PALETTE[values * 4],
        lambda values: values * 100,
        lambda values: values.astype(np.uint16) * 1001,
        lambda values: np.array([(0, 0, 0), (0, 0, 255), (255, 0, 0)], np.uint8)[values],
    ],
)
def test_flat_colors_are_instances(colorize, instance_mask, save_file):
    values = Label("clip", 0, mask=save_file("mask.png", colorize(instance_mask))).read_mask()
    assert len({*zip(values.ravel(), instance_mask.ravel(), strict=True)}) == len(np.unique(values)) == 3
    assert np.array_equal(values > 0, instance_mask > 0)


def test_antialiasing_creates_no_instances(save_file):
    disc = cv2.circle(np.zeros((48, 64, 3), np.uint8), (30, 24), 15, (255, 0, 0), -1, cv2.LINE_AA)
    assert np.array_equal(Label("clip", 0, mask=save_file("mask.png", disc)).read_mask(), disc[..., 0] >= 128)


def make_palette_image(indices, palette):
    image = Image.fromarray(indices)
    image.putpalette(np.asarray(palette, np.uint8).tobytes())
    return image


@pytest.mark.parametrize("encoding", ["palette", "gray", "rgb"])
def test_a_void_border_is_background(instance_mask, encoding):
    with_void = np.where(cv2.dilate(instance_mask, np.ones((7, 7))) > instance_mask, 255, instance_mask).astype(
        np.uint8
    )
    mask = {"palette": make_palette_image(with_void, DAVIS_PALETTE), "gray": with_void, "rgb": DAVIS_PALETTE[with_void]}
    values = load_mask(mask[encoding])
    assert np.array_equal(values > 0, instance_mask > 0) and len(np.unique(values)) == 3


def test_255_is_an_object_unless_it_accompanies_class_indices(instance_mask):
    binary = np.uint8(255) * (instance_mask > 0)
    for mask in binary, make_palette_image(binary, DAVIS_PALETTE), np.uint8([0, 128, 255])[instance_mask]:
        assert np.array_equal(load_mask(mask) > 0, instance_mask > 0)


def test_encoded_instances_never_become_void(instance_mask, save_file):
    values = load_mask(save_file("mask.png", encode_mask_png(np.uint8([0, 1, 255])[instance_mask])))
    assert np.array_equal(values, instance_mask)


def test_classes_that_resemble_the_background_are_rejected(instance_mask):
    with pytest.raises(InputError, match="palette indices 0 and 2 have the same color"):
        load_mask(make_palette_image(instance_mask, [(0, 0, 0), (250, 0, 0), (0, 0, 0)]))
    with pytest.raises(InputError, match="whole border is white"):
        load_mask(np.uint8([(255, 255, 255), (250, 0, 0), (0, 0, 250)])[instance_mask])
