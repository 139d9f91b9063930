"""The files and the prediction line of a registered pair, or of an image's variants."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from data.deform.grids import as_itk_has_it, to_world
from data.deform.landmarks import write_markups
from data.deform.scans import RAS_TO_LPS, Scan, ScanReader
from data.deform.transforms import Transform
from data.formats.scans import write_segments, write_volume
from engines import Outputs
from funcs.deform.diagnosis import diagnose
from funcs.deform.metrics import field_scores, jacobian, staged_scores
from funcs.deform.pictures import PICTURED_VARIANTS, registration_picture, variants_picture
from funcs.deform.registration import Registration
from funcs.deform.settings import DeformSettings, InferenceSettings
from funcs.deform.variants import draw_variants
from models.deform.network import DeformationNet

NIFTI = ".nii.gz"


def write_result(
    result: Registration, wanted: InferenceSettings, reader: ScanReader, outputs: Outputs, learn2reg_name: str | None
) -> dict[str, Any]:
    pair, transform, output = result.pair, result.stages["final"], wanted.output
    grid, diagnosis = pair.fixed.grid, diagnose(result, wanted)
    for warning in dict.fromkeys((*diagnosis.warnings, *pair.fixed.notes, *pair.moving.notes)):
        outputs.warn(warning)
    name = learn2reg_name if output.field == "learn2reg" else None
    _write_field(transform, wanted, outputs.path("field", NIFTI, name))
    if wanted.finds_pose and transform.suits_itk:
        transform.write_itk_affine(outputs.path("affine", ".tfm"))
    _write_warped(pair.moving, transform, wanted, outputs, "warped", "labels")
    inversion_errors = []
    if pair.moving.points is not None:
        points, error = transform.points_to_fixed(pair.moving.points)
        np.savetxt(outputs.path("points", ".csv"), reader.in_point_units(points, grid), "%.4f", ",")
        if names := pair.moving.point_names:
            lps = to_world(as_itk_has_it(grid), points) * RAS_TO_LPS
            write_markups(outputs.path("markups", ".mrk.json"), lps, names)
        inversion_errors.append(error)
    if output.inverse:
        inverse, error = transform.inverse()
        _write_field(inverse, wanted, outputs.path("inverse", NIFTI))
        inversion_errors.append(error)
    if output.jacobian:
        write_volume(outputs.path("jacobian", grid.suffix), transform.scale * jacobian(transform.field).numpy(), grid)
    if output.picture:
        registration_picture(pair, result.stages).save(outputs.path("picture", ".png"))
    line: dict[str, Any] = {"quality": diagnosis.quality, "overlap": diagnosis.overlap}
    line["shift_ras_mm"] = result.stages["unregistered"].shift.tolist()
    if wanted.finds_pose:
        line["affine_ras"] = pair.matrix.tolist()
    line |= staged_scores(pair, result.stages)
    return line | ({"inversion_error": max(inversion_errors)} if inversion_errors else {})


def write_variants(
    network: DeformationNet, scan: Scan, settings: DeformSettings, text: NDArray[np.float32] | None, outputs: Outputs
) -> dict[str, Any]:
    wanted = settings.inference
    for note in scan.notes:
        outputs.warn(note)
    scores, pictured = [], []
    for index, transform in enumerate(draw_variants(network, scan, settings, text)):
        _write_warped(scan, transform, wanted, outputs, f"variant_{index:03d}", f"labels_{index:03d}")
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


def _write_warped(
    scan: Scan, transform: Transform, wanted: InferenceSettings, outputs: Outputs, image_kind: str, labels_kind: str
) -> None:
    grid, warped = transform.fixed, transform.warp_image(scan.values, wanted.output.outside_value)
    write_volume(outputs.path(image_kind, grid.suffix), warped[0] if len(warped) == 1 else warped, grid)
    if scan.labels is None:
        return
    labels, path = transform.warp_labels_of(scan), partial(outputs.path, labels_kind)
    if wanted.label_format == "seg.nrrd":
        known = scan.stored_labels.names if scan.stored_labels else {}
        names = {label: known.get(label, f"Label {label}") for label in np.unique(labels).tolist()}
        write_segments(path(".seg.nrrd"), labels, as_itk_has_it(grid), names)
    else:
        write_volume(path(grid.suffix if wanted.label_format == "input" else NIFTI), labels, grid)
