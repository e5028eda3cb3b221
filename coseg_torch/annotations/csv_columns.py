"""The columns of a label file: their spellings, and the click or box that a row's coordinate columns describe."""

import re
import unicodedata
from collections.abc import Callable, Sequence

from coseg_torch.annotations.value_parsing import PRESENCE_VALUES

# Spellings are lowercase without separators, and in order of precedence.
COLUMN_SYNONYMS = {
    "video": "video videoname videofile videofilename videopath file filename filepath clip clipname",
    "frame": "frame framenumber frameindex frameidx frameno framenum framenr frameid frames photo "
    "image imagename imagefile imagepath",
    "time": "time timestamp seconds times timeseconds timesec timestamps timestampseconds",
    "present": "present ispresent presence",
    "category": "category categoryname class classname label labelname classlabel objectclass objectname object "
    "species categoryid classid labelid",
    "x": "x",
    "y": "y",
    "width": "width w",
    "height": "height h",
    "xmin": "xmin minx x0 x1 left xleft xtl topleftx",
    "ymin": "ymin miny y0 y1 top ytop ytl toplefty",
    "xmax": "xmax maxx x2 x1 right xright xbr bottomrightx",
    "ymax": "ymax maxy y2 y1 bottom ybottom ybr bottomrighty",
    "center_x": "centerx centrex xcenter xcentre cx xc",
    "center_y": "centery centrey ycenter ycentre cy yc",
    "mask": "mask maskfile maskpath",
    "probability": "probability",  # only identifies rows of frames.csv
}
BOX_COLUMNS = ("x", "y", "width", "height")
_SIZE_COLUMNS = ("width", "height")
_ORIGIN_COLUMNS = (("xmin", "ymin"), ("x", "y"), ("center_x", "center_y"))
_COORDINATE_COLUMNS = (*BOX_COLUMNS, "xmin", "ymin", "xmax", "ymax", "center_x", "center_y")
_COORDINATE_AFFIX = re.compile(r"^(boundingbox|bbox|box|bb(?!r)|rect|roi|click|point)|(px|pixels?)$")
_IMAGE_SPELLINGS = ("file", "filename", "filepath", "photo", "image", "imagename", "imagefile", "imagepath")

Columns = dict[str, list[int]]  # each column's positions in the header


def match_columns(header: Sequence[str]) -> Columns:
    """Return the positions of the known columns if this row is a header, or else an empty dictionary.

    A table of images may have only an image name in place of video and frame. It is returned as `frame`.
    """
    words = [re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", cell).lower()) for cell in header]
    # A prefixed spelling wins: beside bbox_width, a plain width is the image's.
    affixed = [stripped if (stripped := _COORDINATE_AFFIX.sub("", word)) != word else "" for word in words]
    columns: Columns = {}
    for column, synonyms in COLUMN_SYNONYMS.items():
        used = {position for positions in columns.values() for position in positions}
        for spellings in (affixed, words) if column in _COORDINATE_COLUMNS else (words,):
            for synonym in synonyms.split():
                positions = [position for position, word in enumerate(spellings) if word == synonym]
                if positions and column not in columns and used.isdisjoint(positions):
                    columns[column] = positions
    for name in _list_false_matches(words, columns):
        columns.pop(name, None)
    if len(keys := columns.keys() & {"video", "frame", "time"}) == 1:
        positions = columns.pop(keys.pop())
        if words[positions[0]] not in _IMAGE_SPELLINGS:
            return {}
        columns["frame"] = positions
    elif "video" not in columns:
        return {}
    has_only_category = "category" in columns and len(columns) == sum(map(bool, words))
    return columns if has_only_category or columns.keys() & {"present", "x", "xmin", "center_x", "mask"} else {}


def _list_false_matches(words: Sequence[str], columns: Columns) -> list[str]:
    """List the columns whose name has another meaning in this header."""
    names = []
    if "x3" in words:  # the vertices of a polygon
        names += ["xmin", "ymin", "xmax", "ymax"]
    if "x" in columns:  # `top` or `right` without its counterpart
        pairs = ("xmin", "ymin"), ("xmax", "ymax"), ("center_x", "center_y")
        names += [name for pair in pairs if not columns.keys() >= set(pair) for name in pair]
    if not (columns.keys() - names) & {name for pair in _ORIGIN_COLUMNS for name in pair}:  # the video's own size
        names += _COORDINATE_COLUMNS
    if columns.keys() >= {"frame", "time"} and words[columns["frame"][0]].startswith("image"):  # a thumbnail
        names.append("frame")
    return names


def reassign_presence_column(header: Sequence[str], columns: Columns, rows: Sequence[Sequence[str]]) -> Columns:
    """Without a `present` column, a `label` column of yes and no is one. Beside boxes, 0 and 1 are class ids."""
    positions = [position for position, cell in enumerate(header) if cell.lower() == "label"]
    if "present" in columns or len(positions) != 1:
        return columns
    values = {row[positions[0]].lower() for row in rows if len(row) > positions[0]} - {"", "label"}
    has_prompts = bool(columns.keys() & {*_COORDINATE_COLUMNS, "mask"})
    are_class_ids = has_prompts and values <= {"0", "1"} and columns.get("category") == positions
    if not values or not values <= PRESENCE_VALUES.keys() or are_class_ids:
        return columns
    return {name: others for name, others in columns.items() if others != positions} | {"present": positions}


def list_unused_columns(header: Sequence[str], columns: Columns) -> list[str]:
    ignored = {"probability", *(_SIZE_COLUMNS if "xmax" in columns and "x" not in columns else ())}
    used = {positions[0] for name, positions in columns.items() if name not in ignored}
    return [cell for position, cell in enumerate(header) if cell and position not in used]


def parse_prompt(has_value: Callable[[str], bool], parse_value: Callable[[str], float]) -> tuple[float, ...]:
    """Return (), a click (x, y) or a box (x, y, width, height) from a row's coordinate cells."""

    def parse_pair(names: tuple[str, str]) -> tuple[float, float]:
        for name in names:
            if not has_value(name):
                raise ValueError(f"{name} is missing; a click needs x and y, and a box also its size or far corner")
        return parse_value(names[0]), parse_value(names[1])

    origin = next((pair for pair in _ORIGIN_COLUMNS if any(map(has_value, pair))), None)
    has_corner, has_size = (any(map(has_value, pair)) for pair in (("xmax", "ymax"), _SIZE_COLUMNS))
    if origin is None and not has_corner and not has_size:
        return ()
    x, y = parse_pair(origin or ("x", "y"))
    if has_corner and origin != ("center_x", "center_y"):
        right, bottom = parse_pair(("xmax", "ymax"))
        return min(x, right), min(y, bottom), abs(right - x), abs(bottom - y)
    if not has_size and origin != ("xmin", "ymin"):
        return x, y
    width, height = parse_pair(_SIZE_COLUMNS)
    return (
        (x - width / 2, y - height / 2, width, height) if origin == ("center_x", "center_y") else (x, y, width, height)
    )
