"""Convert templates, each a photo and its mask, to mask labels."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from coseg_torch.annotations.label import UNSPECIFIED_CATEGORY, Label
from coseg_torch.annotations.mask_reader import load_mask
from coseg_torch.errors import InputError
from coseg_torch.media.arrays import array_to_rgb, is_array
from coseg_torch.media.image_reader import ImageInput, ImageSource, read_image
from coseg_torch.media.names import fold_name
from coseg_torch.media.source import Source, UnreadableInputError
from coseg_torch.media.source_discovery import resolve_existing_path


def make_template_labels(pairs: Sequence[Sequence[Any]], photos: Source) -> tuple[list[Label], list[Source]]:
    """Create one mask label per template.

    Args:
        pairs: (image, mask) pairs of paths, arrays or tensors. An image may also be the name of one of `photos`.
        photos: The photo collection.

    Returns:
        The labels, and a list with one source for the template images that are not in `photos`, or an empty list.
    """
    images = photos.images if isinstance(photos, ImageSource) else {}
    name = "templates-1" if fold_name(photos.name) == "templates" else "templates"
    labels, external_images = [], list[ImageInput]()
    for position, (image, mask) in enumerate(pairs, 1):
        image_input = _resolve_image(image, images)
        mask = resolve_existing_path(mask) if isinstance(mask, str | os.PathLike) else mask
        foreground, error_subject = load_mask(mask) > 0, mask if isinstance(mask, Path) else "the template mask"
        if foreground.all() or not foreground.any():
            raise InputError(
                f"{error_subject}: the mask {'covers the whole photo' if foreground.any() else 'is empty'}"
            )
        video, index = photos.name, _find_image(image_input, list(images.values()))
        if index is None:
            external_images += [image_input] if _find_image(image_input, external_images) is None else []
            video, index = name, _find_image(image_input, external_images) or 0
        labels.append(Label(video, index, category=UNSPECIFIED_CATEGORY, mask=mask, origin=f"template {position}"))
    template_sources = {f"{index:05d}": image_input for index, image_input in enumerate(external_images)}
    return labels, [ImageSource(name, None, template_sources, is_photo_collection=True)] if template_sources else []


def _resolve_image(image: Any, images: dict[str, ImageInput]) -> ImageInput:
    if not is_array(image) and not isinstance(image, str | os.PathLike):
        raise InputError(f"a template must be a path, an array or a tensor, not {type(image).__name__}")
    try:
        if is_array(image):
            return array_to_rgb(image)
        matches = (
            image_input
            for stem, image_input in images.items()
            if str(image) in (stem, getattr(image_input, "name", None))
        )
        image_input = None if Path(image).is_file() else next(matches, None)
        image_input = resolve_existing_path(image) if image_input is None else image_input
        read_image(image_input, max_pixels=1)
        return image_input
    except UnreadableInputError as error:
        raise InputError(f"{'the template photo' if is_array(image) else image}: {error}") from None


def _find_image(image_input: ImageInput, others: Sequence[ImageInput]) -> int | None:
    return next((index for index, other in enumerate(others) if _is_same_image(image_input, other)), None)


def _is_same_image(first: ImageInput, second: ImageInput) -> bool:
    if isinstance(first, Path) and isinstance(second, Path):
        return first.resolve() == second.resolve()
    return isinstance(first, np.ndarray) and isinstance(second, np.ndarray) and np.array_equal(first, second)
