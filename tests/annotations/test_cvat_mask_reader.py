import numpy as np
import pytest

from coseg_torch import InputError
from coseg_torch.annotations import resolve_labels
from coseg_torch.annotations.mask_reader import encode_mask_png


def test_cvats_segmentation_masks(sources, instance_mask, save_file, describe_labels, tmp_path):
    save_file(
        "task/labelmap.txt", "# label:color_rgb:parts:actions\nbackground:0,0,0::\ncat:250,50,83::\ndog:1,2,3::\n"
    )
    classes = np.array([(0, 0, 0), (250, 50, 83), (1, 2, 3)], np.uint8)
    save_file("task/SegmentationClass/clip/00001.png", classes[np.minimum(instance_mask, 1)])
    save_file("task/SegmentationObject/clip/00001.png", encode_mask_png(instance_mask))
    save_file("task/SegmentationClass/clip/00002.png", classes[instance_mask])
    labels = resolve_labels(sources, [], tmp_path / "task")
    assert [row[2:] for row in describe_labels(labels)] == [
        (1, True, "cat", 750),
        (1, False, "dog", None),
        (2, True, "cat", 300),
        (2, True, "dog", 450),
    ]
    assert {tuple(np.unique(labels[0].read_mask()[instance_mask == value])) for value in (1, 2)} == {(1,), (2,)}
    save_file("task/SegmentationClass/clip/00003.png", classes[instance_mask] // 2)
    with pytest.raises(InputError, match=r"00003\.png: the color 0,1,1 is not listed in labelmap\.txt"):
        resolve_labels(sources, [], tmp_path / "task")


@pytest.fixture
def read_task(sources, instance_mask, save_file, describe_labels, tmp_path):
    def read_labels(label_map, colors, empty_count=0, **options):
        save_file("task/labelmap.txt", label_map)
        for index in range(1 + empty_count):
            pixels = np.uint8(colors)[instance_mask * (index == 0)]
            save_file(f"task/SegmentationClass/frame_{index:06}.png", pixels)
        return [row[1::2] for row in describe_labels(resolve_labels(sources, [], f"clip={tmp_path}/task", **options))]

    return read_labels


@pytest.mark.parametrize(
    ("label_map", "message"),
    [
        ("background:0,0,0::\ncrate:9,8,7::\nstone:9,8,7::", "'crate' and 'stone' have the same color 9,8,7"),
        ("background:0,0,0::\ncrate:9,8,7::\ncoal:0,0,0::", "'coal' and the background have the same color"),
        ("crate:9,8,7::\ncoal:0,0,0::", "'coal' and the background"),
        ("background:0,0,0::\nящик:9,8,7::".encode("cp1251"), "line 2: .* save the file as UTF-8"),
    ],
)
def test_ambiguous_classes_are_named(read_task, label_map, message):
    with pytest.raises(InputError, match=message):
        read_task(label_map, [(0, 0, 0), (9, 8, 7), (9, 8, 7)])


@pytest.mark.parametrize("void_entry", ["", "ignored:224,224,192::"])
def test_void_and_a_colored_background(read_task, void_entry):
    label_map = f"background:255,255,255::\ncoal:0,0,0::\n{void_entry}"
    assert read_task(label_map, [(255, 255, 255), (0, 0, 0), (224, 224, 192)]) == [(0, True, 300)]


def test_mostly_empty_masks_are_unlabeled(read_task, caplog):
    task = "background:0,0,0::\ncrate:128,0,0::", [(0, 0, 0), (128, 0, 0), (128, 0, 0)], 3
    assert read_task(*task) == [(0, True, 750)] and "3 of 4 images have no annotation" in caplog.text
    assert [row[1] for row in read_task(*task, unannotated="absent")] == [True, False, False, False]


def test_own_export_keeps_its_absent_frames(sources, instance_mask, save_file, describe_labels, tmp_path):
    save_file("task/labelmap.txt", "background:0,0,0::\na%3Ab:128,0,0::\n")
    for index in range(4):
        mask = encode_mask_png(np.uint8(instance_mask > 0) * (index == 0))
        save_file(f"task/SegmentationClass/clip/{index:05}.png", mask)
    labels = describe_labels(resolve_labels(sources, [], tmp_path / "task"))
    assert [row[3:5] for row in labels] == [(True, "a:b")] + [(False, "a:b")] * 3
