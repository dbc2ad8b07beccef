"""MP4 files, encoded by PyAV a frame at a time."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rolloutd.errors import UsageError

try:
    import av
except ImportError as error:
    raise UsageError(f"writing video needs PyAV ({error}); run `pip install 'rolloutd[video]'`") from error

_ENCODERS = {"av1": "libsvtav1", "h264": "libx264"}
# These are FFmpeg's numbers for BT.601 and for the limited range, to which it converts RGB.
_BT601, _LIMITED_RANGE = 6, 1


@dataclass(frozen=True)
class Encoding:
    """`codec` is "av1" or "h264". The other fields are the encoder's options."""

    codec: str
    crf: int
    preset: int | str
    key_frame_interval: int

    def pixel_format(self, height: int, width: int) -> str:
        """H.264 can halve the resolution of colours only where both sides are even."""
        return "yuv444p" if self.codec == "h264" and (height % 2 or width % 2) else "yuv420p"


class Mp4Writer:
    """Frame k has exactly the time k / fps. The file is whole only after `finish`, and must be closed in any case."""

    def __init__(self, path: Path, height: int, width: int, fps: int | Fraction, encoding: Encoding) -> None:
        if (encoder := _ENCODERS[encoding.codec]) not in av.codecs_available:
            raise UsageError(f"this PyAV was built without {encoder}; install its wheel from PyPI, which has it")
        # SVT-AV1 would print its settings for each file. At this level it prints only errors.
        os.environ.setdefault("SVT_LOG", "1")
        self.frames = self.size = 0
        self._holds_frames = False
        self._described = f"frames of {height}x{width} at {fps} fps as {encoding.codec}"
        self._advice = "--images h264 takes more sizes and rates" if encoding.codec == "av1" else "check --fps"
        # The index goes at the front, so that a player can start before it has the whole file.
        self._container = av.open(str(path.absolute()), "w", format="mp4", options={"movflags": "+faststart"})
        options = {"crf": str(encoding.crf), "preset": str(encoding.preset), "g": str(encoding.key_frame_interval)}
        stream = self._container.add_stream(encoder, fps, options)
        assert isinstance(stream, av.VideoStream)
        stream.height, stream.width, stream.pix_fmt = height, width, encoding.pixel_format(height, width)
        # Without these a browser guesses by the size, and shifts the colours of large frames.
        stream.codec_context.colorspace, stream.codec_context.color_range = _BT601, _LIMITED_RANGE
        self._stream = stream

    def add(self, picture: NDArray[np.uint8]) -> None:
        """`picture` is `[height, width, 3]`."""
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), "rgb24")
        frame.pts = self.frames
        self._encode(frame)
        self.frames += 1
        self._holds_frames = True

    def finish(self) -> None:
        self._holds_frames = False
        self._encode(None)
        self.close()

    def close(self) -> None:
        with self._encoding():
            if self._holds_frames:
                # The file is given up, but SVT-AV1 prints an error unless it is told that the frames have ended.
                self._holds_frames = False
                self._stream.encode(None)
            self._container.close()

    def _encode(self, frame: av.VideoFrame | None) -> None:
        with self._encoding():
            for packet in self._stream.encode(frame):
                self.size += packet.size
                self._container.mux(packet)

    @contextmanager
    def _encoding(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            raise  # `ExportTarget` explains a full disk and its like.
        except av.FFmpegError as error:
            raise UsageError(f"cannot encode {self._described}: {error}; {self._advice}") from error
