"""The tensor operations against plain NumPy on one VIDEO. With --truth, also tensor SLIC against fast-slic."""

import timeit
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import torch
import typer
from torch import Tensor

from benchmarks import reference
from benchmarks.common import print_table
from coseg_torch.classification import mil_boost, noisy_or
from coseg_torch.features.clip import ClipFeatures
from coseg_torch.features.extractor import load_feature_extractor
from coseg_torch.features.superpixels import fast_slic, tensor_slic
from coseg_torch.media import find_sources
from coseg_torch.results import boundary_f, jaccard
from coseg_torch.results.files import read_mask
from coseg_torch.segmentation import auto_context
from coseg_torch.segmentation.superpixel_graph import SuperpixelGraph
from coseg_torch.settings import Settings
from coseg_torch.utils.devices import select_device
from coseg_torch.utils.tensor_ops import run_in_batches


def measure_milliseconds(function: Callable[[], object]) -> float:
    """Return the best of five runs, synchronizing with the GPU after each."""

    def run_and_synchronize() -> None:
        function()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    return 1000 * min(timeit.repeat(run_and_synchronize, number=1, repeat=5))


def to_numpy(*tensors: Tensor) -> list[np.ndarray]:
    return [tensor.cpu().numpy() for tensor in tensors]


def compare_with_numpy(clip: ClipFeatures) -> Iterator[tuple[object, ...]]:
    superpixels, settings, device, graph = (
        clip.superpixels,
        Settings().loop,
        clip.shot_ids.device,
        SuperpixelGraph(clip),
    )
    class_weights = [(graph.motion_saliency.flatten() > 0.5).float(), (graph.motion_saliency.flatten() < 0.2).float()]
    members = torch.cat(
        [weights.multinomial(4 * count, True) for weights, count in zip(class_weights, (800, 1600), strict=True)]
    )
    positive, margins = torch.arange(2400, device=device) < 800, torch.randn(13, 2400, 4, device=device)
    features = auto_context.compute_context_features(
        graph.motion_saliency, graph.sampling_structure, graph.temporal_neighbors
    ).T.contiguous()
    problem = (
        features,
        torch.full_like(class_weights[0], noisy_or.NEUTRAL_MARGIN),
        graph.neighbors,
        members.view(-1, 4),
        positive,
    )
    geometry = to_numpy(
        superpixels.labels, superpixels.centroid, auto_context.build_sampling_offsets(*superpixels.labels.shape[1:])
    )
    saliency, temporal = to_numpy(graph.motion_saliency, graph.temporal_neighbors)
    pairs: dict[str, tuple[Callable[[], object], Callable[[], object]]] = {
        "context sampling": (
            lambda: auto_context.compute_context_features(
                graph.motion_saliency, auto_context.build_sampling_structure(superpixels), graph.temporal_neighbors
            ),
            lambda: reference.compute_context_features(
                saliency, reference.build_sampling_structure(*geometry), temporal
            ),
        ),
        "Noisy-OR": (
            partial(noisy_or.compute_log_likelihood, margins, positive),
            partial(reference.compute_log_likelihood, *to_numpy(margins, positive)),
        ),
        "boosting loop": (
            partial(mil_boost.train_booster, *problem, settings.learners),
            partial(reference.train_booster, *to_numpy(*problem), learners=settings.learners),
        ),
    }
    for name, pair in pairs.items():
        tensor_time, numpy_time = map(measure_milliseconds, pair)
        yield name, f"{tensor_time:.2f}", f"{numpy_time:.2f}", f"{numpy_time / tensor_time:.1f}"


def measure_superpixels(
    slic: Callable[[Tensor], Tensor], images: Tensor, truths: list[np.ndarray]
) -> tuple[object, ...]:
    """Return the time per frame, and J and F of the best mask that is a union of superpixels."""
    function = partial(
        run_in_batches, lambda batch: (slic(images[batch]),), len(images), 70 * images[0].numel(), images.device
    )
    scores = []
    for label_map, truth in zip(function()[0].cpu().numpy(), truths, strict=True):
        labels = cv2.resize(label_map, truth.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
        mask = (2 * np.bincount(labels.ravel(), truth.ravel()) > np.bincount(labels.ravel()))[labels]
        scores.append((jaccard(mask, truth), boundary_f(mask, truth)))
    return slic.__name__, f"{measure_milliseconds(function) / len(images):.2f}", *np.mean(scores, 0)


@torch.inference_mode()
def main(video: Path, truth: Path | None = None, device: str = "auto") -> None:
    extractor = load_feature_extractor(Settings.from_preset("paper", flow="dis").features, select_device(device), None)
    frames = list(islice(find_sources(video)[0][0].iter_frames(854 * 480), 112))
    pixels = [frame.pixels for frame in frames]
    print_table(
        ["operation", "tensors, ms", "NumPy, ms", "ratio"], compare_with_numpy(extractor(pixels, [0] * len(pixels), {}))
    )
    if truth is None:
        return
    images, truths = (
        extractor.extract_superpixels(pixels)[0],
        [read_mask(truth / f"{frame.stem}.png") for frame in frames],
    )
    methods: list[Callable[[Tensor], Tensor]] = [tensor_slic, *[fast_slic] * bool(find_spec("fast_slic"))]
    print_table(
        ["superpixels", "ms a frame", "best J", "best F"], (measure_superpixels(m, images, truths) for m in methods)
    )


if __name__ == "__main__":
    main.__doc__ = __doc__
    typer.run(main)
