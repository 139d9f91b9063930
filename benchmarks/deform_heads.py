"""`deform/pair` on whole heads, beside SimpleITK's affine with tuned demons and ANTs SyN, on one thread.

    python -m benchmarks.deform_heads VOLUME_DATA [--pairs 5] [--parts tune heads same] [--ants inverted]

VOLUME_DATA holds ixi/images, ixi/labels_muse and mni_head_2mm. Times are CPU seconds from files to warped labels on
disk. SyN needs antspyx. `tune` chooses the demons' settings on other pairs than those reported.
"""

import argparse
import itertools
import os
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import nibabel
import numpy as np
import SimpleITK as sitk
import torch
from scipy import ndimage
from scipy.spatial.transform import Rotation

import engines

PAIRS = [("012", "051"), ("083", "105"), ("146", "167"), ("202", "217"), ("254", "263")]
TUNING_PAIRS = [("452", "511"), ("526", "566")]
DEMONS = (0.7, 0.0, (40, 40, 15))  # sigmas of the field and of each update in voxels, and iterations at 1/4, 1/2 and 1
DEMONS_CANDIDATES = [*((sigma, 0.0, (40, 40, 15)) for sigma in (0.55, 0.7, 1.0, 1.5)), (0.6, 1.5, (60, 60, 30))]


def load(path):
    image = nibabel.load(path)
    return np.asarray(image.dataobj), image.affine


def save(folder, name, image, labels, affine):
    paths = folder / f"{name}.nii.gz", folder / f"{name}_labels.nii.gz"
    for path, array in zip(paths, (image.astype(np.float32), labels.astype(np.uint8)), strict=True):
        nibabel.Nifti1Image(array, affine).to_filename(path)
    return paths


def head(data, folder, case, variant="as they lie"):
    image, affine = load(data / f"ixi/images/IXI{case}.nii.gz")
    labels = load(data / f"ixi/labels_muse/IXI{case}.nii.gz")[0]
    centre, motion = np.array(ndimage.center_of_mass(labels > 0)), np.eye(4)
    if variant == "turned":
        motion[:3, :3] = Rotation.from_euler("x", 20, degrees=True).as_matrix()
        motion[:3, 3] = (np.eye(3) - motion[:3, :3]) @ (affine @ [*centre, 1])[:3]
    elif variant == "inverted":
        top = np.percentile(image, 99)
        image = ndimage.binary_fill_holes(ndimage.binary_closing(image > 0.12 * top, iterations=4)) * (top - image)
    elif variant == "stripped":
        image = image * ndimage.binary_dilation(labels > 0)
    elif variant == "slab":  # 60 mm, moved by 10 mm and 5 degrees
        start = int(centre[1]) - 15
        image, labels = image[:, start : start + 30], labels[:, start : start + 30]
        affine[:3, 3] += start * affine[:3, 1]
        motion[:3, :3], motion[:3, 3] = Rotation.from_euler("x", 5, degrees=True).as_matrix(), (0, 6, 8)
    return save(folder, f"{case}_{variant}", image.clip(0), labels, motion @ affine)


def dice(fixed, moving, warped):
    truth, warped = load(fixed[1])[0].ravel(), load(warped)[0].astype(int).ravel()
    ids = np.intersect1d(truth, load(moving[1])[0])[1:]
    sizes = [np.bincount(labels, minlength=256)[ids] for labels in (truth[truth == warped], truth, warped)]
    return np.mean(2 * sizes[0] / (sizes[1] + sizes[2]))


def folded_share(field):
    """Of an ITK field, whose Jacobian filter ignores the image's axes unless the vectors are turned onto them."""
    vectors = sitk.GetArrayFromImage(field) @ np.reshape(field.GetDirection(), (3, 3)) / field.GetSpacing()
    jacobian = sitk.DisplacementFieldJacobianDeterminant(sitk.GetImageFromArray(vectors, isVector=True))
    return (sitk.GetArrayFromImage(jacobian)[2:-2, 2:-2, 2:-2] <= 0).mean()


def stepkeel(predictor, fixed, moving, folder):
    (folder / "pairs.csv").write_text(f"fixed,moving,moving_labels\n{fixed[0]},{moving[0]},{moving[1]}\n")
    (line,) = predictor.predict(folder, folder.parent / "out")
    print(f"  quality {line['quality']:.2f}", *line.get("warnings", []))
    return [folder.parent / "out" / line["outputs"][kind] for kind in ("labels", "field")]


def itk_affine(fixed, moving):
    moments = sitk.CenteredTransformInitializerFilter.MOMENTS
    transform = sitk.CenteredTransformInitializer(fixed, moving, sitk.Euler3DTransform(), moments)
    for is_affine in (False, True):
        if is_affine:
            transform = sitk.AffineTransform(transform.GetMatrix(), transform.GetTranslation(), transform.GetCenter())
        method = sitk.ImageRegistrationMethod()
        method.SetMetricAsMattesMutualInformation(32)
        method.SetMetricSamplingStrategy(method.RANDOM)
        method.SetMetricSamplingPercentage(0.1, seed=1)
        method.SetInterpolator(sitk.sitkLinear)
        method.SetOptimizerAsRegularStepGradientDescent(2.0, 0.01, 100, 0.6, 1e-8)
        method.SetOptimizerScalesFromPhysicalShift()
        method.SetShrinkFactorsPerLevel([4, 2])
        method.SetSmoothingSigmasPerLevel([4, 2])
        method.SetInitialTransform(transform, inPlace=True)
        method.Execute(fixed, moving)
    return transform


