"""Random sequences of what a researcher does, over folders salted with their own files.

No file of theirs is ever lost, and whatever is not refused gives what a fresh run gives.
"""

import shutil
import signal
import tempfile
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

import yaml
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import engines
from engines import Engine, UserError
from engines.commands import export
from tests.support import notes
from tests.support.processes import Job, die_in_step

PLACES = [
    "run/notes.md", "run/eval/val/notes.md", "run/logs/mine.log", "run/ckpts/mine.pt", "run/photos/a.txt",
    "run/samples/mine.txt", "run/ckpts/epoch_0_step_3/model.onnx", "run/eval_history/epoch_0_step_2/val/plot.png",
    "out/notes.md",
]  # fmt: skip
IN_THE_WAY = [
    "out/00.txt.value.txt", "out/predictions.jsonl", "run/eval/val/metrics.json", "run/eval/val/from_0.txt",
    "run/report.html", "run/samples/00.txt",
]  # fmt: skip


def write_config(home, scale):
    (home / "mine.yaml").write_text(
        yaml.safe_dump(notes.CONFIG | {"task": {"root": str(home / "data"), "scale": scale}})
    )


@cache
def fresh(scale, data):
    """The last metrics, the best ones and the predictions of a run that nothing has disturbed."""
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        (home / "data").mkdir()
        for name, text in data:
            (home / "data" / name).write_text(text)
        write_config(home, scale)
        last = Engine(home / "mine.yaml", run_dir=home / "run").train().metrics
        use = Engine(home / "mine.yaml", "eval", run_dir=home / "run")
        return last, use.eval(), use.infer(notes.fill(home / "inputs", 2))


class Week(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.home, self.scale, self.theirs, self.has_obstacles = Path(tempfile.mkdtemp()), 1.0, {}, False
        self.run, self.is_finished = None, False  # the scale and the data that the run began with
        notes.fill(self.home / "data")
        notes.fill(self.home / "inputs", 2)
        write_config(self.home, self.scale)

    def teardown(self):
        shutil.rmtree(self.home)

    @property
    def now(self):
        return self.scale, tuple((path.name, path.read_text()) for path in sorted((self.home / "data").iterdir()))

    def engine(self, mode="train", **options):
        return Engine(self.home / "mine.yaml", mode, run_dir=self.home / "run", **options)

    @contextmanager
    def refused_if(self, has_changed):
        try:
            yield
        except UserError as error:
            assert has_changed or (self.has_obstacles and "--overwrite" in str(error)), error
        else:
            assert not has_changed

    @initialize(is_killed=st.booleans())
    def begin(self, is_killed):
        self.kill(3) if is_killed else self.train()

    @rule(place=st.sampled_from(PLACES + IN_THE_WAY))
    def salt(self, place):
        path = self.home / place
        if "_step_" not in place or path.parent.exists():
            self.theirs.pop(path, None) if path.is_file() and path.read_text() == self.theirs.get(path) else None
            path = path if path not in self.theirs else path.with_name(f"{len(self.theirs)}.md")
            path.parent.mkdir(parents=True, exist_ok=True)
            self.theirs[path] = f"mine, {path.name}, {len(self.theirs)}"
            path.write_text(self.theirs[path])
            self.has_obstacles |= place in IN_THE_WAY

    @rule(scale=st.sampled_from([1.0, 2.0]))
    def edit_the_config(self, scale):
        self.scale = scale
        write_config(self.home, scale)

    @rule(adds=st.booleans())
    def edit_the_data(self, adds):
        path = self.home / "data" / ("50.txt" if adds else "03.txt")
        path.write_text("7.0" if adds or path.read_text() == "0.3" else "0.3")

    @rule()
    def train(self):
        with self.refused_if(self.run not in (None, self.now)):
            assert self.engine().train().metrics == fresh(*self.now)[0]
            self.run, self.is_finished = self.now, True

    @rule(then_kill=st.booleans())
    def restart(self, then_kill):
        self.run, self.is_finished = None, False
        if then_kill and not self.has_obstacles:
            self.kill(3, "--restart")
            return
        with self.refused_if(False):
            assert self.engine(restart=True).train().metrics == fresh(*self.now)[0]
            self.run, self.is_finished = self.now, True

    def kill(self, step, *flags):
        command = "--mode", "train", "--config", self.home / "mine.yaml", "--run_dir", self.home / "run", *flags
        Job(*command, before=partial(die_in_step, step)).expect(-signal.SIGKILL)
        self.run = self.now

    @precondition(lambda self: self.is_finished)
    @rule()
    def evaluate(self):
        with self.refused_if(self.scale != self.run[0]):
            found, expected = self.engine("eval").eval()["val"], fresh(*self.run)[1]["val"]
            assert found["names"] == expected["names"]
            assert found == expected or dict(self.now[1])["03.txt"] != dict(self.run[1])["03.txt"]

    @precondition(lambda self: self.is_finished)
    @rule()
    def infer(self):
        with self.refused_if(self.scale != self.run[0]):
            lines = self.engine("infer", output_dir=self.home / "out").infer(self.home / "inputs")
            for line, expected in zip(lines, fresh(*self.run)[2], strict=True):
                assert line == expected or (self.has_obstacles and "--overwrite" in line["error"])

    @precondition(lambda self: self.is_finished)
    @rule()
    def export(self):
        folder = Path(tempfile.mkdtemp(dir=self.home))
        with self.refused_if(self.scale != self.run[0]):
            export.main([f"--run_dir={self.home}/run", f"--config={self.home}/mine.yaml", f"--output_dir={folder}"])
            line = engines.load(folder, task=notes.Notes()).predict(self.home / "inputs/01.txt")
            assert line["value"] == fresh(*self.run)[2][1]["value"]

    @invariant()
    def nothing_of_theirs_is_lost(self):
        kept = {path.read_bytes() for path in self.home.rglob("*") if path.is_file() and path.stat().st_size < 99}
        assert [text for text in self.theirs.values() if text.encode() not in kept] == []
        ours = (
            "_step_",
            "metrics.json",
            "from_0.txt",
            "report.html",
            "00.txt",
        )  # may go along with what Stepkeel moves aside
        assert all(path.exists() for path in self.theirs if not any(word in str(path) for word in ours))


TestWeek = Week.TestCase
TestWeek.settings = settings(max_examples=12, stateful_step_count=16, phases=["generate"])
