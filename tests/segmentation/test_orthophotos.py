"""GeoTIFFs: all their bands, by windows, with masks that lie on them."""

import numpy as np
import pytest
import rasterio
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from sklearn.metrics import jaccard_score

import engines
from data.formats.rasters import Raster
from data.segmentation.masks import MaskCoding
from engines.errors import InputError
from funcs.segmentation import evaluation, prediction
from models.segmentation.tiling import Tiling, resampled
from tests.support.rasters import PLACE, write_raster

SMALL = [
    "task.widths=[8,8]",
    "task.crop=32",
    "task.tile=64",
    "train.batch_size=4",
    "optimizer.lr=0.02",
    "log.trackers=[]",
]


def fields(seed, rows, columns):
    """Wet fields differ from dry ones in near infrared alone. The first 20 columns hold no data, and wrong labels."""
    rng = np.random.default_rng(seed)
    wet = np.kron(rng.random((rows, columns)) > 0.5, np.ones((16, 16), np.uint8))
    bands = rng.integers(600, 3000, (4, *wet.shape), np.uint16)
    bands[3] = bands[3] // 4 + np.where(wet, 0, 2000)
    bands[:, :, :20], wet[:, :20] = 0, 2
    return bands, wet


def train(folder, *overrides):
    overrides = [f"task.root={folder / 'data'}", *SMALL, "eval.every_epochs=null", *overrides]
    engine = engines.Engine("segmentation/unet", overrides=overrides, run_dir=folder / "run")
    return engine, engine.train()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fields")
    for seed, split in enumerate(("train", "val")):
        bands, wet = fields(seed, 10, 13)
        wet[:60] = wet[:60] if seed else 255
        write_raster(folder / f"data/{split}/images/a.tif", bands, nodata=0, tiled=True)
        write_raster(folder / f"data/{split}/masks/a.tif", wet[None], nodata=0)
    engine, _ = train(folder, "train.max_steps=40", "checkpoint.every_epochs=null")
    assert len(engine.task.streams()["crops"].dataset) == 8  # of 3 × 4 regions, the top row has no label
    return folder


def test_the_mask_lies_on_its_input_and_is_what_evaluation_scores(folder, tmp_path, monkeypatch):
    areas, read = [], Raster.read
    monkeypatch.setattr(Raster, "read", lambda self, *args: areas.append((v := read(self, *args))[0].size) or v)
    monkeypatch.setattr(prediction, "_MOST_VALUES", 2**15)
    monkeypatch.setattr(prediction, "PIXELS_PER_FORWARD", 1)
    monkeypatch.setattr(evaluation, "_PANEL_SIDE", 20)
    metrics = engines.Engine(None, "eval", run_dir=folder / "run").eval()["val"]
    line = engines.load(folder / "run", ["task.inference.outputs=[mask]"]).predict(
        folder / "data/val/images/a.tif", tmp_path
    )
    assert max(areas) < 160 * 208 / 3
    with rasterio.open(tmp_path / line["outputs"]["mask"]) as mask:
        assert (mask.crs, mask.transform, mask.shape, mask.nodata) == (*PLACE.values(), (160, 208), 255)
        assert mask.block_shapes == [(256, 256)] and mask.colormap(1)[1] == (245, 130, 30, 255)
        classes, wet = mask.read(1), fields(1, 10, 13)[1]
    assert (classes[:, :20] == 255).all() and line["no_data_share"] == pytest.approx(20 / 208)
    expected = jaccard_score(wet[:, 20:].ravel(), classes[:, 20:].ravel(), average="macro")
    assert metrics["miou"] == pytest.approx(expected) and expected > 0.95


