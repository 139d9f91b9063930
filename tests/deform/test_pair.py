"""`deform/pair` on drawn objects whose true motion is known, and its files as SimpleITK reads them."""

import json
from dataclasses import replace

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage

import engines
from data.formats.scans import read_labels
from funcs.deform import registration
from funcs.deform.stages.similarity import LocalFit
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


def misplacement(line, truth, affine, labels):
    """The mean distance in mm between where the found and the true affine put the labelled voxels."""
    points = apply_affine(affine, np.argwhere(np.atleast_3d(labels)))
    return np.linalg.norm(apply_affine(line["affine_ras"], points) - apply_affine(truth, points), axis=1).mean()


@pytest.mark.parametrize(("shape", "degrees", "inverts"), [(FLAT, 20, True), (FLAT, 140, False), (SOLID, 30, True)])
def test_a_turned_distant_bent_copy_is_found_and_itk_reproduces_it(tmp_path, shape, degrees, inverts):
    dims, (image, labels) = len(shape), organ(shape)
    bent = np.indices(shape) + smooth_field(1, shape, 1.5).numpy()
    affine = oblique_affine(3, dims, shape, mirrored=True)
    moved = motion(dims, degrees, 300) @ affine @ np.diag([1.1, 1, 1, 1])
    line = register(
        tmp_path,
        "task.inference.output.inverse=true",
        fixed=(ndimage.map_coordinates(image, bent, order=3), affine),
        fixed_labels=(ndimage.map_coordinates(labels, bent, order=0), affine),
        moving=(130 - image if inverts else image, moved),
        moving_labels=(labels, moved),
    )
    assert (line["unregistered_dice"], line["folding"]) == (0, 0)
    assert line["dice"] > max(0.93, line["affine_dice"] + 0.02)
    assert line["quality"] > 0.8
    assert ["turned by" in warning for warning in line.get("warnings", [])] == [True] * (degrees > 90)
    fixed, moving = tmp_path / "fixed.nii", tmp_path / "moving.nii"
    theirs = warped_by_simpleitk(tmp_path / "moving_labels.nii", fixed, line["field"], nearest=True)
    assert (theirs == load(line["labels"])).mean() > 0.999
    back = warped_by_simpleitk(fixed, moving, line["inverse"])
    assert np.corrcoef(back[labels > 0], image[labels > 0])[0, 1] > 0.95


@pytest.mark.parametrize(("stage", "scale"), [("rigid", 1), ("affine", 1.15)])
def test_each_linear_stage_can_be_the_last(tmp_path, stage, scale):
    (image, labels), affine, truth = organ(FLAT), oblique_affine(0, 2, FLAT), motion(2, -25, 40, scale)
    overrides = f"task.inference.stages=[{stage}]", "task.inference.output.jacobian=true"
    line = register(tmp_path, *overrides, fixed=(image, affine), moving=(image, truth @ affine))
    assert misplacement(line, truth, affine, labels) < 0.1
    np.testing.assert_allclose(load(line["jacobian"]), scale, rtol=1e-5 if stage == "rigid" else 0.01)
    field = sitk.DisplacementFieldTransform(sitk.ReadImage(line["field"], sitk.sitkVectorFloat64))
    for point in ((0.0, 0.0), (-20.0, 15.0), (9.0, 21.0)):
        expected = field.TransformPoint(point)
        assert sitk.ReadTransform(line["affine"]).TransformPoint(point) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("part", ["slab", "cut-out", "masked"])
@pytest.mark.parametrize("role", ["fixed", "moving"])
def test_a_part_is_not_stretched_over_the_whole(tmp_path, part, role):
    (image, labels), truth, extra = organ(FLAT), motion(2, 8, 10), {}
    other = "moving" if role == "fixed" else "fixed"
    placing = {"fixed": np.eye(4), "moving": truth}
    if part == "slab":
        piece = image[:, 20:44], placing[role] @ from_matvec(np.eye(3), [0, 20, 0])
    elif part == "cut-out":
        piece = image * (labels > 0), placing[role]
    else:  # most of the image shows another pose, which only the mask rules out
        mask = np.indices(FLAT)[0] < 30
        piece = np.where(mask, image, np.roll(image, 7, axis=1)), placing[role]
        extra = {f"{role}_mask": (mask.astype(np.uint8), placing[role])}
    line = register(tmp_path, **{role: piece, other: (image, placing[other])}, **extra)
    assert misplacement(line, truth, np.eye(4), labels) < 0.5
    assert line["movement"] < 0.01
    assert "warnings" not in line


@pytest.mark.parametrize(("thickness", "is_warned"), [(3, True), (12, False)])
def test_a_pose_from_a_thin_mask_is_warned_of(tmp_path, thickness, is_warned):
    image, mask = organ(FLAT)[0], np.zeros(FLAT, np.uint8)
    mask[24 : 24 + thickness] = 1
    line = register(tmp_path, fixed=(image,), moving=(image,), fixed_mask=(mask,))
    assert any("voxels thick" in warning for warning in line.get("warnings", [])) == is_warned


