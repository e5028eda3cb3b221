import pickle
import random

import numpy as np
import pytest

from coseg_torch import InputError, Label
from coseg_torch.annotations import (
    apply_corrections,
    list_categories,
    partition_label_file,
    resolve_labels,
    write_labels,
)
from coseg_torch.media import find_sources

FRAMES_CSV = "video,frame,time,present,probability,area,x,y,width,height,mask"


def test_every_kind_of_row(read_table, save_file, instance_mask):
    save_file("masks/cat.png", instance_mask)
    save_file("masks/none.png", 0 * instance_mask)
    rows = {
        "clip,17,1,Parrot,21,14,,,": ("clip", 17, 17, True, "Parrot", (21, 14)),
        "clip,5,1, parrot ,18,10,8,12,": ("clip", 5, 5, True, "Parrot", (18, 10, 8, 12)),
        "clip,5,0,PARROT,30,20,,,": ("clip", 5, 5, False, "Parrot", (30, 20)),
        "clip,6,1,parrot,-2,40,10,20,": ("clip", 6, 6, True, "Parrot", (0, 40, 8, 8)),
        "clip,7,1,parrot,0,0,0,0,": ("clip", 7, 7, True, "Parrot", None),
        "clip,8,,parrot,64,48,NA,NA,NA": ("clip", 8, 8, True, "Parrot", (63, 47)),
        "clip,20,1,cat,1,1,5,5,masks\\cat.png": ("clip", 20, 20, True, "cat", 750),
        "clip,21,1,cat,,,,,masks/none.png": ("clip", 21, 21, False, "cat", None),
        "clip,30-90,0,cat,,,,,": ("clip", 30, 90, False, "cat", None),
        "clip,40,1,ｐａｒｒｏｔ.": ("clip", 40, 40, True, "Parrot", None),
        "other,ALL,0,parrot,,,,,": ("day/other", 0, 99, False, "Parrot", None),
    }
    assert read_table("\n".join(rows).replace("other,", "day/other,")) == list(rows.values())


@pytest.mark.parametrize("text", ["3-99", "3 - 99", "3–99", "3..99", "3 to 99", "'3-99", "03-99", "3-end", "３－９９"])
def test_ranges(read_table, text):
    assert read_table(f"clip,{text},0", "video,frame,present") == [("clip", 3, 99, False, "object", None)]


@pytest.mark.parametrize(
    "text", ["9-Mar", "03-Sep", "Mar-90", "09. Mrz", "2027-03-09", "3/9/2027", "09.03.2027", "3月9日"]
)
@pytest.mark.parametrize("column", ["frame", "time"])
def test_a_range_that_a_spreadsheet_made_a_date(read_table, column, text):
    with pytest.raises(InputError, match=r"line 2: .* is a date; .* write 3 to 9"):
        read_table(f"clip,{text},0", f"video,{column},present")


def test_ranges_of_times(make_video, save_file, describe_labels):
    sources, _ = find_sources(make_video("clip.mp4", frame_count=50))
    rows = "video,time,present,category\nclip,0.4-0:01,0,a\nclip,1 to 2.5,0,b\nclip,all,0,c\nclip,1-end,0,d"
    spans = [row[1:3] for row in describe_labels(resolve_labels(sources, [], save_file("labels.csv", rows)))]
    assert spans == [(10, 25), (25, 49), (0, 49), (25, 49)]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("clip,90-30,0", "ends before it starts"),
        ("clip,30-100,0", "frame 100 is out of range"),
        ("clip,2.5-7,0", "times go in a column named time"),
        ("clip,30-90,0\nclip,80-95,1", "line 3: frame 80 of clip is labelled present and absent .*line 2"),
        ("clip,all,0,cat\nclip,4,1,Cat,5,5", "frame 4 of clip is labelled present and absent for 'cat'"),
        ("clip,4,1,,5,5\nclip,4,0,,5,5", "present and absent"),
        ("clip,4,1,,70,5", "the click 70,5 lies outside the frame, which is 64×48"),
        ("clip,4,1,,70,5,4,4", "the box 70,5,4,4 lies outside"),
        ("clip,4,1,,0.5,0.4,0.2,0.2", "looks like normalized coordinates"),
        ("clip,4,1,,9,9,-4,4", "cannot be negative"),
        ("clip,4,1,,5", "y is missing"),
        ("clip,4,1,,5,5,9", "height is missing"),
        ('clip,4,1,,"1,234",5', "thousands separator"),
        ("clip,4,1,,left,5", "x must be a number"),
        ("clip,4,1,,,,,,missing.png", "line 2: .*missing.png: no such file"),
        ("clip,4,1,,,,,,small.png", "small.png: the mask is 64×20 but its frame is 64×48"),
        ("clip,4,1,,,,,,labels.csv", "not an image"),
        ("clip,4-6,1,,,,,,whole.png\nclip,6,1,,,,,,whole.png", "frame 6 of clip has two masks"),
        ("clip,1,1,cat\nclip,2,1,dog\nclip,3,1,", "line 4: specify which category is present: 'cat' or 'dog'"),
    ],
)
def test_invalid_labels_are_rejected(read_table, save_file, instance_mask, rows, message):
    save_file("small.png", instance_mask[:20])
    save_file("whole.png", instance_mask)
    with pytest.raises(InputError, match=message):
        read_table(rows)


