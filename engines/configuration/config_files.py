"""From plain values and dotted overrides to a checked `Config`, and back."""

import dataclasses
import json
import re
import types
import typing
from collections.abc import Mapping, Sequence
from enum import Enum
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from engines.config import Config
from engines.configuration.presets import DEFAULT_PRESET, layers_of, merged, read_layers
from engines.configuration.task_lookup import current_task_path, import_task_class
from engines.configuration.yaml_values import as_typed, parse
from engines.errors import UserError, did_you_mean
from engines.renaming import current_key, with_current_keys

if TYPE_CHECKING:
    from engines.task import Task

ConfigSource = Config | Mapping[str, Any] | str | Path


def load_config(
    source: ConfigSource = DEFAULT_PRESET, overrides: Sequence[str] = (), task: "Task | None" = None
) -> Config:
    """Check a preset, file, mapping or Config, with `dotted.key=value` overrides on top.

    A `task` object stands in for `task_class`, and its settings are the defaults of the `task:` section.
    """
    return load_layers(source_layers(source), overrides, task, f" in {source}" * isinstance(source, str | Path))


def load_layers(
    layers: Sequence[Mapping[str, Any]], overrides: Sequence[str], task: "Task | None", origin: str = ""
) -> Config:
    """`load_config` of several files' values, each on top of the one before."""
    assignments = [_split(override) for override in overrides]
    if task is None:
        named = dict(assignments).get("task_class", reduce(merged, layers).get("task_class"))
        settings_type, task_class = import_task_class(named).Settings, current_task_path(str(named))
        assignments = [(key, task_class if key == "task_class" else text) for key, text in assignments]
    else:
        settings_type, task_class = type(task.settings), f"{type(task).__module__}.{type(task).__qualname__}"
    layers = [with_current_keys(layer, settings_type, origin) for layer in layers]
    values: dict[str, Any] = reduce(merged, layers, {})
    values["task_class"] = task_class
    assignments = [(current_key(key, settings_type), text) for key, text in assignments]
    if not dataclasses.is_dataclass(settings_type):
        raise UserError(f"The Settings of {values['task_class']} must be a dataclass.")

    schema = typing.get_type_hints(Config) | {"task": settings_type}
    values = _checked(values, schema, "", origin)
    for key, text in assignments:
        assign(values, key, _parse(key, text, schema))
    values["overridden"] = sorted({*(values.get("overridden") or []), *(key for key, _ in assignments)})
    if values.get("origin", {}).keys() == {"preset"}:  # read from a preset's file, not from a stored config
        edited = {key for layer in layers if "origin" not in layer for key in flatten(layer)}
        values["origin"]["edited"] = sorted(edited.union(_own_settings(task)) - {"name", "task_class"})
    values = _checked(values, schema, "", "")
    if task is not None:
        values["task"] = merged(as_text(_plain(task.settings)), values.get("task", {}))
    return _build(values, settings_type)


def _own_settings(task: "Task | None") -> list[str]:
    """The keys in which a task object's settings are not the defaults."""
    if task is None:
        return []
    try:
        return list(differences({"task": _plain(type(task.settings)())}, {"task": _plain(task.settings)}))
    except (TypeError, ValueError):  # some have no default
        return ["task"]


def source_layers(source: ConfigSource) -> list[dict[str, Any]]:
    if isinstance(source, Config):
        return [as_text(to_values(source))]
    return read_layers(source) if isinstance(source, str | Path) else layers_of(source, Path())


def source_values(source: ConfigSource) -> dict[str, Any]:
    return as_typed(reduce(merged, source_layers(source)))


def to_values(config: Config) -> dict[str, Any]:
    return {key: value for key, value in _plain(config).items() if key != "task" or value is not None}


def to_yaml(config: Config) -> str:
    # Quoting every string keeps values such as "1e3" text, whichever YAML dialect reads them back.
    class Dumper(yaml.SafeDumper):
        pass

    def text(dumper: Dumper, value: str) -> yaml.Node:
        return dumper.represent_scalar("tag:yaml.org,2002:str", value, None if value.isidentifier() else '"')

    Dumper.add_representer(str, text)
    return yaml.dump(to_values(config), Dumper=Dumper, sort_keys=False, allow_unicode=True)


