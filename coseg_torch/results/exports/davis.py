"""Writes a palette PNG for every frame, as in DAVIS."""

from pathlib import Path

import numpy as np

from coseg_torch.results.exports.context import ExportContext, write_file
from coseg_torch.results.exports.frames import ExportFrame
from coseg_torch.results.files import encode_empty_mask, encode_mask


def write_davis(context: ExportContext, directory: Path) -> None:
    def write_frame(frame: ExportFrame, _: np.ndarray | None) -> None:
        data = encode_mask(context.read_display_values(frame)) if frame.objects else encode_empty_mask(frame.size)
        write_file(directory, f"{frame.item_name}.png", data)

    for _ in context.map_frames(write_frame):
        pass
