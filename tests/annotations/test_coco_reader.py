import json

import numpy as np
import pytest
from pycocotools.mask import encode

from coseg_torch import InputError
from coseg_torch.annotations import resolve_labels


def encode_uncompressed_rle(mask):
    """RLE with its counts as a list, as CVAT writes it."""
    edges = np.flatnonzero(np.diff(mask.ravel("F"), prepend=False, append=~mask[-1, -1]))
    return {"size": list(mask.shape), "counts": np.diff(edges, prepend=0).tolist()}


def make_coco(names, *annotations):
    return json.dumps(
        {
            "images": [{"id": n, "file_name": name, "width": 64, "height": 48} for n, name in enumerate(names)],
            "annotations": [{"image_id": image, "category_id": kind, **shape} for image, kind, shape in annotations],
            "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "unused"}, {"id": 7, "name": "dog"}],
        }
    )


def test_coco(sources, instance_mask, save_file, describe_labels, tmp_path):
    packed = encode(np.asfortranarray(instance_mask == 2, np.uint8))
    text = make_coco(
        ["clip/00003.jpg", "default/day/other/00004.png", "clip/frame_000005.PNG"],
        (0, 1, {"segmentation": encode_uncompressed_rle(instance_mask == 1), "iscrowd": 1}),
        (0, 1, {"segmentation": packed | {"counts": packed["counts"].decode()}}),
        (1, 7, {"segmentation": [[10, 10, 20, 10, 20, 20, 10, 20], [30, 30, 35, 30, 35, 35, 30, 35], [1, 1, 2, 2]]}),
        (2, 7, {"segmentation": [], "bbox": [1, 2, 3, 4]}),
    )
    labels = resolve_labels(sources, [], save_file("task/annotations/instances_default.json", text))
    assert describe_labels(labels) == [
        ("clip", 3, 3, True, "cat", 750),
        ("clip", 3, 3, False, "dog", None),
        ("day/other", 4, 4, False, "cat", None),
        ("day/other", 4, 4, True, "dog", 125),
        ("clip", 5, 5, False, "cat", None),
        ("clip", 5, 5, True, "dog", (1, 2, 3, 4)),
    ]
    assert np.array_equal(labels[0].read_mask(), instance_mask)
    assert describe_labels(resolve_labels(sources, [], tmp_path / "task")) == describe_labels(labels)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not a COCO file"),
        ("[1]", "not a COCO file"),
        ('{"videos": [], "annotations": [], "categories": []}', "'images' is missing"),
        (make_coco(["frame_000001.PNG"], (0, 1, {})), "does not say which video"),
        (make_coco(["clip/00100.jpg"], (0, 1, {})), "image clip/00100.jpg: frame 100 is out of range"),
        (make_coco(["clip/0.jpg"], (0, 9, {})), "category 9, which is not listed"),
        (make_coco(["clip/0.jpg"], (0, 1, {"segmentation": {"size": [48, 64], "counts": [5, 5]}})), "do not add up"),
        (make_coco(["clip/0.jpg"], (0, 1, {"segmentation": {"size": [8, 6], "counts": [48]}})), "it is 6×8"),
        (make_coco(["clip/0.jpg"], (0, 1, {"segmentation": [[0, 0, 1e9, 0, 5, 5]]})), "far outside"),
    ],
)
def test_bad_coco(sources, save_file, text, message):
    with pytest.raises(InputError, match=f"bad.json.*{message}"):
        resolve_labels(sources, [], save_file("bad.json", text))


@pytest.fixture
def read_coco(sources, save_file, describe_labels):
    def read_labels(coco, **options):
        path = save_file("coco.json", coco if isinstance(coco, str) else json.dumps(coco))
        return describe_labels(resolve_labels(sources, [], path, **options))

    return read_labels


