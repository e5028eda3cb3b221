import json
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.mask import decode, toBbox

from coseg_torch.annotations import resolve_labels
from coseg_torch.errors import InputError
from coseg_torch.media import find_photos, find_sources, write_video
from coseg_torch.results import EXPORT_FORMATS, ResultWriter, RunInfo, export, preview_export
from coseg_torch.results.thumbnails import get_overlay_color

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")
PATTERNS = {"my clip [é]": "0111110011", "sub/never.v2": "000", "#1": "1"}


def write_video_result(builder, directory, every=1):
    for name, pattern in PATTERNS.items():
        (directory / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        write_video(directory / f"in/{name}.mp4", builder.make_clip(pattern)[0], 10)
    sources = sorted(find_sources(directory / "in")[0], key=lambda source: list(PATTERNS).index(source.name))
    with ResultWriter(directory / "out", "s") as writer:
        for source in sources:
            builder.stage_video(writer, source, builder.make_clip(PATTERNS[source.name])[1], every=every)
        return writer.commit(sources, RunInfo("run", ""))


@pytest.fixture(scope="module")
def result(builder, tmp_path_factory):
    return write_video_result(builder, tmp_path_factory.mktemp("run"))


def decode_video(path):
    [source], _ = find_sources(path)
    return np.stack([frame.pixels for frame in source.iter_frames()]).astype(int), source.fps


def test_coco_masks_round_trip(result, tmp_path):
    coco = COCO(export(result, "coco", tmp_path, all_frames=True) / "annotations.json")
    for image, record in zip(coco.dataset["images"], result, strict=True):
        assert Image.open(tmp_path / "images" / image["file_name"]).size == (image["width"], image["height"])
        assert len(coco.imgToAnns[image["id"]]) == record.present
        for annotation in coco.imgToAnns[image["id"]]:
            assert np.array_equal(coco.annToMask(annotation), record.mask)
            assert annotation["bbox"] == toBbox(annotation["segmentation"]).tolist()
            assert annotation["area"] == record.mask.sum()


def test_ytvis_has_null_for_absent_frames(result, tmp_path):
    data = json.loads(export(result.directory, "ytvis", tmp_path / "vis.json").read_text())
    assert [video["length"] for video in data["videos"]] == [10, 3, 1]
    assert [track["video_id"] for track in data["annotations"]] == [1, 3]
    track = data["annotations"][0]
    for record, rle, box in zip(result["my clip [é]"], track["segmentations"], track["bboxes"], strict=True):
        assert np.array_equal(decode(rle), record.mask) if record.present else (rle, box) == (None, None)


def test_cvat_masks_round_trip_through_datumaro(result, tmp_path):
    datumaro = pytest.importorskip("datumaro", reason="needs Datumaro; see docs/exports.md")
    with zipfile.ZipFile(export(result, "cvat", tmp_path / "cvat.zip")) as archive:
        archive.extractall(tmp_path / "unpacked")
    dataset = datumaro.Dataset.import_from(str(tmp_path / "unpacked"), "voc_segmentation")
    label = dataset.categories()[datumaro.AnnotationType.label].find("object")[0]
    items = {item.id: item for item in dataset}
    assert len(items) == len(result)
    for record in result:
        item = items[f"{record.video}/{record.stem}".replace("#", "_#")]
        masks = [annotation.image for annotation in item.annotations if annotation.label == label]
        assert len(masks) == record.present and all(np.array_equal(mask, record.mask) for mask in masks)
        assert item.media.data.shape == (32, 48, 3)


def test_cutouts_erase_background(result, tmp_path):
    export(result, "rgba", tmp_path)
    assert len(list(tmp_path.rglob("*.png"))) == 8
    record = result["my clip [é]"][8]
    cutout, pixels = (
        np.array(Image.open(tmp_path / "my clip [é]/00008.png")),
        decode_video(result["my clip [é]"].path)[0],
    )
    assert np.array_equal(cutout, np.dstack([pixels[8], np.full((32, 48), 255)]) * record.mask[..., None])


@pytest.mark.parametrize(("every", "clips"), [(1, [(1, 5), (8, 9)]), (2, [(2, 4), (8, 8)])])
def test_overlays_and_clips_contain_expected_frames(builder, tmp_path, every, clips):
    result = write_video_result(builder, tmp_path, every)
    pixels, masks = (array[::every] for array in builder.make_clip(PATTERNS["my clip [é]"]))
    shown, fps = decode_video(export(result, "overlay", tmp_path / "overlay") / "my clip [é].mp4")
    changed = np.abs(shown - pixels).max(-1) > 25
    assert fps == 10 / every and changed[masks].mean() > 0.9 and changed[~masks].mean() < 0.03
    paths = sorted((export(result, "clips", tmp_path / "clips") / "my clip [é]").iterdir())
    assert [path.name for path in paths] == [f"{first:05}-{last:05}.mp4" for first, last in clips]
    original = decode_video(result["my clip [é]"].path)[0]
    for path, (first, last) in zip(paths, clips, strict=True):
        differences = np.abs(decode_video(path)[0][:, None] - original).sum((2, 3, 4))
        assert differences.argmin(1).tolist() == list(range(first, last + 1))
    assert not (tmp_path / "clips/sub").exists()


def test_moved_or_changed_inputs_raise(builder, tmp_path):
    result = write_video_result(builder, tmp_path)
    shutil.move(tmp_path / "in", tmp_path / "moved")
    for format in set(EXPORT_FORMATS) - {"davis"}:
        with pytest.raises(InputError, match=r"mp4: no such file"):
            export(result, format, tmp_path / format)
        assert not (tmp_path / format).exists()
    assert export(result, "coco", tmp_path / "coco.json").is_file()
    assert (export(result, "cvat", tmp_path / "cvat", images=False) / "labelmap.txt").is_file()
    assert any(export(result, "rgba", tmp_path / "found", inputs=tmp_path / "moved").iterdir())
    shutil.move(tmp_path / "moved", tmp_path / "in")
    write_video(tmp_path / "in/#1.mp4", builder.make_clip("1", seed=5)[0], 10)
    with pytest.raises(InputError, match=r"#1\.mp4: has changed"):
        export(result, "rgba", tmp_path / "rgba")


def test_array_inputs_must_be_passed_again(builder, tmp_path):
    result = builder.write_clips(tmp_path / "out", {"a": "01"})
    with pytest.raises(InputError, match="came from an array"):
        export(result, "overlay", tmp_path / "a.mp4")
    assert len(decode_video(export(result, "overlay", tmp_path / "a.mp4", inputs=builder.make_clip("01")[0]))[0]) == 2


def test_photos_of_mixed_size(builder, tmp_path):
    clips = {"wide": builder.make_clip("1"), "tall": builder.make_clip("1", (21, 45))}
    for name, (pixels, _) in clips.items():
        Image.fromarray(pixels[0]).save(tmp_path / f"{name}.png")
    source, _ = find_photos([tmp_path / f"{name}.png" for name in clips])
    with ResultWriter(tmp_path / "out", "s") as writer:
        builder.stage_video(writer, source, [masks[0] for _, masks in clips.values()])
        result = writer.commit([source], RunInfo("photos", ""))
    assert Image.open(export(result, "overlay", tmp_path / "overlay") / "photos/tall.jpg").size == (21, 45)
    videos = json.loads(export(result, "ytvis", tmp_path / "vis.json").read_text())["videos"]
    assert [video["width"] for video in videos] == [48, 21]
    with pytest.raises(InputError, match="holds photos"):
        export(result, "clips", tmp_path / "clips")


def test_export_never_overwrites(result, tmp_path):
    (tmp_path / "mine.json").write_text("mine")
    for out in (tmp_path, tmp_path / "mine.json", tmp_path / "mine.json/below"):
        for action in (export, preview_export):
            with pytest.raises(InputError, match=r"already exists|cannot be written"):
                action(result, "coco", out)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("mine.json", "mine")]


