import os
import struct

import av
import pytest

from coseg_torch.media import find_sources

FRAGMENTED = {"options": {"g": "5"}, "muxer": {"movflags": "frag_keyframe+empty_moov"}}
CONTAINERS = {
    "fragmented.mp4": FRAGMENTED,
    "a.avi": {"codec": "mpeg4"},
    "a.wmv": {"codec": "wmv2"},
    "a.ts": {},
    "a.m2ts": {},
    "a.mpg": {"codec": "mpeg2video"},
    "a.vob": {"codec": "mpeg2video"},
    "a.mkv": {},
    "live.webm": {"codec": "libvpx", "muxer": {"live": "1"}},
    "a.flv": {"muxer": {"flvflags": "no_duration_filesize"}},
    "a.mxf": {"codec": "mpeg2video"},
    "a.ivf": {"codec": "libvpx"},
    "a.y4m": {"codec": "rawvideo"},
}


def read_errors(path):
    (source,), _ = find_sources(path)
    assert source.count_frames() == len(list(source.iter_frames(100)))
    return [error.cause for error in source.read_errors]


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_file_that_ends_inside_a_packet_is_reported(make_video, name):
    path = make_video(name, 40, (256, 96), **CONTAINERS[name])
    assert read_errors(path) == []
    with av.open(str(path)) as container:
        positions = sorted({packet.pos for packet in container.demux() if packet.size and packet.pos is not None})
    for position in (positions[len(positions) * 9 // 10], positions[len(positions) * 2 // 3]):
        os.truncate(path, position + 7)
        (cause,) = read_errors(path)
        assert cause.startswith("truncated")


@pytest.mark.parametrize(
    ("name", "video_options", "marker", "shift"),
    [
        ("a.avi", {"codec": "mpeg4"}, b"00dc", 0),
        ("inside-header.mp4", FRAGMENTED, b"moof", 20),
        ("without-data.mp4", FRAGMENTED, b"mdat", -4),
        ("indexed.mp4", FRAGMENTED | {"muxer": {"movflags": "frag_keyframe+empty_moov+dash+global_sidx"}}, b"moof", -4),
    ],
)
def test_a_file_that_ends_between_frames_is_reported(make_video, name, video_options, marker, shift):
    path = make_video(name, 40, (256, 96), **video_options)
    assert read_errors(path) == []
    data = path.read_bytes()
    os.truncate(path, data.rindex(marker, 0, len(data) * 3 // 4) + shift)
    assert read_errors(path)[0].startswith("truncated")


@pytest.mark.parametrize("name", ["fragmented.mp4", "a.avi", "a.wmv", "a.mkv"])
def test_trailing_metadata_is_not_truncation(make_video, name):
    path = make_video(name, **CONTAINERS[name])
    path.write_bytes(path.read_bytes() + b"Vendor trailer 1.0" + bytes(40))
    assert read_errors(path) == []


def test_a_fragmented_mp4_is_checked_against_its_declared_duration(make_video):
    muxer = {"movflags": "frag_keyframe+empty_moov+default_base_moof+skip_trailer"}
    path = make_video("a.mp4", 40, options={"g": "5"}, muxer=muxer)
    data, mehd = bytearray(path.read_bytes()), struct.pack(">I4sII", 16, b"mehd", 0, 1600)  # 40 frames, in milliseconds
    for name in (b"moov", b"mvex"):
        start = data.index(name) - 4
        data[start : start + 4] = (int.from_bytes(data[start : start + 4]) + len(mehd)).to_bytes(4)
    data[start + 8 : start + 8] = mehd
    path.write_bytes(data)
    assert read_errors(path) == []
    os.truncate(path, data.rindex(b"moof", 0, len(data) * 3 // 4) - 4)
    assert read_errors(path)[0].startswith("truncated")
