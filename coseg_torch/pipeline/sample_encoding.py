"""Encoding and storage of the patch features of whole frames. A result never depends on the batch or the cache."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from coseg_torch.features.feature_compression import CompressedFeatureMap, compress_feature_map, decompress_feature_map
from coseg_torch.features.patch_features import PatchFeatureMap
from coseg_torch.pipeline.context import RunContext
from coseg_torch.utils.parallel import parallel_map
from coseg_torch.utils.serialization import move_to_device

StoredFeatures = CompressedFeatureMap | PatchFeatureMap
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class SampleEntry:
    """Where and how one frame's features are stored."""

    file_key: str
    key: str
    quantization_step: float
    """See `compress_feature_map`. 0 stores the tokens exactly."""
    max_file_bytes: float = math.inf
    """See `FeatureCache.save`."""


def load_sample(context: RunContext, entry: SampleEntry) -> StoredFeatures | None:
    if entry.quantization_step:
        return context.cache.load(entry.key, CompressedFeatureMap, _CPU, entry.file_key)
    return context.cache.load(entry.key, PatchFeatureMap, _CPU, entry.file_key)


def restore_sample(context: RunContext, stored: StoredFeatures) -> PatchFeatureMap:
    """Return a one-frame feature map on `context.device`. Call it within `parallel_map`, on a single thread."""
    feature_map = decompress_feature_map(stored) if isinstance(stored, CompressedFeatureMap) else stored
    return move_to_device(feature_map, context.device)


def encode_samples(
    context: RunContext, samples: Iterable[tuple[SampleEntry, np.ndarray]]
) -> Iterator[tuple[SampleEntry, StoredFeatures]]:
    """Encode and store images of any videos, lazily and in order. The encoder batches the threads' requests.

    Args:
        samples: Each with an RGB image, uint8 [H, W, 3].
    """
    extractor = context.extractor

    @torch.inference_mode()
    def encode_sample(sample: tuple[SampleEntry, np.ndarray]) -> tuple[SampleEntry, StoredFeatures]:
        entry, image = sample
        exact = move_to_device(extractor.encode_frames([image]), _CPU)
        features = compress_feature_map(exact, entry.quantization_step) if entry.quantization_step else exact
        return entry, context.cache.save(entry.key, features, entry.file_key, entry.max_file_bytes)

    return parallel_map(encode_sample, samples)
