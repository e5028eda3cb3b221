"""Which frames a training set contains, and in which split."""

import json
import os
import zlib
from collections import Counter

import cv2
import numpy as np
import pytest
from PIL import Image
from pycocotools.mask import decode

from coseg_torch.annotations import Label, write_labels
from coseg_torch.errors import InputError
from coseg_torch.media import find_photos, find_sources, write_video
from coseg_torch.results import Detection, ResultWriter, RunInfo, export, mark_outdated, preview_export, write_export
from coseg_torch.results.exports.split import choose_groups

pytestmark = pytest.mark.filterwarnings("ignore:.*no longer matches", "ignore::DeprecationWarning:pycocotools")
PETS = ["cat", "dog"]
# One character per frame: presence probability, category number and score. "|" is a cut, "-" is not examined.
FRAME_CODES = {
    "c": (0.95, 1, 0.9),
    "d": (0.95, 2, 0.9),
    "p": (0.95, 1, 0.3),
    "?": (0.4, 0, 0),
    ":": (0.04, 0, 0),
    ".": (0.01, 0, 0),
    "-": (0.01, 0, 0),
}


def make_mask(left=8, right=24):
    mask = np.zeros((48, 64), np.uint8)
    mask[10:30, left:right] = 1
    return mask


def make_pixels(name, frame_count):
    """Frames that are unlike each other and unlike those of another name."""
    cells = np.random.default_rng(zlib.crc32(name.encode())).integers(0, 256, (frame_count, 3, 4, 3), np.uint8)
    return np.stack([cv2.resize(frame, (64, 48)) for frame in cells])


def write_result(directory, patterns, *, pixels=None, labels=(), categories=PETS, mask=None, instances=False):
    """Write videos at 4 frames per second, and a result for {video name: a string of FRAME_CODES}."""
    (directory / "in").mkdir(exist_ok=True)
    for name, pattern in patterns.items():
        frames = (pixels or {}).get(name, make_pixels(name, len(pattern.replace("|", ""))))
        write_video(directory / f"in/{name}.mp4", frames, 4)
    sources = find_sources(directory / "in")[0]
    with ResultWriter(directory / "out", "s") as writer:
        for source in sources:
            video, shots = writer.create_video_writer(source.name), patterns[source.name].split("|")
            for frame, code in zip(source.iter_frames(), "".join(shots), strict=True):
                probability, number, score = FRAME_CODES[code]
                values = cv2.resize(
                    (make_mask() if mask is None else mask), frame.size, interpolation=cv2.INTER_NEAREST
                )
                objects = [Detection(number, categories[number - 1], number, score)] if number else []
                video.add_frame(frame, values * number, probability, objects, examined=code != "-")
            video.finish_video(np.cumsum([len(shot) for shot in shots[:-1]]))
        info = RunInfo("run", "", categories=list(categories), instances=instances)
        return writer.commit(sources, info.record_labels(labels))


def save_labels(result, labels):
    """Write labels.csv, dated after the run whatever the file system's time resolution."""
    write_labels(path := result.directory / "labels.csv", labels)
    os.utime(path, ns=((result.directory / "run.json").stat().st_mtime_ns + 1,) * 2)


def export_coco(result, **options):
    """Map each exported (video, frame) to the category name and mask of each of its annotations."""
    path = result.directory / "set.json"
    path.unlink(missing_ok=True)
    coco = json.loads(export(result.directory, "coco", path, progress=False, **options).read_text())
    images = {image["id"]: [] for image in coco["images"]}
    for item in coco["annotations"]:
        images[item["image_id"]].append(
            (coco["categories"][item["category_id"] - 1]["name"], decode(item["segmentation"]))
        )
    return {(image["video"], image["frame"]): images[image["id"]] for image in coco["images"]}


def list_background(images):
    return [key for key, objects in images.items() if not objects]


def list_yolo_frames(directory, split):
    names = (path.stem.rpartition("_") for path in sorted((directory / "labels" / split).iterdir()))
    return [(video, int(stem)) for video, _, stem in names]


def test_background_is_certain_and_far_from_appearances(tmp_path):
    patterns = {"a": "cc|......--?.....:", "poor": "p........|.", "labeled": "---"}
    result = write_result(tmp_path, patterns, labels=[Label("labeled", range(2), False, name) for name in PETS])
    expected = [("a", 15), ("a", 16), ("labeled", 0), ("labeled", 1), ("poor", 9)]
    assert list_background(export_coco(result, background=1)) == expected
    assert len(list_background(export_coco(result, background="all"))) == 26
    assert len(export_coco(result, all_frames=True)) == len(result)


