"""version1.zip holds two results that release 0.1.0's writer made from `make_clip`: of videos and of photos."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from coseg_torch.annotations import Label
from coseg_torch.errors import InputError
from coseg_torch.media import SkippedFile
from coseg_torch.results import EXPORT_FORMATS, Result, export, find_stale_causes, load_corrections

PATTERNS = {"a": "1110", "sub/é": "01"}


@pytest.fixture
def version1_directory(tmp_path):
    with zipfile.ZipFile(Path(__file__).with_name("version1.zip")) as archive:
        archive.extractall(tmp_path)
    return tmp_path / "run"


def test_version1_opens_and_exports_unchanged(version1_directory, tmp_path, builder):
    before = {path: path.read_bytes() for path in version1_directory.rglob("*") if path.is_file()}
    result = Result.load(version1_directory)
    assert (result.categories, result.photos, result.outdated, result["a"].cuts) == (["object"], False, [], (1,))
    assert (result.info.labels, result.info.skipped) == ({"a": {0: True, 3: False}}, [SkippedFile("x.mp4", "empty")])
    assert find_stale_causes(result, [Label("a", 0), Label("a", 3, False)], preset="default") == []
    for name, pattern in PATTERNS.items():
        for record, mask in zip(result[name], builder.make_clip(pattern)[1], strict=True):
            assert np.array_equal(record.mask, mask) and not record.corrected
            assert [(item.category, item.score, item.area) for item in record.objects] == [("object", 0.9, 128)] * (
                record.present
            )
    inputs = [builder.make_clip(pattern)[0] for pattern in PATTERNS.values()]
    for format in EXPORT_FORMATS:
        assert any(export(result, format, tmp_path / format, inputs=inputs).iterdir())
    assert list(result.save(builder.write_shapes(tmp_path / "copy").directory)) == list(result)
    assert not (tmp_path / "copy/objects.csv").exists()
    assert before == {path: path.read_bytes() for path in version1_directory.rglob("*") if path.is_file()}


def test_version1_photos_keep_sizes(version1_directory, tmp_path):
    result = Result.load(tmp_path / "photos")
    images = json.loads(export(result, "coco", tmp_path / "coco.json").read_text())["images"]
    assert result.photos and [(image["width"], image["height"]) for image in images] == [(48, 32), (21, 45)]


def test_rerun_keeps_corrections_and_removes_stale_masks(version1_directory, builder):
    path = version1_directory / "masks/a/00003.png"
    Image.new("L", (48, 32), 255).save(path)
    edited_bytes = path.read_bytes()
    assert [(label.video, label.frames, label.present) for label in load_corrections(version1_directory)] == [
        ("a", range(3, 4), True)
    ]
    result = builder.write_clips(version1_directory, {"a": "1110"})
    assert path.read_bytes() == edited_bytes and result[3].corrected and result[3].area == 48 * 32
    assert sorted(path.name for path in (version1_directory / "masks").iterdir()) == ["a"] and not list(
        version1_directory.glob("*backup*")
    )


def test_resaved_table_reads_identically_or_raises(version1_directory, builder):
    table, records = version1_directory / "frames.csv", list(Result.load(version1_directory))
    header, *rows = table.read_text(encoding="utf-8-sig").replace(",", ";").replace("0.", "0,").splitlines()
    text = "\n".join([header, *reversed(rows), ";;;"]).replace(",png", ".png")
    table.write_text(text, encoding="utf-8")
    assert list(Result.load(version1_directory)) == records
    table.write_text(text, encoding="cp1252")
    with pytest.raises(InputError, match=r"frames\.csv: not UTF-8"):
        list(Result.load(version1_directory))
    assert (
        len(builder.write_clips(version1_directory, PATTERNS)) == 6
        and (version1_directory / "frames-backup-1.csv").exists()
    )
