"""The features of one window of a video, computed only in the region where its objects are."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from coseg_torch.classification.category_model import CategoryModel
from coseg_torch.features.clip import ClipFeatures, index_fields
from coseg_torch.features.crops import plan_crops
from coseg_torch.features.patch_features import PatchFeatureMap, SuperpixelDescriptors, encode_boxes
from coseg_torch.media import Frame
from coseg_torch.media.arrays import get_image_size
from coseg_torch.pipeline.context import RunContext
from coseg_torch.pipeline.corrections import VideoCorrections
from coseg_torch.segmentation.initial_maps import CropRequest
from coseg_torch.segmentation.keyframe_masks import normalize_patch_scores
from coseg_torch.segmentation.label_transfer import LabeledPatches, correct_scores, transfer_labels
from coseg_torch.segmentation.mask_ops import Region, resize_mask
from coseg_torch.segmentation.region_of_interest import crop_frame, has_many_small_objects, select_regions
from coseg_torch.utils.tensor_ops import upload_array
from coseg_torch.utils.timing import time_stage

_MIN_SUPERPIXEL_FRACTION = 0.6
"""A region has its area's share of a frame's superpixels, but at least this, so that a small object gets finer ones."""
_SMALL_OBJECT_PATCH_FACTOR = 3
"""Frames with many small objects get this many times the patches."""


@dataclass(frozen=True)
class WindowFeatures:
    """T frames, each cropped to its region of interest."""

    frames: list[Frame]
    regions: list[Region]
    """In pixels of the frames before cropping, whose size is `source_size`."""
    source_size: tuple[int, int]
    clip: ClipFeatures


def _iter_score_maps(
    model: CategoryModel, corrections: Mapping[int, VideoCorrections], frame: Frame, feature_map: PatchFeatureMap
) -> Iterator[np.ndarray]:
    """Yield a frame's normalized scores [rows, columns] for each category in `corrections`, before and after them."""
    scores = normalize_patch_scores(model.compute_class_scores(feature_map.get_descriptors()))
    for category_index, category_corrections in corrections.items():
        yield scores[category_index].view(feature_map.grid).cpu().numpy()
        if memory := category_corrections.get_memory(frame.index):
            values = transfer_labels(LabeledPatches.from_feature_map(feature_map), memory).values
            yield correct_scores(scores[category_index], values).view(feature_map.grid).cpu().numpy()
        if objects := category_corrections.segment_frame(frame):  # however small they are
            yield np.ceil(resize_mask(objects.object_ids > 0, feature_map.grid[::-1]))


def _locate_objects(
    context: RunContext,
    frames: Sequence[Frame],
    span_ids: np.ndarray,
    feature_maps: dict[int, PatchFeatureMap],
    model: CategoryModel,
    corrections: Sequence[Mapping[int, VideoCorrections]],
) -> tuple[list[Region], bool]:
    """Return each span's region, and whether the frames hold many small objects. May add to `feature_maps`."""
    size, spans = get_image_size(frames[0].pixels), [np.flatnonzero(span_ids == s) for s in range(span_ids[-1] + 1)]

    def score_spans() -> list[list[np.ndarray]]:
        offsets = ([t for t in span.tolist() if t in feature_maps] for span in spans)
        return [
            [m for t in span for m in _iter_score_maps(model, corrections[t], frames[t], feature_maps[t])]
            for span in offsets
        ]

    score_maps = score_spans()
    ends = sorted({int(span[end]) for span in spans for end in (0, -1)} - set(feature_maps))
    # An object can move far between a span's outermost sampled frame and its end.
    if ends and (not all(score_maps) or select_regions(score_maps, size)[0].size != size):
        grid = next((feature_map.grid for feature_map in feature_maps.values()), None)
        encoded = context.extractor.encode_frames([frames[t].pixels for t in ends], grid)
        feature_maps |= {t: index_fields(encoded, slice(row, row + 1)) for row, t in enumerate(ends)}
        score_maps = score_spans()
    return select_regions(score_maps, size), has_many_small_objects([m for maps in score_maps for m in maps])


