"""The masks that the page shows on one frame: the user's mask, or else the run's with newer labels applied."""

import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal

import numpy as np

from coseg_torch.annotations import Label
from coseg_torch.media.source import Size
from coseg_torch.results import FrameResult
from coseg_torch.results.run_info import LabelSummary
from coseg_torch.web.state.categories import CategoryTable
from coseg_torch.web.state.inputs import VersionedSource
from coseg_torch.web.state.label_operations import compute_label_id, is_absence, is_rejection, is_user_mask
from coseg_torch.web.state.label_store import LabelState
from coseg_torch.web.state.previews import PreviewWorker
from coseg_torch.web.state.propagation import MaskStream, PropagationLayer, PropagationWorker, read_top_mask
from coseg_torch.web.state.result_view import ResultView, read_category_mask

MaskOrigin = Literal["user", "preview", "propagated", "result", "none"]


@dataclass(frozen=True)
class DisplayedMask:
    values: np.ndarray  # uint8 [H, W] at the frame's full size, with one value for each instance
    origin: MaskOrigin


@dataclass(frozen=True)
class FrameMasks:
    video: VersionedSource
    frame_index: int
    size: Size
    categories: CategoryTable
    previews: PreviewWorker
    propagation: PropagationWorker

    @property
    def label_state(self) -> LabelState:
        return self.categories.label_state

    @property
    def result_view(self) -> ResultView:
        return self.categories.result_view

    @cached_property
    def record(self) -> FrameResult | None:
        return self.result_view.get_record(self.video, self.frame_index)

    @cached_property
    def labels(self) -> list[Label]:
        """The frame's labels, of all categories."""
        return [label for label in self._video_labels if self.frame_index in label.frames]

    def with_labels(self, labels: Sequence[Label]) -> "FrameMasks":
        """Return the same frame with `labels` in place of the saved ones."""
        return replace(self, categories=CategoryTable(replace(self.label_state, labels=labels), self.result_view))

    def get_labels(self, category: str) -> list[Label]:
        return [label for label in self.labels if label.category == category]

    def read_result_mask(self, category: str) -> np.ndarray:
        """Return the run's mask as stored in the output directory."""
        if self.record is None:
            return np.zeros(self.size[::-1], np.uint8)
        return read_category_mask(self.record, self.categories.get_result_categories(category))

    def predict_mask(
        self, prompts: Sequence[Label], current_mask: np.ndarray | None = None, timeout: float | None = None
    ) -> np.ndarray:
        return self.previews.predict_mask(self.video, self.frame_index, prompts, current_mask, timeout)

    def compose_mask(self, category: str, timeout: float | None = None) -> DisplayedMask:
        """Raise TimeoutError if a preview takes longer than `timeout` seconds."""
        labels = self.get_labels(category)
        if self.record and self.record.corrected:  # it wins over labels in the next run too
            return DisplayedMask(self.read_result_mask(category), "user")
        if any(map(is_absence, labels)):
            return DisplayedMask(np.zeros(self.size[::-1], np.uint8), "none")
        if mask_label := next(filter(is_user_mask, labels), None):
            return DisplayedMask(mask_label.read_mask(), "user")
        base = self._read_base_mask(category)
        values, origin = base.values, base.origin
        new_labels = [label for label in labels if self._is_edit(label)]
        for label in filter(is_rejection, new_labels):
            values = values * (label.read_mask() == 0)
        prompts = [label for label in labels if label.has_prompt and label.mask is None]
        if any(label in prompts for label in new_labels) and (values.any() or any(one.present for one in prompts)):
            predicted = self.predict_mask(prompts, values, timeout)
            values, origin = predicted, origin if np.array_equal(predicted, values) else "preview"
        return DisplayedMask(values, origin if values.any() else "none")

    def get_mask_version(self, category: str) -> str:
        """Return a value that changes whenever `compose_mask` may give another mask for the same result."""
        label_ids = [compute_label_id(label) for label in self.get_labels(category)]
        masks = [
            layer.masks[self.frame_index][0] for layer in self.get_layers(category) if self.frame_index in layer.masks
        ]
        return "-".join([*label_ids, *(f"{zlib.crc32(data):x}" for data in masks[-1:])])

    def get_layers(self, category: str) -> list[PropagationLayer]:
        """Return one propagation layer for each frame of the shot that has clicks, boxes or masks since the run."""
        edits = defaultdict[int, tuple[str, ...]](tuple)
        for label in self._get_shot_labels(category):
            if len(label.frames) == 1 and self._is_edit(label):
                edits[label.frames.start] += (compute_label_id(label),)
        context = self.result_view.id, self.video.version, self.categories.get_result_categories(category)
        return self.propagation.get_layers(context, edits)

    def schedule_propagation(self, category: str) -> list[PropagationLayer]:
        """Make this shot the one whose layers are computed, and return them."""
        layers = self.get_layers(category)
        if layers:
            self.propagation.schedule_layers(layers, partial(self._iter_propagated_masks, category, layers))
        return layers

    def _iter_propagated_masks(
        self, category: str, layers: list[PropagationLayer], layer: PropagationLayer
    ) -> MaskStream:
        lower_layers, records = layers[: layers.index(layer)], self.result_view.get_video(self.video)
        assert records is not None

        def read_mask(frame_index: int) -> np.ndarray:
            values = read_top_mask(lower_layers, frame_index)
            return replace(self, frame_index=frame_index).read_result_mask(category) if values is None else values

        mask = replace(self, frame_index=layer.frame_index).compose_mask(category).values
        if np.array_equal(mask != 0, read_mask(layer.frame_index) != 0):
            return
        shot = self.result_view.get_shot(self.video, self.frame_index)
        frame_indices = [index for index in shot if index == layer.frame_index or records.at(index)]
        arguments = self.video.source, layer.frame_index, mask, self._get_shot_labels(category), frame_indices
        yield from self.previews.previewer.propagate_labels(*arguments, read_mask)

    def _read_base_mask(self, category: str) -> DisplayedMask:
        """Return the mask that this frame's labels apply to: the result's, with the earlier edits of the shot."""
        layers = self.get_layers(category)
        end = next((index for index, layer in enumerate(layers) if layer.frame_index == self.frame_index), None)
        values, propagated = self.read_result_mask(category), read_top_mask(layers[:end], self.frame_index)
        if propagated is None or np.array_equal(propagated, values):
            return DisplayedMask(values, "result")
        return DisplayedMask(propagated, "propagated")

    @cached_property
    def _video_labels(self) -> list[Label]:
        return [label for label in self.label_state.labels if label.video == self.video.name]

    def _get_shot_labels(self, category: str) -> list[Label]:
        shot = self.result_view.get_shot(self.video, self.frame_index)
        return [
            label
            for label in self._video_labels
            if label.category == category and label.frames.start < shot.stop and shot.start < label.frames.stop
        ]

    def _is_edit(self, label: Label) -> bool:
        """Whether a label is a click, box or mask that the result does not reflect yet."""
        if not label.has_prompt:
            return False
        record = self.result_view.get_record(self.video, label.frames.start)
        categories = self.categories.get_result_categories(label.category)
        if record is None:
            return True
        if label.present and any(label.box == item.box and item.category in categories for item in record.objects):
            return False  # it only accepts that object
        summary = LabelSummary.from_label(label)
        return not any(replace(summary, category=name) in self.result_view.run_labels for name in categories)
