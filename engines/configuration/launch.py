"""What one launch sets on purpose, laid over the defaults or over a run's stored config."""

import copy
import dataclasses
import os
import typing
from collections.abc import Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

from engines.config import DEFAULT_DECAY, Config, OptimizerConfig, Private, usual_mode
from engines.configuration import privacy
from engines.configuration.fsdp_flags import apply_fsdp_flags
from engines.configuration.presets import DEFAULT_PRESET, Preset, layers_of, merged, read_layers
from engines.configuration.schema import build, checked, known_keys, leaves, overlaid, parsed
from engines.configuration.task_lookup import import_task_class, upgrade_of
from engines.configuration.values import as_text, assign, differences, flatten, is_within, plain, to_values, value_at
from engines.configuration.yaml_values import as_typed
from engines.errors import UserError
from engines.files import digest

if TYPE_CHECKING:
    from engines.task import Task

ConfigSource = Config | Mapping[str, Any] | str | Path

_SILENT = "nothing"  # what the files say of a key that they leave out
_KEPT_BY_A_RUN = {"precision": "auto", "train.tf32": True}  # as presets and defaults, these yield to its own precision
_SHADOWED_BY = {
    "train.epochs": "train.max_steps",
    "checkpoint.every_epochs": "checkpoint.every_steps",
    "eval.every_epochs": "eval.every_steps",
}


def load_config(
    source: ConfigSource = DEFAULT_PRESET, overrides: Sequence[str] = (), task: "Task | None" = None
) -> Config:
    """Check a preset, file, mapping or Config, with `dotted.key=value` overrides on top.

    A `task` object stands in for `task_class`, and its settings are the defaults of the `task:` section.
    """
    return Launch(source, overrides, task).config()


