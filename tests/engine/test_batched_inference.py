"""Batches, warnings, odd inputs and faults in inference, on tasks that need no checkpoint."""

import errno
import logging
import random
import resource
import signal
import threading
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import engines
from engines import Engine, InferInput, Interrupted, Task, UserError
from engines.errors import RunFailed
from engines.runtime.seeding import generator_states
from engines.runtime.storage import read_json_lines
from tests.support.processes import run


@dataclass
class Settings:
    gain: float = 2.0


class Single(Task):
    """Each file holds a number. Its result is gain * number + 1."""

    Settings = Settings
    input_suffixes = (".txt",)
    bias = 1.0

    def needs_checkpoint(self):
        return False

    def pretrained_facts(self):
        return {"unit": "m"}

    def build_model(self):
        self.sizes = []
        return nn.Linear(1, 1)

    def init_weights(self, model):
        model.load_state_dict({"weight": torch.tensor([[self.settings.gain]]), "bias": torch.tensor([self.bias])})

    def read_input(self, item):
        return self.convert_input(float(item.path.read_text()))

    def convert_input(self, value):
        if value < 0:
            engines.warn("It is negative.")
        return torch.tensor([float(value)])

    def infer(self, model, loaded, outputs):
        self.sizes.append(1)
        return {"value": model(loaded).item(), "unit": self.facts["unit"]}


class Batched(Single):
    def infer_batch(self, model, loaded, outputs):
        self.sizes.append(len(loaded))
        values = model(torch.stack([one.add_(1) for one in loaded]) - 1)[:, 0].tolist()  # in place, to trip a retry
        for value, one in zip(values, outputs, strict=True):
            one.write("value", ".txt", partial(self.save, value))
            if value == 27:
                raise ValueError("unlucky")
            if value > 1000:
                one.warn("It is large.")
        return [{"value": value, "unit": self.facts["unit"]} for value in values]

    def save(self, value, path):
        path.write_text(f"{1 / (value - 99):.3f}")


@pytest.fixture
def logged():
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("stepkeel").addHandler(handler)
    yield messages
    logging.getLogger("stepkeel").removeHandler(handler)


def fill(folder, numbers):
    folder.mkdir(parents=True, exist_ok=True)
    for index, number in enumerate(numbers):
        (folder / f"{index:02}.txt").write_text(str(number))
    return folder


def infer(task, source, *overrides, **keywords):
    overrides = ["infer.batch_size=4", *overrides]
    keywords.setdefault("run_dir", source.parent / "run")
    return Engine(mode="infer", task=task, overrides=overrides, **keywords).infer(source)


def values(lines):
    return [line.get("value") for line in lines]


def test_a_task_without_a_checkpoint_gets_its_weights_and_facts_and_they_decide_reuse(tmp_path, monkeypatch):
    source, task = fill(tmp_path / "in", [1, 2]), Single()
    assert infer(task, source)[1] == {"input": "01.txt", "value": 5, "unit": "m", "outputs": {}}
    assert values(infer(task, source)) == [3, 5] and task.sizes == []
    task.bias = 10.0
    assert values(infer(task, source)) == [12, 14]
    monkeypatch.setattr(Single, "pretrained_facts", lambda self: {"unit": "ft"})
    assert infer(task, source)[0]["unit"] == "ft"


def test_random_weights_are_refused(tmp_path):
    with pytest.raises(UserError, match="random weights"):
        infer(type("Forgetful", (Single,), {"init_weights": Task.init_weights})(), fill(tmp_path / "in", [1]))


@pytest.mark.parametrize("seed", range(4))
def test_batches_give_the_lines_of_single_inputs_and_a_bad_file_fails_alone(tmp_path, seed):
    rng = random.Random(seed)
    numbers = [rng.choice([*range(12), 13, 49, "x"]) for _ in range(rng.randint(8, 20))]
    lines = infer(Batched(), fill(tmp_path / "in", numbers), f"infer.num_workers={seed % 2}")
    assert values(lines) == [None if number in (13, 49, "x") else 2 * number + 1 for number in numbers]
    assert lines == infer(Batched(), tmp_path / "in", "infer.batch_size=1", output_dir=tmp_path / "single")
    assert lines == read_json_lines(tmp_path / "run/infer/in/predictions.jsonl")
    written = {path.name for path in (tmp_path / "run/infer/in").glob("*.txt")}
    assert written == {line["outputs"]["value"] for line in lines if "error" not in line}


def test_only_what_changed_is_redone_and_a_subclass_keeps_its_own_infer(tmp_path):
    source, task = fill(tmp_path / "in", range(10)), Batched()
    infer(task, source)
    assert task.sizes == [4, 4, 2]
    fill(source, [0, 7, 8])
    assert values(infer(task, source))[:4] == [1, 15, 17, 7] and task.sizes == [2]
    own = type("Own", (Batched,), {"infer": lambda self, model, loaded, outputs: {"value": -1}})
    assert values(infer(own(), source)) == [-1] * 10


