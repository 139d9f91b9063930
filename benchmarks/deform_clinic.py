"""`deform/pair` under its defaults on the pairs that a lab has: follow-ups, stains, slabs and breaths.

    python -m benchmarks.deform_clinic DATA [--parts lesion stains slabs head_slabs breath]

DATA holds volume/ixi, and clinic/ with abdomen, chest, histology and slicer.
"""

import argparse
import tempfile
import time
from pathlib import Path

import nibabel
import numpy as np
import SimpleITK as sitk
from scipy import ndimage

import engines


def save(path, values, affine):
    nibabel.Nifti1Image(values.astype(np.float32), affine).to_filename(path)
    return path


def register(work, **columns):
    (work / "pairs.csv").write_text(f"{','.join(columns)}\n{','.join(map(str, columns.values()))}\n")
    predictor = engines.load("deform/pair", ["task.inference.output.picture=false"], device="cpu")
    start, folder = time.process_time(), Path(tempfile.mkdtemp(dir=work.parent))
    (line,) = predictor.predict(work, folder)
    seconds = time.process_time() - start
    print(
        f"  stopped at {line['stopped_at']}, quality {line['quality']:.2f}, {seconds:.1f} s", *line.get("warnings", [])
    )
    return line | {"field": folder / line["outputs"]["field"]}


def upright(path):
    return nibabel.as_closest_canonical(nibabel.load(path))


def lesion(data, work):
    """One head twice, with its own noise and shading each time. The second is turned, and its lesion is larger."""
    head, rng = upright(data / "volume/ixi/images/IXI146.nii.gz"), np.random.default_rng(0)
    white = upright(data / "volume/ixi/labels_tissue/IXI146.nii.gz").get_fdata() == 2
    seed = np.ones(white.shape)
    seed.flat[ndimage.distance_transform_edt(white).argmax()] = 0
    radius, level = ndimage.distance_transform_edt(seed, 2), head.get_fdata()[white].mean()
    before, after = (np.where(radius < size, level / 2, head.get_fdata()) for size in (6, 9))
    after, mask = (ndimage.rotate(values, 6, reshape=False, order=1) for values in (after, 1.0 * (radius < 9)))
    after *= np.linspace(0.85, 1.15, after.shape[2])
    files = {
        role: save(work / f"{role}.nii", abs(values + rng.normal(0, 0.03 * level, values.shape)), head.affine)
        for role, values in (("fixed", before), ("moving", after))
    }
    line = register(work, **files, moving_labels=save(work / "lesion.nii", mask > 0.5, head.affine))
    sizes, baseline = line["label_volumes_ml"]["labels"]["1"], (radius < 6).sum() * 0.008
    print(f"Lesion: {(sizes['after'] - baseline) / (sizes['before'] - baseline):.0%} of its growth is kept")


def stains(data, work):
    names = {"fixed": "Rat-Kidney_HE", "moving": "Rat-Kidney_PanCytokeratin"}
    kinds = (("", "jpg"), ("_points", "csv"))
    files = {role + kind: data / f"clinic/histology/{names[role]}.{ending}" for role in names for kind, ending in kinds}
    line = register(work, **files)
    errors = (f"{line[f'{stage}landmark_error']:.2f}" for stage in ("unregistered_", "affine_", ""))
    print("Stains: landmark error in pixels, unregistered, after the affine and at the end:", *errors)


def slabs(data, work):
    folder = data / "clinic/abdomen"
    for slab in ("ct_slab", "mr_slab"):
        names = {"fixed": slab, "moving": "ct"}
        files = {role + kind: folder / f"{names[role]}{kind}.nii.gz" for role in names for kind in ("", "_labels")}
        print(f"{slab} onto another person's CT: Dice {register(work, **files)['dice']:.3f}")


