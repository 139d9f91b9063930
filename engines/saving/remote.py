"""A run folder's copy at an fsspec address. A checkpoint counts there once its manifest, which goes last, is whole."""

import json
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import IO, Any

from engines.errors import UserError, describe
from engines.files import staged
from engines.saving.checkpoints import CHECKPOINTS, MANIFEST

_CHECKPOINT = re.compile(rf"{CHECKPOINTS}/epoch_\d+_step_(\d+)(?=/{MANIFEST}$)")


def is_address(text: object) -> bool:
    return isinstance(text, str) and bool(re.match(r"[\w+.:-]+://", text))


class Remote:
    """Names are POSIX paths below the address."""

    def __init__(self, address: str, key: str) -> None:
        """`key` is the setting or flag that holds the address."""
        import fsspec

        self.address, self._key = address.rstrip("/"), key
        try:
            self._store, self._root = fsspec.url_to_fs(self.address, use_listings_cache=False, skip_instance_cache=True)
        except (ImportError, ValueError) as error:
            raise UserError(f"{key}: cannot open {address}. {error}") from None
        # An object store has no folders, and shows a file only once it is whole.
        self._is_object_store = self._store.async_impl

    @contextmanager
    def reaching(self) -> Iterator[None]:
        """Stores share no narrower class of error."""
        try:
            yield
        except Exception as error:
            if hasattr(error, "exit_code"):
                raise
            raise UserError(
                f"{self._key}: cannot read {self.address} ({describe(error)}). Check the address, the credentials and "
                "the network, and run the same command again."
            ) from error

    def _path(self, name: str) -> str:
        return str(PurePosixPath(self._root, name))

    def names(self) -> list[str]:
        try:
            found = [path.removeprefix(self._root).lstrip("/") for path in self._store.find(self._root)]
        except FileNotFoundError:
            return []
        return [name for name in found if name and not name.endswith("/") and ".." not in PurePosixPath(name).parts]

    def read_json(self, name: str) -> Any:
        """None if there is no such file."""
        with suppress(FileNotFoundError):
            return json.loads(self._store.cat_file(self._path(name)))
        return None

    def checkpoints(self, names: Collection[str]) -> dict[int, str]:
        """By step, oldest first."""
        return dict(sorted((int(found[1]), found[0]) for name in names if (found := _CHECKPOINT.match(name))))

    def write(self, name: str, content: bytes | IO[bytes], only_new: bool = False) -> None:
        path = self._path(name)
        target = path if self._is_object_store or only_new else f"{path}.partial"
        if not self._is_object_store:
            self._store.makedirs(path.rpartition("/")[0], exist_ok=True)
        if isinstance(content, bytes):
            self._store.pipe_file(target, content, mode="create" if only_new else "overwrite")
        else:
            with self._store.open(target, "wb") as file:
                shutil.copyfileobj(content, file, 1 << 23)
        if target != path:
            self._store.mv(target, path)

    def remove(self, names: Collection[str]) -> None:
        for name in sorted(names, key=lambda name: not name.endswith(MANIFEST)):
            with suppress(FileNotFoundError):
                self._store.rm_file(self._path(name))
        for folder in (
            () if self._is_object_store else sorted({name.rpartition("/")[0] for name in names}, reverse=True)
        ):
            with suppress(OSError):
                self._store.rmdir(self._path(folder))

    def fetch(self, name: str, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        with staged(target, first_wins=not target.exists()) as unfinished:
            self._store.get_file(self._path(name), str(unfinished))

    def fetch_folder(self, name: str, target: Path, inside: Collection[str]) -> None:
        """Whole or not at all. A file that the store lacks is left out, for `verify` to report."""
        target.parent.mkdir(parents=True, exist_ok=True)
        with staged(target, first_wins=True) as unfinished:
            for inner in (each for each in inside if not PurePosixPath(each).is_absolute() and ".." not in each):
                with suppress(FileNotFoundError):
                    self.fetch(f"{name}/{inner}".lstrip("/"), unfinished / inner)

    def fetch_checkpoint(self, name: str, target: Path, only: Collection[str] | None = None) -> None:
        manifest = self.read_json(f"{name}/{MANIFEST}".lstrip("/"))
        frozen = PurePosixPath(manifest["frozen"]["file"]).name if "frozen" in manifest else None
        if frozen and not (target.parent / frozen).exists():
            parent = f"{self.address}/{name}".rstrip("/").rpartition("/")[0]
            Remote(parent, self._key).fetch(frozen, target.parent / frozen)
        self.fetch_folder(name, target, [MANIFEST, *(file for file in manifest["files"] if not only or file in only)])
