"""A source with its labels, and cached access to its frames and features."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TypeVar

import numpy as np

from coseg_torch.annotations import Label
from coseg_torch.features.clip import ClipFeatures
from coseg_torch.features.patch_features import PatchFeatureMap
from coseg_torch.media import Frame, Source
from coseg_torch.media.source import Box
from coseg_torch.models.registry import is_pretrained_encoder
from coseg_torch.pipeline.context import RunContext
from coseg_torch.pipeline.feature_cache import hash_parts, make_cache_key
from coseg_torch.pipeline.fingerprints import SourceFingerprint, get_source_fingerprint
from coseg_torch.pipeline.forward_decoding import decode_frames
from coseg_torch.pipeline.sample_encoding import SampleEntry, encode_samples, load_sample, restore_sample
from coseg_torch.pipeline.video_index import VideoIndex
from coseg_torch.utils.parallel import parallel_map
from coseg_torch.utils.timing import time_stage

Value = TypeVar("Value")
MIN_QUANTIZATION_STEP = 2.5
"""See `compress_feature_map`. It applies to frames that are not samples, and wherever samples are sparse."""
SAMPLE_BATCH_SIZE = 32
"""The number of sampled frames that are scored at once."""
_MAX_INDEX_BYTES_PER_SECOND = 45_000
"""It leaves a fifth of 200 MB an hour for values that are added later."""
_PIXELS_PER_PATCH = 300
"""Sampled frames are decoded at slightly more than the 14×14 pixels that a patch covers."""
_MIN_SAMPLE_PIXELS = 256 * 144
"""The resolution that shot detection needs."""


def get_sample_pixels(context: RunContext) -> int:
    """Return the area in pixels at which frames are decoded for indexing."""
    return max(_MIN_SAMPLE_PIXELS, _PIXELS_PER_PATCH * context.settings.features.whole_patches)


@dataclass(frozen=True)
class VideoInput:
    """A video or a photo collection. Each photo is a shot of one frame."""

    source: Source
    fingerprint: str
    labels: Sequence[Label]
    frame_stride: int
    """The value of `--every`."""
    stored_fingerprint: SourceFingerprint | None = None
    """The frame count that goes with `fingerprint`, and how to remember both."""

    @cached_property
    def extra_frames(self) -> frozenset[int]:
        """The labeled frames that `frame_stride` would skip. An absent label on a range adds none."""
        labels = [label for label in self.labels if self.frame_stride > 1 and (label.present or len(label.frames) == 1)]
        return frozenset(frame for label in labels for frame in label.frames if frame % self.frame_stride)

    @cached_property
    def source_frame_count(self) -> int:
        return self.stored_fingerprint.frame_count if self.stored_fingerprint else self.source.count_frames()

    @property
    def analyzed_count(self) -> int:
        return math.ceil(self.source_frame_count / self.frame_stride) + len(self.extra_frames)

    def select_analyzed_rows(self, index: VideoIndex) -> VideoIndex:
        frame_indices = index.frame_indices
        return index.select_rows(
            (frame_indices % self.frame_stride == 0) | np.isin(frame_indices, [*self.extra_frames])
        )

    def get_source_id(self, frame_index: int) -> int:
        """Return a 56-bit content hash: one for all frames of a video, and one per photo. It is equal in every run."""
        photos = self.source.get_photo_fingerprints()
        return int((hashlib.sha256(photos[frame_index].encode()).hexdigest() if photos else self.fingerprint)[:14], 16)

    def get_content_box(self, index: VideoIndex, position: int) -> Box:
        """Return the analyzed part of the frame at `position`, as (x, y, width, height) in that frame's pixels."""
        return tuple(index.content_boxes[index.shot_ids[position]].tolist())

    def get_file_key(self, context: RunContext) -> str:
        """Return the name of the cache file that holds this source's index."""
        return hash_parts(self.fingerprint, context.index_identity)

    def _locate_frame_value(self, context: RunContext, frame_index: int, *key_parts: object) -> tuple[str, str]:
        """Return a file key and a record key. A photo has a file of its own, which every collection shares."""
        if self.source.is_photo_collection:
            fingerprint = self.source.get_photo_fingerprints()[frame_index]
            return hash_parts("photo", fingerprint, context.index_identity), repr(key_parts)
        return self.get_file_key(context), repr((int(frame_index), *key_parts))

    def load_frame_value(
        self, context: RunContext, frame_index: int, value_type: type[Value], *key_parts: object
    ) -> Value | None:
        """Return what `save_frame_value` stored, on `context.device`, or None if it is missing or damaged."""
        file_key, key = self._locate_frame_value(context, frame_index, *key_parts)
        return context.cache.load(key, value_type, context.device, file_key)

    def save_frame_value(self, context: RunContext, frame_index: int, value: Value, *key_parts: object) -> Value:
        """Add a value computed from one frame to the index, if the cache has capacity.

        Args:
            value: A tensor, or a dataclass of tensors.
            key_parts: Everything besides the frame and its patch features that determines `value`. The entry outlives
                upgrades, so they must include a version and the identity of any weights.

        Returns:
            `value` as a load returns it, with float32 rounded to half precision.
        """
        file_key, key = self._locate_frame_value(context, frame_index, *key_parts)
        return context.cache.save(key, value, file_key)

    def get_frame_key(self, context: RunContext, kind: str, frame_index: int, *parts: object) -> str:
        """Return the key of a value that is computed from one frame and is valid for this source code only."""
        return make_cache_key(self._locate_frame_value(context, frame_index, kind, *parts), context.feature_identity)

    def get_sample_entry(self, context: RunContext, frame_index: int, quantization_step: float) -> SampleEntry:
        """Photos are few and handcrafted descriptors are sparse, so both are stored exactly."""
        is_lossy = is_pretrained_encoder(context.settings.features.descriptors) and not self.source.is_photo_collection
        return SampleEntry(*self._locate_frame_value(context, frame_index, "patches"), quantization_step * is_lossy)

    def iter_small_frames(
        self, context: RunContext, index: VideoIndex, frame_indices: Sequence[int]
    ) -> Iterator[Frame]:
        """Decode the content box of some frames, in ascending order, at the resolution used for indexing."""
        return decode_frames(self.source, get_sample_pixels(context), frame_indices, index.find_content_box)

    def iter_frames(self, context: RunContext, index: VideoIndex, frame_indices: Sequence[int]) -> Iterator[Frame]:
        """Decode the content box of some frames, in ascending order, at the working resolution."""
        max_pixels = context.settings.features.working_pixels
        return decode_frames(self.source, max_pixels, frame_indices, index.find_content_box)

    def get_feature_maps(
        self, context: RunContext, index: VideoIndex, frame_indices: Sequence[int]
    ) -> list[PatchFeatureMap]:
        """Return a one-frame feature map for each of the ascending `frame_indices`, which need not be samples.

        Frames that the index lacks are encoded. Unless they are samples or labeled, they are added to it only as
        long as it stays below `_MAX_INDEX_BYTES_PER_SECOND`.
        """
        labeled = {label.frames.start for label in self.labels if len(label.frames) == 1}
        entries, max_file_bytes = {}, _MAX_INDEX_BYTES_PER_SECOND * index.get_duration()
        for frame_index, step in zip(map(int, frame_indices), index.get_quantization_steps(frame_indices), strict=True):
            entry = self.get_sample_entry(context, frame_index, step or MIN_QUANTIZATION_STEP)
            is_optional = not step and frame_index not in labeled
            entries[frame_index] = replace(entry, max_file_bytes=max_file_bytes) if is_optional else entry
        with time_stage("cache"):
            stored = dict(zip(entries, parallel_map(partial(load_sample, context), entries.values()), strict=True))
        if missing := [frame_index for frame_index in entries if stored[frame_index] is None]:
            with time_stage("descriptors"):
                samples = ((entries[f.index], f.pixels) for f in self.iter_small_frames(context, index, missing))
                encoded = dict(encode_samples(context, samples))
            if any(entries[frame_index] not in encoded for frame_index in missing):
                raise OSError(f"{self.source.path}: indexed frames can no longer be read; did the file change?")
            stored |= {frame_index: encoded[entries[frame_index]] for frame_index in missing}
        with time_stage("cache"):
            return list(parallel_map(partial(restore_sample, context), filter(None, map(stored.get, frame_indices))))

    def get_clip_features(
        self,
        context: RunContext,
        index: VideoIndex,
        positions: Sequence[int],
        frames: Iterable[Frame],
        keyframe_position: int,
    ) -> ClipFeatures:
        """Return the features of consecutive `frames` of one shot, at `positions` of `index`, with one keyframe."""
        (feature_map,) = self.get_feature_maps(context, index, [int(index.frame_indices[keyframe_position])])
        feature_maps, images = {positions.index(keyframe_position): feature_map}, [frame.pixels for frame in frames]
        return context.extractor(images, [0] * len(positions), feature_maps, add_keyframes=False)


def create_video_inputs(
    context: RunContext, sources: Sequence[Source], labels: Sequence[Label], frame_stride: int
) -> list[VideoInput]:
    """Fingerprint `sources` in parallel and attach to each its `labels`. Nothing is written."""
    labels_by_video: dict[str, list[Label]] = {}
    for label in labels:
        labels_by_video.setdefault(label.video, []).append(label)
    fingerprints = parallel_map(partial(get_source_fingerprint, context.cache), sources)
    return [
        VideoInput(source, fingerprint.digest, labels_by_video.get(source.name, ()), frame_stride, fingerprint)
        for source, fingerprint in zip(sources, fingerprints, strict=True)
    ]


IndexedVideo = tuple[VideoInput, VideoIndex]
