"""Pretrained backbones get what their own processors would give them, and frozen ones run once for each picture."""

import shutil

import numpy as np
import pytest
import torch
import transformers as tf
from PIL import Image

import engines
from funcs.image import pretrained
from funcs.image.feature_cache import FeatureCache
from funcs.image.pretrained import describe_backbone, load_backbone
from models.image.backbones import Backbone
from tests.support.processes import last_weights

VIT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
VIT |= {"image_size": 32, "patch_size": 8}
AS_IT_IS = {"do_resize": False, "do_center_crop": False}


def saved(folder, config=None, processor=None):
    torch.manual_seed(len(folder.name))
    tf.AutoModel.from_config(config or tf.ViTConfig(**VIT)).save_pretrained(folder)
    (processor or tf.ViTImageProcessorPil()).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("config", "processor"),
    [
        (tf.ViTConfig(**VIT), tf.MobileViTImageProcessorPil()),  # blue first, and not normalised
        (tf.ViTConfig(**VIT), tf.EfficientNetImageProcessorPil(image_std=[0.48, 0.47, 0.46])),  # divided twice
        (
            tf.ViTConfig(**VIT),
            tf.ViTImageProcessorPil(do_rescale=False, image_mean=[124, 116, 104], image_std=[58] * 3),
        ),
        (tf.ViTMAEConfig(**VIT), tf.ViTImageProcessorPil()),
    ],
    ids=["mobilevit", "efficientnet", "unscaled", "mae"],
)
def test_features_are_those_of_the_models_own_processor_and_network(tmp_path, config, processor):
    name, pixels = saved(tmp_path, config, processor), np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    ours = load_backbone(name, describe_backbone(name), 32).feature_map(
        torch.tensor(pixels).permute(2, 0, 1)[None] / 255
    )
    is_mae = config.model_type == "vit_mae"
    network = tf.AutoModel.from_pretrained(name, **{"mask_ratio": 0.0} if is_mae else {})
    output = network(**processor(Image.fromarray(pixels), **AS_IT_IS, return_tensors="pt"))
    tokens = output.last_hidden_state[0, 1:][output.ids_restore[0] if is_mae else slice(None)]
    torch.testing.assert_close(ours[0].flatten(1).T, tokens, atol=1e-4, rtol=0)


def test_what_cannot_be_followed_is_refused_by_name(tmp_path, monkeypatch):
    with pytest.raises(engines.UserError, match=r"patches.*Pix2StructImageProcessor"):
        describe_backbone(saved(tmp_path / "patches", processor=tf.Pix2StructImageProcessorPil()))
    tf.BertConfig().save_pretrained(tmp_path / "text")
    with pytest.raises(engines.UserError, match="text' is a 'bert' model"):
        describe_backbone(str(tmp_path / "text"))
    name = saved(tmp_path / "short")
    tf.ViTConfig(**VIT | {"num_hidden_layers": 2}).save_pretrained(name)
    with pytest.raises(engines.UserError, match=r"short' lacks 16 of"):
        load_backbone(name, describe_backbone(name), 32)
    monkeypatch.setattr(pretrained, "find_spec", lambda name: None)
    (tmp_path / "config.json").write_text('{"architecture": "resnet18", "num_classes": 7, "pretrained_cfg": {}}')
    with pytest.raises(engines.UserError, match="pip install timm"):
        describe_backbone(str(tmp_path))


def test_further_bands_leave_the_features_of_the_first_three(tmp_path):
    name, images = saved(tmp_path), torch.rand(2, 4, 30, 42)
    three, four = (load_backbone(name, describe_backbone(name), 32, bands) for bands in (3, 4))
    for method in (Backbone.forward, Backbone.feature_map):
        apart = [method(three, images[:, bands]) for bands in ([0, 1, 2], [3, 3, 3])]
        torch.testing.assert_close(method(four, images), torch.cat(apart, dim=1))
    assert (four.width, *four.feature_map(images).shape[1:]) == (32, four.map_width, 4, 5)


def test_ranks_share_the_filling_and_lost_entries_come_back(tmp_path):
    name, views, read = saved(tmp_path / "vit"), torch.rand(40, 3, 16, 16), []
    backbone, keys = load_backbone(name, describe_backbone(name), 16), [f"content {n}" for n in range(40)]
    cache = FeatureCache(tmp_path, "view", lambda: backbone, torch.device("cpu"), as_maps=False)

    def view(index):
        read.append(index)
        return views[index]

    for rank in (0, 1, 0):
        cache.fill(keys, view, rank, 2, 0)
    assert sorted(read) == list(range(40))
    first, second, third = sorted(cache.folder.rglob("*.npy"))[:3]
    first.unlink(), second.write_bytes(second.read_bytes()[:150]), third.write_bytes(b"")
    for _ in range(2):
        found = torch.stack([cache.get(key, lambda index=index: view(index)) for index, key in enumerate(keys)])
        torch.testing.assert_close(found, backbone(views))
    assert len(read) == 43


def test_frozen_features_are_computed_once_for_each_content_view_and_weights(tmp_path, monkeypatch):
    for number in range(12):
        (folder := tmp_path / "photos" / ("train" if number < 8 else "val") / "ab"[number % 2]).mkdir(
            parents=True, exist_ok=True
        )
        Image.new("RGB", (20, 30), (250 * (number % 2), 0, number)).save(folder / f"{number}.bmp")
    name, computed, compute = saved(tmp_path / "vit"), [], FeatureCache._compute
    monkeypatch.setattr(
        FeatureCache, "_compute", lambda self, keys, pixels: computed.extend(keys) or compute(self, keys, pixels)
    )

    def train(run, *more):
        computed.clear()
        keys = [f"task.root={tmp_path / 'photos'}", f"task.backbone={name}", f"task.cache_dir={tmp_path / 'cache'}"]
        overrides = [*keys, "task.image_size=16", "train.epochs=3", "log.trackers=[]", *more]
        result = engines.Engine("image/frozen", overrides=overrides, run_dir=tmp_path / run).train()
        return len(computed), result.metrics["val/loss"]

    count, loss = train("first")
    assert count == 12 and train("second") == (0, loss)
    assert engines.Engine(None, "eval", run_dir=tmp_path / "first").eval()["val"]["loss"] == pytest.approx(loss)
    assert loss < 0.693 and last_weights(tmp_path / "first")["head.weight"].any()
    Image.new("RGB", (20, 30), "white").save(tmp_path / "photos/train/a/0.bmp")
    (tmp_path / "photos/train/a/2.bmp").rename(tmp_path / "photos/train/a/renamed.bmp")
    assert train("edited")[0] == 1 and train("larger", "task.image_size=24")[0] == 12
    shutil.copytree(saved(tmp_path / "other vit"), name, dirs_exist_ok=True)
    assert train("other weights")[0] == 12
    with pytest.raises(engines.UserError, match=r"task\.cache_features=false"):
        train("begun elsewhere", f"train.init_from={tmp_path / 'first'}")
