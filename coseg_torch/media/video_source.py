"""A video file as a source: frame indices, timestamps and random access on top of `VideoDecoder`."""

import contextlib
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial
from pathlib import Path

import av

from coseg_torch.media.content_tracking import RawFrame
from coseg_torch.media.file_snapshot import FileSnapshot
from coseg_torch.media.frame_conversion import FrameConverter, Orientation
from coseg_torch.media.source import (
    FrameSelection,
    SkippedFile,
    Source,
    UnreadableInputError,
    describe_error,
    memoize_method,
)
from coseg_torch.media.video_decoder import OVERSIZE_MESSAGE, READ_ERRORS, PacketIndex, VideoDecoder

_MIN_SEEK_DISTANCE = 8
"""The number of frames that a seek must skip to outweigh restarting the decoder's threads."""
_TIME_EPSILON = 1e-6  # seconds

DecodedFrame = tuple[int, float, av.VideoFrame]  # index, time and frame


class VideoSource(Source):
    """A file's main video stream. The constructor raises UnreadableInputError unless a frame decodes."""

    path: Path

    def __init__(self, name: str, path: Path) -> None:
        super().__init__(name, path)
        self._snapshot = FileSnapshot(path)
        self._timestamps: list[float] | None = None
        try:
            with VideoDecoder(path) as decoder:
                first = next(decoder.iter_frames(), None)
                if decoder.has_oversize_frame or first is None:
                    cause = OVERSIZE_MESSAGE if decoder.has_oversize_frame else "no frame can be decoded"
                    raise UnreadableInputError(cause)
                info, self._orientation = decoder.stream_info, Orientation.from_frame(first)
                self._stream_info = replace(info, indexable=info.indexable and not first.interlaced_frame)
                self._start_time = decoder.get_start_time(first)
                self.size = self._orientation.transform_size((first.width, first.height))
                aspect = decoder.stream.sample_aspect_ratio
                if aspect and aspect.numerator > 0:
                    self.pixel_aspect = Fraction(
                        *self._orientation.transform_size((aspect.numerator, aspect.denominator))
                    )
                declared_count = decoder.stream.frames or round((decoder.duration - self._start_time) * info.fps)
            self.estimated_frame_count = declared_count if declared_count > 0 else self._count_packets()
        except (av.FFmpegError, OSError) as error:
            raise UnreadableInputError(describe_error(error)) from None

    def _iter_raw_frames(self, max_pixels: int | None, indices: FrameSelection | None) -> Iterator[RawFrame]:
        converter = FrameConverter(self._orientation)
        for index, time, frame in self._iter_decoded(indices):
            self.check_unchanged()
            yield RawFrame(
                index,
                time,
                f"{index:05d}",
                self._orientation.transform_size((frame.width, frame.height)),
                to_rgb=partial(converter.to_rgb, frame),
                to_gray=partial(converter.to_gray, frame),
                get_luma=partial(converter.get_luma, frame),
            )
        self.check_unchanged()

    def get_timestamps(self) -> Sequence[float]:
        if self._timestamps is None and not self._get_packet_index():
            for _ in self._decode_sequentially():
                pass
        return self._timestamps or []

    def count_frames(self) -> int:
        return len(self.get_timestamps())

    @property
    def is_seekable(self) -> bool:
        return self._get_packet_index() is not None

    @property
    def fps(self) -> float:
        """The mean rate of the timestamps, or the declared rate if it predicts the last frame within half a frame."""
        timestamps, declared_fps = self.get_timestamps(), self._stream_info.fps
        steps, span = len(timestamps) - 1, timestamps[-1] - timestamps[0] if timestamps else 0
        return steps / span if span and abs(span * declared_fps - steps) > 0.5 else declared_fps

    def get_fingerprint(self) -> str:
        return self._snapshot.get_digest()

    def check_unchanged(self) -> None:
        self._snapshot.check_unchanged()

    def _count_packets(self) -> int:
        with VideoDecoder(self.path, self._stream_info) as decoder:
            return decoder.count_packets()

    @memoize_method
    def _get_packet_index(self) -> PacketIndex | None:
        """Return None if packets and frames may not correspond one to one."""
        packet_index = None
        if self._stream_info.indexable:
            with contextlib.suppress(*READ_ERRORS), VideoDecoder(self.path, self._stream_info) as decoder:
                packet_index = decoder.build_index()
        self.check_unchanged()
        if packet_index:
            first_pts, time_base = packet_index.pts_values[0], packet_index.time_base
            self._timestamps = [self._start_time + (pts - first_pts) * time_base for pts in packet_index.pts_values]
        return packet_index

    def _iter_decoded(self, indices: FrameSelection | None) -> Iterator[DecodedFrame]:
        if indices is None or callable(indices):
            yield from (item for item in self._decode_sequentially() if indices is None or indices(item[0]))
            return
        packet_index = self._get_packet_index()
        indices = indices[bisect_left(indices, 0) : bisect_left(indices, self.count_frames()) if packet_index else None]
        done_count = 0
        if packet_index and len(indices):
            for item in self._decode_by_seeking(packet_index, indices):
                done_count += 1
                yield item
        if done_count < len(indices):  # there is no index, or the stream contradicts it
            remaining = indices[done_count:]
            decoded = self._decode_sequentially(last_index=remaining[-1])
            yield from (item for item in decoded if _contains_index(remaining, item[0]))

    def _decode_by_seeking(self, packet_index: PacketIndex, indices: Sequence[int]) -> Iterator[DecodedFrame]:
        """Yield the frames at `indices`, and stop at the first corrupt or out-of-order frame."""
        timestamps, done_count = self.get_timestamps(), 0
        is_requested, find_keyframe = partial(_contains_index, indices), packet_index.find_preceding_keyframe
        with contextlib.suppress(*READ_ERRORS), VideoDecoder(self.path, self._stream_info, use_threads=True) as decoder:
            while done_count < len(indices):
                keyframe = find_keyframe(indices[done_count])
                for index, frame in decoder.iter_indexed_frames(packet_index, keyframe, is_requested):
                    if index != indices[done_count]:
                        continue
                    yield index, timestamps[index], frame
                    done_count += 1
                    if done_count == len(indices) or find_keyframe(indices[done_count]) > index + _MIN_SEEK_DISTANCE:
                        break
                else:
                    return

    def _decode_sequentially(self, last_index: int | None = None) -> Iterator[DecodedFrame]:
        """Yield every frame up to `last_index`, and record the timestamps and read errors."""
        packet_index = self._get_packet_index()
        timestamps, is_complete, cause = list[float](), True, None
        try:
            with VideoDecoder(self.path, self._stream_info, use_threads=True) as decoder:
                for time, frame in self._assign_timestamps(decoder, packet_index):
                    timestamps.append(time)
                    yield len(timestamps) - 1, time, frame
                    if last_index is not None and len(timestamps) > last_index:
                        is_complete = False
                        break
                expected_count = len(packet_index.pts_values) if packet_index else 0
                if decoder.has_oversize_frame:
                    cause = OVERSIZE_MESSAGE
                elif is_complete and (decoder.is_truncated or len(timestamps) < expected_count):
                    cause = f"truncated after {len(timestamps)} frames"
                elif decoder.is_damaged or not timestamps:
                    cause = "some frames are corrupt"
        except READ_ERRORS as error:
            cause = f"truncated after {len(timestamps)} frames ({describe_error(error)})"
        self.check_unchanged()
        if is_complete or (cause and not self.read_errors):
            self.read_errors = [SkippedFile(str(self.path), cause)] if cause else []
        if is_complete and self._timestamps is None:
            self._timestamps = timestamps

    def _assign_timestamps(
        self, decoder: VideoDecoder, packet_index: PacketIndex | None
    ) -> Iterator[tuple[float, av.VideoFrame]]:
        """Yield frames with increasing times. With an index, a lost frame is replaced by its predecessor."""
        indexed_times = self.get_timestamps() if packet_index else []
        first_time = packet_index.pts_values[0] * packet_index.time_base if packet_index else None
        count, last_time, previous_frame = 0, self._start_time, None
        for frame in decoder.iter_frames():
            stream_time = decoder.get_frame_time(frame)
            first_time = stream_time if first_time is None else first_time
            time = -1.0 if stream_time is None or first_time is None else stream_time - first_time + self._start_time
            if decoder.is_damaged and indexed_times:
                if count and (0 <= time <= last_time or count == len(indexed_times)):
                    continue  # corruption delayed this frame, and it has already been replaced
                while count < len(indexed_times) and indexed_times[count] < time - _TIME_EPSILON:
                    yield indexed_times[count], previous_frame or frame
                    count += 1
            if count < len(indexed_times):
                last_time = indexed_times[count]
            elif count:
                last_time = time if time > last_time else last_time + 1 / self._stream_info.fps
            yield last_time, frame
            count, previous_frame = count + 1, frame


def _contains_index(sorted_indices: Sequence[int], frame_index: int) -> bool:
    position = bisect_left(sorted_indices, frame_index)
    return position < len(sorted_indices) and sorted_indices[position] == frame_index
