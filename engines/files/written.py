"""The list of what Stepkeel wrote into a folder. Only a file that is on it, and unchanged, is replaced or deleted."""

import json
import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from engines.errors import UserError
from engines.files.digests import file_digest
from engines.files.staging import remove, staging_path, unused_path

LISTS = ".stepkeel"  # holds a file for each writer, with a line for each version of a file: [name, digest]
JOURNALS = ".progress"  # an inference job's finished inputs
LOG, UNFINISHED = "log", "unfinished"  # in place of a digest: a file that grows, and one that is being written
_UNLISTED_TOO = "."  # on the list of a folder that we wrote into before it had one
_FILE_MANAGERS = (".DS_Store", "Thumbs.db", "desktop.ini")

log = logging.getLogger("stepkeel")


class Written:
    """Names are POSIX paths below `folder`. Processes that write at the same time each need their own `writer`.

    A writer whose name starts with "results" lists files that are never taken for inputs. With `overwrite`, a file that
    is in the way is replaced whoever wrote it.
    """

    def __init__(self, folder: Path, writer: str = "files", overwrite: bool = False) -> None:
        self.folder, self._own_list, self._overwrite = folder, folder / LISTS / f"{writer}.jsonl", overwrite
        self._versions: dict[str, set[str]] = defaultdict(set)
        self.results: set[str] = set()
        for path in sorted((folder / LISTS).glob("*.jsonl")):
            for line in path.read_bytes().splitlines():
                with suppress(ValueError):  # cut short by a crash
                    name, version = json.loads(line)
                    if not Path(name).is_absolute() and ".." not in Path(name).parts:
                        self._note(name, version)
                        self.results.update([name] if path.name.startswith("results") else ())

    def _note(self, name: str, version: str) -> None:
        self._versions[name].discard(UNFINISHED)
        self._versions[name].add(version)

    def add(self, versions: Mapping[str, str]) -> None:
        """Name -> digest. Add a file before it gets its name, so that a crash between the two loses nothing."""
        if new := {name: v for name, v in versions.items() if {v} != self._versions.get(name, set()) & {v, UNFINISHED}}:
            self._own_list.parent.mkdir(parents=True, exist_ok=True)
            with self._own_list.open("a") as file:
                file.write("".join(f"\n{json.dumps(entry)}" for entry in new.items()))
            for name, version in new.items():
                self._note(name, version)

    def adopt(self) -> None:
        """What is here and unlisted may be ours: where it is in the way, it is set aside instead of refused."""
        self.add({_UNLISTED_TOO: LOG})

    @property
    def is_adopted(self) -> bool:
        return _UNLISTED_TOO in self._versions

    def names(self, below: str = "") -> list[str]:
        start = f"{below}/" if below else ""
        return [name for name in self._versions if f"{name}/".startswith(start) and name != _UNLISTED_TOO]

    def is_free(self, name: str) -> bool:
        """Whether writing at this name would lose nothing."""
        path, versions = self.folder / name, self._versions.get(name, set())
        if LOG in versions or not os.path.lexists(path):
            return True
        # A power cut can leave a file empty.
        return bool(versions) and path.is_file() and (not path.stat().st_size or file_digest(path) in versions)

    def is_unfinished(self, name: str) -> bool:
        return UNFINISHED in self._versions.get(name, ())

    def require_free(self, names: Iterable[str], advice: str = "") -> None:
        """Refuse, before any work, if one of these is somebody else's or has been changed."""
        candidates = (
            [] if self._overwrite else [name for name in names if name in self._versions or not self.is_adopted]
        )
        if taken := [name for name in candidates if not self.is_free(name)]:
            why = "has been changed since Stepkeel wrote it" if taken[0] in self._versions else "is not Stepkeel's"
            more = f", like {len(taken) - 1} more in the way" if taken[1:] else ""
            raise UserError(
                f"{self.folder / taken[0]} {why}{more}, and would be lost. Move it away, {advice}or pass --overwrite."
            )

    def publish(self, staging: Path, name: str, last: str | None = None) -> None:
        """Give a staged file this name, or move a staged folder's files into that one in place of our earlier ones.

        The folder's file `last` goes first and comes last, so that it is there only with all the others.
        """
        is_folder = staging.is_dir()
        sources = {f"{name}/{inner}": staging / inner for inner in files_in(staging)} if is_folder else {name: staging}
        self.add({each: file_digest(source) for each, source in sources.items()})
        marker = f"{name}/{last}"
        for each in [marker] if marker in sources else ():
            self.clear(each)
        self.remove(set(self.names(name)) - sources.keys())
        for each in sorted(sources, key=lambda each: each == marker):
            if not self._overwrite and not self.is_free(each):
                self.clear(each)
            (self.folder / each).parent.mkdir(parents=True, exist_ok=True)
            sources[each].replace(self.folder / each)
        if is_folder:
            (self.folder / name).mkdir(exist_ok=True)
            remove(staging)

    def clear(self, name: str) -> None:
        """Make room for a new file. One that may not be deleted is kept under another name."""
        path = self.folder / name
        if (self._overwrite and not path.is_dir()) or self.is_free(name):
            path.unlink(missing_ok=True)
        else:
            aside = path.rename(unused_path(path.with_name(f"{path.name}.kept")))
            log.warning(f"{path} is not as Stepkeel wrote it, so it is kept as {aside.name}.")

    def remove(self, names: Iterable[str]) -> None:
        """Delete those that are ours and unchanged, and the folders that this empties."""
        for name in filter(self.is_free, names):
            with suppress(OSError):
                (self.folder / name).unlink()
                for parent in Path(name).parents[:-1]:
                    (self.folder / parent).rmdir()

    @contextmanager
    def replacing(self, name: str, shared: bool = False) -> Iterator[Path]:
        """A hidden path at which to make the file or folder `name`. Only a `shared` folder may hold others' files."""
        target = self.folder / name
        inside = [f"{name}/{inner}" for inner in files_in(target)] if target.is_dir() else [name]
        self.require_free(self.names(name) if shared else inside)
        staging = staging_path(target)
        target.parent.mkdir(parents=True, exist_ok=True)
        remove(staging)
        try:
            yield staging
            if target.is_dir() and not shared and not (staging.is_dir() and all(map(self.is_free, inside))):
                self.clear(name)
            self.publish(staging, name)
        finally:
            remove(staging)


def replacing(target: Path, overwrite: bool = False) -> AbstractContextManager[Path]:
    """`Written.replacing`, for a command's output."""
    target = Path(os.path.abspath(target))  # noqa: PTH100  (folds "..", and follows no link)
    return Written(target.parent, overwrite=overwrite).replacing(target.name)


def files_in(folder: Path) -> list[str]:
    """The names of all files and links below it, hidden ones too, except what file managers leave."""
    inside = folder.rglob("*") if os.path.isdir(folder) else ()  # noqa: PTH112  (never raises)
    paths = (path for path in inside if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths if path.name not in _FILE_MANAGERS)
