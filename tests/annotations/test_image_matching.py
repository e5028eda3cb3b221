import json
import shutil

import cv2
import numpy as np
import pytest

from coseg_torch import InputError
from coseg_torch.annotations import resolve_labels
from coseg_torch.media import find_photos, find_sources

HASH = "0123456789abcdef" * 2


def make_photo(seed):
    return cv2.resize(np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8), (64, 48))


@pytest.fixture
def photos(save_file, tmp_path):
    for seed, name in enumerate(["a.jpg", "my cat (2).jpg", "z.png"]):
        save_file(f"day1/{name}", make_photo(seed))
    return [find_photos(tmp_path / "day1")[0]]


@pytest.fixture
def save_coco(save_file):
    """Entry n has a box at x = n + 1."""

    def write_coco(path, names, size=(64, 48)):
        images = [{"id": n, "file_name": name, "width": size[0], "height": size[1]} for n, name in enumerate(names)]
        annotations = [{"image_id": n, "category_id": 1, "bbox": [n + 1, 4, 8, 8]} for n in range(len(names))]
        coco = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "cat"}]}
        return save_file(path, json.dumps(coco))

    return write_coco


def list_boxes(sources, path):
    return [(label.frames[0], label.box[0]) for label in resolve_labels(sources, [], path)]


@pytest.mark.parametrize(
    ("path", "names"),
    [
        ("set/result.json", ["images/0c4e77d2-my_cat_2.jpg", "..\\..\\media\\upload\\4\\1c4e77d2-a.jpg"]),
        ("set/result.json", ["images/0c4e77d2__my%20cat%20(2).jpg", "/data/upload/1/1c4e77d2-a.jpg"]),
        ("set/train/_annotations.coco.json", [f"my-cat-2-_jpg.rf.{HASH}.jpg", f"a_jpg.rf.{HASH}.jpg"]),
        ("set/labels.json", ["my cat (2).jpg", "/home/someone/pictures/A.JPG"]),
        ("set/annotations/instances_Train.json", ["my cat (2).jpg", "day1/a.jpg"]),
    ],
)
def test_export_directories_match_the_originals(photos, save_coco, tmp_path, path, names):
    assert list_boxes(photos, save_coco(path, names)) == list_boxes(photos, tmp_path / "set") == [(1, 1), (0, 2)]


def test_content_overrides_a_name_that_an_export_made_unique(photos, save_coco, save_file, tmp_path):
    (tmp_path / "set/data").mkdir(parents=True)
    shutil.copy(tmp_path / "day1/z.png", tmp_path / "set/data/a.png")
    shutil.copy(tmp_path / "day1/a.jpg", tmp_path / "set/data/a-2.jpg")
    assert list_boxes(photos, save_coco("set/labels.json", ["a.png", "a-2.jpg"])) == [(2, 1), (0, 2)]
    save_file("set/data/a.jpg", make_photo(9))
    with pytest.raises(InputError, match="is a different image from"):
        list_boxes(photos, save_coco("set/labels.json", ["a.jpg"]))


def test_resized_copies_are_used_and_augmented_ones_are_not(photos, save_coco, save_file, tmp_path, caplog):
    copies = {
        "a_jpg.rf.1.jpg": make_photo(0)[:, ::-1],
        "a_jpg.rf.2.jpg": make_photo(0),
        "z_png.rf.3.jpg": make_photo(2)[9:],
    }
    for name, pixels in copies.items():
        save_file(f"set/train/{name}", cv2.resize(pixels, (32, 32)))
    save_coco("set/train/_annotations.coco.json", list(copies), (32, 32))
    assert list_boxes(photos, tmp_path / "set") == [(0, 4)] and "2 of 3 images are augmented" in caplog.text
    assert list_boxes([find_photos(tmp_path / "set/train")[0]], tmp_path / "set") == [(0, 1), (1, 2), (2, 3)]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["x/a.jpg", "y/a.jpg"], "image y/a.jpg: this entry and 'x/a.jpg' both match"),
        (["a.jpg", "a.png"], "both match"),
        (["0c4e77d2-a.jpg", "1c4e77d2-a.jpg"], "both match"),
        (["day1/z.png", "day2/a.jpg"], "it is in 'day2'"),
        ([f"clip_mp4-0003_jpg.rf.{HASH}.jpg"], "numbers its samples"),
    ],
)
def test_an_entry_never_lands_on_another_image(photos, save_coco, names, message):
    with pytest.raises(InputError, match=message):
        list_boxes(photos, save_coco("coco.json", names))


def test_equal_names_in_several_directories(photos, save_coco, save_file, tmp_path):
    save_file("day2/a.jpg", make_photo(5))
    path = save_coco("set/coco.json", ["day2/a.jpg", "day1/a.jpg"])
    assert list_boxes([find_photos([tmp_path / "day1/a.jpg", tmp_path / "day2/a.jpg"])[0]], path) == [(1, 1), (0, 2)]
    sources, _ = find_sources([tmp_path / "day1", tmp_path / "day2"])
    assert [label.video for label in resolve_labels(sources, [], path)] == ["day2", "day1"]
    with pytest.raises(InputError, match="matches several images"):
        list_boxes(sources, save_coco("set/coco.json", ["a.jpg"]))


def test_frames_of_another_video_are_rejected(sources, save_coco):
    assert list_boxes(sources[:1], save_coco("coco.json", ["images/frame_000003.png", "clip_00005.jpg"])) == [
        (3, 1),
        (5, 2),
    ]
    with pytest.raises(InputError, match="no video 'film'"):
        list_boxes(sources[:1], save_coco("coco.json", ["film/00003.jpg"]))
