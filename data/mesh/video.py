"""Reading videos as phones and cameras save them, and writing H.264, through PyAV."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from data.mesh.hdr import tone_mapped
from engines.errors import InputError

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".webm", ".mkv", ".avi")
MAX_FRAME_PIXELS = 8192 * 4352  # 8K
TICK = Fraction(1, 90_000)  # of the written video's clock, in seconds


@dataclass(frozen=True)
class Frame:
    number: int  # in a video: from 0, among all its frames in the order that they are shown
    time: float  # seconds since the first frame
    image: Image.Image  # upright, with square pixels


def require_frame_size(path: Path, width: int, height: int) -> None:
    if width * height > MAX_FRAME_PIXELS:
        raise InputError(f"{path} has frames of {width}×{height}; the limit is 8192×4352 (8K). Scale it down.")


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    import av

    # A file object, because FFmpeg would read a name such as `rtp:1.mp4` as an address; the list of formats keeps a
    # playlist that is named like a video from opening other files.
    with path.open("rb") as file:
        try:
            container = av.open(file, options={"format_whitelist": "mov,matroska,avi,mpegts"}, metadata_errors="ignore")
        except (av.FFmpegError, OSError) as error:
            raise InputError(
                f"{path} is not a readable video ({error.strerror}). An MP4 or MOV that was cut off before its index "
                "was written cannot be opened. Replace or remove it."
            ) from error
        with container:
            stream: Any = container.streams.best("video")
            if stream is None:
                raise InputError(f"{path} holds no pictures. Remove it.")
            require_frame_size(path, stream.width, stream.height)
            stream.codec_context.options = {"max_pixels": str(2 * MAX_FRAME_PIXELS)}  # a header can understate
            yield container, stream


def _display_axes(frame: Any, path: Path) -> np.ndarray:
    """(2, 2) of 0 and ±1: the rows are where the stored picture's x and y point on the screen."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    axes = np.eye(2) if matrix is None else np.frombuffer(matrix, np.int32).reshape(3, 3)[:2, :2].astype(float)
    axes = axes / np.linalg.norm(axes, axis=1, keepdims=True).clip(1e-9)
    if np.abs(axes - axes.round()).max() > 0.02 or not np.linalg.det(axes.round()):
        raise InputError(f"{path} is to be shown at a slant, which is not supported. Encode it again with ffmpeg.")
    return axes.round()


def _as_shown(frame: Any, size: tuple[int, int], axes: np.ndarray) -> Image.Image:
    on_its_side = not axes[0, 0]
    width, height = size[::-1] if on_its_side else size
    pixels = frame.to_ndarray(format="rgb24", interpolation="AREA", width=width, height=height)
    image = tone_mapped(Image.fromarray(pixels), frame.color_trc)
    turns = (Image.Transpose.TRANSPOSE, Image.Transpose.FLIP_LEFT_RIGHT, Image.Transpose.FLIP_TOP_BOTTOM)
    for turn, is_needed in zip(turns, (on_its_side, *(axes.sum(0) < 0)), strict=True):
        image = image.transpose(turn) if is_needed else image
    return image


@dataclass
class Clip(ABC):
    """Every `stride`-th frame between `start` and `end` seconds. Frames are decoded as they are asked for."""

    path: Path
    stride: int = 1
    start: float = 0
    end: float | None = None
    size: tuple[int, int] = field(init=False)  # width and height as a player shows them
    rate: float = field(init=False)  # the mean frames a second
    duration: float | None = field(init=False)  # as the file states it
    damage: str | None = field(init=False, default=None)  # what the last pass over the frames found wrong

    @abstractmethod
    def _pictures(self, size: tuple[int, int]) -> Iterator[tuple[int, float, Callable[[], Image.Image]]]:
        """Every frame's number and time, and the means to get its picture at `size`."""

    def shrunk_size(self, long_side: int | None) -> tuple[int, int]:
        zoom = min(1, (long_side or math.inf) / max(self.size))
        return max(1, round(self.size[0] * zoom)), max(1, round(self.size[1] * zoom))

    @property
    def expected_frames(self) -> int | None:
        if self.duration is None:
            return None
        seconds = min(self.duration, self.end or math.inf) - self.start
        return max(1, math.ceil(round(seconds * self.rate) / self.stride))

    def frames(self, long_side: int | None = None) -> Iterator[Frame]:
        """Shrunk to at most `long_side`."""
        self.damage, time, within = None, 0.0, 0
        for number, time, picture in self._pictures(self.shrunk_size(long_side)):
            if self.end is not None and time >= self.end:
                break
            if time >= self.start:
                if within % self.stride == 0:
                    yield Frame(number, time, picture())
                within += 1
        if not within:
            raise InputError(
                f"{self.path} has no frame between task.inference.video.start ({self.start} s) and its end; frames "
                f"were read up to {time:.2f} s. Change the range."
            )


