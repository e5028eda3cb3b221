import numpy as np
import pytest

from coseg_torch import InputError
from coseg_torch.annotations import LabelArgument, list_mask_paths, resolve_labels
from coseg_torch.media import find_photos, find_sources


@pytest.mark.parametrize(
    ("option", "text", "expected"),
    [
        ("present", "clip:30-90", ("clip", 30, 90, True, "object", None)),
        ("absent", "big cat=day/other:all", ("day/other", 0, 99, False, "big cat", None)),
        ("click", "cat=clip:17:21,14.5", ("clip", 17, 17, True, "cat", (21, 14.5))),
        ("not-click", "clip:17: 21, 14", ("clip", 17, 17, False, "object", (21, 14))),
        ("box", "clip:5:1,2,3,4", ("clip", 5, 5, True, "object", (1, 2, 3, 4))),
        ("not-box", "clip:5-6:1,2,3,4", ("clip", 5, 6, False, "object", (1, 2, 3, 4))),
        ("mask", "cat=clip:5:{}/at 1:30=x.png", ("clip", 5, 5, True, "cat", 750)),
    ],
)
def test_argument_syntax(sources, describe_labels, save_file, instance_mask, tmp_path, option, text, expected):
    save_file("at 1:30=x.png", instance_mask)
    assert describe_labels(resolve_labels(sources, [], LabelArgument(option, text.format(tmp_path)))) == [expected]


@pytest.mark.parametrize(
    ("option", "text", "message"),
    [
        ("click", "clip:17", "write VIDEO:FRAME:X,Y"),
        ("click", "clip:21,14", "write VIDEO:FRAME:X,Y"),
        ("box", "clip:17:1,2", "write VIDEO:FRAME:X,Y,WIDTH,HEIGHT"),
        ("click", "clip:17:X,Y", "x must be a number of pixels"),
        ("mask", "clip:17:missing.png", "missing.png: no such file"),
        ("present", "cat=clpi:17", "did you mean 'clip'"),
        ("present", "clip:9-3", "ends before it starts"),
    ],
)
def test_invalid_labels_are_rejected(sources, option, text, message):
    with pytest.raises(InputError, match=f"--{option} {text}: .*{message}"):
        resolve_labels(sources, [], LabelArgument(option, text))


def test_times_and_names_with_the_separators(make_video, describe_labels, tmp_path):
    make_video("in/v=1 at 12:30.mp4", frame_count=30)
    make_video("in/clip.mp4")
    inputs = [LabelArgument("click", "cat=v=1 at 12:30:0:01:5,6"), LabelArgument("absent", "v=1 at 12:30:0-0.2s")]
    assert describe_labels(resolve_labels(*find_sources(tmp_path / "in"), inputs)) == [
        ("v=1 at 12:30", 25, 25, True, "cat", (5, 6)),
        ("v=1 at 12:30", 0, 5, False, "cat", None),
    ]


def test_photos_by_name_each_with_its_own_size(save_file, describe_labels, tmp_path):
    for name, size in [("0-1.png", 8), ("2027-03-09.png", 8), ("IMG_1.jpg", 40)]:
        save_file(f"party/{name}", np.zeros((size, size, 3), np.uint8))
    photos = [find_photos(tmp_path / "party")[0]]
    inputs = [
        LabelArgument("click", "cat=img_1.JPG:30,30"),
        LabelArgument("absent", "party:2027-03-09"),
        LabelArgument("absent", "0"),
    ]
    assert [row[1:4] for row in describe_labels(resolve_labels(photos, [], inputs))] == [
        (2, 2, True),
        (1, 1, False),
        (0, 0, False),
    ]
    for option, text, message in [
        ("click", "0-1.png:30,30", "outside the frame, which is 8×8"),
        ("present", "0-1", "could be an image or a range"),
        ("present", "IMG_2.jpg", "party has no image 'IMG_2.jpg'"),
        ("click", "all:2,2", "differ in size"),
    ]:
        with pytest.raises(InputError, match=message):
            resolve_labels(photos, [], LabelArgument(option, text))


def test_masks_among_the_photos_are_not_photos(save_file, instance_mask, tmp_path):
    for name in ("a.png", "a-mask.png", "b.png", "b-mask.png"):
        save_file(f"party/{name}", instance_mask)
    label_path = save_file("party/labels.csv", "video,frame,mask\nparty,a.png,a-mask.png")
    masks = list_mask_paths([label_path, LabelArgument("mask", f"b.png:{tmp_path}/party/b-mask.png")])
    assert list(find_photos(tmp_path / "party", masks)[0].images) == ["a", "b"]
