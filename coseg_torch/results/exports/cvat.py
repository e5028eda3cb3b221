"""Writes CVAT's "Segmentation mask 1.1"."""

import re
from pathlib import Path

import numpy as np

from coseg_torch.annotations.mask_reader import DAVIS_PALETTE
from coseg_torch.results.exports.context import ExportContext, write_file, write_image
from coseg_torch.results.exports.frames import ExportFrame
from coseg_torch.results.exports.instances import Instance, rasterize_instances
from coseg_torch.results.files import encode_empty_mask, encode_mask


def write_cvat(context: ExportContext, directory: Path) -> None:
    categories = context.plan.categories

    def write_frame(frame: ExportFrame, instances: list[Instance], pixels: np.ndarray | None) -> str:
        name = f"_{frame.item_name}" if frame.video.startswith("#") else frame.item_name  # else read as a comment
        write_image(directory / "JPEGImages", name, pixels)
        masks: dict[tuple[int, ...], bytes] = {(): encode_empty_mask(frame.size)}
        numberings = {
            "SegmentationClass": tuple(categories.index(instance.category) + 1 for instance in instances),
            "SegmentationObject": tuple(range(1, len(instances) + 1)),
        }
        for kind, numbers in numberings.items():
            if numbers not in masks:
                masks[numbers] = encode_mask(rasterize_instances(instances, list(numbers), frame.size))
            write_file(directory / kind, f"{name}.png", masks[numbers])
        return f"{name}\n"

    write_file(directory, "ImageSets/Segmentation/default.txt", "".join(context.map_annotations(write_frame)).encode())
    names = ["background", *map(_escape_category, categories)]
    lines = ("{}:{},{},{}::\n".format(name, *color) for name, color in zip(names, DAVIS_PALETTE, strict=False))
    write_file(directory, "labelmap.txt", "".join(lines).encode())


def _escape_category(name: str) -> str:
    """Percent-encode what labelmap.txt cannot hold, so that names stay distinct and `unquote` restores them."""
    if name == "background":
        return "background%20"  # the label reader strips the space
    return re.sub(r"[:\r\n]|^#|%(?=[0-9A-Fa-f]{2})", lambda match: f"%{ord(match[0]):02X}", name)