class Launch:
    """Its files, its task object, the launcher's flags and its overrides, each on top of those before."""

    def __init__(self, source: ConfigSource | None, overrides: Sequence[str] = (), task: "Task | None" = None) -> None:
        self.source, self.task = source, task
        self._overrides, self._launcher = dict(map(_split, overrides)), _launcher_settings()
        layers: list[dict[str, Any]]
        if isinstance(source, Config):
            layers = [Preset(as_text({key: value for key, value in to_values(source).items() if value is not None}))]
        else:
            layers = read_layers(source) if isinstance(source, str | Path) else layers_of(source or {}, Path())
        self._own_keys = {key for layer in layers if not isinstance(layer, Preset) for key in flatten(layer)}
        if isinstance(source, Config):
            self._own_keys = set(source.record.chosen)
        if task and (own := own_settings(task)):
            layers.insert(0, {"task": as_text(own)})
        self._files = reduce(merged, layers)

    @property
    def task_path(self) -> Any:
        """The task that this launch names, if any."""
        if self.task is not None:
            return f"{type(self.task).__module__}.{type(self.task).__qualname__}"
        return self._overrides.get("task_class", self._files.get("task_class"))

    @property
    def name(self) -> str:
        name = self._overrides.get("name") or as_typed(self._files.get("name", Config.name), str)
        return self.config().name if "${" in str(name) else str(name)

    def bare(self) -> "Launch":
        """A launch of the same task that sets nothing."""
        bare = copy.copy(self)
        bare.source, bare._files = None, {"task_class": self.task_path}
        bare._overrides, bare._launcher, bare._own_keys = {}, {}, set()
        return bare

    def config(self, stored: Mapping[str, Any] | None = None) -> Config:
        """Over the defaults, or over the values of a `stored` config that has been upgraded."""
        task_path = self.task_path or (stored or {}).get("task_class")
        task_class = type(self.task) if self.task else import_task_class(task_path)
        settings_type = type(self.task.settings) if self.task else task_class.Settings
        if not dataclasses.is_dataclass(settings_type):
            raise UserError(f"The Settings of {task_path} must be a dataclass.")
        schema = typing.get_type_hints(Config) | {"task": settings_type}
        renamed = getattr(upgrade_of(task_class), "RENAMED_KEYS", {})

        base = as_text(known_keys(stored or {}, schema))
        files = checked(self._files, schema, renamed, f" in {self.source}" * isinstance(self.source, str | Path))
        held = self._still_overridden(base)
        values = overlaid(base, files, schema)
        for key, value in [*((key, value_at(base, key)) for key in held), *self._launcher.items()]:
            assign(values, key, value)
        for key, text in self._overrides.items():
            assign(values, key, parsed(key, text, schema))
        if "train.sharded" in self._launcher:
            apply_fsdp_flags(values)
        for key, fast in _KEPT_BY_A_RUN.items():
            if value_at(values, key) == fast and key not in {*self._own_keys, *self._overrides}:
                assign(values, key, value_at(base, key, fast))
        values = checked(values | {"task_class": task_path}, schema, renamed)
        self._settle_conflicts(values, files, held, files if isinstance(self.source, Config) else base)

        record = values.pop("record", {})
        # What was private stays so, unless a file now sets the key.
        in_files = (
            [] if isinstance(self.source, Config) else [key for key in flatten(files) if not is_within(key, held)]
        )
        earlier = to_values(self.source) if isinstance(self.source, Config) else stored
        private = {
            key: Private(**entry)
            for key, entry in value_at(earlier, "record.private", {}).items()
            if not any(is_within(each, [key]) for each in in_files)
        }
        privacy.fill_in(values, private)
        config = build(values, settings_type)
        given = {key: self._said(key) for key in self._overrides if key != "task_class"}
        config.record.overridden = (record.get("overridden", {}) if isinstance(self.source, Config) else held) | given
        # A file may spell out every default, as a copy of a stored config does.
        usual, now = to_values(Config(optimizer=OptimizerConfig(config.optimizer.name))), to_values(config)
        own = {key for key in self._own_keys if value_at(now, key) != value_at(usual, key, ...)}
        config.record.chosen = sorted(own.union(given) - {"name", "task_class"})
        privacy.note_private(config, leaves(values, schema), private)
        return config

    def in_files(self, key: str) -> Any:
        return as_typed(value_at(self._files, key))

    def _said(self, key: str) -> str:
        """A digest of what the files say of this key."""
        value = value_at(self._files, key, ...)
        return _SILENT if value is ... else digest(repr(as_typed(value)))[:8]

    def _still_overridden(self, stored: Mapping[str, Any]) -> dict[str, str]:
        """An earlier command line's value holds until the files say something new. A Config sets every key."""
        earlier = {} if isinstance(self.source, Config) else value_at(stored, "record.overridden", {})
        return {
            key: said
            for key, said in earlier.items()
            if value_at(stored, key, ...) is not ... and (not said or self._said(key) in (said, _SILENT))
        }

    def _settle_conflicts(
        self, values: dict[str, Any], files: Mapping[str, Any], held: Mapping[str, str], base: Mapping[str, Any]
    ) -> None:
        """Where the user sets one key, and a lower layer has set another that depends on it."""

        def layer(key: str) -> int:
            return 2 if key in self._overrides or key in held else 1 if key in self._own_keys else 0

        for key, winner in _SHADOWED_BY.items():
            if layer(key) > layer(winner) and value_at(values, key) and (wins := value_at(values, winner)):
                raise UserError(f"{key} has no effect while {winner} is {wins}. Set that instead, or {winner}=null.")
        metric = value_at(values, "checkpoint.best_metric")
        if layer("checkpoint.best_metric") > layer("checkpoint.best_mode") and metric and usual_mode(metric):
            assign(values, "checkpoint.best_mode", None)  # which was another metric's
        former, decay = value_at(base, "optimizer.name"), "optimizer.weight_decay"
        if (
            former != value_at(values, "optimizer.name")
            and not layer(decay)
            and value_at(values, decay, ...) == DEFAULT_DECAY.get(former)
        ):
            assign(values, decay, None)  # which was the former optimizer's default
        launched, own = self._launcher.get("precision"), self._overrides.get("precision") or files.get("precision")
        if launched and own not in (launched, None, "auto"):
            raise UserError(f"precision is {own}, but the launcher has --mixed_precision {launched}. Make them agree.")


def own_settings(task: "Task") -> dict[str, Any]:
    """What the program has set on a task object, without what an earlier launch has laid over that."""
    now = plain(task.settings)
    if task.bound_settings is None:
        return now if task.was_given_settings or task.settings != task.Settings() else {}
    own, bound = copy.deepcopy(task.bound_settings)
    for key in differences(bound, now):
        assign(own, key, value_at(now, key))
    return own


def _split(override: str) -> tuple[str, str]:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise UserError(f"'{override}' is not an override. Write dotted.key=value, with no spaces around the '='.")
    return key, text


def _launcher_settings() -> dict[str, Any]:
    """The flags of `accelerate launch`, as config keys. It always passes its defaults too, so those set nothing."""
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if precision not in ("no", "bf16", "fp16"):
        raise UserError(f"--mixed_precision {precision} is not supported. Choose no, bf16 or fp16.")
    backend, mode = (os.environ.get(f"ACCELERATE_DYNAMO_{name}", "").lower() for name in ("BACKEND", "MODE"))
    flags = [
        name
        for name in ("FULLGRAPH", "DYNAMIC")
        if os.environ.get(f"ACCELERATE_DYNAMO_USE_{name}", "").lower() == "true"
    ]
    compiles = backend not in ("", "no")
    options = (
        {"backend": backend}
        | {name.lower(): True for name in flags}
        | ({"mode": mode} if mode not in ("", "default") else {})
    )
    settings = {
        "precision": precision != "no" and precision,
        "train.sharded": os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true",
        "train.compile": compiles,
        "train.compile_options": compiles and options,
    }
    return {key: value for key, value in settings.items() if value}
