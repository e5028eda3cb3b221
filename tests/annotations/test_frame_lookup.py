import os
import random

import numpy as np
import pytest
from PIL import Image

from coseg_torch.annotations import Label, resolve_labels, write_labels
from coseg_torch.annotations.text_file import MAX_LABEL_BYTES
from coseg_torch.annotations.value_parsing import parse_time
from coseg_torch.errors import InputError
from coseg_torch.media import find_sources

EXPECTED = {"clip": {3: True}, "day/other": {1: False}}


def get_presence_by_frame(labels):
    actual = {}
    for label in labels:
        actual.setdefault(label.video, {}).update(dict.fromkeys(label.frames, label.present))
    return actual


@pytest.fixture
def resolve(make_video, tmp_path):
    make_video("in/clip.mp4", timestamps=[5, 5.04, 5.5, 17.5, 17.6, 17.64])
    make_video("in/day/other.mp4")

    def resolve_presence(text=None, **options):
        if text is not None:
            options["labels"] = tmp_path / "labels.csv"
            options["labels"].write_bytes(text if isinstance(text, bytes) else text.encode())
        return get_presence_by_frame(resolve_labels(*find_sources(tmp_path / "in"), **options))

    return resolve_presence


@pytest.mark.parametrize(
    "text",
    [
        "video,frame,present\nclip.mp4,3,1\nday/other,1,0\n",
        "\ufeffVideo;FRAME;Present\r\nCLIP.MP4;3,0;Yes\r\nother.mp4;1;no\r\n;;\r\n",
        "present\tnote\tvideo\tframe\nTRUE\ta, b; c\tclip\t3.0\n\nFALSE\t\tday\\other.mp4\t1",
        'Labels, by me\n\n video , frame , present \n "clip" , 3 , 1.0 \n# checked\n in/day/other.mp4 , 1 , 0,,\n',
        "video,frame,time,present\nclip,3.000e+00,,1.000e+00\nother,,０．０４,０\n",
        "sep=;\nvideo;time (s);present\nclip;12,5;1\nother;0,05;0\n",
        'video,time,present\rclip,"0:12,5",1\rother,00:00:00.040,0\r',
        "video,frame,time,present\nclip,,12.59,1\nC:\\data\\day\\other.mp4,1,,0\n'clip,3,,1\n",
    ],
)
def test_spreadsheet_forms(resolve, text):
    assert resolve(text) == EXPECTED


def test_arguments_and_mappings(resolve, tmp_path):
    assert resolve(present=["clip.mp4:3"], absent=[f"{tmp_path}/in/day/other.mp4:1"]) == EXPECTED
    assert resolve(present=["clip.mp4:0:12.5", "clip:12.5", "clip:12.5s"], absent=["other:0.04"]) == EXPECTED
    assert resolve(labels={"clip": {np.int64(3): np.True_}, tmp_path / "in/day/other.mp4": {1: 0}}) == EXPECTED
    assert resolve("video,frame,present\n") == resolve() == {}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("clpi.mp4,3,1", r"line 2: no video 'clpi.mp4' among the inputs; did you mean 'clip'\?"),
        ("\nclip,6,1", "line 3: frame 6 is out of range; clip has frames 0 to 5"),
        ("clip,3,1\nclip.mp4,3,0", "line 3: frame 3 of clip is labelled present and absent .*line 2"),
        ("clip,-1,1", "line 2: frame must be a whole number"),
        ("clip,2.5,1", "line 2: frame must be a whole number"),
        ("clip,three,1", "line 2: frame must be a whole number"),
        ("clip,1.000,1", "line 2: .*thousands"),
        ("clip,3,maybe", "line 2: present must be"),
        ("clip,3", "line 2: present must be"),
        ("clip,,1", "line 2: the frame or time is missing"),
        ('clip,3,"1\nclip,4,1', "line 2: a quote is opened and never closed"),
        ("clip,3,0,1", "line 2: 4 values under 3 columns"),
    ],
)
def test_errors_give_the_line(resolve, rows, message):
    with pytest.raises(InputError, match=f"labels.csv, {message}"):
        resolve(f"video,frame,present\n{rows}\n")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text": "clip,3,1\n"}, "no header row"),
        ({"text": "video,frame,frame,present\n"}, "more than one frame column"),
        ({"text": b"PK\x03\x04\x14\0\x06\0"}, "a spreadsheet workbook"),
        ({"text": b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"}, "a spreadsheet workbook"),
        ({"text": random.Random(0).randbytes(4000)}, "not text|no header row"),
        ({"text": "video,time,present\nclip,14,1"}, "14 s is past the end of clip"),
        ({"text": "video,time,present\nclip,0:75,1"}, "time must look like"),
        ({"labels": "missing.csv"}, "missing.csv: no such file"),
        ({"labels": {"clip": [3]}}, "labels must be"),
        ({"present": ["clip"]}, "--present clip: write VIDEO:FRAME"),
        ({"absent": ["clpi:0:12.5"]}, "did you mean 'clip'"),
        ({"present": ["clip:3.0"]}, "could be a frame or a time"),
        ({"present": ["clip:3"], "absent": ["clip:12.5"]}, "present and absent"),
    ],
)
def test_other_errors(resolve, options, message):
    with pytest.raises(InputError, match=message):
        resolve(**options)


