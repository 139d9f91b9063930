"""Holding plain values to the config's dataclasses: their keys, types and bounds."""

import dataclasses
import re
import types
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from engines.config import Config
from engines.configuration.bounds import check_bounds
from engines.configuration.values import as_text
from engines.configuration.yaml_values import as_typed, parse
from engines.errors import UserError, did_you_mean


def known_keys(values: Mapping[str, Any], schema: Mapping[str, Any]) -> dict[str, Any]:
    """Without those that the settings do not have."""
    known = {name: value for name, value in values.items() if name in schema}
    for name, value in known.items():
        if isinstance(value, Mapping) and (inner := _section(schema[name])) is not None:
            known[name] = known_keys(value, inner)
    return known


def overlaid(base: Mapping[str, Any], changes: Mapping[str, Any], schema: Mapping[str, Any]) -> dict[str, Any]:
    """Sections merge key by key. A mapping that is one key's value is replaced, or no entry could be taken out."""
    result = dict(base)
    for name, value in changes.items():
        inner, old = _section(schema[name]), result.get(name)
        result[name] = overlaid(old, value, inner) if inner and old and value is not None else value
    return result


def leaves(values: Mapping[str, Any], schema: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any, bool]]:
    """Each key that is no section, its value, and whether that is free text rather than one of a few choices."""
    for name, value in values.items():
        if isinstance(value, Mapping) and (inner := _section(schema[name])) is not None:
            yield from leaves(value, inner, f"{prefix}{name}.")
        else:
            yield (
                f"{prefix}{name}",
                value,
                bool(re.search(r"\b(str|Path|Any)\b", re.sub(r"Literal\[.*?\]", "", str(schema[name])))),
            )


def parsed(key: str, text: str, schema: Mapping[str, Any]) -> Any:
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


def checked(
    values: Mapping[str, Any], schema: Mapping[str, Any], renamed: Mapping[str, str], origin: str = "", prefix: str = ""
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
            value = checked(value, typing.get_type_hints(annotation), renamed, origin, f"{key}.")
        elif annotation is int and isinstance(value, float) and value.is_integer():
            value = int(value)
        elif value is False and "no" in typing.get_args(annotation):
            value = "no"
        elif typing.get_origin(annotation) is list and isinstance(value, str | int | float) and "${" not in str(value):
            raise UserError(f"{key}{origin} is {value!r}, but it takes a list: write [{value}].")
        result[name] = value
    return result


def build(values: Mapping[str, Any], settings_type: type) -> Config:
    try:
        typed = OmegaConf.structured(Config)
        typed.optimizer.weight_decay = None  # the schema holds the default optimizer's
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


def _section(annotation: Any) -> dict[str, Any] | None:
    return typing.get_type_hints(kind) if dataclasses.is_dataclass(kind := _required(annotation)) else None


def _required(annotation: Any) -> Any:
    """`X | None` -> X."""
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        options = [option for option in typing.get_args(annotation) if option is not types.NoneType]
        return options[0] if len(options) == 1 else annotation
    return annotation


def _keys(schema: Mapping[str, Any], prefix: str) -> list[str]:
    keys = []
    for name, annotation in schema.items():
        keys.append(f"{prefix}{name}")
        if not prefix and dataclasses.is_dataclass(annotation):
            keys += [f"{name}.{field.name}" for field in dataclasses.fields(annotation)]
    return keys