def head_slabs(data, work):
    """20 mm of one head onto another whole head, against where the two whole heads put the same voxels."""
    for first, second, height in (("083", "105", 25), ("202", "217", 0)):
        head, labels = (upright(data / f"volume/ixi/{kind}/IXI{first}.nii.gz") for kind in ("images", "labels_muse"))
        middle = round(ndimage.center_of_mass(labels.get_fdata() > 0)[2]) + height
        part, moving = np.s_[:, :, middle - 5 : middle + 5], data / f"volume/ixi/images/IXI{second}.nii.gz"
        fields = []
        for image in (head, head.slicer[part]):
            line = register(work, fixed=save(work / "fixed.nii", image.get_fdata(), image.affine), moving=moving)
            fields.append(nibabel.load(line["field"]).get_fdata()[:, :, :, 0])
        gap = np.linalg.norm(fields[0][part] - fields[1], axis=-1)[labels.get_fdata()[part] > 0].mean()
        print(f"Slab of IXI{first} onto IXI{second}: {gap:.1f} mm from the whole heads' result")


def breath(data, work):
    """What lies under the lungs slides down, by up to 25 mm and more at the back, while the chest wall stays."""
    for name in ("chest/lung.mha", "slicer/CTChest4.nrrd"):
        ct, rng = sitk.ReadImage(data / "clinic" / name, sitk.sitkFloat32), np.random.default_rng(0)
        values = sitk.GetArrayFromImage(ct).clip(-1024)  # (z, y, x), from the feet up
        pieces, _ = ndimage.label(ndimage.binary_opening(values < -500))
        middle = pieces[tuple(slice(side // 3, 2 * side // 3) for side in values.shape)]
        lung = np.isin(pieces, np.flatnonzero(np.bincount(middle.ravel())[1:] > 0.05 * middle.size) + 1)
        under = np.logical_or.accumulate(lung[::-1])[::-1]
        cavity = np.stack([ndimage.binary_fill_holes(ndimage.binary_closing(plane, iterations=3)) for plane in under])
        (low, *_, top), places = np.flatnonzero(lung.any((1, 2))), np.indices(values.shape).astype(float)
        motion = (
            25 * cavity * ((top - places[0]) / (top - low)).clip(0, 1) ** 1.5 * (0.6 + 0.4 * places[1] / len(values[0]))
        )
        places[0] += motion / ct.GetSpacing()[2]
        images = []
        for role, scan in (("fixed", ndimage.map_coordinates(values, places, mode="nearest")), ("moving", values)):
            images.append(sitk.GetImageFromArray((scan + rng.normal(0, 10, scan.shape)).astype(np.float32)))
            images[-1].CopyInformation(ct)
            sitk.WriteImage(images[-1], work / f"{role}.mha")
        ours = sitk.ReadImage(register(work, fixed=work / "fixed.mha", moving=work / "moving.mha")["field"])
        parts = ndimage.map_coordinates(lung, places, order=0), ~cavity & (values > 150)
        for method, field in (("deform/pair", ours), ("demons", demons(*images))):
            errors = np.linalg.norm(sitk.GetArrayFromImage(field) - motion[..., None] * [0, 0, 1], axis=-1)
            print(
                f"Breath on {name}, {method}: lung {errors[parts[0]].mean():.2f} mm, bone {errors[parts[1]].mean():.2f}"
            )


def demons(fixed, moving):
    method, start = sitk.DiffeomorphicDemonsRegistrationFilter(), []
    method.SetNumberOfIterations(30)
    for shrink in (4, 2, 1):
        images = [sitk.BinShrink(image, [shrink] * 3) for image in (fixed, moving)]
        start = [sitk.Resample(field, images[0], useNearestNeighborExtrapolator=True) for field in start]
        start = [method.Execute(*images, *start)]
    return start[0]


def main():
    parts = {part.__name__: part for part in (lesion, stains, slabs, head_slabs, breath)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    for part in args.parts:
        with tempfile.TemporaryDirectory() as scratch:
            (work := Path(scratch, "pair")).mkdir()
            parts[part](args.data.resolve(), work)


if __name__ == "__main__":
    main()
