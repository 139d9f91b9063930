"""Pictures such as `shot_0001.png`, `shot_0002.png` ... as one clip."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from PIL import Image

from data.formats.images import read_rgb
from data.mesh.video import Clip, require_frame_size
from engines.errors import InputError

_NUMBERED = re.compile(r"(.*?)([0-9]+)([^0-9]*)", re.DOTALL)


def frame_number(path: Path) -> int | None:
    """The last run of digits before the ending."""
    return int(parts[2]) if (parts := _NUMBERED.fullmatch(path.stem)) else None


def renumbered(path: Path, digits: Callable[[str], str]) -> Path:
    return path.with_stem(_NUMBERED.sub(lambda parts: parts[1] + digits(parts[2]) + parts[3], path.stem, 1))


def find_sequences(paths: Iterable[Path]) -> dict[Path, list[Path]]:
    """Each name such as `shot_#.png` that two or more of `paths` share, with those in order of number."""
    sequences = defaultdict(list)
    for path in paths:
        if frame_number(path) is not None:
            sequences[renumbered(path, lambda _: "#")].append(path)
    return {
        name: sorted(frames, key=lambda path: frame_number(path) or 0)
        for name, frames in sequences.items()
        if len(frames) > 1
    }


def begins_a_sequence(path: Path) -> bool:
    """Whether the next two numbers are there, and the last is not."""

    def exists(step: int) -> bool:
        return renumbered(path, lambda digits: str(int(digits) + step).zfill(len(digits))).is_file()

    return frame_number(path) is not None and exists(1) and exists(2) and not exists(-1)


class NumberedFrames(Clip):
    """A frame keeps the number in its name, so one that is missing leaves a gap in time."""

    def __init__(self, paths: Sequence[Path], rate: float, stride: int, start: float, end: float | None) -> None:
        super().__init__(renumbered(paths[0], lambda _: "#"), stride, start, end)
        self._paths: dict[int, Path] = {}
        for path in paths:
            if (other := self._paths.setdefault(frame_number(path) or 0, path)) != path:
                raise InputError(f"{other} and {path} have the same frame number. Remove one.")
        self.size, self.rate = read_rgb(paths[0]).size, rate
        self.duration = (max(self._paths) - min(self._paths) + 1) / rate
        require_frame_size(paths[0], *self.size)

    def _read(self, path: Path, size: tuple[int, int]) -> Image.Image:
        if (image := read_rgb(path)).size != self.size:
            raise InputError(
                f"{path} is {image.width}×{image.height}, but the first frame is {self.size[0]}×{self.size[1]}. If "
                "these are separate photos, leave task.inference.video.frame_rate unset."
            )
        return image.resize(size, Image.Resampling.BOX)

    def _pictures(self, size: tuple[int, int]) -> Iterator[tuple[int, float, Callable[[], Image.Image]]]:
        first = min(self._paths)
        for number, path in sorted(self._paths.items()):
            yield number, (number - first) / self.rate, partial(self._read, path, size)