@dataclass
class Video(Clip):
    def __post_init__(self) -> None:
        import av

        with _opened(self.path) as (container, stream):
            self.rate = float(stream.average_rate or stream.guessed_rate or 30)
            self.duration = _stated_duration(container, stream)
            try:
                first = next(container.decode(stream))
            except (av.FFmpegError, StopIteration) as error:
                raise InputError(f"{self.path} has no frame that can be decoded. Replace or remove it.") from error
            width, height = max(1, round(first.width * (stream.sample_aspect_ratio or 1))), first.height
            self._axes = _display_axes(first, self.path)
            self.size = (width, height) if self._axes[0, 0] else (height, width)

    def _decoded(self, container: Any, stream: Any) -> Iterator[Any]:
        """Passes over packets that cannot be decoded, and ends where the file can no longer be read."""
        import av

        try:
            for packet in container.demux(stream):
                try:
                    yield from packet.decode()
                except av.InvalidDataError:
                    self.damage = "has damaged frames, which were passed over"
        except av.FFmpegError as error:
            self.damage = f"cannot be read to its end ({error.strerror})"

    def _pictures(self, size: tuple[int, int]) -> Iterator[tuple[int, float, Callable[[], Image.Image]]]:
        """Frames before `start` are decoded too, since only that numbers them truly."""
        origin, time, gap = None, -1 / self.rate, 1 / self.rate
        with _opened(self.path) as (container, stream):
            for number, frame in enumerate(self._decoded(container, stream)):
                origin = (frame.time or 0.0) if origin is None else origin
                stamp = -math.inf if frame.time is None else frame.time - origin
                step = stamp - time if stamp > time else 1 / self.rate  # a clock that stalls or runs back is ignored
                time, gap = round(time + step, 9), max(gap, step)
                yield number, time, partial(_as_shown, frame, size, self._axes)
        if self.duration and time + 2 * gap + 0.1 < self.duration:
            self.damage = f"is cut off: it ends at {time:.2f} s, of the {self.duration:.2f} s that it states"


def _stated_duration(container: Any, stream: Any) -> float | None:
    """Of the pictures alone where the file says, since the sound may last longer."""
    if stream.duration:
        return float(stream.duration * stream.time_base)
    if clock := stream.metadata.get("DURATION"):  # Matroska's HH:MM:SS.fraction, at which the stream ends
        end = sum(float(part) * 60**place for place, part in enumerate(reversed(clock.split(":"))))
        return end - float((stream.start_time or 0) * stream.time_base)
    return container.duration / 1e6 if container.duration and len(container.streams) == 1 else None


class VideoWriter:
    """An MP4 whose frames keep their own times. Use it in a `with`."""

    def __init__(self, path: Path, rate: float) -> None:
        import av

        self._file = path.open("wb")
        self._container = av.open(self._file, "w", format="mp4")
        options = {"preset": "superfast", "crf": "24"}
        self._stream = self._container.add_stream("libx264", Fraction(rate).limit_denominator(1001), options)
        self._stream.codec_context.time_base = TICK
        self._origin: float | None = None

    def __enter__(self) -> "VideoWriter":
        return self

    def write(self, pixels: np.ndarray, time: float) -> None:
        import av

        if self._origin is None:
            self._origin = time
            self._stream.height, self._stream.width = (max(2, side // 2 * 2) for side in pixels.shape[:2])  # for 4:2:0
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
        frame.pts, frame.time_base = round((time - self._origin) / TICK), TICK
        self._container.mux(self._stream.encode(frame))

    def __exit__(self, *exception: object) -> None:
        with self._file, self._container:
            if self._origin is not None:
                self._container.mux(self._stream.encode())
