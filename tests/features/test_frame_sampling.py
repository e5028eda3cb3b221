import math

import cv2
import numpy as np
import pytest

from coseg_torch.features.frame_sampling import ShotSampler

_NOISE = np.random.default_rng(0).normal(size=(72, 800, 3))
PANORAMA = (128 + 250 * cv2.GaussianBlur(_NOISE, (0, 0), 3)).clip(0, 255).astype(np.uint8)


def make_pan(frame_count, pixels_per_frame):
    offsets = (np.arange(frame_count) * pixels_per_frame).astype(int)
    return np.stack([PANORAMA[:, offset : offset + 128] for offset in offsets])


def find_samples(frames, rate):
    sampler = ShotSampler(frames[0], 0)
    flags = [sampler.add_frame(frames[index], index / rate) for index in range(1, len(frames))]
    return np.flatnonzero([*flags, sampler.finish_shot()])


@pytest.mark.parametrize("rate", [3, 12, 23.976, 60])
@pytest.mark.parametrize("speed", [0, 30])
def test_quarter_second_appearance_is_sampled_at_any_phase(rate, speed):
    length = max(1, math.ceil(rate / 4))
    for start in np.unique(np.linspace(0, 1.4 * rate, 9, dtype=int)):
        frames = make_pan(round(2 * rate), speed / rate)
        frames[start : start + length, 30:42, 50:62] = (250, 40, 20)
        assert any(start <= sample < start + length for sample in find_samples(frames, rate))


def test_static_video_gets_fewer_samples_than_a_pan():
    noise = np.random.default_rng(1).integers(-4, 5, (240, 72, 128, 3))
    assert len(find_samples((make_pan(240, 0) + noise).clip(0, 255).astype(np.uint8), 24)) == 2
    samples = find_samples(make_pan(240, 1), 24)
    assert np.diff(samples).max() <= 24 and len(samples) <= 12


def test_fast_pan_is_sampled_before_its_content_leaves_the_frame():
    assert np.diff(find_samples(make_pan(60, 8), 24)).max() * 8 < 128


def test_noise_is_sampled_at_most_four_times_a_second():
    frames = np.random.default_rng(2).integers(0, 256, (72, 72, 128, 3), np.uint8)
    assert len(find_samples(frames, 24)) <= 13


@pytest.mark.parametrize("frame_count", [1, 2, 5])
def test_short_shot_gets_one_sample(frame_count):
    assert len(find_samples(make_pan(frame_count, 1), 24)) == 1
