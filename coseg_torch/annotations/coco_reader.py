"""Read a COCO data set as labels, in the layouts of CVAT, Label Studio, Roboflow, FiftyOne and this package."""

import contextlib
import json
import posixpath
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from coseg_torch.annotations.coco_alignment import AnnotatedFrame, infer_coordinate_maps
from coseg_torch.annotations.coco_geometry import CoordinateMap, get_corners, has_segmentation
from coseg_torch.annotations.image_matching import LABEL_STUDIO_NAME, DatasetImage, FrameReference, ImageMatcher
from coseg_torch.annotations.label import Label, get_category_key
from coseg_torch.annotations.unannotated import UnannotatedPolicy, are_unannotated_absent
from coseg_torch.errors import InputError
from coseg_torch.media.image_reader import read_image_geometry
from coseg_torch.media.source import Size, UnreadableInputError, describe_error

MAX_COCO_BYTES = 1_000_000_000
_LAYOUTS = (  # the first layout with a file is used
    ("annotations/instances*.json",),  # CVAT and COCO itself, without their keypoint and caption files
    ("annotations*.json", "annotations/*.json", "instances*.json", "train.json", "val.json"),
    ("_annotations.coco.json", "*/_annotations.coco.json"),  # Roboflow
    ("result.json",),  # Label Studio
    ("labels.json", "*/labels.json"),  # FiftyOne
)

Annotation = dict[str, Any]


@dataclass(frozen=True)
class _ImageEntry:
    image: DatasetImage
    stated_size: Size | None
    annotations: dict[str, list[Annotation]]  # by category key


@dataclass(frozen=True)
class _CocoFile:
    path: Path
    category_names: dict[str, str]  # by category key
    entries: list[_ImageEntry]
    is_own_export: bool
    is_label_studio: bool


def list_coco_files(directory: Path) -> list[Path]:
    layouts = ([file for pattern in patterns for file in sorted(directory.glob(pattern))] for patterns in _LAYOUTS)
    return next(filter(None, layouts), [])


def read_coco(paths: Sequence[Path], matcher: ImageMatcher, unannotated: UnannotatedPolicy) -> list[Label]:
    """Return the labels in one data set's files. An annotated image is absent for each used category that it lacks."""
    files = [_select_labeled_entries(_parse_file(path), unannotated) for path in paths]
    used_keys = {key for file in files for entry in file.entries for key in entry.annotations}
    references = iter(matcher.match_images([entry.image for file in files for entry in file.entries]))
    labels: list[Label] = []
    for file in files:
        matched = [(entry, reference) for entry in file.entries if (reference := next(references))]
        maps = iter(_infer_maps(file, [(entry, reference) for entry, reference in matched if entry.annotations]))
        names = {key: name for key, name in file.category_names.items() if key in used_keys or not used_keys}
        for entry, reference in matched:
            coordinate_map = next(maps) if entry.annotations else None
            for key, name in names.items():
                label = Label(reference.video_name, reference.frame_index, category=name, origin=entry.image.origin)
                try:
                    labels += _convert_annotations(label, entry.annotations.get(key, []), coordinate_map)
                except (ValueError, UnreadableInputError) as error:
                    raise InputError(f"{label.origin}: {error}") from None
    return labels


def _select_labeled_entries(file: _CocoFile, policy: UnannotatedPolicy) -> _CocoFile:
    annotated = [entry for entry in file.entries if entry.annotations]
    counts = len(file.entries), len(file.entries) - len(annotated)
    is_absent = are_unannotated_absent(policy, file.path, *counts, is_own_export=file.is_own_export)
    return file if is_absent else replace(file, entries=annotated)


def _infer_maps(file: _CocoFile, matched: list[tuple[_ImageEntry, FrameReference]]) -> list[CoordinateMap | None]:
    frames = [
        AnnotatedFrame(
            entry.image.origin,
            reference,
            entry.stated_size,
            [annotation for annotations in entry.annotations.values() for annotation in annotations],
            has_copy=reference.image is not None and _has_copy_of_stated_size(entry),
        )
        for entry, reference in matched
    ]
    return infer_coordinate_maps(file.path, frames, is_upright=file.is_own_export or file.is_label_studio)


def _has_copy_of_stated_size(entry: _ImageEntry) -> bool:
    with contextlib.suppress(UnreadableInputError):
        return entry.image.copy is not None and read_image_geometry(entry.image.copy)[0] == entry.stated_size
    return False


