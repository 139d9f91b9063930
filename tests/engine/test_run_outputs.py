"""What a run leaves for people: trackers, the report, an export, and the dry run's forecast."""

import json
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import engines
from engines.report.charts import line_chart
from engines.report.model_card import methods
from engines.runtime.storage import read_json_lines
from tests.support import toy
from tests.support.processes import last_checkpoint, run

HOSTILE = "<img src=x onerror=alert(1)>|[a](b)"


@pytest.fixture(scope="module")
def photos_run(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    for name, colour in [(HOSTILE, "red"), ("plain", "blue")]:
        (root / "data" / name).mkdir(parents=True)
        for number in range(5):
            Image.new("RGB", (20, 20 + number), colour).save(root / "data" / name / f"{number}.png")
    overrides = [f"task.root={root / 'data'}", "train.max_steps=3", "log.histograms=true", "train.ema_decay=0.5"]
    engines.Engine("image/smoke", overrides=overrides, run_dir=root / "run").train()
    return root / "run"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.text += f"{text}\n"


def test_tensorboard_gets_curves_tables_pictures_and_histograms(photos_run):
    board = EventAccumulator(str(photos_run / "logs/image-smoke")).Reload()
    tags, line = board.Tags(), read_json_lines(photos_run / "metrics.jsonl")[-1]
    for key in ("loss", "lr", "grad_norm", "val/accuracy"):
        assert board.Scalars(key)[-1].value == pytest.approx(line[key])
    assert {"val/per_class/text_summary", "val/confusion/text_summary"} <= set(tags["tensors"])
    assert tags["images"] == ["val/first_batch"] and "gradients/head.weight" in tags["histograms"]
    assert line["seconds/data"] > 0 and line["seconds/compute"] > 0


def test_report_is_self_contained_and_keeps_names_as_text(photos_run):
    page = Page(photos_run / "report.html")
    assert HOSTILE in page.text and "val/accuracy" in page.text
    assert read_json_lines(photos_run / "logs/events.jsonl")[0]["data"].partition(",")[2] in page.text
    assert "<local path>, labelled" in page.text and str(photos_run.parent) not in page.text
    sources = [attributes[key] for _, attributes in page.tags for key in ("src", "href") if key in attributes]
    assert len(sources) == 1 and sources[0].startswith("data:image/")
    assert not any(tag == "script" or "onerror" in attributes for tag, attributes in page.tags)


def test_report_compares_runs_and_lists_what_went_wrong(reference, tmp_path, command):
    arguments = toy.train(tmp_path / "troubled", "optimizer.lr=0.01")
    run(*arguments, env={"TOY_FAULT": "SIGTERM:3"}, code=143)
    run(*arguments, env={"TOY_FAULT": "nan_loss:5"})
    shutil.copytree(reference(), tmp_path / "starved")
    log = tmp_path / "starved/metrics.jsonl"
    log.write_text(re.sub(r'"seconds/data": [^,]+', '"seconds/data": 100', log.read_text()))
    command("report", tmp_path / "troubled", tmp_path / "starved", "--output", tmp_path / "both.html")
    text = Page(tmp_path / "both.html").text
    assert "optimizer.lr\n0.01\n0.02\n" in text and "train.epochs" not in text
    assert all(event in text for event in ("3\ninterrupted", "3\nresumed", "5\nskipped update", "cloud_"))
    assert re.search(r"starved spent \d+% of each step waiting for data", text)
    assert "not a run folder" in command("report", tmp_path, code=2)


def test_export_loads_by_path_and_by_hub_name(photos_run, tmp_path, command, monkeypatch):
    command("export", "--run_dir", photos_run, "--checkpoint", "latest", "--output_dir", tmp_path / "model")
    assert not list((tmp_path / "model").glob("optimizer*"))
    card = (tmp_path / "model/README.md").read_text()
    assert "3 steps of AdamW (peak learning rate 0.003" in card and "val/accuracy" in card
    (tmp_path / "model/README.md").write_text("edited")

    photo = photos_run.parent / "data/plain/0.png"
    line = engines.load(last_checkpoint(photos_run)).predict(photo)
    assert engines.load(tmp_path / "model").predict(photo) == line
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: {"lab/model": tmp_path / "model"}[name])
    assert engines.load("lab/model").predict(photo) == line
    assert "already exists" in command("export", "--run_dir", photos_run, "--output_dir", tmp_path / "model", code=2)


def test_the_model_card_names_no_optimizer_that_the_task_has_replaced():
    config, own = engines.Config(), type("Muon", (engines.Task,), {"optimizers": lambda self, model: {}})
    assert "AdamW" in methods(config, 5, engines.Task())
    assert "5 steps of the optimizer that Muon.optimizers() builds on batches" in methods(config, 5, own())


def test_logged_values_and_each_groups_rate_are_charted(reference, tmp_path, command):
    run_dir = shutil.copytree(reference(), tmp_path / "run")
    keys = ["logged/accuracy", *(f"lr/main/{group}" for group in range(8))]
    with (run_dir / "metrics.jsonl").open("a") as file:
        print(json.dumps({"step": 13, "note": "text", **dict.fromkeys(keys, 0.5)}), file=file)
    command("report", run_dir)
    assert set(keys) < {found["aria-label"] for tag, found in Page(run_dir / "report.html").tags if tag == "svg"}


@pytest.mark.parametrize("last", [1, 1000, 9000, 100_000, 2_500_000])
@pytest.mark.parametrize(
    ("low", "high"), [(0, 0), (1e-4, 2e-4), (-3.1e-4, -3e-4), (0.99991, 0.99993), (0.1 + 0.2, 0.3), (3e7, 3.1e7)]
)
def test_tick_labels_differ_and_fit_the_chart(low, high, last):
    chart = ElementTree.fromstring(line_chart("loss", [[(1, low), (last, high)]]))
    labels = [(text.text, float(text.get("x")), text.get("text-anchor")) for text in chart.iter("text")]
    assert len({(text, anchor) for text, _, anchor in labels}) == len(labels) > 3
    for text, x, anchor in labels:
        width = 7 * len(text)  # a digit of DejaVu Sans at 11 px
        right = x if anchor == "end" else x + width / 2
        assert width <= right <= 340


@pytest.mark.parametrize("ranks", [1, 2])
def test_dry_run_reports_and_leaves_nothing(tmp_path, ranks):
    printed = run(*toy.train(tmp_path / "run", "--dry_run"), ranks=ranks).output
    for pattern in (
        r"'main' +23 samples",
        r"'val' +101 samples",
        r"parameters +199 ",
        r"steps +12 ",
        r"run time +\d\d:",
    ):
        assert re.search(pattern, printed), printed
    assert not list(Path(tmp_path).iterdir())


def test_dry_run_fails_as_the_run_would(tmp_path):
    assert (
        "non-finite" in run(*toy.train(tmp_path / "run", "--dry_run"), env={"TOY_FAULT": "nan_loss:2"}, code=1).output
    )
