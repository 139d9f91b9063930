import pickle

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageDraw

from data.formats import images as image_files
from data.formats.images import IMAGE_SUFFIXES, as_rgb, read_rgb, rgb_from
from engines.errors import InputError


def scene():
    """Grey, so that every mode can hold it, and with no symmetry."""
    image = Image.new("L", (48, 32), 200)
    ImageDraw.Draw(image).rectangle((0, 0, 15, 15), fill=40)
    return image


def turned(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    scene().transpose(Image.Transpose.ROTATE_90).save(path, exif=exif, quality=100)


def phone(path):
    """Stored on its side, with the turn both in the container and in the EXIF data."""
    exif = Image.Exif()
    exif[0x0112] = 6
    heif = pillow_heif.from_pillow(scene().convert("RGB").transpose(Image.Transpose.ROTATE_90))
    heif.save(path, exif=exif.tobytes(), quality=100)


def sixteen_bit(path):
    Image.fromarray(np.asarray(scene()).astype(np.uint16) * 257).save(path)


SAVERS = {
    "turned.jpg": turned,
    "turned.png": turned,
    "turned.tiff": turned,
    "deep.png": sixteen_bit,
    "deep.tif": sixteen_bit,
    "float.tif": lambda path: Image.fromarray(np.asarray(scene(), np.float32) / 255).save(path),
    "grey.JPG": lambda path: scene().save(path, quality=100),
    "palette.png": lambda path: scene().convert("RGB").quantize().save(path),
    "alpha.png": lambda path: scene().convert("RGBA").save(path),
    "grey alpha.v1.2.png": lambda path: scene().convert("LA").save(path),
    "cmyk.jpeg": lambda path: scene().convert("CMYK").save(path, quality=100),
    "写真.webp": lambda path: scene().save(path, lossless=True),
    "IMG_1.HEIC": phone,
    "heic inside.jpg": phone,
    "a.avif": lambda path: scene().save(path, quality=100),
    **dict.fromkeys(("a.jp2", "a.tga", "a.pcx", "a.gif", "a.pnm", "a.sgi"), lambda path: scene().save(path)),
    "plain.BMP": lambda path: scene().save(path),
}


@pytest.mark.parametrize("name", SAVERS)
def test_photos_as_people_save_them(tmp_path, name):
    SAVERS[name](tmp_path / name)
    image = pickle.loads(pickle.dumps(read_rgb(tmp_path / name)))  # as a loader's worker hands it over
    np.testing.assert_allclose(np.asarray(image, int), np.asarray(scene().convert("RGB")), atol=3)


def test_transparency_is_white_whatever_lies_under_it(tmp_path):
    Image.new("RGBA", (2, 2), (9, 9, 9, 0)).save(tmp_path / "a.png")
    assert read_rgb(tmp_path / "a.png").getpixel((0, 0)) == (255, 255, 255)


def test_damaged_and_huge_files_are_named(tmp_path):
    scene().save(tmp_path / "cut.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "cut.png").read_bytes()[:60])
    with pytest.raises(InputError, match=r"cut\.png is not a readable image"):
        read_rgb(tmp_path / "cut.png")
    (tmp_path / "huge.pgm").write_bytes(b"P5 90000 90000 255 ")
    with pytest.raises(InputError, match="the limit"):
        read_rgb(tmp_path / "huge.pgm")


def test_rare_endings_are_read_and_those_of_other_files_are_not():
    assert {".qoi", ".psd", ".mpo", ".hif"} <= set(IMAGE_SUFFIXES)
    assert {".pcd", ".eps", ".pdf", ".h5"}.isdisjoint(IMAGE_SUFFIXES)


def test_heic_without_its_decoder_names_the_package(tmp_path, monkeypatch):
    phone(tmp_path / "a.heic")
    monkeypatch.setattr(image_files, "_has_heif_decoder", lambda: False)
    with pytest.raises(InputError, match="pip install pillow-heif"):
        image_files.is_image(tmp_path / "a.heic")


@pytest.mark.parametrize(("name", "warned"), [("a.tif", True), ("a.gif", True), ("a.mpo", False)])
def test_further_pages_are_mentioned(tmp_path, caplog, name, warned):
    scene().save(tmp_path / name, save_all=True, append_images=[Image.new("L", (48, 32))])
    assert read_rgb(tmp_path / name).getpixel((40, 30)) == (200, 200, 200)
    assert ("only the first is read" in caplog.text) == warned


def test_half_transparent_and_float_pixels():
    pixels = np.random.default_rng(0).integers(0, 256, (11, 7, 4), np.uint8)
    opacity = pixels[..., 3:] / 255
    expected = pixels[..., :3] * opacity + 255 * (1 - opacity)
    np.testing.assert_allclose(as_rgb(Image.fromarray(pixels)), expected, atol=0.51)
    ramp = np.arange(77, dtype=np.float32).reshape(11, 7) ** 3 // 2000
    np.testing.assert_array_equal(np.asarray(as_rgb(Image.fromarray(ramp)))[..., 0], ramp)


def test_arrays_and_images_in_memory(tmp_path):
    turned(tmp_path / "a.png")
    rgb = np.asarray(scene().convert("RGB"))
    forms = [rgb, rgb[..., 0], rgb[..., :1], rgb / 255, rgb.transpose(2, 0, 1), rgb.astype(np.uint16) * 257]
    with Image.open(tmp_path / "a.png") as on_its_side:
        for value in (*forms, on_its_side):
            np.testing.assert_array_equal(rgb_from(value), rgb)
    for value in (rgb / 1, rgb / 255 - 0.5, rgb[None], rgb[..., :2], np.full((4, 4), np.nan), object()):
        with pytest.raises(InputError):
            rgb_from(value)
