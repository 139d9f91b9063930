"""Every band and level of a file reaches the network, or the file is refused."""

import json
import pickle
from dataclasses import asdict

import numpy as np
import pytest
import rasterio
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from data.formats.rasters import cut, open_stored
from data.formats.tiff import tiff_pages
from data.image.bands import Bands, survey_bands
from data.image.pictures import as_array
from engines.errors import InputError
from tests.support.rasters import write_raster

RANDOM = np.random.default_rng(0)
BYTES = RANDOM.integers(1, 255, (5, 20, 30), np.uint8)
TWELVE_BITS = RANDOM.integers(1, 4096, (3, 20, 30), np.uint16)
HEIGHTS = RANDOM.uniform(400, 416, (1, 20, 30)).astype(np.float32)


def surveyed(*paths, **keys):
    return Bands(**json.loads(json.dumps(asdict(survey_bands(open_stored, paths, **keys)))))


def seen(bands, path, page=None):
    picture = pickle.loads(pickle.dumps(bands.open(path, page)))
    box = (0, 0, *picture.size)
    return as_array(picture.planes(box, picture.size)), picture.valid(box)


@pytest.mark.parametrize(
    ("name", "values", "options"),
    [
        ("infrared.tif", BYTES[:4], {"photometric": "RGB", "alpha": "UNSPECIFIED"}),
        ("infrared called alpha.tif", BYTES[:4], {}),
        ("infrared.png", BYTES[:4], {"driver": "PNG", "place": {}}),
        ("five.tif", BYTES, {"interleave": "band", "place": {}}),
        ("two.tif", BYTES[:2], {"bigtiff": "yes", "place": {}}),
        ("twelve bits.TIF", TWELVE_BITS, {"photometric": "RGB", "place": {}}),
        ("twelve bits.png", TWELVE_BITS, {"driver": "PNG", "place": {}}),
        ("twelve bits.jp2", TWELVE_BITS, {"driver": "JP2OpenJPEG", "reversible": True, "quality": 100}),
        ("grey.png", TWELVE_BITS[:1], {"driver": "PNG", "place": {}}),
        ("signed.tif", TWELVE_BITS[:1].astype(np.int16) - 3000, {"endianness": "big", "place": {}}),
        ("高さ #1 a:b!.tif", HEIGHTS, {"tiled": True, "compress": "deflate", "predictor": 3}),
    ],
)
def test_the_stored_values_can_be_had_back_from_what_the_network_sees(tmp_path, name, values, options):
    path = write_raster(tmp_path / "a", values, **options).rename(tmp_path / name)
    bands = surveyed(path)
    pixels, valid = seen(bands, path)
    low, high = (np.array(ends)[:, None, None] for ends in (bands.low, bands.high))
    np.testing.assert_allclose(pixels * (high - low) + low, values, atol=2e-3)
    assert valid is None and np.abs(pixels.std(axis=(1, 2)) - 0.29).max() < 0.03  # a uniform spread over 0..1
    np.testing.assert_allclose(as_array(bands.from_memory(values.transpose(1, 2, 0)).whole(99)), pixels, atol=1e-6)


@pytest.mark.parametrize("form", ["value", "nan", "lowest float", "key", "alpha", "mask"])
def test_no_data_is_found_and_kept_out_of_the_statistics(tmp_path, form):
    has_data, values, path = np.tile(np.arange(30) >= 10, (20, 1)), HEIGHTS.copy(), tmp_path / "a.tif"
    values[0, ~has_data] = {"nan": np.nan, "lowest float": np.finfo("f4").min}.get(form, -9999)
    if form == "alpha":
        write_raster(path, np.stack([values[0], has_data * np.float32(255)]), alpha="YES")
    else:
        write_raster(path, values, nodata=-9999 if form == "value" else None)
    if form == "mask":
        with rasterio.open(path, "r+") as file:
            file.write_mask(has_data)
    bands = surveyed(path, no_data=-9999 if form == "key" else None)
    pixels, valid = seen(bands, path)
    assert [*bands.low, *bands.high] == pytest.approx(np.percentile(HEIGHTS[0, has_data], (1, 99)))
    assert np.array_equal(valid, has_data) and (pixels[0, ~has_data] == 0.5).all()


@pytest.mark.parametrize("no_data", [0, 255])
def test_a_colour_with_one_band_at_the_no_data_value_is_data(tmp_path, no_data):
    values = BYTES[:3].copy()
    values[0, :5], values[:, -1] = no_data, no_data
    path = write_raster(tmp_path / "a.tif", values, nodata=no_data)
    pixels, valid = seen(surveyed(path), path)
    assert valid[:-1].all() and not valid[-1].any()
    np.testing.assert_allclose(pixels[:, :-1] * 255, values[:, :-1], atol=1e-3)


