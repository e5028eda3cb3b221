import numpy as np
import pytest

from coseg_torch.errors import InputError
from coseg_torch.media import find_photos, find_sources
from coseg_torch.media.source import limit_size

VIDEO = np.random.default_rng(0).integers(0, 256, (5, 12, 16, 3), np.uint8)
VIDEO.flags.writeable = False


def read_pixels(inputs):
    (source,), _ = find_sources(inputs)
    frames = list(source.iter_frames())
    assert all(frame.pixels.flags.c_contiguous and frame.pixels.flags.writeable for frame in frames)
    return np.stack([frame.pixels for frame in frames])


FORMS = {
    "read-only": VIDEO,
    "strided": np.asfortranarray(VIDEO[:, ::-1])[:, ::-1],
    "channels first": VIDEO.transpose(0, 3, 1, 2),
    "unit floats": VIDEO / 255,
    "half floats": (VIDEO / 255).astype(np.float16),
    "whole floats": VIDEO.astype(np.float32),
    "int64": VIDEO.astype(int),
    "uint16": VIDEO * np.uint16(257),
    "opaque": np.concatenate([VIDEO, np.full((5, 12, 16, 1), 255, np.uint8)], axis=3),
    "list of frames": list(VIDEO),
    "named": {"a": list(VIDEO)},
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_give_the_same_pixels(form):
    assert np.array_equal(read_pixels(FORMS[form]), VIDEO)
    assert find_sources(FORMS[form])[0][0].get_fingerprint() == find_sources(VIDEO)[0][0].get_fingerprint()


def test_gray():
    assert np.array_equal(read_pixels(VIDEO[..., 0]), VIDEO[..., [0, 0, 0]])


def test_tensors(device):
    import torch

    tensor = torch.tensor(VIDEO, device=device).permute(0, 3, 1, 2)
    assert np.array_equal(read_pixels(tensor), VIDEO)
    assert np.array_equal(read_pixels((tensor / 255).requires_grad_()), VIDEO)
    assert np.abs(read_pixels((tensor / 255).bfloat16()).astype(int) - VIDEO).max() <= 1


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (VIDEO[0], "ambiguous for a video"),
        (VIDEO[None], "ambiguous for a video"),
        (VIDEO[:, :3], "ambiguous channel axis"),
        (VIDEO.transpose(3, 0, 1, 2), "ambiguous channel axis"),
        (VIDEO[:0], "no frames"),
        (VIDEO / 127.5 - 1, "ambiguous range"),
        (VIDEO / 100, "ambiguous range"),
        (VIDEO * np.nan, "ambiguous range"),
        (VIDEO.astype(np.uint16), "ambiguous range"),
        (VIDEO > 9, "not supported"),
    ],
)
def test_ambiguity_is_an_error(array, cause):
    with pytest.raises(InputError, match=f"video-1: .*{cause}"):
        find_sources([VIDEO, array])


def test_photos_of_mixed_size():
    source, _ = find_photos({"a/b": VIDEO[0], "c": VIDEO[1, :8] / 255})
    assert [(frame.stem, frame.size) for frame in source.iter_frames()] == [("a_b", (16, 12)), ("c", (16, 8))]
    assert find_photos(VIDEO)[0].count_frames() == 5


def test_limit_size_respects_max_pixels():
    for width, height, max_pixels in np.random.default_rng(0).integers(1, [4000, 4000, 500_000], (500, 3)).tolist():
        output_size = limit_size((width, height), max_pixels)
        assert (
            1 <= output_size[0] <= width
            and 1 <= output_size[1] <= height
            and output_size[0] * output_size[1] <= max_pixels
        )
        assert abs(output_size[0] * height - output_size[1] * width) <= 2 * max(width, height)  # sides are made even
