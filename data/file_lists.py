"""Finding a dataset's files, accounting for those left out, and telling whether they changed."""

import hashlib
import logging
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from engines.errors import InputError
from engines.files import content_digests, walk

log = logging.getLogger("stepkeel.data")

_NOTES = ("readme", "license", "licence", "sources", "citation", "thumbs", "desktop")  # never a dataset's samples
_MOST_LISTED = 12


class LeftOut:
    """What a reader passed over in `root`: a count and an example for each reason."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.counts: Counter[str] = Counter()
        self._examples: dict[str, str] = {}

    def add(self, reason: str, example: Path | str, count: int = 1) -> None:
        """`reason` reads well after a number: "photo(s) with no mask"."""
        if isinstance(example, Path) and example.is_relative_to(self.root):
            example = example.relative_to(self.root).as_posix()
        if count:
            self.counts[reason] += count
            self._examples.setdefault(reason, str(example))

    def add_file(self, path: Path) -> None:
        """Count a file by its ending. A read-me, a licence or `Thumbs.db` is not counted."""
        if path.is_symlink() and not path.exists():
            self.add("dead link(s)", path)
        elif path.stem.lower() not in _NOTES:
            ending = "".join(path.suffixes[-2:] if path.suffix == ".gz" else path.suffixes[-1:]).lower()
            self.add(f"{ending} file(s)" if ending else "file(s) with no ending", path)

    def warn(self) -> None:
        """Call once, when the reader has finished, so that evaluation says it too."""
        if self.counts:
            log.warning(f"Left out of {self.root}: {self}.")

    def __bool__(self) -> bool:
        return bool(self.counts)

    def __str__(self) -> str:
        reasons = sorted(self.counts.items(), key=lambda item: (-item[1], item[0]))
        parts = [f"{count:,} {reason}, such as {self._examples[reason]}" for reason, count in reasons[:_MOST_LISTED]]
        if rest := sum(count for _, count in reasons[_MOST_LISTED:]):
            parts.append(f"{rest:,} of other kinds")
        return "; ".join(parts) or "nothing"


def describe_dataset(
    origin: object,
    sizes: Mapping[str, int],
    unit: str,
    classes: Sequence[str] | Mapping[str, int] = (),
    left_out: LeftOut | None = None,
) -> str:
    """Text for `Task.describe_data`. `sizes` counts each split's `unit`s ("scans"), and `classes` may count too."""
    lines = [f"{origin}: {', '.join(f'{size:,} {unit} in {split}' for split, size in sizes.items())}."]
    if classes:
        names = [f"{name} ({classes[name]:,})" for name in classes] if isinstance(classes, Mapping) else list(classes)
        shown = names if len(names) <= 2 * _MOST_LISTED else [*names[:_MOST_LISTED], "...", names[-1]]
        lines.append(f"{len(names):,} classes: {', '.join(shown)}.")
    if left_out is not None:
        lines.append(f"Left out: {left_out}.")
    return "\n".join(lines)


def require_folder(path: str | Path | None, key: str, holding: str) -> Path:
    """The folder that config `key` names; `holding` says what belongs in it."""
    if not path:
        raise InputError(f"{key} is not set. Pass {key}=FOLDER, a folder holding {holding}.")
    folder = Path(path).expanduser()
    if not folder.is_dir():
        raise InputError(f"{key}: {folder.absolute()} is not a folder. Point it at a folder holding {holding}.")
    return folder


def find_files(
    folder: Path, suffixes: Sequence[str], left_out: LeftOut | None = None, *, each_folder_once: bool = True
) -> list[Path]:
    """Sorted files in the tree that end in one of the lower-case `suffixes`, in any case. `left_out` counts the rest.

    Links are followed. A folder that can be reached twice is read once, under its own name if that is in the tree.
    """
    files, endings = sorted(walk(folder)) if folder.is_dir() else [], tuple(suffixes)
    found = []
    for path in without_second_routes(folder, files, left_out) if each_folder_once else files:
        if path.name.lower().endswith(endings):
            found.append(path)
        elif left_out is not None:
            left_out.add_file(path)
    return found


def without_second_routes(folder: Path, files: Sequence[Path], left_out: LeftOut | None = None) -> list[Path]:
    """The `files` of the tree `folder`, less those that a link to a folder repeats."""
    top = folder.resolve()
    routes: dict[Path, Path] = {}
    for parent in dict.fromkeys(path.parent for path in files):
        real = parent.resolve()
        if real not in routes or real == top / parent.relative_to(folder):
            routes[real] = parent
    first_routes, kept = set(routes.values()), []
    for path in files:
        if path.parent in first_routes:
            kept.append(path)
        elif left_out is not None:
            left_out.add("file(s) met a second time through a link", path)
    return kept


def copies_among(training: Sequence[Path], evaluated: Sequence[Path]) -> set[Path]:
    """The training files that are identical to one that is evaluated."""
    scored = set(content_digests(evaluated)) - {"unreadable"}
    found = zip(training, content_digests(training), strict=True) if scored else ()
    return {path for path, content in found if content in scored}


def require_apart(groups: Mapping[str, Iterable[str]], key: str) -> None:
    """`groups` are those of each split that the user has given, by the config `key`."""
    trained = set(groups.get("train", ()))
    for split in groups.keys() - {"train"}:
        if shared := sorted(trained.intersection(groups[split])):
            raise InputError(
                f"{len(shared):,} group(s) of {key}, such as {shared[0]}, are in both train and {split}, which would "
                "flatter the score. Move each to one side, or unset the key."
            )


def fingerprint_files(root: Path, paths: Iterable[Path]) -> str:
    """A digest of the files' order, names below `root` and sizes. Moving or copying the folder leaves it unchanged."""
    digest = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size if path.exists() else -1
        digest.update(os.fsencode(f"{os.path.relpath(path, root)}\0{size}\0"))
    return digest.hexdigest()[:16]
