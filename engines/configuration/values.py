"""A config as plain values: nested dicts, dotted keys, differences and YAML."""

import dataclasses
import json
import re
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from pathlib import Path
from typing import Any, NoReturn

import yaml

from engines.config import Config
from engines.errors import UserError


class Withheld:
    """Stands for a setting that came from the environment and was not stored. Only using it is an error."""

    def __init__(self, key: str, template: Any) -> None:
        self.key, self.template = key, template

    def _refuse(self, *_: object) -> NoReturn:
        raise UserError(
            f"{self.key} was {self.template}, and text from the environment is not stored. Set the variable as it was, "
            f"or pass {self.key}=VALUE."
        )

    __bool__ = __str__ = __format__ = __fspath__ = __eq__ = __hash__ = __len__ = __iter__ = __add__ = __radd__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if not hasattr(str, name) or name.startswith("_"):
            raise AttributeError(name)
        self._refuse()


def to_values(config: Config) -> dict[str, Any]:
    return {key: value for key, value in plain(config).items() if key != "task" or value is not None}


def to_yaml(values: Mapping[str, Any]) -> str:
    # Quoting every string keeps values such as "1e3" text, whichever YAML dialect reads them back.
    class Dumper(yaml.SafeDumper):
        pass

    def text(dumper: Dumper, value: str) -> yaml.Node:
        return dumper.represent_scalar("tag:yaml.org,2002:str", value, None if value.isidentifier() else '"')

    Dumper.add_representer(str, text)
    return yaml.dump(dict(values), Dumper=Dumper, sort_keys=False, allow_unicode=True)


def map_text(values: Any, func: Callable[[str], Any]) -> Any:
    if isinstance(values, Mapping):
        return {key: map_text(value, func) for key, value in values.items()}
    if isinstance(values, list):
        return [map_text(value, func) for value in values]
    return func(values) if isinstance(values, str) else values


def as_text(values: Any) -> Any:
    """Escape `${...}`, so that stored values and command-line text are never interpolated."""
    return map_text(values, lambda text: re.sub(r"(\\*)\$\{", r"\1\1\\${", text))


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


def plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Withheld):
        return value.template
    if isinstance(value, Enum):
        return value.name
    return str(value) if isinstance(value, Path) else value
