import os
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from coseg_torch.media import find_photos, find_sources, write_video, write_video_excerpt


def open_source(path):
    (source,), skipped = find_sources(path)
    assert skipped == []
    return source


def export_excerpt(source, frame_indices, directory):
    """Return the exported source and its duration in seconds."""
    write_video_excerpt(
        directory / "copy.mp4",
        (frame.pixels for frame in source.iter_frames(indices=frame_indices)),
        source,
        frame_indices,
    )
    with av.open(str(directory / "copy.mp4")) as container:
        return open_source(directory / "copy.mp4"), container.duration / av.time_base


def test_export_keeps_variable_frame_rate(tmp_path):
    timestamps = [0, 0.033, 0.071, 0.1, 0.6, 0.634, 0.66, 0.7]
    with av.open(str(tmp_path / "a.webm"), "w", options={"live": "1"}) as container:
        stream = container.add_stream("libvpx", 1000, width=64, height=48)
        for time in timestamps:
            video_frame = av.VideoFrame.from_ndarray(np.full((48, 64, 3), 200 * time, np.uint8), "rgb24")
            video_frame.pts = round(1000 * time)
            container.mux(stream.encode(video_frame))
        container.mux(stream.encode())
    source = open_source(tmp_path / "a.webm")
    assert (source.fps, source.estimated_frame_count) == (pytest.approx(10), 8)
    copy, seconds = export_excerpt(source, range(8), tmp_path)
    assert (copy.get_timestamps(), seconds) == (pytest.approx(timestamps), pytest.approx(0.8, abs=0.002))
    assert export_excerpt(source, [4, 6, 7], tmp_path)[0].get_timestamps() == pytest.approx([0, 0.06, 0.1])
    assert export_excerpt(source, [4], tmp_path)[1] == pytest.approx(0.1, abs=0.002)


def test_dv_has_its_true_rate(make_video, tmp_path):
    source = open_source(make_video("tape.dv", 4, (720, 576), codec="dvvideo"))
    assert (source.fps, source.estimated_frame_count) == (pytest.approx(25), 4)
    assert export_excerpt(source, range(4), tmp_path)[1] == pytest.approx(0.16)


def test_frames_without_times_are_shown_25_a_second(tmp_path):
    copy, seconds = export_excerpt(open_source(np.zeros((9, 32, 32, 3), np.uint8)), [0, 4, 8], tmp_path)
    assert (copy.get_timestamps(), seconds) == (pytest.approx([0, 0.16, 0.32]), pytest.approx(0.48))


@pytest.mark.parametrize(("rotation", "aspect"), [(0, Fraction(2)), (90, Fraction(1, 2))])
def test_exports_keep_the_pixel_shape(tmp_path, rotation, aspect):
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("libx264", 25, width=64, height=48)
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        stream.set_display_rotation(rotation)
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(np.zeros((48, 64, 3), np.uint8))), *stream.encode()])
    source = open_source(tmp_path / "a.mp4")
    assert source.pixel_aspect == export_excerpt(source, [0], tmp_path)[0].pixel_aspect == aspect
    write_video(tmp_path / "b.mp4", [np.zeros((48, 64, 3), np.uint8)])
    assert open_source(tmp_path / "b.mp4").pixel_aspect == 1


def encode_hdr_signal(light, transfer):
    """BT.2100's signal for BT.709 light, where 1 is paper white at 203 nits."""
    nits = 203 * light @ np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]]).T
    if transfer == "smpte2084":
        power = (nits / 10_000) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    scene_light = nits / 1000 * (nits @ [0.2627, 0.678, 0.0593] / 1000)[..., None] ** (-1 / 6)
    return np.where(
        scene_light <= 1 / 12,
        np.sqrt(3 * scene_light),
        0.17883277 * np.log(np.abs(12 * scene_light - 0.28466892)) + 0.55991,
    )


