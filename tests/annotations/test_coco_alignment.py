import json

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from coseg_torch.annotations import resolve_labels
from coseg_torch.media import find_photos

STORED_BOX = (20, 3, 12, 10)


@pytest.fixture
def locate_object(tmp_path, save_file):
    """Return the box of a label on an 80×60 photo with an EXIF orientation, and the object's true upright box."""

    def read_box(orientation, convention, is_polygon, file_name="coco.json", contrast=200, extension="png", **fields):
        mask = cv2.rectangle(np.zeros((60, 80), np.uint8), STORED_BOX, 1, -1)
        exif = Image.Exif()
        exif[0x0112] = orientation
        (tmp_path / "photos").mkdir(exist_ok=True)
        Image.fromarray(20 + contrast * mask).convert("RGB").save(
            tmp_path / f"photos/a.{extension}", exif=exif.tobytes()
        )
        image = Image.fromarray(mask)
        image.getexif()[0x0112] = orientation
        upright = np.asarray(ImageOps.exif_transpose(image))
        expected, size = cv2.boundingRect(upright), (upright.shape[::-1] if convention == "upright" else (80, 60))
        box = (
            STORED_BOX
            if convention == "stored"
            else np.multiply(expected, np.tile(np.divide(size, upright.shape[::-1]), 2))
        )
        x, y, width, height = map(float, box)
        polygons = [[x, y, x + width, y, x + width, y + height, x, y + height]] if is_polygon else []
        coco = {
            "images": [{"id": 0, "file_name": f"a.{extension}", "width": size[0], "height": size[1]}],
            "annotations": [{"image_id": 0, "category_id": 1, "bbox": [x, y, width, height], "segmentation": polygons}],
            "categories": [{"id": 1, "name": "cat"}],
        }
        (label,) = resolve_labels(
            [find_photos(tmp_path / "photos")[0]], [], save_file(file_name, json.dumps(coco | fields))
        )
        return cv2.boundingRect(label.read_mask()) if is_polygon else label.box, expected

    return read_box


@pytest.mark.parametrize("is_polygon", [False, True])
@pytest.mark.parametrize("convention", ["stored", "upright", "upright scaled to the stored size"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_shapes_land_on_the_object(locate_object, orientation, convention, is_polygon):
    actual, expected = locate_object(orientation, convention, is_polygon)
    assert actual == pytest.approx(expected)


@pytest.mark.parametrize("extension", ["jpg", "tif", "webp"])
@pytest.mark.parametrize(
    ("convention", "options"),
    [
        ("stored", {}),
        ("upright", {}),
        ("scaled", {"file_name": "result.json"}),
        ("scaled", {"info": {"contributor": "Label Studio"}}),
    ],
)
def test_without_edges_the_size_and_the_tool_decide(locate_object, convention, options, extension):
    actual, expected = locate_object(6, convention, False, contrast=0, extension=extension, **options)
    assert actual == pytest.approx(expected)
