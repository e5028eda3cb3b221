"""Writes COCO and its video form, YouTube-VIS."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import count, groupby
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from coseg_torch.results.exports.context import ExportContext, write_file, write_image
from coseg_torch.results.exports.frames import ExportFrame
from coseg_torch.results.exports.instances import Instance, rasterize_instances
from coseg_torch.results.exports.polygons import trace_edge_polygons
from coseg_torch.results.files import encode_rle

Entry = dict[str, Any]

# The image directory and annotation file of each split. "train" and "val" follow the layout that RF-DETR reads.
_SPLIT_PATHS = {
    "all": ("images", "annotations.json"),
    "train": ("train", "train/_annotations.coco.json"),
    "val": ("valid", "valid/_annotations.coco.json"),
}


def write_coco(context: ExportContext, directory: Path) -> None:
    """Write an image for each frame and an annotation for each object. With a split, the directories are flat."""
    plan = context.plan
    names = context.get_flat_names() if plan.options.val else {frame: frame.item_name for frame in plan.frames}
    tables = {split: {"images": list[Entry](), "annotations": list[Entry]()} for split in plan.split_names}
    annotation_ids = count(1)
    for image_id, (frame, annotations) in enumerate(_iter_annotations(context, directory, names.__getitem__), 1):
        source = {"video": frame.video, "frame": frame.frame, "stem": frame.stem}
        image = {"id": image_id, "file_name": f"{names[frame]}.jpg", **_get_size_fields(frame), **source}
        tables[frame.split]["images"].append(image)
        for annotation in annotations:
            tables[frame.split]["annotations"].append({"id": next(annotation_ids), "image_id": image_id, **annotation})
    for split, split_tables in tables.items():
        write_file(directory, _SPLIT_PATHS[split][1], _encode_json(context, **split_tables))


def write_ytvis(context: ExportContext, directory: Path) -> None:
    """Write an annotation for each track. The format has one size per video, so a new size starts a new video."""
    videos, annotations = list[Entry](), list[Entry]()
    annotated_frames = _iter_annotations(context, directory, lambda frame: frame.item_name)
    for (name, size), group in groupby(annotated_frames, lambda pair: (pair[0].video, _get_size_fields(pair[0]))):
        file_names, tracks = [], defaultdict[tuple[int, int], dict[int, Entry]](dict)
        for position, (frame, frame_annotations) in enumerate(group):
            file_names.append(f"{frame.item_name}.jpg")
            for annotation in frame_annotations:
                tracks[annotation["track_id"], annotation["category_id"]][position] = annotation
        length = len(file_names)
        videos.append({"id": len(videos) + 1, "name": name, **size, "length": length, "file_names": file_names})
        for (track, category_id), by_position in sorted(tracks.items()):
            header = {"id": len(annotations) + 1, "video_id": len(videos), "category_id": category_id, "iscrowd": 0}
            lists = {
                plural: [by_position[position][key] if position in by_position else None for position in range(length)]
                for plural, key in (("segmentations", "segmentation"), ("areas", "area"), ("bboxes", "bbox"))
            }
            score = round(fmean(annotation["score"] for annotation in by_position.values()), 4)
            annotations.append({**header, **size, "length": length, **lists, "score": score, "track_id": track})
    write_file(directory, "annotations.json", _encode_json(context, videos=videos, annotations=annotations))


def _iter_annotations(
    context: ExportContext, directory: Path, get_image_name: Callable[[ExportFrame], str]
) -> Iterator[tuple[ExportFrame, list[Entry]]]:
    """Write each frame's image, and yield the frame with its annotations."""

    def encode_segmentation(frame: ExportFrame, instance: Instance) -> Any:
        if context.plan.options.polygons:
            return [(polygon + instance.box[:2]).ravel().tolist() for polygon in trace_edge_polygons(instance.crop)]
        return encode_rle(rasterize_instances([instance], [1], frame.size))

    def annotate_frame(
        frame: ExportFrame, instances: list[Instance], pixels: np.ndarray | None
    ) -> tuple[ExportFrame, list[Entry]]:
        write_image(directory / _SPLIT_PATHS[frame.split][0], get_image_name(frame), pixels)
        return frame, [
            {
                "category_id": context.plan.categories.index(instance.category) + 1,
                "iscrowd": 0,
                "segmentation": encode_segmentation(frame, instance),
                "area": int(np.count_nonzero(instance.crop)),
                "bbox": instance.box,
                "score": instance.score,
                "track_id": instance.track,
            }
            for instance in instances
        ]

    return context.map_annotations(annotate_frame)


def _get_size_fields(frame: ExportFrame) -> dict[str, int]:
    return {"height": frame.size[1], "width": frame.size[0]}


def _encode_json(context: ExportContext, **tables: list[Entry]) -> bytes:
    plan = context.plan
    categories = [{"id": number, "name": name, "supercategory": name} for number, name in enumerate(plan.categories, 1)]
    info = {"description": f"{plan.result.info.summary} {plan.stale_message}".strip()}
    return json.dumps({"info": info, "licenses": [], "categories": categories} | tables, separators=(",", ":")).encode()