def as_text(values: Any) -> Any:
    """Escape `${...}`, so that stored values and command-line text are never interpolated."""
    if isinstance(values, Mapping):
        return {key: as_text(value) for key, value in values.items()}
    if isinstance(values, list):
        return [as_text(value) for value in values]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", values) if isinstance(values, str) else values


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        is_section = isinstance(value, Mapping) and value
        flat |= flatten(value, f"{prefix}{key}.") if is_section else {f"{prefix}{key}": value}
    return flat


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, str]:
    """Dotted key -> "old -> new"."""
    before, after = flatten(old), flatten(new)
    return {
        key: " -> ".join(json.dumps(side.get(key), ensure_ascii=False) for side in (before, after))
        for key in before | after
        if before.get(key) != after.get(key)
    }


def assign(values: dict[str, Any], dotted_key: str, value: Any) -> None:
    *sections, last = dotted_key.split(".")
    for section in sections:
        inner = values.get(section)
        values[section] = dict(inner) if isinstance(inner, Mapping) else {}
        values = values[section]
    values[last] = value


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Enum):
        return value.name
    return str(value) if isinstance(value, Path) else value


def _split(override: str) -> tuple[str, str]:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise UserError(f"'{override}' is not an override. Write dotted.key=value, with no spaces around the '='.")
    return key, text


def _required(annotation: Any) -> Any:
    """`X | None` -> X."""
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        options = [option for option in typing.get_args(annotation) if option is not types.NoneType]
        return options[0] if len(options) == 1 else annotation
    return annotation


def _parse(key: str, text: str, schema: Mapping[str, Any]) -> Any:
    annotation: Any = None
    for part in key.split("."):
        annotation = _required(schema.get(part))
        schema = typing.get_type_hints(annotation) if dataclasses.is_dataclass(annotation) else {}
    if annotation in (str, Path) and text != "null":  # YAML would turn the folder `007` into 7 and cut `a #b` short
        return as_text(text)
    try:
        return as_text(parse(text))
    except yaml.YAMLError:
        raise UserError(
            f"{key}: cannot read '{text[:200]}'. Write lists as [a,b] and mappings as '{{a: 1}}'."
        ) from None


def _checked(values: Mapping[str, Any], schema: Mapping[str, Any], prefix: str, origin: str) -> dict[str, Any]:
    """Refuse unknown keys and misshapen sections, and undo YAML's guesses where the type is known."""
    result = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        if name not in schema:
            raise UserError(f"Unknown key '{key}'{origin}. {did_you_mean(key, _keys(schema, prefix))}")
        annotation = _required(schema[name])
        is_section = dataclasses.is_dataclass(annotation)
        value = value if is_section and isinstance(value, Mapping) else as_typed(value, annotation)
        if value is None and is_section and annotation is schema[name]:
            continue  # a heading whose keys are all commented out
        if (is_section or typing.get_origin(annotation) is dict) and not isinstance(value, Mapping | None):
            raise UserError(f"{key}{origin} is {value!r}, but it holds keys: write {key}.<key>=<value>.")
        if is_section and value is not None:
            value = _checked(value, typing.get_type_hints(annotation), f"{key}.", origin)
        elif annotation is int and isinstance(value, float) and value.is_integer():
            value = int(value)
        elif value is False and "no" in typing.get_args(annotation):
            value = "no"
        elif typing.get_origin(annotation) is list and isinstance(value, str | int | float) and "${" not in str(value):
            raise UserError(f"{key}{origin} is {value!r}, but it takes a list: write [{value}].")
        result[name] = value
    return result


def _keys(schema: Mapping[str, Any], prefix: str) -> list[str]:
    keys = []
    for name, annotation in schema.items():
        keys.append(f"{prefix}{name}")
        if not prefix and dataclasses.is_dataclass(annotation):
            keys += [f"{name}.{field.name}" for field in dataclasses.fields(annotation)]
    return keys


def _build(values: Mapping[str, Any], settings_type: type) -> Config:
    try:
        typed = OmegaConf.structured(Config)
        typed.task = OmegaConf.structured(settings_type)
        config = OmegaConf.to_object(OmegaConf.merge(typed, values))
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key or 'config'}: {str(error).splitlines()[0].rstrip('.')}.") from None
    except ValueError as error:  # from a Settings.__post_init__
        raise UserError(str(error)) from None
    assert isinstance(config, Config)
    return config
