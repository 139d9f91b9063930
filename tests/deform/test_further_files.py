"""Pictures as pairs, and further images through a pair's transform."""

import numpy as np
import pytest
import SimpleITK as sitk
from nibabel.affines import from_matvec
from PIL import Image
from scipy import ndimage

from engines import UserError
from tests.deform.scenes import (
    FLAT,
    SOLID,
    load,
    motion,
    oblique_affine,
    organ,
    register,
    save,
    smooth_field,
    texture,
    warped_by_simpleitk,
)
from tests.volume.dicoms import write_series

RIGID = "task.inference.stages=[rigid]"


def stained(image, tint):
    return (255 - image[..., None] * tint).clip(0, 255).astype(np.uint8)


def picture(path, pixels, **options):
    Image.fromarray(pixels).save(path, **options)
    return path


def imagej_table(path, points):
    rows = (f"{number}\t0\t{x}\t{y}" for number, (x, y) in enumerate(points, 1))
    path.write_text("\n".join([" \tArea\tX\tY", *rows]))
    return path


@pytest.mark.parametrize(("ending", "written"), [("png", ".png"), ("JPG", ".png"), ("tiff", ".tif")])
def test_colour_pictures_with_imagej_landmarks(tmp_path, ending, written):
    image, labels = organ(FLAT)  # 72 rows of 64 pixels
    moving = stained(np.rot90(image), [0.4, 0.9, 1.5])
    points = np.array([[20, 30], [41, 50], [33, 12]])
    line = register(
        tmp_path,
        fixed=picture(tmp_path / f"f.{ending}", stained(image, [1.5, 1, 0.5]), dpi=(300, 300), quality=98)
        if ending == "JPG"
        else picture(tmp_path / f"f.{ending}", stained(image, [1.5, 1, 0.5]), dpi=(300, 300)),
        moving=picture(tmp_path / "m.png", moving),
        moving_labels=picture(tmp_path / "l.png", np.rot90(labels)),
        fixed_points=imagej_table(tmp_path / "f.txt", points[:2]),
        moving_points=imagej_table(tmp_path / "m.txt", [(y, 63 - x) for x, y in points]),
    )
    assert line["landmark_error"] < 0.1
    assert ["The 2 numbered alike" in warning for warning in line["warnings"]] == [True]
    np.testing.assert_allclose(np.loadtxt(line["points"], delimiter=","), points, atol=0.1)
    assert (line["warped"].suffix, line["labels"].suffix) == (written, written)
    assert np.array_equal(Image.open(line["labels"]), labels)
    np.testing.assert_allclose(Image.open(line["warped"]), np.rot90(moving, -1), atol=5)
    theirs = warped_by_simpleitk(tmp_path / "l.png", line["labels"], line["field"], nearest=True)
    assert np.array_equal(theirs.T, labels)


def test_sixteen_bits_are_kept(tmp_path):
    deep = picture(tmp_path / "a.tif", (400 * organ(FLAT)[0]).astype(np.uint16))
    line = register(tmp_path, "task.inference.stages=[]", fixed=deep, moving=deep)
    np.testing.assert_allclose(Image.open(line["warped"]), Image.open(deep), atol=1)


def test_pictures_that_would_give_a_wrong_result_are_refused(tmp_path):
    grey, exif = organ(FLAT)[0].astype(np.uint8), Image.Exif()
    exif[0x0112] = 6
    good, pages = picture(tmp_path / "a.png", grey), {"save_all": True, "append_images": [Image.fromarray(grey)]}
    for columns, message in [
        ({"moving": picture(tmp_path / "s.tif", grey, **pages)}, "several pages"),
        ({"moving_labels": picture(tmp_path / "l.jpg", grey)}, "exact label ids"),
        ({"moving_labels": picture(tmp_path / "c.png", stained(grey, [1, 0, 0]))}, "exact label ids"),
        ({"moving_labels": picture(tmp_path / "h.png", grey[::2])}, "one size"),
        (
            {
                "moving": picture(tmp_path / "e.jpg", grey, exif=exif),
                "moving_points": imagej_table(tmp_path / "p.csv", [(1, 2)]),
            },
            "EXIF",
        ),
    ]:
        with pytest.raises(UserError, match=message):
            register(tmp_path, **{"fixed": good, "moving": good} | columns)


