"""Selects the background images of a training set: few, certain, and as confusable with the categories as possible."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence

from coseg_torch.results.exports.frames import ExportFrame
from coseg_torch.results.exports.options import ExportOptions
from coseg_torch.results.exports.selection import DUPLICATE, OVER_CAP, Selection, SignatureLoader
from coseg_torch.results.exports.similarity import find_duplicates
from coseg_torch.results.exports.split import SPLIT_GAP

UNCERTAIN = "that may contain an object"
NOT_EXAMINED = "that the classifier did not examine"
NEAR_APPEARANCE = "beside an appearance, or in a shot with a discarded mask"
OVER_SHARE = "over the background share"

_MAX_CERTAIN_PROBABILITY = 0.1  # of presence, for a frame to count as certainly empty
_MAX_UNLIKELY_PROBABILITY = 0.25  # above this, an empty frame is treated like an appearance
_APPEARANCE_MARGIN_SECONDS = 1.0
_CANDIDATES_PER_IMAGE = 3  # bounds the frames that are decoded to detect duplicates


def select_background_frames(
    selection: Selection, options: ExportOptions, load_signatures: SignatureLoader, is_photos: bool
) -> None:
    """Leave out empty frames according to `options.background`. Call after objects are selected and splits assigned."""
    share = options.background
    if share is None or share == "all":
        if share or options.min_score:
            limit = min(_MAX_UNLIKELY_PROBABILITY, 1 - options.min_score) + 1e-9
            unlabeled = (frame for frame in selection.list_frames(present=False) if not _is_labeled_empty(frame))
            selection.leave_out((frame for frame in unlabeled if frame.probability > limit), UNCERTAIN)
        if options.distinct:
            selection.leave_out(find_duplicates(load_signatures(selection.list_frames(present=False))), DUPLICATE)
        return
    for frames in selection.videos.values():
        for frame, cause in list(_iter_unsafe_frames(frames, selection, is_photos)):
            selection.leave_out([frame], cause)
    candidates = _rank_candidates(selection.list_frames(present=False))
    object_frames = selection.list_frames(present=True)
    budget = len(candidates) if share == 1 else int(len(object_frames) * share / (1 - share) + 1e-9)
    val_budget = budget * sum(frame.split == "val" for frame in object_frames) // max(1, len(object_frames))
    val = [frame for frame in candidates if frame.split == "val"]
    train = [frame for frame in candidates if frame.split != "val"]
    if share == 1:
        val_budget = len(val)
    if options.distinct:
        val, train = val[: _CANDIDATES_PER_IMAGE * val_budget], train[: _CANDIDATES_PER_IMAGE * budget]
        duplicates = find_duplicates(load_signatures(val + train))
        selection.leave_out(duplicates, DUPLICATE)
        val, train = ([frame for frame in frames if frame not in duplicates] for frames in (val, train))
    kept = {frame for frame in candidates if frame.has_user_mask and share}
    for frame in [*val[:val_budget], *train]:
        if len(kept) < budget:
            kept.add(frame)
    selection.leave_out((frame for frame in candidates if frame not in kept), OVER_SHARE)


def _is_labeled_empty(frame: ExportFrame) -> bool:
    return frame.has_user_mask or frame.absent_label_length > 0


def _may_contain_object(frame: ExportFrame) -> bool:
    if frame.objects or frame.is_rejected or frame.is_contradicted:
        return True
    was_detected = bool(frame.record and frame.record.present)
    return not _is_labeled_empty(frame) and (was_detected or frame.probability > _MAX_UNLIKELY_PROBABILITY)


def _iter_unsafe_frames(
    frames: Sequence[ExportFrame], selection: Selection, is_photos: bool
) -> Iterator[tuple[ExportFrame, str]]:
    """Yield each empty frame of one video that is not certainly empty, with the cause."""
    appearances = [position for position, frame in enumerate(frames) if _may_contain_object(frame)]
    redundant = (None, DUPLICATE, OVER_CAP, SPLIT_GAP)
    unsafe_shots = {frame.shot for frame in frames if frame.is_rejected or frame.is_contradicted}
    unsafe_shots |= {frame.shot for frame in frames if frame.objects and selection.causes.get(frame) not in redundant}
    object_shots = {frame.shot for frame in frames if frame.objects}
    unsafe_shots |= object_shots - {frame.shot for frame in frames if frame.objects and frame not in selection.causes}
    for position, frame in enumerate(frames):
        if frame.objects or frame.has_user_mask or frame.absent_label_length == 1:
            continue
        following = bisect_left(appearances, position)
        is_near_appearance = not is_photos and any(
            abs(other - position) == 1 or abs(frames[other].seconds - frame.seconds) <= _APPEARANCE_MARGIN_SECONDS
            for other in appearances[max(0, following - 1) : following + 1]
        )
        is_labeled = frame.absent_label_length > 0  # by a range, whose ends may be imprecise
        if not is_labeled and (frame.probability > _MAX_CERTAIN_PROBABILITY or _may_contain_object(frame)):
            yield frame, UNCERTAIN
        elif not is_labeled and not (frame.record and frame.record.examined):
            yield frame, NOT_EXAMINED
        elif is_near_appearance or frame.shot in unsafe_shots:
            yield frame, NEAR_APPEARANCE


def _rank_candidates(frames: Sequence[ExportFrame]) -> list[ExportFrame]:
    """Order the frames that the user singled out first, then by probability, deferring repeats of one second."""
    by_probability = sorted(frames, key=lambda frame: -frame.probability)
    repeats, video_repeats, keys = Counter[tuple[str, int, int]](), Counter[str](), {}
    for frame in by_probability:
        second = frame.video, frame.shot, int(frame.seconds)
        is_singled_out = frame.has_user_mask or frame.absent_label_length == 1
        # Ties, such as the frames of an absent range, alternate between videos.
        keys[frame] = not is_singled_out, repeats[second], -frame.probability, video_repeats[frame.video]
        repeats[second] += 1
        video_repeats[frame.video] += 1
    return sorted(frames, key=keys.__getitem__)
