"""Match the images that a data set lists to frames of the inputs, also after an annotation tool renamed them."""

import contextlib
import filecmp
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import cv2
import numpy as np

from coseg_torch.annotations.frame_lookup import EXACT_NAME_PREFIX, Video, VideoLookup
from coseg_torch.annotations.notices import format_names, log_notice
from coseg_torch.annotations.value_parsing import error_context
from coseg_torch.errors import InputError
from coseg_torch.media.arrays import resize_image
from coseg_torch.media.image_reader import ImageInput, ImageSource, read_image
from coseg_torch.media.names import fold_name
from coseg_torch.media.source import SkippedFile, Source, UnreadableInputError

LABEL_STUDIO_NAME = re.compile(r"[0-9a-f]{8}(?:-|__)(.+)")
_ROBOFLOW_NAME = re.compile(r"(.+?)(?:_(?:jpe?g|png|bmp|webp|tiff?|avif|hei[cf]))?\.rf\.\w+", re.IGNORECASE)
_ROBOFLOW_VIDEO_SAMPLE = re.compile(r"_(mp4|mov|avi|mkv|webm)-\d+_jpg\.rf\.", re.IGNORECASE)
_FRAME_NUMBER = re.compile(r"(?:frame_)?(\d{1,15})")
_FLAT_FRAME_NAME = re.compile(r"(.+)_(\d{5,15})")  # this package's exports without subdirectories
_GENERIC_DIRECTORY = re.compile(
    r"\.{0,2}|images?|imgs?|jpegimages|data|default|frames|photos|(train|val|valid|validation|test)\d*", re.IGNORECASE
)
_THUMBNAIL_SIZE = 48
_THUMBNAIL_NOISE_VARIANCE = 4  # gray levels squared; makes two uniform images correlate
_MIN_COPY_CORRELATION = 0.97  # of a resized or recompressed copy with its original


class FrameReference(NamedTuple):
    video: Video
    frame_index: int

    @property
    def video_name(self) -> str:
        """A name that `VideoLookup` resolves to exactly this video."""
        return self.video.path if isinstance(self.video, SkippedFile) else EXACT_NAME_PREFIX + self.video.name

    @property
    def image(self) -> ImageInput | None:
        return self.video.get_image(self.frame_index) if isinstance(self.video, ImageSource) else None


@dataclass(frozen=True)
class DatasetImage:
    origin: str  # for error messages
    name: str  # a relative or absolute path, as the data set lists it
    copy: Path | None = None  # the data set's own image file, if it includes one


