"""Convert decoded video frames to upright pixels: cropping, scaling, color conversion and tone mapping."""

import re
import threading
from dataclasses import dataclass
from functools import cache

import av
import cv2
import numpy as np
from av.filter import Graph
from av.video.reformatter import VideoReformatter

from coseg_torch.media.source import Box, Size

_NEAREST_MATRIX = {3: 2} | dict.fromkeys((8, *range(10, 256)), 9)  # swscale rejects these rare color matrices
_UNSPECIFIED, _BT2020 = 2, 9  # FFmpeg's enum values for color primaries
_HDR_KNEE_AND_WHITE = {16: (0.52, 0.58), 18: (0.64, 0.75)}
"""For the PQ and HLG transfer curves: the signal above which highlights are compressed, and reference white."""
_TILE_SIZE = 128  # of the tone mapper's input, in pixels
_PLANAR_8_BIT = re.compile(r"yuv[aj]?4\d\dp|nv12|gray")
_tone_map_lock = threading.Lock()


@dataclass(frozen=True)
class Orientation:
    """The transform from a stored frame to the upright frame: a transpose, then flips."""

    transpose: bool = False
    flip_x: bool = False
    flip_y: bool = False

    @staticmethod
    def from_frame(frame: av.VideoFrame) -> "Orientation":
        """Read the orientation from the frame's display matrix."""
        try:
            matrix = frame.side_data.get("DISPLAYMATRIX")
        except ValueError:  # a side data type that PyAV does not know
            matrix = None
        if matrix is None:
            quarter_turns = round(frame.rotation / 90) % 4
            return Orientation(quarter_turns in (1, 3), quarter_turns in (2, 3), quarter_turns in (1, 2))
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        return Orientation(True, c < 0, b < 0) if abs(b) > abs(a) else Orientation(False, a < 0, d < 0)

    def transform_size(self, size: Size) -> Size:
        """Convert a stored size to the upright size, or the reverse."""
        return (size[1], size[0]) if self.transpose else size

    def to_stored_box(self, box: Box, size: Size) -> Box:
        """Map a box in an upright frame of `size` to the stored frame."""
        x, y, width, height = box
        x, y = size[0] - x - width if self.flip_x else x, size[1] - y - height if self.flip_y else y
        return (y, x, height, width) if self.transpose else (x, y, width, height)

    def apply_to_view(self, pixels: np.ndarray) -> np.ndarray:
        pixels = pixels.T if self.transpose else pixels
        return pixels[:: -1 if self.flip_y else 1, :: -1 if self.flip_x else 1]

    def apply_to_pixels(self, pixels: np.ndarray) -> np.ndarray:
        pixels = cv2.transpose(pixels) if self.transpose else pixels
        if self.flip_x or self.flip_y:
            pixels = cv2.flip(pixels, -1 if self.flip_x and self.flip_y else int(self.flip_x))
        return np.ascontiguousarray(pixels)


