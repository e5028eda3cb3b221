"""One category's first estimate in a clip, from its class scores or from saliency.

It takes two calls. `plan_category` locates the objects and requests magnified crops around them. The caller encodes
those, and `build_energy` gives the energy. Neither call modifies its arguments.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from coseg_torch.classification.category_model import CategoryModel
from coseg_torch.classification.frame_labels import LabelsByFrame
from coseg_torch.features.clip import ClipFeatures
from coseg_torch.features.patch_features import PatchFeatureMap, SuperpixelDescriptors
from coseg_torch.segmentation.energy import Energy
from coseg_torch.segmentation.label_constraints import build_presence_labels
from coseg_torch.segmentation.superpixel_graph import SuperpixelGraph
from coseg_torch.segmentation.unary_terms import (
    UnaryTerms,
    build_category_terms,
    build_saliency_terms,
    normalize_class_scores,
)
from coseg_torch.settings import Settings


@dataclass(frozen=True)
class CropRequestConfig:
    min_category_score: float = 0.5
    """The normalized score from which a crop should contain a superpixel."""
    min_saliency: float = 0.3
    """Likewise, where saliency selects the object."""


CROP_REQUEST_CONFIG = CropRequestConfig()


@dataclass(frozen=True)
class CategoryTask:
    """One category of a model in a clip of T frames, all of which show it."""

    model: CategoryModel
    category_index: int
    frame_labels: LabelsByFrame
    all_present: bool
    """Whether the user said that every frame shows the object."""
    settings: Settings

    @property
    def uses_saliency(self) -> bool:
        return self.all_present or bool(self.model.categories[self.category_index].uses_saliency)


@dataclass(frozen=True)
class CropRequest:
    """A request for magnified crops of a clip's K keyframes, around weighted superpixels."""

    centers: Tensor
    """float32 [K, S, 2]: each superpixel's x and y, as fractions of the frame's width and height."""
    weights: Tensor
    """float32 [K, S]: positive for the superpixels that the crops should contain, else 0."""


@dataclass(frozen=True)
class CategoryPlan:
    """The output of `plan_category`."""

    task: CategoryTask
    graph: SuperpixelGraph
    crop_request: CropRequest
    uncropped_terms: UnaryTerms | None
    """The unary terms without crops, if the request required computing them."""


def _score_superpixels(task: CategoryTask, descriptors: SuperpixelDescriptors) -> Tensor:
    """Interpolate the category's class scores from the patches to the superpixels [T, S]."""
    patch_scores = task.model.compute_class_scores(descriptors.patches)[task.category_index, :, None]
    return descriptors.interpolate_patches(patch_scores)[..., 0]


def _build_unary_terms(graph: SuperpixelGraph, descriptors: SuperpixelDescriptors, task: CategoryTask) -> UnaryTerms:
    """With SAM, clicks, boxes and masks act through their keyframes instead of through these terms."""
    class_scores, seed = _score_superpixels(task, descriptors), task.settings.seed
    frame_labels = {} if task.settings.uses_sam else task.frame_labels
    if task.uses_saliency:
        terms = build_saliency_terms(graph, descriptors, class_scores, not task.all_present, frame_labels, seed)
    else:
        terms = build_category_terms(graph, descriptors, class_scores, frame_labels, seed)
    return replace(terms, class_scores=class_scores)


def plan_category(clip: ClipFeatures, task: CategoryTask) -> CategoryPlan:
    """Locate the category of `task` coarsely in `clip`, and request crops around it."""
    graph, descriptors = SuperpixelGraph(clip), SuperpixelDescriptors(clip.feature_maps, clip.anchors)
    terms = None
    if task.uses_saliency:
        terms = _build_unary_terms(graph, descriptors, task)
        excess_scores = terms.normalized_scores - CROP_REQUEST_CONFIG.min_saliency
    else:
        scores = normalize_class_scores(graph, _score_superpixels(task, descriptors))
        excess_scores = scores - CROP_REQUEST_CONFIG.min_category_score
    request = CropRequest(
        centers=clip.superpixels.get_normalized_centroid()[clip.keyframe_indices],
        weights=(excess_scores.relu() * clip.superpixels.area)[clip.keyframe_indices],
    )
    return CategoryPlan(task, graph, request, terms)


def build_energy(plan: CategoryPlan, crops: Sequence[PatchFeatureMap] = ()) -> Energy:
    """Build the energy of `plan`. `crops` are any number of encoded crop sets, each with one row per keyframe."""
    task, graph, terms = plan.task, plan.graph.with_crops(crops), plan.uncropped_terms
    descriptors = SuperpixelDescriptors(graph.clip.feature_maps, graph.clip.anchors)
    if crops or terms is None:
        terms = _build_unary_terms(graph, descriptors, task)
    requires_mask = build_presence_labels(task.frame_labels, len(graph.clip), terms.logits.device) == 1
    return Energy(graph, descriptors, terms, requires_mask, task.settings.loop, task.settings.seed)
