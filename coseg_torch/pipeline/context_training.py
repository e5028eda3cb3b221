"""Selection of the frames on which the auto-context classifiers are trained."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from coseg_torch.classification.category_model import CategoryModel
from coseg_torch.pipeline.context import RunContext
from coseg_torch.pipeline.retrieval import retrieve_presence
from coseg_torch.pipeline.video import IndexedVideo
from coseg_torch.pipeline.video_inference import InferenceConfig, PreparedCategory, VideoSegmenter
from coseg_torch.pipeline.windows import Window, decode_window, split_into_windows
from coseg_torch.segmentation.context_cascade import train_cascade
from coseg_torch.segmentation.energy import Energy
from coseg_torch.segmentation.keyframe_supervision import build_supervised_energy
from coseg_torch.utils.iteration import interleave_round_robin

_SEQUENCE_LENGTH = 12
"""Training takes this many consecutive frames from the middle of a window, so that they have temporal context."""
_MAX_WINDOWS = 8


def _get_training_energy(category: PreparedCategory) -> Energy:
    """Return the energy that inference would minimize, which learns from SAM's keyframes if there are any."""
    if category.supervision is None:
        return category.energy
    votes, offsets = category.supervision.warped.compute_votes(), list(range(len(category.offsets)))
    return build_supervised_energy(category.energy, category.supervision.scores, votes, offsets)


@torch.inference_mode()
def train_auto_context(context: RunContext, videos: Sequence[IndexedVideo], config: InferenceConfig) -> CategoryModel:
    """Return `config.model` with an auto-context cascade per category."""
    tasks = []
    for video, index in videos:
        presence = retrieve_presence(context, video, index, config.model, config.category_names, config.all_present)
        segmenter = VideoSegmenter(context, video, index, config, presence)
        windows = split_into_windows(video, index, presence.probability)
        tasks.append([(video, index, segmenter, window) for window in windows])
    energies_by_category: list[list[Energy]] = [[] for _ in config.category_names]
    for video, index, segmenter, window in interleave_round_robin(tasks)[:_MAX_WINDOWS]:
        start = max(0, len(window.positions) - _SEQUENCE_LENGTH) // 2
        sequence = Window(window.positions[start : start + _SEQUENCE_LENGTH], window.output_range)
        frames = decode_window(context, video, index, sequence)
        for category in segmenter.prepare_window(sequence, frames)[1]:
            energies_by_category[category.category_index].append(_get_training_energy(category))
    categories = tuple(
        replace(category, context_layers=train_cascade(energies, context.settings.seed) if energies else ())
        for category, energies in zip(config.model.categories, energies_by_category, strict=True)
    )
    return replace(config.model, categories=categories)
