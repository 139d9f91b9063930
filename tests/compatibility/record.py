"""Record what a release offers and stores, for the tests beside this file. A release's record is never rewritten.

From a checkout of the release:  PYTHONPATH=. python PATH/TO/record.py PATH/TO/tests/compatibility/<commit>
"""

import argparse
import dataclasses
import importlib
import inspect
import json
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import engines

PACKAGES = ("engines", "funcs", "models", "data", "stepkeel_base")
STORED_STEP = 4
SMALLER = {
    "lidar/smoke": ["optimizer.name=sgd", "optimizer.momentum=0"],  # Adam's moments would triple its size
    "fusion/smoke": ["task.demo.points=400"],  # all are kept: which ones a sample keeps depends on the processor
}


def parameters(func):
    """Names in order; `*` leads a keyword-only one, and `=` follows an optional one."""
    try:
        found = inspect.signature(func).parameters.values()
    except ValueError:  # an exception class with the built-in constructor
        return []
    return [
        f"{'*' * (p.kind == p.KEYWORD_ONLY)}{p.name}{'=' * (p.default is not p.empty)}"
        for p in found
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]


def public_names(module):
    names = {}
    for name, value in vars(module).items():
        if not name.startswith("_") and callable(value) and getattr(value, "__module__", None) == module.__name__:
            names[name] = " ".join(parameters(value))
            if name in engines.__all__ and inspect.isclass(value):
                methods = [key for key in vars(value) if key[0] != "_" and inspect.isroutine(getattr(value, key))]
                names |= {f"{name}.{key}": " ".join(parameters(getattr(value, key))) for key in methods}
    return names


def flags_of(main):
    """The flags of the parser that `main` builds, caught when it starts to parse."""

    class Caught(BaseException):
        pass

    def catch(parser, *_, **__):
        raise Caught(sorted(parser._option_string_actions))

    catching = {"parse_known_args": catch, "parse_known_intermixed_args": catch}
    with mock.patch.multiple(argparse.ArgumentParser, **catching), mock.patch("sys.argv", ["program", "--help"]):
        try:
            main(*[["--help"]][: len(parameters(main))])
        except Caught as caught:
            return caught.args[0]
    return []


def keys_of(settings, prefix=""):
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if dataclasses.is_dataclass(value):
            yield from keys_of(value, f"{prefix}{field.name}.")
        else:
            yield f"{prefix}{field.name}"


def numbers(values, prefix=""):
    """Every number in nested results but the timings, by its path."""
    if isinstance(values, dict | list):
        items = values.items() if isinstance(values, dict) else enumerate(values)
        kept = [(key, item) for key, item in items if "second" not in str(key)]
        return {path: n for key, item in kept for path, n in numbers(item, f"{prefix}/{key}").items()}
    return {prefix: values} if isinstance(values, int | float) else {}


def scores(results):
    return numbers(
        {name: {k: v for k, v in found.items() if isinstance(v, int | float)} for name, found in results.items()}
    )


def observe(run_dir, config=None):
    """Resume a run that stands at `STORED_STEP`, and use both its checkpoints."""
    stored = next((run_dir / "ckpts").iterdir())
    result = engines.Engine(config, run_dir=run_dir, overrides=["checkpoint.keep=9"]).train()
    lines = [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]
    seen = {"losses": numbers({line["step"]: line["loss"] for line in lines if "loss" in line})}
    for name, checkpoint in {"stored": stored, "resumed": result.checkpoint}.items():
        seen[name] = scores(engines.Engine(config, "eval", run_dir=run_dir, checkpoint=checkpoint).eval())
    first = engines.Engine(config, "infer", run_dir=run_dir, checkpoint=stored).infer(run_dir / "samples")[0]
    seen["prediction"] = numbers(json.loads(json.dumps(first)))
    return seen


def record_run(preset, folder):
    with tempfile.TemporaryDirectory() as scratch:
        whole, cut = Path(scratch, "whole"), Path(scratch, "cut")
        overrides = [f"checkpoint.every_steps={STORED_STEP}", "log.every_steps=1", *SMALLER.get(preset, [])]
        engines.Engine(preset, run_dir=whole, overrides=overrides).train()
        archive = folder / f"{preset.replace('/', '_')}.tar.xz"
        with tarfile.open(archive, "w:xz") as tar:
            for path in [*whole.glob(f"ckpts/*_step_{STORED_STEP}"), whole / "config.yaml"]:
                tar.add(path, path.relative_to(whole))
            tar.add(whole / "logs", "logs", recursive=False)
            tar.addfile(tarfile.TarInfo("logs/events.jsonl"))
        with tarfile.open(archive) as tar:
            tar.extractall(cut, filter="data")
        seen = observe(cut)
        return seen | {"prediction": dict(list(seen["prediction"].items())[:40])}


def main(folder):
    folder, root = Path(folder), Path(engines.__file__).parent.parent
    folder.mkdir(parents=True)
    paths = [
        path.relative_to(root).with_suffix("") for name in PACKAGES for path in sorted((root / name).rglob("*.py"))
    ]
    modules = [importlib.import_module(".".join(path.parts).removesuffix(".__init__")) for path in paths]
    presets = sorted(
        path.relative_to(root / "configs").with_suffix("").as_posix() for path in root.glob("configs/*/*.yaml")
    )
    configs = [engines.load_config(preset) for preset in presets]
    surface = {
        "exported": sorted(engines.__all__),
        "names": {module.__name__: public_names(module) for module in modules},
        "flags": {
            module.__name__: " ".join(flags_of(module.main))
            for module in modules
            if inspect.isfunction(getattr(module, "main", None))
        },
        "presets": presets,
        "keys": {config.task_class: [config.name, " ".join(keys_of(config))] for config in configs},
    }
    (folder / "surface.json").write_text(json.dumps(surface, indent=1) + "\n")
    runs = {preset: record_run(preset, folder) for preset in presets if preset.endswith("smoke")}
    (folder / "runs.json").write_text(json.dumps(runs, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
