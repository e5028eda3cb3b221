"""The labeled photos that a model stores, to seed the joint inference in any collection."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import replace

import torch

from coseg_torch.annotations import Label
from coseg_torch.classification.category_model import CategoryModel, Exemplar
from coseg_torch.photos.potentials import TargetCategory
from coseg_torch.pipeline.context import RunContext
from coseg_torch.pipeline.photo_features import PhotoCollection
from coseg_torch.pipeline.video import IndexedVideo
from coseg_torch.pipeline.video_index import VideoIndex

_MAX_POSITIVE_EXEMPLARS = 16
"""Per category. Further labeled photos still train the classifier, and present ones also seed their own group."""
_MAX_NEGATIVE_EXEMPLARS = 8


def _select_exemplar_photos(index: VideoIndex, labels: Sequence[Label], max_count: int) -> list[int]:
    """Return at most `max_count` evenly spaced positions of labeled photos. Masks come first, then other prompts."""
    selected: set[int] = set()
    masks, prompts = [label for label in labels if label.mask is not None], [one for one in labels if one.has_prompt]
    for tier in (masks, prompts, labels):
        positions = sorted({position for label in tier for position in index.find_positions(label.frames)} - selected)
        count = min(max_count - len(selected), len(positions))
        selected |= {positions[step * len(positions) // count] for step in range(count)}
    return sorted(selected)


def _add_category_exemplars(
    photos: PhotoCollection, model: CategoryModel, category_index: int, name: str
) -> CategoryModel:
    """Return `model` with one collection's exemplars of one category."""
    categories, labels = list(model.categories), [label for label in photos.video.labels if label.category == name]

    def append_exemplars(exemplars: Iterable[Exemplar]) -> CategoryModel:
        category = categories[category_index]
        categories[category_index] = replace(category, exemplars=(*category.exemplars, *exemplars))
        return replace(model, categories=tuple(categories))

    positive_count = sum(bool(exemplar.coverage.any()) for exemplar in categories[category_index].exemplars)
    present, absent = [label for label in labels if label.present], [label for label in labels if not label.present]
    if positions := _select_exemplar_photos(photos.index, absent, _MAX_NEGATIVE_EXEMPLARS):
        targets = photos.build_targets(photos.load_full_features(positions), name)
        model = append_exemplars(target.make_negative_exemplar() for target in targets.values())
    if positions := _select_exemplar_photos(photos.index, present, _MAX_POSITIVE_EXEMPLARS - positive_count):
        target = TargetCategory.from_model(model, category_index, photos.context.settings)
        propagation = photos.create_propagation(photos.load_full_features(positions), target, name)
        model = append_exemplars(propagation.compute_exemplars())
    return model


@torch.inference_mode()
def add_exemplars(
    context: RunContext,
    collections: Sequence[IndexedVideo],
    model: CategoryModel,
    category_names: Sequence[str],
    described: Container[str] = (),
) -> CategoryModel:
    """Return `model` with the labeled photos of `collections` as exemplars.

    The categories that the user `described` by a text get none, so that a mask does not narrow them to its subject.
    """
    for category_index, name in enumerate(category_names):
        # External templates are listed last, and they have masks.
        for video, index in reversed(collections) if name not in described else ():
            model = _add_category_exemplars(PhotoCollection(context, video, index), model, category_index, name)
    return model
