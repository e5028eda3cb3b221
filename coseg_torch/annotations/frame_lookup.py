"""Resolve a label's video name and frame selection against the inputs."""

import bisect
import contextlib
import difflib
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from coseg_torch.annotations.value_parsing import ALL_FRAMES, Span, parse_span, reject_date
from coseg_torch.media.image_reader import ImageSource
from coseg_torch.media.names import fold_name
from coseg_torch.media.source import SkippedFile, Source

Video = Source | SkippedFile
EXACT_NAME_PREFIX = "./"
"""A name with this prefix does not match a video of the same name in a subdirectory."""
_TIME_TOLERANCE = 0.001  # seconds; a time rounded to three decimals still selects its frame
_RANGE_END_TOLERANCE = 1.0  # seconds by which a range may exceed the end, since players show whole seconds
_MAX_CODEC_DELAY = 0.5  # seconds; if the first frame is no later than this, earlier times select it


class VideoLookup:
    """Finds a video by its name, file name or path. Methods raise ValueError for an unknown or ambiguous reference."""

    def __init__(
        self,
        videos: Sequence[Video],
        base_directory: Path = Path(),
        *,
        exact: bool = False,
        template_sources: Sequence[Source] = (),
    ) -> None:
        self.input_sources = [video for video in videos if isinstance(video, Source)]
        self.default_source = self.input_sources[0] if len(self.input_sources) == 1 else None
        videos = [*videos, *template_sources]
        self.base_directory, self._exact = base_directory, exact
        self.sources = {video.name: video for video in videos if isinstance(video, Source)}
        self._by_name: dict[str, list[Video]] = defaultdict(list)  # with and without the extension
        self._by_path_suffix: dict[str, list[Video]] = defaultdict(list)  # likewise, for each path suffix
        self._by_file: dict[str, list[Video]] = defaultdict(list)
        self._cache: dict[tuple[Path, str], Video] = {}
        self._image_indices: dict[str, dict[str, int]] = {}
        for video in videos:
            path = Path(video.path) if video.path else None
            suffixes = {"", path.suffix if path and not path.is_dir() else ""}
            for suffix in suffixes:
                if isinstance(video, Source):
                    self._by_name[fold_name(video.name + suffix)].append(video)
                if path:
                    parts = [*path.parts[1:-1], path.name.removesuffix(suffix)]
                    for start in range(len(parts)):
                        self._by_path_suffix[fold_name("/".join(parts[start:]))].append(video)
            if path:
                self._by_file[os.path.realpath(path)].append(video)

    def has_video(self, text: str) -> bool:
        return bool(self._match_videos(text))

    def find_named_after(self, path: Path) -> Source | None:
        """Return the video whose name is a suffix of `path`, such as `day/clip` for `fixed/day/clip.json`."""
        parts = [*path.parts[1:-1], path.stem if path.is_file() else path.name]
        for start in range(len(parts)):
            matches = self._by_name.get(fold_name("/".join(parts[start:])), [])
            if len(matches) == 1 and isinstance(matches[0], Source):
                return matches[0]
        return None

    def find_video(self, text: str) -> Video:
        if (self.base_directory, text) not in self._cache:
            matches = self._match_videos(text) or self._match_videos(text.removeprefix("'"))  # a spreadsheet's marker
            names = [video.name if isinstance(video, Source) else video.path for video in matches]
            if len(matches) > 1:
                raise ValueError(f"{text!r} could be {' or '.join(map(repr, names[:4]))}; write one of those")
            if not matches:
                name = text.removeprefix(EXACT_NAME_PREFIX)[:300]
                raise ValueError(f"no video {name!r} among the inputs; {self._suggest_name(name)}")
            self._cache[self.base_directory, text] = matches[0]
        return self._cache[self.base_directory, text]

    def _suggest_name(self, name: str) -> str:
        for nearest in difflib.get_close_matches(fold_name(name), self._by_name, n=1, cutoff=0.4):
            return f"did you mean {next(v.name for v in self._by_name[nearest] if isinstance(v, Source))!r}?"
        return f"they include {next(iter(self.sources), 'none')!r}"

    def _match_videos(self, text: str) -> list[Video]:
        """Return the matches of the most exact rule that has any: name, path suffix, existing path, foreign path."""
        exact = self._exact or text.startswith(EXACT_NAME_PREFIX)
        text = posixpath.normpath(text.replace("\\", "/"))
        if text in self.sources:
            return [self.sources[text]]
        suffix_matches = [
            video
            for video in self._by_path_suffix.get(fold_name(text), [])
            if not exact or isinstance(video, SkippedFile)
        ]
        if matches := self._by_name.get(fold_name(text)) or suffix_matches:
            return matches
        for path in (self.base_directory / text, Path(text)):
            with contextlib.suppress(OSError, ValueError):
                if path.exists():
                    return self._by_file.get(os.path.realpath(path), [])
        parts = [] if exact else fold_name(text).split("/")  # a path from another machine
        path_suffixes = ("/".join(parts[start:]) for start in range(max(1, len(parts) - 20), len(parts)))
        return next((self._by_name[path_suffix] for path_suffix in path_suffixes if path_suffix in self._by_name), [])

    def find_image_index(self, source: Video, name: str) -> int | None:
        """Return the index of the photo or frame with this stem, file name or path."""
        if not isinstance(source, ImageSource):
            return None
        if source.name not in self._image_indices:
            images = list(enumerate(source.images.items()))
            stems = {fold_name(stem): index for index, (stem, _) in images}
            files = {fold_name(file.name): index for index, (_, file) in images if isinstance(file, Path)}
            self._image_indices[source.name] = files | stems
        return self._image_indices[source.name].get(fold_name(re.split(r"[/\\]", name)[-1]))

    def find_frames(self, source: Source, selection: object) -> range | SkippedFile:
        """Return the selected frame indices, or the read error if those frames are unreadable."""
        if isinstance(selection, range):
            if not selection or selection.step != 1 or selection.start < 0:
                raise ValueError(f"frames must be from 0, in a range of step 1 that is not empty; not {selection}")
            return _check_span(source, Span(selection[0], selection[-1]))
        text = str(selection).strip()
        image_index = None if text.isdecimal() or text.lower() == ALL_FRAMES else self.find_image_index(source, text)
        if image_index is not None:
            ends = re.fullmatch(r"(\d+)-(\d+)", text)
            if ends and int(ends[1]) <= int(ends[2]) < source.count_frames():
                raise ValueError(
                    f"{text!r} could be an image or a range; add the extension, or write {ends[1]} to {ends[2]}"
                )
            return _check_span(source, Span(image_index, image_index))
        if span := parse_span(text):
            return _check_span(
                source, _convert_times_to_frames(source, span) if isinstance(span.first, float) else span
            )
        reject_date(text)
        if isinstance(source, ImageSource):
            raise ValueError(f"{source.name} has no image {text!r}")
        raise ValueError(f"frame must be a whole number from 0, a range such as 30-90, or all; not {text!r}")


