"""Writes Ultralytics' segmentation layout."""

import json
from functools import lru_cache
from pathlib import Path

import numpy as np

from coseg_torch.media.source import Size
from coseg_torch.results.exports.context import ExportContext, write_file, write_image
from coseg_torch.results.exports.frames import ExportFrame
from coseg_torch.results.exports.instances import Instance
from coseg_torch.results.exports.polygons import trace_center_polygon

_PIXEL_OFFSET = 0.25  # a reader lands in the same pixel whether it rounds or truncates


def write_yolo(context: ExportContext, directory: Path) -> None:
    """Write an image and a label file for each frame. A background image's label file is empty."""
    plan, names = context.plan, context.get_flat_names()

    def write_frame(frame: ExportFrame, instances: list[Instance], pixels: np.ndarray | None) -> None:
        lines = [
            _format_line(
                plan.categories.index(instance.category),
                trace_center_polygon(instance.crop) + instance.box[:2],
                frame.size,
            )
            for instance in instances
        ]
        write_image(directory, f"images/{frame.split}/{names[frame]}", pixels)
        write_file(directory, f"labels/{frame.split}/{names[frame]}.txt", "".join(lines).encode())

    for name in ("images/train", "images/val", "labels/train", "labels/val"):
        (directory / name).mkdir(parents=True)
    for _ in context.map_annotations(write_frame):
        pass
    lines = [
        *([f"# {plan.stale_message}"] if plan.stale_message else []),
        "train: images/train",  # without `path`, these are relative to this file, so the directory can move
        "val: images/val",
        "names:",
        *(f"  {index}: {json.dumps(name, ensure_ascii=False)}" for index, name in enumerate(plan.categories)),
    ]
    (directory / "data.yaml").write_text("\n".join(lines) + "\n", encoding="utf-8")


def _format_line(class_index: int, points: np.ndarray, size: Size) -> str:
    """Format a polygon of pixel coordinates, int [N, 2]."""
    coordinates = _get_coordinate_texts(size)[points + np.array([0, size[0]])]
    return f"{class_index} {' '.join(coordinates.ravel().tolist())}\n"


@lru_cache(8)
def _get_coordinate_texts(size: Size) -> np.ndarray:
    """Format every normalized x and then every y, once, since formatting dominates the cost of a long polygon."""
    return np.array([f"{(pixel + _PIXEL_OFFSET) / side:.6f}" for side in size for pixel in range(side)], object)
