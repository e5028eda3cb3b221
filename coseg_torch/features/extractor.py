"""Feature extraction: frames to `ClipFeatures`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from coseg_torch.errors import InputError
from coseg_torch.features.boundary_saliency import compute_boundary_cues
from coseg_torch.features.clip import ClipFeatures, concatenate_fields, index_fields
from coseg_torch.features.keyframes import compute_keyframe_anchors, compute_keyframe_rate, select_keyframes
from coseg_torch.features.motion import compute_dense_flow, compute_residual_speed, compute_superpixel_flow
from coseg_torch.features.patch_features import FULL_FRAME_BOX, Grid, PatchFeatureMap, compute_patch_grid, encode_boxes
from coseg_torch.features.superpixel_statistics import Superpixels, compute_superpixel_statistics
from coseg_torch.features.superpixels import compute_analysis_size, fast_slic, tensor_slic
from coseg_torch.models.protocols import FlowEstimator, ImageEncoder
from coseg_torch.models.registry import get_encoder_class, load_flow_estimator, load_image_encoder
from coseg_torch.settings import FeatureSettings
from coseg_torch.utils.image_ops import resize_image
from coseg_torch.utils.parallel import parallel_map
from coseg_torch.utils.tensor_ops import run_in_batches, upload_array
from coseg_torch.utils.timing import time_stage


@dataclass(frozen=True)
class FeatureExtractor:
    """A superpixel method, a flow estimator and an image encoder on one device."""

    settings: FeatureSettings
    device: torch.device
    segment_superpixels: Callable[[Tensor], Tensor]
    flow_estimator: FlowEstimator
    image_encoder: ImageEncoder

    def extract_superpixels(self, frames: Sequence[np.ndarray]) -> tuple[Tensor, Superpixels]:
        """Resize frames to the analysis size of the first, and segment them into superpixels.

        Args:
            frames: T RGB images, each uint8 [H, W, 3].

        Returns:
            The resized frames, uint8 [T, h, w, 3] on `device`, and their superpixels.
        """
        size = compute_analysis_size(frames[0].shape[1], frames[0].shape[0], self.settings.superpixel_count)
        resized = parallel_map(lambda frame: resize_image(frame, size), frames)
        images = upload_array(np.stack(list(resized)), self.device)

        def extract_batch(batch: slice) -> tuple[Tensor, ...]:
            superpixels = compute_superpixel_statistics(images[batch], self.segment_superpixels(images[batch]))
            return tuple(getattr(superpixels, field.name) for field in fields(superpixels))

        return images, Superpixels(*run_in_batches(extract_batch, len(images), 200 * size[0] * size[1], self.device))

    def encode_frames(self, frames: Sequence[np.ndarray], grid: Grid | None = None) -> PatchFeatureMap:
        """Compute the patch features of whole frames.

        Args:
            frames: RGB images of one size, each uint8 [H, W, 3].
            grid: By default, about `settings.whole_patches` square patches.
        """
        with time_stage("descriptors"):
            grid = grid or compute_patch_grid(frames[0].shape[1] / frames[0].shape[0], self.settings.whole_patches)
            return encode_boxes(frames, [FULL_FRAME_BOX] * len(frames), grid, self.image_encoder, self.device)

    @torch.inference_mode()
    def __call__(
        self,
        frames: Sequence[np.ndarray],
        shot_ids: list[int],
        feature_maps: Mapping[int, PatchFeatureMap],
        add_keyframes: bool = True,
    ) -> ClipFeatures:
        """Extract the features of a clip.

        Args:
            frames: T RGB images, each uint8 [H, W, 3].
            shot_ids: T integers. Adjacent entries of `frames` with equal ids are consecutive frames of one shot.
            feature_maps: Single-frame maps that are already computed, by index into `frames`. These frames become
                keyframes.
            add_keyframes: Select and encode more keyframes, according to elapsed time and image change, and keep the
                dense flow, along which masks are propagated between them.
        """
        settings, device = self.settings, self.device
        with time_stage("superpixels"):
            images, superpixels = self.extract_superpixels(frames)
        with time_stage("flow"):
            dense_flow = compute_dense_flow(images, self.flow_estimator, shot_ids)
            backward, forward = compute_superpixel_flow(dense_flow, superpixels, shot_ids)
            keyframes = sorted(feature_maps)
            if add_keyframes:
                rate = compute_keyframe_rate(superpixels, backward, settings.key_gap, settings.key_change)
                keyframes = select_keyframes(rate.cpu().numpy(), shot_ids, keyframes)
            anchors = compute_keyframe_anchors(superpixels, backward, forward, keyframes)
            if settings.boundaries:
                residual_speed, boundaries = compute_boundary_cues(images, superpixels, backward, forward)
            else:
                residual_speed, boundaries = compute_residual_speed(superpixels, backward, forward), None
        return ClipFeatures(
            superpixels=superpixels,
            shot_ids=upload_array(np.array(shot_ids), device),
            temporal_neighbors=torch.stack([backward.temporal_neighbor, forward.temporal_neighbor], 2),
            flow=forward.displacement,
            residual_speed=residual_speed,
            keyframe_indices=upload_array(np.array(keyframes), device),
            feature_maps=(self._encode_keyframes(frames, keyframes, feature_maps),),
            anchors=anchors,
            boundaries=boundaries,
            dense_flow=dense_flow if add_keyframes else None,
        )

    def _encode_keyframes(
        self, frames: Sequence[np.ndarray], keyframes: list[int], precomputed: Mapping[int, PatchFeatureMap]
    ) -> PatchFeatureMap:
        """Return one map of all `keyframes`, encoding those that are not in `precomputed` on the same grid."""
        feature_maps = dict(precomputed)
        if missing := [index for index in keyframes if index not in precomputed]:
            grid = next(iter(precomputed.values())).grid if precomputed else None
            encoded = self.encode_frames([frames[index] for index in missing], grid)
            feature_maps |= {index: index_fields(encoded, slice(row, row + 1)) for row, index in enumerate(missing)}
        return concatenate_fields([feature_maps[index] for index in keyframes])


def resolve_feature_settings(settings: FeatureSettings, device: torch.device) -> FeatureSettings:
    """Replace each `auto` by the method for `device`, so that cache keys and `run.json` record what ran.

    Raises:
        InputError: `settings` name an unknown encoder, or fast-slic when it is not installed.
    """
    get_encoder_class(settings.descriptors)
    is_cuda, has_fast_slic = device.type == "cuda", find_spec("fast_slic") is not None
    if settings.superpixels == "fast-slic" and not has_fast_slic:
        raise InputError("--superpixels fast-slic: the fast-slic package is not installed; use --superpixels tensor")
    if settings.superpixels == "auto":
        settings = replace(settings, superpixels="fast-slic" if has_fast_slic and not is_cuda else "tensor")
    if settings.flow == "auto":
        settings = replace(settings, flow="raft" if is_cuda else "dis")
    return settings


@lru_cache(maxsize=1)
def load_feature_extractor(
    settings: FeatureSettings, device: torch.device, weights_directory: Path | None
) -> FeatureExtractor:
    """Return the extractor for `settings`. Its networks load on first use and stay loaded for the next video."""
    settings = resolve_feature_settings(settings, device)
    return FeatureExtractor(
        settings,
        device,
        fast_slic if settings.superpixels == "fast-slic" else tensor_slic,
        load_flow_estimator(settings.flow, device, weights_directory),
        load_image_encoder(settings.descriptors, device, weights_directory),
    )
