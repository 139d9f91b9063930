"""The files and the prediction line of a registered pair, or of an image's variants."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from data.deform.grids import as_itk_has_it, to_world
from data.deform.image_files import output_suffix, pixel_type_of, write_values
from data.deform.intensities import background_of
from data.deform.landmarks import write_markups
from data.deform.pairs import Pair
from data.deform.scans import RAS_TO_LPS, Scan, ScanReader
from data.deform.transforms import Transform
from data.formats.scans import Volume, write_segments, write_volume
from engines import Outputs
from engines.errors import InputError
from funcs.deform.diagnosis import diagnose
from funcs.deform.metrics import field_scores, jacobian, label_sizes, staged_scores
from funcs.deform.pictures import PICTURED_VARIANTS, registration_picture, variants_picture
from funcs.deform.registration import Registration
from funcs.deform.settings import DeformSettings, InferenceSettings
from funcs.deform.variants import draw_variants

NIFTI = ".nii.gz"
PathFor = Callable[[str], Path]  # an output's path, for an ending


def write_result(
    result: Registration, wanted: InferenceSettings, reader: ScanReader, outputs: Outputs, learn2reg_name: str | None
) -> dict[str, Any]:
    pair, transform, output = result.pair, result.stages["final"], wanted.output
    grid, diagnosis = pair.fixed.grid, diagnose(result, wanted) if pair.saved is None else None
    if diagnosis and diagnosis.refusal:
        raise InputError(diagnosis.refusal)
    for warning in dict.fromkeys((*(diagnosis.warnings if diagnosis else ()), *pair.fixed.notes, *pair.moving.notes)):
        outputs.warn(warning)
    if pair.saved is None:
        name = learn2reg_name if output.field == "learn2reg" else None
        _write_field(transform, wanted, outputs.path("field", NIFTI, name))
    if "affine" in result.stages and transform.suits_itk:
        transform.write_itk_affine(outputs.path("affine", ".tfm"))
    line: dict[str, Any] = {"stopped_at": result.stopped_at}
    if diagnosis:
        line |= {"quality": diagnosis.quality, "overlap": diagnosis.overlap}
    line |= _write_warps(pair, transform, wanted, outputs)
    inversion_errors = []
    if pair.moving.points is not None:
        points, error = transform.points_to_fixed(pair.moving.points)
        np.savetxt(outputs.path("points", ".csv"), reader.in_point_units(points, grid), "%.4f", ",")
        if (marks := pair.moving.marks) and marks.frame:
            lps = to_world(as_itk_has_it(grid), points) * RAS_TO_LPS
            write_markups(outputs.path("markups", ".mrk.json"), lps, marks.names)
        inversion_errors.append(error)
    if output.inverse:
        inverse, error = transform.inverse()
        _write_field(inverse, wanted, outputs.path("inverse", NIFTI))
        inversion_errors.append(error)
    if output.jacobian:
        write_volume(outputs.path("jacobian", grid.suffix), transform.scale * jacobian(transform.field).numpy(), grid)
    if output.picture:
        registration_picture(pair, result.stages).save(outputs.path("picture", ".png"))
    line["shift_ras_mm"] = result.stages["unregistered"].shift.tolist()
    if "affine" in result.stages:
        line["affine_ras"] = pair.matrix.tolist()
    line |= staged_scores(pair, result.stages)
    return line | ({"inversion_error": max(inversion_errors)} if inversion_errors else {})


def write_variants(
    network: nn.Module, scan: Scan, settings: DeformSettings, text: NDArray[np.float32] | None, outputs: Outputs
) -> dict[str, Any]:
    wanted = settings.inference
    for note in scan.notes:
        outputs.warn(note)
    scores, pictured = [], []
    for index, transform in enumerate(draw_variants(network, scan, settings, text)):
        value = wanted.output.outside_value  # unset, the faces are extended: a crop has no background
        outside = None if value is None else [value]
        _write_image(Volume(scan.values, scan.grid), transform, outside, partial(outputs.path, f"variant_{index:03d}"))
        if scan.stored_labels:
            _write_labels(scan.stored_labels, transform, wanted, partial(outputs.path, f"labels_{index:03d}"))
        if wanted.variants.fields:
            _write_field(transform, wanted, outputs.path(f"field_{index:03d}", NIFTI))
        scores.append(field_scores(transform.field))
        if index < PICTURED_VARIANTS:
            pictured.append(transform)
    if wanted.output.picture:
        variants_picture(scan, pictured).save(outputs.path("picture", ".png"))
    return {name: float(np.mean([one[name] for one in scores])) for name in scores[0]} | {"variants": scores}


def _write_field(transform: Transform, wanted: InferenceSettings, path: Path) -> None:
    (transform.write_itk if wanted.output.field == "itk" else transform.write_learn2reg)(path)


def _write_warps(pair: Pair, transform: Transform, wanted: InferenceSettings, outputs: Outputs) -> dict[str, Any]:
    """The moving image, its labels and the extra files. Returns the labels' sizes, for the line."""
    moving, value = pair.moving, wanted.output.outside_value
    images = {"warped": Volume(moving.values, moving.grid)} | _numbered("extra_image", pair.extra_images)
    for kind, image in images.items():
        outside = [background_of(channel) for channel in image.array] if value is None else [value]
        _write_image(image, transform, outside, partial(outputs.path, kind))
    maps = ({"labels": moving.stored_labels} if moving.stored_labels else {}) | _numbered(
        "extra_labels", pair.extra_labels
    )
    sizes = {
        kind: label_sizes(labels, _write_labels(labels, transform, wanted, partial(outputs.path, kind)))
        for kind, labels in maps.items()
    }
    return {"label_volumes_ml" if len(moving.grid.shape) == 3 else "label_areas": sizes} if sizes else {}


def _numbered(kind: str, volumes: Sequence[Volume]) -> dict[str, Volume]:
    return {f"{kind}_{number}": volume for number, volume in enumerate(volumes, 1)}


def _write_image(image: Volume, transform: Transform, outside: Sequence[float] | None, path: PathFor) -> None:
    warped, pixel_type = (
        replace(transform, moving=image.grid).warp_image(image.array, outside),
        pixel_type_of(image.grid),
    )
    write_values(path(output_suffix(transform.fixed, pixel_type)), warped, transform.fixed, pixel_type)


def _write_labels(labels: Volume, transform: Transform, wanted: InferenceSettings, path: PathFor) -> Volume:
    grid, warped = transform.fixed, transform.warp_stored(labels)
    if wanted.label_format.startswith("seg."):
        names = {label: labels.names.get(label, f"Label {label}") for label in np.unique(warped).tolist() if label}
        write_segments(path(f".{wanted.label_format}"), warped, as_itk_has_it(grid), names)
    else:
        pixel_type = np.min_scalar_type(warped.max()) if warped.max() < 2**16 else np.dtype(np.int32)
        suffix = output_suffix(grid, pixel_type) if wanted.label_format == "input" else NIFTI
        write_values(path(suffix), warped[None], grid, pixel_type)
    return Volume(warped, grid)
