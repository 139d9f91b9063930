"""A digest of the code that makes a task's results."""

import ast
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType

from engines.files import digest, file_digest

_ROOT = Path(__file__).parents[2]
_PACKAGES = ("engines", "funcs", "models", "data")
_THE_ENGINES = ("run_dir", "overwrite", "was_given_settings", "num_workers")


def code_digest(task: object) -> str:
    """Stepkeel's source, the task's modules and what they import from the same project, and its plain attributes.

    The methods count as they are loaded too, since a notebook has no file, and a file may be newer than its import.
    """
    ancestors = [kind for kind in type(task).__mro__ if kind.__module__ not in ("builtins", "typing")]
    methods = [method for owner in (task, *ancestors) for method in vars(owner).values()]
    loaded = [_described(method.__code__) for method in methods if isinstance(getattr(method, "__code__", 0), CodeType)]
    files: dict[str, Path] = {}
    for kind in ancestors:
        if file := getattr(sys.modules.get(kind.__module__), "__file__", None):
            _follow_imports(kind.__module__, Path(file), files)
    own = {name: value for name, value in vars(task).items() if name not in _THE_ENGINES and _is_plain(value)}
    return digest(_own_source(), repr(own), *loaded, *(file_digest(files[name]) for name in sorted(files)))


def _is_plain(value: object) -> bool:
    """Such as a threshold that was passed to the task's constructor."""
    items = value if isinstance(value, tuple | list) else [value]
    return 0 < len(items) <= 100 and all(isinstance(item, str | int | float | Path) for item in items)


@cache
def _own_source() -> str:
    return digest(*(file_digest(path) for name in _PACKAGES for path in sorted((_ROOT / name).rglob("*.py"))))


def _described(code: object) -> str:
    if isinstance(code, CodeType):
        return repr((code.co_code, code.co_names, list(map(_described, code.co_consts))))
    return repr(sorted(map(repr, code)) if isinstance(code, frozenset) else code)


def _follow_imports(name: str, file: Path, found: dict[str, Path]) -> None:
    """By reading, not from `sys.modules`, which also holds whatever else this process has happened to import."""
    if name in found or not file.is_file() or any(file.is_relative_to(_ROOT / package) for package in _PACKAGES):
        return
    found[name] = file
    with suppress(SyntaxError, ValueError):
        for module in _imports(file, name if file.stem == "__init__" else name.rpartition(".")[0]):
            is_kin = module.partition(".")[0] == name.partition(".")[0]  # of a task that is itself installed
            for root in (Path(entry or ".").absolute() for entry in sys.path):
                stem = root.joinpath(*module.split("."))
                for path in (stem.with_suffix(".py"), stem / "__init__.py") if is_kin or not _is_library(root) else ():
                    _follow_imports(module, path, found)


def _imports(file: Path, package: str) -> Iterator[str]:
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package.rsplit(".", node.level - 1)[0] if node.level else ""
            module = ".".join(filter(None, (start, node.module)))
            yield from filter(None, [module, *(f"{module}.{alias.name}".lstrip(".") for alias in node.names)])


def _is_library(folder: Path) -> bool:
    return folder.name in ("site-packages", "dist-packages") or folder.is_relative_to(sysconfig.get_path("stdlib"))
