"""The files and the prediction line of a registered pair, or of an image's variants."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from data.deform.pairs import Pair
from data.deform.scans import Scan, ScanReader
from data.deform.transforms import Transform
from data.nifti import write_volume
from engines import Outputs
from funcs.deform.metrics import field_scores, jacobian, staged_scores
from funcs.deform.pictures import PICTURED_VARIANTS, registration_picture, variants_picture
from funcs.deform.registration import register
from funcs.deform.settings import DeformSettings, OutputSettings
from funcs.deform.variants import draw_variants
from models.deform.network import DeformationNet

NIFTI = ".nii.gz"


def write_registration(
    network: DeformationNet,
    pair: Pair,
    settings: DeformSettings,
    text: NDArray[np.float32] | None,
    reader: ScanReader,
    outputs: Outputs,
    learn2reg_name: str | None,
) -> dict[str, Any]:
    stages = register(network, pair, settings, text)
    transform, wanted = stages["final"], settings.output
    write_field = Transform.write_itk if wanted.field == "itk" else Transform.write_learn2reg
    write_field(transform, outputs.path("field", NIFTI, learn2reg_name if wanted.field == "learn2reg" else None))
    _write_warped(pair.moving, transform, wanted, outputs, "warped", "labels")
    inversion_errors = []
    if pair.moving.points is not None:
        points, error = transform.points_to_fixed(pair.moving.points)
        np.savetxt(outputs.path("points", ".csv"), reader.in_point_units(points, pair.fixed.grid), "%.4f", ",")
        inversion_errors.append(error)
    if wanted.inverse:
        inverse, error = transform.inverse()
        write_field(inverse, outputs.path("inverse", NIFTI))
        inversion_errors.append(error)
    if wanted.jacobian:
        write_volume(outputs.path("jacobian", NIFTI), jacobian(transform.field).numpy(), pair.fixed.grid)
    if wanted.picture:
        registration_picture(pair, stages).save(outputs.path("picture", ".png"))
    line: dict[str, Any] = {"shift_ras_mm": pair.shift.tolist(), **staged_scores(pair, stages)}
    return line | ({"inversion_error": max(inversion_errors)} if inversion_errors else {})


def write_variants(
    network: DeformationNet, scan: Scan, settings: DeformSettings, text: NDArray[np.float32] | None, outputs: Outputs
) -> dict[str, Any]:
    wanted = settings.output
    write_field = Transform.write_itk if wanted.field == "itk" else Transform.write_learn2reg
    scores, pictured = [], []
    for index, transform in enumerate(draw_variants(network, scan, settings, text)):
        _write_warped(scan, transform, wanted, outputs, f"variant_{index:03d}", f"labels_{index:03d}")
        if settings.variants.fields:
            write_field(transform, outputs.path(f"field_{index:03d}", NIFTI))
        scores.append(field_scores(transform.field))
        if index < PICTURED_VARIANTS:
            pictured.append(transform)
    if wanted.picture:
        variants_picture(scan, pictured).save(outputs.path("picture", ".png"))
    return {name: float(np.mean([one[name] for one in scores])) for name in scores[0]} | {"variants": scores}


def _write_warped(
    scan: Scan, transform: Transform, wanted: OutputSettings, outputs: Outputs, image_kind: str, labels_kind: str
) -> None:
    warped = transform.warp_image(scan.values, wanted.outside_value)
    write_volume(outputs.path(image_kind, NIFTI), warped[0] if len(warped) == 1 else warped, transform.fixed)
    if scan.labels is not None:
        write_volume(outputs.path(labels_kind, NIFTI), transform.warp_labels(scan.labels), transform.fixed)