def demons(fixed, moving, folder, settings):
    target, source = (sitk.ReadImage(paths[0], sitk.sitkFloat32) for paths in (fixed, moving))
    affine = itk_affine(target, source)
    source = sitk.HistogramMatching(sitk.Resample(source, target, affine), target, 256, 7, True)
    method, (field_sigma, update_sigma, iterations) = sitk.FastSymmetricForcesDemonsRegistrationFilter(), settings
    method.SetStandardDeviations(field_sigma)
    method.SetSmoothUpdateField(update_sigma > 0)
    method.SetUpdateFieldStandardDeviations(update_sigma or 1)
    field = None
    for shrink, count in zip((4, 2, 1), iterations, strict=True):
        images = [sitk.BinShrink(image, [shrink] * 3) for image in (target, source)]
        method.SetNumberOfIterations(count)
        start = [] if field is None else [sitk.Resample(field, images[0], useNearestNeighborExtrapolator=True)]
        field = method.Execute(*images, *start)
    sitk.WriteImage(field, folder / "field.mha")
    both = sitk.CompositeTransform([affine, sitk.DisplacementFieldTransform(field)])
    labels = sitk.Resample(sitk.ReadImage(moving[1]), target, both, sitk.sitkNearestNeighbor)
    sitk.WriteImage(labels, folder / "labels.nii.gz")
    return folder / "labels.nii.gz", folder / "field.mha"


def syn(ants, fixed, moving, folder):
    target, source, labels = (ants.image_read(str(path)) for path in (fixed[0], *moving))
    transforms = ants.registration(target, source, "SyN", outprefix=str(folder / "ants_"))["fwdtransforms"]
    ants.apply_transforms(target, labels, transforms, "nearestNeighbor").to_file(str(folder / "labels.nii.gz"))
    return folder / "labels.nii.gz", transforms[0]


def measure(method, fixed, moving, *arguments):
    start = time.process_time()
    labels, field = method(fixed, moving, *arguments)
    seconds = time.process_time() - start
    return dice(fixed, moving, labels), 100 * folded_share(sitk.ReadImage(field, sitk.sitkVectorFloat64)), seconds


def tune(data, scans, folder):
    pairs = [[head(data, scans, case) for case in pair] for pair in TUNING_PAIRS]
    scores = {}
    for settings in DEMONS_CANDIDATES:
        scores[settings] = np.mean([measure(demons, *pair, folder, settings) for pair in pairs], axis=0)
        print(f"demons {settings}: Dice, folded %, seconds {scores[settings].round(3)}", flush=True)
    return max(scores, key=lambda settings: scores[settings][0])


def compare(methods, data, scans, folder, count):
    results = defaultdict(list)
    for (first, second), variant in itertools.product(PAIRS[:count], ("as they lie", "turned", "inverted", "stripped")):
        fixed, moving = head(data, scans, first), head(data, scans, second, variant)
        for name, (method, variants) in methods.items():
            if variant in variants:
                results[variant, name].append(measure(method, fixed, moving, folder))
                print(first, second, variant, name, np.round(results[variant, name][-1], 3), flush=True)
    print("| Moving head | Method | Dice | Worst folded, % | Seconds |\n" + "|---" * 5 + "|")
    for (variant, name), rows in results.items():
        mean, worst = np.mean(rows, axis=0), np.max(rows, axis=0)
        print(f"| {variant} | {name} | {mean[0]:.3f} | {worst[1]:.3f} | {mean[2]:.1f} |")


def same_head(ours, data, scans, folder):
    slab, whole = head(data, scans, "012", "slab"), head(data, scans, "012")
    print(f"A head onto its own moved slab: Dice {measure(ours, slab, whole, folder)[0]:.3f}")
    t1, t2, tissue = (data / f"mni_head_2mm/{name}.nii.gz" for name in ("t1", "t2", "tissue"))
    field = load(ours((t1, tissue), (t2, tissue), folder)[1])[0][:, :, :, 0]
    moved = np.linalg.norm(field, axis=-1)[load(tissue)[0] > 0]
    print(f"Aligned T1 and T2 move {moved.mean():.2f} mm in the brain (95th percentile {np.percentile(moved, 95):.2f})")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--pairs", type=int, default=len(PAIRS))
    parser.add_argument("--parts", nargs="+", choices=("tune", "heads", "same"), default=["tune", "heads", "same"])
    parser.add_argument("--ours", nargs="*", default=["as they lie", "turned", "inverted", "stripped"])
    parser.add_argument("--demons", nargs="*", default=["as they lie", "turned"])
    parser.add_argument("--ants", nargs="*", default=["inverted"], help="the moving heads to run each method on")
    args = parser.parse_args()
    torch.set_num_threads(1)
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    os.environ["ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS"] = "1"
    ants = __import__("ants") if args.ants and "heads" in args.parts else None
    predictor = engines.load("deform/pair", ["task.inference.output.picture=false"], device="cpu")

    def ours(*arguments):
        return stepkeel(predictor, *arguments)

    with tempfile.TemporaryDirectory() as scratch:
        data, scans, folder = args.data.resolve(), Path(scratch), Path(scratch, "work")
        folder.mkdir()
        settings = tune(data, scans, scans) if "tune" in args.parts else DEMONS
        methods = {
            "deform/pair": (lambda fixed, moving, _: ours(fixed, moving, folder), args.ours),
            "affine and demons": (lambda *arguments: demons(*arguments, settings), args.demons),
            "ANTs SyN": (lambda *arguments: syn(ants, *arguments), args.ants),
        }
        if "same" in args.parts:
            same_head(ours, data, scans, folder)
        if "heads" in args.parts:
            compare(methods, data, scans, scans, args.pairs)


if __name__ == "__main__":
    main()
