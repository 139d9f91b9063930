"""Looking for one of a scene's files, and saying what settles it when there is none, several or a damaged one."""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from pyproj.exceptions import CRSError

from engines.errors import InputError
from engines.files import is_stray

_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, OSError, CRSError, struct.error)
LAYOUT = (
    "A scene is an OpenDroneMap project, or a folder with images/, a cloud, and poses: a COLMAP model in sparse/, "
    "Metashape's cameras.xml, nerfstudio's transforms.json, or a table in pose/."
)


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (", ..." if len(names) > 3 else "") if names else "none found"


@contextmanager
def parsing(problem: str, fix: str) -> Iterator[None]:
    """Turns what the parser of a project's file raises into `problem (cause). fix`."""
    try:
        yield
    except InputError:
        raise
    except _MALFORMED as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"{problem} ({cause}). {fix}") from error


def named_part(folder: Path, name: str, key: str) -> Path:
    path = folder / Path(name).expanduser()
    if not path.exists():
        raise InputError(f"{path} does not exist. Set task.prepare.{key}, relative to the scene or absolute.")
    return path


def files_in(folder: Path, endings: tuple[str, ...]) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.name.lower().endswith(endings) and not is_stray(path.name))


def only_file(
    folders: Sequence[Path], endings: tuple[str, ...], key: str, fits: Callable[[Path], bool] | None = None
) -> Path | None:
    """From the first of `folders` that has one."""
    for folder in filter(Path.is_dir, folders):
        found = list(filter(fits, files_in(folder, endings)))
        if len(found) > 1:
            raise InputError(f"{folder} holds {some([path.name for path in found])}. Choose with task.prepare.{key}.")
        if found:
            return found[0]
    return None
