import json

import numpy as np
import pytest
from PIL import Image

from data.image.bands import Bands
from data.segmentation.folders import Pair, read_layout
from data.segmentation.masks import MaskCoding, survey_masks
from data.segmentation.parts import Part
from data.segmentation.samples import Augmentation, MaskedPhotos, RandomCrops
from engines.errors import InputError
from funcs.palette import blend_labels, class_colours

LABELS = np.array([[0, 1, 2], [2, 255, 1]], np.uint8)
COLOURS = [[0, 0, 90], [0, 200, 0], [250, 0, 0]]


def with_palette(labels):
    image = Image.fromarray(labels)
    image.putpalette(np.array(COLOURS + [[128, 128, 128]] * 253, np.uint8).tobytes())
    return image


IN_COLOUR = MaskCoding(3, COLOURS, ignore_colours=[[128, 128, 128]])
FORMS = {
    "grey": (Image.fromarray(LABELS), MaskCoding(3)),
    "grey saved as RGBA": (Image.fromarray(LABELS).convert("RGBA"), MaskCoding(3)),
    "palette by index": (with_palette(LABELS), MaskCoding(3)),
    "palette by colour": (with_palette(LABELS), IN_COLOUR),
    "colour": (with_palette(LABELS).convert("RGB"), IN_COLOUR),
    "16-bit ids": (Image.fromarray(LABELS.astype(np.uint16) * 200), MaskCoding(3, label_ids=[[0], [7, 200], [400]])),
    "another ignore label": (Image.fromarray(np.minimum(LABELS, 9)), MaskCoding(3, ignore_labels=[9])),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_mask_gives_the_same_classes(tmp_path, form):
    image, coding = FORMS[form]
    image.save(tmp_path / "a.png")
    assert coding.read(tmp_path / "a.png").tolist() == LABELS.tolist()


@pytest.mark.parametrize(
    ("form", "coding", "message"),
    [
        ("grey", MaskCoding(2), "has the value 2"),
        ("colour", MaskCoding(3), "is a colour mask"),
        ("colour", MaskCoding(3, COLOURS), r"has the colour \[128, 128, 128\]"),
    ],
)
def test_unknown_mask_values_are_named(tmp_path, form, coding, message):
    FORMS[form][0].save(tmp_path / "a.png")
    with pytest.raises(InputError, match=f"a.png {message}"):
        coding.read(tmp_path / "a.png")


def test_classes_are_found_in_the_masks_or_the_obstacle_is_named(tmp_path):
    def survey(image):
        image.save(tmp_path / "a.png")
        return survey_masks([tmp_path / "a.png"], [255], [[128, 128, 128]])

    assert survey(FORMS["grey"][0]) == (3, [])
    assert survey(FORMS["colour"][0]) == (3, COLOURS)
    with pytest.raises(InputError, match="black-and-white"):
        survey(Image.fromarray(np.array([[0, 255]], np.uint8)))
    with pytest.raises(InputError, match="without smoothing"):
        survey(Image.fromarray(np.random.default_rng(0).integers(256, size=(20, 20, 3), dtype=np.uint8)))


@pytest.mark.parametrize("layout", ["{split}/{kind}", "{kind}/{split}", "zone_{split}/{kind}"])
def test_pairs_are_found_in_the_usual_layouts(tmp_path, layout):
    for split in ("train", "val"):
        for kind, name in (("images", "a.JPG"), ("images", "._a.JPG"), ("images", "b.jpg"), ("masks", "a_mask.png")):
            (folder := tmp_path / layout.format(split=split, kind=kind)).mkdir(parents=True, exist_ok=True)
            (folder / name).touch()
    if "zone" in layout:
        (tmp_path / "split.json").write_text(json.dumps({"train": ["zone_train"], "val": ["zone_val"]}))
    pairs = read_layout(tmp_path, "images", "masks", "_mask").pairs
    for split in ("train", "val"):
        images, masks = (tmp_path / layout.format(split=split, kind=kind) for kind in ("images", "masks"))
        assert pairs[split] == [(images / "a.JPG", masks / "a_mask.png")]
    with pytest.raises(InputError, match="mask_suffix"):
        read_layout(tmp_path, "images", "masks")


@pytest.mark.parametrize("scale", [0.3, 1.0])
def test_crops_keep_photo_and_mask_aligned_and_ignore_their_padding(tmp_path, scale):
    labels = np.kron(np.random.default_rng(0).integers(2, size=(4, 6)), np.ones((16, 16))).astype(np.uint8)
    pair = Pair(tmp_path / "photo.png", tmp_path / "mask.png")
    Image.fromarray(labels * 255).save(pair.photo)
    Image.fromarray(labels).save(pair.mask)
    crops = RandomCrops(
        MaskedPhotos(tmp_path, [Part(pair)], MaskCoding(2), Bands()), 40, scale, Augmentation(flip=True)
    )
    np.random.seed(0)
    for _ in range(20):
        crop, mask = crops[0]
        assert ((crop[0] > 0.5) == mask)[mask != 255].float().mean() > 0.9
        assert (mask == 255).any() == (scale < 1)


def test_palette_colours_are_distinct_and_blending_leaves_unlabelled_pixels():
    colours = class_colours(255)
    assert len(np.unique(colours, axis=0)) == 255 and np.array_equal(colours[:5], class_colours(5))
    blended = blend_labels(np.full((1, 3), 100), [[0, 1, 255]], np.array(COLOURS, np.uint8), background=0)
    assert blended.tolist() == [[[100, 100, 100], [50, 150, 50], [100, 100, 100]]]
