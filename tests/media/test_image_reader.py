import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from coseg_torch.errors import InputError
from coseg_torch.media import find_sources

COLORS = np.zeros((64, 96, 3), np.uint8)
COLORS[:32, :48], COLORS[32:] = (200, 60, 40), (30, 90, 160)
GRAY = np.repeat(COLORS[..., :1], 3, axis=2)


def read_first_frame(directory, **options):
    return next(find_sources(directory)[0][0].iter_frames(**options))


def assert_close(pixels, expected):
    assert (pixels.shape, pixels.dtype, pixels.flags.c_contiguous) == (expected.shape, np.uint8, True)
    assert np.abs(pixels.astype(int) - expected).mean() < 3


@pytest.mark.parametrize(
    ("name", "mode"),
    [("a.png", "RGBA"), ("a.jpg", "CMYK"), ("a.tif", "CMYK"), ("a.heic", "RGB"), ("a.webp", "RGB"), ("a.bmp", "RGB")],
)
def test_color_modes(tmp_path, name, mode):
    Image.fromarray(COLORS).convert(mode).save(tmp_path / name)
    assert_close(read_first_frame(tmp_path).pixels, COLORS)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pgm"])
@pytest.mark.parametrize("gain", [np.uint8(1), np.uint16(257)])
def test_gray_of_either_depth(tmp_path, name, gain):
    cv2.imwrite(str(tmp_path / name), GRAY[..., 0] * gain)
    assert np.array_equal(read_first_frame(tmp_path).pixels, GRAY)


def test_16_bit_color_and_transparency(tmp_path):
    alpha = np.full((64, 96, 1), 255, np.uint8)
    alpha[:8] = 0
    cv2.imwrite(str(tmp_path / "a.png"), np.dstack([COLORS[..., ::-1], alpha]) * np.uint16(257))
    assert np.array_equal(read_first_frame(tmp_path).pixels, np.where(alpha, COLORS, 255))


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.heic", "a.tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(tmp_path, name, orientation):
    image = Image.fromarray(COLORS)
    image.getexif()[0x0112] = orientation
    image.save(tmp_path / name, exif=image.getexif().tobytes())
    expected = np.asarray(ImageOps.exif_transpose(image))
    assert_close(read_first_frame(tmp_path).pixels, expected)
    small = read_first_frame(tmp_path, max_pixels=64 * 96 // 4)
    assert small.size == expected.shape[1::-1]
    assert_close(small.pixels, expected[::2, ::2])


def test_unreadable_images_keep_their_indices(tmp_path):
    for index in range(5):
        Image.fromarray(COLORS).save(tmp_path / f"{index}.jpg")
    (tmp_path / "0.jpg").write_text("not a picture")
    (tmp_path / "3.jpg").write_bytes((tmp_path / "3.jpg").read_bytes()[:-100])
    (source,), _ = find_sources(tmp_path)
    assert [frame.index for frame in source.iter_frames()] == [1, 2, 4]
    assert [read_error.path for read_error in source.read_errors] == [str(tmp_path / "0.jpg"), str(tmp_path / "3.jpg")]


@pytest.mark.parametrize("side", [12_000, 60_000])
def test_size_limit_is_checked_on_the_header(tmp_path, side):
    Image.new("L", (1, 1)).save(tmp_path / "a.png")
    data = (tmp_path / "a.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    (tmp_path / "a.png").write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    with pytest.raises(InputError, match="limit of 120 megapixels"):
        find_sources(tmp_path)
