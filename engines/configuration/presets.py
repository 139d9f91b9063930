"""Finding and reading YAML configs: presets under `configs/`, users' files, and their `base:` chains."""

from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import yaml

from engines.configuration.yaml_values import as_typed, parse
from engines.errors import UserError, did_you_mean

DEFAULT_PRESET = "image/digits"
BUILT_IN_FOLDER = Path(__file__).parents[2] / "configs"
MAX_CONFIG_BYTES = 1_000_000
_SECTIONS = ("task", "train", "optimizer", "schedule", "checkpoint", "eval", "infer", "log")


class Preset(dict[str, Any]):
    """The values of a built-in preset, which the user did not choose one by one."""


def presets_in(folder: Path) -> dict[str, Path]:
    return {path.relative_to(folder).with_suffix("").as_posix(): path for path in sorted(folder.glob("**/*.yaml"))}


def find_presets() -> dict[str, Path]:
    """Name -> file. `configs` is a namespace package, so a user's own `configs/` folder adds to ours."""
    spec = find_spec("configs")
    theirs = [Path(folder) for folder in (spec.submodule_search_locations or [] if spec else [])]
    found: dict[str, Path] = {}
    for folder in [BUILT_IN_FOLDER, *reversed(theirs)]:
        found |= presets_in(folder)
    return dict(sorted(found.items()))


def recipe_upgrade(recipe: str) -> ModuleType | None:
    """A built-in recipe's `upgrade.py`, which `engines.saving.upgrade` describes."""
    if recipe.isidentifier() and (BUILT_IN_FOLDER.parent / "funcs" / recipe / "upgrade.py").is_file():
        with suppress(ModuleNotFoundError):  # hidden by a user's package, which importing the task will explain
            return import_module(f"funcs.{recipe}.upgrade")
    return None


def summary(path: Path) -> str:
    """A preset's opening comment line."""
    first_line = path.read_text(encoding="utf-8-sig", errors="replace").partition("\n")[0]
    return first_line.lstrip("# ") if first_line.startswith("#") else ""


def read_yaml(path: Path) -> dict[str, Any]:
    """The file's mapping, with `${...}` left as text."""
    return as_typed(_read_as_spelt(path))


def _read_as_spelt(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise UserError(f"{path} is over {MAX_CONFIG_BYTES:,} bytes, the limit for a config. Is it the right file?")
        raw = path.read_bytes()
        values = parse(raw)
    except yaml.reader.ReaderError as error:
        raise UserError(f"{path} is not UTF-8 text (at byte {error.position}). Save it as UTF-8.") from None
    except yaml.YAMLError as error:
        cause = " ".join(str(error).replace(' in "<byte string>",', " at").split())
        hint = " Indent with spaces, not tabs." if b"\t" in raw else ""
        raise UserError(f"{path} is not valid YAML: {cause}.{hint}") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    if not isinstance(values, dict | None):
        raise UserError(f"{path} must hold `key: value` lines, such as `base: {DEFAULT_PRESET}`.")
    return {str(key): value for key, value in (values or {}).items()}


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Mappings merge key by key; anything else, an empty mapping included, replaces."""
    result = dict(base)
    for key, value in changes.items():
        both_mappings = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merged(result[key], value) if both_mappings and value else value
    return result


def layers_of(values: Mapping[str, Any], near: Path, children: tuple[Path, ...] = ()) -> list[dict[str, Any]]:
    """The values of each base, the furthest first, and then these. Those from files still await `as_typed`."""
    # A section heading whose keys are all commented out reads as null, and must not wipe the base's section.
    own = {key: value for key, value in values.items() if value is not None or key not in _SECTIONS}
    base = as_typed(own.pop("base", None), str)
    if base is not None and not isinstance(base, str):
        raise UserError(f"base is {base!r}; name one preset or file.")
    return [*(read_layers(base, near, children) if base else []), own]


def read_layers(source: str | Path, near: Path = Path(), children: tuple[Path, ...] = ()) -> list[dict[str, Any]]:
    """`layers_of` a file (relative to `near`) or preset."""
    path = near / Path(source).expanduser()
    name = path.stem
    if not path.is_file():
        presets = find_presets()
        name = str(source).removesuffix(".yaml")
        if name not in presets:
            where = f" (the base of {children[-1]})" if children else ""
            new = getattr(recipe_upgrade(name.partition("/")[0]), "RENAMED_PRESETS", {}).get(name)
            advice = f"That preset is now {new}." if new else did_you_mean(name, presets)
            raise UserError(f"'{source}'{where} is neither a file nor a preset. {advice}")
        path = presets[name]
    if path.resolve() in children:
        raise UserError(f"{path} inherits from itself through `base:`. Remove one link of the circle.")
    values = {"name": name} | _read_as_spelt(path)
    values.pop("record", None)  # in a copy of a stored config, every value is the user's choice
    *bases, own = layers_of(values, path.parent, (*children, path.resolve()))
    return [*bases, Preset(own) if path.resolve().is_relative_to(BUILT_IN_FOLDER.resolve()) else own]
