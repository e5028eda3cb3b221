"""The counts of an export, for its data set card, the command and the review page."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from coseg_torch.results.exports.frames import ExportFrame

_MAX_LISTED_NAMES = 8


@dataclass(frozen=True)
class CategoryCounts:
    images: int
    objects: int
    videos: int


@dataclass(frozen=True)
class SplitCounts:
    images: int
    background: int  # of those, images without an object
    objects: int
    videos: int
    categories: dict[str, CategoryCounts]


@dataclass(frozen=True)
class ExportSummary:
    splits: dict[str, SplitCounts]  # "train" and "val", or "all"
    left_out: dict[str, int]  # cause -> number of frames
    validation: list[str]  # the videos, photos or spans in the validation split
    notes: list[str]  # sentences
    unit: str  # "frame" or "photo"

    def format_lines(self) -> list[str]:
        """Format the summary for a terminal."""
        lines = []
        for name, counts in self.splits.items():
            images = format_count(counts.images, "image")
            videos = f" from {format_count(counts.videos, 'video')}" if self.unit == "frame" else ""
            objects = ", ".join(f"{category} {item.objects:,}" for category, item in counts.categories.items())
            prefix = "" if name == "all" else f"{name}: "
            lines.append(
                f"{prefix}{images}{videos}, {counts.background:,} of them background; "
                f"{format_count(counts.objects, 'object')} ({objects})"
            )
        if self.validation:
            more = len(self.validation) - _MAX_LISTED_NAMES
            listed = "; ".join(self.validation[:_MAX_LISTED_NAMES])
            lines.append(f"Validation: {listed}{f' and {more:,} more' if more > 0 else ''}")
        lines += [f"Left out {format_count(count, self.unit)} {cause}" for cause, count in self.left_out.items()]
        return lines + self.notes


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def count_splits(
    annotations: Iterable[tuple[ExportFrame, Sequence[str]]], categories: Sequence[str], split_names: Sequence[str]
) -> dict[str, SplitCounts]:
    """Count images, objects and videos from each frame and the categories of its annotations."""
    by_split = defaultdict[str, list[tuple[str, Counter[str]]]](list)
    for frame, names in annotations:
        by_split[frame.split].append((frame.video, Counter(names)))
    splits = {}
    for split in split_names:
        images, by_category = by_split[split], {}
        for category in categories:
            matches = [(video, counts[category]) for video, counts in images if category in counts]
            object_count, videos = sum(count for _, count in matches), {video for video, _ in matches}
            by_category[category] = CategoryCounts(len(matches), object_count, len(videos))
        splits[split] = SplitCounts(
            images=len(images),
            background=sum(not counts for _, counts in images),
            objects=sum(item.objects for item in by_category.values()),
            videos=len({video for video, _ in images}),
            categories=by_category,
        )
    return splits
