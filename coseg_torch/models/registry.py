"""The available networks by name, the location of their weights, and their loaders.

To add an image encoder, implement `ImageEncoder` in a new module and list the class in `IMAGE_ENCODERS`.
"""

import shutil
from collections.abc import Callable
from functools import cache, lru_cache, wraps
from pathlib import Path
from threading import Lock
from typing import Any, TypeVar

import torch

from coseg_torch.errors import CosegError, InputError
from coseg_torch.models.color_encoder import ColorEncoder
from coseg_torch.models.dinov2 import Dinov2Encoder
from coseg_torch.models.flow import DisFlowEstimator, RaftFlowEstimator
from coseg_torch.models.protocols import FlowEstimator, ImageEncoder, MaskPredictor, SemanticImageEncoder, TextEncoder
from coseg_torch.models.sam2 import Sam2MaskPredictor
from coseg_torch.models.siglip2 import Siglip2ImageEncoder, Siglip2TextEncoder
from coseg_torch.models.texture_encoder import TextureEncoder
from coseg_torch.models.weights import HubWeights, TorchvisionWeights

Network = TypeVar("Network")
Loader = Callable[[torch.device, Path | None], Network]

IMAGE_ENCODERS: dict[str, Any] = {
    "dinov2": Dinov2Encoder,
    "texture": TextureEncoder,
    "colour": ColorEncoder,
}
"""`ImageEncoder` classes by `FeatureSettings.descriptors`.

A pretrained encoder declares the class attribute `weights`, and is constructed from the directory of those files and
a device. Any other is constructed without arguments.
"""

_PAPER_FALLBACK_ADVICE = "--preset paper, which needs no weights"
_RAFT_FALLBACK_ADVICE = "--flow dis, which does without RAFT"
PRETRAINED_WEIGHTS: dict[str, HubWeights | TorchvisionWeights] = {
    **{name: encoder.weights for name, encoder in IMAGE_ENCODERS.items() if hasattr(encoder, "weights")},
    "sam2": HubWeights(
        "facebook/sam2.1-hiera-tiny",
        "de431c4043854a71d8101e17995dfe596bf101a5",
        ("config.json", "model.safetensors"),
        _PAPER_FALLBACK_ADVICE,
    ),
    "siglip2": HubWeights(
        "google/siglip2-base-patch16-224",
        "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
        ("tokenizer.json", "model.safetensors"),
        f"frame labels and {_PAPER_FALLBACK_ADVICE}",
    ),
    "raft": TorchvisionWeights("raft_small", "C_T_V2", _RAFT_FALLBACK_ADVICE),
    "raft-large": TorchvisionWeights("raft_large", "C_T_SKHT_V2", _RAFT_FALLBACK_ADVICE),
}
"""By model name, which is also the name of the model's subdirectory in a weights directory."""


def get_encoder_class(name: str) -> Any:
    """Return `IMAGE_ENCODERS[name]`, or raise an `InputError` that lists the valid names."""
    if not isinstance(name, str) or name not in IMAGE_ENCODERS:
        raise InputError(f"descriptors must be one of {', '.join(IMAGE_ENCODERS)}, not {name!r}")
    return IMAGE_ENCODERS[name]


def is_pretrained_encoder(name: str) -> bool:
    """Whether the image encoder `name` is a pretrained network, whose descriptors are semantic, or is handcrafted."""
    return hasattr(get_encoder_class(name), "weights")


def locate_weights(name: str, weights_directory: Path | None) -> Path:
    """Return the directory that holds one model's files.

    Args:
        name: A key of `PRETRAINED_WEIGHTS`.
        weights_directory: A directory that `download_weights` filled. With None, the files come from the user's
            cache, and are downloaded on first use.

    Raises:
        InputError: A file is missing from `weights_directory`.
        CosegError: The download failed.
    """
    weights = PRETRAINED_WEIGHTS[name]
    advice = (
        "fill a directory with `coseg download --weights DIR` on a connected machine and pass --weights DIR, "
        f"or use {weights.fallback_advice}"
    )
    if weights_directory is not None:
        for file in weights.files:
            if not (weights_directory / name / file).is_file():
                raise InputError(f"{weights_directory / name / file} is missing; {advice}")
        return weights_directory / name
    try:
        return weights.fetch_files()
    except Exception as error:  # the download clients share no exception base class
        cause = str(error).partition("\n")[0]
        raise CosegError(f"cannot fetch the {name} weights ({cause}); {advice}") from error


def download_weights(name: str, weights_directory: Path | None) -> Path:
    """Download model `name` to the user's cache, copy it to `weights_directory` if given, and return its directory."""
    cache_directory = locate_weights(name, None)
    if weights_directory is None:
        return cache_directory
    destination = weights_directory / name
    destination.mkdir(parents=True, exist_ok=True)
    for file in PRETRAINED_WEIGHTS[name].files:
        Path(shutil.copyfile(cache_directory / file, destination / f"{file}.partial")).replace(destination / file)
    return destination


class _LazyModel:
    """A proxy that loads its network on the first call, so that a run served from the feature cache loads none."""

    def __init__(self, load: Callable[[], Any], patch_size: int = 0) -> None:
        self._load, self._load_lock, self.patch_size = cache(load), Lock(), patch_size

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._load_lock:
            network = self._load()
        return network(*args, **kwargs)


def load_image_encoder(name: str, device: torch.device, weights_directory: Path | None) -> ImageEncoder:
    """Return the encoder `name`, a key of `IMAGE_ENCODERS`. Its weights are loaded on its first call."""
    encoder_class = get_encoder_class(name)
    if not is_pretrained_encoder(name):
        return encoder_class()
    return _LazyModel(lambda: encoder_class(locate_weights(name, weights_directory), device), encoder_class.patch_size)


def load_flow_estimator(name: str, device: torch.device, weights_directory: Path | None) -> FlowEstimator:
    """Return the estimator `name`: `dis`, `raft` or `raft-large`. Its weights are loaded on its first call."""
    if name == "dis":
        return DisFlowEstimator()
    return _LazyModel(lambda: RaftFlowEstimator(locate_weights(name, weights_directory), device, name == "raft-large"))


def _share_across_threads(load: Loader[Network]) -> Loader[Network]:
    """Keep the latest network of `load`. Threads that need it at the same time load it once."""
    cached_load, lock = lru_cache(maxsize=1)(load), Lock()

    @wraps(load)
    def load_once(device: torch.device, weights_directory: Path | None) -> Network:
        with lock:
            return cached_load(device, weights_directory)

    return load_once


@_share_across_threads
def load_mask_predictor(device: torch.device, weights_directory: Path | None) -> MaskPredictor:
    """Return SAM 2.1, which stays loaded for the process's next video."""
    return Sam2MaskPredictor(locate_weights("sam2", weights_directory), device)


@_share_across_threads
def load_semantic_encoder(device: torch.device, weights_directory: Path | None) -> SemanticImageEncoder:
    """Return SigLIP 2's vision tower, which stays loaded for the process's next video."""
    return Siglip2ImageEncoder(locate_weights("siglip2", weights_directory), device)


def load_text_encoder(device: torch.device, weights_directory: Path | None) -> TextEncoder:
    """Return SigLIP 2's text tower. Its memory is released with the caller's reference."""
    return Siglip2TextEncoder(locate_weights("siglip2", weights_directory), device)
