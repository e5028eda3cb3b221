"""The semantic part of the index: SigLIP embeddings of a few frames and of query texts, computed on demand."""

import zlib
from collections.abc import Sequence
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from coseg_torch.classification.vocabulary import ZeroShotClassifier, load_vocabulary
from coseg_torch.features.patch_features import PatchFeatureMap
from coseg_torch.features.region_embeddings import (
    REGION_CONFIG,
    REGION_EMBEDDINGS_VERSION,
    RegionEmbeddings,
    encode_regions,
    select_novel_frames,
)
from coseg_torch.models.registry import PRETRAINED_WEIGHTS, load_semantic_encoder, load_text_encoder
from coseg_torch.pipeline.context import RunContext
from coseg_torch.pipeline.feature_cache import hash_parts
from coseg_torch.pipeline.video import SAMPLE_BATCH_SIZE, VideoInput
from coseg_torch.pipeline.video_index import VideoIndex
from coseg_torch.utils.timing import time_stage

_KEY_PARTS = REGION_EMBEDDINGS_VERSION, getattr(PRETRAINED_WEIGHTS["siglip2"], "revision", None)


def get_region_embeddings(
    context: RunContext, video: VideoInput, index: VideoIndex, positions: Sequence[int]
) -> list[RegionEmbeddings]:
    """Return the regions of the frames at the ascending `positions` of `index`, from the cache where possible."""
    frame_indices = index.frame_indices[list(positions)].tolist()
    key_parts = "regions", *_KEY_PARTS
    cached = {frame: video.load_frame_value(context, frame, RegionEmbeddings, *key_parts) for frame in frame_indices}
    regions = {frame: value for frame, value in cached.items() if value is not None}
    missing = [frame for frame in cached if frame not in regions]
    for start in range(0, len(missing), SAMPLE_BATCH_SIZE):
        batch = missing[start : start + SAMPLE_BATCH_SIZE]
        feature_maps = video.get_feature_maps(context, index, batch)
        images = [frame.pixels for frame in video.iter_small_frames(context, index, batch)]
        if len(images) < len(batch):
            raise OSError(f"{video.source.path}: frame {batch[-1]} can no longer be read; did the file change?")
        with time_stage("siglip"):
            encoder = load_semantic_encoder(context.device, context.weights_directory)
            encoded = encode_regions(images, feature_maps, encoder)
        for frame, value in zip(batch, encoded, strict=True):
            regions[frame] = video.save_frame_value(context, frame, value, *key_parts)
    return [regions[frame] for frame in frame_indices]


def list_representative_positions(context: RunContext, video: VideoInput, index: VideoIndex) -> list[int]:
    """Return the ascending positions of the sampled frames that cover the content of each shot, one in a calm shot."""
    sampled = index.sampled_positions
    if video.source.is_photo_collection:
        return sampled.tolist()

    def select_positions() -> Tensor:
        selected: list[int] = []
        for _, group in groupby(sampled.tolist(), index.shot_ids.__getitem__):
            shot, references = np.array(list(group)), list[PatchFeatureMap]()
            for chunk in np.array_split(shot, -(-len(shot) // REGION_CONFIG.chunk_size)):
                feature_maps = video.get_feature_maps(context, index, index.frame_indices[chunk].tolist())
                offsets = select_novel_frames(feature_maps, references)
                references = (references + [feature_maps[offset] for offset in offsets])[-REGION_CONFIG.memory_size :]
                selected += chunk[offsets].tolist()
        return torch.tensor(sorted(selected))

    key_parts = "representatives", REGION_EMBEDDINGS_VERSION, zlib.crc32(sampled.tobytes())
    if (positions := video.load_frame_value(context, 0, Tensor, *key_parts)) is None:
        positions = video.save_frame_value(context, 0, select_positions(), *key_parts)
    return positions.tolist()


def build_text_classifier(context: RunContext, text: str) -> ZeroShotClassifier:
    """Build the zero-shot classifier of `text`. Only a new text outside the vocabulary loads the text encoder."""

    def encode_prompt(prompt: str) -> Tensor:
        def run_encoder() -> Tensor:
            with time_stage("siglip"):
                return load_text_encoder(context.device, context.weights_directory)([prompt])[0]

        return context.cache.get_or_compute(
            hash_parts("text", prompt, *_KEY_PARTS), Tensor, run_encoder, context.device
        )

    return load_vocabulary(context.device).build_text_classifier(text, encode_prompt)
