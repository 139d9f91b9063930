import os
import signal

import pytest

from engines import InferInput, Outputs
from engines.runtime.storage import read_json_lines
from tests.support import toy
from tests.support.processes import Job, run

NAMES = ["a.TXT", "a.b.txt", "a.txt", "sub/deep/a.txt", "sub/日本 語.txt"]


@pytest.fixture
def inputs(tmp_path):
    for number, name in enumerate([*NAMES, ".hidden/a.txt", "._a.txt", "notes.md"]):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_text(f"{number} 1 2 3")
    return tmp_path / "in"


@pytest.fixture
def infer(reference, inputs, tmp_path, command, monkeypatch):
    """Runs inference in this process, and returns the names of the inputs that it read."""
    monkeypatch.setenv("TOY_READS", str(tmp_path / "reads"))

    def call(*arguments, code=0):
        (tmp_path / "reads").write_text("")
        command(
            *toy.use("infer", reference(), "--input_dir", inputs, "--output_dir", tmp_path / "out", *arguments),
            code=code,
        )
        return sorted((tmp_path / "reads").read_text().splitlines())

    return call


@pytest.mark.parametrize("extra", ["infer.num_workers=1", "infer.distributed=false"])
def test_ranks_write_the_same_sorted_lines_as_one_process(reference, inputs, infer, tmp_path, extra):
    infer()
    run(*toy.use("infer", reference(), "--input_dir", inputs, "--output_dir", tmp_path / "two", extra), ranks=2)
    lines = read_json_lines(tmp_path / "two/predictions.jsonl")
    assert lines == read_json_lines(tmp_path / "out/predictions.jsonl")
    assert [(line["input"], line["outputs"]) for line in lines] == [(n, {"logits": f"{n}.logits.txt"}) for n in NAMES]


def test_outputs_are_reused_only_while_nothing_has_changed(inputs, infer, tmp_path):
    assert infer("--checkpoint", "latest") == NAMES
    assert infer("--checkpoint", "latest", "infer.num_workers=1") == []
    before = (inputs / "a.txt").stat()
    (inputs / "a.txt").write_text("9 1 2 3")  # the same size and time
    os.utime(inputs / "a.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    (tmp_path / "out/a.b.txt.logits.txt").unlink()
    assert infer("--checkpoint", "latest") == ["a.b.txt", "a.txt"]
    assert infer("--checkpoint", "latest", "task.dropout=0.5", "--accept_changes") == NAMES


def test_another_checkpoint_redoes_everything(reference, infer):
    for name in ("epoch_0_step_2", "epoch_1_step_4"):
        assert infer("--checkpoint", reference() / "ckpts" / name) == NAMES


def test_a_change_in_what_the_task_depends_on_redoes_everything(infer, monkeypatch):
    for digest, read in [("one", NAMES), ("one", []), ("two", NAMES)]:
        monkeypatch.setattr(toy.ToyTask, "prepare_inference", lambda self, digest=digest: [digest])
        assert infer() == read


def test_a_bad_input_gets_an_error_line_and_the_rest_are_processed(inputs, infer, tmp_path):
    (inputs / "a.txt").write_text("not numbers")
    (inputs / "a.b.txt").write_text("1 2")  # reads well, fails in the model
    infer(code=1)
    lines = read_json_lines(tmp_path / "out/predictions.jsonl")
    assert ["error" in line for line in lines] == [False, True, True, False, False]
    assert not (tmp_path / "out/a.b.txt.logits.txt").exists()
    assert infer(code=1) == ["a.b.txt", "a.txt"]


@pytest.mark.parametrize(("kind", "code", "done"), [("kill", -signal.SIGKILL, 2), ("term", 143, 3)])
def test_interrupted_inference_resumes(reference, inputs, infer, tmp_path, kind, code, done):
    arguments = toy.use("infer", reference(), "--input_dir", inputs, "--output_dir", tmp_path / "out")
    Job(*arguments, env={"TOY_FAULT": f"{kind}_in_infer:2"}).expect(code)
    assert not (tmp_path / "out/predictions.jsonl").exists()
    assert infer() == NAMES[done:]
    assert len(read_json_lines(tmp_path / "out/predictions.jsonl")) == 5


def test_outputs_inside_the_input_folder_are_not_inputs(reference, inputs, command):
    for _ in range(2):
        assert "5 inputs" in command(
            *toy.use("infer", reference(), "--input_dir", inputs, "--output_dir", inputs / "out")
        )


def test_missing_and_empty_folders(reference, tmp_path, command):
    assert "needs --input_dir" in command(*toy.use("infer", reference()), code=2)
    assert "holds nothing to process" in command(*toy.use("infer", reference(), "--input_dir", tmp_path), code=2)


@pytest.mark.parametrize("name", ["../../x.txt", "/etc/x.txt"])
def test_outputs_stay_in_their_folder(tmp_path, name):
    path = Outputs(tmp_path / "out", InferInput(name, tmp_path)).path("kind", ".txt")
    assert path.resolve().is_relative_to(tmp_path / "out")
