import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from sklearn.metrics import jaccard_score

import engines
from data.image.bands import Bands
from data.segmentation.folders import Pair
from data.segmentation.masks import MaskCoding
from data.segmentation.parts import Part
from data.segmentation.samples import Augmentation, MaskedPhotos, RandomCrops
from engines import Engine, load_config
from funcs.segmentation.cached_crops import CachedCrops
from funcs.segmentation.inference import score_map
from models.segmentation.segmenter import Segmenter
from models.segmentation.tiling import Tiling


def tiled_probabilities(model, image, *tiling):
    return Tiling(model, *tiling).probabilities(image[None] / 255)[0]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("run")
    settings = ["train.max_steps=60", "optimizer.lr=0.03", "eval.every_epochs=20", "checkpoint.every_epochs=20"]
    settings.append("task.class_weights=[1,4,4]")
    Engine(load_config("segmentation/smoke", settings), "train", run_dir=run_dir).train()
    return run_dir


def test_miou_is_that_of_the_written_masks(trained, tmp_path):
    metrics = Engine(None, "eval", run_dir=trained).eval()["test"]
    lines = engines.load(trained).predict(trained / "shapes/test", tmp_path)
    truth = np.ravel([Image.open(trained / "shapes/test" / line["input"].replace("images", "masks")) for line in lines])
    masks = np.array([Image.open(tmp_path / line["outputs"]["mask"]) for line in lines])
    assert metrics["miou"] == pytest.approx(jaccard_score(truth, masks.ravel(), average="macro"))
    assert jaccard_score(truth == 0, masks.ravel() == 0) > 0.9
    scores = np.load(tmp_path / lines[0]["outputs"]["scores"])
    assert np.abs(scores.sum(0) - 1).max() < 2e-3 and (scores.argmax(0) == masks[0]).mean() > 0.99


@pytest.mark.parametrize("size", [(5, 7), (32, 32), (33, 90)])
@pytest.mark.parametrize("fixed_size", [False, True])
def test_tiles_cover_every_pixel(size, fixed_size):
    image, model = torch.randint(256, (3, *size), dtype=torch.uint8), torch.nn.Conv2d(3, 4, 1).requires_grad_(False)
    torch.testing.assert_close(tiled_probabilities(model, image, 32, 8, fixed_size), model(image / 255).softmax(0))


def test_tiles_leave_no_seam(trained):
    model = engines.load(trained).model.requires_grad_(False)
    image = torch.from_numpy(np.array(Image.open(trained / "samples/0000.png"))).permute(2, 0, 1)
    whole = tiled_probabilities(model, image, 999, 0)
    faded, abutting = ((tiled_probabilities(model, image, 32, overlap) - whole).abs().max() for overlap in (16, 0))
    assert faded < abutting / 3


def test_photos_in_a_batch_get_what_they_get_alone(trained, tmp_path):
    shutil.copytree(trained / "samples", tmp_path / "in")
    Image.open(trained / "samples/0000.png").resize((30, 50)).save(tmp_path / "in/0001b.png")
    scores = []
    for size in (1, 4):
        lines = engines.load(trained, [f"infer.batch_size={size}"]).predict(tmp_path / "in", tmp_path / str(size))
        scores.append(np.concatenate([np.load(tmp_path / str(size) / n["outputs"]["scores"]).ravel() for n in lines]))
    np.testing.assert_allclose(*scores, atol=1e-3)
    in_memory = engines.load(trained).predict(np.array(Image.open(tmp_path / "in/0000.png")))
    assert in_memory["class_shares"] == pytest.approx(lines[0]["class_shares"], abs=1e-3)


def test_the_network_takes_any_size():
    assert Segmenter(5, [4, 4, 4]).eval()(torch.rand(1, 3, 13, 1)).shape == (1, 5, 13, 1)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_score_maps_lie_over_the_stored_pixels(trained, tmp_path, orientation):
    exif, stored = Image.Exif(), Image.open(trained / "samples/0000.png")
    exif[ExifTags.Base.Orientation] = orientation
    stored.save(tmp_path / "turned.png", exif=exif)
    scores = score_map(engines.load(trained).task, lambda pixels: pixels, tmp_path / "turned.png")
    np.testing.assert_allclose(scores, torch.tensor(np.array(stored) / 255).softmax(2).permute(2, 0, 1), atol=1e-3)


def test_large_score_maps_shrink_and_masks_keep_the_photos_size(trained, tmp_path):
    predictor = engines.load(trained, ["task.inference.score_max_side=20"])
    outputs = predictor.predict(trained / "samples/0000.png", tmp_path)["outputs"]
    assert Image.open(tmp_path / outputs["mask"]).size == Image.open(tmp_path / outputs["overlay"]).size == (80, 64)
    scores = np.load(tmp_path / outputs["scores"])
    assert scores.shape == (3, 16, 20) and np.abs(scores.sum(0) - 1).max() < 2e-3


def test_a_transformers_backbone_is_loaded_and_then_lives_in_the_checkpoint(tmp_path):
    from transformers import ViTConfig, ViTModel

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    published = ViTModel(ViTConfig(image_size=32, patch_size=8, **sizes))
    published.save_pretrained(tmp_path / "vit")
    settings = [f"task.backbone={tmp_path / 'vit'}", "task.freeze_backbone=true", "task.tile=null", "train.max_steps=2"]
    settings += [f"task.cache_dir={tmp_path / 'cache'}", "task.context=48"]
    Engine(load_config("segmentation/smoke", settings), "train", run_dir=tmp_path / "run").train()
    shutil.rmtree(tmp_path / "vit")
    predictor = engines.load(tmp_path / "run")
    torch.testing.assert_close(predictor.model.backbone.network.state_dict(), published.state_dict())
    assert predictor.model.probe.weight.any()
    assert predictor.predict(tmp_path / "run/samples/0000.png")["width"] == 80


@pytest.mark.parametrize("scale", [0.5, 1])
def test_cached_features_lie_under_their_crops_pixels(tmp_path, scale):
    ramps = np.stack([*np.mgrid[:120, :200], np.zeros((120, 200))], axis=2).astype(np.uint8)
    pair = Pair(tmp_path / "photo.png", tmp_path / "mask.png")
    Image.fromarray(ramps).save(pair.photo), Image.new("L", (200, 120)).save(pair.mask)
    photos = MaskedPhotos(tmp_path, [Part(pair, box=(80, 0, 200, 100))], MaskCoding(2), Bands())
    pooling = SimpleNamespace(get=lambda key, pixels: torch.nn.functional.avg_pool2d(pixels(), 5))
    crops = CachedCrops(RandomCrops(photos, 32, scale, Augmentation(1.4, True, 0, 0)), pooling, ["key"], 8)
    np.random.seed(0)
    for pixels, _, features in (crops[0] for _ in range(20)):
        error = features - torch.nn.functional.avg_pool2d(pixels, 4)
        assert error[:, 1:-1, 1:-1].abs().max() * 255 < 1  # pixel of the photo


def test_an_unknown_output_is_refused():
    with pytest.raises(engines.UserError, match="masks"):
        load_config("segmentation/smoke", ["task.inference.outputs=[masks]"])
