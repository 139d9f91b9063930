"""Module paths of earlier releases. Each still imports, and gives the very module that lives elsewhere now."""

import sys
from collections.abc import Mapping
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

# Package -> its modules that were released as `engines.<module>`.
_ONCE_AT_THE_TOP = {
    "train": "averaging buffers dry_run faults learner logbook meter schedules training training_setup "
    "training_state updates",
    "report": "model_card tables trackers",
    "use": "evaluation inference predictor totals",
    "saving": "checkpoints locating resume_check run_folder saver scoreboard state_codec weights",
    "feeding": "feeds ordering plan streaming",
    "configuration": "config_files presets task_lookup",
    "runtime": "batches loaders progress ranks run_log seeding sharding signals storage",
}

NEW_PATHS = {
    f"engines.{module}": f"engines.{package}.{module}"
    for package, modules in _ONCE_AT_THE_TOP.items()
    for module in modules.split()
}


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
