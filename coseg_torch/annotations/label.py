"""The label type, for videos and photos."""

import numbers
import os
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from coseg_torch.annotations.mask_reader import load_mask
from coseg_torch.media.names import fold_name

DEFAULT_CATEGORY = "object"
UNSPECIFIED_CATEGORY = ""
"""The category of a label that names none. Validation infers it from the other labels."""


@dataclass(frozen=True, eq=False)
class Label:
    """An annotation of one category in a range of frames of one video.

    Args:
        video: A video's name, file name or path. For photos, the directory's name.
        frames: An index, a `range`, a photo's name, or text such as `"30-90"`, `"0:12.5"` or `"all"`.
            After validation, it is a range of step 1.
        present: Whether the category is visible. With a click, box or mask, False marks a negative prompt: the
            indicated object is not the category.
        category: The category's name.
        click: (x, y) on one instance, in pixels from the top left of the upright frame.
        box: (x, y, width, height) around one instance, in the same coordinates. It overrides `click`.
        mask: All of the category's pixels in the frame: a file, array, tensor or COCO segmentation. It overrides `box`.
        origin: Where the label was defined, for error messages.
    """

    video: str
    frames: range
    present: bool = True
    category: str = DEFAULT_CATEGORY
    click: tuple[float, float] | None = None
    box: tuple[float, float, float, float] | None = None
    mask: Any = None
    origin: str = field(default="", repr=False)

    if TYPE_CHECKING:  # the constructor accepts more types than a validated label holds

        def __init__(
            self,
            video: str | int | os.PathLike[str],
            frames: range | int | str,
            present: bool = True,
            category: str = DEFAULT_CATEGORY,
            click: Sequence[float] | None = None,
            box: Sequence[float] | None = None,
            mask: Any = None,
            origin: str = "",
        ) -> None: ...

    def __post_init__(self) -> None:
        frame: Any = self.frames
        if isinstance(frame, numbers.Integral) and not isinstance(frame, bool):
            object.__setattr__(self, "frames", range(int(frame), int(frame) + 1))

    @property
    def has_prompt(self) -> bool:
        """Whether the label has a click, box or mask."""
        return self.click is not None or self.box is not None or self.mask is not None

    def read_mask(self) -> np.ndarray:
        """Load the mask as uint8 [H, W] at full resolution. 0 is background, and other values identify instances."""
        return load_mask(self.mask)


def get_category_key(category: str) -> str:
    """Return a key that is equal for all spellings of a name."""
    return fold_name(" ".join(unicodedata.normalize("NFKC", category).split())).rstrip(".")


def list_categories(labels: Iterable[Label]) -> list[str]:
    """List the category names in order of first appearance. A category's number is its 1-based position."""
    return list(dict.fromkeys(label.category for label in labels)) or [DEFAULT_CATEGORY]
