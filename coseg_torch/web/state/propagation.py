"""Carries the labels made since the run through their shots, in the background.

Each labeled frame of a shot gives one layer of masks, computed from the layers of earlier edits and the result below
them. Layers are derived from the labels and never saved, so undo and a new result need no handling of their own.
"""

import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from coseg_torch.errors import CosegError
from coseg_torch.web.mask_editing import CompressedMask, compress_mask, decompress_mask

_CACHED_LAYER_COUNT = 1024
_RETRY_DELAY = 10.0  # seconds
_START_DELAY = 0.3  # seconds, so that a quick further click does not queue behind work that it makes obsolete

MaskStream = Iterator[tuple[int, np.ndarray]]


@dataclass(eq=False)
class PropagationLayer:
    frame_index: int  # of the labeled frame
    masks: dict[int, CompressedMask] = field(default_factory=dict)  # by frame index; fills while it is computed
    is_complete: bool = False
    error: str | None = None
    expiry_time: float = math.inf  # after an error, when it is computed again


def read_top_mask(layers: Sequence[PropagationLayer], frame_index: int) -> np.ndarray | None:
    """Return a frame's mask from the last of `layers` that has one."""
    return next((decompress_mask(one.masks[frame_index]) for one in layers[::-1] if frame_index in one.masks), None)


class PropagationWorker:
    """Works on the shot that was scheduled last. An interrupted layer starts again when its shot is scheduled."""

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._layers: OrderedDict[Hashable, PropagationLayer] = OrderedDict()
        self._edit_numbers: dict[Hashable, int] = {}  # in order of first appearance
        self._queue: list[PropagationLayer] = []
        self._open_stream: Callable[[PropagationLayer], MaskStream] = lambda _: iter(())
        self._is_closed = False
        threading.Thread(target=self._process_queue, name="coseg-propagation", daemon=True).start()

    def get_layers(self, context: Hashable, edits: Mapping[int, Hashable]) -> list[PropagationLayer]:
        """Return a shot's layers, oldest edit first.

        Args:
            context: Identifies the result, video and category.
            edits: Maps each labeled frame of the shot to a value that identifies its labels.
        """
        with self._condition:
            for edit in edits.items():
                self._edit_numbers.setdefault(edit, len(self._edit_numbers))
            layers, parent = [], context
            for edit in sorted(edits.items(), key=self._edit_numbers.__getitem__):
                layer = self._layers.pop((parent, edit), None)
                if layer is None or time.monotonic() > layer.expiry_time:
                    layer = PropagationLayer(edit[0])
                self._layers[parent, edit] = layer
                parent = layer
                layers.append(layer)
            while len(self._layers) > max(_CACHED_LAYER_COUNT, len(layers)):
                self._layers.popitem(last=False)
            return layers

    def schedule_layers(
        self, layers: Sequence[PropagationLayer], open_stream: Callable[[PropagationLayer], MaskStream]
    ) -> None:
        """Compute the incomplete ones of `layers` in order, in place of the work that was scheduled before."""
        with self._condition:
            self._queue, self._open_stream = [layer for layer in layers if not layer.is_complete], open_stream
            self._condition.notify()

    def close(self) -> None:
        with self._condition:
            self._is_closed, self._queue = True, []
            self._condition.notify()

    def _process_queue(self) -> None:
        while True:
            with self._condition:
                if not self._queue:
                    self._condition.wait_for(lambda: self._queue or self._is_closed)
                    self._condition.wait_for(lambda: self._is_closed, _START_DELAY)
                if self._is_closed:
                    return
                layer, open_stream = next(iter(self._queue), None), self._open_stream
            if layer:
                self._compute_layer(layer, open_stream)
                with self._condition:
                    self._queue = [layer for layer in self._queue if not layer.is_complete]

    def _compute_layer(self, layer: PropagationLayer, open_stream: Callable[[PropagationLayer], MaskStream]) -> None:
        try:
            for frame_index, values in open_stream(layer):
                layer.masks[frame_index] = compress_mask(values)
                if layer not in self._queue:
                    return
        except Exception as error:  # the page shows it, and the thread serves later edits
            layer.error = str(error) if isinstance(error, CosegError) else repr(error)
            layer.expiry_time = time.monotonic() + _RETRY_DELAY
        layer.is_complete = True