def test_a_row_without_a_category_follows_the_others(read_table):
    assert [row[4] for row in read_table("clip,1,1,cat\nclip,2,1,")] == ["cat", "cat"]
    assert [row[3:5] for row in read_table("clip,1,1,cat\nclip,2,1,dog\nclip,3,0,")[2:]] == [
        (False, "cat"),
        (False, "dog"),
    ]


def test_rows_copied_from_a_results_tables(read_table, save_file, instance_mask):
    rows = [
        "clip,1,0.04,1,0.99,750,5,5,55,35,masks/clip/00001.png",
        "clip,2,0.08,0,0.01,0,0,0,0,0,masks/clip/00002.png",
        "clip,3,0.12,1,0.01,0,0,0,0,0,masks/clip/00003.png",  # its 0 was changed to 1
    ]
    assert [row[3::2] for row in read_table("\n".join(rows), FRAMES_CSV)] == [
        (True, (5, 5, 55, 35)),
        (False, None),
        (True, None),
    ]
    for number in (1, 2, 3):
        save_file(f"masks/clip/{number:05}.png", instance_mask * (number == 1))
    assert [row[3::2] for row in read_table("\n".join(rows), FRAMES_CSV)] == [(True, 750), (False, None), (True, None)]
    header = "video,frame,value,category,track,score,area,x,y,width,height"
    assert read_table("clip,1,2,'=cat,2,0.9,450,30,25,30,15", header) == [
        ("clip", 1, 1, True, "=cat", (30, 25, 30, 15))
    ]


@pytest.mark.parametrize("text", ["1210.5", "1210,5", "1,210.5", "1.210,5", "1\xa0210,5", "1'210.5", "1210.5 px"])
def test_numbers(sources, read_table, text):
    sources[0].size = 1920, 1080
    assert read_table(f"clip;1;{text};7", "video;frame;x;y") == [("clip", 1, 1, True, "object", (1210.5, 7))]


def test_a_videos_own_width_and_height_are_no_box(read_table):
    assert read_table("clip,1,1,64,48", "video,frame,present,width,height") == [("clip", 1, 1, True, "object", None)]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16"])
def test_excels_encodings(encoding, save_file):
    rng = random.Random(0)
    names = ["café", "Größe", "niño", "Åsa", "it’s – €5", "Ça", "ÜÄs"]
    names += ["x" + "".join(rng.choices("éèàçüöäßñõøåœ’€°abcdeflmnrst_1", k=rng.randint(1, 9))) for _ in range(12)]
    for name in names:
        sources, _ = find_sources({name: np.zeros((5, 8, 8, 3), np.uint8)})
        category = "cat" if encoding == "cp1252" else name
        path = save_file("labels.csv", f"video;frame;present;category\r\n{name};3;1;{category}\r\n".encode(encoding))
        (label,) = resolve_labels(sources, [], path)
        assert (label.video, label.category, label.frames) == (name, category, range(3, 4))


