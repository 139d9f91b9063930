"""One reading of a case: what planning needs to know of it, and what is wrong with it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from data.formats.decathlon import Case
from data.formats.scans import Reorientation, Volume
from data.volume.cases import LabelRules, header_fault, lay_truth, open_truth, runs
from data.volume.plan import TENSOR_AXES, read_scan
from data.volume.resampling import bounding_box, covered_by, obliquity
from data.volume.thumbnails import Thumbnail
from engines.errors import InputError
from engines.files import digest

MAX_CLASSES = 512
_INTENSITIES_PER_CASE = 10_000


@dataclass(frozen=True)
class CaseSummary:
    """JSON values, so that a large case is read for it only once."""

    sizes: list[list[float]]  # (z, y, x) millimetres of a voxel, the scan, and the box around its nonzero voxels
    obliquity: float  # degrees
    foreground: list[list[float]]  # for each channel, intensities under the labels
    label_ids: list[int]  # without the ignore label; empty for a continuous target
    target_squares: list[float]  # the mean square of each channel of a continuous target
    share_beyond: float  # of the labelled voxels, outside the scan
    thumbnails: list[dict[str, Any]]  # of the scan, and of where it is labelled
    digest: str  # `voxel_digest`

    @classmethod
    def of(cls, case: Case, continuous: bool, rules: LabelRules) -> "CaseSummary":
        scan = read_scan(case.images)
        stored = open_truth(case, scan.grid, continuous, rules)
        if rules.placement == "check" and (fault := header_fault(case, stored.grid, scan.grid)):
            raise InputError(fault)
        truth = lay_truth(case, stored, scan.grid, scan.grid)
        turn = Reorientation(scan.grid, TENSOR_AXES)
        occupied = [side.stop - side.start for side in bounding_box(turn.view(np.asarray(scan.array.any(0))))]
        labelled = np.asarray(truth.any(0)) if continuous else (truth > 0) & (truth != (rules.ignore_id or 0))
        count = np.count_nonzero(labelled)
        # Transposed, which is the order of every format's voxels in memory.
        foreground = [channel.T[labelled.T][:: 1 + count // _INTENSITIES_PER_CASE].tolist() for channel in scan.array]
        ids, squares = set(), []
        if continuous:
            squares = (np.square(truth[:, labelled], dtype=np.float64).sum(1) / max(count, 1)).tolist()
        elif len(ids := {0, *np.unique(runs(truth.T)[0]).tolist()} - {rules.ignore_id}) > MAX_CLASSES:
            raise too_many_classes(case, len(ids))
        sizes = np.array([(1, 1, 1), turn.grid.shape, occupied]) * turn.grid.spacing
        thumbnails = [Thumbnail.of(array, scan.grid).to_json() for array in (scan.array, labelled[None])]
        found = _share_beyond(stored, scan), thumbnails, voxel_digest(scan)
        return cls(sizes.tolist(), obliquity(scan.grid), foreground, sorted(ids), squares, *found)


def voxel_digest(scan: Volume) -> str:
    """The same for one scan in any format and orientation. Planes' maxima stand for the voxels between samples."""
    turned = Reorientation(scan.grid, TENSOR_AXES).view(scan.array)
    z, y, x = (1 + side // 64 for side in turned.shape[1:])
    parts = turned[:, ::z, ::y, ::x], turned.max((2, 3)), turned.max((1, 2))
    return digest(str(turned.shape), *((part + np.float32(0)).tobytes() for part in parts))[:16]  # -0 becomes 0


def too_many_classes(case: Case, count: int) -> InputError:
    return InputError(
        f"{case.label} brings the classes to {count}; the limit is {MAX_CLASSES}. If it holds intensities, check the "
        "path, or set task.target=image to regress them."
    )


def _share_beyond(truth: Volume, scan: Volume) -> float:
    if truth.grid.matches(scan.grid):
        return 0.0
    labelled = truth.array != 0
    return float(np.count_nonzero(labelled & ~covered_by(scan.grid, truth.grid)) / (np.count_nonzero(labelled) or 1))