def test_a_trained_preset_keeps_a_pose_only_if_it_helps(tmp_path, monkeypatch):
    run_dir, (image, labels), truth = tmp_path / "run", organ(FLAT), motion(2, 50, 10)
    engines.Engine("deform/smoke", run_dir=run_dir, overrides=["train.max_steps=1", "eval.sets=[]"]).train()
    stages = "task.inference.stages=[rigid,network]"
    line = register(tmp_path, stages, source=run_dir, fixed=(image, np.eye(4)), moving=(image, truth))
    assert misplacement(line, truth, np.eye(4), labels) < 0.5

    monkeypatch.setattr(registration, "align", lambda pair, *_: replace(pair, linear=truth[:3, :3]))
    line = register(tmp_path, stages, source=run_dir, fixed=(image, np.eye(4)), moving=(image.copy() + 1, np.eye(4)))
    assert misplacement(line, np.eye(4), np.eye(4), labels) < 0.01


def test_unrelated_images_are_warned_of(tmp_path):
    line = register(tmp_path, fixed=(organ(FLAT)[0],), moving=(texture(5, FLAT),))
    assert "probably failed" in line["warnings"][0]


@pytest.mark.parametrize(("degrees", "sign", "cause"), [(40, 1, "start too far apart"), (0, -1, "differ in contrast")])
def test_refinement_alone_refuses_what_it_cannot_do(tmp_path, degrees, sign, cause):
    image, affine = organ(FLAT)[0], from_matvec(np.eye(3), [-35.5, -31.5, 0])
    overrides = "task.inference.stages=[refine]", "task.inference.refine.steps=5"
    with pytest.raises(engines.UserError, match=cause):
        register(tmp_path, *overrides, fixed=(image, affine), moving=(sign * image, motion(2, degrees, 0) @ affine))


@pytest.mark.parametrize("role", ["fixed", "moving"])
@pytest.mark.parametrize("codes", [(1, 2), (0, 0)])
def test_itk_gives_our_labels_where_it_does_not_follow_the_sform(tmp_path, role, codes):
    (image, labels), affine = organ(SOLID), oblique_affine(0, 3, SOLID, mirrored=True)  # as a file without forms is
    arrays = {"fixed": image, "moving": image, "moving_labels": labels}
    files = {name: save(tmp_path / f"{name}.nii", array, affine) for name, array in arrays.items()}
    for name in (name for name in arrays if name.startswith(role)):
        disputed = nibabel.Nifti1Image(arrays[name], None)
        disputed.set_qform(motion(3, 15, 10) @ affine, codes[0])
        disputed.set_sform(affine, codes[1])
        disputed.to_filename(files[name])
    line = register(tmp_path, "task.inference.stages=[rigid]", **files)
    assert "sform and qform" in line["warnings"][-1]
    assert np.array_equal(load(line["labels"]), labels)
    assert np.array_equal(warped_by_simpleitk(files["moving_labels"], files["fixed"], line["field"], True), labels)
    source, target = (sitk.ReadImage(files[name]) for name in ("moving_labels", "fixed"))
    by_affine = sitk.Resample(source, target, sitk.ReadTransform(line["affine"]), sitk.sitkNearestNeighbor)
    assert np.array_equal(sitk.GetArrayFromImage(by_affine).T, labels)


@pytest.mark.parametrize(("form", "ending"), [("nrrd", ".nrrd"), ("mha", ".mha"), ("dicom", ".nii.gz")])
def test_other_formats_give_the_labels_of_nifti_on_the_same_grid(tmp_path, form, ending):
    (image, labels), affine = organ(SOLID), oblique_affine(2, 3, SOLID)
    moved = from_matvec(np.eye(3), [2, -3, 1]) @ affine
    niftis = {"fixed": (image.round(), affine), "moving": (image.round(), moved), "moving_labels": (labels, moved)}
    stages = "task.inference.stages=[deformable]", "task.inference.deformable.steps=5"
    expected = sitk.ReadImage(register(tmp_path, *stages, **niftis)["labels"])
    files = {name: tmp_path / form / f"{name}.{form.replace('dicom', 'nrrd')}" for name in niftis}
    (tmp_path / form).mkdir()
    for name, path in files.items():
        if form == "dicom" and name != "moving_labels":  # one is named by its folder, and one by a slice
            slices = write_series(tmp_path / form / name, *niftis[name])
            files[name] = slices[3] if name == "fixed" else slices[0].parent
        else:
            sitk.WriteImage(sitk.ReadImage(tmp_path / f"{name}.nii"), path)
    line = register(tmp_path / form, *stages, **files)
    found = sitk.ReadImage(line["labels"])
    assert line["labels"].name.endswith(ending)
    assert (sitk.GetArrayFromImage(found) == sitk.GetArrayFromImage(expected)).mean() > 0.999
    for getter in (sitk.Image.GetOrigin, sitk.Image.GetSpacing, sitk.Image.GetDirection):
        assert getter(found) == pytest.approx(getter(expected), abs=1e-3)


