"""Which of our extras a command line needs, for `launch.sh` to install. It loads no torch.

python -m engines.configuration.extras [ARGUMENTS OF STEPKEEL]
"""

import argparse
import sys
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from engines.configuration.presets import DEFAULT_PRESET, merged, read_layers
from engines.configuration.values import assign, value_at
from engines.configuration.yaml_values import as_typed
from engines.errors import UserError

_RECIPES = ("image", "segmentation", "mesh", "volume", "lidar", "deform", "fusion")  # each has an extra of its name


def extras_for(arguments: Sequence[str]) -> list[str]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in ("--config", "--run_dir", "--checkpoint"):
        parser.add_argument(flag, nargs="?")
    options, rest = parser.parse_known_args(arguments)
    checkpoint = None if options.checkpoint in ("best", "latest") else options.checkpoint
    stored = Path(checkpoint or options.run_dir or "outputs/" + DEFAULT_PRESET).expanduser() / "config.yaml"
    if checkpoint and not options.config and not stored.is_file():
        return ["all"]  # on the Hub, so its recipe is not known yet
    try:
        values = as_typed(
            reduce(merged, read_layers(options.config or (stored if stored.is_file() else DEFAULT_PRESET)))
        )
    except UserError:
        return []  # the command itself says what is wrong
    for key, _, text in (word.partition("=") for word in rest):
        if key in ("task_class", "task.root", "task.dataset"):
            assign(values, key, None if text == "null" else text)
    return _extras_of(values, reads_inputs=any(word.startswith("--input_dir") for word in rest))


def _extras_of(values: dict[str, Any], reads_inputs: bool) -> list[str]:
    package, recipe, module, *_ = f"{values.get('task_class')}..".split(".")
    if package != "funcs" or recipe not in _RECIPES:
        return []
    if value_at(values, "task.digits") and not (value_at(values, "task.root") or value_at(values, "task.dataset")):
        return ["digits", *["image"] * reads_inputs]
    return [recipe, *["demo"] * ((recipe, module) == ("volume", "demo"))]


if __name__ == "__main__":
    print(*extras_for(sys.argv[1:]))
