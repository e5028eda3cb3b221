import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image, PngImagePlugin
from pycocotools.mask import decode

from coseg_torch.annotations import Label
from coseg_torch.annotations.mask_reader import DAVIS_PALETTE
from coseg_torch.errors import InputError
from coseg_torch.media import find_photos
from coseg_torch.results import (
    Result,
    ResultWriter,
    RunInfo,
    export,
    find_stale_causes,
    load_corrections,
    mark_outdated,
)
from coseg_torch.results.manifest import Manifest

pytestmark = pytest.mark.filterwarnings("ignore:.*no longer matches", "ignore::DeprecationWarning:pycocotools")
PETS = ["cat", "bird"]


def make_palette_image(values, colors=DAVIS_PALETTE):
    image = Image.fromarray(values)
    image.putpalette(colors.tobytes())
    return image


def save_with_signature(values, path):
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("Software", "coseg-torch")
    make_palette_image(values).save(path, pnginfo=metadata)


SAVE_FUNCTIONS = {
    "palette": lambda values, path: make_palette_image(values).save(path),
    "signed": save_with_signature,
    "sorted palette": lambda values, path: make_palette_image(255 - values, DAVIS_PALETTE[::-1]).save(path),
    "other palette": lambda values, path: make_palette_image(values, DAVIS_PALETTE // 3).save(path),
    "rgb": lambda values, path: make_palette_image(values).convert("RGB").save(path),
    "rgba": lambda values, path: Image.fromarray(
        np.dstack([np.where(values[..., None], DAVIS_PALETTE[values], 255), (values > 0) * np.uint8(255)])
    ).save(path),
    "gray": lambda values, path: make_palette_image(values).convert("L").save(path),
    "values": lambda values, path: Image.fromarray(values).save(path),
    "16 bits": lambda values, path: Image.fromarray(values.astype(np.uint16)).save(path),
}


def summarize_labels(labels):
    return [
        (label.frames[0], label.category, label.read_mask().astype(bool).sum() if label.present else None)
        for label in labels
    ]


@pytest.mark.parametrize("categories", [["object"], PETS])
@pytest.mark.parametrize("save", SAVE_FUNCTIONS)
def test_edited_mask_overrides_result_in_any_image_mode(tmp_path, builder, save, categories):
    result = builder.write_shapes(tmp_path / "out", categories)
    truth = [record.values for record in result]
    truth[0][2:14, 2:10], truth[1][:], truth[3][5:9, 6:12] = 0, 0, len(categories)  # frame 2 is saved unchanged
    for record, values in zip(list(result), truth, strict=True):
        SAVE_FUNCTIONS[save](values, record.correction_path)
    assert [record.corrected for record in result] == [True, True, False, True]
    assert all(np.array_equal(record.values, values) for record, values in zip(result, truth, strict=True))
    assert (result[1].present, result[3].box, result[3].score, result["a"].present_frames) == (
        False,
        (6, 5, 6, 4),
        1,
        3,
    )
    for item in json.loads(
        export(result, "coco", tmp_path / "coco.json", all_frames=True, split_objects=False).read_text()
    )["annotations"]:
        mask = truth[item["image_id"] - 1] == item["category_id"]
        assert np.array_equal(decode(item["segmentation"]), mask) and item["area"] == mask.sum()
    areas = [(n, name, (truth[n] == v).sum() or None) for n in (0, 1, 3) for v, name in enumerate(categories, 1)]
    assert summarize_labels(load_corrections(result.directory)) == areas


def test_unknown_color_joins_adjacent_object_or_raises(tmp_path, builder):
    record = builder.write_shapes(tmp_path, PETS)[0]
    pixels = DAVIS_PALETTE[record.values]
    pixels[14:18, 2:18], pixels[18, 2:18], pixels[20:30, 26:30] = 255, 90, 255
    Image.fromarray(pixels).save(record.correction_path)
    assert summarize_labels(load_corrections(tmp_path)) == [(0, "cat", 192 + 80), (0, "bird", 160 + 40)]
    Image.fromarray(pixels.any(2)).save(record.correction_path)
    for action in (
        load_corrections,
        lambda out: export(out, "coco", out / "x.json"),
        lambda out: builder.write_shapes(out, PETS),
    ):
        with pytest.raises(InputError, match=r"00000\.png: .*#ffffff could be any .* #008000 for bird"):
            action(tmp_path)
    Image.fromarray(builder.make_values(0) == 2).save(record.correction_path.with_stem("00001"))
    Image.fromarray(np.roll(builder.make_values(2) > 0, 16, 0)).save(record.correction_path.with_stem("00002"))
    assert [item.category for item in Result(tmp_path)[2].objects] == ["cat"]


def test_edit_adds_instance(tmp_path, builder):
    result = builder.write_shapes(tmp_path, instances=True)
    values = result[2].values
    values[14:20, 4:10], values[24:30, 30:46] = 7, 2
    SAVE_FUNCTIONS["rgb"](values, result[2].correction_path)
    assert [(item.value, item.track) for item in result[2].objects] == [(1, 1), (2, 2), (7, 9)]
    assert np.array_equal(load_corrections(tmp_path)[0].read_mask(), values)


def test_wrong_mask_size_raises(tmp_path, builder):
    Image.new("L", (24, 16)).save(builder.write_shapes(tmp_path)[3].correction_path)
    for action in (load_corrections, lambda out: export(out, "coco", out / "x.json")):
        with pytest.raises(InputError, match=r"00003\.png: is 24×16, but the frame is 48×32"):
            action(tmp_path)


def test_correction_survives_changed_categories_and_sources(tmp_path, builder):
    record = builder.write_shapes(tmp_path, PETS)[0]
    values = np.roll(record.values, 1, 1)
    SAVE_FUNCTIONS["rgb"](values, record.correction_path)
    edited_bytes, labels = record.correction_path.read_bytes(), summarize_labels(load_corrections(tmp_path))
    assert Result(tmp_path).outdated == ["corrections"]
    runs = [
        ({"categories": PETS}, [1, 2]),
        ({"categories": ["bird", "dog", "cat"]}, [3, 1]),
        ({"categories": ["x"], "sources": builder.make_sources(["other"])}, None),
        ({"categories": PETS, "instances": True, "tracks": (300, 40)}, [300, 40]),
        ({"categories": PETS}, [1, 2]),
    ]
    for options, tracks in runs:
        result = builder.write_shapes(tmp_path, **options)
        assert record.correction_path.read_bytes() == edited_bytes and result.outdated == []
        assert summarize_labels(load_corrections(tmp_path, builder.make_sources(), PETS)) == labels
        if tracks:
            assert [(item.category, item.track) for item in result[0].objects] == list(zip(PETS, tracks, strict=True))
            assert np.array_equal(result[0].values, values) and result[0].box == (3, 2, 44, 28)
    assert "a,0,2,bird,2,1.0000,160,31,20,16,10" in (tmp_path / "objects.csv").read_text()
    record.correction_path.unlink()
    assert load_corrections(tmp_path) == [] and builder.write_shapes(tmp_path, PETS)[0].box == (2, 2, 44, 28)


def test_correction_follows_renamed_category(tmp_path, builder):
    Image.new("1", (48, 32), 1).save(builder.write_shapes(tmp_path)[3].correction_path)
    assert summarize_labels(load_corrections(tmp_path, categories=["parrot"])) == [(3, "parrot", 48 * 32)]
    result = builder.write_shapes(tmp_path, ["parrot"])
    assert result.categories == ["parrot"] and summarize_labels(load_corrections(tmp_path)) == [(3, "parrot", 48 * 32)]


def test_edit_during_run_is_kept_and_marks_result_stale(tmp_path, builder):
    path, [source] = builder.write_shapes(tmp_path)[1].correction_path, builder.make_sources()
    with ResultWriter(tmp_path, "other") as writer:
        builder.stage_video(writer, source, builder.make_clip("1111")[1])
        Image.new("L", (48, 32)).save(path)
        result = writer.commit([source], RunInfo("run", ""))
    assert [record.present for record in result] == [True, False, True, True] and result.outdated == ["corrections"]


def test_correction_is_backed_up_when_source_is_replaced(tmp_path, builder):
    Image.new("1", (48, 32), 1).save(path := builder.write_shapes(tmp_path)[3].correction_path)
    edited_bytes, replaced = path.read_bytes(), builder.make_sources(seed=5)
    assert load_corrections(tmp_path, replaced) == []
    assert not builder.write_shapes(tmp_path, sources=replaced)[3].present
    assert path.with_stem("00003-backup-1").read_bytes() == edited_bytes


def test_correction_follows_photo_when_indices_shift(tmp_path, builder):
    (directory := tmp_path / "party").mkdir()
    Image.fromarray(builder.make_clip("1")[0][0]).save(directory / "b.png")
    Image.new("L", (48, 32)).save(
        builder.write_shapes(tmp_path / "out", sources=[find_photos(directory)[0]])[0].correction_path
    )
    Image.fromarray(builder.make_clip("0")[0][0]).save(directory / "a.png")
    sources = [find_photos(directory)[0]]
    assert summarize_labels(load_corrections(tmp_path / "out", sources)) == [(1, "object", None)]
    result = builder.write_shapes(tmp_path / "out", sources=sources)
    assert [(record.stem, record.present) for record in result] == [("a", True), ("b", False)]


def test_file_times_do_not_affect_correction_detection(tmp_path, builder):
    result = builder.write_shapes(tmp_path / "out")
    os.utime(result[0].correction_path)
    status = result[2].correction_path.stat()
    shutil.copyfile(result[1].correction_path, result[2].correction_path)
    os.utime(result[2].correction_path, ns=(status.st_atime_ns, status.st_mtime_ns))
    copies = [shutil.copytree(result.directory, tmp_path / "copy"), result.save(tmp_path / "saved").directory]
    for directory in (result.directory, *copies):
        assert summarize_labels(load_corrections(directory)) == [(2, "object", 352)]


def test_unmodified_masks_are_not_opened(tmp_path, builder, monkeypatch):
    builder.write_shapes(tmp_path)
    monkeypatch.setattr(Manifest, "iter_rows", lambda *_: pytest.fail("the rows were read"))
    assert load_corrections(tmp_path) == [] and load_corrections(tmp_path / "nothing") == []


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_resaved_tables_do_not_affect_result(tmp_path, builder, encoding):
    out = builder.write_shapes(tmp_path / "out", PETS, sources=builder.make_sources(["é", "007"])).directory
    before = export(out, "coco", tmp_path / "before.json").read_bytes()
    for table in (out / "frames.csv", out / "objects.csv"):
        lines = table.read_text("utf-8-sig").replace("007", "7").replace(",", ";").replace(".", ",").splitlines()
        table.write_text("\n".join(line.rpartition(";")[0] for line in sorted(lines)), encoding)
    assert export(out, "coco", tmp_path / "after.json").read_bytes() == before
    builder.write_shapes(out)
    assert sorted(path.name for path in (out / "masks").iterdir()) == ["a"]
    assert sorted(path.name for path in out.glob("*backup*")) == ["frames-backup-1.csv", "objects-backup-1.csv"]


def test_find_stale_causes(tmp_path, builder):
    labels = [Label("a", range(2)), Label("a", 2, click=(5, 5)), Label("a", 3, False, mask=builder.make_values(0))]
    result = builder.write_shapes(tmp_path, labels=labels, settings={"preset": "fast"})
    assert result.info.labels == {"a": {0: True, 1: True, 2: True}}
    same = [Label("a", 3, False, mask=builder.make_values(0)), labels[1], Label("a", 1), Label("a", 0)]
    assert find_stale_causes(result, same, builder.make_sources(), "fast") == []
    for changed in (
        labels[:2],
        [*labels[:2], Label("a", 3, False, mask=builder.make_values(1))],
        [*labels, Label("a", 3)],
    ):
        assert find_stale_causes(result, changed) == ["labels"]
    assert find_stale_causes(result, None, builder.make_sources(seed=1), "best") == ["videos", "preset"]
    assert find_stale_causes(result, None, builder.make_sources(["a", "b"])) == ["videos"]


def test_stale_notice_persists_until_next_run(tmp_path, builder):
    result, message = builder.write_shapes(tmp_path / "out"), "no longer matches the labels or the preset"
    report = result.directory / "report.html"
    clean = report.read_bytes()
    mark_outdated(result, ["videos"])
    mark_outdated(result, [])
    assert report.read_bytes() == clean
    mark_outdated(result, ["preset", "labels"])
    with pytest.warns(UserWarning, match=message):
        directory = export(result.directory, "coco", tmp_path / "coco")
    assert all(
        message in path.read_text() for path in (report, directory / "annotations.json", directory / "OUTDATED.txt")
    )
    assert builder.write_shapes(result.directory).outdated == [] and not list(result.directory.glob("*backup*"))
    mark_outdated(result, ["labels"])  # of the result that has been replaced
    assert report.read_bytes() == clean


def test_painted_shared_mask_raises_until_moved_to_a_frame(tmp_path, builder):
    result = builder.write_clips(tmp_path / "out", {"a": "1000"})
    shared = result[2].mask_path
    Image.new("RGB", (48, 32)).save(shared)
    assert load_corrections(result.directory) == []
    Image.new("L", (48, 32), 255).save(shared)
    edited_bytes = shared.read_bytes()
    for action in (
        load_corrections,
        lambda out: export(out, "coco", tmp_path / "x.json"),
        lambda out: result.save(tmp_path / "copy"),
        lambda out: builder.write_clips(out, {"a": "1000"}),
    ):
        with pytest.raises(InputError, match=r"48x32\.png: was painted on.*masks/VIDEO/FRAME\.png"):
            action(result.directory)
    assert shared.read_bytes() == edited_bytes and [record.mask.any() for record in result] == [1, 0, 0, 0]
    shared.rename(result[2].correction_path)
    result = builder.write_clips(result.directory, {"a": "1000"})
    assert [record.area for record in result] == [128, 0, 48 * 32, 0] and not np.any(Image.open(shared))
    assert result[2].mask_path.read_bytes() == edited_bytes


def test_shared_mask_painted_during_run_is_not_overwritten(tmp_path, builder):
    shared, [source] = builder.write_shapes(tmp_path)[3].mask_path, builder.make_sources()
    with ResultWriter(tmp_path, "other") as writer:
        builder.stage_video(writer, source, builder.make_clip("1100")[1])
        Image.new("L", (48, 32), 255).save(shared)
        with pytest.raises(InputError, match="was painted on"):
            writer.commit([source], RunInfo("run", ""))
    assert np.all(Image.open(shared))


def test_read_labels_restores_prompts_and_rejections(tmp_path, builder):
    labels = [
        Label("a", range(2, 4), False, "bird"),
        Label("a", 0, category="cat", box=(2, 2, 16, 12)),
        Label("a", 1, category="cat", mask=(builder.make_values(1) == 1).view(np.uint8)),
        Label("a", 3, False, "cat", mask=(builder.make_values(0) == 2).view(np.uint8)),
    ]
    restored = Result.load(builder.write_shapes(tmp_path, PETS, labels=labels).directory).read_labels()
    assert len(restored) == 4 and find_stale_causes(Result.load(tmp_path), restored) == []
    assert np.array_equal(restored[3].read_mask(), labels[3].mask)
