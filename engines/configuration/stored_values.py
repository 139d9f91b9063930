"""Presets yield to a stored config, so that a run or checkpoint keeps its meaning when a release changes its preset."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from engines.config import Config
from engines.configuration.config_files import as_text, assign, flatten, load_layers, source_layers, to_values
from engines.configuration.presets import BUILT_IN_FOLDER, presets_in
from engines.configuration.task_lookup import current_task_path
from engines.errors import UserError
from engines.renaming import with_current_keys
from engines.runtime.run_log import log

if TYPE_CHECKING:
    from engines.task import Task

# A config without this key was stored when inputs went one at a time, and its predictions stay the same to the bit.
BEFORE_BATCHING = {"infer": {"batch_size": 1}}
_BOOKKEEPING = ("task_class", "name", "overridden", "origin")
_THE_MACHINES = ("train.sharded", "infer.num_workers")  # they change no result


def keep_stored_values(config: Config, saved: Mapping[str, Any], task: "Task | None") -> Config:
    """`config`, with the values of `saved` for each key that was the preset's to set then, and still is.

    Asking for another preset than the stored one brings the keys in which those two differ today. Where the stored one
    is unknown, the keys that did not exist yet keep their defaults.
    """
    if not config.origin.preset or current_task_path(str(saved.get("task_class"))) != config.task_class:
        return config
    try:
        stored = load_layers([BEFORE_BATCHING, as_text(saved)], [], task)
    except UserError:  # loading the weights, or the check on resume, says what does not fit
        return config
    now, then, present = _by_key(config), _by_key(stored), flatten(with_current_keys(saved, type(config.task)))
    presets = _by_key(own) if (own := _own_preset(stored, config, task)) else None
    chosen = [*_BOOKKEEPING, *config.overridden, *config.origin.edited, *stored.overridden, *stored.origin.edited]
    chosen += [*_THE_MACHINES, *_filled_in_by_the_engine(config, stored)]
    kept = {
        key: then[key]
        for key in _leaves(config, stored)
        if now[key] != then[key]
        and not any(_overlap(key, other) for other in chosen)
        and (presets.get(key) == now[key] if presets else not any(_overlap(key, other) for other in present))
    }
    if not kept:
        return config
    listed = "".join(f"\n  {key}: {json.dumps(value)}, not {json.dumps(now[key])}" for key, value in kept.items())
    log.warning(
        f"{config.origin.preset} differs from what these weights were trained with, and the stored values hold:{listed}"
        "\nTo change one, set it on the command line. A new run takes them all from the preset."
    )
    values = to_values(config)
    for key, value in kept.items():
        assign(values, key, value)
    return load_layers([as_text(values)], [], task)


def _own_preset(stored: Config, config: Config, task: "Task | None") -> Config | None:
    """What the preset behind `stored` gives today. A config without an `origin` may still tell by its name."""
    files = presets_in(BUILT_IN_FOLDER)
    by_name = config.origin.preset if stored.name == config.name else stored.name
    if path := files.get(stored.origin.preset or by_name or ""):
        with suppress(UserError):  # such as a key that a user's subclass requires
            return load_layers([*source_layers(path), {"task_class": config.task_class}], [], task)
    return None


def _filled_in_by_the_engine(config: Config, stored: Config) -> Iterator[str]:
    """Keys whose stored value is the launcher's, or only spells out the preset's."""
    if config.precision is None:
        yield "precision"
    if f"/{stored.checkpoint.best_metric}".endswith(f"/{config.checkpoint.best_metric}"):
        yield "checkpoint.best_metric"
        if stored.checkpoint.mode == config.checkpoint.mode:
            yield "checkpoint.best_mode"


def _leaves(section: Any, other: Any, prefix: str = "") -> Iterator[str]:
    """The dotted keys of two configs. A mapping, or a section that one of them has switched off, is one value."""
    for name in (field.name for field in dataclasses.fields(section)):
        pair = getattr(section, name), getattr(other, name)
        both_sections = all(map(dataclasses.is_dataclass, pair))
        yield from _leaves(*pair, f"{prefix}{name}.") if both_sections else [f"{prefix}{name}"]


def _by_key(config: Config) -> dict[str, Any]:
    """Every key's and section's plain value."""

    def entries(values: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for name, value in values.items():
            yield f"{prefix}{name}", value
            yield from entries(value, f"{prefix}{name}.") if isinstance(value, Mapping) else ()

    return dict(entries(to_values(config), ""))


def _overlap(key: str, other: str) -> bool:
    return f"{key}.".startswith(f"{other}.") or f"{other}.".startswith(f"{key}.")