def test_two_ranks_write_the_same_lines(tmp_path):
    source = fill(tmp_path / "in", [*range(9), -1])
    arguments = ("--input_dir", source, "--output_dir", tmp_path / "two")
    (tmp_path / "c.yaml").write_text(f"task_class: {__name__}.Batched\ninfer: {{batch_size: 4}}")
    job = run("--mode", "infer", "--config", tmp_path / "c.yaml", *arguments, ranks=2)
    assert read_json_lines(tmp_path / "two/predictions.jsonl") == infer(Batched(), source)
    assert "09.txt: It is negative." in job.output


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(()).item()])
@pytest.mark.parametrize("place", ["read_input", "infer_batch"])
def test_random_draws_do_not_depend_on_the_batch(tmp_path, draw, place):
    class Noisy(Single):
        def read_input(self, item):
            return draw() if place == "read_input" else 0

        def infer_batch(self, model, loaded, outputs):
            return [{"value": one or draw()} for one in loaded]

    source = fill(tmp_path / "in", range(6))
    batched = values(infer(Noisy(), source))
    assert batched == values(infer(Noisy(), source, "infer.batch_size=1", output_dir=tmp_path / "single"))
    assert len(set(batched)) == 6


def test_a_batch_of_the_wrong_length_is_refused(tmp_path):
    short = type("Short", (Single,), {"infer_batch": lambda self, model, loaded, outputs: [{}]})
    with pytest.raises(UserError, match="one dict for each of its 3 inputs"):
        infer(short(), fill(tmp_path / "in", range(3)))


def test_files_are_written_while_the_next_batch_is_in_the_model(tmp_path):
    second_batch = threading.Event()

    class Overlapping(Batched):
        def infer_batch(self, model, loaded, outputs):
            if self.sizes:
                second_batch.set()
            return super().infer_batch(model, loaded, outputs)

        def save(self, value, path):
            path.write_text(str(second_batch.wait(20)))

    infer(Overlapping(), fill(tmp_path / "in", range(5)))
    assert (tmp_path / "run/infer/in/00.txt.value.txt").read_text() == "True"


def test_warnings_reach_their_own_lines_and_the_summary_also_when_reused(tmp_path, logged):
    source = fill(tmp_path / "in", [1, -1, 600, -2])
    for reused in (0, 4):
        warnings = [line.get("warnings") for line in infer(Batched(), source)]
        assert warnings == [None, ["It is negative."], ["It is large."], ["It is negative."]]
        assert logged[-3:-1] == ["01.txt and 1 more: It is negative.", "02.txt: It is large."]
        assert f"4 inputs ({reused} reused, 0 failed), 3 with warnings:" in logged[-1]


def test_files_passed_over_are_counted_by_ending(tmp_path, logged):
    source = fill(tmp_path / "in", [1, 2])
    for name in ("a.HEIC", "b.heic", "scan.nii.gz", "LICENSE", ".DS_Store"):
        (source / name).touch()
    (source / "mount").symlink_to("nowhere")
    for _ in range(2):  # the job's own outputs are not among them
        infer(Batched(), source, output_dir=source / "out")
        assert "5 files passed over (2 .heic, 1 .nii.gz, 1 dead link, 1 without an ending)" in logged[-1]
        assert "2 .heic (a.HEIC)" in logged[-2]


def test_a_folder_is_one_input_and_a_long_one_can_be_stopped(tmp_path, logged):
    seen, stop_at = [], 3  # as attributes of the task, these would count as its settings

    class Series(Single):
        def infer_inputs(self, folder):
            return [InferInput(path.name, path, alone=True) for path in folder.iterdir() if path.is_dir()]

        def read_input(self, item):
            return sorted(item.path.iterdir())

        def infer_batch(self, model, loaded, outputs):
            self.sizes.append(len(loaded))
            seen.clear()
            for path in outputs[0].progress(loaded[0], unit="slice"):
                seen.append(int(path.read_text()))
                if seen[-1] == stop_at:
                    signal.raise_signal(signal.SIGTERM)
            return [{"value": sum(seen)}]

    source, task = tmp_path / "in", Series()
    fill(source / "a", [1, 2]), fill(source / "b", [3, 4, 5]), fill(source, [0])
    with pytest.raises(Interrupted):
        infer(task, source)
    assert seen == [3]
    stop_at = None
    assert values(infer(task, source)) == [3, 12] and task.sizes == [1] and "1 file passed over (1 .txt)" in logged[-1]
    fill(source / "a", [1, 7])
    assert values(infer(task, source)) == [8, 12] and task.sizes == [1]


