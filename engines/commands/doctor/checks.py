"""Which trials the doctor makes, and what their outcomes mean."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from engines.commands.doctor.trials import HARDWARE, Lab, Outcome, Trial

_PRECISIONS = {"fp32": "no", "bf16": "bf16", "fp16": "fp16"}
_EXACT = ("precision=no", "deterministic=true")
_KILLED_AT = 8
_MOST_RANKS = 8  # the probe's micro-batches in a step
_ROUNDING = 5e-4  # training moves a weight by about 0.02; a GPU's convolutions keep 10 bits


class Verdict(NamedTuple):
    name: str
    passed: bool
    finding: str
    evidence: str = ""


def check_one_process(lab: Lab) -> tuple[dict[str, Any], list[Verdict]]:
    """The machine's `hardware`, and the verdicts. Deterministic mode comes last, since a process stays in it."""
    precisions = [Trial(name, (f"precision={value}",)) for name, value in _PRECISIONS.items()]
    resuming = [
        Trial("undisturbed", _EXACT),
        Trial("killed", _EXACT, dies_at=_KILLED_AT),
        Trial("resumed", (*_EXACT, "train.num_workers=1"), run="killed"),
    ]
    outcomes = lab.run([Trial(HARDWARE), *precisions, *resuming])
    verdicts = [_learns(name, outcomes[name]) for name in _PRECISIONS]
    verdicts.append(_resumes(*(outcomes[trial.name] for trial in resuming)))
    if failure := _first_failure("devices", outcomes[HARDWARE]):
        return {}, [failure, *verdicts]
    return outcomes[HARDWARE].results[0], verdicts


def check_ranks(lab: Lab, peers: int) -> list[Verdict]:
    """On all GPUs if there are several, and otherwise on two CPU processes."""
    trials = [
        Trial("alone", _EXACT, alone=True),
        Trial("ranks", _EXACT),
        Trial("sharded", (*_EXACT, "train.sharded=true")),
    ]
    outcomes = lab.run(trials, ranks=min(max(peers, 2), _MOST_RANKS), on_cpu=peers < 2)
    names = {"ranks": "rank agreement", "sharded": "sharding"}
    return [_agree(name, outcomes[trial], outcomes["alone"]) for trial, name in names.items()]


def _first_failure(name: str, *outcomes: Outcome) -> Verdict | None:
    return next((Verdict(name, False, each.failure, each.evidence) for each in outcomes if each.failure), None)


def _largest_difference(results: Sequence[dict[str, Any]]) -> float:
    return float(np.ptp([result["weights"] for result in results], axis=0).max())


def _learns(name: str, outcome: Outcome) -> Verdict:
    if failure := _first_failure(name, outcome):
        return failure
    result = outcome.results[0]
    first, last = np.array(result["losses"], float)[[0, -1]]
    return Verdict(name, bool(last < first / 2), f"on {result['device']}, the loss went from {first:.3g} to {last:.3g}")


def _resumes(undisturbed: Outcome, killed: Outcome, resumed: Outcome) -> Verdict:
    name = "exact resume"
    if failure := _first_failure(name, undisturbed, resumed):
        return failure
    result = resumed.results[0]
    if not result["first_step"]:
        return Verdict(name, False, f"the killed run left nothing to resume ({killed.failure})", killed.evidence)
    difference = _largest_difference([*undisturbed.results, result])
    story = f"on {result['device']}, killed at step {_KILLED_AT} and resumed from {result['first_step']}"
    ending = "the same bits" if difference == 0 else f"weights differ by {difference:.2g}"
    return Verdict(name, difference == 0, f"{story}: {ending}")


def _agree(name: str, together: Outcome, alone: Outcome) -> Verdict:
    if failure := _first_failure(name, together, alone):
        return failure
    ranks = f"{len(together.results)} ranks on {together.results[0]['device']}"
    if among_ranks := _largest_difference(together.results):
        return Verdict(name, False, f"{ranks} differ from each other by {among_ranks:.2g}")
    difference = _largest_difference([*together.results, *alone.results])
    return Verdict(name, difference < _ROUNDING, f"{ranks} differ from one process by {difference:.2g}")