class FrameConverter:
    """Caches scalers and crop filters for one pass over a stream, because creating one costs more than applying it."""

    def __init__(self, orientation: Orientation) -> None:
        self._orientation, self._scaler, self._color_converter = orientation, VideoReformatter(), VideoReformatter()
        self._crop_graphs: dict[object, Graph] = {}

    def to_gray(self, frame: av.VideoFrame) -> np.ndarray:
        """Return upright uint8 [H, W] at full resolution."""
        frame.colorspace = _NEAREST_MATRIX.get(frame.colorspace, frame.colorspace)
        gray = self._color_converter.reformat(frame, format="gray", dst_color_range="JPEG", threads=1)
        return self._orientation.apply_to_pixels(gray.to_ndarray())

    def get_luma(self, frame: av.VideoFrame) -> np.ndarray:
        """Return upright uint8 [H, W] intensities in the stream's own range, without a copy for 8-bit YUV."""
        if not _PLANAR_8_BIT.fullmatch(frame.format.name):
            return self.to_gray(frame)
        plane = frame.planes[0]
        luma = np.frombuffer(plane, np.uint8)[: plane.height * plane.line_size].reshape(plane.height, -1)  # type: ignore[call-overload]
        return self._orientation.apply_to_view(luma[:, : plane.width])

    def to_rgb(self, frame: av.VideoFrame, box: Box, size: Size) -> np.ndarray:
        """Return the upright `box`, resized to `size`, as uint8 [H, W, 3]."""
        frame.colorspace = _NEAREST_MATRIX.get(frame.colorspace, frame.colorspace)
        upright_size, (width, height) = (
            self._orientation.transform_size((frame.width, frame.height)),
            self._orientation.transform_size(size),
        )
        if box[2:] != upright_size:
            frame = self._crop_frame(frame, self._orientation.to_stored_box(box, upright_size))
        if frame.color_trc in _HDR_KNEE_AND_WHITE:
            signal = self._color_converter.reformat(frame, width, height, "rgb48le", threads=1).to_ndarray()
            return self._orientation.apply_to_pixels(_tone_map(signal, frame.color_trc, frame.color_primaries))
        if frame.format.name in ("yuv420p", "yuvj420p") and not width % 2 and not height % 2:
            # Scaling and color conversion each have a fast path; separately they take a third of the combined time.
            frame = self._scaler.reformat(frame, width, height, threads=1)
        return self._orientation.apply_to_pixels(
            self._color_converter.reformat(frame, width, height, "rgb24", threads=1).to_ndarray()
        )

    def _crop_frame(self, frame: av.VideoFrame, box: Box) -> av.VideoFrame:
        """Return a view of `box`, for any pixel format."""
        frame_format = frame.width, frame.height, frame.format.name, frame.colorspace, frame.color_range
        if (frame_format, box) not in self._crop_graphs:
            self._crop_graphs[frame_format, box] = _build_filter_graph(
                frame, ("crop", "x={}:y={}:w={}:h={}:exact=1".format(*box))
            )
        return _apply_filter_graph(self._crop_graphs[frame_format, box], frame)


def _build_filter_graph(frame: av.VideoFrame, *filters: tuple[str, str]) -> Graph:
    """Chain FFmpeg filters for frames with the size and format of `frame`."""
    graph = Graph()
    graph.threads = 1
    frame_format = f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1/25"
    buffer = graph.add("buffer", f"{frame_format}:colorspace={frame.colorspace}:range={frame.color_range}")
    graph.link_nodes(
        buffer, *(graph.add(*name_and_args) for name_and_args in filters), graph.add("buffersink")
    ).configure()
    return graph


def _apply_filter_graph(graph: Graph, frame: av.VideoFrame) -> av.VideoFrame:
    graph.vpush(frame)
    return graph.vpull()


@cache
def _build_tone_mapper(transfer: int, primaries: int) -> tuple[np.ndarray, av.VideoFrame, Graph]:
    """Return a highlight compression curve, a reusable input tile, and FFmpeg's HDR-to-SDR graph for that tile.

    The graph clips everything above reference white, so the curve first compresses the highlights below it.
    """
    (knee, white), signal = _HDR_KNEE_AND_WHITE[transfer], np.linspace(0, 1, 1 << 16)
    curve = np.where(signal > knee, white - (white - knee) * np.exp((knee - signal) / (white - knee)), signal)
    tile = av.VideoFrame(_TILE_SIZE, _TILE_SIZE, "rgb48le")
    tile.color_trc, tile.color_primaries = transfer, primaries
    tile.colorspace, tile.color_range = 0, 2  # full-range RGB
    graph = _build_filter_graph(tile, ("scale", "out_transfer=bt709:out_primaries=bt709"), ("format", "rgb24"))
    return np.rint(curve * 65535).astype("<u2"), tile, graph


def _tone_map(signal: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """Convert 16-bit HDR RGB to uint8 SDR RGB.

    FFmpeg takes seconds to build its color table and rebuilds it for each size, so all pixels pass through one tile.
    """
    with _tone_map_lock:
        curve, tile, graph = _build_tone_mapper(transfer, _BT2020 if primaries == _UNSPECIFIED else primaries)
        tiles = np.resize(curve[signal], (-(-signal.size // (3 * _TILE_SIZE**2)), _TILE_SIZE, _TILE_SIZE, 3))
        mapped = np.empty(tiles.shape, np.uint8)
        for index, values in enumerate(tiles):
            tile.planes[0].update(values.tobytes())
            mapped[index] = _apply_filter_graph(graph, tile).to_ndarray()
    return mapped.ravel()[: signal.size].reshape(signal.shape)