def test_background_is_capped_and_most_confusable_first(tmp_path):
    result = write_result(tmp_path, {"a": "c" * 20, "b": "." * 9 + ":" + "." * 9 + ":" + "." * 9})
    assert list_background(export_coco(result)) == [("b", 9), ("b", 19)]
    assert len(list_background(export_coco(result, background=0.5))) == 20
    assert list_background(export_coco(result, background=0)) == []


def test_poor_duplicate_and_excluded_frames_are_left_out(tmp_path):
    pixels = {"still": make_pixels("still", 1).repeat(4, 0)}
    result = write_result(tmp_path, {"a": "cpc", "still": "cccd", "b": "c"}, pixels=pixels)
    assert list(export_coco(result, exclude="b.mp4")) == [("a", 0), ("a", 2), ("still", 0), ("still", 3)]
    assert len(export_coco(result, min_score=0, distinct=False)) == 8
    with pytest.raises(InputError, match=r"8 frames with a score below 0\.95; its best score is 0\.90"):
        export_coco(result, min_score=0.95)


def test_cap_limits_a_long_video_but_keeps_its_rare_category(tmp_path):
    result = write_result(tmp_path, {"long": "c" * 150 + "ddd", "a": "c" * 5, "b": "c" * 5})
    images = export_coco(result)
    assert Counter(objects[0][0] for (video, _), objects in images.items() if video == "long") == {"cat": 47, "dog": 3}
    assert max(frame for (_, frame), objects in images.items() if objects[0][0] == "cat") > 140
    assert [len(export_coco(result, max_per_video=cap)) for cap in (4, 0)] == [12, 163]


def test_user_masks_are_exported_before_and_after_rerun(tmp_path):
    patterns, pixels = {"a": "cppc.c"}, {"a": make_pixels("a", 1).repeat(6, 0)}
    result = write_result(tmp_path, patterns, pixels=pixels)
    accepted = Label("a", 1, category="cat", mask=make_mask())
    edits = [
        Label("a", 2, category="cat", mask=make_mask(4, 30)),
        Label("a", 3, category="dog", mask=make_mask(20, 40)),
    ]
    save_labels(
        result, [accepted, *edits, Label("a", 4, category="dog", mask=make_mask()), Label("a", 5, category="dog")]
    )
    images = export_coco(result, max_per_video=1)
    expected = {
        ("a", 1): [("cat", make_mask())],
        ("a", 2): [("cat", make_mask(4, 30))],
        ("a", 3): [("cat", make_mask(8, 20)), ("dog", make_mask(20, 40))],
        ("a", 4): [("dog", make_mask())],
    }
    np.testing.assert_equal(images, expected)
    np.testing.assert_equal(export_coco(result.save(tmp_path / "copy"), max_per_video=1), expected)
    assert preview_export(result, "coco").left_out["that a newer label contradicts"] == 1
    (result.directory / "labels.csv").unlink()
    assert list(export_coco(write_result(tmp_path, patterns, pixels=pixels, labels=[accepted]))) == [("a", 1)]


def test_masks_drawn_on_a_replaced_video_are_ignored(tmp_path):
    save_labels(write_result(tmp_path, {"a": "c."}), [Label("a", 1, category="cat", mask=make_mask())])
    result = write_result(tmp_path, {"a": "c."}, pixels={"a": make_pixels("other", 2)})
    assert list(export_coco(result)) == [("a", 0)]


def test_erased_detection_is_background(tmp_path):
    result = write_result(tmp_path, {"a": "ccc"}, categories=["cat"])
    Image.new("L", (64, 48)).save(result[0].correction_path)
    save_labels(result, [Label("a", 1, False, "cat")])
    assert list_background(export_coco(result)) == [("a", 0), ("a", 1)]


@pytest.mark.parametrize("where", ["file", "run", "older file"])
def test_rejected_frames_are_in_no_training_format(tmp_path, where):
    labels = [Label("a", frame, False, "cat", mask=make_mask(30, 40)) for frame in (1, 4, 12)]
    result = write_result(tmp_path, {"a": "c" * 14}, labels=labels if where == "run" else ())
    if where != "run":
        save_labels(result, labels)
    if where == "older file":
        os.utime(result.directory / "labels.csv", (0, 0))
    kept = [0, *range(5, 12), 13]
    assert [frame for _, frame in export_coco(result, all_frames=True)] == kept
    for format in ("yolo", "cvat", "ytvis"):
        paths = export(result, format, tmp_path / format, val=0).rglob("*0*.jpg")
        assert sorted(int(path.stem[-5:]) for path in paths) == kept
    paths = sorted(export(result, "davis", tmp_path / "davis").glob("a/*.png"))
    assert len(paths) == 14 and [int(path.stem) for path in paths if np.any(Image.open(path))] == kept


