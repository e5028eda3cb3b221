"""One frame's mask from its clicks and boxes without any network: a classifier trained on that frame, and Eq. 1."""

from collections.abc import Sequence

import numpy as np

from coseg_torch.annotations import Label
from coseg_torch.classification.category_model import CategoryModel
from coseg_torch.classification.pseudo_labels import LabeledFrame, compute_pseudo_labels
from coseg_torch.classification.training import PatchTargets, UnlabeledFrames, train_category
from coseg_torch.classification.whitening import FeatureWhitener
from coseg_torch.features.patch_features import PatchFeatureMap
from coseg_torch.media import Frame
from coseg_torch.media.arrays import get_image_size
from coseg_torch.pipeline.context import RunContext
from coseg_torch.pipeline.window_features import encode_requested_crops
from coseg_torch.segmentation.clip_segmentation import segment_without_keyframes
from coseg_torch.segmentation.initial_maps import CategoryTask, build_energy, plan_category
from coseg_torch.segmentation.label_constraints import get_prompt_slices, rasterize_label
from coseg_torch.segmentation.mask_ops import select_components
from coseg_torch.segmentation.prompt_masks import PromptedObjects


def segment_labels_by_graph_cut(
    context: RunContext, frame: Frame, feature_map: PatchFeatureMap, labels: Sequence[Label], current: np.ndarray
) -> PromptedObjects:
    """Return what `labels` decide in `frame.pixels`. A negative one removes its component of the bool `current`."""
    settings, size = context.settings, get_image_size(frame.pixels)
    mask, markers = np.zeros(size[::-1], bool), np.zeros(size[::-1], bool)
    if any(label.present for label in labels):
        frame_labels = [rasterize_label(label, frame.content_box, context.device) for label in labels]
        examples = [LabeledFrame(feature_map, label, 0) for label in frame_labels]
        whitener = FeatureWhitener.fit(feature_map.get_descriptors())
        targets = list(map(PatchTargets.from_pseudo_label, examples, compute_pseudo_labels(examples, whitener).weights))
        unlabeled = [UnlabeledFrames(feature_map, 0)]
        model = CategoryModel((train_category(targets, unlabeled, whitener, False, settings.loop, settings.seed),))
        clip = context.extractor([frame.pixels], [0], {0: feature_map})
        plan = plan_category(clip, CategoryTask(model, 0, {0: frame_labels}, False, settings))
        energy = build_energy(plan, encode_requested_crops(context, [frame.pixels], plan.crop_request))
        (mask,) = segment_without_keyframes(energy, (), [frame.pixels], size).masks
    for label in labels:
        if not label.present and label.mask is None:
            markers[get_prompt_slices(label, frame.content_box, size)] = True
    return PromptedObjects(mask.astype(np.int32), select_components(current, markers) & ~mask)
