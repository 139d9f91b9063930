"""YAML as people mean it: `1e-4` is a number, `010` is ten, and a text key keeps the spelling `007`."""

import dataclasses
import re
import types
import typing
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any, Literal

import yaml

MAX_DEPTH, MAX_VALUES = 30, 200_000
_TAG = "tag:yaml.org,2002:"


@dataclasses.dataclass(frozen=True, repr=False)
class Unquoted:
    """A number or truth value that would not be written back as it was spelt. The key's type decides which is meant."""

    value: int | float | bool
    spelling: str = dataclasses.field(compare=False)

    def __repr__(self) -> str:
        return self.spelling


class _Loader(yaml.SafeLoader):
    """PyYAML's Python parser: libyaml's refuses the escapes that stand for a file name that is not UTF-8."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        keys = Counter(key.value for key, _ in node.value if key.tag == f"{_TAG}str")
        for key, times in keys.most_common(1):
            if times > 1:
                raise yaml.MarkedYAMLError(problem=f"found duplicate key {key}", problem_mark=node.start_mark)
        return super().construct_mapping(node, deep)

    def construct_yaml_int(self, node: yaml.ScalarNode) -> int:
        is_decimal = re.fullmatch(r"[-+]?[\d_]+", node.value)
        return int(node.value.replace("_", "")) if is_decimal else super().construct_yaml_int(node)


def _with_spelling(construct: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def constructor(loader: _Loader, node: yaml.ScalarNode) -> Any:
        value = construct(loader, node)
        return value if type(value) is int and str(value) == node.value else Unquoted(value, node.value)

    return constructor


_Loader.add_implicit_resolver(f"{_TAG}float", re.compile(r"[-+]?(\d[\d_]*\.?[\d_]*|\.\d+)[eE][-+]?\d+$"), None)
for _kind in ("int", "float", "bool"):
    _Loader.add_constructor(_TAG + _kind, _with_spelling(getattr(_Loader, f"construct_yaml_{_kind}")))
_Loader.add_constructor(f"{_TAG}timestamp", lambda _, node: node.value)
_Loader.add_multi_constructor(  # what yaml.dump writes for a Path
    f"{_TAG}python/object/apply:pathlib.",
    lambda loader, _, node: str(PurePath(*loader.construct_sequence(node))),
)


def parse(text: str | bytes) -> Any:
    """The values, some of them `Unquoted`. Every fault is a `yaml.YAMLError`."""
    too_deep = yaml.YAMLError(f"it is nested more than {MAX_DEPTH} levels deep")
    loader = _Loader(text)
    try:
        top = loader.get_single_node()
        level, count = [top], 0
        for _ in range(MAX_DEPTH + 1):  # level by level, since aliases can make a short text huge or endless
            count += sum(len(node.value) for node in level if isinstance(node, yaml.CollectionNode))
            if count > MAX_VALUES:
                raise yaml.YAMLError(f"it holds more than {MAX_VALUES:,} values, the limit for a config")
            level = [inner for node in level for inner in _children(node)]
        if level:
            raise too_deep
        return top and loader.construct_document(top)
    except RecursionError:
        raise too_deep from None
    except (ValueError, KeyError, TypeError) as error:  # a value that does not fit its tag
        raise yaml.YAMLError(f"it has a value that cannot be read ({error})") from None


def _children(node: yaml.Node | None) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [part for pair in node.value for part in pair]
    return node.value if isinstance(node, yaml.SequenceNode) else []


def as_typed(value: Any, annotation: Any = Any) -> Any:
    """Plain values: each `Unquoted` becomes its spelling where `annotation` asks for text, and else its value."""
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    options = typing.get_args(annotation) if is_union else (annotation,)
    inner = {typing.get_origin(option): typing.get_args(option) for option in options}
    if isinstance(value, Mapping):
        section = next((typing.get_type_hints(option) for option in options if dataclasses.is_dataclass(option)), {})
        keys, items = inner.get(dict) or (Any, Any)
        return {as_typed(key, keys): as_typed(item, section.get(key, items)) for key, item in value.items()}
    if isinstance(value, list):
        kinds = [kind for kind in inner.get(list) or inner.get(tuple) or [Any] if kind is not Ellipsis]
        return [as_typed(item, kinds[min(place, len(kinds) - 1)]) for place, item in enumerate(value)]
    is_text = (str in options or Path in options) and not any(kind in options for kind in (int, float, bool))
    if isinstance(value, Unquoted):
        return value.spelling if is_text or value.spelling in inner.get(Literal, ()) else value.value
    return str(value) if is_text and type(value) is int else value