SQUARE = [10, 10, 20, 10, 20, 20, 10, 20]
BOX = {"bbox": [10, 5, 8, 20]}


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        *((BOX | {"segmentation": empty}, (10, 5, 8, 20)) for empty in ([], [[]], None, {}, [[], []], [[3, 4]])),
        (BOX | {"segmentation": [[1, 1, 5, 5, 9, 9]]}, (10, 5, 8, 20)),
        (BOX | {"segmentation": {"size": [48, 64], "counts": [48 * 64]}}, (10, 5, 8, 20)),
        ({"segmentation": SQUARE}, 100),
        ({"segmentation": np.reshape(SQUARE, (4, 2)).tolist()}, 100),
        ({"segmentation": [[], SQUARE]}, 100),
        ({"bbox": [], "keypoints": [3, 4, 2]}, None),
        (BOX | {"attributes": {"occluded": False, "rotation": 90.0}}, (4, 11, 20, 8)),
        (BOX | {"rotation": 270}, (4, 11, 20, 8)),
        (BOX | {"attributes": {"rotation": 45}}, pytest.approx((4.1, 5.1, 19.8, 19.8), abs=0.01)),
    ],
)
def test_shapes_as_tools_write_them(read_coco, shape, expected):
    assert read_coco(make_coco(["clip/1.jpg"], (0, 1, shape))) == [("clip", 1, 1, True, "cat", expected)]


def test_a_box_beside_a_polygon_makes_both_boxes(read_coco):
    labels = read_coco(make_coco(["clip/1.jpg"], (0, 1, {"segmentation": [SQUARE]}), (0, 1, BOX)))
    assert [row[5] for row in labels] == [(10, 10, 10, 10), (10, 5, 8, 20)]


def test_the_stated_size_is_scaled_to_the_frame(read_coco, instance_mask):
    half = encode_uncompressed_rle(instance_mask[1::2, 1::2] == 1)
    shapes = [BOX, {"segmentation": [SQUARE]}, {"segmentation": half}]
    coco = json.loads(make_coco([f"clip/{index}.jpg" for index in range(3)], *((n, 1, shapes[n]) for n in range(3))))
    for image in coco["images"]:
        image.update(width=32, height=24)
    assert [row[5] for row in read_coco(coco)] == [(20, 10, 16, 38), 400, 320]
    coco["images"][0].update(width=None, height=None)
    assert read_coco(coco)[0][5] == (10, 5, 8, 20)
    coco["images"][0].update(width=48, height=64)
    with pytest.raises(InputError, match="stated size is 48×64 but the frame is 64×48"):
        read_coco(coco)


def test_categories_are_matched_by_id(read_coco):
    coco = json.loads(make_coco(["clip/1.jpg", "clip/2.jpg"], ("0", "2", BOX), (1.0, 3, BOX)))
    coco["categories"] = [{"id": 0, "name": "crate"}, {"id": 2, "name": "crate"}, {"id": "3", "name": "crate"}]
    assert [row[1::2] for row in read_coco(coco)] == [(1, True, (10, 5, 8, 20)), (2, True, (10, 5, 8, 20))]
    coco["categories"].append({"id": 2, "name": "stone"})
    with pytest.raises(InputError, match="'crate' and 'stone' have the same category id 2"):
        read_coco(coco)


def test_unannotated_images(read_coco, caplog):
    def count_absent(image_count, own=False, **options):
        coco = json.loads(make_coco([f"clip/{index}.jpg" for index in range(image_count)], (0, 1, BOX)))
        for image in coco["images"] if own else ():
            image.update(video="clip", frame=image["id"], stem=f"{image['id']:05}", file_name=f"x{image['id']}.jpg")
        return sum(not row[3] for row in read_coco(coco, **options))

    assert (count_absent(2), count_absent(18, own=True), count_absent(18, unannotated="absent")) == (1, 17, 17)
    assert count_absent(2, unannotated="unlabeled") == 0 and not caplog.text
    assert count_absent(18) == 0 and "17 of 18 images have no annotation" in caplog.text
    with pytest.raises(InputError, match="unannotated must be"):
        count_absent(2, unannotated="yes")


def test_a_cvat_task_is_tied_to_one_of_several_videos(sources, save_file, describe_labels, tmp_path):
    text = make_coco(["frame_000004.PNG"], (0, 1, BOX))
    path = save_file("task/annotations/instances_default.json", text)
    save_file("task/annotations/person_keypoints_default.json", text)
    save_file("clip/annotations/instances_default.json", text)
    for labels, video in [
        (f"day/other={path}", "day/other"),
        (f"clip={tmp_path}/task", "clip"),
        (tmp_path / "clip", "clip"),
    ]:
        assert [row[:2] for row in describe_labels(resolve_labels(sources, [], labels))] == [(video, 4)]
    with pytest.raises(InputError, match="pass --labels VIDEO=PATH"):
        resolve_labels(sources, [], path)
