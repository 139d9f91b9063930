"""The records of a run, one fault at a time: files, data, splits, stamps and what is shared."""

import importlib
import json
import pickle
import resource
import shutil
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import TensorDataset, random_split

import engines
from engines import Engine, EvalSet, InferInput, Stream, Task, UserError
from engines.configuration.privacy import stored_values
from engines.feeding.fingerprints import changed_data, fingerprint
from engines.files import content_digests, file_digest, replacing, walk
from tests.support import notes
from tests.support.processes import run, saved_steps

SECRET = "made-up-token-4711"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    notes.fill(tmp_path / "alice_study")
    Path("mine.yaml").write_text(yaml.safe_dump(notes.CONFIG | {"task": {"root": str(tmp_path / "alice_study")}}))


def engine(mode="train", *overrides, run_dir="run", **options):
    return Engine("mine.yaml", mode, overrides=overrides, run_dir=run_dir, **options)


def put(path, text="mine"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    return Path(path)


# Files


@pytest.mark.parametrize("name", ["config.yaml", "metrics.jsonl", "report.html", "status.json"])
def test_training_refuses_to_replace_a_users_file(name):
    theirs = put(f"run/{name}")
    put("run/ckpts/old/weights.pt")
    with pytest.raises(UserError, match=f"{name} is not Stepkeel's"):
        engine().train()
    assert theirs.read_text() == "mine" and engine(overwrite=True).train().step == 4


def test_a_corrected_output_is_kept_until_its_input_must_be_redone():
    engine().train()
    job = partial(engine, "infer", output_dir="out", input_dir=notes.fill(Path("inputs"), 2))
    job().infer()
    corrected = put("out/00.txt.value.txt", "0.123456")
    notes.fill(Path("inputs"), 1, first=5)
    assert len(job().infer()) == 3 and corrected.read_text() == "0.123456"
    put("inputs/00.txt", "9")
    with pytest.raises(UserError, match="has been changed since"):
        job().infer()
    assert Path("out/predictions.jsonl").exists() and corrected.read_text() == "0.123456"
    assert float(job(overwrite=True).infer()[0]["value"]) == pytest.approx(float(corrected.read_text()), abs=1e-6)


def test_python_predictions_replace_only_their_own():
    engine().train()
    model = engines.load("run", config="mine.yaml")
    model.predict("alice_study/01.txt", "out"), model.predict("alice_study/01.txt", "out")
    put("out/01.txt.value.txt")
    with pytest.raises(UserError, match="has been changed"):
        model.predict("alice_study/01.txt", "out")
    assert Path("out/01.txt.value.txt").read_text() == "mine"


def test_results_are_never_inputs_but_a_users_file_beside_them_is():
    engine(run_dir="photos/run").train()
    infer = partial(engine, "infer", run_dir="photos/run", input_dir=notes.fill(Path("photos"), 2))
    infer(output_dir="photos/v1").infer()
    put("photos/v1/own.txt", "1")
    names = [line["input"] for line in infer(output_dir="photos/v2").infer() if "samples" not in line["input"]]
    assert names == ["00.txt", "01.txt", "v1/own.txt"]


def test_pruning_drops_a_link_and_keeps_what_was_put_into_a_checkpoint():
    engine("train", "train.max_steps=3", "checkpoint.keep=9", "checkpoint.best_metric=null").train()
    first, second = sorted(Path("run/ckpts").iterdir())[:2]
    first.symlink_to(first.rename("elsewhere").absolute())
    put(second / "model.onnx")
    engine("train", "checkpoint.keep=1").train()
    assert saved_steps("run") == [4] and Path("elsewhere/model.safetensors").exists()
    assert [path.name for path in Path("run/ckpts").glob("*.kept/*")] == ["model.onnx"]


def test_a_run_with_no_list_resumes_prunes_and_loses_nothing():
    engine("train", "train.max_steps=2", "checkpoint.best_metric=null").train()
    engine("eval").eval()
    engine("infer", input_dir="run/samples").infer()
    for folder in list(Path("run").rglob(".stepkeel")):
        shutil.rmtree(folder)
    corrected = put("run/infer/samples/00.txt.value.txt")
    assert engine().train().step == 4 and saved_steps("run") == [3, 4]
    before = Path("run/eval/val/metrics.json").read_text()
    assert engine("eval").eval()["val"]["rmse"] != json.loads(before)["rmse"]
    assert Path("run/eval/val/metrics.json.kept").read_text() == before
    assert "error" not in engine("infer", input_dir="run/samples").infer()[0] and corrected.read_text() == "mine"
    assert sorted(path.name for path in Path("run/samples").iterdir()) == ["00.txt", "01.txt"]


def test_a_report_and_a_commands_output_replace_only_their_own(command):
    engine().train()
    (
        command("report", "run"),
        command("report", "run", "--output", "a.html"),
        command("report", "run", "--output", "a.html"),
    )
    assert "is not Stepkeel's" in command("report", "run", "--output", put("thesis.html"), code=2)
    for names in (["a", "b"], ["b", "c"]):
        with replacing(Path("made")) as folder:
            [put(folder / name, name) for name in names]
    assert [path.name for path in walk(Path("made"))] == ["b", "c"]
    put("made/theirs")
    with pytest.raises(UserError, match="theirs is not Stepkeel's"), replacing(Path("made")):
        pass


class Arrays(notes.Notes):
    def infer(self, model, loaded, outputs):
        np.save(outputs.path("array", ".npy"), np.zeros(50_000))
        return {}


def test_a_size_limit_is_not_blamed_on_the_inputs():
    engine().train()
    words = "--mode", "infer", "--config", Path("mine.yaml").absolute(), "--run_dir", Path("run").absolute()
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (100_000, 100_000))
    job = run(
        *words, "--input_dir", Path("alice_study").absolute(), f"task_class={__name__}.Arrays", before=limit, code=1
    )
    assert job.output.count("Cannot write to") == 1 and "requested" not in job.output


