"""A tiny color thumbnail of a frame, by which exports detect near-duplicate frames and copies of a video."""

import base64
from collections.abc import Sequence

import cv2
import numpy as np

SIGNATURE_SIZE = 8  # pixels along each side
_SAMPLING_SIZE = 128  # the image is point-sampled at this size first, so the cost is independent of its resolution


def compute_frame_signature(pixels: np.ndarray) -> str:
    """Compute the signature of an RGB image, uint8 [H, W, 3], as base64 text."""
    samples = cv2.resize(pixels, (_SAMPLING_SIZE, _SAMPLING_SIZE))
    thumbnail = cv2.resize(samples, (SIGNATURE_SIZE, SIGNATURE_SIZE), interpolation=cv2.INTER_AREA)
    return base64.b64encode(thumbnail.tobytes()).decode()


def decode_frame_signatures(signatures: Sequence[str]) -> np.ndarray:
    """Decode signatures to thumbnails, float32 [N, SIGNATURE_SIZE, SIGNATURE_SIZE, 3] in [-128, 127]."""
    data = np.frombuffer(b"".join(map(base64.b64decode, signatures)), np.uint8)
    return data.reshape(-1, SIGNATURE_SIZE, SIGNATURE_SIZE, 3) - np.float32(128)
