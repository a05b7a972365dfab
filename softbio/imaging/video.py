"""Video decoding: one frame at a time, upright, with the file's timestamps."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from softbio.errors import VideoError, summarise_error
from softbio.imaging.read import MIN_SIDE, Pixels

MAX_PIXELS = 8192 * 4320
FORMAT_NAMES = "MP4, MOV, WebM, MKV, AVI, MPEG-TS, GIF, or raw H.264 or HEVC"

# Other containers, such as playlists, can make FFmpeg open further files and URLs.
_CONTAINER_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,mpegts,gif,h264,hevc",
    "protocol_whitelist": "none",
}
_THUMBNAIL_SIDE = 96
# The HDR transfer characteristics.
_PQ = 16
_HLG = 18
# Matrix coefficients, as ITU-T H.273 numbers them.
BT709 = 1
_UNSPECIFIED = 2
_YCGCO = 8
_FULL_RANGE = 2
_YCGCO_TO_RGB = np.array([[1, -1, 1], [1, 1, 0], [1, -1, -1]], np.float32)
# Converts from BT.2020 primaries to sRGB primaries.
_TO_SRGB = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
)
# A clip is truncated if it ends this many seconds before its declared duration.
_TRUNCATION_TOLERANCE = 0.5
# A key frame whose timestamp decreases by more than this many seconds starts a new recording.
_DISCONTINUITY_SECONDS = 1


@dataclass(frozen=True, eq=False)
class Frame:
    #: Zero-based.
    index: int
    #: In seconds from the first frame.
    time: float
    _decoded: Any = field(repr=False)
    #: The pixel aspect ratio, width over height.
    _aspect: float
    #: 2 x 2: maps a stored pixel's row vector (x, y) to its displayed position.
    _display_matrix: np.ndarray = field(repr=False)

    @cached_property
    def pixels(self) -> Pixels:
        pixels = self._to_pixels(round(self._decoded.width * self._aspect), self._decoded.height)
        return _from_hlg(pixels) if self._decoded.color_trc == _HLG else pixels

    @cached_property
    def thumbnail(self) -> Pixels:
        """A small square copy, whatever the frame's shape."""
        return self._to_pixels(_THUMBNAIL_SIDE, _THUMBNAIL_SIDE, interpolation="AREA")

    def to_greyscale(self, max_side: int) -> np.ndarray:
        """Return a greyscale copy, downscaled to at most ``max_side`` pixels per side."""
        size = self._decoded.width, self._decoded.height
        width, height = (math.ceil(side * min(1, max_side / max(size))) for side in size)
        return cv2.cvtColor(self._to_pixels(width, height), cv2.COLOR_RGB2GRAY)

    def _to_pixels(self, width: int, height: int, **options: str) -> Pixels:
        pixels = _convert_to_rgb(self._decoded, width=width, height=height, **options)
        matrix = self._display_matrix
        if abs(matrix[0, 1]) > abs(matrix[0, 0]):
            pixels, matrix = pixels.swapaxes(0, 1), matrix[::-1]
        x_step, y_step = np.where(matrix.diagonal() < 0, -1, 1)
        return np.ascontiguousarray(pixels[::y_step, ::x_step])


