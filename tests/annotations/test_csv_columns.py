import numpy as np
import pytest

from coseg_torch import InputError
from coseg_torch.annotations import partition_label_file, resolve_labels, write_labels
from coseg_torch.media import find_photos, find_sources


@pytest.mark.parametrize("column", ["label", "class_name", "Class", "Label Name", "className", "class_id,class_name"])
def test_category_columns(read_table, column):
    ids = "7," * column.count(",")
    labels = read_table(f"clip,3,{ids}parrot,1,2\nclip,4,{ids}cat,1,2", f"video,frame,{column},x,y")
    assert [row[4] for row in labels] == ["parrot", "cat"]


@pytest.mark.parametrize(
    ("columns", "cells"),
    [
        *((names, "10,5,30,25") for names in ["xmin,ymin,xmax,ymax", "x1,y1,x2,y2", "x0,y0,x1,y1", "xtl,ytl,xbr,ybr"]),
        *((names, "10,5,30,25") for names in ["left,top,right,bottom", "X Min (px),Y Min (px),X Max (px),Y Max (px)"]),
        *((names, "10,5,20,20") for names in ["bbox_x,bbox_y,bbox_w,bbox_h", "bb_left,bb_top,bb_width,bb_height"]),
        ("x1,y1,x2,y2", "30,25,10,5"),
        ("ymin,xmin,ymax,xmax", "5,10,25,30"),
        ("x_center,y_center,w,h", "20,15,20,20"),
        ("width,height,xmin,ymin,xmax,ymax", "64,48,10,5,30,25"),
        ("width,height,bbox_x,bbox_y,bbox_width,bbox_height", "64,48,10,5,20,20"),
    ],
)
def test_box_columns(read_table, columns, cells):
    assert read_table(f"clip,3,{cells}", f"video,frame,{columns}") == [("clip", 3, 3, True, "object", (10, 5, 20, 20))]


def test_an_incomplete_box_is_rejected(read_table):
    with pytest.raises(InputError, match="ymax is missing"):
        read_table("clip,3,1,10,5,30", "video,frame,present,xmin,ymin,xmax")


def test_a_label_column_holds_presence_or_names(read_table):
    def read_labels(first, second, more_columns="", more_cells=""):
        rows = f"clip,3,{first}{more_cells}\nclip,4,{second}{more_cells}"
        return [row[3:5] for row in read_table(rows, f"video,frame,label{more_columns}")]

    assert read_labels(1, 0) == read_labels("yes", "No") == [(True, "object"), (False, "object")]
    assert read_labels("cat", "dog") == [(True, "cat"), (True, "dog")]
    assert read_labels(1, 0, ",x,y", ",5,5") == [(True, "1"), (True, "0")]
    with pytest.raises(InputError, match="no header row"):
        read_labels("cat", "dog", ",missing", ",1")


def test_unused_columns_are_named(read_table, caplog):
    read_table("clip,3,1,cat,1,2,3,4,")
    assert not caplog.text
    read_table("clip,3,1,64,Ann", "video,frame,present,width,Checked by")
    assert "these columns are not used: 'width', 'Checked by'" in caplog.text


def test_names_with_another_meaning_are_not_coordinates(read_table, caplog):
    assert read_table("clip,3,5,6,yes", "video,frame,x,y,right")[0][5] == (5, 6)
    assert read_table("clip,3,1,1,1,9,1,9,9", "video,frame,present,x1,y1,x2,y2,x3,y3")[0][5] is None
    assert "not used: 'right'" in caplog.text and "not used: 'x1', 'y1', 'x2', 'y2', 'x3', 'y3'" in caplog.text


def test_a_table_of_images(save_file, describe_labels, tmp_path):
    for name in "ab":
        save_file(f"photos/{name}.jpg", np.zeros((48, 64, 3), np.uint8))
    path = save_file("boxes.csv", "filename,width,height,class,xmin,ymin,xmax,ymax\nb.jpg,64,48,cat,10,5,30,25")
    labels = resolve_labels([find_photos(tmp_path / "photos")[0]], [], path)
    assert describe_labels(labels) == [("photos", 1, 1, True, "cat", (10, 5, 20, 20))]


@pytest.mark.parametrize("encoding", ["cp1251", "cp1252", "shift_jis"])
def test_a_non_ascii_category_needs_unicode(sources, save_file, encoding):
    name = {"cp1251": "попугай", "cp1252": "Möwe", "shift_jis": "ねこ"}[encoding]
    with pytest.raises(InputError, match="CSV UTF-8"):
        resolve_labels(sources, [], save_file("a.csv", f"video,frame,present,class\nclip,3,1,{name}".encode(encoding)))
    path = save_file("b.csv", "video,frame,present,note\nclip,3,1,Möwe".encode("cp1252"))
    assert len(resolve_labels(sources, [], path)) == 1


@pytest.mark.parametrize(
    ("row", "kind"),
    [
        ("Total,,2,,", "totals"),
        ("Grand Total,7,2,10,10", "totals"),
        (",,2,10,10", "totals"),
        (",#,0/1,px,px", "units"),
        (",-,-,-,-", "units"),
        ("name,(index),,[px],[px]", "units"),
    ],
)
def test_totals_and_units_rows_are_named(read_table, row, kind):
    with pytest.raises(InputError, match=f"line 3: .* looks like a {kind} row"):
        read_table(f"clip,3,1,5,5\n{row}", "video,frame,present,x,y")


def test_a_video_may_be_called_total(save_file):
    sources, _ = find_sources({"Total eclipse": np.zeros((5, 8, 8, 3), np.uint8)})
    assert len(resolve_labels(sources, [], save_file("a.csv", "video,frame,present\nTotal eclipse,3,1"))) == 1


def test_a_rejected_row_keeps_its_corners(sources, save_file, describe_labels):
    path = save_file("a.csv", "video,frame,x1,y1,x2,y2\nclip,3,1,2,4,6\nday/other,3,10,5,30,25")
    write_labels(path, *partition_label_file(sources[:1], [], path))
    assert [row[5] for row in describe_labels(resolve_labels(sources, [], path))] == [(1, 2, 3, 4), (10, 5, 20, 20)]