def test_labels_on_a_finer_cropped_grid_are_resampled_once_and_keep_their_names(tmp_path):
    image, affine = organ(SOLID)[0], oblique_affine(1, 3, SOLID)
    fine = affine @ from_matvec(np.eye(3) / 2.3, [6, 7, 5])
    stored = sitk.ReadImage(save(tmp_path / "l.nii", (texture(2, (40, 41, 39)) > 50).astype(np.uint8) * 7, fine))
    for key, value in (("Name", "left lobe"), ("LabelValue", "7"), ("Layer", "0")):
        stored.SetMetaData(f"Segment0_{key}", value)
    sitk.WriteImage(stored, source := tmp_path / "l.seg.nrrd")
    line = register(
        tmp_path,
        "task.inference.stages=[deformable]",
        "task.inference.label_format=seg.nrrd",
        fixed=(np.roll(image, 1, axis=0), affine),
        moving=(image, affine),
        moving_labels=source,
    )
    found = read_labels(line["labels"])
    assert found.names == {7: "left lobe"}
    assert (found.array != warped_by_simpleitk(source, tmp_path / "fixed.nii", line["field"], True)).sum() <= 2


def slicer_file(path, form, names, lps):
    ras = lps * [-1, -1, 1]
    if form.endswith("json"):
        points = [{"label": name, "position": list(point)} for name, point in zip(names, lps, strict=True)]
        text = json.dumps({"markups": [{"coordinateSystem": "LPS", "controlPoints": points}]})
    elif form.endswith("fcsv"):
        system = form.partition(".")[0]
        text = f"# Markups fiducial file version = 4.11\n# CoordinateSystem = {system}\n# columns = id,x,y,z,ow\n"
        for name, (x, y, z) in zip(names, lps if system in ("LPS", "1") else ras, strict=True):
            text += f'node,{x},{y},{z},0,0,0,1,1,1,0,"{name}",,\n'
    else:
        rows = (f'"{name}",{x},{y},{z},1' for name, (x, y, z) in zip(names, ras, strict=True))
        text = "\n".join(["label,r,a,s,defined", *rows])
    path.with_suffix(f".{form}").write_text(text)
    return path.with_suffix(f".{form}")


@pytest.mark.parametrize("form", ["LPS.fcsv", "RAS.fcsv", "0.fcsv", "1.fcsv", "mrk.json", "csv"])
def test_slicer_landmarks_are_read_in_their_own_frame_and_matched_by_name(tmp_path, form):
    image, affine, names = texture(0, (12, 12, 12)), oblique_affine(0, 3, (12, 12, 12)), ["tip, left", "base"]
    voxels = np.array([[1.0, 2, 3], [9, 5.5, 7]])
    lps = apply_affine(affine, voxels) * [-1, -1, 1]
    line = register(
        tmp_path,
        "task.inference.stages=[]",
        fixed=(image, affine),
        moving=(image, affine),
        fixed_points=slicer_file(tmp_path / "f", "mrk.json", names[::-1], lps[::-1]),
        moving_points=slicer_file(tmp_path / "m", form, names, lps),
    )
    assert line["landmark_error"] < 1e-3
    np.testing.assert_allclose(np.loadtxt(line["points"], delimiter=","), voxels, atol=1e-3)
    (markup,) = json.loads(line["markups"].read_text())["markups"]
    assert [point["label"] for point in markup["controlPoints"]] == names
    np.testing.assert_allclose([point["position"] for point in markup["controlPoints"]], lps, atol=1e-3)


@pytest.mark.parametrize("shape", [(9, 11), (6, 7, 5)])
def test_the_written_out_gradient_is_the_slope_of_the_score(shape):
    fixed, moved, mask = (torch.from_numpy(texture(seed, shape) / 100).double() for seed in range(3))
    fit, step = LocalFit(fixed, (mask > 0.3).double()), torch.from_numpy(texture(3, shape) / 100).double() - 0.5
    slope = (fit.score(moved + 1e-6 * step) - fit.score(moved - 1e-6 * step)) / 2e-6
    assert float((fit.pull(moved).gain * step).sum()) == pytest.approx(slope, rel=1e-4)


def test_there_is_nothing_to_train(tmp_path):
    with pytest.raises(engines.UserError, match="nothing to train"):
        engines.Engine("deform/pair", run_dir=tmp_path).train()


def test_aligned_t1_and_t2_stay_aligned(shared_data, tmp_path):
    t1, t2, tissue = (
        load(shared_data / f"volume/mni_head_2mm/{name}.nii.gz")[:, :, 50] for name in ("t1", "t2", "tissue")
    )
    line = register(tmp_path, fixed=(t1, np.diag([2.0, 2, 2, 1])), moving=(t2, np.diag([2.0, 2, 2, 1])))
    assert np.linalg.norm(load(line["field"])[:, :, 0, 0], axis=-1)[tissue > 0].mean() < 0.5
    assert "warnings" not in line