class Clip:
    """A video file. The constructor validates it without decoding a frame."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        if not isinstance(source, str | os.PathLike):
            raise VideoError(
                f"The video source has the unsupported type {type(source).__name__}. Pass a path."
            )
        self.path = Path(source)
        #: Messages for the user about skipped or missing frames, set by ``iter_frames``.
        self.notes: list[str] = []
        self._skipped_count, self._has_read_error = 0, False
        with self._open_stream() as (container, stream):
            #: The stored width and height.
            self.size: tuple[int, int] = stream.codec_context.width, stream.codec_context.height
            #: The video stream's duration in seconds, or 0 if it is undeclared.
            self.duration = _read_duration(container, stream)
            if stream.codec_context.color_trc == _PQ:
                raise VideoError(f"{self.path.name!r} is an HDR clip (PQ). Export it as SDR.")
        if min(self.size) < MIN_SIDE or self.size[0] * self.size[1] > MAX_PIXELS:
            raise VideoError(
                "{!r} has {} x {} pixels. Use a clip from {} pixels a side, up to 8K.".format(
                    self.path.name, *self.size, MIN_SIDE
                )
            )

    def iter_frames(self) -> Iterator[Frame]:
        """Yield every decodable frame in order, then set ``notes``."""
        frame = None
        with self._open_stream() as (container, stream):
            for frame in self._decode_frames(container, stream):
                yield frame
            if not frame:
                raise VideoError(
                    f"{self.path.name!r} has no frame that can be read. Copy it again."
                )
            end_time = frame.time + _get_frame_duration(frame._decoded, stream)
        self.notes = []
        if self._skipped_count:
            self.notes.append(f"Frames skipped as undecodable: {self._skipped_count:,}.")
        # Skipped frames at the start shift every time, and those at the end are already reported.
        skipped_seconds = self._skipped_count * (end_time / (frame.index + 1))
        if self._has_read_error or (
            end_time + skipped_seconds < self.duration - _TRUNCATION_TOLERANCE
        ):
            self.notes.append(f"The clip is cut off after {frame.time:.1f} s. That part is kept.")

    def read_frame_at(self, time: float) -> Frame:
        """Return the frame that is displayed at ``time`` seconds. Its index is meaningless."""
        import av

        with self._open_stream() as (container, stream), suppress(av.FFmpegError):
            first_frame = next(self._decode_frames(container, stream), None)
            # These formats have no index of key frames, and may have no usable timestamps.
            if first_frame and container.format.name not in ("mpegts", "gif", "h264", "hevc"):
                origin = first_frame._decoded.time or 0
                container.seek(int((origin + time) / stream.time_base), stream=stream)
                if frame := _find_frame_at(self._decode_frames(container, stream, origin), time):
                    return frame
        frame = _find_frame_at(self.iter_frames(), max(time, 0))
        assert frame  # ``iter_frames`` raises if there is no frame, and the first has time 0.
        return frame

    def _decode_frames(
        self, container: Any, stream: Any, origin: float | None = None
    ) -> Iterator[Frame]:
        """Yield frames, timed from the timestamp ``origin``, or from the first frame's."""
        aspect, frame, next_time = float(stream.sample_aspect_ratio or 1), None, 0.0
        for index, decoded in enumerate(self._decode_packets(container, stream)):
            time = next_time
            if decoded.time is not None:
                if origin is None or (
                    decoded.key_frame and decoded.time - origin < next_time - _DISCONTINUITY_SECONDS
                ):
                    origin = decoded.time - next_time
                time = decoded.time - origin
            if frame:
                time, matrix = max(time, frame.time + 1e-4), frame._display_matrix
            else:
                matrix = _read_display_matrix(decoded)
            next_time = time + _get_frame_duration(decoded, stream)
            yield (frame := Frame(index, time, decoded, aspect, matrix))

    def _decode_packets(self, container: Any, stream: Any) -> Iterator[Any]:
        """Yield PyAV's frames, then set the count of packets that gave none."""
        import av

        # Without a valid reference frame, a decoder may drop packets and raise no error.
        has_reference, frame_count, untimed_count = False, 0, 0
        pending_pts: set[int] = set()
        self._has_read_error = False
        try:
            for packet in container.demux(stream):
                try:
                    frames, is_damaged = packet.decode(), False
                except av.FFmpegError:
                    frames, is_damaged = [], True
                has_reference = not is_damaged and (has_reference or packet.is_keyframe)
                if packet.size and not (has_reference or packet.is_discard):
                    if packet.pts is not None:
                        pending_pts.add(packet.pts)
                    elif is_damaged or not (frame_count or frames):
                        untimed_count += 1
                pending_pts.difference_update(decoded.pts for decoded in frames)
                frame_count += len(frames)
                yield from frames
        except av.FFmpegError:
            self._has_read_error = True
        self._skipped_count = len(pending_pts) + untimed_count

    @contextmanager
    def _open_stream(self) -> Iterator[tuple[Any, Any]]:
        import av

        if not self.path.is_file():
            raise VideoError(f"There is no file at {str(self.path)!r}. Check the path.")
        with self.path.open("rb") as file:
            try:
                container = av.open(file, "r", container_options=_CONTAINER_OPTIONS)
            except (av.FFmpegError, OSError) as error:
                raise VideoError(
                    f"{self.path.name!r} is not a clip that softbio can read, or is cut off before "
                    f"its index ({summarise_error(error).partition(':')[0]}). Use {FORMAT_NAMES}."
                ) from None
            with container:
                cover_art = av.stream.Disposition.attached_pic
                streams = [
                    stream
                    for stream in container.streams.video
                    if not stream.disposition & cover_art
                ]
                if not (streams and streams[0].codec_context):
                    raise VideoError(f"{self.path.name!r} has no picture stream. Use a video.")
                yield container, streams[0]


