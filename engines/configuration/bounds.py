"""The one range check: bounds declared on a field with `annotated_types`, as in `Annotated[float, Gt(0)]`."""

import dataclasses
import math
import operator
import typing
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from annotated_types import Ge, GroupedMetadata, Gt, Le, Lt, MaxLen, MinLen, MultipleOf

from engines.errors import UserError

# Bound -> (the test of a value against its limit, its words).
_RULES: dict[type, tuple[Any, str]] = {
    Ge: (operator.ge, "at least {:g}"),
    Gt: (operator.gt, "above {:g}"),
    Le: (operator.le, "at most {:g}"),
    Lt: (operator.lt, "below {:g}"),
    MultipleOf: (lambda value, limit: value % limit == 0, "a multiple of {:g}"),
    MinLen: (lambda value, limit: len(value) >= limit, "of length {} or more"),
    MaxLen: (lambda value, limit: len(value) <= limit, "of length {} or less"),
}


def check_bounds(value: Any, annotation: Any, key: str) -> None:
    """`value` is plain: a section is a dict. None passes, and a bounded number must be finite."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if value is None:
        return
    if origin is Annotated:
        rules = [(*_RULES[type(bound)], dataclasses.astuple(bound)[0]) for bound in _bounds(arguments[1:])]
        is_finite = not (rules and isinstance(value, float)) or math.isfinite(value)
        if not (is_finite and all(holds(value, limit) for holds, _, limit in rules)):
            allowed = " and ".join(words.format(limit) for _, words, limit in rules)
            raise UserError(f"{key} is {value}; it must be {'' if is_finite else 'finite, '}{allowed}.")
        check_bounds(value, arguments[0], key)
    elif dataclasses.is_dataclass(annotation):
        for name, inner in typing.get_type_hints(annotation, include_extras=True).items():
            check_bounds(value.get(name), inner, f"{key}.{name}".lstrip("."))
    elif origin is dict:
        for name, item in value.items() if isinstance(value, Mapping) else ():
            check_bounds(item, arguments[1], f"{key}.{name}")
    elif origin in (list, tuple):
        for place, item in enumerate(value):
            check_bounds(item, arguments[place if origin is tuple and ... not in arguments else 0], f"{key}[{place}]")
    else:  # a union
        for option in arguments:
            check_bounds(value, option, key)


def _bounds(metadata: Any) -> Iterator[Any]:
    for entry in metadata:
        if isinstance(entry, GroupedMetadata):
            yield from _bounds(entry)
        elif type(entry) in _RULES:
            yield entry
