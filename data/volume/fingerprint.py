"""Deriving a plan from the training data, by the rules of nnU-Net (Isensee et al., Nature Methods 18, 2021)."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from data.decathlon import Case
from data.input_errors import InputError
from data.nifti import Reorientation
from data.volume.cases import read_truth
from data.volume.intensity import Method, Normalisation
from data.volume.plan import TENSOR_AXES, Placement, bounding_box, read_scan

MAX_CLASSES = 512
_INTENSITIES_PER_CASE = 10_000
_BOTTLENECK_SIDE = 4
_ANISOTROPY = 3


@dataclass
class PlanSettings:
    """Overrides of what is derived. Sizes are (x, y, z)."""

    normalisation: Method | None = None  # unset: ct for a channel that dataset.json names CT, else zscore
    shading: float = 0.0  # even out MR shading on this scale, a share of the scans' longest side; 0 for not at all
    spacing: list[float] | None = None  # millimetres
    max_side: int | None = None  # coarsen a derived spacing until the scans are at most this many voxels long
    whole_volumes: bool = False  # train on the whole field of view, not on patches
    patch: list[int] | None = None  # voxels
    patch_voxels: int = 128**3  # the most that a derived patch holds
    placement: Placement | None = None  # unset: align_top for whole volumes, else sliding_window
    field_of_view: list[float] | None = None  # millimetres; unset: the largest training scan's
    inherit: bool = True  # with train.init_from, keep that model's plan and architecture

    def __post_init__(self) -> None:
        for key in ("spacing", "patch", "field_of_view"):
            sizes = getattr(self, key)
            if sizes is not None and (len(sizes) != 3 or not all(0 < size < math.inf for size in sizes)):
                raise ValueError(f"task.plan.{key} is {sizes}; give three numbers above 0, for x, y and z.")
        if not 0 <= self.shading <= 1:
            raise ValueError(f"task.plan.shading is {self.shading}; set it between 0 and 1, such as 0.05.")
        if self.max_side is not None and self.max_side < 8:
            raise ValueError(f"task.plan.max_side is {self.max_side}; set it to 8 or more.")
        if self.patch_voxels < 8**3:
            raise ValueError(f"task.plan.patch_voxels is {self.patch_voxels}; set it to 512 or more.")
        if self.whole_volumes and self.patch:
            raise ValueError("task.plan.whole_volumes excludes task.plan.patch; set task.plan.patch=null.")


@dataclass(frozen=True)
class Fingerprint:
    """Rows are cases; sizes are (z, y, x) in millimetres."""

    spacings: NDArray[np.float64]
    extents: NDArray[np.float64]
    occupied_extents: NDArray[np.float64]  # of the box around the nonzero voxels
    foreground: NDArray[np.float32]  # (channels, N) intensities under the labels
    label_ids: list[int]
    target_scales: list[float]  # the root mean square of each channel of a continuous target

    @classmethod
    def of(cls, cases: Sequence[Case], continuous: bool) -> "Fingerprint":
        """Reads every case, so that a bad file stops the run before it trains."""
        sizes, squares = [], []
        intensities: list[NDArray[np.float32]] = []
        ids = {0}
        for case in cases:
            scan = read_scan(case.images, len(intensities[0]) if intensities else None)
            truth = read_truth(case, scan.grid, continuous)
            turn = Reorientation(scan.grid, TENSOR_AXES)
            occupied = [side.stop - side.start for side in bounding_box(turn.apply(np.asarray(scan.array.any(0))))]
            sizes.append(np.array([(1, 1, 1), turn.grid.shape, occupied]) * turn.grid.spacing)
            labelled = truth.any(0) if continuous else truth > 0
            intensities.append(scan.array[:, labelled][:, :: 1 + labelled.sum() // _INTENSITIES_PER_CASE].copy())
            if continuous:
                squares.append(np.square(truth[:, labelled], dtype=np.float64).sum(1) / max(labelled.sum(), 1))
                if len(squares[-1]) != len(squares[0]):
                    raise InputError(f"{case.label} has {len(truth)} frames, unlike {cases[0].label}. Make them agree.")
            else:
                ids.update(np.unique(truth[labelled]).tolist())
                if len(ids) > MAX_CLASSES:
                    raise InputError(
                        f"{case.label} brings the classes to {len(ids)}; the limit is {MAX_CLASSES}. If it holds "
                        "intensities, check the path, or set task.target=image to regress them."
                    )
        foreground = np.concatenate(intensities, axis=1)
        if not foreground.size:
            raise InputError(f"{cases[0].label} and all other training labels are 0 everywhere. Check the paths.")
        spacings, extents, occupied_extents = np.stack(sizes, axis=1)
        scales = [float(scale) or 1.0 for scale in np.sqrt(np.mean(squares, axis=0))] if continuous else []
        return cls(spacings, extents, occupied_extents, foreground, [] if continuous else sorted(ids), scales)

    def normalisations(self, method: Method | None, channel_names: Sequence[str]) -> list[Normalisation]:
        names = dict(enumerate(name.strip().upper() for name in channel_names))
        return [
            Normalisation.fit(method or ("ct" if names.get(channel) == "CT" else "zscore"), values)
            for channel, values in enumerate(self.foreground)
        ]

    @property
    def longest_side(self) -> float:
        return float(np.median(self.extents, axis=0).max())

    def spacing(self, max_side: int | None) -> NDArray[np.float64]:
        """The median; a much coarser axis takes its 10th percentile, to lose less of the finer scans."""
        spacing = np.median(self.spacings, axis=0)
        coarsest = spacing.argmax()
        if spacing[coarsest] > _ANISOTROPY * np.delete(spacing, coarsest).max():
            spacing[coarsest] = np.percentile(self.spacings[:, coarsest], 10)
        return np.maximum(spacing, self.longest_side / (max_side or math.inf)).round(5)


def halvings(shape: Sequence[int], levels: int) -> list[int]:
    """How often each axis is pooled: until about four voxels remain, within `levels` levels."""
    counts = [min(levels - 1, max(0, math.floor(math.log2(side / _BOTTLENECK_SIDE)))) for side in shape]
    return counts if any(counts) else [1, 1, 1]


def fit_patch(
    shape: Sequence[int], spacing: NDArray[np.float64], voxels: float, multiple_of: Callable[[list[int]], Sequence[int]]
) -> list[int]:
    """`shape`, rounded up for the network, then shortened until it has at most `voxels`.

    Sides that reach past `shape` give way first, the furthest first; after that, the longest in millimetres does.
    """
    sides = list(shape)
    while True:
        patch = [-(-side // multiple) * multiple for side, multiple in zip(sides, multiple_of(sides), strict=True)]
        if math.prod(patch) <= voxels or max(sides) == 1:
            return patch
        reach = np.divide(patch, shape) * (np.array(sides) > 1)
        sides[int(np.argmax(reach if reach.max() > 1 else (np.array(sides) - 1) * spacing))] -= 1
