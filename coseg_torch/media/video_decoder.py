"""Demux and decode a video file with PyAV, and record corruption and truncation."""

import contextlib
import errno
import itertools
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer

from coseg_torch.media.source import UnreadableInputError, check_size
from coseg_torch.media.truncation import MATROSKA_FORMAT, MP4_FORMAT, is_container_truncated, read_fragmented_duration

MAX_FRAME_PIXELS = 70_000_000  # twice 8K
OVERSIZE_MESSAGE = f"a frame is above the limit of {MAX_FRAME_PIXELS // 10**6} megapixels"
READ_ERRORS = (av.FFmpegError, OSError, UnreadableInputError)

# Self-contained formats only: a playlist or concat script would open other files and URLs.
_FORMATS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mxf,rm,dv,nut,ivf,gif,apng,yuv4mpegpipe,h264,hevc,m4v,mpegvideo"
_DECODER_OPTIONS = {"max_pixels": str(MAX_FRAME_PIXELS)}
_ONE_FRAME_PER_PACKET_CODECS = {"h264", "hevc", "vp9", "av1", "prores", "mjpeg", "ffv1"}
_MAX_FPS = 300  # a higher declared rate is usually the time base: 1,000 in browser recordings and 60,000 in DV
_DEFAULT_FPS = 25
_MAX_REORDER_DEPTH = 16  # frames; a seek targets this much earlier, because some demuxers seek by decode order
_STRIDE_ALIGNMENT = 64  # FFmpeg applies `max_pixels` to the padded width
_DURATION_TOLERANCE = 0.05  # seconds


@dataclass(frozen=True)
class StreamInfo:
    """What probing found out about a file, so that later passes can skip it."""

    stream_index: int
    fps: float  # as declared, if that is plausible
    reorder_depth: int
    indexable: bool  # the header describes the stream, and each packet is one frame


@dataclass(frozen=True)
class PacketIndex:
    """The frames of an intact file, derived from its packets without decoding."""

    pts_values: list[int]  # of each frame, ascending
    time_base: float  # seconds per unit of `pts_values`
    keyframes: list[int]  # frame indices at which decoding can start
    reordered: bool  # display order differs from decode order

    def find_preceding_keyframe(self, frame_index: int) -> int:
        """Return the last keyframe at or before `frame_index`."""
        position = bisect_right(self.keyframes, frame_index)
        return self.keyframes[position - 1] if position else 0

    def find_frame_index(self, pts: int | None) -> int | None:
        position = bisect_left(self.pts_values, pts or 0)
        return position if self.pts_values[position : position + 1] == [pts] else None


