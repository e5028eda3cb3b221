import os
import pickle

import av
import numpy as np
import pytest

from coseg_torch.media import find_sources, video_decoder, video_source

SHORT_GOP = "keyint=12:min-keyint=12:scenecut=0:bframes=3:b-adapt=0"


def open_source(path):
    return find_sources(path)[0][0]


def assert_frames_match(source, indices, all_frames):
    actual = list(source.iter_frames(indices=indices))
    assert [frame.index for frame in actual] == [number for number in indices if 0 <= number < len(all_frames)]
    assert all(
        np.array_equal(f.pixels, all_frames[f.index].pixels) and f.time == all_frames[f.index].time for f in actual
    )


def remux_video(path, modify_packet):
    with av.open(str(path)) as old, av.open(str(path.with_stem("new")), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for packet in old.demux():
            if packet.size:
                modify_packet(packet)
                packet.stream = stream
                new.mux(packet)
    return path.with_stem("new")


@pytest.mark.parametrize(
    ("name", "video_options", "seeks"),
    [
        ("closed.mp4", {"options": {"x264-params": SHORT_GOP}}, True),
        ("open.mp4", {"options": {"x264-params": f"{SHORT_GOP}:open-gop=1"}}, True),
        ("sound.mkv", {"options": {"x264-params": SHORT_GOP}, "audio_seconds": 3}, True),
        ("live.webm", {"codec": "libvpx-vp9", "options": {"g": "12"}, "muxer": {"live": "1"}}, True),
        ("hevc.mp4", {"codec": "libx265", "options": {"x265-params": f"{SHORT_GOP}:log-level=0"}}, True),
        ("fragments.mp4", {"options": {"g": "12"}, "muxer": {"movflags": "frag_keyframe+empty_moov"}}, True),
        ("refresh.mp4", {"options": {"x264-params": "keyint=12:intra-refresh=1"}}, False),
        ("broadcast.ts", {"options": {"g": "12"}}, False),
    ],
)
def test_listed_frames_are_equal_to_a_sequential_decode(make_video, monkeypatch, name, video_options, seeks):
    source, rng = open_source(make_video(name, 60, (64, 64), **video_options)), np.random.default_rng(0)
    all_frames = list(source.iter_frames())
    if seeks:
        monkeypatch.setattr(source, "_decode_sequentially", None)
    for indices in [[], [-1, 59, 60, 99], range(23, 26), range(60), *([number] for number in range(10, 15))]:
        assert_frames_match(source, indices, all_frames)
    for count in (2, 3, 5, 20):
        assert_frames_match(source, np.sort(rng.choice(60, count, replace=False)).tolist(), all_frames)
    assert source.read_errors == []


@pytest.mark.parametrize("fault", ["stamps in stored order", "all marked as keys", "trimmed start"])
def test_a_misleading_index_does_not_shift_frame_indices(make_video, fault):
    def modify_packet(packet):
        if fault == "stamps in stored order":
            packet.pts = packet.dts = packet.dts + 2 * packet.duration
        elif fault == "all marked as keys":
            packet.is_keyframe = True
        else:
            packet.pts, packet.dts = packet.pts - 5 * packet.duration, packet.dts - 5 * packet.duration

    source = open_source(remux_video(make_video("a.mp4", 40, options={"x264-params": SHORT_GOP}), modify_packet))
    all_frames = list(source.iter_frames())
    assert len(all_frames) == source.count_frames() == (35 if fault == "trimmed start" else 40)
    for number in range(len(all_frames)):
        assert_frames_match(source, [number], all_frames)


def test_damage_among_listed_frames_is_reported(make_video):
    path = make_video("a.mp4", 40, options={"g": "10", "bf": "0"})
    with av.open(str(path)) as container:
        packet = list(container.demux())[14]
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), b"\xff" * packet.size, packet.pos)
    source = open_source(path)
    assert_frames_match(source, [3, 13, 14, 25], list(open_source(path).iter_frames()))
    assert "corrupt" in source.read_errors[0].cause


@pytest.mark.parametrize("lost", [(11, 12), (12,), (12, 13), (23, 24, 25), (14, 15, 16)], ids=str)
def test_frames_that_damage_reorders_can_be_read_again(make_video, lost):
    path = make_video("a.mp4", 40, options={"x264-params": SHORT_GOP})
    with av.open(str(path)) as container:
        packets = list(container.demux())
    with path.open("r+b") as file:
        for number in lost:
            os.pwrite(file.fileno(), bytes(packets[number].size), packets[number].pos)
    source = open_source(path)
    assert [frame.index for frame in source.iter_frames()] == list(range(40))
    assert [frame.index for frame in source.iter_frames(indices=[38, 39])] == [38, 39]


@pytest.mark.parametrize(("name", "indices", "max_decoded"), [("a.mp4", [2, 50], 12), ("a.ts", [2, 5], 6)])
def test_few_frames_take_little_decoding(make_video, monkeypatch, name, indices, max_decoded):
    source = open_source(make_video(name, 90, options={"x264-params": SHORT_GOP}))
    decoded, original = [], video_decoder.VideoDecoder._decode_packets
    monkeypatch.setattr(
        video_decoder.VideoDecoder,
        "_decode_packets",
        lambda *inputs: (decoded.append(1) or p for p in original(*inputs)),
    )
    assert len(list(source.iter_frames(indices=indices))) == 2 and len(decoded) <= max_decoded


@pytest.mark.parametrize("name", ["a.mp4", "a.avi"])
def test_cached_metadata_survives_pickling(make_video, monkeypatch, name):
    source = open_source(make_video(name))
    list(source.iter_frames())
    facts = source.get_fingerprint(), source.get_timestamps()
    monkeypatch.setattr(video_source, "VideoDecoder", None)
    source.path.unlink()
    copy = pickle.loads(pickle.dumps(source))
    assert (copy.get_fingerprint(), copy.get_timestamps(), copy.count_frames(), copy.fps) == (*facts, 12, 25)
