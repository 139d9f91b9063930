"""What inference reads and writes for one scan."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from data.nifti import Volume, volume_stem, write_volume
from data.volume.plan import Plan
from engines import InferInput, Outputs
from funcs.volume.pictures import image_picture, label_picture
from funcs.volume.prediction import Segmentation


def group_channels(files: Sequence[InferInput]) -> list[InferInput]:
    """Files named case_0001, case_0002 ... join their case_0000 as further channels."""
    by_stem = {item.path.with_name(volume_stem(item.path)): item for item in files}
    further: dict[str, list[InferInput]] = {}
    for stem, item in sorted(by_stem.items()):
        first = by_stem.get(stem.with_name(re.sub(r"_\d{4}$", "_0000", stem.name)), item)
        if first is not item:
            further.setdefault(first.name, []).append(item)
    joined = {item.name for items in further.values() for item in items}
    return [
        replace(item, also_reads=tuple(channel.path for channel in further.get(item.name, [])))
        for item in files
        if item.name not in joined
    ]


def write_segmentation(
    result: Segmentation, scan: Volume, plan: Plan, wanted: Sequence[str], outputs: Outputs
) -> dict[str, Any]:
    ids = np.array(plan.label_ids, np.min_scalar_type(plan.label_ids[-1]))
    write_volume(outputs.path("labels", ".nii.gz"), ids[result.classes], scan.grid)
    if result.probabilities is not None:
        write_volume(outputs.path("probabilities", ".nii.gz"), result.probabilities, scan.grid)
    if "mask" in wanted:
        write_volume(outputs.path("mask", ".nii.gz"), result.mask, scan.grid)
    if "masked_image" in wanted:
        write_volume(outputs.path("masked_image", ".nii.gz"), _squeezed(scan.array * result.mask), scan.grid)
    label_picture(scan, {"prediction": result.classes}).save(outputs.path("picture", ".png"))
    counts = sum(np.bincount(plane.ravel(), minlength=len(ids)) for plane in result.classes)  # spares an int64 copy
    millilitres = (np.asarray(counts) * scan.grid.voxel_ml).tolist()
    return {"volumes_ml": {name: round(ml, 6) for name, ml in zip(plan.class_names[1:], millilitres[1:], strict=True)}}


def write_regression(values: NDArray[np.float32], scan: Volume, outputs: Outputs) -> dict[str, Any]:
    write_volume(outputs.path("image", ".nii.gz"), _squeezed(values), scan.grid)
    image_picture(scan, {"prediction": values}).save(outputs.path("picture", ".png"))
    return {"range": [float(values.min()), float(values.max())]}


def _squeezed(channels: NDArray[np.float32]) -> NDArray[np.float32]:
    return channels[0] if len(channels) == 1 else channels
