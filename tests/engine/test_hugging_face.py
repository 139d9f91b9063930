"""Weights from `save_pretrained` and back to `from_pretrained`, and frozen weights that are written once."""

import shutil
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    GPT2Config,
    GPT2LMHeadModel,
    ViTConfig,
    ViTForImageClassification,
    ViTModel,
)

import engines
from engines import Engine, Stream, Task, UserError
from engines.saving.hugging_face import add_pretrained_files
from tests.support import habits

GPT2 = {
    "n_embd": 8,
    "n_layer": 1,
    "n_head": 2,
    "n_positions": 8,
    "vocab_size": 11,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
VIT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8, "image_size": 16}
TOKENS = torch.arange(24).view(4, 6) % 11


@dataclass
class TextSettings:
    base: str | None = None
    lora: bool = False


class Text(Task):
    Settings = TextSettings

    def build_model(self):
        base = self.settings.base
        model = GPT2LMHeadModel.from_pretrained(base) if base else GPT2LMHeadModel(GPT2Config(**GPT2))
        return get_peft_model(model, LoraConfig(r=2, fan_in_fan_out=True)) if self.settings.lora else model

    def streams(self):
        return {"train": Stream(TOKENS)}

    def loss(self, model, batch, step):
        return model(batch, labels=batch).loss


@pytest.fixture
def published(tmp_path):
    torch.manual_seed(5)
    model = GPT2LMHeadModel(GPT2Config(**GPT2)).eval()
    model.save_pretrained(tmp_path / "published")
    (tmp_path / "text.yaml").write_text(
        f"task_class: {__name__}.Text\ntrain: {{max_steps: 2, batch_size: 2}}\noptimizer: {{lr: 0.1}}"
    )
    return model


def trained(tmp_path, *overrides, name="run"):
    engine = Engine(tmp_path / "text.yaml", run_dir=tmp_path / name, overrides=overrides)
    engine.train()
    return engine.model.eval()


def assert_same_logits(model, other):
    torch.testing.assert_close(model(TOKENS).logits, other(TOKENS).logits)


@pytest.mark.parametrize("source", ["published", "published/model.safetensors"])
def test_starting_from_a_pretrained_model_with_tied_weights(published, tmp_path, source):
    assert_same_logits(trained(tmp_path, f"train.init_from={tmp_path / source}", "optimizer.lr=0"), published)


def test_a_lora_model_starts_from_its_base(published, tmp_path):
    overrides = (f"train.init_from={tmp_path / 'published'}", "optimizer.lr=0", "task.lora=true")
    assert_same_logits(trained(tmp_path, *overrides), published)


def test_starting_from_an_adapter(published, tmp_path):
    overrides = ("task.lora=true", f"task.base={tmp_path / 'published'}")
    tuned = trained(tmp_path, *overrides)
    tuned.save_pretrained(tmp_path / "adapter")
    again = trained(tmp_path, *overrides, f"train.init_from={tmp_path / 'adapter'}", "optimizer.lr=0", name="again")
    assert_same_logits(again, tuned)
    assert not torch.allclose(again(TOKENS).logits, published(TOKENS).logits)


def test_a_backbone_fills_a_classifier_only_when_asked_and_says_what_is_missing(tmp_path, caplog):
    class Classifier(Task):
        def build_model(self):
            return ViTForImageClassification(ViTConfig(**VIT))

        def streams(self):
            return {"train": Stream(torch.ones(2, 3, 16, 16))}

        def loss(self, model, batch, step):
            return model(batch).logits.sum()

    backbone = ViTModel(ViTConfig(**VIT), add_pooling_layer=False)
    backbone.save_pretrained(tmp_path / "backbone")
    overrides = [f"train.init_from={tmp_path / 'backbone'}", "optimizer.lr=0"]
    with pytest.raises(UserError, match="2 missing: classifier"):
        Engine(task=Classifier(), run_dir=tmp_path / "run", overrides=overrides).train()
    engine = Engine(task=Classifier(), run_dir=tmp_path / "run", overrides=[*overrides, "train.init_strict=false"])
    engine.train()
    torch.testing.assert_close(engine.model.vit.state_dict(), backbone.state_dict(), rtol=0, atol=0)
    assert "2 missing: classifier" in caplog.text


@pytest.mark.parametrize(
    ("overrides", "folder"),
    [([], "."), (["task.lora=true", "task.base={}/published"], "merged"), (["task.lora=true"], "merged")],
    ids=["whole", "adapter", "adapter on an unpublished base"],
)
def test_from_pretrained_loads_an_export(published, tmp_path, command, overrides, folder):
    model = trained(tmp_path, *(override.format(tmp_path) for override in overrides))
    command(
        "export", "--config", tmp_path / "text.yaml", "--run_dir", tmp_path / "run", "--output_dir", tmp_path / "out"
    )
    assert_same_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "out" / folder), model)
    assert not [path for path in tmp_path.glob("out/**/*.*") if str(tmp_path).encode() in path.read_bytes()]
    load = partial(engines.load, tmp_path / "out", config=tmp_path / "text.yaml")
    if paths := [override.format(tmp_path) for override in overrides if "{}" in override]:
        with pytest.raises(engines.UserError, match=r"needs one: pass task\.base="):
            load()
    assert_same_logits(load(paths).model, model)


@pytest.mark.parametrize("kind", ["within a module", "add_adapter"])
def test_other_ways_to_hold_an_adapter_export_too(published, tmp_path, kind):
    model, config = (
        GPT2LMHeadModel.from_pretrained(tmp_path / "published"),
        LoraConfig(r=2, fan_in_fan_out=True, init_lora_weights=False),
    )
    if kind == "add_adapter":
        model.add_adapter(config)
    whole = model if kind == "add_adapter" else torch.nn.ModuleDict({"text": get_peft_model(model, config)})
    engines.save_weights(
        tmp_path / "out", engines.Config(), {}, whole.state_dict(), add_files=partial(add_pretrained_files, whole)
    )
    base = GPT2LMHeadModel.from_pretrained(tmp_path / "published")
    assert_same_logits(
        PeftModel.from_pretrained(base, tmp_path / "out" / ("." if whole is model else "text")), model.eval()
    )
    assert not torch.allclose(model(TOKENS).logits, published(TOKENS).logits)


def test_shared_frozen_weights_load_whole_and_are_missed_by_name(published, tmp_path):
    model = trained(tmp_path, "task.lora=true", "checkpoint.share_frozen=true", "checkpoint.every_steps=1")
    assert_same_logits(engines.load(tmp_path / "run", config=tmp_path / "text.yaml").model, model)
    shutil.copytree(tmp_path / "run/ckpts/epoch_0_step_2", tmp_path / "copy")
    with pytest.raises(UserError, match=r"frozen_\w+\.safetensors is missing"):
        engines.load(tmp_path / "copy", config=tmp_path / "text.yaml")


def test_mostly_frozen_weights_are_pointed_out(tmp_path, caplog):
    class Heavy(habits.Habit):
        def network(self):
            model = habits.Net()
            model.table = torch.nn.Embedding(6000, 1000).requires_grad_(False)
            return model

    Engine(habits.CONFIG, task=Heavy(), run_dir=tmp_path, overrides=["train.max_steps=1"]).train()
    assert "checkpoint.share_frozen=true" in caplog.text


def test_extra_state_reaches_a_loaded_model(tmp_path):
    Engine(habits.CONFIG, task=habits.ExtraState(), run_dir=tmp_path).train()
    assert engines.load(tmp_path, task=habits.ExtraState()).model.gain == pytest.approx(2 * 0.9**12)