def test_one_file_and_folders_that_share_a_name(tmp_path):
    run_dir, task = tmp_path / "run", Single()
    sources = [fill(tmp_path / name / "images", [n]) for n, name in enumerate(["mon", "tue", "old/tue"])]
    for sizes in ([1], []):
        for source in sources:
            infer(task, source, run_dir=run_dir)
            assert task.sizes == sizes
    infer(task, sources[1] / "00.txt", run_dir=run_dir)
    found = {path.parent.name: values(read_json_lines(path)) for path in run_dir.glob("infer/*/predictions.jsonl")}
    assert found == {"images": [1], "tue_images": [3], "tue_images_2": [5], "00.txt": [3]}
    (tmp_path / "a.png").touch()
    with pytest.raises(UserError, match=r"This task reads: \.txt"):
        infer(task, tmp_path / "a.png")


def test_long_names_get_outputs_of_their_own(tmp_path):
    source = fill(tmp_path / "in", [])
    for number in (1, 2):
        (source / f"{'é' * 122}n{number}.txt").write_text(str(number))
    written = [(tmp_path / "run/infer/in" / line["outputs"]["value"]).read_text() for line in infer(Batched(), source)]
    assert written == ["-0.010", "-0.011"]


def limit_file_size():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))


class Bulky(Single):
    def infer(self, model, loaded, outputs):
        outputs.path("copy", ".bin").write_bytes(bytes(int(loaded)))
        return {}


def test_a_full_disk_stops_the_job_once_and_keeps_what_is_done(tmp_path):
    source = fill(tmp_path / "in", [10, 99_999, 99_999])
    (tmp_path / "c.yaml").write_text(f"task_class: {__name__}.Bulky")
    arguments = ("--mode", "infer", "--config", tmp_path / "c.yaml", "--input_dir", source, "--run_dir", tmp_path)
    output = run(*arguments, before=limit_file_size, code=1).output
    assert output.count("\n") == 1 and "Cannot write to" in output
    assert [path.name for path in tmp_path.glob("infer/in/*.bin")] == ["00.txt.copy.bin"]
    assert "(1 reused, 0 failed)" in run(*arguments).output


def test_a_full_disk_behind_the_model_or_a_librarys_error(tmp_path):
    class Wrapped(Batched):
        def save(self, value, path):
            raise ValueError("could not encode") from OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(RunFailed, match="No space left"):
        infer(Wrapped(), fill(tmp_path / "in", range(9)))


def test_running_out_of_memory_is_not_blamed_on_the_file(tmp_path):
    class Greedy(Single):
        def infer_batch(self, model, loaded, outputs):
            torch.empty(2**60 if len(loaded) > 1 or loaded[0] == 2 else 1, dtype=torch.uint8)
            return [{"value": 1}]

    lines = infer(Greedy(), fill(tmp_path / "in", range(4)))
    assert values(lines) == [1, 1, None, 1] and lines[2]["error"].startswith("Ran out of memory")


def test_running_out_of_memory_in_a_read_is_not_blamed_on_the_file_either(tmp_path):
    greedy = type("Greedy", (Batched,), {"read_input": lambda self, item: bytearray(2**60)})
    assert infer(greedy(), fill(tmp_path / "in", [1]))[0]["error"].startswith("Ran out of memory")


def test_load_keeps_to_the_cpu_when_asked(tmp_path, monkeypatch):
    (tmp_path / "c.yaml").write_text(f"task_class: {__name__}.Batched")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("meta"))
    for flag, device in [("true", "cpu"), ("false", "meta")]:
        monkeypatch.setenv("ACCELERATE_USE_CPU", flag)
        assert engines.load(tmp_path / "c.yaml").model.weight.device.type == device


def test_loading_and_predicting_leave_the_callers_random_numbers_alone(tmp_path):
    (tmp_path / "c.yaml").write_text(f"task_class: {__name__}.Batched")
    before = generator_states(torch.device("cpu"))
    engines.load(tmp_path / "c.yaml").predict(1)
    assert generator_states(torch.device("cpu")) == before


def test_predict_takes_lists_and_objects_without_touching_the_disk(tmp_path, monkeypatch):
    source = fill(tmp_path / "in", [1, 2])
    (tmp_path / "c.yaml").write_text(f"task_class: {__name__}.Batched")
    model = engines.load(tmp_path / "c.yaml", ["task.gain=3"])
    assert values(model.predict(source, tmp_path / "out")) == [4, 7] and len(list(tmp_path.glob("out/[!.]*"))) == 2
    monkeypatch.setattr("tempfile.mkdtemp", None)
    assert model.predict(np.float32(5)) == {"input": "0", "value": 16, "unit": "m", "outputs": {}}
    lines = model.predict([-1, source / "01.txt", 3])
    assert values(lines) == [-2, 7, 10] and lines[0]["warnings"] == ["It is negative."] and model.task.sizes[-1] == 3
    assert model.predict([]) == []
    with pytest.raises(UserError, match="would replace each other"):
        model.predict([source / "00.txt", fill(tmp_path / "other", [9]) / "00.txt"], tmp_path / "out")