def test_labels_in_python(sources, instance_mask, describe_labels):
    inputs = [
        Label("clip", 3, click=np.array([4, 5])),
        Label("CLIP", "30-40", False),
        Label("day/other", range(2, 6), category="cat", box=[1, 2, 3, 4], click=(2, 3)),
        Label("clip", 4, mask=instance_mask == 1),
        Label("clip", 4, mask=instance_mask == 2),
        Label("clip", 5, mask=np.ones((48, 64), bool)),
        Label("clip", 6, False, mask=[[10, 10, 20, 10, 20, 20, 10, 20]]),
        Label("clip", 3, click=(4, 5)),
    ]
    labels = pickle.loads(pickle.dumps(resolve_labels(sources, [], inputs)))
    assert [row[5] for row in describe_labels(labels)] == [(4, 5), None, (1, 2, 3, 4), 750, 48 * 64, 100]
    assert np.array_equal(labels[3].read_mask(), instance_mask) and list_categories(labels) == ["object", "cat"]
    assert describe_labels(resolve_labels(sources, [], labels)) == describe_labels(labels)
    for label, message in [(Label("clip", range(0, 9, 2)), "step 1"), (Label("clip", 1, click=(1,)), "x and y")]:
        with pytest.raises(InputError, match=f"label 1: .*{message}"):
            resolve_labels(sources, [], [label])


def test_a_long_range_stays_one_label(sources):
    sources[0].count_frames = lambda: 5_000_000
    labels = resolve_labels(sources, [], absent=["clip:1-end"], present=["clip:0"])
    assert [label.frames for label in labels] == [range(1), range(1, 5_000_000)]


def test_written_labels_read_back(sources, instance_mask, save_file, describe_labels, tmp_path):
    rng, inputs = random.Random(0), []
    prompts = [
        {},
        {"click": (3.25, 9)},
        {"box": (1, 2, 30.5, 4)},
        {"mask": instance_mask * 20},
        {"mask": save_file("=m.png", instance_mask)},
    ]
    for start in range(0, 96, 3):
        category = rng.choice(["object", "=1+1", "007", "'q", "a, b", "Größe"])
        frames = range(start, start + rng.randint(1, 3))
        inputs.append(
            Label(rng.choice(["clip", "day/other"]), frames, rng.random() < 0.6, category, **rng.choice(prompts))
        )
    labels = resolve_labels(sources, [], inputs)
    write_labels(tmp_path / "labels.csv", labels)
    reloaded = resolve_labels(sources, [], tmp_path / "labels.csv")
    assert describe_labels(reloaded) == describe_labels(labels)
    assert all(
        np.array_equal(a.read_mask(), b.read_mask())
        for a, b in zip(reloaded, labels, strict=True)
        if a.mask is not None
    )
    text = (tmp_path / "labels.csv").read_text("utf-8-sig")
    assert ",=" not in text and not any(f",{month}-" in text for month in range(1, 13))


def test_rejected_rows_are_preserved_and_never_reassigned(make_video, save_file, describe_labels, tmp_path):
    videos = [make_video(f"in/{name}.mp4") for name in ("a", "day2/a", "b")]
    rows = 'video,frame,present\na,1,1\nday2/a,2,0\nb,tree,1\nb,"3,1\nb,4,1\nb,4,0\nb,5,1,1\nb,=6,1\n'
    path, away = save_file("labels.csv", rows), videos[0].rename(tmp_path / "away.mp4")
    for _ in range(2):
        labels, rejected_rows = partition_label_file(*find_sources(tmp_path / "in"), path)
        assert [row[:2] for row in describe_labels(labels)] == [("day2/a", 2), ("b", 4)] and len(rejected_rows) == 6
        assert "no video 'a'" in str(rejected_rows[0])
        write_labels(path, labels, rejected_rows)
    assert all(text in path.read_text() for text in ("b,tree,1", 'b,""3,1', "b,4,0", "b,5,1,1", "b,'=6,1"))

    away.rename(videos[0])
    labels, _ = partition_label_file(*find_sources(tmp_path / "in"), path)
    assert [row[:2] for row in describe_labels(labels)] == [("day2/a", 2), ("b", 4), ("a", 1)]
    write_labels(path, labels)
    for gone in videos[:2]:
        gone.rename(away)
        with pytest.raises(InputError, match="no video"):
            resolve_labels(*find_sources(tmp_path / "in"), path)
        away.rename(gone)


def test_corrections_replace_the_labels_of_their_frames(sources, instance_mask, describe_labels):
    labels = resolve_labels(sources, [], present=["cat=clip:1", "dog=clip:5"], absent=["cat=clip:3-9"])
    changes = [Label("clip", 1, False, "cat"), Label("clip", 5, category="cat", mask=instance_mask)]
    assert [row[1:5] for row in describe_labels(apply_corrections(labels, changes))] == [
        (3, 4, False, "cat"),
        (6, 9, False, "cat"),
        (1, 1, False, "cat"),
        (5, 5, True, "cat"),
        (5, 5, True, "dog"),
    ]