class ImageMatcher:
    """Resolves the image names of one data set.

    Args:
        videos: The inputs.
        source: The video to which the user tied the data set, if any.
        location: The data set's file or directory. If it is named after a video, bare frame names refer to that video.
    """

    def __init__(self, videos: VideoLookup, source: Video | None = None, location: Path | None = None) -> None:
        self.videos, self._is_tied = videos, source is not None
        named_source = videos.find_named_after(location) if location else None
        self._implicit_source = source or videos.default_source or named_source
        self._sources = [source] if isinstance(source, Source) else videos.input_sources

    def match_images(self, images: Sequence[DatasetImage]) -> list[FrameReference | None]:
        """Return a distinct frame for each image, or None for an augmented copy. Raise InputError if there is none."""
        matches: list[FrameReference | None] = [None] * len(images)
        claims: dict[tuple[str, int], list[tuple[float, int]]] = defaultdict(list)
        for position, image in enumerate(images):
            with error_context(image.origin):
                reference, similarity = self._match_image(image)
            matches[position] = reference
            if isinstance(reference.video, Source):
                claims[reference.video_name, reference.frame_index].append((similarity, position))
        self._check_directories(images, matches)
        for claim in claims.values():
            (similarity, best), *others = sorted(claim, key=lambda item: -item[0])
            are_variants = all(images[position].copy and _is_roboflow(images[position].name) for _, position in claim)
            if are_variants:
                for position in [position for _, position in others] + [best] * (similarity < _MIN_COPY_CORRELATION):
                    matches[position] = None
            elif others:
                image, other = images[others[0][1]], images[best]
                raise InputError(
                    f"{image.origin}: this entry and {other.name!r} both match {_describe_frame(matches[best])}; "
                    "remove the one that belongs to another image"
                )
            elif similarity < _MIN_COPY_CORRELATION:
                raise InputError(
                    f"{images[best].origin}: {images[best].copy} is a different image from "
                    f"{_describe_frame(matches[best])}, or is cropped or rotated; use the data set's images as input"
                )
        _report_variants([image for image, match in zip(images, matches, strict=True) if not match], len(images))
        return matches

    def find_video(self, name: str) -> Video:
        """Resolve a video's name. A photo collection matches any name, since directories get renamed."""
        source = self._implicit_source
        return source if isinstance(source, Source) and source.is_photo_collection else self.videos.find_video(name)

    def find_frame(self, name: str) -> FrameReference:
        """Resolve `<video>/<stem>.<extension>`, CVAT's `frame_000017.png` or an image name. Raise ValueError."""
        candidates = self._find_candidates(name)
        if len(candidates) > 1:
            choices = format_names([_describe_frame(candidate) for candidate in candidates], 4)
            raise ValueError(f"the name matches several images: {choices}; pass --labels VIDEO=PATH to choose a video")
        return candidates[0]

    def _match_image(self, image: DatasetImage) -> tuple[FrameReference, float]:
        """Return the frame, and its correlation with the data set's copy, which is 1 if there is nothing to compare."""
        if image.copy and len(identical := self._find_identical_files(image.name, image.copy)) == 1:
            return identical[0], 1.0
        reference = self.find_frame(image.name)
        original = reference.image
        return reference, 1.0 if image.copy is None or original is None else _correlate_images(image.copy, original)

    def _find_identical_files(self, name: str, copy: Path) -> list[FrameReference]:
        """Return the inputs with the content of `copy`. Those that `name` matches are preferred, and compared first."""

        def select_identical(references: Sequence[FrameReference]) -> list[FrameReference]:
            files = [(item, item.image) for item in references if isinstance(item.image, Path) and item.image.is_file()]
            same_file = [item for item, path in files if path.samefile(copy)]
            return same_file or [item for item, path in files if filecmp.cmp(path, copy, shallow=False)]

        with contextlib.suppress(ValueError):
            if identical := select_identical(self._find_candidates(name)):
                return identical
        return select_identical(self._files_by_size.get(copy.stat().st_size, []))

    def _find_candidates(self, name: str) -> list[FrameReference]:
        directory, _, file_name = name.replace("\\", "/").rpartition("/")
        if directory.startswith("_#") and not self.videos.has_video(directory):
            directory = directory[1:]  # the CVAT export escapes a leading #
        stem, implicit = posixpath.splitext(file_name)[0], self._implicit_source
        is_photos = isinstance(implicit, Source) and implicit.is_photo_collection
        is_generic = all(map(_GENERIC_DIRECTORY.fullmatch, directory.split("/"))) or len(_list_stems(stem)) > 1
        video: Video | None = None
        if directory and not is_photos and self.videos.has_video(directory):
            video = self.videos.find_video(directory)
        elif is_generic or is_photos or self._is_tied:
            video = implicit
        else:
            self.videos.find_video(directory)  # raises, with a suggestion
        if isinstance(video, SkippedFile):
            return [FrameReference(video, 0)]
        has_videos = not all(isinstance(source, ImageSource) for source in self._sources)
        is_ambiguous = video is None and has_videos and _FRAME_NUMBER.fullmatch(_list_stems(stem)[-1])
        for candidates in () if is_ambiguous else self._iter_name_matches(file_name, stem, video):
            if candidates := [candidate for candidate in candidates if video in (None, candidate.video)]:
                return _prefer_directory(list(dict.fromkeys(candidates)), directory)
        if _ROBOFLOW_VIDEO_SAMPLE.search(file_name):
            raise ValueError("Roboflow numbers its samples, not the video's frames; use its images as the input")
        if video is None:
            raise ValueError("the name does not say which video it is from; pass --labels VIDEO=PATH")
        raise ValueError(f"{video.name} has no frame {stem!r}")

    def _iter_name_matches(self, file_name: str, stem: str, video: Source | None) -> Iterator[list[FrameReference]]:
        """Yield the matches of each naming convention, from the most exact to the loosest."""
        yield self._images_by_name.get(("file", fold_name(stem)), [])  # a mask such as a.jpg.png
        yield self._images_by_name.get(("file", fold_name(file_name)), [])
        for position, original in enumerate(_list_stems(stem)):
            yield self._images_by_name.get(("stem", fold_name(original)), [])
            if video and not isinstance(video, ImageSource) and (number := _FRAME_NUMBER.fullmatch(original)):
                yield [FrameReference(video, int(number[1]))]
            yield self._images_by_name.get(("flat", _strip_punctuation(original)), [])
            if flat := _FLAT_FRAME_NAME.fullmatch(original):
                sources = self._videos_by_flat_name.get(_strip_punctuation(flat[1]), [])
                yield [FrameReference(source, int(flat[2])) for source in sources]
            if position:  # both tools replace spaces and punctuation
                yield self._images_by_name.get(("loose", _strip_punctuation(original)), [])

    def _check_directories(self, images: Sequence[DatasetImage], matches: Sequence[FrameReference | None]) -> None:
        """If some entries are in the photo collection's own directory, reject those in a sibling directory."""
        source = self._implicit_source
        if not (isinstance(source, Source) and source.is_photo_collection and source.path):
            return
        parents = [posixpath.basename(posixpath.dirname(image.name.replace("\\", "/"))) for image in images]
        if source.path.name in parents and not _GENERIC_DIRECTORY.fullmatch(source.path.name):
            for image, parent, match in zip(images, parents, matches, strict=True):
                if parent != source.path.name and not _GENERIC_DIRECTORY.fullmatch(parent) and not image.copy:
                    raise InputError(f"{image.origin}: it is in {parent!r}, so it is not {_describe_frame(match)}")

    def _iter_images(self) -> Iterator[tuple[str, ImageInput, FrameReference]]:
        for source in self._sources:
            if isinstance(source, ImageSource):
                for index, (stem, image) in enumerate(source.images.items()):
                    yield stem, image, FrameReference(source, index)

    @cached_property
    def _images_by_name(self) -> dict[tuple[str, str], list[FrameReference]]:
        images = defaultdict(list)
        for stem, image, reference in self._iter_images():
            file_stem = image.stem if isinstance(image, Path) else stem
            keys = {("stem", fold_name(stem)), ("stem", fold_name(file_stem)), ("loose", _strip_punctuation(file_stem))}
            keys.add(("flat", _strip_punctuation(reference.video_name + stem)))
            for key in keys | ({("file", fold_name(image.name))} if isinstance(image, Path) else set()):
                images[key].append(reference)
        return images

    @cached_property
    def _videos_by_flat_name(self) -> dict[str, list[Source]]:
        videos = defaultdict(list)
        for source in self._sources:
            if not isinstance(source, ImageSource):
                videos[_strip_punctuation(source.name)].append(source)
        return videos

    @cached_property
    def _files_by_size(self) -> dict[int, list[FrameReference]]:
        files = defaultdict(list)
        for _, image, reference in self._iter_images():
            if isinstance(image, Path):
                with contextlib.suppress(OSError):
                    files[image.stat().st_size].append(reference)
        return files