@pytest.mark.parametrize("transfer", ["arib-std-b67", "smpte2084"])
def test_tone_mapping_preserves_colors_and_highlights(tmp_path, transfer):
    colors = np.array([(190, 40, 40), (40, 160, 60), (50, 70, 190), (30, 30, 30), (128, 128, 128)])
    light = np.vstack([(colors / 255) ** 2.4, np.ones((2, 3)) * [[1], [3]]])
    signal = np.tile(encode_hdr_signal(light, transfer).repeat(32, 0), (96, 1, 1))
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        tags = {"x264-params": f"transfer={transfer}:colorprim=bt2020:colormatrix=bt2020nc", "crf": "5"}
        stream = container.add_stream("libx264", 25, tags, width=224, height=96, pix_fmt="yuv420p10le")
        video_frame = av.VideoFrame.from_ndarray((65535 * signal).astype(np.uint16), "rgb48le")
        video_frame = video_frame.reformat(format="yuv420p10le", dst_colorspace="BT2020", dst_color_range="MPEG")
        container.mux([*stream.encode(video_frame), *stream.encode()])
    source = open_source(tmp_path / "a.mp4")
    for step, frame in (
        (32, next(source.iter_frames())),
        (16, next(source.iter_frames(112 * 32, content_box=lambda _: (0, 0, 224, 64)))),
    ):
        actual = frame.pixels[-8, step // 2 :: step].astype(int)
        assert np.abs(actual[:5] - colors).max() <= 8
        assert 220 < actual[5].mean() < actual[6].mean() - 10


def test_an_unflagged_cover_is_not_the_video(tmp_path):
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        cover = container.add_stream("mjpeg", 25, width=96, height=96, pix_fmt="yuvj420p")
        main_stream = container.add_stream("libx264", 25, width=64, height=48)
        for stream, count in (cover, 1), (main_stream, 13):
            for _ in range(count):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((48, 64, 3), np.uint8))))
            container.mux(stream.encode())
    source = open_source(tmp_path / "a.mkv")
    assert (source.size, source.count_frames(), len(list(source.iter_frames())), source.read_errors) == (
        (64, 48),
        13,
        13,
        [],
    )


def test_ogg_truncation_is_detected(make_video):
    path = make_video("a.ogv", 40, codec="libvpx", format="ogg", muxer={"page_duration": "200000"})
    intact = open_source(path)
    assert (intact.count_frames(), intact.read_errors) == (40, [])
    for size in (path.stat().st_size - 3, path.read_bytes().rindex(b"OggS")):
        os.truncate(path, size)
        truncated = open_source(path)
        assert truncated.count_frames() < 40 and "truncated" in truncated.read_errors[0].cause


@pytest.mark.parametrize("name", ["a.webp", "a.png", "a.avif", "a.tif"])
def test_an_image_file_with_several_frames_is_a_video(tmp_path, name):
    first, *rest = (Image.new("RGB", (40, 32), (level,) * 3) for level in (20, 80, 140, 200))
    first.save(tmp_path / name, save_all=True, append_images=rest, duration=[40, 40, 200, 120], lossless=True)
    for source in open_source(tmp_path), open_source(tmp_path / name):
        assert (source.name, source.size, source.count_frames()) == ("a", (40, 32), 4)
        assert [frame.pixels.mean() for frame in source.iter_frames()] == pytest.approx([20, 80, 140, 200], abs=3)
        assert [(frame.index, frame.pixels.shape) for frame in source.iter_frames(320, [2])] == [(2, (16, 20, 3))]
        assert (source.get_timestamps(), source.fps) == (
            (None, None) if name == "a.tif" else ([0, 0.04, 0.08, 0.28], 10)
        )
    assert "only the first" in find_photos(tmp_path)[1][0].cause


def test_an_animation_with_fallback_image_and_truncation(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (6, 32, 40, 3), np.uint8)
    still, *rest = map(Image.fromarray, noise)
    still.save(tmp_path / "a.png", save_all=True, append_images=rest, default_image=True)
    assert np.array_equal([frame.pixels for frame in open_source(tmp_path).iter_frames()], noise[1:])
    os.truncate(tmp_path / "a.png", (tmp_path / "a.png").stat().st_size * 3 // 4)
    source = open_source(tmp_path)
    assert len(list(source.iter_frames())) == source.count_frames() == 3 and "truncated" in source.read_errors[0].cause


def test_a_tiff_with_a_preview_is_one_frame(tmp_path):
    for name in ("1.tif", "2.tif"):
        Image.new("RGB", (40, 32)).save(tmp_path / name, save_all=True, append_images=[Image.new("RGB", (10, 8))])
    assert open_source(tmp_path).count_frames() == 2