@pytest.mark.parametrize(("categories", "instances"), [(["cat", "bird"], False), (["sheep"], True)])
def test_formats_distinguish_objects(builder, tmp_path, categories, instances):
    tracks = (5, 3) if instances else (1, 2)
    result = builder.write_shapes(tmp_path / "out", categories, instances=instances, tracks=tracks)
    values, kinds = builder.make_values(0), [1, len(categories)]
    coco = COCO(export(result, "coco", tmp_path / "coco.json"))
    assert [category["name"] for category in coco.dataset["categories"]] == categories
    for value, item in enumerate(coco.imgToAnns[1], 1):
        assert np.array_equal(coco.annToMask(item), values == value)
        assert (item["category_id"], item["track_id"]) == (kinds[value - 1], tracks[value - 1])
    found = json.loads(export(result, "ytvis", tmp_path / "vis.json").read_text())["annotations"]
    areas = {tracks[0]: [192, 192, 192, None], tracks[1]: [160, 160, None, None]}
    assert {track["track_id"]: track["areas"] for track in found} == areas
    directory = export(result, "cvat", tmp_path / "cvat")
    assert (directory / "labelmap.txt").read_text().splitlines()[:2] == [
        "background:0,0,0::",
        f"{categories[0]}:128,0,0::",
    ]
    assert np.array_equal(Image.open(directory / "SegmentationClass/a/00000.png"), np.array([0, *kinds])[values])
    assert np.array_equal(Image.open(directory / "SegmentationObject/a/00000.png"), values)
    pixels = builder.make_clip("0000")[0]
    shown = decode_video(export(result, "overlay", tmp_path / "a.mp4", inputs=pixels))[0][0]
    for (x, y), track in zip([(9, 8), (38, 25)], tracks, strict=True):
        assert np.abs(shown[y, x] - 0.6 * pixels[0, y, x] - 0.4 * np.array(get_overlay_color(track))).max() < 15


