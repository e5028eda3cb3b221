import json

import pytest

from coseg_torch import InputError
from coseg_torch.annotations import resolve_labels
from coseg_torch.annotations.mask_reader import encode_mask_png
from coseg_torch.media import find_sources


def test_mask_directory(sources, instance_mask, save_file, describe_labels, tmp_path):
    save_file("fixed/day/other/00007.png", instance_mask)
    save_file("fixed/clip/00002.png", 0 * instance_mask)
    expected = [("clip", 2, 2, False, "object", None), ("day/other", 7, 7, True, "object", 750)]
    assert describe_labels(resolve_labels(sources, [], tmp_path / "fixed")) == expected
    assert describe_labels(resolve_labels(sources, [], tmp_path / "fixed/day/other")) == expected[1:]
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match="contains no PNG masks"):
        resolve_labels(sources, [], tmp_path / "empty")


def test_masks_of_image_files_go_by_stem(instance_mask, save_file, describe_labels, tmp_path):
    for stem in ("00001", "00002"):
        save_file(f"in/stills/{stem}.jpg", instance_mask)
    save_file("fixed/00001.png", instance_mask)
    labels = resolve_labels(*find_sources(tmp_path / "in"), tmp_path / "fixed")
    assert describe_labels(labels) == [("stills", 0, 0, True, "object", 750)]


def test_a_directory_is_tied_to_a_video_by_prefix(sources, instance_mask, save_file, describe_labels, tmp_path):
    save_file("a=b/00007.png", instance_mask)
    labels = resolve_labels(sources, [], f"day/other={tmp_path}/a=b")
    assert describe_labels(labels) == [("day/other", 7, 7, True, "object", 750)]


def test_a_results_absent_rows_are_labels(sources, instance_mask, save_file, describe_labels, tmp_path):
    save_file("out/run.json", json.dumps({"categories": ["cat"]}))
    save_file("out/empty-masks/64x48.png", 0 * instance_mask)
    save_file("out/masks/clip/00001.png", encode_mask_png(instance_mask))
    save_file("out/masks/clip/00002.png", encode_mask_png(instance_mask))  # a correction of an absent frame
    rows = ["clip,0,0,empty-masks/64x48.png", "clip,1,1,masks/clip/00001.png", "clip,2,0,empty-masks/64x48.png"]
    save_file("out/frames.csv", "\n".join(["video,frame,present,mask", *rows]))
    assert sorted(row[1:5:2] for row in describe_labels(resolve_labels(sources, [], tmp_path / "out"))) == [
        (0, False),
        (1, True),
        (2, True),
    ]
