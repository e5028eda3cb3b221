import os
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest

SHARED_DIRECTORY = Path(__file__).resolve().parents[2] / "shared"
# Otherwise the idle OpenMP threads of one test process spin on the core of another.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@pytest.fixture(scope="session")
def shared_directory():
    """The directory of real videos beside the checkout."""
    if not SHARED_DIRECTORY.is_dir():
        pytest.skip("needs real videos in ../shared, which is not distributed with the project")
    return SHARED_DIRECTORY


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    import torch

    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    return torch.device(request.param)


@pytest.fixture(scope="session")
def demo_directory(tmp_path_factory):
    """A small rendering of the demo: videos/, truth/ and labels.csv."""
    from coseg_torch.demo import render_demo

    directory = tmp_path_factory.mktemp("demo")
    render_demo(directory, size=(256, 144), frames=18)
    return directory


@pytest.fixture(scope="session")
def require_weights():
    """A function that skips the test unless the weights of the named models are available.

    A model listed in COSEG_REQUIRE_WEIGHTS, as in CI, fails the test instead.
    """
    from coseg_torch import CosegError
    from coseg_torch.models.registry import locate_weights

    def check_weights(*names):
        for name in names:
            try:
                locate_weights(name, None)
            except CosegError as error:
                if name in os.environ.get("COSEG_REQUIRE_WEIGHTS", "").split(","):
                    raise
                pytest.skip(f"needs pretrained weights: {error.__cause__}")

    return check_weights


@pytest.fixture(scope="session")
def photo_collection(demo_directory, tmp_path_factory):
    """A directory of photos, five with the fish and two without, and their true masks. The first is the template."""
    from PIL import Image

    from coseg_torch.media import find_sources
    from coseg_torch.results.files import read_mask

    directory, true_masks = tmp_path_factory.mktemp("album"), []
    frames = [("reef", 6), ("reef", 11), ("lagoon", 1), ("lagoon", 16), ("kelp", 12), ("kelp", 2), ("reef", 0)]
    for video, frame_index in frames:
        (source,), _ = find_sources(demo_directory / "videos" / f"{video}.mp4")
        (frame,) = source.iter_frames(indices=[frame_index])
        Image.fromarray(frame.pixels).save(directory / f"{len(true_masks)}.png")
        true_masks.append(read_mask(demo_directory / "truth" / video / f"{frame_index:05}.png"))
    return directory, true_masks


def _make_indexed_frame(index, size):
    """A frame whose right half encodes its index, with a white top left corner that shows its orientation."""
    width, height = size
    pixels = np.full((height, width, 3), 20 + 5 * (index % 40), np.uint8)
    pixels[height // 2 :, : width // 4] = np.random.default_rng(index).integers(0, 128, (1, width // 4, 1))
    pixels[: height // 4, : width // 4] = 255
    return pixels


@pytest.fixture
def make_video(tmp_path):
    """A function that encodes a 25 fps video below `tmp_path`. `options` go to the codec, `muxer` to the container."""

    def write_video_file(
        name,
        frame_count=12,
        size=(64, 48),
        codec="libx264",
        pix_fmt="yuv420p",
        timestamps=None,
        *,
        format=None,
        options=None,
        muxer=None,
        rotation=None,
        mirror=False,
        audio_seconds=0,
    ):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with av.open(str(path), "w", format=format, options=muxer or {}) as container:
            stream = container.add_stream(codec, 25, options or {})
            stream.codec_context.width, stream.codec_context.height, stream.codec_context.pix_fmt = *size, pix_fmt
            if timestamps:
                stream.codec_context.time_base = Fraction(1, 1000)
            if rotation is not None:
                stream.set_display_rotation(rotation, hflip=mirror)
            audio_stream = container.add_stream("aac", 8000) if audio_seconds else None
            for index in range(len(timestamps) if timestamps else frame_count):
                frame = av.VideoFrame.from_ndarray(_make_indexed_frame(index, size), "rgb24")
                if timestamps:
                    frame.pts, frame.time_base = round(timestamps[index] * 1000), Fraction(1, 1000)
                container.mux(stream.encode(frame))
            if frame_count:
                container.mux(stream.encode())
            if audio_stream:
                samples = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * audio_seconds), np.float32), "fltp", "mono")
                samples.sample_rate, samples.pts = 8000, 0
                container.mux([*audio_stream.encode(samples), *audio_stream.encode()])
        return path

    return write_video_file