def test_davis_has_a_mask_for_every_frame(result, tmp_path):
    export(result, "davis", tmp_path)
    assert len(list(tmp_path.rglob("*.png"))) == len(result)
    assert all(np.array_equal(Image.open(tmp_path / r.video / f"{r.stem}.png"), r.values) for r in result)


@pytest.mark.parametrize("categories", [["a:b", "a_b"], ["#tag", "background"], ["a%3Ab", "a:b"]])
def test_cvat_category_names_round_trip(builder, tmp_path, categories):
    directory = export(builder.write_shapes(tmp_path / "out", categories), "cvat", tmp_path / "cvat")
    rows = [line.split(":") for line in (directory / "labelmap.txt").read_text().splitlines()]
    assert len({row[0] for row in rows if len(row) == 4 and row[0][0] != "#"}) == 3
    labels = resolve_labels(builder.make_sources(), [], directory)
    assert [label.category for label in labels if label.frames == range(1)] == categories


def test_exports_in_input_directory_are_not_inputs(builder, tmp_path):
    result = write_video_result(builder, tmp_path)
    for format, name in [*((format, format) for format in EXPORT_FORMATS), ("cvat", "a.zip"), ("overlay", "a.mp4")]:
        export(result["my clip [é]"], format, tmp_path / "in" / name)
    sources, skipped = find_sources(tmp_path / "in")
    assert {source.name for source in sources} == PATTERNS.keys() and not skipped
    assert len(decode_video(tmp_path / "in/a.mp4")[0]) == 10


@pytest.mark.parametrize("exists", [True, False])
def test_killed_export_leaves_nothing_after_rerun(result, tmp_path, exists):
    target = tmp_path / "set"
    if exists:
        target.mkdir()
    code = "import os, sys, coseg_torch as c; c.export(*sys.argv[1:], progress=lambda *_: os._exit(9))"
    assert subprocess.run([sys.executable, "-c", code, result.directory, "davis", target]).returncode == 9
    assert list(tmp_path.rglob(".coseg*"))
    export(result, "davis", target)
    assert not list(tmp_path.rglob(".coseg*")) and len(list(target.rglob("*.png"))) == len(result)


def test_running_export_is_not_taken_for_a_killed_one(result, tmp_path):
    def export_again(stage, completed, total):
        if completed == 1:
            with pytest.raises(InputError, match="another export is writing"):
                export(result, "davis", tmp_path)

    export(result, "davis", tmp_path, progress=export_again)
    assert len(list(tmp_path.rglob("*.png"))) == len(result)
