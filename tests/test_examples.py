"""Each example runs as its page says, and learns."""

import json
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import engines
from engines.main import main
from engines.runtime.storage import read_json_lines
from examples.k_folds import cross_validate
from examples.lora import Lora
from examples.sweep import sweep
from tests.support.processes import run

ROOT = Path(__file__).parent.parent


def train(name, run_dir, *overrides):
    result = engines.Engine(ROOT / f"examples/{name}.yaml", run_dir=run_dir, overrides=overrides).train()
    return result.metrics, read_json_lines(run_dir / "metrics.jsonl")


def test_unfreezing_thaws_a_layer_each_epoch(tmp_path):
    metrics, lines = train("unfreezing", tmp_path)
    head, middle, first = 64 * 2 + 2, 64 * 64 + 64, 2 * 64 + 64
    assert [line["logged/trained_weights"] for line in lines[:3]] == [head, head + middle, head + middle + first]
    assert lines[2]["lr/main/2"] / lines[2]["lr"] == pytest.approx(0.01 / 0.05)
    assert metrics["val/accuracy"] > 0.97


def test_the_mean_teacher_learns_from_twenty_labels(tmp_path):
    metrics, lines = train("mean_teacher", tmp_path)
    assert metrics["val/accuracy"] > 0.97 and lines[-1]["logged/accuracy"] > 0.9
    assert lines[-1]["loss"] == pytest.approx(lines[-1]["loss/labels"] + lines[-1]["loss/agreement"])


def test_simclr_tells_twenty_frequencies_apart(tmp_path):
    assert train("simclr", tmp_path)[0]["val/accuracy"] > 0.6


def test_the_gan_covers_the_moons(tmp_path):
    untrained = train("gan", tmp_path / "untrained", "train.max_steps=1")[0]
    assert train("gan", tmp_path / "trained")[0]["val/distance"] < min(0.15, untrained["val/distance"] / 4)


class LoraWithoutDropout(Lora):
    def build_model(self):
        model, self.batches = super().build_model(), []
        for module in model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
        self.start = {name: weight.detach().clone() for name, weight in model.named_parameters() if "lora" in name}
        return model

    def loss(self, model, batch, step):
        if step:
            assert all(module.training for module in model.modules())
            self.batches.append(batch)
        return super().loss(model, batch, step)


def test_lora_follows_trainers_loss_curve_in_small_checkpoints_and_exports(tmp_path):
    try:
        snapshot_download("distilbert/distilgpt2", allow_patterns=["config.json", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"distilgpt2 cannot be fetched: {error}")
    task, config = LoraWithoutDropout(), ROOT / "examples/lora.yaml"
    short = ["train.max_steps=4", "train.batch_size=3", "log.every_steps=1", "eval.max_samples=2", "optimizer.lr=0.01"]
    overrides = [*short, "checkpoint.every_steps=2", f"task.root={ROOT / 'LICENSE'}"]
    engine = engines.Engine(config, task=task, run_dir=tmp_path / "run", overrides=overrides)
    checkpoint = engine.train().checkpoint
    assert sum(path.stat().st_size for path in checkpoint.iterdir()) < 10e6
    assert len(list(checkpoint.parent.glob("frozen_*"))) == 1
    assert sorted(load_file(checkpoint / "model.safetensors")) == sorted(task.start)

    assert (
        main(["export", "--config", str(config), "--checkpoint", str(checkpoint), "--output_dir", f"{tmp_path}/out"])
        == 0
    )
    tokens, model = task.batches[0]["input_ids"][:1], engine.model.eval()
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(tmp_path / "out")(tokens).logits, model(tokens).logits
    )

    model.load_state_dict(task.start, strict=False)
    arguments = TrainingArguments(
        tmp_path / "trainer", max_steps=4, per_device_train_batch_size=1, learning_rate=0.01, logging_steps=1,
        save_strategy="no", report_to="none", use_cpu=True, train_sampling_strategy="sequential",
        remove_unused_columns=False,
    )  # fmt: skip
    trainer = Trainer(model, arguments, data_collator=lambda batches: batches[0], train_dataset=task.batches)
    trainer.train()
    theirs = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    assert [line["loss"] for line in read_json_lines(tmp_path / "run/metrics.jsonl")] == pytest.approx(theirs, abs=1e-4)


def test_bucketed_text_scores_alike_on_two_ranks(tmp_path):
    sizes = "train.micro_batch_size=8", f"task.root={ROOT / 'LICENSE'}"
    metrics, _ = train("text_buckets", tmp_path / "one", *sizes)
    run(
        "--mode",
        "train",
        "--config",
        ROOT / "examples/text_buckets.yaml",
        "--run_dir",
        tmp_path / "two",
        *sizes,
        ranks=2,
    )
    together = read_json_lines(tmp_path / "two/metrics.jsonl")[-1]["val/auroc"]
    assert together == pytest.approx(metrics["val/auroc"], abs=1e-3) and together > 0.6


def test_the_sweep_prunes_and_the_folds_differ(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    study = sweep(tmp_path, trials=6)
    assert {trial.state.name for trial in study.trials} == {"COMPLETE", "PRUNED"}
    best = engines.Engine("examples/moons.yaml", "eval", checkpoint=study.best_trial.user_attrs["checkpoint"])
    assert best.eval()["val"]["accuracy"] == study.best_value > 0.95
    assert min(cross_validate(tmp_path, folds=2)) > 0.9
    halves = [json.loads(next(tmp_path.glob(f"fold_{n}/ckpts/*/manifest.json")).read_text()) for n in range(2)]
    assert halves[0]["data"]["train"] == halves[1]["eval_data"]["val"] != halves[1]["data"]["train"]
