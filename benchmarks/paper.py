"""Oracle analysis of `--preset paper`, and ablations of auto-context and Spatial-MILBoost: Sec. 3.1 and Table 8.

Each SUITE is a directory of cases that hold videos/NAME.mp4 and truth/NAME/00000.png. Of each video, the middle frames
that show the object are used, and a case's videos train a cascade together. No category model is trained and there
are no crops. J is measured on superpixels, before boundary refinement. The paper is that of Wang et al.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import cv2
import numpy as np
import torch
import typer
from torch import Tensor

from benchmarks.common import list_cases, print_table
from coseg_torch.features.clip import ClipFeatures
from coseg_torch.features.extractor import load_feature_extractor
from coseg_torch.features.patch_features import SuperpixelDescriptors
from coseg_torch.features.shot_detection import find_cuts
from coseg_torch.features.superpixel_statistics import sum_per_superpixel
from coseg_torch.media import find_sources
from coseg_torch.results.files import read_mask
from coseg_torch.segmentation.context_cascade import train_cascade
from coseg_torch.segmentation.energy import Energy
from coseg_torch.segmentation.superpixel_graph import SuperpixelGraph
from coseg_torch.segmentation.unary_terms import (
    BOUNDARY_TERMS_CONFIG,
    UnaryTerms,
    build_boundary_terms,
    build_saliency_terms,
)
from coseg_torch.settings import LoopSettings, Settings

PAPER = Settings.from_preset("paper")
LEARNERS = {
    "no context": replace(PAPER.loop, context=False),
    "MILBoost": replace(PAPER.loop, spatial_learners=False),
    "Spatial-MILBoost": PAPER.loop,
}


@dataclass(frozen=True)
class AnnotatedClip:
    clip: ClipFeatures
    truth: Tensor
    """[T, S]: the foreground fraction of each superpixel."""

    def compute_j(self, mask: Tensor) -> float:
        intersection, area = mask * self.truth, self.clip.superpixels.area
        union = mask + self.truth - intersection
        return float(((intersection * area).sum(1) / (union * area).sum(1).clamp(min=1)).mean())


def load_annotated_clip(video: Path, truth: Path, length: int) -> AnnotatedClip | None:
    masks = {int(file.stem): mask for file in sorted(truth.glob("*.png")) if (mask := read_mask(file)).any()}
    frame_indices = list(masks)[max(0, len(masks) - length) // 2 :][:length]
    if not frame_indices:
        return None
    source = find_sources(video)[0][0]
    frames = [frame.pixels for frame in source.iter_frames(PAPER.features.working_pixels, frame_indices)]
    follows_gap = np.diff(frame_indices, prepend=frame_indices[0] - 1) != 1
    breaks = follows_gap | np.isin(range(len(frames)), find_cuts(frames))
    clip = load_feature_extractor(PAPER.features, torch.device("cpu"), None)(frames, breaks.cumsum().tolist(), {})
    size = clip.superpixels.labels.shape[:0:-1]
    resized_masks = [
        cv2.resize((masks[n] > 0).astype(np.float32), size, interpolation=cv2.INTER_AREA) for n in frame_indices
    ]
    covered = sum_per_superpixel(clip.superpixels.labels, torch.from_numpy(np.stack(resized_masks))[..., None])[..., 0]
    return AnnotatedClip(clip, covered / clip.superpixels.area.clamp(min=1))


def build_energy(clip: ClipFeatures, settings: LoopSettings, unary_terms: UnaryTerms | None = None) -> Energy:
    graph, descriptors = SuperpixelGraph(clip), SuperpixelDescriptors(clip.feature_maps, clip.anchors)
    unary_terms = unary_terms or build_saliency_terms(graph, descriptors, None, False, {}, PAPER.seed)
    return Energy(graph, descriptors, unary_terms, torch.ones(len(clip), dtype=torch.bool), settings, PAPER.seed)


def iter_oracle_masks(sample: AnnotatedClip, energy: Energy) -> Iterator[tuple[str, Tensor]]:
    """Yield the first round's masks, with each stage replaced by ground truth in turn."""
    clip, truth, foreground, boundaries = sample.clip, sample.truth, sample.truth > 0.5, sample.clip.boundaries
    assert boundaries

    def run_first_round(clip: ClipFeatures, unary_terms: UnaryTerms | None = None) -> Tensor:
        return build_energy(clip, energy.settings, unary_terms).run_round(None).mask

    yield "saliency, thresholded", energy.unary_terms.normalized_scores > BOUNDARY_TERMS_CONFIG.neutral_saliency
    yield "first round", energy.run_round(None).mask
    yield "first round, without boundaries", run_first_round(replace(clip, boundaries=None))
    yield "true color boundaries", run_first_round(replace(clip, boundaries=replace(boundaries, color_distance=truth)))
    true_motion = replace(boundaries, motion_saliency=truth, motion_enclosure=truth)
    yield "true motion", run_first_round(replace(clip, boundaries=true_motion))
    true_samples = replace(energy.unary_terms, foreground=foreground, background=~foreground)
    yield "true appearance samples", run_first_round(clip, true_samples)
    true_saliency = build_boundary_terms(boundaries, truth, torch.full_like(truth, 0.5), 0.0)
    yield "true saliency", run_first_round(clip, true_saliency)
    yield "true superpixels", foreground


def measure_case(samples: Sequence[AnnotatedClip], with_stages: bool) -> dict[str, float]:
    """Return a case's mean J under each condition."""
    energies, scores = [build_energy(sample.clip, PAPER.loop) for sample in samples], dict[str, list[float]]()
    for sample, energy in zip(samples, energies, strict=True):
        for name, mask in iter_oracle_masks(sample, energy) if with_stages else ():
            scores.setdefault(name, []).append(sample.compute_j(mask))
    for name, settings in LEARNERS.items():
        for energy in energies:
            energy.settings = settings
        layers = train_cascade(energies, PAPER.seed) if settings.context else ()
        for sample, energy in zip(samples, energies, strict=True):
            for round_number, result in enumerate(energy.run_rounds(layers), 1):
                scores.setdefault(f"round {round_number}, {name}", []).append(sample.compute_j(result.mask))
    return {name: fmean(values) for name, values in scores.items()}


@torch.inference_mode()
def main(suites: list[Path], frames: int = 16, stages: bool = True) -> None:
    columns = []
    for suite in suites:
        measured = []
        for case in list_cases(suite):
            samples = (
                load_annotated_clip(video, case / "truth" / video.stem, frames)
                for video in sorted(case.glob("videos/*"))
            )
            measured.append(measure_case([sample for sample in samples if sample], stages))
        columns.append({name: fmean(case[name] for case in measured) for name in measured[0]})
    print_table(
        ["J", *(suite.name for suite in suites)], ([name, *(column[name] for column in columns)] for name in columns[0])
    )


if __name__ == "__main__":
    main.__doc__ = __doc__
    typer.run(main)