def extract_window_features(
    context: RunContext,
    frames: Sequence[Frame],
    span_ids: np.ndarray,
    indexed_maps: Mapping[int, PatchFeatureMap],
    model: CategoryModel,
    corrections: Sequence[Mapping[int, VideoCorrections]],
    can_crop: bool,
) -> WindowFeatures:
    """Extract the features of T `frames` of one size.

    Args:
        span_ids: From `number_spans`.
        indexed_maps: The whole-frame features that are already known, by offset; at least those of prompted frames.
        corrections: For each frame, those of the categories that are present in it, by index in `model`.
        can_crop: False keeps the whole frames.
    """
    extractor, settings, feature_maps = context.extractor, context.settings.features, dict(indexed_maps)
    size = get_image_size(frames[0].pixels)
    prompted = [t for t in feature_maps if any(frames[t].index in c.frame_indices for c in corrections[t].values())]
    regions = [Region(0, 0, *size)] * len(frames)
    if context.settings.uses_sam:
        span_regions, is_crowded = _locate_objects(context, frames, span_ids, feature_maps, model, corrections)
        regions = [span_regions[span_id] for span_id in span_ids] if can_crop else regions
        area_fraction, patch_count = regions[0].area / (size[0] * size[1]), settings.whole_patches
        if is_crowded or area_fraction < 1:
            patch_count = round(_SMALL_OBJECT_PATCH_FACTOR * patch_count * area_fraction) if is_crowded else 0
            feature_maps, patch_count = {}, max(patch_count, settings.closeup_patches)
        superpixel_count = round(settings.superpixel_count * max(area_fraction, _MIN_SUPERPIXEL_FRACTION))
        extractor = replace(
            extractor, settings=replace(settings, superpixel_count=superpixel_count, whole_patches=patch_count)
        )
    cropped = list(map(crop_frame, frames, regions))
    feature_maps |= {t: extractor.encode_frames([cropped[t].pixels]) for t in prompted if t not in feature_maps}
    return WindowFeatures(
        cropped, regions, size, extractor([f.pixels for f in cropped], span_ids.tolist(), feature_maps)
    )


def encode_requested_crops(
    context: RunContext, images: Sequence[np.ndarray], request: CropRequest
) -> list[PatchFeatureMap]:
    """Encode the crops that `request` asks for in the K keyframes `images`. A keyframe without one has an empty box."""
    (width, height), feature_maps = get_image_size(images[0]), []
    for plan in plan_crops(request.centers, request.weights, width / height, context.settings.features.closeup_patches):
        with time_stage("descriptors"):
            sources, encoder = [images[row] for row in plan.boxes], context.extractor.image_encoder
            encoded = encode_boxes(sources, list(plan.boxes.values()), plan.grid, encoder, context.device)
        rows = upload_array(np.array(list(plan.boxes)), context.device)
        tensors = encoded.tokens, encoded.objectness, encoded.box
        feature_maps.append(
            PatchFeatureMap(*(t.new_zeros(len(images), *t.shape[1:]).index_copy_(0, rows, t) for t in tensors))
        )
    return feature_maps


def transfer_window_labels(features: WindowFeatures, corrections: VideoCorrections) -> Tensor | None:
    """Return a category's transferred labels on the window's superpixels, float32 [T, S, 2], or None without any."""
    feature_map, values, has_labels = features.clip.feature_maps[0], [], False
    for row, offset in enumerate(features.clip.keyframe_indices.tolist()):
        box = feature_map.box.new_tensor(features.regions[offset]) / feature_map.box.new_tensor(
            features.source_size * 2
        )
        patches = LabeledPatches.from_feature_map(
            replace(index_fields(feature_map, slice(row, row + 1)), box=box[None])
        )
        if memory := corrections.get_memory(features.frames[offset].index):
            patches, has_labels = transfer_labels(patches, memory), True
        values.append(patches.values)
    if not has_labels:
        return None
    return SuperpixelDescriptors([feature_map], features.clip.anchors).interpolate_patches(torch.cat(values))
