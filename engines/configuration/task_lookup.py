"""From a dotted path to a Task class."""

from functools import cache
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from engines.configuration.presets import BUILT_IN_FOLDER, presets_in, read_yaml, recipe_upgrade
from engines.errors import UserError

if TYPE_CHECKING:
    from engines.task import Task

ENTRY_POINT_GROUP = "stepkeel.tasks"


@cache
def _trusted_paths() -> frozenset[str]:
    built_in = {read_yaml(path).get("task_class", "") for path in presets_in(BUILT_IN_FOLDER).values()}
    registered = {point.value.replace(":", ".") for point in metadata.entry_points(group=ENTRY_POINT_GROUP)}
    return frozenset(built_in | registered) - {""}


def _upgrade_beside(dotted_path: str) -> ModuleType | None:
    package, _, rest = dotted_path.partition(".")
    return recipe_upgrade(rest.partition(".")[0]) if package == "funcs" else None


def upgrade_of(task_class: type) -> ModuleType | None:
    """The `upgrade.py` of the built-in recipe that this task is, or derives from."""
    return next(filter(None, (_upgrade_beside(ancestor.__module__) for ancestor in task_class.__mro__)), None)


def renamed_task(dotted_path: str) -> str | None:
    return getattr(_upgrade_beside(dotted_path), "RENAMED_TASKS", {}).get(dotted_path)


def require_trusted(dotted_path: object, origin: Path) -> None:
    """Importing runs code, so a file that may have come from a stranger cannot choose just any module."""
    if not isinstance(dotted_path, str) or dotted_path not in _trusted_paths():
        raise UserError(
            f"{origin} names the task {dotted_path!r}, which is neither built in nor registered under the "
            f"'{ENTRY_POINT_GROUP}' entry point. If you trust it, pass its config with --config "
            "(from Python, pass the config or the Task)."
        )


def _refuse_if_hidden(missing_module: str) -> None:
    """A user's regular package or module named like one of our namespace packages hides ours."""
    top = missing_module.partition(".")[0]
    ours = BUILT_IN_FOLDER.parent.joinpath(*missing_module.split("."))
    spec = find_spec(top) if "." in missing_module and (ours.exists() or ours.with_suffix(".py").exists()) else None
    if spec and spec.origin:
        raise UserError(
            f"{spec.origin} hides Stepkeel's '{top}' package, so '{missing_module}' cannot be imported. Run from "
            "another folder, or rename it; a folder without __init__.py merges with ours and can stay."
        )


def import_task_class(dotted_path: object) -> "type[Task]":
    if not isinstance(dotted_path, str) or "." not in dotted_path.replace(":", ".").strip("."):
        raise UserError(f"task_class is {dotted_path!r}; set it to a dotted path such as my_project.tasks.MyTask.")
    if new := renamed_task(dotted_path):
        raise UserError(f"task_class: {dotted_path} is now {new}.")
    module_name, _, class_name = dotted_path.replace(":", ".").strip(".").rpartition(".")
    try:
        module = import_module(module_name)
    except ModuleNotFoundError as error:
        _refuse_if_hidden(error.name or "")
        if f"{module_name}.".startswith(f"{error.name}."):
            raise UserError(
                f"task_class: there is no module '{module_name}'. Check the spelling, and run from the folder that "
                "holds it or install it."
            ) from None
        raise
    from engines.task import Task

    found = getattr(module, class_name, None)
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise UserError(f"task_class: {module.__file__} has no subclass of engines.Task named '{class_name}'.")
    return found
