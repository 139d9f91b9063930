"""`stepkeel doctor`: try the engine's promises on this machine, and print a block for a bug report.

This process never imports torch, so it can still report when torch or a driver crashes.
"""

import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from engines.commands.doctor.checks import Verdict, check_one_process, check_ranks
from engines.commands.doctor.machine import software
from engines.commands.doctor.trials import Lab
from engines.errors import UserError
from engines.main import Parser

_WIDTH = 16


def main(arguments: Sequence[str]) -> int:
    parser = Parser("stepkeel doctor", "Check this machine's devices, precisions, exact resume and rank agreement.")
    parser.add_argument("--folder", type=Path, metavar="DIR", help="try on this folder's disk; default: the temporary")
    parser.add_argument("--timeout", type=float, default=120, metavar="SECONDS", help="for one trial; default: 120")
    options = parser.parse(arguments)
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UserError("The doctor starts its own processes. Run `stepkeel doctor` with no launcher.")
    if not options.timeout > 0:
        raise UserError(f"--timeout is {options.timeout}; give a number of seconds above 0.")
    try:
        scratch = tempfile.TemporaryDirectory(prefix="stepkeel-doctor-", dir=options.folder, ignore_cleanup_errors=True)
    except OSError as error:
        raise UserError(f"--folder: cannot write in {options.folder} ({error.strerror}). Name another.") from None
    with scratch as folder:
        return examine(Lab(Path(folder), options.timeout))


def examine(lab: Lab) -> int:
    started = time.monotonic()
    print("Training a small network in each precision, and through a kill and a resume ...", flush=True)
    hardware, verdicts = check_one_process(lab)
    print("Training it on several processes ...", flush=True)
    verdicts += check_ranks(lab, hardware.get("peers", 0))
    failed = [verdict.name for verdict in verdicts if not verdict.passed]
    outcome = f"FAILED: {', '.join(failed)}" if failed else "All checks passed"
    print(f"{outcome} ({time.monotonic() - started:.0f} s). For a bug report, paste this block:\n")
    print(_block(software() | hardware.get("lines", {}), verdicts))
    return int(bool(failed))


def _block(facts: dict[str, str], verdicts: Sequence[Verdict]) -> str:
    lines = [f"{name:<{_WIDTH}}{text}" for name, text in facts.items()]
    lines += ["", *(f"{each.name:<{_WIDTH}}{'ok' if each.passed else 'FAILED':<8}{each.finding}" for each in verdicts)]
    shown = set()
    for each in verdicts:
        if each.evidence and each.evidence not in shown:
            lines += ["", f"--- {each.name} ---", each.evidence]
            shown.add(each.evidence)
    text, home = "\n".join(lines), Path.home()
    return f"```text\n{text.replace(str(home), '~') if home.name else text}\n```"
