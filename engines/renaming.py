"""Old names of a task's keys, as listed in `Task.renamed_keys`: in config values, and on the Settings class."""

import dataclasses
import functools
import typing
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

from engines.errors import UserError


def current_key(key: str, settings_type: type) -> str:
    """Today's name of a dotted config key. The most specific entry wins over that of its section."""
    renamed: Mapping[str, str] = getattr(settings_type, "_renamed_keys", {})
    for old in sorted(renamed, key=len, reverse=True):
        if f"{key}.".startswith(f"task.{old}."):
            return f"task.{renamed[old]}{key.removeprefix(f'task.{old}')}"
    return key


def with_current_keys(values: Mapping[str, Any], settings_type: type, origin: str = "") -> dict[str, Any]:
    """One file's values under today's names. Rename before merging files, so that the later one wins by either name."""
    renamed: Mapping[str, str] = getattr(settings_type, "_renamed_keys", {})
    result = dict(values)
    if not renamed:
        return result
    if isinstance(values.get("overridden"), list):
        result["overridden"] = [current_key(str(key), settings_type) for key in values["overridden"]]
    if isinstance(values.get("task"), Mapping):
        # Sections that hold an old or a new name are taken apart; any other value moves whole.
        sections = {
            f"task.{key}".rsplit(".", cut)[0] for pair in renamed.items() for key in pair for cut in range(1, 9)
        }
        result["task"] = {}
        for key, value in _leaves("task", values["task"], sections):
            _place(result, current_key(key, settings_type), value, f"{key}{origin}")
    return result


def _leaves(key: str, value: Any, sections: set[str]) -> list[tuple[str, Any]]:
    if key in sections and isinstance(value, Mapping) and value:
        return [leaf for name, inner in value.items() for leaf in _leaves(f"{key}.{name}", inner, sections)]
    return [(key, value)]


def _place(values: dict[str, Any], key: str, value: Any, source: str, depth: int = 0) -> None:
    name, *rest = key.split(".")[depth:]
    if rest:
        values[name] = dict(values[name]) if isinstance(values.get(name), Mapping) else {}
        _place(values[name], key, value, source, depth + 1)
    elif isinstance(values.get(name), Mapping) and isinstance(value, Mapping | None):
        for inner, item in (value or {}).items():
            _place(values, f"{key}.{inner}", item, source, depth)
    elif values.setdefault(name, value) != value:
        raise UserError(f"{source} is set twice, under an old name and under its new one. Keep only {key}.")


def accept_old_names(settings_type: type, renamed: Mapping[str, str]) -> None:
    """Let configs, the constructor and attribute access use each old name."""
    if not dataclasses.is_dataclass(settings_type):
        return
    declared = {field.name for field in dataclasses.fields(settings_type)}
    renamed = {old: new for old, new in renamed.items() if new.partition(".")[0] in declared}
    # A user's subclass may declare an old name as a field, to give it a default. It then stays a key, and wins.
    settings_type._renamed_keys = {old: new for old, new in renamed.items() if old not in declared}  # type: ignore[attr-defined]
    # The constructor's first wrapper acts last, and a key must go into its section after that has its new name.
    for old, new in sorted(renamed.items(), key=lambda pair: -pair[1].count(".")):
        section, _, name = old.rpartition(".")
        moved_section = current_key(f"task.{section}.", settings_type).removeprefix("task.") if section else ""
        if new.startswith(moved_section):  # or it has left its section, whose object cannot reach it
            owner = functools.reduce(_section_type, filter(None, moved_section.split(".")), settings_type)
            _add_alias(owner, name, new.removeprefix(moved_section))


def _section_type(owner: Any, name: str) -> Any:
    annotation = typing.get_type_hints(owner)[name]
    return next(filter(dataclasses.is_dataclass, (annotation, *typing.get_args(annotation))))


def _add_alias(owner: Any, old: str, new: str) -> None:
    if isinstance(vars(owner).get(old), property):
        return
    *sections, last = new.split(".")
    setattr(
        owner,
        old,
        property(attrgetter(new), lambda self, value: setattr(functools.reduce(getattr, sections, self), last, value)),
    )
    if old in owner.__dataclass_fields__:
        return
    construct = owner.__init__

    @functools.wraps(construct)
    def construct_with_old_name(self: Any, *arguments: Any, **keywords: Any) -> None:
        if old in keywords:
            head, *rest = new.split(".")
            value = keywords.pop(old)
            if rest:
                field = owner.__dataclass_fields__[head]
                default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
                value = _replaced(keywords.get(head, default), rest, value)
            keywords[head] = value
        construct(self, *arguments, **keywords)

    owner.__init__ = construct_with_old_name


def _replaced(section: Any, path: list[str], value: Any) -> Any:
    head, *rest = path
    return dataclasses.replace(section, **{head: _replaced(getattr(section, head), rest, value) if rest else value})
