import av
import numpy as np
import pytest
from PIL import Image

from coseg_torch.media import find_sources
from coseg_torch.web.frame_reader import FrameReader


def make_frame(index):
    return np.random.default_rng(0).integers(0, 255, (32, 400, 3), np.uint8)[:, index : index + 48].copy()


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("closed.mp4", "libx264", {"g": "20"}),
        ("open.mp4", "libx264", {"x264-params": "keyint=20:open-gop=1:bframes=3:b-adapt=0:scenecut=0"}),
        ("uneven.mkv", "libx264", {"g": "20"}),
        ("unseekable.avi", "mpeg4", {}),
    ],
)
def test_any_order_gives_the_frames_of_a_run(tmp_path, name, codec, options):
    with av.open(str(tmp_path / name), "w") as container:
        stream = container.add_stream(codec, 25, options)
        stream.codec_context.width, stream.codec_context.height = 48, 32
        for index in range(300):
            image = av.VideoFrame.from_ndarray(make_frame(index), "rgb24")
            image.pts = 50 + 2 * index + (index % 3 == 0) if name == "uneven.mkv" else index
            container.mux(stream.encode(image))
        container.mux(stream.encode())
    [source], _ = find_sources(tmp_path / name)
    expected, reader = list(source.iter_frames(1000)), FrameReader(source, 1000, lookbehind=3)
    for index in [250, *range(141, 117, -1), 0, 299, *np.random.default_rng(0).integers(0, 300, 30).tolist()]:
        frame = reader.read_frame(index)
        assert (frame.index, frame.time) == (index, expected[index].time)
        assert np.array_equal(frame.pixels, expected[index].pixels)
    assert reader.read_frame(300) is None and reader.read_frame(10**6) is None and reader.read_frame(5).index == 5


def test_an_unreadable_image_is_not_replaced_by_its_neighbour(tmp_path):
    for index in range(3):
        Image.fromarray(make_frame(index)).save(tmp_path / f"{index}.png")
    (tmp_path / "1.png").write_text("broken")
    reader = FrameReader(find_sources(tmp_path)[0][0], 10**6)
    assert reader.read_frame(1) is None
    assert all(np.array_equal(reader.read_frame(index).pixels, make_frame(index)) for index in (2, 0))
