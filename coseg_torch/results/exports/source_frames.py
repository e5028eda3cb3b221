"""Reopens a result's inputs, to read the pixels of exported frames."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from coseg_torch.errors import InputError
from coseg_torch.media import Source, find_photos, find_sources
from coseg_torch.media.image_reader import ImageSource
from coseg_torch.results.exports.frames import ExportFrame
from coseg_torch.results.frame_signature import compute_frame_signature
from coseg_torch.results.result import Result, VideoResult

ProgressCallback = Callable[[str, int, int], None]

_SIGNATURE_DECODE_PIXELS = 160 * 120


class SourceFrameReader:
    """Opens each source on first use. `inputs`, if not None, is searched for sources by content."""

    def __init__(self, result: Result, inputs: Any) -> None:
        self._result, self._inputs = result, inputs
        self._sources: dict[str, Source] = {}
        self._decoded_signatures: dict[tuple[str, int], str] = {}

    def has_pixels(self, video: str) -> bool:
        """False for a video that came from an array, unless `inputs` is given."""
        return bool(self._inputs is not None or self._result[video].path or self._result[video].photos)

    def get_source(self, name: str) -> Source:
        """Return a video's source. Raises InputError if it is missing or has changed since the run."""
        if name not in self._sources:
            video = self._result[name]
            self._sources[name] = self._given_sources.get(video.fingerprint) or self._reopen_source(video)
        return self._sources[name]

    def iter_pixels(self, video: str, frames: Sequence[int], max_pixels: int | None = None) -> Iterator[np.ndarray]:
        """Yield RGB images, uint8 [H, W, 3], for ascending frame indices; at full size unless `max_pixels` is set."""
        source, count = self.get_source(video), 0
        for frame in source.iter_frames(max_pixels, frames):
            if frame.index != frames[count]:
                break
            count += 1
            yield frame.pixels
        if count < len(frames):
            raise InputError(f"{source.path or video}: frame {frames[count]} can no longer be read")

    def load_signatures(self, frames: Sequence[ExportFrame], progress: ProgressCallback) -> dict[ExportFrame, str]:
        """Return the frames' signatures: from the result, or else by decoding. Unavailable videos are omitted."""
        missing = defaultdict[str, list[int]](list)
        for frame in frames:
            if not self._get_known_signature(frame):
                missing[frame.video].append(frame.frame)
        completed, total = 0, sum(map(len, missing.values()))
        for video, indices in missing.items():
            indices.sort()
            with suppress(InputError):  # raised again if the export needs this video's images
                for index, pixels in zip(
                    indices, self.iter_pixels(video, indices, _SIGNATURE_DECODE_PIXELS), strict=True
                ):
                    self._decoded_signatures[video, index] = compute_frame_signature(pixels)
                    progress("Comparing frames", completed := completed + 1, total)
        return {frame: signature for frame in frames if (signature := self._get_known_signature(frame))}

    def _get_known_signature(self, frame: ExportFrame) -> str | None:
        return (frame.record and frame.record._row.signature) or self._decoded_signatures.get(
            (frame.video, frame.frame)
        )

    @cached_property
    def _given_sources(self) -> dict[str, Source]:
        sources = [] if self._inputs is None else self._find_sources(self._inputs)
        return {source.get_fingerprint(): source for source in sources}

    def _find_sources(self, inputs: Any) -> list[Source]:
        if not self._result.photos:
            return find_sources(inputs, exclude=[self._result.directory])[0]
        sources = [source := find_photos(inputs)[0]]
        # The directory may contain files that the run omitted, such as masks.
        for video in self._result.videos.values():
            if isinstance(source, ImageSource) and video.photos and video.photos.keys() < source.images.keys():
                sources.append(find_photos({stem: source.images[stem] for stem in video.photos})[0])
        return sources

    def _reopen_source(self, video: VideoResult) -> Source:
        if not (video.path or video.photos):
            raise InputError(
                f"{video.name}: came from an array, which a result does not keep; give it again as `inputs`"
            )
        try:
            sources = self._find_sources(video.photos or video.path)
        except InputError as error:
            if self._inputs is not None:
                raise InputError(f"{error}; nothing among the given inputs has its content") from error
            raise InputError(
                f"{error}; restore it, or give its new location with --inputs (in Python, `inputs`)"
            ) from error
        for source in sources:
            if (video.photos or source.path == video.path) and source.get_fingerprint() == video.fingerprint:
                return source
        raise InputError(f"{video.path or video.name}: has changed since the run, so the masks no longer fit it")
