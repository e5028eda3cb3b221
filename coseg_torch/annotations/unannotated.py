"""Decide what an image without annotations means in another tool's export."""

from pathlib import Path
from typing import Literal

from coseg_torch.annotations.notices import log_notice

UnannotatedPolicy = Literal["auto", "absent", "unlabeled"]


def are_unannotated_absent(
    policy: UnannotatedPolicy, path: Path, image_count: int, unannotated_count: int, *, is_own_export: bool
) -> bool:
    """Return whether the images without annotations in the file or directory `path` are absent labels.

    Annotation tools export every image of a task, including those that nobody opened. So under `auto`, the images are
    unlabeled if they are the majority. This package's exports list only frames whose presence is known.
    """
    if policy != "auto":
        return policy == "absent"
    if is_own_export or 2 * unannotated_count <= image_count:
        return True
    log_notice(
        f"{path}: {unannotated_count} of {image_count} images have no annotation and are treated as unlabeled; "
        "pass --unannotated absent if they were checked and show nothing"
    )
    return False
