"""The stages of Table 1 in the supplement of Averbuch-Elor et al., over the photos that contain the object.

A SUITE holds cases, each with photos/, template-mask.png (for 00000.jpg) and truth/photos/.
"""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import typer
from torch import Tensor

from benchmarks.common import create_temporary_directory, list_cases, print_table
from coseg_torch import cosegment_photos
from coseg_torch.classification.checkpoint import load_checkpoint
from coseg_torch.classification.frame_labels import FrameLabel
from coseg_torch.features.patch_features import box_to_slices, crop_image
from coseg_torch.media import Frame, find_photos
from coseg_torch.photos.inference import apply_graph_cut, infer_part_logits
from coseg_torch.photos.matching import build_overlap_graph, match_parts
from coseg_torch.photos.parts import PhotoFeatures, compute_crop_box
from coseg_torch.photos.potentials import (
    TargetCategory,
    compute_color_logits,
    compute_cue_logits,
    compute_potentials,
    localize_category,
)
from coseg_torch.photos.seeds import Seed
from coseg_torch.pipeline.context import RunContext
from coseg_torch.pipeline.indexing import index_videos
from coseg_torch.pipeline.photo_features import PhotoCollection
from coseg_torch.pipeline.video import VideoInput
from coseg_torch.results import Score
from coseg_torch.results.files import MODEL_FILE, read_mask
from coseg_torch.segmentation.boundary_refinement import refine_masks
from coseg_torch.segmentation.graph_cut import build_spatial_edges
from coseg_torch.settings import Resources, Settings
from coseg_torch.utils.serialization import move_to_device


def compute_match_votes(template: PhotoFeatures, foreground: Tensor, photo: PhotoFeatures) -> Tensor:
    """Return 1 for each part matched to the template's `foreground` [S], -1 if to its background, and otherwise 0."""
    template_parts, photo_parts = match_parts(template, photo)
    return torch.zeros_like(photo.superpixels.area[0]).index_put_((photo_parts,), foreground[template_parts] * 2.0 - 1)


def iter_stage_logits(
    collection: PhotoCollection, target: TargetCategory, mask: Tensor, positions: list[int]
) -> Iterator[tuple[str, list[PhotoFeatures], list[Tensor]]]:
    """Yield each stage's logits for the photos at `positions`, given the first photo's bool `mask`."""
    seeds = [Seed.fit(exemplar.tokens, exemplar.coverage, 0, is_exact=True) for exemplar in target.category.exemplars]
    features = {position: collection.get_full_features(position) for position in [0, *positions]}
    boxes = {0: compute_crop_box(mask.float())}
    boxes |= {position: localize_category(features[position], target, seeds, ()) for position in positions}
    template, *photos = (
        PhotoFeatures(features[position], box, collection.get_crop_features(position, box))
        for position, box in boxes.items()
    )
    foreground = template.crop_labels([FrameLabel(True, "mask", mask)])[0].to_superpixel_mask(template.superpixels)
    match_logits, cut_logits, potentials = [], [], []
    for photo in photos:
        votes = compute_match_votes(template, foreground, photo)
        match_logits.append(6 * votes - 1)
        logits = 6 * votes + compute_color_logits(photo, (votes > 0).float(), 0) - 0.5
        cut_logits.append(apply_graph_cut(logits, build_spatial_edges(photo.superpixels)))
        potentials.append(compute_potentials(photo, target, seeds, compute_cue_logits(photo, target, seeds)))
    yield "(i) matches alone", photos, match_logits
    yield "(i)+ matches and a cut", photos, cut_logits
    yield "(ii) template to target", photos, infer_part_logits(photos, potentials, {})
    yield "(iii) joint inference", photos, infer_part_logits(photos, potentials, build_overlap_graph(photos))


def rasterize_logits(frame: Frame, photo: PhotoFeatures, logits: Tensor) -> np.ndarray:
    """Return the bool mask of the full photo that its parts' `logits` [S] give without SAM."""
    mask, image = np.zeros(frame.size[::-1], bool), crop_image(frame.pixels, photo.box)
    crop = mask[box_to_slices(photo.box, *frame.size)]
    crop[:] = refine_masks([image], photo.superpixels, logits[None], (crop.shape[1], crop.shape[0]))[0]
    return mask


def iter_stage_scores(case: Path, preset: str, cache_dir: Path, out: Path) -> Iterator[tuple[str, Score]]:
    template = case / "photos/00000.jpg", case / "template-mask.png"
    result = cosegment_photos(case / "photos", template, out=out, preset=preset, cache_dir=cache_dir, progress=False)
    truths = {index: read_mask(case / f"truth/photos/{result[index].stem}.png") for index in range(1, len(result))}
    truths = {index: truth for index, truth in truths.items() if truth.any()}
    context = RunContext.create(Settings.from_preset(preset, True), Resources(cache_dir=cache_dir), out)
    source = find_photos(case / "photos")[0]
    video = VideoInput(source, source.get_fingerprint(), (), 1)
    collection = PhotoCollection(context, video, index_videos(context, lambda _: None, [video])[0][0])
    model = move_to_device(load_checkpoint(out / MODEL_FILE).model, context.device)
    target = TargetCategory.from_model(model, 0, context.settings)
    template_mask = torch.from_numpy(result[0].mask).to(context.device)
    frames = [collection.read_frame(index) for index in truths]
    for name, photos, photo_logits in iter_stage_logits(collection, target, template_mask, list(truths)):
        masks = map(rasterize_logits, frames, photos, photo_logits)
        yield name, Score.compute_mean(list(map(Score.from_masks, masks, truths.values())))
    scores = [Score.from_masks(result[index].mask, truth) for index, truth in truths.items()]
    yield "the whole method", Score.compute_mean(scores)


@torch.inference_mode()
def main(suite: Path, preset: str = "default", cache_dir: Path | None = None) -> None:
    scores = defaultdict(list)
    with create_temporary_directory() as directory:
        for case in list_cases(suite):
            for name, score in iter_stage_scores(case, preset, cache_dir or directory / "cache", directory / case.name):
                scores[name].append(score)
    means = {name: Score.compute_mean(case_scores) for name, case_scores in scores.items()}
    print_table(["stage", "pixel accuracy", "J"], ((name, mean.accuracy, mean.j) for name, mean in means.items()))


if __name__ == "__main__":
    main.__doc__ = __doc__
    typer.run(main)