class VideoDecoder(contextlib.AbstractContextManager["VideoDecoder"]):
    """An open video file. Without `stream_info`, it probes the file and selects the video stream."""

    def __init__(self, path: Path, stream_info: StreamInfo | None = None, use_threads: bool = False) -> None:
        self.is_damaged = self.is_truncated = self.has_oversize_frame = False
        self._path, self._file_size = path, path.stat().st_size
        self._container = _open_container(path, probe=not (stream_info and stream_info.indexable))
        try:
            self.stream = _select_video_stream(path, self._container, stream_info)
        except BaseException:
            self._container.close()
            raise
        self._decoder = self.stream.codec_context
        self._decoder.options = dict(_DECODER_OPTIONS)
        if use_threads:
            self._decoder.thread_type = "AUTO"
        else:
            self._decoder.thread_count = 1
        self.format = self._container.format.name
        self.duration = max(0, self._container.duration or 0) / av.time_base
        rates = (float(rate) for rate in (self.stream.average_rate, self.stream.guessed_rate) if rate)
        self.stream_info = stream_info or StreamInfo(
            self.stream.index,
            next((rate for rate in rates if rate <= _MAX_FPS), _DEFAULT_FPS),
            self._decoder.reorder_depth,
            self.format in (MP4_FORMAT, MATROSKA_FORMAT)
            and self._decoder.codec.canonical_name in _ONE_FRAME_PER_PACKET_CODECS,
        )
        self._decoder.reorder_depth = self.stream_info.reorder_depth

    def __exit__(self, *_: object) -> None:
        self._container.close()

    def get_frame_time(self, frame: av.VideoFrame) -> float | None:
        pts = frame.dts if self.format == "avi" else frame.pts  # AVI stores no presentation timestamps
        return None if pts is None or not self.stream.time_base else float(pts * self.stream.time_base)

    def get_start_time(self, first_frame: av.VideoFrame) -> float:
        """Return the first frame's time on a player's clock, which starts with the earliest stream.

        An offset of less than one frame is the audio codec's delay or rounding, and counts as 0.
        """
        pts = self.stream.start_time if self.format == "avi" else first_frame.pts
        if pts is None or self._container.start_time is None or not self.stream.time_base:
            return 0.0
        origin = self._container.start_time / av.time_base
        if self.format in (MP4_FORMAT, MATROSKA_FORMAT):
            origin = max(0.0, origin)  # samples before 0 are decoded but not played
        offset = round(float(pts * self.stream.time_base) - origin, 6)
        return offset if offset >= 1 / self.stream_info.fps else 0.0

    def iter_frames(self) -> Iterator[av.VideoFrame]:
        """Decode the whole stream."""
        return self._decode_packets(self._iter_packets())

    def iter_indexed_frames(
        self, packet_index: PacketIndex, keyframe: int, is_requested: Callable[[int], bool]
    ) -> Iterator[tuple[int, av.VideoFrame]]:
        """Yield (frame index, frame) from `keyframe` on, until a frame contradicts `packet_index`.

        A frame that is not requested may be omitted. For `keyframe` 0, the decoder must not have read anything yet.
        """
        packets: Iterator[av.Packet] = (packet for packet in self._container.demux(self.stream) if packet.size)
        if keyframe:
            self._container.seek(packet_index.pts_values[max(0, keyframe - _MAX_REORDER_DEPTH)], stream=self.stream)
            self._decoder.flush_buffers()
            packets = itertools.dropwhile(lambda packet: packet.pts != packet_index.pts_values[keyframe], packets)
        # Only H.264 guarantees that no frame refers to a non-reference frame.
        can_skip = packet_index.reordered and self._decoder.codec.canonical_name == "h264"

        def iter_packets_with_skipping() -> Iterator[av.Packet]:
            for packet in packets:
                frame_index = packet_index.find_frame_index(packet.pts)
                self._decoder.skip_frame = (
                    "DEFAULT" if frame_index is not None and is_requested(frame_index) else "NONREF"
                )
                yield packet

        expected_index = keyframe
        for frame in self._decode_packets(iter_packets_with_skipping() if can_skip else packets):
            frame_index = packet_index.find_frame_index(frame.pts)
            if expected_index == keyframe and frame_index is not None and frame_index < keyframe:
                continue  # a leading frame of an open GOP, whose references were not decoded
            if (
                self.is_damaged
                or frame_index is None
                or frame_index < expected_index
                or (keyframe and expected_index == keyframe and not frame.key_frame)
            ):
                return
            if frame_index > expected_index and (
                not can_skip or any(map(is_requested, range(expected_index, frame_index)))
            ):
                return
            yield frame_index, frame
            expected_index = frame_index + 1

    def count_packets(self) -> int:
        return sum(1 for _ in self._iter_packets())

    def build_index(self) -> PacketIndex | None:
        """Return None unless the file is complete, starts with a keyframe and has a unique PTS for each packet."""
        packets = [(packet.pts, packet.is_keyframe, packet.is_discard) for packet in self._iter_packets()]
        decode_order = [pts for pts, _, _ in packets if pts is not None]
        pts_values = sorted(set(decode_order))
        if (
            self.is_truncated
            or not pts_values
            or len(pts_values) < len(packets)
            or packets[0][:2] != (pts_values[0], True)
        ):
            return None
        displayed = sorted(
            (pts, is_keyframe) for pts, is_keyframe, discard in packets if pts is not None and not discard
        )
        keyframes = [frame_index for frame_index, (_, is_keyframe) in enumerate(displayed) if is_keyframe]
        time_base = float(self.stream.time_base or 0)
        return (
            PacketIndex([pts for pts, _ in displayed], time_base, keyframes, decode_order != pts_values)
            if displayed
            else None
        )

    def _decode_packets(self, packets: Iterable[av.Packet]) -> Iterator[av.VideoFrame]:
        started = False
        for packet in itertools.chain(packets, [None]):
            try:
                frames = self._decoder.decode(packet)
            except av.FFmpegError as error:
                self.has_oversize_frame |= self._is_oversize_error(error)
                self.is_damaged |= started or self.format != "mpegts"  # a recorded broadcast starts mid-frame
                continue
            for frame in frames:
                started = True
                self.is_damaged |= frame.is_corrupt
                yield frame

    def _is_oversize_error(self, error: av.FFmpegError) -> bool:
        """A decoder that exceeds `max_pixels` keeps the new frame size, or zeroes it with EINVAL. dav1d uses ERANGE."""
        if self._decoder.codec.canonical_name == "av1" and error.errno == errno.ERANGE:
            return True
        padded_area = (self._decoder.width + _STRIDE_ALIGNMENT) * self._decoder.height
        return padded_area > MAX_FRAME_PIXELS or (error.errno == errno.EINVAL and not padded_area)

    def _iter_packets(self) -> Iterator[av.Packet]:
        """Yield the stream's complete packets. Demuxers do not report truncation, so it is checked at the end."""
        end_time, max_duration, video_times = 0.0, 0.0, []
        time_bases = {stream.index: float(stream.time_base or 0) for stream in self._container.streams}
        try:
            for packet in self._container.demux():
                if not packet.size:
                    continue
                is_video = packet.stream_index == self.stream_info.stream_index
                if packet.pts is not None and (time_base := time_bases.get(packet.stream_index)):
                    start, duration = packet.pts * time_base, (packet.duration or 0) * time_base
                    end_time, max_duration = max(end_time, start + duration), max(max_duration, duration)
                    if is_video:
                        video_times.append(start)
                if packet.is_corrupt and self.format != "mpegts":  # MPEG-TS flags every splice of two recordings
                    self.is_truncated = True
                elif is_video:
                    yield packet
        except av.FFmpegError:
            self.is_truncated = True
        except IndexError:  # PyAV raises after the last packet if a stream appeared mid-file
            pass
        if self.format == MP4_FORMAT and len(entries := self.stream.index_entries):
            last = entries[len(entries) - 1]
            self.is_truncated |= last.pos + last.size > self._file_size
        if declared_duration := self._get_declared_duration():
            # The declared duration includes the audio's priming samples, which last about one packet.
            max_gap = np.diff(np.sort(video_times)).max(initial=max(max_duration, 1 / self.stream_info.fps))
            self.is_truncated |= bool(end_time + _DURATION_TOLERANCE + 1.5 * max_gap < declared_duration)
        self.is_truncated |= is_container_truncated(self._path, self.format)

    def _get_declared_duration(self) -> float | None:
        """Return the duration from the header, if it is not derived from the packets that are present."""
        if self.format == MP4_FORMAT:
            return read_fragmented_duration(self._path)
        return self.duration if self.format in (MATROSKA_FORMAT, "flv") else None


