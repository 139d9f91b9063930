"""Finding and reading YAML configs: presets under `configs/`, users' files, and their `base:` chains."""

from collections.abc import Mapping
from functools import reduce
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from engines.errors import UserError, did_you_mean

DEFAULT_PRESET = "image/digits"
BUILT_IN_FOLDER = Path(__file__).parents[2] / "configs"
MAX_CONFIG_BYTES = 1_000_000
_SECTIONS = ("task", "train", "optimizer", "schedule", "checkpoint", "eval", "infer", "log")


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


def summary(path: Path) -> str:
    """A preset's opening comment line."""
    first_line = path.read_text(encoding="utf-8-sig", errors="replace").partition("\n")[0]
    return first_line.lstrip("# ") if first_line.startswith("#") else ""


def read_yaml(path: Path) -> dict[str, Any]:
    """The file's mapping, with `${...}` left as text."""
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise UserError(f"{path} is over {MAX_CONFIG_BYTES:,} bytes, the limit for a config. Is it the right file?")
        raw = path.read_bytes()
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        top = yaml.compose(text, yaml.SafeLoader)
        if top is not None and not isinstance(top, yaml.MappingNode):
            raise UserError(f"{path} must hold `key: value` lines, such as `base: {DEFAULT_PRESET}`.")
        values = OmegaConf.to_container(OmegaConf.create(text)) if top else {}
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        hint = " Indent with spaces, not tabs." if "\t" in text else ""
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}{hint}") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    assert isinstance(values, dict)
    return {str(key): value for key, value in values.items()}


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Mappings merge key by key; anything else, an empty mapping included, replaces."""
    result = dict(base)
    for key, value in changes.items():
        both_mappings = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merged(result[key], value) if both_mappings and value else value
    return result


def layers_of(values: Mapping[str, Any], near: Path, children: tuple[Path, ...] = ()) -> list[dict[str, Any]]:
    """The values of each base, the furthest first, and then these."""
    # A section heading whose keys are all commented out reads as null, and must not wipe the base's section.
    own = {key: value for key, value in values.items() if value is not None or key not in _SECTIONS}
    base = own.pop("base", None)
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
            raise UserError(f"'{source}'{where} is neither a file nor a preset. {did_you_mean(name, presets)}")
        path = presets[name]
    if path.resolve() in children:
        raise UserError(f"{path} inherits from itself through `base:`. Remove one link of the circle.")
    values, real, ours = {"name": name} | read_yaml(path), path.resolve(), BUILT_IN_FOLDER.resolve()
    values.pop("origin", None)  # in a copy of a stored config, every value is the user's choice
    if real.is_relative_to(ours):
        values["origin"] = {"preset": real.relative_to(ours).with_suffix("").as_posix()}
    return layers_of(values, path.parent, (*children, real))


def with_base(values: Mapping[str, Any], near: Path, children: tuple[Path, ...] = ()) -> dict[str, Any]:
    return reduce(merged, layers_of(values, near, children))


def read_source(source: str | Path, near: Path = Path(), children: tuple[Path, ...] = ()) -> dict[str, Any]:
    """The values of a file or preset, on top of its bases."""
    return reduce(merged, read_layers(source, near, children))
