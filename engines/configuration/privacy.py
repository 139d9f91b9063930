"""What may leave this machine: no local path and no text from the environment. Such text is not even stored.

`record.private` lists the keys. Paths and the engine's own keys are stored as they are. For the others it holds a
template, such as "${oc.env:TOKEN}", and a slow hash of the value. The environment fills a template in only where the
result has that hash, so a stranger's checkpoint can read nothing from it.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial, reduce
from pathlib import Path
from typing import Any

from engines.config import Config, Private
from engines.configuration.values import Withheld, as_text, assign, is_within, map_text, plain, to_values, value_at
from engines.errors import UserError
from engines.hub import is_hub_name
from engines.runtime.run_log import keep_secret, without_secrets

LOCAL_PATH = "<local path>"
_PLACES = ("task.root", "train.init_from", "checkpoint.mirror")
_VARIABLE = re.compile(r"(?<!\\)\$\{\s*oc\.env:\s*['\"]?(\w+)")
_TEMPLATE = re.compile(r"\$\{oc\.env:(\w+)\}")
_ABSOLUTE = re.compile(r"""(?<![^\s'"(=\[,])(?:~?/|[A-Za-z]:\\)[^\s/\\]+(?:[/\\][^\s,;:'"()\]]*)+""")
_TOKEN = r"(?=.*\d)\S{12,}"
_SHORTEST_SOUGHT = 4  # a shorter value is not looked for in other text, where it would occur by chance


def fill_in(values: dict[str, Any], earlier: Mapping[str, Private]) -> None:
    """Put the environment's text in place of stored templates, where that gives the value that they stand for."""
    for key, private in earlier.items():
        if private.template and value_at(values, key) == as_text(template := json.loads(private.template)):
            value = map_text(template, lambda text: _TEMPLATE.sub(lambda found: os.environ.get(found[1], ""), text))
            if check_of(key, value) == private.check:
                assign(values, key, as_text(value))


def note_private(config: Config, leaves: Iterable[tuple[str, Any, bool]], earlier: Mapping[str, Private]) -> None:
    """Set `record.private`. A leaf is (key, value as written, whether it is free text)."""
    leaves = list(leaves)
    names = [name for _, raw, _ in leaves for text in _texts(raw) for name in _VARIABLE.findall(text)]
    variables = {name: os.environ[name] for name in names if os.environ.get(name)}
    for key, raw, is_text in leaves:
        *sections, last = key.split(".")
        owner, was = reduce(getattr, sections, config), earlier.get(key)
        value = plain(getattr(owner, last))
        if not is_text or not set(_texts(value)) - {"", LOCAL_PATH}:
            continue
        is_interpolated = any(re.search(r"(?<!\\)\$\{", text) for text in _texts(raw))
        template = map_text(value, partial(_templated, key, variables)) if is_interpolated else value
        if was and was.template and value == json.loads(was.template):  # `fill_in` could not
            setattr(owner, last, Withheld(key, value))
            config.record.private[key] = was
        elif key.startswith("task.") and (template != value or (was and was.template)):
            stored = was.template if was and template == value else json.dumps(template)
            config.record.private[key] = Private(stored, check_of(key, value))
            parts = [os.environ.get(name, "") for name in _TEMPLATE.findall(stored)]
            hidden = set(_texts(value)) - set(_texts(json.loads(stored)))
            keep_secret(text for text in (*hidden, *parts) if len(text) >= _SHORTEST_SOUGHT)
        elif was or template != value or any(_is_local(key, text) for text in _texts(value)):
            config.record.private[key] = Private()


def stored_values(config: Config) -> dict[str, Any]:
    """The config as a run folder or checkpoint may hold it."""
    values = to_values(config)
    for key, private in config.record.private.items():
        if private.template:
            assign(values, key, json.loads(private.template))
    return values


class Redaction:
    """Takes what is private to a stored config, and any absolute path, out of what is to be shared."""

    def __init__(self, stored: Mapping[str, Any]) -> None:
        self._stored, self._private = stored, value_at(stored, "record.private", {})
        places = [text for key, value in _flat(stored) for text in _texts(value) if self._is_path(key, text)]
        spellings = {form for text in places for form in (text, str(Path(text).expanduser().absolute()))}
        known = [text.rstrip("/") for text in spellings | {str(Path.cwd())} if re.search(r"\w[/\\]|[/\\]\w", text)]
        self._known = re.compile(
            "|".join(rf"(?<![\w/]){re.escape(text)}(?!\w)" for text in sorted(known, key=len, reverse=True)) or "$^"
        )

    def _is_path(self, key: str, text: str) -> bool:
        is_plain = is_within(key, self._private) and not value_at(self._private.get(key), "template")
        return bool(text) and (is_plain or _is_local(key, text))

    def __call__(self, values: Any) -> Any:
        """Text, or JSON values with text in them."""
        return map_text(values, lambda text: self._without_paths(without_secrets(text)))

    def facts(self, values: Any) -> Any:
        """A model needs these as they are, so a word that a variable happens to hold stays. A token does not."""
        return map_text(values, lambda text: self._without_paths(without_secrets(text, _TOKEN)))

    def _without_paths(self, text: str) -> str:
        text = self._known.sub(LOCAL_PATH, text)
        return _ABSOLUTE.sub(lambda found: LOCAL_PATH if _is_local("", found[0]) else found[0], text)

    def config(self) -> dict[str, Any]:
        values = dict(self._stored)
        for key, value in _flat(self._stored):
            hidden = map_text(value, lambda text, key=key: LOCAL_PATH if self._is_path(key, text) else text)  # type: ignore[misc]
            assign(values, key, None if hidden != value and key in _PLACES[1:] else hidden)
        values["name"] = "run" if values.get("name") == LOCAL_PATH else values.get("name")
        secrets = {
            key: {"template": json.dumps(value_at(values, key))}
            for key, each in self._private.items()
            if each["template"]
        }
        shown = [key for key in value_at(values, "record.overridden", {}) if value_at(values, key) != LOCAL_PATH]
        assign(values, "record.overridden", dict.fromkeys(shown, ""))
        assign(values, "record.private", secrets)
        return values


@contextmanager
def naming_hidden_paths(config: Config) -> Iterator[None]:
    """For building an export's model, which may have read a file of its maker's."""
    try:
        yield
    except Exception as error:
        keys = [key for key, value in _flat(to_values(config)) if LOCAL_PATH in _texts(value)]
        if keys and LOCAL_PATH in str(error):
            raise UserError(
                f"This export holds no local path, and its model needs one: pass {'= or '.join(keys)}=."
            ) from error
        raise


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterable[tuple[str, Any]]:
    """As `flatten`, but a mapping whose keys hold dots, such as paths or patterns, stays whole."""
    for name, value in values.items():
        if isinstance(value, Mapping) and value and all(isinstance(key, str) and "." not in key for key in value):
            yield from _flat(value, f"{prefix}{name}.") if f"{prefix}{name}" != "record" else ()
        else:
            yield f"{prefix}{name}", value


def _is_local(key: str, text: str) -> bool:
    """An absolute path counts if its top folder is here: `/m/09x0r` is a class of AudioSet."""
    if key in _PLACES and not _TEMPLATE.search(text):
        return key != "train.init_from" or not is_hub_name(text)
    top = re.match(r"/[^/]+(?=/)", text)
    is_spelt_so = re.match(r"(~|\.\.?|[A-Za-z]:)[/\\]", text) or (top and os.path.isdir(top[0]))  # noqa: PTH112
    return key != "name" and bool(is_spelt_so or (re.search(r"[/\\]\w|\w[/\\]", text) and os.path.exists(text)))  # noqa: PTH110  (never raises)


def _texts(value: Any) -> list[str]:
    found: list[str] = []
    map_text(value, found.append)
    return found


def _templated(key: str, variables: Mapping[str, str], text: str) -> str:
    if _is_local(key, text) and "://" not in text:  # no secret, and a later launch needs it
        return text
    names = {value: name for name, value in variables.items()}
    pattern = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.sub(pattern, lambda found: f"${{oc.env:{names[found[0]]}}}", text) if names else text


def check_of(key: str, value: Any) -> str:
    return _slow_hash(key, json.dumps(value))


@cache
def _slow_hash(key: str, value: str) -> str:
    return hashlib.scrypt(value.encode(), salt=key.encode(), n=1 << 14, r=8, p=1, dklen=8).hex()
