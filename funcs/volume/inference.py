"""What inference reads and writes for one scan."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from data.formats.scans import FoundScan, Volume, group_channels, write_segments, write_volume
from data.formats.scans.segments import SEGMENTS_SUFFIX
from data.volume.plan import Plan
from engines import InferInput, Outputs
from funcs.volume.pictures import image_picture, label_picture
from funcs.volume.prediction import Segmentation


@dataclass(frozen=True)
class ScanInput(InferInput):
    """`path` and `also_reads` are all of its files, such as a series' slices."""

    channels: tuple[Path, ...] = ()  # one scan for each, or one for all


def scan_inputs(found: Sequence[FoundScan], has_channels: bool) -> list[InferInput]:
    """A segmentation is no scan, so it is passed over."""
    found = [scan for scan in found if not scan.name.lower().endswith(SEGMENTS_SUFFIX)]
    cases = group_channels(found).values() if has_channels else [(scan,) for scan in found]
    inputs: list[InferInput] = []
    for case in cases:
        first, *others = (file for scan in case for file in scan.files)
        values = {"series": case[0].description} if case[0].description else {}
        inputs.append(ScanInput(case[0].name, first, tuple(others), values, channels=tuple(s.path for s in case)))
    return inputs


def write_segmentation(
    result: Segmentation, scan: Volume, plan: Plan, wanted: Sequence[str], outputs: Outputs, label_format: str
) -> dict[str, Any]:
    grid, suffix = scan.grid, ".nii.gz" if label_format == "nifti" else scan.grid.suffix
    ids = np.array(plan.label_ids, np.min_scalar_type(plan.label_ids[-1]))
    labels, counts = np.empty(grid.shape, ids.dtype, "F"), np.zeros(len(ids), int)
    for index, plane in enumerate(result.classes.T):  # by plane, which spares two int64 copies of the whole
        labels.T[index] = ids[plane]
        counts += np.bincount(plane.ravel(), minlength=len(ids))
    if label_format.startswith("seg."):
        names = dict(zip(plan.label_ids, plan.class_names, strict=True))
        write_segments(outputs.path("labels", f".{label_format}"), labels, grid, names)
    else:
        write_volume(outputs.path("labels", suffix), labels, grid)
    if result.probabilities is not None:
        write_volume(outputs.path("probabilities", suffix), result.probabilities, grid)
    if "mask" in wanted and result.mask is not None:
        write_volume(outputs.path("mask", suffix), result.mask, grid)
    if "masked_image" in wanted and result.mask is not None:
        write_volume(outputs.path("masked_image", suffix), _squeezed(scan.array * result.mask), grid)
    label_picture(scan, {"prediction": result.classes}).save(outputs.path("picture", ".png"))
    millilitres = {name: float(counts[members].sum() * grid.voxel_ml) for name, members in plan.structures.items()}
    return {"volumes_ml": {name: round(ml, 6) for name, ml in millilitres.items()}}


def write_regression(values: NDArray[np.float32], scan: Volume, outputs: Outputs) -> dict[str, Any]:
    write_volume(outputs.path("image", scan.grid.suffix), _squeezed(values), scan.grid)
    image_picture(scan, {"prediction": values}).save(outputs.path("picture", ".png"))
    return {"range": [float(values.min()), float(values.max())]}


def _squeezed(channels: NDArray[np.float32]) -> NDArray[np.float32]:
    return channels[0] if len(channels) == 1 else channels
