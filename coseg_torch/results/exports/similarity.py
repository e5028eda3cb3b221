"""Detects near-duplicate frames, and videos that are copies of each other, from frame signatures."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np

from coseg_torch.results.exports.frames import ExportFrame
from coseg_torch.results.frame_signature import decode_frame_signatures
from coseg_torch.results.records import compute_box_iou

Item = TypeVar("Item")

_MAX_DUPLICATE_RMS = 8.0  # difference between two signatures, in 8-bit levels
_MIN_DUPLICATE_BOX_IOU = 0.7  # so that a small object that moves makes a new frame
_BLOCK_SIZE = 256  # rows of a distance matrix computed at once

_COPY_QUERY_COUNT = 16  # frames of a video that are searched for in the others
_MIN_COPY_FRACTION = 0.25  # of those, how many another video must contain
_MAX_COPY_RMS = 0.45  # relative to the query's contrast; a 5% crop gives about 0.3, and unrelated videos over 0.6
_MIN_CONTRAST = 12.0  # in 8-bit levels; a floor for nearly uniform frames
_MAX_CONTRAST = 45.0  # a ceiling, so that one bright object does not make different scenes match
_BRIGHTNESS_INVARIANCE = 2 / 3  # the fraction of a difference in mean brightness that is ignored
_COLOR_CAST_WEIGHT = 3.0  # of a difference in mean chroma, which re-encoding preserves


def sample_evenly(items: Sequence[Item], count: int) -> list[Item]:
    """Return at most `count` evenly spaced items."""
    count = min(count, len(items))
    return [items[(2 * position + 1) * len(items) // (2 * count)] for position in range(count)]


def find_duplicates(signatures: Mapping[ExportFrame, str]) -> set[ExportFrame]:
    """Return the frames whose image and boxes match an earlier, kept frame. A user's mask is never a duplicate."""
    frames = list(signatures)
    if not frames:
        return set()
    vectors = decode_frame_signatures(list(signatures.values())).reshape(len(frames), -1)
    is_kept = np.zeros(len(frames), bool)
    for start in range(0, len(frames), _BLOCK_SIZE):
        block = np.arange(start, min(start + _BLOCK_SIZE, len(frames)))
        references = np.concatenate([np.flatnonzero(is_kept), block])
        is_close = _compute_mean_squared_distances(vectors[block], vectors[references]) < _MAX_DUPLICATE_RMS**2
        for position, row in zip(block, is_close, strict=True):
            frame, similar = frames[position], references[row & is_kept[references]]
            is_kept[position] = frame.has_user_mask or not any(
                _have_same_objects(frame, frames[i]) for i in similar[::-1]
            )
    return {frame for frame, kept in zip(frames, is_kept, strict=True) if not kept}


def find_copies(signatures: Sequence[Sequence[str]]) -> list[tuple[int, int]]:
    """Find the pairs of videos that show the same content, even if re-encoded, trimmed, captioned or mirrored.

    Args:
        signatures: For each video or photo, the signatures of at least one of its frames.

    Returns:
        Pairs of positions in `signatures`.
    """
    if not signatures:
        return []
    references = _embed_thumbnails(decode_frame_signatures([item for video in signatures for item in video]))
    starts = np.cumsum([0, *map(len, signatures[:-1])])
    pairs = []
    for position, video in enumerate(signatures):
        thumbnails = decode_frame_signatures(sample_evenly(video, _COPY_QUERY_COUNT))
        contrast = (
            (thumbnails - thumbnails.mean((1, 2), keepdims=True)).std((1, 2, 3)).clip(_MIN_CONTRAST, _MAX_CONTRAST)
        )
        queries = _embed_thumbnails(np.concatenate([thumbnails, thumbnails[:, :, ::-1]]))
        distances = np.minimum.reduceat(_compute_mean_squared_distances(queries, references), starts, axis=1)
        is_match = distances.reshape(2, len(thumbnails), -1) < (_MAX_COPY_RMS * contrast[:, None]) ** 2
        matches = np.flatnonzero(is_match.mean(1).max(0) >= _MIN_COPY_FRACTION)
        pairs += [(position, other) for other in matches.tolist() if other != position]
    return pairs


def _embed_thumbnails(thumbnails: np.ndarray) -> np.ndarray:
    inner = thumbnails[:, 1:-1]  # captions and banners cover the top and bottom rows
    color = inner.mean((1, 2), keepdims=True)
    brightness = color.mean(3, keepdims=True)
    offset = (_COLOR_CAST_WEIGHT - 1) * (color - brightness) - _BRIGHTNESS_INVARIANCE * brightness
    return (inner + offset).reshape(len(inner), -1)


def _compute_mean_squared_distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    norms_a, norms_b = np.einsum("ij,ij->i", a, a), np.einsum("ij,ij->i", b, b)
    return (norms_a[:, None] - 2 * (a @ b.T) + norms_b) / a.shape[1]


def _have_same_objects(a: ExportFrame, b: ExportFrame) -> bool:
    if len(a.objects) != len(b.objects):
        return False
    scale_x, scale_y = a.size[0] / b.size[0], a.size[1] / b.size[1]  # a copy may have another resolution
    boxes = [
        (item.category, (round(x * scale_x), round(y * scale_y), round(width * scale_x), round(height * scale_y)))
        for item in b.objects
        for x, y, width, height in [item.box]
    ]
    return all(
        any(
            category == item.category and compute_box_iou(item.box, box) >= _MIN_DUPLICATE_BOX_IOU
            for category, box in boxes
        )
        for item in a.objects
    )