def _list_stems(stem: str) -> list[str]:
    """List the stem, then the result of undoing each renaming by Roboflow or Label Studio."""
    stems = [stem]
    while match := _ROBOFLOW_NAME.fullmatch(stems[-1]) or LABEL_STUDIO_NAME.fullmatch(stems[-1]):
        stems.append(unquote(match[1]))
    return stems


def _is_roboflow(name: str) -> bool:
    return bool(_ROBOFLOW_NAME.fullmatch(posixpath.splitext(name)[0]))


def _strip_punctuation(name: str) -> str:
    return re.sub(r"[\W_]+", "", fold_name(name))


def _prefer_directory(candidates: list[FrameReference], directory: str) -> list[FrameReference]:
    """Among images of one name, select those whose parent directory has the listed name, if any do."""
    parent = fold_name(posixpath.basename(directory))
    preferred = [
        item for item in candidates if isinstance(item.image, Path) and fold_name(item.image.parent.name) == parent
    ]
    return preferred or candidates


def _describe_frame(reference: FrameReference | None) -> str:
    assert reference is not None
    if isinstance(reference.image, Path):
        return str(reference.image)
    return f"frame {reference.frame_index} of {reference.video_name.removeprefix(EXACT_NAME_PREFIX)}"


def _correlate_images(first: ImageInput, second: ImageInput) -> float:
    """Correlate two images after stretching both to a square. An unreadable image is no evidence, and gives 1."""
    try:
        images = [read_image(image, (4 * _THUMBNAIL_SIZE) ** 2)[1] for image in (first, second)]
    except UnreadableInputError:
        return 1.0
    thumbnails = [resize_image(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), (_THUMBNAIL_SIZE,) * 2) for image in images]
    covariance = np.cov([thumbnail.ravel() for thumbnail in thumbnails]) + _THUMBNAIL_NOISE_VARIANCE
    return float(covariance[0, 1] / np.sqrt(covariance[0, 0] * covariance[1, 1]))


def _report_variants(variants: Sequence[DatasetImage], image_count: int) -> None:
    cause = "augmented, cropped or padded, so their annotations do not fit the originals"
    if variants and len(variants) == image_count:
        raise InputError(f"{variants[0].origin}: all images are {cause}; use the data set's images as the input")
    if variants:
        log_notice(f"{len(variants)} of {image_count} images are {cause}, and are ignored ({variants[0].origin})")
