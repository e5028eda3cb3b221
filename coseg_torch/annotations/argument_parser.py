"""Parse command-line labels: `[CATEGORY=]VIDEO:FRAME`, and optionally `:X,Y`, `:X,Y,WIDTH,HEIGHT` or `:FILE`."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from coseg_torch.annotations.frame_lookup import VideoLookup
from coseg_torch.annotations.label import UNSPECIFIED_CATEGORY, Label
from coseg_torch.annotations.value_parsing import parse_pixels, parse_span

_USAGE = {
    "present": "VIDEO:FRAME or VIDEO:TIME, such as clip.mp4:17, clip.mp4:30-90 or clip.mp4:0:12.5",
    "click": "VIDEO:FRAME:X,Y, such as clip.mp4:17:210,140",
    "box": "VIDEO:FRAME:X,Y,WIDTH,HEIGHT, such as clip.mp4:17:180,100,80,120",
    "mask": "VIDEO:FRAME:FILE, such as clip.mp4:17:mask.png",
}
_COORDINATE_NAMES = {"click": ("x", "y"), "box": ("x", "y", "width", "height")}


@dataclass(frozen=True)
class LabelArgument:
    """A label option and its unparsed value."""

    option: str  # present, absent, click, box, mask, not-click, not-box or not-mask
    text: str

    def __str__(self) -> str:
        return f"--{self.option} {self.text}"

    @property
    def mask(self) -> str | None:
        return self._split_prompt()[1] if self.option.endswith("mask") else None

    def _split_prompt(self) -> tuple[str, str]:
        """Split into frames and prompt. A mask path may contain colons, so it is the longest suffix that is a file."""
        splits = list(_iter_splits(self.text, ":")) or [("", "")]
        files = (split for split in splits if self.option.endswith("mask") and os.path.isfile(split[1]))  # noqa: PTH113
        return next(files, splits[-1])

    def to_label(self, videos: VideoLookup) -> Label:
        """Return an unvalidated label. Raise ValueError if the syntax is invalid."""
        kind = "present" if self.option == "absent" else self.option.removeprefix("not-")
        usage_error = ValueError(f"write {_USAGE[kind]}")
        frames_part, prompt_part = self.text, ""
        if kind != "present":
            frames_part, prompt_part = self._split_prompt()
        if kind in _COORDINATE_NAMES and prompt_part.count(",") + 1 != len(_COORDINATE_NAMES[kind]):
            raise usage_error
        if not frames_part or not (label := _parse_frames(frames_part, videos)):
            raise usage_error
        label = replace(label, present=kind == self.option, origin=str(self))
        if kind in _COORDINATE_NAMES:
            coordinates: Any = tuple(map(parse_pixels, _COORDINATE_NAMES[kind], prompt_part.strip("()").split(",")))
            return replace(label, click=coordinates) if kind == "click" else replace(label, box=coordinates)
        return replace(label, mask=prompt_part) if kind == "mask" else label


def _iter_splits(text: str, separator: str) -> Iterator[tuple[str, str]]:
    return (
        (text[:position].strip(), text[position + 1 :].strip())
        for position, character in enumerate(text)
        if character == separator
    )


def _parse_frames(text: str, videos: VideoLookup) -> Label | None:
    """Find the split that yields a known video and valid frames, since names may contain `=` and `:`, and times `:`."""
    interpretations = [(UNSPECIFIED_CATEGORY, text.strip()), *_iter_splits(text, "=")]
    for category, rest in interpretations:
        matches = [
            (video, frames_text)
            for video, frames_text in _iter_splits(rest, ":")
            if _is_valid_reference(video, frames_text, videos)
        ]
        if len(matches) > 1:
            raise ValueError(f"the video could be {matches[0][0]!r} or {matches[1][0]!r}; add its extension")
        if matches:
            return Label(*matches[0], category=category)
    for category, rest in interpretations:  # the name of a single source is optional
        if videos.default_source and _is_valid_reference(videos.default_source.name, rest, videos):
            return Label(videos.default_source.name, rest, category=category)
    category, rest = interpretations[:2][-1]
    splits = list(_iter_splits(rest, ":"))  # no split is valid; the likeliest gives the most useful error
    split = next((split for split in splits if videos.has_video(split[0])), splits[0] if splits else None)
    if not split and videos.default_source and not videos.has_video(rest):
        split = videos.default_source.name, rest
    return Label(*split, category=category) if split else None


def _is_valid_reference(video: str, frames_text: str, videos: VideoLookup) -> bool:
    with contextlib.suppress(ValueError):
        return videos.has_video(video) and (
            videos.find_image_index(videos.find_video(video), frames_text) is not None or bool(parse_span(frames_text))
        )
    return False
