"""Keeping a moved module's old path, which then gives the very same module."""

import sys
from collections.abc import Mapping
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

NEW_PATHS: dict[str, str] = {}


def keep_old_paths(new_paths: Mapping[str, str]) -> None:
    """Add old dotted path -> new one. Call it in the `__init__.py` of the package that the modules have left."""
    NEW_PATHS.update(new_paths)


class _Redirect(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in NEW_PATHS else None

    def exec_module(self, module: ModuleType) -> None:
        # An import returns whatever stands in sys.modules afterwards, and the real module keeps its own name.
        sys.modules[module.__name__] = import_module(NEW_PATHS[module.__name__])


sys.meta_path.insert(0, _Redirect())