def _convert_annotations(
    label: Label, annotations: Sequence[Annotation], coordinate_map: CoordinateMap | None
) -> list[Label]:
    """Return one mask label, or one label per box: a mask would mark the instances without a polygon as background."""
    if not annotations or coordinate_map is None:
        return [replace(label, present=bool(annotations))]
    size = coordinate_map.stated_size
    if all(has_segmentation(annotation, size) for annotation in annotations):
        mask = coordinate_map.map_mask(tuple(annotation["segmentation"] for annotation in annotations))
        if size == coordinate_map.frame_size or mask.read().any():  # a tiny shape may vanish when scaled down
            return [replace(label, mask=mask)]
    corners = (get_corners(annotation, size) for annotation in annotations)
    return [label if points is None else replace(label, box=coordinate_map.map_box(points)) for points in corners]


def _parse_file(path: Path) -> _CocoFile:
    with _translate_parse_errors(path):
        if path.stat().st_size > MAX_COCO_BYTES:
            raise InputError(f"{path}: a COCO file may take at most {MAX_COCO_BYTES // 10**6:,} MB")
        coco = json.loads(path.read_bytes())
        if isinstance(coco, list):
            raise InputError(f"{path}: not a COCO file, but a list such as Label Studio's JSON; export it as COCO")
        images = _index_by_id(path, "image", coco["images"], "file_name")
        categories = _index_by_id(path, "category", coco["categories"], "name")
        grouped: dict[str, dict[str, list[Annotation]]] = {image_id: defaultdict(list) for image_id in images}
        for annotation in coco["annotations"]:
            image_id, category_id = _normalize_id(annotation["image_id"]), _normalize_id(annotation["category_id"])
            if image_id not in images or category_id not in categories:
                unknown = f"image {image_id}" if image_id not in images else f"category {category_id}"
                raise InputError(f"{path}: an annotation has the {unknown}, which is not listed")
            grouped[image_id][get_category_key(str(categories[category_id]["name"]))].append(annotation)
        # Roboflow's unused root category may share a name with a real one, whose spelling is kept.
        used_ids = {_normalize_id(annotation["category_id"]) for annotation in coco["annotations"]}
        names: dict[str, str] = {}
        for category_id, category in categories.items():
            if (key := get_category_key(str(category["name"]))) not in names or category_id in used_ids:
                names[key] = str(category["name"])
        entries = [
            _ImageEntry(_parse_image(path, image), _parse_size(image), dict(grouped[image_id]))
            for image_id, image in images.items()
        ]
        is_label_studio = "Label Studio" in str(coco.get("info")) or any(
            LABEL_STUDIO_NAME.fullmatch(posixpath.basename(entry.image.name)) and path.name == "result.json"
            for entry in entries
        )
        return _CocoFile(path, names, entries, all(map(_is_own_image, images.values())), is_label_studio)


@contextlib.contextmanager
def _translate_parse_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path}: {describe_error(error).lower()}") from None
    except KeyError as error:
        cause = f"not a COCO file of images, annotations and categories ({error} is missing)"
        raise InputError(f"{path}: {cause}") from None
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise InputError(f"{path}: not a COCO file ({error})") from None


def _normalize_id(value: object) -> str:
    """Some tools write one id as 1, 1.0 and "1"."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _index_by_id(path: Path, kind: str, items: list[dict[str, Any]], name_key: str) -> dict[str, dict[str, Any]]:
    indexed: dict[str, dict[str, Any]] = {}
    for item in items:
        first = indexed.setdefault(_normalize_id(item["id"]), item)
        if first[name_key] != item[name_key]:
            raise InputError(f"{path}: {first[name_key]!r} and {item[name_key]!r} have the same {kind} id {item['id']}")
    return indexed


def _is_own_image(image: dict[str, Any]) -> bool:
    return isinstance(image.get("frame"), int) and isinstance(image.get("video"), str)


def _parse_size(image: dict[str, Any]) -> Size | None:
    width, height = (round(float(image.get(key) or 0)) for key in ("width", "height"))
    return (width, height) if min(width, height) > 0 else None


def _parse_image(path: Path, image: dict[str, Any]) -> DatasetImage:
    name = image["file_name"].replace("\\", "/")
    origin, base_name = f"{path}, image {image['file_name']}", posixpath.basename(name)
    if _is_own_image(image):
        return DatasetImage(origin, f"{image['video']}/{image['stem'] + '.jpg' if 'stem' in image else base_name}")
    root = path.parent.parent if path.parent.name == "annotations" else path.parent
    subset = path.stem.removeprefix("instances_")
    directories = (root / "images" / subset, root / "images", root / "data", root / subset, root)
    for copy in (*(directory / name for directory in directories), root / "images" / base_name):
        with contextlib.suppress(OSError, ValueError):
            if copy.is_file():
                return DatasetImage(origin, name, copy)
    return DatasetImage(origin, name)
