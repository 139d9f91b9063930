"""The images below a folder, and which of them a name in a table means."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

from data.file_lists import LeftOut
from data.formats.images import COMMON_SUFFIXES, IMAGE_SUFFIXES, is_image
from engines.files import walk

Key = str  # an image's POSIX path below the root


class ImageTree:
    def __init__(self, root: Path, suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> None:
        self.root, self._suffixes = root, suffixes
        self.others: list[Path] = []  # every file that is not an image
        self.keys: list[Key] = []  # in the order of their paths
        depth = len(root.parts)
        proven: set[str] = set()
        for path in sorted(walk(root), key=lambda path: path.parts):
            ending = path.suffix.lower()
            # Other programs use the rarer endings too, so each has to show one readable header.
            if ending in suffixes and (ending in COMMON_SUFFIXES or ending in proven or is_image(path)):
                proven.add(ending)
                self.keys.append("/".join(path.parts[depth:]))
            else:
                self.others.append(path)

    def count_others(self, left_out: LeftOut, used: Sequence[Path] = ()) -> None:
        for path in self.others:
            if path.suffix.lower() in self._suffixes and path.exists():
                left_out.add(f"{path.suffix.lower()} file(s) that are not readable images", path)
            elif path not in used:
                left_out.add_file(path)

    def find(self, name: str, folder: Key = "") -> Sequence[Key]:
        """The images that `name` could mean, in a table that lies in `folder`.

        It may have the file's ending, another or none, and fewer or more leading folders.
        """
        name = unicodedata.normalize("NFC", name).replace("\\", "/")
        for spelling in self._spellings(name, folder):
            found = self._by_name.get(spelling.casefold(), ())
            if len(found) > 1:  # on Linux, `a.png` and `A.png` are two files
                found = [key for key in found if spelling in f"/{key}"] or found
            if found:
                return found
        return ()

    def _spellings(self, name: str, folder: Key) -> Iterator[str]:
        """Best first. One that begins with a slash is a whole key."""
        is_absolute = name.startswith("/") or name[1:3] == ":/"
        stem, ending = os.path.splitext(name)  # noqa: PTH122  (a Path for each row would take most of the time)
        for text in (name, stem) if ending.lower() in IMAGE_SUFFIXES else (name,):
            parts = [part for part in text.split("/") if part not in ("", ".", "..")]
            yield "/" + "/".join([folder, *parts] if folder else parts)
            yield "/".join(parts)
            for start in range(1, len(parts)):
                yield ("" if is_absolute else "/") + "/".join(parts[start:])
        if name.isdecimal():  # a spreadsheet drops the zeros of `007`
            yield f"\0{name.lstrip('0')}"

    @cached_property
    def _by_name(self) -> dict[str, list[Key]]:
        index = defaultdict(list)
        for key in self.keys:
            spelt = "/" + unicodedata.normalize("NFC", key).casefold()
            stem = spelt.rpartition(".")[0]
            for text in (spelt, stem):
                parts = text.split("/")
                for start in range(len(parts)):
                    index["/".join(parts[start:])].append(key)
            if parts[-1].isdecimal():
                index[f"\0{parts[-1].lstrip('0')}"].append(key)
        return index
