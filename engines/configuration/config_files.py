"""From plain values and dotted overrides to a checked `Config`, and back."""

import copy
import dataclasses
import json
import re
import types
import typing
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from engines.config import Config
from engines.configuration.bounds import check_bounds
from engines.configuration.launcher import launcher_settings
from engines.configuration.presets import DEFAULT_PRESET, layers_of, merged, read_layers
from engines.configuration.task_lookup import import_task_class, upgrade_of
from engines.configuration.yaml_values import as_typed, parse
from engines.errors import UserError, did_you_mean
from engines.files import digest

if TYPE_CHECKING:
    from engines.task import Task

ConfigSource = Config | Mapping[str, Any] | str | Path
_SILENT = "nothing"


def load_config(
    source: ConfigSource = DEFAULT_PRESET, overrides: Sequence[str] = (), task: "Task | None" = None
) -> Config:
    """Check a preset, file, mapping or Config, with `dotted.key=value` overrides on top.

    A `task` object stands in for `task_class`, and its settings are the defaults of the `task:` section.
    """
    return Launch(source, overrides, task).config()


class Launch:
    """What one launch sets on purpose: in its files, on its command line and in its task object."""

    def __init__(self, source: ConfigSource | None, overrides: Sequence[str] = (), task: "Task | None" = None) -> None:
        self.source, self.task = source, task
        self._overrides = [_split(override) for override in overrides]
        self._sets_settings = task is not None and _has_own_settings(task)
        self._launcher = launcher_settings()
        self._where = f" in {source}" if isinstance(source, str | Path) else ""
        if isinstance(source, Config):
            self._files = as_text({key: value for key, value in to_values(source).items() if value is not None})
        elif isinstance(source, str | Path):
            self._files = reduce(merged, read_layers(source))
        else:
            self._files = reduce(merged, layers_of(source or {}, Path()))

    @property
    def task_path(self) -> Any:
        """The task that this launch names, if any."""
        if self.task is not None:
            return f"{type(self.task).__module__}.{type(self.task).__qualname__}"
        return dict(self._overrides).get("task_class", self._files.get("task_class"))

    @property
    def name(self) -> str:
        name = dict(self._overrides).get("name") or as_typed(self._files.get("name", Config.name), str)
        return self.config().name if "${" in str(name) else str(name)

    def bare(self) -> "Launch":
        """A launch of the same task that sets nothing."""
        bare = copy.copy(self)
        bare.source, bare._overrides, bare._files, bare._sets_settings = None, [], {"task_class": self.task_path}, False
        bare._launcher = {}
        return bare

    def config(self, stored: Mapping[str, Any] | None = None) -> Config:
        """These settings over the defaults, or over the values of a `stored` config that has been upgraded."""
        task_path = self.task_path or (stored or {}).get("task_class")
        task_class = type(self.task) if self.task else import_task_class(task_path)
        settings_type = type(self.task.settings) if self.task else task_class.Settings
        if not dataclasses.is_dataclass(settings_type):
            raise UserError(f"The Settings of {task_path} must be a dataclass.")
        schema = typing.get_type_hints(Config) | {"task": settings_type}
        renamed = getattr(upgrade_of(task_class), "RENAMED_KEYS", {})

        files = _checked(self._files, schema, "", self._where, renamed)
        values = as_text(known_keys(stored or {}, schema))
        held = {
            key: said
            for key, said in value_at(values, "record.overridden", {}).items()
            if value_at(values, key, ...) is not ... and (self._said(key) in (said, _SILENT) or not said)
        }
        held = {} if isinstance(self.source, Config) else held  # an object sets every key
        earlier = {key: value_at(values, key) for key in held}
        if self.task and (stored is None or self._sets_settings):
            files["task"] = merged(as_text(_plain(self.task.settings)), files.get("task", {}))
        values = _overlaid(values, files, schema)
        for key, value in [*earlier.items(), *self._launcher.items()]:
            assign(values, key, value)
        for key, text in self._overrides:
            assign(values, key, _parse(key, text, schema))
        launched = self._launcher.get("precision")
        own = dict(self._overrides).get("precision") or files.get("precision") or launched
        if launched and own not in (launched, "null"):
            raise UserError(f"precision is {own}, but the launcher has --mixed_precision {launched}. Make them agree.")
        if not isinstance(self.source, Config):
            given = {key: self._said(key) for key, _ in self._overrides if key != "task_class"}
            values["record"] = {"overridden": held | given}
        return _build(_checked(values | {"task_class": task_path}, schema, "", "", renamed), settings_type)

    def in_files(self, key: str) -> Any:
        return as_typed(value_at(self._files, key))

    def _said(self, key: str) -> str:
        """A digest of what the files, or a Config, say of this key."""
        value = value_at(self._files, key, ...)
        return _SILENT if value is ... else digest(repr(as_typed(value)))[:8]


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


