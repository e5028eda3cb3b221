import csv
import os
import pickle
import subprocess
import sys

import av
import cv2
import numpy as np
import pytest

from coseg_torch.errors import InputError
from coseg_torch.media import find_sources, video_decoder, write_video


def open_source(path):
    (source,), skipped = find_sources(path)
    assert skipped == []
    return source


def decode_frame_indices(frames):
    return [round((frame.pixels[:, frame.pixels.shape[1] // 2 :].mean() - 20) / 5) for frame in frames]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("plain.mp4", {}),
        ("ten-bit.mkv", {"pix_fmt": "yuv420p10le"}),
        ("grey.mkv", {"codec": "ffv1", "pix_fmt": "gray"}),
        ("odd.webm", {"codec": "libvpx-vp9", "size": (65, 47)}),
        ("live.webm", {"codec": "libvpx", "muxer": {"live": "1"}, "options": {"b": "2M"}}),
        ("b-frames.avi", {}),
        ("old.avi", {"codec": "mpeg4", "options": {"qmax": "2"}}),
        ("broadcast.ts", {}),
        ("interlaced.ts", {"options": {"x264-params": "tff=1"}}),
        ("rare-matrix.mp4", {"options": {"x264-params": "colormatrix=bt2020c"}}),
        ("flash.flv", {}),
        ("dvd.mpg", {"codec": "mpeg2video"}),
        ("windows.wmv", {"codec": "wmv2"}),
        ("raw.h264", {}),
        ("fragments.mp4", {"muxer": {"movflags": "frag_keyframe+empty_moov"}}),
        ("long-sound.mp4", {"audio_seconds": 3}),
        ("long-sound.mkv", {"audio_seconds": 3}),
        ("tiny.mp4", {"size": (16, 16), "options": {"crf": "5"}}),
        ("thin.mp4", {"size": (12, 200), "options": {"crf": "5"}}),
        ("no extension", {"format": "mp4"}),
        ("-a [1]: 100%d ビデオ.mp4", {}),
    ],
)
def test_every_form_gives_the_same_frames(make_video, name, options):
    source = open_source(make_video(name, **options))
    frames = list(source.iter_frames())
    assert decode_frame_indices(frames) == [frame.index for frame in frames] == list(range(12))
    assert [frame.time for frame in frames] == source.get_timestamps() == pytest.approx(np.arange(12) / 25, abs=0.002)
    assert {frame.size for frame in frames} == {source.size} == {options.get("size", (64, 48))}
    assert source.count_frames() == 12
    assert source.estimated_frame_count > 0
    assert source.read_errors == []


def test_one_frame_and_gif(make_video):
    assert open_source(make_video("one.mp4", frame_count=1)).count_frames() == 1
    source = open_source(make_video("a.gif", codec="gif", pix_fmt="rgb8"))
    assert (source.count_frames(), source.read_errors) == (12, [])


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_variable_rate_and_late_start(make_video, name):
    source = open_source(make_video(name, timestamps=[7, 7.04, 7.5, 7.52, 9, 9.3]))
    assert [frame.time for frame in source.iter_frames()] == pytest.approx([0, 0.04, 0.5, 0.52, 2, 2.3])
    assert source.read_errors == []


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("rotation", [0, 90, 180, -90])
def test_rotation(make_video, rotation, mirror):
    expected = np.rot90(next(open_source(make_video("plain.mp4")).iter_frames()).pixels, rotation // 90)
    source = open_source(make_video("phone.mp4", rotation=rotation, mirror=mirror))
    frame = next(source.iter_frames())
    assert np.array_equal(frame.pixels, expected[:, ::-1] if mirror else expected)
    assert frame.size == source.size == expected.shape[1::-1]
    assert next(source.iter_frames(max_pixels=64 * 48 // 4)).pixels.shape[:2] == tuple(
        n // 2 for n in expected.shape[:2]
    )


def test_size_change_keeps_one_working_size(make_video, tmp_path):
    parts = [make_video("a.ts"), make_video("b.ts", size=(96, 32))]
    (tmp_path / "both.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    source = open_source(tmp_path / "both.ts")
    frames = list(source.iter_frames(max_pixels=10**6))
    assert [frame.size for frame in frames] == [(64, 48)] * 12 + [(96, 32)] * 12
    assert {frame.pixels.shape for frame in frames} == {(48, 64, 3)}
    assert [frame.time for frame in frames] == pytest.approx(np.arange(24) / 25)
    assert all(frame.pixels.shape[1::-1] == frame.size for frame in source.iter_frames())
    assert source.read_errors == []


def test_cover_art_is_not_the_video(make_video, tmp_path):
    cover = cv2.imencode(".jpg", np.zeros((300, 300, 3), np.uint8))[1].tobytes()
    with av.open(str(make_video("a.mkv"))) as plain, av.open(str(tmp_path / "art.mkv"), "w") as out:
        stream = out.add_stream_from_template(plain.streams.video[0])
        out.add_attachment("cover.jpg", "image/jpeg", cover)
        for packet in plain.demux():
            if packet.size:
                packet.stream = stream
                out.mux(packet)
    source = open_source(tmp_path / "art.mkv")
    assert (source.size, len(list(source.iter_frames())), source.read_errors) == ((64, 48), 12, [])


def test_index_predicate_pickle_and_fingerprint(make_video):
    source = pickle.loads(pickle.dumps(open_source(make_video("a.mp4"))))
    frames = list(source.iter_frames(indices=lambda index: index % 5 == 0))
    assert decode_frame_indices(frames) == [0, 5, 10]
    assert [frame.stem for frame in frames] == ["00000", "00005", "00010"]
    assert (
        source.get_fingerprint()
        == open_source(make_video("b.mp4")).get_fingerprint()
        != open_source(make_video("c.mp4", 9)).get_fingerprint()
    )


@pytest.mark.parametrize("fraction", [0.55, 0.7, 0.85])
@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.flv", "a.gif"])
def test_truncated_file_is_read_as_far_as_it_goes(make_video, name, fraction):
    video_options = {"codec": "gif", "pix_fmt": "rgb8"} if name == "a.gif" else {"options": {"bf": "0", "crf": "5"}}
    path = make_video(name, 40, (256, 96), muxer={"movflags": "faststart"} if name == "a.mp4" else {}, **video_options)
    os.truncate(path, int(path.stat().st_size * fraction))
    source = open_source(path)
    frames = list(source.iter_frames())
    assert 5 < len(frames) == source.count_frames() < 40
    assert name == "a.gif" or decode_frame_indices(frames) == list(range(len(frames)))
    assert [read_error.path for read_error in source.read_errors] == [str(path)]


@pytest.mark.parametrize("lost", [1, 14])
def test_damage_keeps_later_frame_indices(make_video, lost):
    path = make_video("a.mp4", 40, options={"g": "10", "bf": "0"})
    with av.open(str(path)) as container:
        packet = list(container.demux())[lost]
    with path.open("r+b") as file:
        file.seek(packet.pos)
        file.write(b"\xff" * packet.size)
    source = open_source(path)
    frames = list(source.iter_frames())
    assert len(frames) == source.count_frames() == 40
    assert decode_frame_indices(frames)[20:] == list(range(20, 40))
    assert "corrupt" in source.read_errors[0].cause


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.avi"])
def test_random_damage_never_raises(make_video, name):
    path = make_video(name, 20)
    original, rng, readable_count = np.fromfile(path, np.uint8), np.random.default_rng(0), 0
    for _ in range(25):
        data = original.copy()
        data[rng.integers(0, len(data), 8)] = rng.integers(0, 256, 8)
        data.tofile(path)
        try:
            source = open_source(path)
        except InputError:
            continue
        count, indices = source.count_frames(), [frame.index for frame in source.iter_frames(1000)]
        assert indices == list(range(len(indices)))
        assert len(indices) == count or source.read_errors
        readable_count += 1
    assert readable_count > 5


def test_unusable_files_are_reported_and_the_rest_found(make_video, tmp_path):
    good = make_video("good.mp4")
    make_video("sound.mp4", frame_count=0, audio_seconds=1)
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "headless.mp4").write_bytes(good.read_bytes()[:1000])
    (tmp_path / "page.mp4").write_text("<html>Not found</html>")
    (tmp_path / "concat.mp4").write_text("ffconcat version 1.0\nfile good.mp4\n")
    for name in ("list.mp4", "list.m3u8"):
        (tmp_path / name).write_text("#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\ngood.mp4\n#EXT-X-ENDLIST\n")
    sources, skipped = find_sources(tmp_path)
    causes = {os.path.relpath(one.path, tmp_path): one.cause for one in skipped}
    assert [source.name for source in sources] == ["good"]
    assert causes.pop("empty.mp4") == "the file is empty"
    assert causes.pop("sound.mp4") == "the file has audio but no video stream"
    assert sorted(causes) == ["concat.mp4", "headless.mp4", "list.m3u8", "list.mp4", "page.mp4"]
    with pytest.raises(InputError, match=r"empty\.mp4: the file is empty"):
        find_sources(tmp_path / "empty.mp4")


def test_frame_size_limit(tmp_path):
    assert video_decoder.MAX_FRAME_PIXELS >= 8192 * 4320
    (tmp_path / "huge.y4m").write_bytes(b"YUV4MPEG2 W12000 H12000 F25:1 C420\nFRAME\n" + bytes(1000))
    with pytest.raises(InputError, match="limit of 70 megapixels"):
        find_sources(tmp_path / "huge.y4m")


def test_written_video_keeps_colors_and_streams(tmp_path):
    path = tmp_path / "a: b.mp4"
    write_video(path, (np.full((33, 41 + n, 3), (200, 50, 30), np.uint8) for n in range(4)), 29.97)
    source = open_source(path)
    assert (source.size, source.count_frames(), source.fps) == ((42, 34), 4, pytest.approx(29.97))
    assert np.abs(next(source.iter_frames()).pixels - np.array([200, 50, 30])).max() <= 4
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")
    assert list(tmp_path.iterdir()) == [path]


def test_media_does_not_import_torch():
    code = "import sys, coseg_torch.media; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_real_containers(shared_directory):
    directory = shared_directory / "data/containers"
    for row in csv.DictReader((directory / "expected.csv").read_text().splitlines()):
        source = open_source(directory / row["file"])
        sizes = [frame.size for frame in source.iter_frames(max_pixels=1000)]
        assert sizes == [(int(row["width"]), int(row["height"]))] * int(row["frames"]), row["file"]
        assert (source.count_frames(), source.read_errors) == (len(sizes), []), row["file"]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_times_follow_the_player_when_video_starts_after_audio(make_video, name):
    source = open_source(make_video(name, timestamps=[2 + index / 25 for index in range(12)], audio_seconds=3))
    times = [frame.time for frame in source.iter_frames()]
    priming = 1024 / 8000 if name == "a.ts" else 0  # MPEG-TS cannot mark the audio's first samples as skipped
    assert times == source.get_timestamps() == pytest.approx(2 + priming + np.arange(12) / 25, abs=0.002)
    assert source.fps == pytest.approx(25) and source.read_errors == []


@pytest.mark.parametrize(
    ("name", "codec", "pix_fmt"),
    [("a.avi", "mjpeg", "yuvj420p"), ("a.webm", "libvpx-vp9", "yuv420p"), ("a.gif", "gif", "rgb8")],
)
def test_the_size_limit_is_named_when_only_the_decoder_knows_the_size(make_video, monkeypatch, name, codec, pix_fmt):
    monkeypatch.setitem(video_decoder._DECODER_OPTIONS, "max_pixels", "10000")
    with pytest.raises(InputError, match="above the limit of 70 megapixels"):
        find_sources(make_video(name, 2, (320, 240), codec, pix_fmt))


def test_the_size_limit_is_named_when_frames_grow_mid_stream(make_video, monkeypatch, tmp_path):
    parts = [make_video("a.ts", 30), make_video("b.ts", size=(320, 240))]
    (tmp_path / "both.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    monkeypatch.setitem(video_decoder._DECODER_OPTIONS, "max_pixels", "10000")
    monkeypatch.setattr(video_decoder, "MAX_FRAME_PIXELS", 10000)
    source = open_source(tmp_path / "both.ts")
    assert 25 <= source.count_frames() <= 30 and "limit of 70 megapixels" in source.read_errors[0].cause