def test_negative_click_on_a_range_rejects_no_frame(tmp_path):
    result = write_result(tmp_path, {"a": "ccc"}, labels=[Label("a", range(3), False, "cat", click=(60, 4))])
    assert len(export_coco(result)) == 3


def test_renamed_merged_and_removed_categories(tmp_path):
    def list_names():
        return [name for objects in export_coco(result).values() for name, _ in objects]

    result = write_result(tmp_path, {"a": "cd"}, labels=[Label("a", 0, category="cat"), Label("a", 1, category="dog")])
    save_labels(result, [Label("a", 0, category="tiger"), Label("a", 1, category="dog")])
    assert list_names() == ["tiger", "dog"]
    os.utime(result.directory / "labels.csv", (0, 0))
    assert list_names() == ["cat", "dog"]
    for names, expected in (({"cat": "dog"}, ["dog", "dog"]), ({"dog": None}, ["cat"])):
        mark_outdated(result, ["categories"], category_names=names)
        assert list_names() == expected and len(preview_export(result, "coco").splits["all"].categories) == 1


def test_photo_labels_apply_by_file_name_after_the_photos_have_moved(tmp_path, builder):
    (directory := tmp_path / "party").mkdir()
    for name in "abc":
        Image.fromarray(make_pixels(name, 1)[0, :32, :48]).save(directory / f"{name}.png")
    result = builder.write_shapes(tmp_path / "out", sources=[find_photos(directory)[0]])
    Image.fromarray(builder.make_values(1)).save(tmp_path / "out/mask.png")
    (tmp_path / "out/labels.csv").write_text("video,frame,present,mask\nparty,b.png,0,mask.png\n")
    assert list(export_coco(result, exclude="c.png")) == [("party", 0)]
    summary = preview_export(result, "yolo")
    assert (summary.splits["train"].images, summary.splits["val"].images, summary.unit) == (1, 1, "photo")
    directory.rename(tmp_path / "moved")
    assert list(export_coco(result)) == [("party", 0), ("party", 2)]


@pytest.mark.parametrize("instances", [False, True])
def test_far_apart_components_are_separate_annotations(tmp_path, instances):
    occluded, other = make_mask(0, 10) | make_mask(13, 20), make_mask(50, 64)
    mask = occluded | other
    mask[47, 35] = 1
    result = write_result(tmp_path, {"a": "c"}, mask=mask, instances=instances)
    np.testing.assert_equal(export_coco(result)["a", 0], [("cat", other), ("cat", occluded)])
    np.testing.assert_equal(export_coco(result, split_objects=False)["a", 0], [("cat", mask)])
    assert len(next(export(result, "yolo", tmp_path / "set").glob("labels/*/*.txt")).read_text().splitlines()) == 2


def test_split_meets_share_of_each_category():
    rng = np.random.default_rng(0)
    for count in [2, 3, 5, 40] * 3:
        counts = rng.integers(20, 100, (count, 2)) * (rng.random((count, 2)) < 0.6)
        is_val = choose_groups(counts, share := rng.uniform(0.1, 0.5))
        assert np.array_equal(counts[~is_val].any(0), counts.any(0))
        if count == 40:
            assert np.abs(counts[is_val].sum(0) / counts.sum(0) - share).max() < 0.02