def value_at(values: Any, dotted_key: str, default: Any = None) -> Any:
    for name in dotted_key.split("."):
        if not isinstance(values, Mapping) or name not in values:
            return default
        values = values[name]
    return values


def is_within(key: str, sections: Iterable[str]) -> bool:
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def known_keys(values: Mapping[str, Any], schema: Mapping[str, Any]) -> dict[str, Any]:
    """Without those that the settings do not have."""
    known = {name: value for name, value in values.items() if name in schema}
    for name, value in known.items():
        if isinstance(value, Mapping) and (inner := _section(schema[name])) is not None:
            known[name] = known_keys(value, inner)
    return known


def _overlaid(base: Mapping[str, Any], changes: Mapping[str, Any], schema: Mapping[str, Any]) -> dict[str, Any]:
    """Sections merge key by key. A mapping that is one key's value is replaced, or no entry could be taken out."""
    result = dict(base)
    for name, value in changes.items():
        inner, old = _section(schema[name]), result.get(name)
        result[name] = _overlaid(old, value, inner) if inner and old and value is not None else value
    return result


def _section(annotation: Any) -> dict[str, Any] | None:
    return typing.get_type_hints(kind) if dataclasses.is_dataclass(kind := _required(annotation)) else None


def _has_own_settings(task: "Task") -> bool:
    return getattr(task, "was_given_settings", True) or task.settings != task.Settings()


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


def _checked(
    values: Mapping[str, Any], schema: Mapping[str, Any], prefix: str, origin: str, renamed: Mapping[str, str]
) -> dict[str, Any]:
    """Refuse unknown keys and misshapen sections, and undo YAML's guesses where the type is known."""
    result = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        if name not in schema:
            new = renamed.get(key.removeprefix("task.")) if prefix else None
            advice = f"It is now task.{new}." if new else did_you_mean(key, _keys(schema, prefix))
            raise UserError(f"Unknown key '{key}'{origin}. {advice}")
        annotation = _required(schema[name])
        is_section = dataclasses.is_dataclass(annotation)
        value = value if is_section and isinstance(value, Mapping) else as_typed(value, annotation)
        if value is None and is_section and annotation is schema[name]:
            continue  # a heading whose keys are all commented out
        if (is_section or typing.get_origin(annotation) is dict) and not isinstance(value, Mapping | None):
            raise UserError(f"{key}{origin} is {value!r}, but it holds keys: write {key}.<key>=<value>.")
        if is_section and value is not None:
            value = _checked(value, typing.get_type_hints(annotation), f"{key}.", origin, renamed)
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
        whole = OmegaConf.merge(typed, values)
        plain: Any = OmegaConf.to_container(whole, resolve=True)
        check_bounds(plain, Config, "")
        check_bounds(plain["task"], settings_type, "task")
        config = OmegaConf.to_object(whole)
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key or 'config'}: {str(error).splitlines()[0].rstrip('.')}.") from None
    except ValueError as error:  # from a Settings.__post_init__
        raise UserError(str(error)) from None
    assert isinstance(config, Config)
    return config
