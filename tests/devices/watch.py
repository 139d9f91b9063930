"""Noting each fault and host wait of a pretend device, with the line of ours that caused it."""

import re
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import torch

from tests.devices import rules

_ROOT = f"{Path(__file__).parent.parent.parent}/"
_OWN = tuple(f"{_ROOT}tests/devices/{name}.py" for name in ("pretend", "watch", "check"))


def _is_ours(file):
    return file.startswith(_ROOT) and "site-packages" not in file and file not in _OWN


def _source_line():
    """In a backward pass, the line of the forward pass, if autograd's anomaly mode has kept it."""
    if (node := torch._C._current_autograd_node()) is not None:
        for entry in reversed(node.metadata.get("traceback_", ())):
            if (found := re.match(r'\s*File "(.*)", line (\d+)', entry)) and _is_ours(found[1]):
                return f"{found[1].removeprefix(_ROOT)}:{found[2]} (its backward)"
    frame = sys._getframe()
    while frame and not _is_ours(frame.f_code.co_filename):
        frame = frame.f_back
    place = f"{frame.f_code.co_filename.removeprefix(_ROOT)}:{frame.f_lineno}" if frame else "outside the project"
    return f"{place} ({node.name()})" if node else place


class Watch:
    def __init__(self, kind):
        self.kind = kind
        self.faults = Counter()  # "file:line: what" -> times
        self.steps = []  # for each counted step, its waits in the same form
        self.operations = 0  # in counted steps
        self._waits = None

    @contextmanager
    def counting_waits(self):
        self._waits = Counter()
        try:
            yield
        finally:
            self.steps.append(self._waits)
            self._waits = None

    def fault(self, what):
        self.faults[f"{_source_line()}: {what}"] += 1

    def before(self, call):
        for what in rules.refusals(call):
            self.fault(what)
        if self._waits is not None:
            self.operations += 1
            if why := rules.wait(call):
                self._waits[f"{_source_line()}: {why}"] += 1

    def after(self, call, result):
        # Only where float64 first appears, not in all that is computed from it.
        if (what := rules.result_refusal(result)) and not any(rules.result_refusal(tensor) for tensor in call.tensors):
            self.fault(what)
