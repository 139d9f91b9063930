"""What each library does under the same faults, with real processes. Rewrites the table in docs/results.md.

python -m benchmarks.fault_table        (needs `pip install lightning`)
"""

import os
import random
import re
import signal
import tempfile
import time
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from benchmarks import peers
from engines import run_command
from tests.support.processes import Job, preload

STEPS, SAVE_EVERY, FAULT_AT = 24, 5, 14  # an epoch has 8 steps, so the checkpoints fall inside epochs
PAGE = Path(__file__).parent.parent / "docs/results.md"


class Augmented:
    def __init__(self, size):
        self.inputs = torch.randn(size, 8, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        inputs = self.inputs[index]
        return {"inputs": inputs + 0.1 * torch.randn(8) + 0.1 * random.random(), "labels": inputs[:1]}


class Faulty(nn.Module):
    def __init__(self, folder, fault):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 1))
        self.folder, self.fault, self.forwards = folder, fault, 0

    def forward(self, inputs, labels):
        self.forwards += 1
        (self.folder / "forwards").write_text(str(self.forwards))
        loss = (self.layers(inputs) - labels).square().mean()
        if self.forwards == FAULT_AT and self.fault in ("SIGKILL", "SIGTERM"):
            time.sleep(0.5)  # any save in flight lands
            os.kill(os.getpid(), getattr(signal, self.fault))
            time.sleep(4)  # Trainer takes note of a SIGTERM 3 s later, by when steps this short would all be done
        if self.forwards == FAULT_AT and self.fault == "nan" and os.environ["RANK"] == "1":
            loss = loss * torch.nan
        return {"loss": loss}


def train(library, folder, fault, size, ranks, arguments):
    torch.manual_seed(0)
    random.seed(0)
    model = Faulty(folder, fault)
    (folder / "run").mkdir(exist_ok=True)
    job = peers.Job(
        model, Augmented(size), 8, STEPS, folder / "run", SAVE_EVERY, ranks, saves_on_sigterm=fault == "SIGTERM"
    )
    code = run_command(partial(peers.LIBRARIES[library], job))
    if not code and os.environ.get("RANK", "0") == "0":
        save_file(model.state_dict(), folder / "final")
    return code


def launch(library, folder, fault=None, size=64, ranks=1):
    folder.mkdir(exist_ok=True)
    return Job(ranks=ranks, program=partial(train, library, folder, fault, size, ranks)).wait()


def distance(folder, other):
    ours, theirs = load_file(folder / "final"), load_file(other / "final")
    return max((ours[name] - theirs[name]).abs().max().item() for name in ours)


def failure(job):
    errors = re.findall(r"^[\w.]*?(\w+Error)\b", job.output, re.MULTILINE)
    return f"crashes ({errors[-1]})" if errors else f"refuses, exit {job.codes[0]}"


def observe(library, root):
    cells = {}
    launch(library, root / "whole").expect(0)

    launch(library, root / "killed", "SIGKILL")
    launch(library, root / "killed").expect(0)
    gap = distance(root / "killed", root / "whole")
    cells["SIGKILL mid-epoch, then resume"] = f"weights differ by {gap:.0e}" if gap else "bit-identical"

    launch(library, root / "cut", "SIGKILL")
    newest = [
        path
        for path in (root / "cut/run").rglob("*")
        if path.suffix in (".safetensors", ".ckpt")
        and path.stem != "state"
        and re.search(r"[-_=]0*10\b", str(path.relative_to(root)))
    ]
    assert newest
    for path in newest:
        os.truncate(path, path.stat().st_size // 2)
    job = launch(library, root / "cut")
    cells["Newest checkpoint truncated"] = failure(job) if job.codes[0] else "resumes from the one before"

    job = launch(library, root / "nan", "nan", ranks=2)
    clean = not job.codes[0] and all(tensor.isfinite().all() for tensor in load_file(root / "nan/final").values())
    cells["NaN loss on one of two ranks"] = (
        failure(job) if job.codes[0] else "finite weights" if clean else "NaN weights, exit 0"
    )

    code = launch(library, root / "term", "SIGTERM").codes[0]
    launch(library, root / "term").expect(0)
    repeated = int((root / "term/forwards").read_text()) - (STEPS - FAULT_AT)
    cells[f"SIGTERM in step {FAULT_AT}"] = (
        f"{repeated} step{'s' * (repeated != 1)} lost, {'dies of the signal' if code < 0 else f'exit {code}'}"
    )

    launch(library, root / "other", "SIGKILL")
    job = launch(library, root / "other", size=80)
    cells["Resume on another dataset"] = failure(job) if job.codes[0] else "carries on"
    return cells


def main():
    preload("lightning", "transformers.trainer")
    columns = {}
    for library in peers.LIBRARIES:
        with tempfile.TemporaryDirectory() as root:
            columns[library] = observe(library, Path(root))
    rows = [["Fault", *columns], ["---"] * (len(columns) + 1)]
    rows += [[fault, *(cells[fault] for cells in columns.values())] for fault in columns["Stepkeel"]]
    versions = ", ".join(f"{name} {version(name)}" for name in ("accelerate", "transformers", "lightning", "torch"))
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows) + f"\n\nMeasured with {versions}.\n"
    print(table)
    PAGE.write_text(re.sub(r"(?s)(<!-- table -->\n).*(<!-- end -->)", lambda m: m[1] + table + m[2], PAGE.read_text()))


if __name__ == "__main__":
    main()
