"""Batches of a network's inputs across the threads that call it, and thus across videos."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from coseg_torch.utils.parallel import parallel_map

_GPU_BATCH_SIZE = 8


@dataclass(eq=False)
class _Request:
    image: Tensor
    outputs: Sequence[Tensor] = ()


def get_batch_size(device: torch.device) -> int:
    """Return the images per batch on `device`. It is 1 on a CPU, where larger batches are no faster."""
    return 1 if device.type == "cpu" else _GPU_BATCH_SIZE


class ImageBatcher:
    """Calls `encode`, which maps images [B, ...] to tensors [B, ...], with B always equal to `batch_size`.

    A device selects kernels, and thus rounds, by the batch size. Short batches are therefore padded, and an image's
    outputs depend on no other image. No thread waits for a batch to fill: requests collect while the previous one runs.
    """

    def __init__(self, encode: Callable[[Tensor], Sequence[Tensor]], batch_size: int) -> None:
        self._encode, self._batch_size = encode, batch_size
        self._pending: list[_Request] = []
        self._pending_lock, self._encode_lock = threading.Lock(), threading.Lock()

    def __call__(self, images: Tensor) -> list[Tensor]:
        """Return the outputs of any positive number of `images`."""
        outputs = parallel_map(self._encode, images.split(1)) if self._batch_size == 1 else self._run_requests(images)
        return [torch.cat(parts) for parts in zip(*outputs, strict=True)]

    def _run_requests(self, images: Tensor) -> list[Sequence[Tensor]]:
        requests = [_Request(image) for image in images]
        with self._pending_lock:
            self._pending += requests
        try:
            for request in requests:
                with self._encode_lock:
                    if not request.outputs:
                        self._run_batch(request)
        finally:
            with self._pending_lock:
                self._pending = [one for one in self._pending if one not in requests]
        return [request.outputs for request in requests]

    def _run_batch(self, first: _Request) -> None:
        """Encode `first`, and the oldest other requests of its shape. After an error, those stay pending."""
        with self._pending_lock:
            others = [
                r for r in self._pending if r is not first and not r.outputs and r.image.shape == first.image.shape
            ]
        batch = [first, *others][: self._batch_size]
        outputs = self._encode(torch.stack([r.image for r in batch] + [first.image] * (self._batch_size - len(batch))))
        for row, request in enumerate(batch):
            request.outputs = [output[row : row + 1] for output in outputs]
