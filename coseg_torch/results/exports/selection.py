"""Selects the frames of an export. Each is kept or left out whole, since a missing object would train as background."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import median_low

from coseg_torch.results.exports.frames import ExportFrame
from coseg_torch.results.exports.options import ExportOptions
from coseg_torch.results.exports.similarity import find_duplicates

SignatureLoader = Callable[[Sequence[ExportFrame]], dict[ExportFrame, str]]

REJECTED = "rejected"
CONTRADICTED = "that a newer label contradicts"
LOW_SCORE = "with a score below {:g}"
DUPLICATE = "nearly identical to one that was kept"
OVER_CAP = "over the cap for one video"

_CAP_FACTOR = 3  # the automatic cap, as a multiple of what the median video supplies
_MIN_AUTOMATIC_CAP = 50
_MAX_AUTOMATIC_CAP = 1000
_CANDIDATES_PER_CAP = 4  # bounds the frames of one video that are compared for duplicates


class Selection:
    """All frames of the exported videos, and why each of the unselected ones was left out."""

    def __init__(self, videos: dict[str, list[ExportFrame]]) -> None:
        self.videos = videos
        self.causes: dict[ExportFrame, str] = {}

    def list_frames(self, *, present: bool | None = None) -> list[ExportFrame]:
        """List the selected frames in order: all, or those with or without objects."""
        frames = (frame for frames in self.videos.values() for frame in frames if frame not in self.causes)
        return [frame for frame in frames if present in (None, bool(frame.objects))]

    def leave_out(self, frames: Iterable[ExportFrame], cause: str) -> None:
        """Record `cause` for each of `frames` that is still selected."""
        for frame in frames:
            self.causes.setdefault(frame, cause)

    def count_causes(self) -> dict[str, int]:
        return dict(Counter(self.causes.values()))


def select_object_frames(selection: Selection, options: ExportOptions, load_signatures: SignatureLoader) -> None:
    """Leave out poor masks, duplicates and frames over the per-video cap. Frames with a user's mask always stay."""
    generated = [frame for frame in selection.list_frames(present=True) if not frame.has_user_mask]
    selection.leave_out(
        (frame for frame in generated if frame.score < options.min_score), LOW_SCORE.format(options.min_score)
    )
    cap = options.max_per_video
    if options.distinct:
        if cap != 0:
            _apply_cap(selection, _CANDIDATES_PER_CAP * max(cap or 0, _MAX_AUTOMATIC_CAP))
        best_first = sorted(
            selection.list_frames(present=True), key=lambda frame: (not frame.has_user_mask, -frame.score)
        )
        selection.leave_out(find_duplicates(load_signatures(best_first)), DUPLICATE)
    if cap is None:
        supplies = Counter(frame.video for frame in selection.list_frames(present=True))
        cap = min(max(_CAP_FACTOR * median_low(supplies.values() or [0]), _MIN_AUTOMATIC_CAP), _MAX_AUTOMATIC_CAP)
    if cap:
        _apply_cap(selection, cap)


def _apply_cap(selection: Selection, cap: int) -> None:
    """Keep `cap` object frames of each video, shared evenly among its combinations of categories and spread in time."""
    strata = defaultdict[str, defaultdict[frozenset[str], list[ExportFrame]]](lambda: defaultdict(list))
    budgets = defaultdict[str, int](lambda: cap)
    for frame in selection.list_frames(present=True):
        if frame.has_user_mask:
            budgets[frame.video] -= 1
        else:
            strata[frame.video][frozenset(item.category for item in frame.objects)].append(frame)
    for video, by_categories in strata.items():
        for rank, frames in enumerate(sorted(by_categories.values(), key=len)):
            count = min(len(frames), max(0, budgets[video]) // (len(by_categories) - rank))
            budgets[video] -= count
            bins = (frames[index * len(frames) // count : (index + 1) * len(frames) // count] for index in range(count))
            kept = {max(frames_in_bin, key=lambda frame: frame.score) for frames_in_bin in bins}
            selection.leave_out((frame for frame in frames if frame not in kept), OVER_CAP)
