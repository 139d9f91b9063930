"""What an infer func is given: one input, and the place for its files."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class InferInput:
    """One line of `predictions.jsonl`."""

    name: str  # the line's `input`: a POSIX path relative to the input folder
    path: Path
    also_reads: tuple[Path, ...] = ()  # other files that decide the result; a change to one redoes this input
    values: Mapping[str, Any] = field(default_factory=dict)  # JSON values for the line, error lines included
    tag: str = ""  # tells apart inputs that share a name; part of their output files' names

    @property
    def key(self) -> str:
        return f"{self.name}.{self.tag}" if self.tag else self.name


class Outputs:
    """Names an input's output files, so that they mirror the input tree, and lists them on its line."""

    def __init__(self, folder: Path, item: InferInput) -> None:
        self.folder = folder
        self.files: dict[str, str] = {}
        # A list file may point outside the input folder; its outputs still stay inside the output folder.
        self._stem = Path(*("_up_" if part == ".." else part for part in Path(item.key.lstrip("/")).parts))

    def path(self, kind: str, suffix: str, file_name: str | None = None) -> Path:
        """Where to write the output `kind`: `sub/a.jpg` and ("overlay", ".png") give `sub/a.jpg.overlay.png`.

        `file_name` replaces the last part, for formats that prescribe a name; keeping it unique is up to the caller.
        """
        relative = self._stem.with_name(file_name or f"{self._stem.name}.{kind}{suffix}")
        self.files[kind] = relative.as_posix()
        (self.folder / relative).parent.mkdir(parents=True, exist_ok=True)
        return self.folder / relative
