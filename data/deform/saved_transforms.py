"""Reading a transform that Stepkeel, ITK, ANTs or 3D Slicer saved, through SimpleITK."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nibabel.affines import from_matvec

from data.deform.transforms import Transform, itk_placing
from data.formats.scans import VOLUME_SUFFIXES, Grid
from engines.errors import InputError
from models.warping import transform_coordinates, voxel_coordinates

_FITTED_SIDE = 8  # voxels along each axis, to which the affine part is fitted


def read_transform(path: Path, fixed: Grid, moving: Grid) -> Transform:
    """A displacement field or a `.tfm`, `.mat` or `.h5` file, from the fixed image's points to the moving image's."""
    dims, placing = len(fixed.shape), itk_placing(fixed)
    voxels = voxel_coordinates(fixed.shape)
    points = transform_coordinates(placing, voxels) + _displacements(path, fixed)
    indices = transform_coordinates(np.linalg.inv(itk_placing(moving)), points)
    if not indices.isfinite().all():
        raise InputError(f"{path} holds NaN or infinite values. Register the pair again.")
    # The affine part is split off, since a field that holds a large turn cannot be inverted by iteration.
    some = (slice(None), *(slice(None, None, max(side // _FITTED_SIDE, 1)) for side in fixed.shape))
    sources, targets = (values[some].flatten(1).T.double().numpy() for values in (voxels, indices))
    fitted = np.linalg.lstsq(np.c_[sources, np.ones(len(sources))], targets)[0].T
    matrix = from_matvec(fitted[:, :-1], fitted[:, -1])
    spatial, axes = np.eye(4), [*range(dims), 3]
    spatial[np.ix_(axes, axes)] = matrix
    world = moving.affine @ spatial @ np.linalg.inv(fixed.affine)
    field = transform_coordinates(np.linalg.inv(matrix), indices) - voxels
    return Transform(fixed, moving, world[:3, 3], field, world[:3, :3])


def _displacements(path: Path, fixed: Grid) -> torch.Tensor:
    """(D, *fixed.shape) LPS millimetres."""
    import SimpleITK

    dims, placing = len(fixed.shape), itk_placing(fixed)
    if not path.is_file():
        raise InputError(f"{path} is not a file. Check the path.")
    spacing = np.linalg.norm(placing[:-1, :-1], axis=0)
    reference = SimpleITK.Image(fixed.shape, SimpleITK.sitkUInt8)
    reference.SetSpacing(spacing.tolist())
    reference.SetOrigin(placing[:-1, -1].tolist())
    reference.SetDirection((placing[:-1, :-1] / spacing).ravel().tolist())
    dense = SimpleITK.TransformToDisplacementFieldFilter()
    dense.SetReferenceImage(reference)
    try:
        if path.name.lower().endswith(VOLUME_SUFFIXES):
            saved = SimpleITK.DisplacementFieldTransform(_field_over(path, reference))
        else:
            saved = SimpleITK.ReadTransform(str(path))
        vectors = SimpleITK.GetArrayFromImage(dense.Execute(saved))
    except RuntimeError as error:
        raise InputError(
            f"{path} is not a {dims}D ITK transform. Give a pair's `field` or `affine` output, written with "
            "task.inference.output.field=itk."
        ) from error
    return torch.from_numpy(np.ascontiguousarray(vectors.T, np.float32))


def _field_over(path: Path, reference: Any) -> Any:
    """ITK takes a field to be zero beyond its faces, which would tear the image there."""
    import SimpleITK

    field = SimpleITK.ReadImage(str(path), SimpleITK.sitkVectorFloat64)
    for corner in itertools.product(*((0, side - 1) for side in reference.GetSize())):
        index = field.TransformPhysicalPointToContinuousIndex(reference.TransformIndexToPhysicalPoint(corner))
        if not all(-0.5 <= place <= side - 0.5 for place, side in zip(index, field.GetSize(), strict=True)):
            raise InputError(f"{path} does not cover the fixed image. Name the fixed image that it was made for.")
    return field