def test_file_size_limit(resolve):
    with pytest.raises(InputError, match="at most 20 MB"):
        resolve(b"\n" * (MAX_LABEL_BYTES + 1))


def test_ambiguous_video_name_is_rejected(resolve, make_video):
    make_video("in/clip.mov")
    make_video("in/at 12:30.mp4")
    assert resolve(present=["clip.mov:7", "at 12:30:2"]) == {"at 12:30": {2: True}, "clip.mov": {7: True}}
    with pytest.raises(InputError, match=r"could be 'clip\.mov' or 'clip\.mp4'"):
        resolve(present=["clip:1"])


def test_same_name_outside_the_inputs_is_not_matched(resolve, make_video):
    with pytest.raises(InputError, match="no video"):
        resolve(present=[f"{make_video('elsewhere/clip.mp4')}:1"])


def test_labels_on_unusable_files(resolve, make_video, tmp_path):
    (tmp_path / "in/empty.mp4").touch()
    cut = make_video("in/cut.mkv", 40, (256, 96), options={"crf": "5"})
    os.truncate(cut, cut.stat().st_size * 2 // 3)
    assert resolve(present=["clip:3", "empty.mp4:1", "cut:39"]) == {"clip": {3: True}}
    with pytest.raises(InputError, match=r"empty\.mp4: the file is empty"):
        resolve(present=["empty:1"], absent=["clip:1"])
    with pytest.raises(InputError, match=r"cut\.mkv: truncated"):
        resolve(present=["cut:39"])


def test_frame_directories(resolve, tmp_path):
    (tmp_path / "in/stills").mkdir()
    for number in (1, 2, 10):
        Image.new("RGB", (8, 8)).save(tmp_path / f"in/stills/f_{number}.png")
    assert resolve(present=["stills:f_10.png"], absent=["stills:1"]) == {"stills": {1: False, 2: True}}
    with pytest.raises(InputError, match="no timestamps"):
        resolve(present=["stills:0.5"])


def test_written_labels_read_back_and_stay_text(tmp_path):
    names = ["=1+1", "-x", "@a", "007", "'q", "#1", 'a,"b";c', "ビデオ", "video"]
    sources, _ = find_sources(dict.fromkeys(names, np.zeros((6, 8, 8, 3), np.uint8)))
    labels = {name: {index % 5: True, 5: False} for index, name in enumerate(names)}
    write_labels(tmp_path / "labels.csv", [Label(name, *item) for name in names for item in labels[name].items()])
    assert get_presence_by_frame(resolve_labels(sources, [], tmp_path / "labels.csv")) == labels
    assert not any(line[0] in "=+-@0" for line in (tmp_path / "labels.csv").read_text("utf-8").splitlines())
    assert len(list(tmp_path.iterdir())) == 1


def test_time_notations_agree():
    rng = random.Random(0)
    for _ in range(200):
        hours, minutes, seconds = rng.randrange(3), rng.randrange(60), rng.randrange(60_000) / 1000
        total = hours * 3600 + minutes * 60 + seconds
        for text in (f"{hours:02}:{minutes:02}:{seconds:06.3f}", f"{hours * 60 + minutes}:{seconds}", f"{total}s"):
            assert parse_time(text) == parse_time(text.replace(".", ",")) == pytest.approx(total)


def test_times_follow_the_player_when_video_starts_after_audio(make_video):
    sources, _ = find_sources(
        make_video("late.mp4", timestamps=[2 + index / 10 for index in range(10)], audio_seconds=3)
    )
    labels = resolve_labels(sources, [], present=["0:02.5"], absent=["0-2.2s"])
    assert [label.frames for label in labels] == [range(5, 6), range(3)]
    with pytest.raises(InputError, match=r"1 s is before the first frame of late, at 2\.000 s"):
        resolve_labels(sources, [], present=["0:01"])