def test_copies_of_a_video_stay_in_one_split(tmp_path):
    original = make_pixels("a", 10)
    reupload = np.stack([cv2.resize(frame[1:-1, 2:-2], (96, 72)) for frame in original[2:, :, ::-1] // 10 * 9 + 15])
    patterns = {"a": "c" * 10, "a (1)": "c" * 10, "reupload": "c" * 8, "b": "c" * 12, "c": "c" * 16}
    result = write_result(tmp_path, patterns, pixels={"a (1)": original, "reupload": reupload})
    copies = {"a", "a (1)", "reupload"}
    for val in (0.14, 0.18, 0.36, 0.6):  # each but the last is nearest to a split that separates copies
        validation = set(preview_export(result, "yolo", val=val, distinct=False).validation)
        assert validation and (copies <= validation or not copies & validation)


def test_single_video_validates_on_a_separate_span(tmp_path):
    result = write_result(tmp_path, {"a": "c" * 50, "empty": "." * 20})
    directory = export(result, "yolo", tmp_path / "set", background=0)
    assert list_yolo_frames(directory, "val") == [("a", frame) for frame in range(40, 50)]
    assert max(list_yolo_frames(directory, "train")) in [("a", 35), ("a", 36)]
    assert "a, frames 40-49" in (directory / "README.md").read_text()


def test_single_shot_supplies_background_to_both_splits(tmp_path):
    splits = preview_export(write_result(tmp_path, {"a": "c" * 60 + "." * 60}), "yolo").splits
    assert (splits["train"].background, splits["val"].background) == (5, 1)


def test_single_frame_never_validates_on_the_training_set(tmp_path):
    result = write_result(tmp_path, {"a": "c"})
    with pytest.raises(InputError, match="nothing can be held out"):
        export(result, "yolo", tmp_path / "set", val=0.2)
    assert "The validation split is empty" in write_export(result, "yolo", tmp_path / "set").notes[0]
    assert "val: images/val" in (tmp_path / "set/data.yaml").read_text()


def test_summary_and_card_describe_the_written_files(tmp_path, capsys):
    patterns = {"a": "c" * 8 + "d" * 4, "b": "c" * 8 + "d" * 4, "<c>": "ccccdd|" + "." * 9, "poor": "pp"}
    result = write_result(tmp_path, patterns)
    summary = preview_export(result, "yolo", tmp_path / "set")
    assert not (tmp_path / "set").exists() and summary == write_export(result, "yolo", tmp_path / "other")
    directory = export(result, "yolo", tmp_path / "set")
    assert capsys.readouterr().err.splitlines() == summary.format_lines()
    for split, counts in summary.splits.items():
        texts = [path.read_text() for path in (directory / "labels" / split).iterdir()]
        assert (len(texts), texts.count("")) == (counts.images, counts.background)
        assert [sum(text.startswith(str(index)) for text in texts) for index in (0, 1)] == [
            item.objects for item in counts.categories.values()
        ]
    exported_count = sum(counts.images for counts in summary.splits.values())
    assert exported_count + sum(summary.left_out.values()) == len(result)
    card = (directory / "README.md").read_text()
    for text in ("| train | cat | 16 | 16 | 2 |", "- \\<c\\>", "| with a score below 0.7 | 2 |", "(contact-sheet.jpg)"):
        assert text in card
    assert Image.open(directory / "contact-sheet.jpg").width > 1000


def test_frame_subset_is_exported(tmp_path, builder):
    result, inputs = (
        builder.write_shapes(tmp_path / "out", sources=builder.make_sources("ab")),
        builder.make_clip("0000")[0],
    )
    directory = export([result[2], result[0]], "clips", path=tmp_path / "clips", inputs=inputs)
    assert sorted(path.name for path in directory.rglob("*.mp4")) == ["00000-00000.mp4", "00002-00002.mp4"]
    images = json.loads(export(result["b"], "coco", tmp_path / "b.json", all_frames=True).read_text())["images"]
    assert [image["video"] for image in images] == ["b"] * 4


def test_moved_photos_are_found_among_others(tmp_path, builder):
    (directory := tmp_path / "party").mkdir()
    Image.fromarray(builder.make_clip("1")[0][0]).save(directory / "a.png")
    result = builder.write_shapes(tmp_path / "out", sources=[find_photos(directory)[0]])
    Image.new("L", (9, 9)).save(directory / "mask.png")
    assert (export(result, "rgba", tmp_path / "set", inputs=directory.rename(tmp_path / "x")) / "party/a.png").is_file()


@pytest.mark.parametrize(
    ("format", "name", "options", "cause"),
    [
        ("cvat", "x", {"val": 0.2}, "does not apply to cvat"),
        ("coco", "x", {"val": 20}, "such as 0.2"),
        ("coco", "x.json", {"val": 0.2}, "one file cannot hold"),
        ("yolo", "x", {"min_score": float("nan")}, "from 0 to 1"),
        ("yolo", "x", {"background": 10}, "from 0 to 1"),
        ("yolo", "x", {"max_per_video": -1}, "0 for no cap"),
        ("yolo", "x", {"exclude": ["b"]}, "no video 'b'"),
        ("yolo", "x", {}, "came from an array"),
    ],
)
def test_invalid_option_raises(tmp_path, builder, format, name, options, cause):
    with pytest.raises(InputError, match=cause):
        export(builder.write_shapes(tmp_path / "out"), format, tmp_path / name, **options)
    assert not (tmp_path / name).exists()