# Data and splits


@pytest.mark.parametrize("side", [0, 1])
def test_a_file_changed_in_place_is_other_data_and_a_copied_folder_is_not(side):
    (trained := engine("train", "train.max_steps=2")).train()
    shutil.copytree("alice_study", "copy")
    assert engine("train", "train.max_steps=3", "task.root=copy").train().step == 3
    put(f"copy/{trained.task.parts[side][0].name}", "9.9")
    with pytest.raises(UserError, match=f"{['training data', 'evaluation set'][side]} .*content of its files"):
        engine().train()
    best = engine(accept_changes=True).train().best_checkpoint
    assert not side or (best.name.endswith("_4") and len(list(Path("run/eval_history").glob("epoch*"))) == 1)


class Noisy:
    def __init__(self, rows, noise=0.0):
        self.rows, self.noise = rows, noise

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return {"x": torch.randn(500) * (1 + self.noise) + self.rows[index], "name": f"row {self.rows[index] % 2}"}


def differs(one, other, workers=False):
    return bool(changed_data({"set": fingerprint(one, False)}, {"set": fingerprint(other, workers)}))


def test_seeded_samples_tell_folds_apart_and_ignore_rounding():
    folds = [[row for row in range(100) if row // 20 != fold] for fold in range(2)]
    assert differs(Noisy(folds[0]), Noisy(folds[1]))
    assert not differs(Noisy(folds[0]), Noisy(folds[0], noise=1e-6), workers=True)


@given(st.integers(0, 99_999), st.booleans())
def test_any_one_changed_value_of_a_tensor_shows_and_its_last_bits_do_not(place, is_label):
    inputs, labels = torch.linspace(-1, 1, 100_000), torch.zeros(100_000, dtype=torch.long)
    changed = [inputs.nextafter(inputs + 1), labels.clone()]
    assert not differs(TensorDataset(inputs, labels), TensorDataset(*changed))
    changed[is_label][place] += 1
    assert differs(TensorDataset(inputs, labels), TensorDataset(*changed))


def test_large_files_are_digested_once_until_they_change(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("engines.files.content._SETTLING_SECONDS", -1)
    path, reads = put("scan", "a" * 100_000), []
    monkeypatch.setattr("engines.files.content.file_digest", lambda name: reads.append(name) or file_digest(name))
    assert content_digests([path]) == content_digests([path]) == [file_digest(path)] and len(reads) == 1
    put("other", "b" * 100_000).replace(path)
    assert content_digests([path, "gone"]) == [file_digest(path), "unreadable"]


def test_another_start_is_refused():
    for name in "ab":
        torch.save({"weight": torch.full((1, 1), float(ord(name))), "bias": torch.zeros(1)}, f"{name}.pt")
    engine("train", "train.init_from=a.pt").train()
    with pytest.raises(UserError, match=r"train.init_from"):
        engine("train", "train.init_from=b.pt").train()
    Path("b.pt").replace("a.pt")
    with pytest.raises(UserError, match="holds other weights"):
        engine().train()


def test_the_held_out_samples_outlast_new_and_renamed_files_and_an_export(command):
    engine().train()
    held = engine("eval").eval()["val"]["names"]
    notes.fill(Path("alice_study"), 30, first=20)
    command("export", "--run_dir", "run", "--config", "mine.yaml", "--output_dir", "shared")
    assert engine("eval").eval()["val"]["names"] == engine("eval", checkpoint="shared").eval()["val"]["names"] == held
    assert held[0] not in Path("shared/held_out.json").read_text()
    Path("alice_study", held[0]).rename("alice_study/99.txt")
    assert engine("eval").eval()["val"]["names"] == [*held[1:], "99.txt"]
    for name in (*held[1:], "99.txt"):
        Path("alice_study", name).unlink()
        with pytest.raises(UserError, match="held out as 'val' are gone"):
            engine("eval").eval()


@given(st.lists(st.tuples(st.integers(0, 20) | st.none(), st.integers(0, 40)), max_size=30), st.floats(0.1, 0.9))
def test_copies_and_groups_stay_on_one_side(tmp_path_factory, samples, share):
    samples, folder = [(None, 98), (None, 99), *samples], tmp_path_factory.getbasetemp() / "copies"
    names, groups = [f"{place}.txt" for place in range(len(samples))], [group for group, _ in samples]
    files = [put(folder / name, str(content)) for name, (_, content) in zip(names, samples, strict=True)]
    train, held = Task().hold_out(names, share, groups=groups, files=files)
    assert train and held and sorted(train + held) == list(range(len(samples)))
    for kind in (0, 1):
        assert {samples[index][kind] for index in train} & {samples[index][kind] for index in held} <= {None}


# Stamps

MY_TASK = """
import my_helper
from tests.support.notes import Notes

class Mine(Notes):
    def infer(self, model, loaded, outputs):
        return {"answer": my_helper.ANSWER, "roles": list(outputs.item.also_reads)}
"""


def test_a_fix_in_an_imported_module_or_another_role_redoes_an_input(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    put("my_task.py", MY_TASK)
    engine().train()

    def answer(number, role):
        put("my_helper.py", f"ANSWER = {number}")
        importlib.invalidate_caches()
        [sys.modules.pop(name, None) for name in ("my_task", "my_helper")]
        task = importlib.import_module("my_task").Mine()
        task.infer_inputs = lambda folder: [InferInput("a", folder / "01.txt", {role: folder / "02.txt"})]
        (line,) = engine("infer", task=task).infer("alice_study")
        return line["answer"], line["roles"][0]

    assert [answer(1, "mask"), answer(22, "mask"), answer(22, "labels")] == [(1, "mask"), (22, "mask"), (22, "labels")]


# What is shared


def holding(text, *places):
    files = [path for place in map(Path, places) for path in (place, *place.rglob("*")) if path.is_file()]
    return [str(path) for path in files if text.encode() in path.read_bytes()]


def test_no_secret_is_stored_and_no_path_is_shared(monkeypatch, command, tmp_path):
    monkeypatch.setenv("STUDY", str(tmp_path / "alice_study"))
    monkeypatch.setenv("TOKEN", SECRET)
    torch.save(torch.nn.Linear(1, 1).state_dict(), start := tmp_path / "alice_weights.pt")
    task = {"root": "${oc.env:STUDY}", "token": "${oc.env:TOKEN}", "source": "https://me:${oc.env:TOKEN}@example.org"}
    put("mine.yaml", yaml.safe_dump(notes.CONFIG | {"task": task}))
    (trained := engine("train", f"train.init_from={start}", "log.trackers=[tensorboard]")).train()
    assert trained.task.settings.token == SECRET == engines.load("run", task=notes.Notes()).config.task.token
    expected = engine("infer").infer("alice_study")[1]["value"]
    command("export", "--run_dir", "run", "--config", "mine.yaml", "--output_dir", "shared")
    assert holding(SECRET, "run", "shared") == []
    assert holding("alice", "shared", "run/report.html", "run/logs/mine") == holding(str(tmp_path), "shared") == []

    assert engines.load("shared", config="mine.yaml").config.task.token == SECRET
    stranger = engines.load("shared", task=notes.Notes())  # which cannot read this environment's token
    assert stranger.predict("alice_study/01.txt")["value"] == expected
    with pytest.raises(UserError, match=r"pass task\.token=VALUE"):
        f"{stranger.config.task.token}"
    monkeypatch.setenv("TOKEN", "another")
    with pytest.raises(UserError, match=r"task\.token: .*has another value") as refusal:
        engine().train()
    assert SECRET not in str(refusal.value)


def test_a_task_object_that_keeps_its_split_stores_it_in_each_run():
    task = notes.Notes()
    first, second = (engine(task=task, run_dir=name).train().checkpoint / "held_out.json" for name in "ab")
    assert first.read_text() == second.read_text()


def test_class_names_that_look_like_paths_or_variables_survive_an_export(monkeypatch, tmp_path):
    monkeypatch.setenv("SIZE", "medium")
    monkeypatch.setenv("TOKEN", SECRET)
    settings = {"source": "${oc.env:SIZE}", "token": "${oc.env:TOKEN}", "root": "https://h/d?t=${oc.env:TOKEN}"}
    config, names = engines.load_config(notes.CONFIG | {"task": settings}), ["/m/09x0r", "medium dog", "a/b"]
    assert SECRET not in str(stored_values(config))
    engines.save_weights("shared", config, {"names": names, "from": [f"{tmp_path}/x", f"key {SECRET}"]}, {})
    facts = json.loads(Path("shared/facts.json").read_text())
    assert facts == {"names": names, "from": ["<local path>/x", "key <from the environment>"]}


@dataclass
class Checked(notes.NoteSettings):
    def __post_init__(self):
        if self.source not in ("", "tiny"):
            raise ValueError(f"task.source is {self.source}")


class Checking(notes.Notes):
    Settings = Checked


@pytest.mark.parametrize("was_set", [True, False])
def test_text_from_the_environment_is_checked_and_compared_by_its_value(monkeypatch, command, was_set):
    task = {"root": "alice_study", "source": "${oc.env:ARCH,tiny}"}
    put("mine.yaml", yaml.safe_dump(notes.CONFIG | {"task": task, "task_class": f"{__name__}.Checking"}))
    monkeypatch.setenv("ARCH", "tiny") if was_set else monkeypatch.delenv("ARCH", raising=False)
    engine("train", "train.max_steps=2").train()
    monkeypatch.setenv("ARCH", "tiny")
    assert engine().train().step == 4 and engine("eval").config.task.source == "tiny"
    command("export", "--run_dir", "run", "--config", "mine.yaml", "--output_dir", "shared")
    assert holding("tiny", "shared") == []


def test_hold_out_takes_arrays_and_refuses_what_it_cannot_store():
    groups = torch.arange(12) // 3
    for given_groups in (groups, list(groups), groups.numpy()):
        train, held = Task().hold_out(range(12), 0.25, groups=given_groups)
        assert len(held) == 3 and len({index // 3 for index in held}) == 1 and len(train) == 9
    for names, share, given_groups in (("aab", 0.5, None), ("abc", 20, None), ("abc", 0.5, [1])):
        with pytest.raises(UserError, match="hold_out"):
            Task().hold_out(names, share, groups=given_groups)
    (task := Task()).hold_out("abcd", 0.5)
    with pytest.raises(UserError, match="are gone"):
        task.hold_out("efgh", 0.5)


class RandomSplit(notes.Notes):
    eval_func_maps = {"val": lambda model, batch: {"rmse": batch[1].sum()}}

    def streams(self):
        whole = notes.Numbers(list(walk(Path(self.settings.root))), 1)
        self.halves = random_split(whole, [0.75, 0.25], torch.Generator().manual_seed(0))
        return {"train": Stream(self.halves[0])}

    def eval_sets(self):
        self.streams()
        return {"val": EvalSet(self.halves[1])}


def test_a_random_split_that_has_drifted_is_not_scored():
    trained = engine(task=RandomSplit()).train().best_metrics["val/rmse"]
    assert engine("eval", task=RandomSplit()).eval()["val"]["rmse"] == trained
    notes.fill(Path("alice_study"), 1, first=50)
    with pytest.raises(UserError, match="other samples of its dataset"):
        engine("eval", task=RandomSplit()).eval()


def test_a_table_is_known_by_its_values():
    rows = {"text": ["a", "b/c"], "ids": [[1, 2], [3]], "score": [0.5, None], "file": ["/here/a.png", "/here/b.png"]}
    table = Dataset.from_dict(rows)
    assert not differs(table, Dataset.from_dict(rows | {"file": ["/there/a.png", "/there/b.png"]}).map(dict))
    for change in ({"text": ["a", "d/c"]}, {"ids": [[1], [2, 3]]}, {"score": [0.6, None]}):
        assert differs(table, Dataset.from_dict(rows | change))
    assert differs(table, table.select([1, 0]))


def test_labels_tell_datasets_apart_whose_own_generator_varies_the_rest():
    class Jittered(Noisy):
        def __getitem__(self, index):
            return np.random.default_rng().normal(size=9), self.rows[index]

    assert differs(Jittered([0, 1, 2]), Jittered([0, 1, 3])) and not differs(Jittered([0, 1]), Jittered([0, 1]))


def test_a_task_can_be_pickled_while_its_reads_are_recorded():
    class Pickling(notes.Notes):
        def prepare_data(self):
            self.copied = pickle.loads(pickle.dumps(self.config))

    assert (trained := engine(task=Pickling())).train() and trained.task.copied == trained.config


def test_a_task_objects_own_values_are_in_the_stamp_and_no_override_sticks_to_it():
    engine("train", "task.scale=2", task=(task := notes.Notes())).train()
    assert engine(task=task, run_dir="other").config.task.scale == 1
    task.settings.source = "changed"
    assert engine(task=task, run_dir="other").config.task.source == "changed"

    class Cut(notes.Notes):
        def infer(self, model, loaded, outputs):
            return {"cut": self.cut}

    for cut in (0.3, 0.9):
        (task := Cut()).cut = cut
        assert engine("infer", task=task).infer("run/samples")[0]["cut"] == cut


def test_restart_leaves_other_tools_results():
    engine("train", "log.trackers=[tensorboard]").train()
    engine("eval").eval(), engine("infer").infer("run/samples")
    theirs = [put(f"run/{name}") for name in ("eval/val/a.md", "eval/tool/metrics.json", "logs/keras/events.out.1")]
    engine(restart=True).train()
    (aside,) = Path().glob("run.*")
    assert all(path.exists() for path in theirs) and not list(Path("run").glob("logs/mine/*"))
    assert (aside / "eval/val/metrics.json").exists() and (aside / "infer/samples/predictions.jsonl").exists()
