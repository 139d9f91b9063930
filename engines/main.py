"""The command line. Nothing heavy is imported until the flags have been checked."""

import argparse
import gc
import os
import sys
import time
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

from engines.errors import UserError, did_you_mean, run_command
from engines.runtime.signals import exit_with_parent

# Each is a module of `engines.commands` with a `main(arguments)`.
_COMMANDS = {
    "report": "build the HTML report of one run, or of several side by side",
    "export": "write a weights-only folder with a model card",
    "replay": "run one training step again, and name the samples and operation at fault",
    "doctor": "check this machine's devices, exact resume and precisions, for a bug report",
}
_TRAINING_FLAGS = ("restart", "dry_run")


class Parser(argparse.ArgumentParser):
    """Reports a mistake in one message, and takes `dotted.key=value` overrides anywhere among the flags."""

    def __init__(self, prog: str, description: str, epilog: str | None = None) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(prog, description=description, epilog=epilog, allow_abbrev=False, formatter_class=formatter)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")

    def parse(self, arguments: Sequence[str] | None = None) -> argparse.Namespace:
        options, unknown = self.parse_known_intermixed_args(arguments)
        for word in unknown:
            flag = word.partition("=")[0]
            if "." in flag and flag.startswith("--"):
                raise UserError(f"Unknown flag {flag}. Config keys take no dashes: write {flag[2:]}=VALUE.")
            raise UserError(f"Unknown argument {flag}. {did_you_mean(flag, self._option_string_actions)}")
        return options


def _recipes() -> list[str]:
    """Those with a `funcs/<recipe>/commands.py`, found without importing any. Users' own `funcs/` folders count too."""
    spec = find_spec("funcs")
    folders = spec.submodule_search_locations or [] if spec else []
    return sorted({path.parent.name for folder in folders for path in Path(folder).glob("*/commands.py")})


def _run_recipe_command(recipe: str, name: str = "--help", *arguments: str) -> int:
    """`COMMANDS` maps each name to (a module with a `main(arguments)`, its purpose)."""
    commands = import_module(f"funcs.{recipe}.commands").COMMANDS
    if name in ("-h", "--help"):
        width = max(map(len, commands))
        print("\n".join(f"stepkeel {recipe} {name:<{width}}  {purpose}" for name, (_, purpose) in commands.items()))
        return 0
    if name not in commands:
        raise UserError(f"The {recipe} recipe has no command '{name}'. {did_you_mean(name, commands)}")
    return import_module(commands[name][0]).main(list(arguments)) or 0


def _parser() -> Parser:
    commands = "\n".join(f"  stepkeel {name:<8}{purpose}" for name, purpose in _COMMANDS.items())
    recipes = f"\n\na recipe's own tools:\n  stepkeel {{{','.join(_recipes())}}} [COMMAND]" if _recipes() else ""
    epilog = f"other commands:\n{commands}{recipes}"
    parser = Parser("stepkeel", "Train, evaluate or infer. Training resumes by itself.", epilog)
    add = parser.add_argument
    add("--mode", choices=["train", "eval", "infer"], help="what to do")
    add("--config", metavar="PRESET|FILE", help="default: the run's own config, or else image/digits")
    add("--run_dir", metavar="DIR", help="default: outputs/<preset name>")
    add("--checkpoint", metavar="latest|best|PATH", help="for eval and infer; default: best, or else latest")
    add("--input_dir", metavar="DIR", help="the folder tree to infer on, or one file")
    add("--output_dir", metavar="DIR", help="default: <run_dir>/eval, or <run_dir>/infer/<input folder's name>")
    add("--restart", action="store_true", help="move the old run aside and train from the start")
    add("--accept_changes", action="store_true", help="go on although settings or data differ from the run's")
    add("--overwrite", action="store_true", help="replace files that are in the way, and reuse no earlier result")
    add("--dry_run", action="store_true", help="rehearse training in a scratch folder, and print sizes and costs")
    add("--list", action="store_true", help="list the presets")
    add("--print_config", action="store_true", help="print the resulting config and stop")
    add("overrides", nargs="*", metavar="dotted.key=value", help="config overrides, such as train.epochs=5")
    return parser


def _check_flags(options: argparse.Namespace) -> None:
    for word in options.overrides:
        if "=" not in word:
            advice = (
                did_you_mean(word, [*_COMMANDS, *_recipes()]) if "." not in word else "Put no spaces around the '='."
            )
            raise UserError(f"'{word}' is neither a command nor a dotted.key=value override. {advice}")
    if options.mode is None and not (options.print_config or options.dry_run):
        raise UserError("Pass --mode train, eval or infer. See stepkeel --help.")
    unused = {"eval": (*_TRAINING_FLAGS, "input_dir"), "infer": _TRAINING_FLAGS, "train": ("input_dir", "output_dir")}
    for flag in unused.get(options.mode, ()):
        if getattr(options, flag):
            raise UserError(f"--{flag} has no meaning with --mode {options.mode}. Leave it out.")


def _import_torch() -> None:
    """Its objects last as long as the process. Searching them for garbage is a tenth of a short command."""
    gc.disable()
    import_module("torch")
    gc.freeze()
    gc.enable()


def _run(arguments: Sequence[str]) -> int:
    if arguments and arguments[0] in _COMMANDS:
        return import_module(f"engines.commands.{arguments[0]}").main(arguments[1:])
    if arguments and arguments[0] in _recipes():
        return _run_recipe_command(*arguments)
    options = _parser().parse(arguments)
    if options.list:
        from engines.configuration.presets import find_presets, summary

        print("\n".join(f"{name:<32}{summary(path)}" for name, path in find_presets().items()))
        return 0
    _check_flags(options)
    if "torch" not in sys.modules:
        _import_torch()

    from engines.configuration.privacy import stored_values
    from engines.configuration.values import to_yaml
    from engines.engine import Engine
    from engines.runtime.ranks import leave_process_group

    flags = ("overrides", "run_dir", "checkpoint", "input_dir", "output_dir", "restart", "accept_changes", "overwrite")
    engine = Engine(options.config, options.mode or "train", **{flag: getattr(options, flag) for flag in flags})
    failed = False
    if options.print_config:
        print(to_yaml(stored_values(engine.config)), end="")
    elif options.dry_run:
        engine.dry_run()
    elif options.mode == "train":
        engine.train()
    elif options.mode == "eval":
        engine.eval()
    else:
        failed = any("error" in line for line in engine.infer())
    leave_process_group()
    return int(failed)


def _leave_message_to_main_rank(error: Exception) -> bool:
    if os.environ.get("LOCAL_RANK", "0") == "0":
        return False
    # The launcher ends every rank when one exits. If the main rank has met the same error, this wait lets it speak.
    time.sleep(0.5 if hasattr(error, "on_every_rank") else 3)
    return hasattr(error, "on_every_rank")


def main(arguments: Sequence[str] | None = None) -> int:
    # Set by torchrun and by `accelerate launch`. A run started from a shell is free to outlive it.
    if "TORCHELASTIC_RUN_ID" in os.environ or "ACCELERATE_DYNAMO_BACKEND" in os.environ:
        exit_with_parent()
    if str(Path.cwd()) not in sys.path:  # as with `python -m`, so that the `stepkeel` script finds users' tasks too
        sys.path.insert(0, str(Path.cwd()))
    words = sys.argv[1:] if arguments is None else arguments
    return run_command(lambda: _run(words), quiet=_leave_message_to_main_rank)


if __name__ == "__main__":
    sys.exit(main())
