"""Exports load in the trainers' own readers."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from pycocotools.coco import COCO

from coseg_torch.annotations import resolve_labels
from coseg_torch.results import export

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")
NAMES = ["images", ".hidden/é [1]", "a/b", "a_b", "e"]
CATEGORIES = ["no", "a: 'b'"]

LOAD_WITH_ULTRALYTICS = """
import json, os, sys
sys.addaudithook(lambda event, _: event in ("socket.getaddrinfo", "socket.connect") and os._exit(7))
from ultralytics.utils import ONLINE, SETTINGS
assert not ONLINE
SETTINGS.update(sync=False)
from ultralytics.data import YOLODataset, utils
utils.check_font = lambda *_: None  # it would download one
data, found = utils.check_det_dataset(sys.argv[1], autodownload=False), {}
for part in ("train", "val"):
    items = YOLODataset(img_path=data[part], data=data, task="segment", imgsz=64, augment=False)
    assert all(len(items[n]["cls"]) == len(label["cls"]) for n, label in enumerate(items.labels))
    for label in items.labels:
        masks = [utils.polygon2mask(label["shape"], [(s * label["shape"][::-1]).ravel()]) for s in label["segments"]]
        found[label["im_file"]] = [(data["names"][int(c)], m.tolist()) for c, m in zip(label["cls"].ravel(), masks)]
open(sys.argv[2], "w").write(json.dumps(found))
"""


@pytest.fixture(scope="module")
def export_shapes(builder, tmp_path_factory):
    """Return a function that exports all 20 frames of `write_shapes`, 8 of them for validation."""
    result = builder.write_shapes(tmp_path_factory.mktemp("out"), CATEGORIES, sources=builder.make_sources(NAMES))
    inputs = [builder.make_clip("0000", seed=seed)[0] for seed in range(5)]
    return lambda format, path: export(result, format, path, inputs=inputs, val=0.4, all_frames=True)


def check_objects(builder, image_path, objects):
    """`objects` holds the category name and mask of each loaded annotation."""
    values = builder.make_values(int(Path(image_path).stem[-5:]))
    assert [name for name, _ in objects] == [CATEGORIES[value - 1] for value in np.unique(values)[1:]]
    assert all(np.array_equal(mask, values == CATEGORIES.index(name) + 1) for name, mask in objects)


def test_yolo_loads_in_ultralytics(tmp_path, builder, export_shapes):
    if not importlib.util.find_spec("ultralytics"):
        pytest.skip("needs Ultralytics; see docs/exports.md")
    directory = export_shapes("yolo", tmp_path / "set").rename(tmp_path / "moved")
    offline = {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_CONFIG_DIR": str(tmp_path)}
    command = [sys.executable, "-c", LOAD_WITH_ULTRALYTICS, directory / "data.yaml", tmp_path / "found.json"]
    subprocess.run(command, env=os.environ | offline, cwd=tmp_path, check=True)
    found = json.loads((tmp_path / "found.json").read_text())
    assert len(found) == 20 and sum("/moved/images/val/" in name for name in found) == 8
    for name, objects in found.items():
        check_objects(builder, name, objects)


@pytest.mark.parametrize("format", ["yolo", "coco"])
def test_training_set_loads_in_supervision(tmp_path, builder, export_shapes, format):
    loader = pytest.importorskip("supervision", reason="needs supervision; see docs/exports.md").DetectionDataset
    export_shapes(format, tmp_path)
    for split, image_count in (("train", 12), ("val" if format == "yolo" else "valid", 8)):
        if format == "yolo":
            paths = tmp_path / "images" / split, tmp_path / "labels" / split, tmp_path / "data.yaml"
            dataset = loader.from_yolo(*map(str, paths))
        else:
            dataset = loader.from_coco(str(tmp_path / split), str(tmp_path / split / "_annotations.coco.json"))
        assert len(dataset) == image_count and dataset.classes == CATEGORIES
        for path, image, detections in dataset:
            assert image.shape == (32, 48, 3)
            check_objects(builder, path, [(CATEGORIES[item[3]], item[1]) for item in detections])


def test_coco_split_has_rf_detr_layout(tmp_path, builder, export_shapes):
    export_shapes("coco", tmp_path)
    for directory in (tmp_path / "train", tmp_path / "valid"):
        coco = COCO(directory / "_annotations.coco.json")
        assert {image["file_name"] for image in coco.imgs.values()} == {path.name for path in directory.glob("*.jpg")}
        for image_id, image in coco.imgs.items():
            objects = [
                (coco.cats[item["category_id"]]["name"], coco.annToMask(item)) for item in coco.imgToAnns[image_id]
            ]
            check_objects(builder, image["file_name"], objects)


def test_coco_split_loads_as_labels(tmp_path, builder, export_shapes):
    labels = resolve_labels(builder.make_sources(NAMES), [], export_shapes("coco", tmp_path))
    assert (len(labels), sum(label.present for label in labels)) == (40, 25)