def _convert_times_to_frames(source: Source, span: Span) -> Span:
    """Return the frames that a player shows from the first time to the last."""
    timestamps = source.get_timestamps()
    if timestamps is None:
        raise ValueError(f"{source.name} has no timestamps; label it by frame number")
    end = 2 * timestamps[-1] - timestamps[-2] if len(timestamps) > 1 else len(timestamps) / (source.fps or 25)

    def find_frame_at(time: float, tolerance: float) -> int:
        if time <= end + tolerance:
            return bisect.bisect_right(timestamps, time + _TIME_TOLERANCE) - 1
        if not source.read_errors:
            raise ValueError(f"{time:g} s is past the end of {source.name}, which lasts {end:.3f} s")
        return len(timestamps)

    first = find_frame_at(span.first, _TIME_TOLERANCE)
    last = None if span.last is None else find_frame_at(span.last, _RANGE_END_TOLERANCE)
    if last is not None and last < 0 and timestamps[0] > _MAX_CODEC_DELAY:
        raise ValueError(f"{span.last:g} s is before the first frame of {source.name}, at {timestamps[0]:.3f} s")
    return Span(max(0, first), None if last is None else max(0, last))


def _check_span(source: Source, span: Span) -> range | SkippedFile:
    frame_count = source.count_frames()
    first, last = int(span.first), int(frame_count - 1 if span.last is None else span.last)
    if max(first, last) >= frame_count:
        if not source.read_errors or isinstance(source, ImageSource):
            hint = "; to name an image, write its file name" if isinstance(source, ImageSource) else ""
            raise ValueError(
                f"frame {max(first, last)} is out of range; {source.name} has frames 0 to {frame_count - 1}{hint}"
            )
        if first >= frame_count:
            return source.read_errors[0]
    if isinstance(source, ImageSource) and first == last and (read_error := source.find_read_error(first)):
        return read_error
    return range(first, min(last + 1, frame_count))
