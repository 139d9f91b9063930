"""What an infer func is given: one input, and the place for its files."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from engines.files import digest

T = TypeVar("T")

_LONGEST_NAME = 255  # bytes, on every usual file system
_KEPT_START = 160  # bytes of an input's name that begin a shortened output name


@dataclass(frozen=True)
class InferInput:
    """One line of `predictions.jsonl`. `path` and `also_reads` are files, or folders that count with all they hold."""

    name: str  # the line's `input`: a POSIX path relative to the input folder
    path: Path
    # Whatever else decides the result; a change to one redoes this input. As a mapping, each with its role.
    also_reads: tuple[Path, ...] | Mapping[str, Path] = ()
    values: Mapping[str, Any] = field(default_factory=dict)  # JSON values for the line, error lines included
    tag: str = ""  # tells apart inputs that share a name; part of their output files' names
    listed_in: Path | None = field(default=None, kw_only=True)  # a table that names it, which is thus not passed over
    alone: bool = field(default=False, kw_only=True)  # never in a batch with others: a video, a survey

    @property
    def key(self) -> str:
        return f"{self.name}.{self.tag}" if self.tag else self.name


def files_of(item: InferInput) -> dict[str, Path]:
    """All that it reads, by role."""
    others = item.also_reads.items() if isinstance(item.also_reads, Mapping) else enumerate(item.also_reads)
    return {"": item.path} | {str(role): path for role, path in others}


class Outputs:
    """Names an input's output files, so that they mirror the input tree, and lists them on its line."""

    def __init__(self, folder: Path, item: InferInput) -> None:
        self._folder = folder
        self.item = item
        self.files: dict[str, str] = {}
        self.warnings: list[str] = []

    @property
    def folder(self) -> Path:
        return self._folder

    def path(self, kind: str, suffix: str, file_name: str | None = None) -> Path:
        """Where to write the output `kind`: `sub/a.jpg` and ("overlay", ".png") give `sub/a.jpg.overlay.png`.

        `file_name` replaces the last part, for formats that prescribe a name; keeping it unique is up to the caller.
        """
        # A list file may point outside the input folder; its outputs still stay inside the output folder.
        parts = ["_up_" if part == ".." else part for part in Path(self.item.key.lstrip("/")).parts]
        stem = parts.pop() if parts else self.item.path.resolve().name  # "." is the input folder itself
        relative = Path(*parts, "_").with_name(file_name or _fitting(stem, f".{kind}{suffix}"))
        if relative.as_posix() not in self.files.values():
            self._claim(relative.as_posix())
        self.files[kind] = relative.as_posix()
        (self.folder / relative).parent.mkdir(parents=True, exist_ok=True)
        return self.folder / relative

    def _claim(self, name: str) -> None:
        """Before a file is written at this name."""

    def write(self, kind: str, suffix: str, func: Callable[[Path], object]) -> None:
        """Call `func` with `path(kind, suffix)`, on another thread while the model goes on.

        `func` must own its data and draw no random numbers. It is not called when nobody will keep the file.
        """
        func(self.path(kind, suffix))

    def warn(self, text: str) -> None:
        """`engines.warn` for this input, for where several are at hand, as in `infer_batch`."""
        self.warnings.append(text)

    def progress(self, parts: Iterable[T], total: int | None = None, unit: str = "part") -> Iterator[T]:
        """Go through the frames or tiles of a long input, showing how far it is. A stop signal ends it between two."""
        return iter(parts)


def _fitting(stem: str, ending: str) -> str:
    encoded = os.fsencode(stem)
    if len(encoded) + len(os.fsencode(ending)) <= _LONGEST_NAME:
        return stem + ending
    return f"{encoded[:_KEPT_START].decode(errors='ignore')}~{digest(encoded)[:12]}{ending}"