def test_outputs_by_blocks_are_those_of_the_whole(folder, tmp_path, monkeypatch):
    path, predictor = (
        write_raster(tmp_path / "a.tif", fields(2, 9, 14)[0], place={}, nodata=0),
        engines.load(folder / "run"),
    )
    whole = predictor.predict(path, tmp_path / "whole")
    monkeypatch.setattr(prediction, "_MOST_VALUES", 2**15)
    monkeypatch.setattr(prediction, "PIXELS_PER_FORWARD", 1)
    monkeypatch.setattr(prediction, "_MOST_ENLARGED", 2**11)
    assert predictor.predict(path, tmp_path / "blocks") == whole
    for kind, read in (("mask", Image.open), ("overlay", Image.open), ("scores", np.load)):
        np.testing.assert_allclose(
            *(read(tmp_path / way / whole["outputs"][kind]) for way in ("whole", "blocks")), atol=1e-3
        )
    assert (np.asarray(Image.open(tmp_path / "whole/a.tif.mask.png"))[:, :20] == 255).all()
    assert not np.load(tmp_path / "whole/a.tif.scores.npy")[:, :, :20].any()


def test_each_page_trains_with_its_own_mask(tmp_path):
    masks = [fields(seed, 2, 3)[1] % 2 for seed in range(3)]
    for kind, pages in (("images", [mask * 200 for mask in masks]), ("masks", masks)):
        (tmp_path / "data" / kind).mkdir(parents=True)
        first, *rest = map(Image.fromarray, pages)
        first.save(tmp_path / "data" / kind / "a.tif", save_all=True, append_images=rest)
    photos = train(tmp_path, "train.max_steps=1")[0].task.streams()["crops"].dataset.photos
    assert len(photos) > 1
    for photo, part in zip(photos, photos.parts, strict=True):
        assert np.array_equal(photo.classes(photo.box), masks[part.page])
        assert np.array_equal(np.asarray(photo.picture.image)[..., 0], masks[part.page] * 200)
    lines = engines.load(tmp_path / "run").predict(tmp_path / "data", tmp_path / "out")
    assert [line["outputs"]["mask"] for line in lines] == [f"images/a.tif.page{n}.mask.png" for n in (1, 2, 3)]


def test_a_mask_on_another_grid_is_refused(tmp_path):
    bands, wet = fields(0, 2, 3)
    write_raster(tmp_path / "data/images/a.tif", bands)
    write_raster(
        tmp_path / "data/masks/a.tif",
        wet[None],
        PLACE | {"transform": rasterio.Affine(0.1, 0, 500_000.3, 0, -0.1, 5_000_000)},
    )
    with pytest.raises(engines.UserError, match=r"masks/a\.tif lies on another grid"):
        train(tmp_path, "train.max_steps=1")


@pytest.mark.parametrize(("dtype", "no_data"), [("u1", 255), ("u1", 9), ("i2", -9999), ("f4", np.nan), ("i8", -1)])
def test_masks_as_gis_tools_burn_them(tmp_path, dtype, no_data):
    path = write_raster(tmp_path / "a.tif", np.array([[[0, 1, no_data]]], dtype), nodata=no_data)
    assert MaskCoding(2).read(path).tolist() == [[0, 1, 255]]
    with pytest.raises(InputError, match="fractions"):
        MaskCoding(2).read(write_raster(path, np.array([[[0, 0.5]]], "f4")))


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(1, 50), st.integers(1, 50), st.integers(0, 14), st.integers(1, 60), st.booleans())
def test_blocks_join_into_the_whole_images_probabilities(width, height, overlap, most_columns, fixed_size):
    torch.manual_seed(0)
    image = torch.rand(3, height, width)
    tiling = Tiling(lambda tiles: tiles.cumsum(2).cumsum(3).sin(), 16, overlap, fixed_size)  # no two tiles agree
    joined = torch.zeros_like(image)
    for (x, y, x_end, y_end), scores in tiling.blocks(
        lambda b: image[:, b[1] : b[3], b[0] : b[2]], width, height, most_columns
    ):
        joined[:, y:y_end, x:x_end] += scores
    torch.testing.assert_close(joined, tiling.probabilities(image[None])[0])


def test_a_resampled_window_is_that_window_of_the_enlarged_whole():
    maps = torch.rand(2, 5, 7)
    whole = F.interpolate(maps[None], (20, 21), mode="bilinear")[0]
    torch.testing.assert_close(resampled(maps, (4 / 3, 0, 7, 9 / 4), (17, 9)), whole[:, :9, 4:])