def _read_duration(container: Any, stream: Any) -> float:
    """Return the duration of ``stream`` in seconds, or 0 if it is undeclared."""
    import av

    if stream.duration:
        return float(stream.duration * stream.time_base)
    # Matroska declares end times: each stream's in an optional tag, and the latest in its header.
    if match := re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.metadata.get("DURATION", "")):
        end_time = 3600 * int(match[1]) + 60 * int(match[2]) + float(match[3])
    elif len(container.streams) == 1:
        end_time = (container.duration or 0) / av.time_base
    else:
        end_time = 0
        with suppress(av.FFmpegError):  # ``iter_frames`` reports it.
            for packet in container.demux(stream):
                end_pts = (packet.pts or 0) + (packet.duration or 0)
                end_time = max(end_time, float(end_pts * stream.time_base))
    return max(0, end_time - float((stream.start_time or 0) * stream.time_base))


def _get_frame_duration(decoded: Any, stream: Any) -> float:
    return float(decoded.duration * stream.time_base) or float(1 / (stream.guessed_rate or 25))


def _find_frame_at(frames: Iterator[Frame], time: float) -> Frame | None:
    """Return the last of ``frames`` that starts by ``time``."""
    current_frame = None
    for frame in frames:
        if frame.time > time + 1e-3:
            break
        current_frame = frame
    return current_frame


def _read_display_matrix(decoded: Any) -> np.ndarray:
    side_data = decoded.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return np.eye(2)
    return np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)[:2, :2]


def _convert_to_rgb(decoded: Any, **options: Any) -> Pixels:
    """Convert PyAV's frame ``decoded`` to RGB. ``options`` are those of its ``reformat``."""
    if decoded.colorspace == _YCGCO:
        # FFmpeg lacks this matrix, so it only resamples the planes, and expands their range.
        planes = decoded.to_ndarray(
            format="yuv444p",
            src_colorspace=BT709,
            dst_colorspace=BT709,
            dst_color_range=_FULL_RANGE,
            **options,
        )
        rgb = (np.moveaxis(planes, 0, 2) - np.float32([0, 128, 128])) @ _YCGCO_TO_RGB.T
        return np.asarray(rgb.clip(0, 255), np.uint8)
    # FFmpeg assumes BT.601 for an untagged frame, but cameras and players use BT.709 for HD.
    short_side, long_side = sorted((decoded.width, decoded.height))
    if decoded.colorspace == _UNSPECIFIED and (long_side >= 1280 or short_side > 576):
        options["src_colorspace"] = BT709
    try:
        return np.asarray(decoded.to_ndarray(format="rgb24", **options))
    except OSError as error:
        raise VideoError(
            f"The clip has the unsupported colour matrix {decoded.colorspace} or pixel format "
            f"{decoded.format.name}. Export it as BT.709."
        ) from error


def _from_hlg(pixels: Pixels) -> Pixels:
    """Convert HLG ``pixels``, as phones record them, to sRGB. Reference white maps to 255."""
    signal = np.arange(256) / 255
    light = np.where(
        signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.5599) / 0.17883) + 0.28467) / 12
    )
    linear = cv2.transform(cv2.LUT(pixels, (light / 0.265).astype(np.float32)), _TO_SRGB)
    return np.asarray(cv2.convertScaleAbs(cv2.pow(linear.clip(0, 1), 1 / 2.2), alpha=255))
