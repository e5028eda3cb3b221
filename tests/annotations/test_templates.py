from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from coseg_torch.annotations import make_template_labels, resolve_labels
from coseg_torch.errors import InputError
from coseg_torch.media import find_photos

FOREGROUND = cv2.circle(np.zeros((60, 80), np.uint8), (25, 20), 14, 1, -1)
PHOTO = np.where(FOREGROUND[..., None], (200, 40, 40), (20, 90, 60)).astype(np.uint8)


def read_template(image, mask, photos):
    """The template's index among the photos, if it is one of them, its pixels and its mask."""
    labels, template_sources = make_template_labels([(image, mask)], photos)
    (label,) = resolve_labels([photos], [], labels, template_sources=template_sources)
    (frame,) = (template_sources or [photos])[0].iter_frames(None, label.frames)
    return SimpleNamespace(
        index=None if template_sources else frame.index, pixels=frame.pixels, mask=label.read_mask() > 0
    )


def make_palette_image(colors):
    image = Image.fromarray(FOREGROUND)
    image.putpalette(colors)
    return image


@pytest.fixture
def load_template(tmp_path):
    def read(mask, name="mask.png", orientation=1, **options):
        photo = Image.fromarray(PHOTO)
        photo.getexif()[0x0112] = orientation
        (tmp_path / "photos").mkdir(exist_ok=True)
        for stem in "ab":
            photo.save(tmp_path / f"photos/{stem}.jpg", exif=photo.getexif())
        (mask if isinstance(mask, Image.Image) else Image.fromarray(mask)).save(tmp_path / name, **options)
        return read_template(tmp_path / "photos/b.jpg", tmp_path / name, find_photos(tmp_path / "photos")[0])

    return read


MASKS = {
    "0-1.png": FOREGROUND,
    "0-255.png": FOREGROUND * 255,
    "1-bit.png": FOREGROUND > 0,
    "16-bit.png": FOREGROUND * np.uint16(65535),
    "classes.png": FOREGROUND * np.where(np.arange(80) < 25, 1, 3).astype(np.uint8),
    "davis.png": make_palette_image([0, 0, 0, 128, 0, 0]),
    "black palette.png": make_palette_image([0] * 6),
    "soft.png": cv2.GaussianBlur(FOREGROUND * 255, (3, 3), 0.6),
    "lossy.jpg": FOREGROUND * 255,
    "opaque.png": Image.fromarray(FOREGROUND * 255).convert("RGBA"),
    "cut-out.png": np.dstack([255 - PHOTO, FOREGROUND * 255]),
    "black cut-out.png": np.dstack([0 * FOREGROUND, FOREGROUND * 255]),
}


@pytest.mark.parametrize("name", MASKS)
def test_masks_as_people_save_them(load_template, name):
    result = load_template(MASKS[name], name)
    assert (result.index, result.pixels.shape, result.mask.dtype) == (1, PHOTO.shape, bool)
    assert np.array_equal(result.mask, FOREGROUND)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_mask_follows_the_photos_orientation(load_template, orientation):
    stored = Image.fromarray(FOREGROUND * 255)
    stored.getexif()[0x0112] = orientation
    upright = np.asarray(ImageOps.exif_transpose(stored))
    for mask, options in [(upright, {}), (FOREGROUND * 255, {}), (stored, {"exif": stored.getexif()})]:
        result = load_template(mask, orientation=orientation, **options)
        assert np.array_equal(result.mask, upright > 0)
        assert result.pixels[result.mask][:, 0].mean() > 170


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        (0 * FOREGROUND, "is empty"),
        (0 * FOREGROUND + 255, "covers the whole photo"),
        (FOREGROUND[:50], "80×50 but its photo is 80×60"),
        (255 - FOREGROUND * 255, "white on black"),
        (np.random.default_rng(0).integers(0, 256, PHOTO.shape, np.uint8), "looks like a photo"),
    ],
)
def test_bad_masks(load_template, mask, cause):
    with pytest.raises(InputError, match=f"mask.png: .*{cause}"):
        load_template(mask)


def test_arrays_and_names():
    photos, _ = find_photos({"first": PHOTO[::-1], "second": PHOTO})
    assert (
        read_template(PHOTO / 255, FOREGROUND > 0, photos).index
        == read_template("second", FOREGROUND, photos).index
        == 1
    )
    outside = read_template(255 - PHOTO, FOREGROUND[None] * 0.9, photos)
    assert outside.index is None
    assert np.array_equal(outside.mask, FOREGROUND)
    with pytest.raises(InputError, match=r"third\.jpg: no such file"):
        read_template("third.jpg", FOREGROUND, photos)