@pytest.mark.parametrize(("shape", "degrees"), [(FLAT, 40), (SOLID, 20)])
def test_further_images_now_and_later_are_warped_as_itk_does(tmp_path, shape, degrees):
    dims, (image, labels) = len(shape), organ(shape)
    affine = oblique_affine(0, dims, shape)
    moved = motion(dims, degrees, 50) @ affine
    coarser = moved @ from_matvec(np.diag([1.5, 1.5, 1.5 if dims == 3 else 1]), [1, 2, 0])
    pet = save(tmp_path / "pet.nii", texture(4, [side // 2 for side in shape]), coarser)
    options = "task.inference.output.outside_value=0", "task.inference.output.inverse=true"
    first = register(
        tmp_path,
        *options,
        fixed=(ndimage.map_coordinates(image, np.indices(shape) + smooth_field(1, shape, 1.5).numpy()), affine),
        moving=(image, moved),
        extra_images="moving.nii | pet.nii",
        extra_labels=(labels, moved),
    )
    fixed = tmp_path / "fixed.nii"
    assert first["stopped_at"] == "deformable"
    assert np.array_equal(load(first["extra_image_1"]), load(first["warped"]))
    np.testing.assert_allclose(load(first["extra_image_2"]), warped_by_simpleitk(pet, fixed, first["field"]), atol=0.01)
    theirs = warped_by_simpleitk(tmp_path / "extra_labels.nii", fixed, first["field"], nearest=True)
    assert (load(first["extra_labels_1"]) == theirs).mean() > 0.999

    (later := tmp_path / "later").mkdir()
    line = register(later, *options, fixed=fixed, moving=pet, transform=first["field"])
    assert (line["stopped_at"], "warnings" in line) == ("saved", False)
    assert line["inversion_error"] < 0.01
    np.testing.assert_allclose(load(line["warped"]), load(first["extra_image_2"]), atol=0.01)
    line = register(later, *options, fixed=fixed, moving=pet, transform=first["affine"])
    theirs = sitk.Resample(sitk.ReadImage(pet), sitk.ReadImage(fixed), sitk.ReadTransform(first["affine"]))
    np.testing.assert_allclose(load(line["warped"]), sitk.GetArrayFromImage(theirs).T, atol=0.01)


def test_a_transform_or_an_extra_image_of_another_pair_is_refused(tmp_path):
    image, far = organ(FLAT)[0], from_matvec(np.eye(3), [500, 0, 0])
    first = register(tmp_path, RIGID, fixed=(image,), moving=(image,))
    (later := tmp_path / "later").mkdir()
    for columns, message in [
        ({"fixed": (image, far), "transform": first["field"]}, "does not cover the fixed image"),
        ({"moving": (image, far), "transform": first["field"]}, "does not lead into"),
        ({"transform": first["warped"]}, "not a 2D ITK transform"),
        ({"transform": tmp_path / "pairs.csv"}, "not a 2D ITK transform"),
        ({"extra_images": (image, far)}, "does not lie where"),
    ]:
        with pytest.raises(UserError, match=message):
            register(later, **{"fixed": (image,), "moving": (image,)} | columns)


def test_labels_leave_as_a_dicom_seg_and_come_back_from_one(tmp_path):
    (image, labels), affine = organ((12, 14, 10)), oblique_affine(2, 3, (12, 14, 10))
    series, options = write_series(tmp_path / "ct", image.round(), affine)[0].parent, ["task.inference.stages=[]"]
    line = register(
        tmp_path,
        *options,
        "task.inference.label_format=seg.dcm",
        fixed=series,
        moving=(image, affine),
        moving_labels=(labels, affine),
    )
    assert line["labels"].name.endswith(".seg.dcm")
    (later := tmp_path / "later").mkdir()
    back = register(later, *options, fixed=(image, affine), moving=series, moving_labels=line["labels"])
    assert np.array_equal(load(back["labels"]), labels)