def _open_container(path: Path, probe: bool) -> InputContainer:
    """Open the file. `probe` decodes some frames to complete the header, which is most of the cost of opening."""
    if not path.stat().st_size:
        raise UnreadableInputError("the file is empty")
    container_options = {"protocol_whitelist": "file", "format_whitelist": _FORMATS} | (
        {} if probe else {"probesize": "32"}
    )
    options = _DECODER_OPTIONS | ({} if probe else {"skip_frame": "all"})
    try:
        return av.open(str(path), container_options=container_options, options=options)
    except av.FFmpegError as error:
        if isinstance(error, PermissionError):
            raise
        raise UnreadableInputError("not a video in a known format, or its header is damaged or missing") from None


def _select_video_stream(path: Path, container: InputContainer, stream_info: StreamInfo | None) -> av.VideoStream:
    streams = [s for s in container.streams.video if not s.disposition & av.stream.Disposition.attached_pic]
    if stream_info:
        streams = [stream for stream in streams if stream.index == stream_info.stream_index]
    if not streams:
        raise UnreadableInputError(
            "the file has audio but no video stream" if container.streams.audio else "the file has no video stream"
        )
    stream = _find_first_multiframe_stream(path, streams) if len(streams) > 1 else streams[0]
    if stream.codec_context is None:
        raise UnreadableInputError("the video codec is not supported")
    check_size((stream.codec_context.width, stream.codec_context.height), MAX_FRAME_PIXELS)
    return stream


def _find_first_multiframe_stream(path: Path, streams: list[av.VideoStream]) -> av.VideoStream:
    """Return the first stream with more than one frame. Cover art is not always flagged as such."""
    packet_counts = Counter[int]()
    with _open_container(path, probe=True) as container, contextlib.suppress(av.FFmpegError, IndexError):
        for packet in container.demux():
            packet_counts[packet.stream_index] += packet.size > 0
            if packet_counts[streams[0].index] > 1:
                break
    return max(streams, key=lambda stream: min(2, packet_counts[stream.index]))
