"""The masks of clicks and boxes, without a run. They are computed on one background thread."""

import threading
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Protocol

import numpy as np

from coseg_torch.annotations import Label
from coseg_torch.errors import CosegError
from coseg_torch.media import Source
from coseg_torch.web.mask_editing import CompressedMask, compress_mask, decompress_mask
from coseg_torch.web.state.inputs import VersionedSource

_CACHED_MASK_COUNT = 256


class Previewer(Protocol):
    """The interface of `pipeline.preview.MaskPreviewer`, and `close`."""

    def prepare_frame(self, source: Source, frame_index: int) -> None: ...

    def predict_mask(
        self, source: Source, frame_index: int, labels: Sequence[Label], current_mask: np.ndarray | None = None
    ) -> np.ndarray: ...

    def propagate_labels(
        self,
        source: Source,
        frame_index: int,
        mask: np.ndarray,
        labels: Sequence[Label],
        frame_indices: Sequence[int],
        read_mask: Callable[[int], np.ndarray],
    ) -> Iterator[tuple[int, np.ndarray]]: ...

    def close(self) -> None: ...


class PreviewWorker:
    """Uses a single thread, so that a click waits for at most one other call."""

    def __init__(self, previewer: Previewer) -> None:
        self.previewer = previewer
        self._executor, self._lock = ThreadPoolExecutor(1, "coseg-preview"), threading.Lock()
        self._masks: OrderedDict[object, Future[CompressedMask]] = OrderedDict()
        self._preparation: Future[None] | None = None

    def prepare_frame(self, video: VersionedSource, frame_index: int) -> Future[None]:
        """Compute a frame's features ahead of a click, and cancel the preparation that is still queued."""

        def compute_features() -> None:
            with suppress(CosegError):  # a click on the frame will report the error
                self.previewer.prepare_frame(video.source, frame_index)

        with self._lock:
            if self._preparation:
                self._preparation.cancel()
            self._preparation = self._executor.submit(compute_features)
            return self._preparation

    def predict_mask(
        self,
        video: VersionedSource,
        frame_index: int,
        labels: Sequence[Label],
        current_mask: np.ndarray | None = None,
        timeout: float | None = None,
    ) -> np.ndarray:
        """Return `current_mask` with the clicks and boxes in `labels` applied, uint8 [H, W].

        Raises:
            TimeoutError: After `timeout` seconds. The computation continues, and a later call gets its result.
        """
        if current_mask is not None and not current_mask.any():
            current_mask = None

        def compute_mask() -> CompressedMask:
            return compress_mask(self.previewer.predict_mask(video.source, frame_index, labels, current_mask))

        checksum = None if current_mask is None else zlib.crc32(np.ascontiguousarray(current_mask).data)
        key = video.version, frame_index, checksum, *((label.present, label.click, label.box) for label in labels)
        with self._lock:
            future = self._masks[key] = self._masks.get(key) or self._executor.submit(compute_mask)
            self._masks.move_to_end(key)
            if len(self._masks) > _CACHED_MASK_COUNT:
                self._masks.popitem(last=False)
        if future.exception(timeout):
            with self._lock:
                self._masks.pop(key, None)  # the error may be transient
        return decompress_mask(future.result())

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)
        self.previewer.close()
