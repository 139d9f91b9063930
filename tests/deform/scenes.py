"""Small images with known geometry."""

import nibabel
import numpy as np
import SimpleITK as sitk
import torch
from nibabel.affines import from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

import engines
from models.deform.fields import resize

FLAT, SOLID = (72, 64), (30, 34, 28)


def organ(shape, seed=0):
    """A textured ellipsoid in a bright shell, and labels of its inside."""
    radius = np.linalg.norm((np.indices(shape).T + 0.5) / shape * 2 - 1, axis=-1).T
    inside = texture(seed, shape)
    labels = (radius < 0.7) * (1 + (inside > 50))
    image = np.where(radius < 0.7, 20 + inside, 130 * (radius < 0.85))
    return ndimage.gaussian_filter(image, 0.6).astype(np.float32), labels.astype(np.uint8)


def motion(dims, degrees, shift, scale=1.0):
    axis = np.array([2, -1, 2]) / 3 if dims == 3 else np.array([0, 0, 1])
    linear = Rotation.from_rotvec(degrees * axis, degrees=True).as_matrix() * [scale, 1, 1]
    return from_matvec(linear, shift * np.array([0.6, 0.8, 0]))


def register(folder, *overrides, source="deform/pair", **columns):
    """Writes the (array, affine) columns, and gives the line with its outputs as paths."""
    cells = {
        name: save(folder / f"{name}.nii", *cell) if isinstance(cell, tuple) else cell for name, cell in columns.items()
    }
    (folder / "pairs.csv").write_text(f"{','.join(cells)}\n{','.join(map(str, cells.values()))}\n")
    (line,) = engines.load(source, ["task.inference.output.picture=false", *overrides]).predict(folder, folder / "out")
    return line | {kind: folder / "out" / name for kind, name in line["outputs"].items()}


def oblique_affine(seed, dims, shape, mirrored=False):
    """Rotated and anisotropic, with the grid's centre within 2 mm of (5, -7, 0)."""
    rng = np.random.default_rng(seed)
    angles = rng.uniform(-0.6, 0.6, 3) * ([1, 1, 1] if dims == 3 else [0, 0, 1])
    affine = np.eye(4)
    affine[:3, :3] = Rotation.from_rotvec(angles).as_matrix() * rng.uniform(0.8, 2, 3) * [-1 if mirrored else 1, 1, 1]
    affine[:dims, 3] = [5, -7, 0][:dims] + rng.uniform(-2, 2, dims) - affine[:dims, :dims] @ (np.array(shape) - 1) / 2
    return affine


def texture(seed, shape):
    values = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 1.5)
    return (100 * (values - values.min()) / np.ptp(values)).astype(np.float32)


def smooth_field(seed, shape, voxels):
    coarse = torch.randn(1, len(shape), *[3] * len(shape), generator=torch.Generator().manual_seed(seed))
    return voxels * resize(coarse, shape)[0]


def save(path, array, affine=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = nibabel.Nifti1Image(array, np.eye(4) if affine is None else affine)
    image.set_qform(image.affine, code=1)
    image.to_filename(path)
    return path


def load(path):
    return np.asarray(nibabel.load(path).dataobj)


def warped_by_simpleitk(source, reference, field, nearest=False):
    transform = sitk.DisplacementFieldTransform(sitk.ReadImage(field, sitk.sitkVectorFloat64))
    interpolator = sitk.sitkNearestNeighbor if nearest else sitk.sitkLinear
    warped = sitk.Resample(sitk.ReadImage(source), sitk.ReadImage(reference), transform, interpolator)
    return sitk.GetArrayFromImage(warped).T