def test_bands_are_chosen_by_key_and_colours_come_first_by_their_names(tmp_path):
    path = write_raster(tmp_path / "a.tif", BYTES)
    chosen, everything = (seen(surveyed(path, chosen=numbers), path)[0] for numbers in ([5, 2], []))
    np.testing.assert_array_equal(chosen, everything[[4, 1]])
    with pytest.raises(InputError, match=r"a\.tif has 5 band\(s\), but task\.bands is \[6\]"):
        surveyed(path, chosen=[6])
    with rasterio.open(path, "r+") as file:
        file.colorinterp = [rasterio.enums.ColorInterp[n] for n in ("blue", "green", "red", "undefined", "undefined")]
    for bands in (surveyed(path), Bands()):
        np.testing.assert_allclose(seen(bands, path)[0][:3] * 255, BYTES[[2, 1, 0]], atol=1e-3)


def test_files_unlike_the_training_data_are_refused(tmp_path):
    forms = {"rgb": BYTES[:3], "infrared": BYTES[:4], "five": BYTES, "deep": TWELVE_BITS, "heights": HEIGHTS}
    paths = {name: write_raster(tmp_path / f"{name}.tif", values) for name, values in forms.items()}
    for trained, given_later in [
        ("infrared", "rgb"),
        ("deep", "rgb"),
        ("rgb", "deep"),
        ("rgb", "heights"),
        ("rgb", "five"),
    ]:
        with pytest.raises(InputError, match=rf"{given_later}\.tif .* the model takes"):
            seen(surveyed(paths[trained]), paths[given_later])
    with pytest.raises(InputError, match=r"rgb\.tif has 3 .*five\.tif has 5 .* task\.bands"):
        surveyed(paths["rgb"], paths["five"])
    assert surveyed(paths["rgb"], paths["five"], chosen=[1, 2, 3]).count == 3


def test_photos_of_mixed_kinds_stay_photos_and_look_alike(tmp_path):
    image, exif = Image.fromarray(BYTES[0]), Image.Exif()
    exif[0x0112] = 6
    deep = Image.fromarray(BYTES[0].astype(np.uint16) * 257)
    image.save(tmp_path / "grey.png"), deep.save(tmp_path / "deep.png"), image.convert("RGBA").save(tmp_path / "a.tif")
    deep.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.tif", exif=exif)
    image.convert("RGB").quantize(dither=0).save(tmp_path / "placed.png")
    (tmp_path / "placed.pgw").write_text("2\n0\n0\n-2\n101\n199\n")
    paths = [*tmp_path.glob("*.png"), *tmp_path.glob("*.tif")]
    assert not surveyed(*paths).low
    for path in paths:
        np.testing.assert_allclose(seen(Bands(), path)[0] * 255, BYTES[[0, 0, 0]], atol=1e-3, err_msg=path.name)
    assert Bands().open(tmp_path / "placed.png").place["transform"] == rasterio.Affine(2, 0, 100, 0, -2, 200)


def test_a_checkpoint_that_flattens_sees_what_it_saw(tmp_path):
    path = write_raster(tmp_path / "a.tif", TWELVE_BITS[:1])
    picture = Bands(flattens=True).open(path)
    np.testing.assert_array_equal(np.asarray(picture.image)[..., 1], np.rint(TWELVE_BITS[0] / 257))
    assert picture.place["crs"] == "EPSG:32632"


@pytest.mark.parametrize("values", [BYTES[:3], TWELVE_BITS])
def test_pages_are_read_one_by_one_and_overviews_are_none(tmp_path, values):
    first, *rest = map(Image.fromarray, values)
    first.save(path := tmp_path / "stack.tif", save_all=True, append_images=rest)
    bands = survey_bands(lambda page: open_stored(path, page), range(3))
    for page in range(len(tiff_pages(path))):
        assert np.corrcoef(seen(bands, path, page)[0][0].ravel(), values[page].ravel())[0, 1] > 0.9999
    with rasterio.open(write_raster(tmp_path / "pyramid.tif", values), "r+") as file:
        file.build_overviews([2, 4])
        file.write_mask(values[0] > 9)
    assert (len(tiff_pages(path)), len(tiff_pages(tmp_path / "pyramid.tif"))) == (3, 1)


def test_a_file_cut_short_is_named(tmp_path):
    path = write_raster(tmp_path / "cut.tif", TWELVE_BITS)
    bands = surveyed(path)
    for length in (2000, 30, 0):
        path.write_bytes(path.read_bytes()[:length])
        with pytest.raises(InputError, match=r"cut\.tif is not a readable image"):
            seen(bands, path)


@pytest.mark.parametrize(("name", "count"), [("L7_ETMs", 6), ("RGBA.uint16", 3), ("cogeo", 3), ("rgb1", 3)])
def test_real_rasters_have_data_where_gdal_says(shared_data, name, count):
    path = shared_data / f"orthophotos/{name}.tif"
    pixels, valid = seen(surveyed(path), path)
    with rasterio.open(path) as file:
        assert len(pixels) == count and ((True if valid is None else valid) == (file.dataset_mask() > 0)).all()


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.integers(1, 60), st.integers(1, 60), st.integers(1, 70))
def test_regions_cover_each_pixel_once(width, height, side):
    covered = np.zeros((height + 5, width + 3), int)
    for left, top, right, bottom in cut((3, 5, width + 3, height + 5), side):
        assert 0 < right - left <= side and 0 < bottom - top <= side
        covered[top:bottom, left:right] += 1
    assert (covered[5:, 3:] == 1).all() and covered.sum() == width * height
