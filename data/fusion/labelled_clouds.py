"""Writing predictions as a LAS 1.4 or LAZ cloud."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from data.formats import las
from data.formats.las_fields import as_las_fields
from data.fusion.batch_files import UNLABELLED
from data.fusion.cameras import Floats
from data.fusion.clouds import Cloud, is_las, read_cloud
from engines.errors import InputError

PREDICTION = np.dtype([("pred_class", "u1"), ("confidence", "f4"), ("n_views", "u1")])


def unseen_predictions(count: int) -> NDArray[np.void]:
    predictions = np.zeros(count, PREDICTION)
    predictions["pred_class"] = UNLABELLED
    return predictions


@dataclass
class LabelledCloud:
    cloud: Cloud
    predictions: NDArray[np.void]  # of dtype PREDICTION, in the cloud's order
    source: Path | None = None

    def write(self, target: Path, class_codes: Sequence[int] | None = None) -> None:
        """With `class_codes`, seen points also get their class's code as their `classification`."""
        is_copy = self.source is not None and is_las(self.source)
        own = self.cloud.fields if is_copy else as_las_fields(self.cloud.fields)
        fields = {name: self.predictions[name] for name in PREDICTION.names or ()}
        if class_codes is not None:
            labels = fields["pred_class"]
            codes = np.array(own.get("classification", np.zeros(len(labels))), np.uint8)
            codes[labels != UNLABELLED] = np.array(class_codes)[labels[labels != UNLABELLED]]
            fields["classification"] = codes
        if self.source and is_copy:
            las.copy_with_fields(self.source, target, fields, upgrade=True)
        else:
            las.write_points(target, self.cloud.xyz, own | fields, _lossless_step(self.cloud.xyz))


def place_on_source(
    source: Path, xyz: Floats, predictions: NDArray[np.void], rows: NDArray[np.int64] | None, step: float
) -> LabelledCloud:
    """Give predictions at `xyz`, rounded to `step`, to the source's points: by their `rows`, or else by position."""
    cloud = read_cloud(source, "classification")
    labelled = LabelledCloud(cloud, unseen_predictions(len(cloud.xyz)), source)
    points, reach = (
        cloud.frame.convert(cloud.xyz),
        step * 1.8,
    )  # the diagonal of a step, should the coordinates be truncated
    if rows is None:
        distances, nearest = KDTree(xyz).query(points, distance_upper_bound=reach)
        matched = np.isfinite(distances)
        labelled.predictions[matched] = predictions[nearest[matched]]
        agrees = np.isfinite(KDTree(points[matched]).query(xyz, distance_upper_bound=reach)[0]).all()
    else:
        agrees = ((rows >= 0) & (rows < len(points))).all() and np.abs(points[rows] - xyz).max(initial=0) <= reach
        if agrees:
            labelled.predictions[rows] = predictions
    if not agrees:
        raise InputError(
            f"{source} is not the cloud that the batch files were made from: their points differ. Prepare it again, "
            "or point task.inference.source at the right cloud."
        )
    return labelled


def _lossless_step(xyz: Floats) -> float:
    """The coarsest decimal step, from a millimetre down, that keeps the points; or the finest that LAS can hold."""
    local = xyz - np.floor(xyz.min(axis=0)) if len(xyz) else np.zeros(1)
    steps = [10.0**exponent for exponent in range(3, -9, -1) if local.max() / 10.0**exponent < 2**31 - 1] or [1e3]
    return next(
        (step for step in steps if step <= 1e-3 and np.abs(np.rint(local / step) * step - local).max() < 1e-8),
        steps[-1],
    )
