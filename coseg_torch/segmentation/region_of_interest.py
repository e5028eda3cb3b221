"""The part of the frames that is analyzed, from the class scores of the sampled frames."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from coseg_torch.media import Frame
from coseg_torch.media.arrays import get_image_size
from coseg_torch.media.source import Size
from coseg_torch.segmentation.keyframe_masks import KEYFRAME_CONFIG
from coseg_torch.segmentation.mask_ops import Region, select_components


@dataclass(frozen=True)
class RegionOfInterestConfig:
    scale: float = 1.3
    padding: float = 0.15
    """A region's side is that of the objects' path times `scale`, plus this fraction of the frame's."""
    max_area_fraction: float = 0.7
    """A larger region is replaced by the whole frame, whose features are in the index."""
    small_object_patches: int = 6
    min_small_object_count: float = 2.5
    """A frame with more objects of at most `small_object_patches` patches than crops can cover is encoded finer."""


REGION_OF_INTEREST_CONFIG = RegionOfInterestConfig()


def select_regions(score_maps: Sequence[Sequence[np.ndarray]], size: Size) -> list[Region]:
    """Return one region for each span of frames, all of equal size.

    Args:
        score_maps: For each span, the normalized scores [rows, columns] of its sampled frames and categories.
        size: The frames' width and height.
    """
    config, whole, boxes = REGION_OF_INTEREST_CONFIG, Region(0, 0, *size), []
    for maps in score_maps:
        extents = [select_components(m > KEYFRAME_CONFIG.extent_score, m > KEYFRAME_CONFIG.prompt_score) for m in maps]
        path = np.any(extents, 0)
        boxes.append(Region.from_mask(path).rescale_from(get_image_size(path), size) if path.any() else whole)
    region_size = np.max([box.size for box in boxes], 0) * config.scale + np.multiply(size, config.padding)
    regions = [box.resize_within(region_size, size) for box in boxes]
    return regions if regions[0].area < config.max_area_fraction * whole.area else [whole] * len(boxes)


def has_many_small_objects(score_maps: Sequence[np.ndarray]) -> bool:
    """Whether normalized `score_maps`, each [rows, columns], show many objects that cover only a few patches."""
    config, counts = REGION_OF_INTEREST_CONFIG, [0]
    for scores in score_maps:
        statistics = cv2.connectedComponentsWithStats((scores > KEYFRAME_CONFIG.prompt_score).view(np.uint8))[2]
        counts.append(int((statistics[1:, cv2.CC_STAT_AREA] <= config.small_object_patches).sum()))
    return sum(counts) > config.min_small_object_count * len(score_maps)


def crop_frame(frame: Frame, region: Region) -> Frame:
    """Return `frame` with `region` of its pixels as the content box. Equal regions give equal sizes."""
    if region.size == get_image_size(frame.pixels):
        return frame
    corner, size = np.reshape(frame.content_box, (2, 2))
    scale = size / get_image_size(frame.pixels)
    cropped_size = (scale * region.size).round().clip(min=1)
    x, y = (corner + np.minimum((scale * region[:2]).round(), size - cropped_size)).astype(int).tolist()
    content_box = x, y, int(cropped_size[0]), int(cropped_size[1])
    return replace(frame, pixels=np.ascontiguousarray(frame.pixels[region.slices]), content_box=content_box)
